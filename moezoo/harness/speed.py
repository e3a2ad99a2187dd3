"""Timing through the public `generate`, and the limits of the machine to compare it with."""

import platform
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from moezoo.formats.weights import allocate
from moezoo.hf.pretrained import from_config, from_pretrained
from moezoo.kernels.isas import extension
from moezoo.layers import Experts, MoE, Router
from moezoo.layers.base import use_kernels
from moezoo.models import BENCHMARK_CONFIG
from moezoo.ops.dispatch import Kernels


class Clock:
    """A streamer that notes when the prompt and each token arrive, and passes them on to another."""

    def __init__(self, inner: Any = None) -> None:
        self.inner = inner
        self.times = list[float]()
        self.prompt_tokens = 0

    def put(self, tokens: Tensor) -> None:
        self.prompt_tokens = self.prompt_tokens or tokens.shape[-1]
        self.times.append(time.perf_counter())
        if self.inner:
            self.inner.put(tokens)

    def end(self) -> None:
        if self.inner:
            self.inner.end()

    @property
    def new_tokens(self) -> int:
        return len(self.times) - 1

    @property
    def prefill_speed(self) -> float:
        return self.prompt_tokens / (self.times[1] - self.times[0])

    @property
    def decode_speed(self) -> float | None:
        """The first new token belongs to the prefill."""
        return (self.new_tokens - 1) / (self.times[-1] - self.times[1]) if self.new_tokens > 1 else None


def random_prompt(vocabulary: int, length: int, seed: int = 0) -> Tensor:
    """As in llama-bench. The last ids of a vocabulary are often special, and are left out."""
    return torch.randint(vocabulary * 9 // 10, (1, length), generator=torch.Generator().manual_seed(seed))


def time_generate(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> Clock:
    """Works on transformers' models too. No token ends the run early."""
    clock = Clock()
    options = dict(do_sample=False, eos_token_id=None, pad_token_id=0) | options
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens, streamer=clock, **options)
    return clock


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@dataclass
class Limits:
    """Of this machine, on the kernels' threads and instruction set. Each is the median of five runs."""

    kernels: Kernels

    def memory_bandwidth(self, size: int = 1 << 30) -> float:
        """Bytes a second, with one stream a thread, over far more memory than a cache holds."""
        memory = allocate((size,), torch.uint8).fill_(1).numpy()
        return size / median(seconds(lambda: self.kernels.ops.read_memory(memory)) for _ in range(5))

    def arithmetic(self, int8: bool) -> float:
        """Operations a second, counting two for a multiply-add."""
        count = 4_000_000_000 * self.kernels.threads()
        return 2 * count / median(seconds(lambda: self.kernels.ops.multiply_add(count, int8)) for _ in range(5))


def bytes_per_token(model: Any) -> int:
    """The weights that one decode step must read: all but the idle experts and the embedding table."""

    def size(module: torch.nn.Module) -> int:
        return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))

    total = size(model.model.layers) + size(model.lm_head)
    for moe in model.model.layers.modules():
        if isinstance(moe, MoE) and isinstance(moe.router, Router) and isinstance(moe.experts, Experts):
            total -= size(moe.experts) * (moe.experts.count - moe.router.top_k) // moe.experts.count
    return total


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def cpu_name() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def bench(model: Any, prompt_tokens: int, new_tokens: int, repeats: int) -> dict[str, Any]:
    """Decode starts from an empty context."""
    vocabulary = model.vocabulary
    kernels = model.model.kernels
    time_generate(model, random_prompt(vocabulary, min(prompt_tokens, 64)), 2)  # touches the weights and the threads
    prefills = []
    decodes = []
    for seed in range(repeats):
        prefills.append(time_generate(model, random_prompt(vocabulary, prompt_tokens, seed), 1).prefill_speed)
        decodes.append(time_generate(model, random_prompt(vocabulary, 1, seed), new_tokens + 1).decode_speed or 0.0)
    peak = peak_memory()  # before the bandwidth test adds its own
    bandwidth = Limits(kernels).memory_bandwidth() if kernels else None
    return dict(
        cpu=cpu_name(),
        isa=kernels.isa if kernels else None,
        threads=kernels.threads() if kernels else torch.get_num_threads(),
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
        prefill_tokens_per_second=median(prefills),
        prefill_range=[min(prefills), max(prefills)],
        decode_tokens_per_second=median(decodes),
        decode_range=[min(decodes), max(decodes)],
        peak_memory_bytes=peak,
        weight_bytes_per_token=bytes_per_token(model),
        memory_bandwidth_bytes_per_second=bandwidth,
        decode_share_of_bandwidth=bandwidth and median(decodes) * bytes_per_token(model) / bandwidth,
    )


def random_model(quantize: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        from_config(AutoConfig.for_model(**BENCHMARK_CONFIG), dtype="bfloat16").save_pretrained(folder)
        return from_pretrained(folder, quantize=quantize, backend="native")


def bench_isas(model: Any, prompt_tokens: int, new_tokens: int, repeats: int) -> dict[str, Any]:
    """They take turns. Portable C is left out beside any other, since on a large model it would take hours."""
    chosen = model.model.kernels
    usable = extension().usable_isas()
    runs: dict[str, list[tuple[float, float]]] = {isa: [] for isa in usable if isa != "portable" or isa == chosen.isa}
    try:
        for seed in range(repeats):
            for isa, speeds in runs.items():
                use_kernels(model, Kernels(chosen.exact, isa))
                time_generate(model, random_prompt(model.vocabulary, min(prompt_tokens, 64)), 4)  # records a step
                prefill = time_generate(model, random_prompt(model.vocabulary, prompt_tokens, seed), 1)
                decode = time_generate(model, random_prompt(model.vocabulary, 1, seed), new_tokens + 1)
                speeds.append((prefill.prefill_speed, decode.decode_speed or 0.0))
    finally:
        use_kernels(model, chosen)
    names = "prefill_tokens_per_second", "decode_tokens_per_second"
    medians = {isa: dict(zip(names, map(median, zip(*own, strict=True)), strict=True)) for isa, own in runs.items()}
    sizes = dict(threads=chosen.threads(), prompt_tokens=prompt_tokens, new_tokens=new_tokens)
    return dict(cpu=cpu_name(), isa=chosen.isa, **sizes, isas=medians)
