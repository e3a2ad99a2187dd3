"""What the benchmarks share: alternating runs, reports, and checkpoints of random weights at the published shapes."""

import json
import multiprocessing
import zlib
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from math import prod
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
from shapes import SHAPES

from moezoo.harness.speed import cpu_name
from moezoo.loaders.config import read_config
from moezoo.loaders.names import Names, model_tensors, stored_rows
from moezoo.loaders.plan import build
from moezoo.loaders.write import Contents, Pending, unit_of
from moezoo.ops.dispatch import Kernels

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()
torch.set_grad_enabled(False)


def print_machine() -> None:
    kernels = Kernels()
    print(f"{cpu_name()}, {kernels.isa}, {kernels.threads()} threads", flush=True)


def alternate(contenders: dict[str, Callable[[], Any]], repeats: int) -> dict[str, list[Any]]:
    """Each takes its turn in every round, so that a slow spell of the machine falls on all."""
    results: dict[str, list[Any]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            results[name].append(run())
    return results


def spread(values: list[float]) -> str:
    return f"{median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def memory(label: str) -> int:
    """Bytes. VmRSS is now, VmHWM the peak, and RssAnon the private part."""
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(f"{label}:") + 1]) * 1024


def reset_peak() -> int:
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def norm_change(model_type: str, name: str) -> tuple[float, float]:
    """A factor and an offset for a tensor. Without them these two models are chaotic, and no two engines agree."""
    if model_type == "gemma4_text" and name.endswith("q_norm.weight"):  # its scores have no scale of their own
        return 1 / 16, 0
    is_zero_centred = model_type == "qwen3_5_moe_text" and "norm" in name and "linear_attn" not in name
    return 1, -1 if is_zero_centred else 0


def random_values(model_type: str, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A random block of prime length, repeated: drawing billions of values would take longer than the benchmark."""
    rng, size = np.random.default_rng(zlib.crc32(name.encode())), min(prod(shape), 1_000_003)
    if dtype == torch.uint8:  # MXFP4
        block = torch.from_numpy(rng.integers(*((119, 121) if name.endswith("scales") else (0, 256)), size, np.uint8))
    else:
        block = torch.from_numpy(rng.standard_normal(size, np.float32))
        block = 1 + block / 10 if "norm" in name else block / 50 if len(shape) == 1 else block * shape[-1] ** -0.5
        factor, offset = norm_change(model_type, name)
        block = block.to(dtype) * factor + offset
    return block.to(dtype).repeat(-(-prod(shape) // size))[: prod(shape)].view(shape)


def random_checkpoint(folder: Path, shape: str, *, mxfp4: bool = False, draft: bool = False, **overrides: Any) -> Path:
    """In the publisher's layout and bfloat16, written a tensor at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    fields = SHAPES[shape] | overrides | (dict(quantization_config=dict(quant_method="mxfp4")) if mxfp4 else {})
    (folder / "config.json").write_text(json.dumps(fields))
    family, config, _ = read_config(folder)
    network, names, shards = build(family, config, folder, draft), Names(family, config), dict[str, Contents]()
    for name, module, attribute in model_tensors(network):
        if network.tied and module is network.lm_head:
            continue
        source = next(source for source in names.sources(name) if source.saved)
        size, by_expert = list(getattr(module, attribute).shape), "{expert}" in source.theirs
        axis = -2 if attribute == "weight" and len(size) == 2 + (".experts." in name) else source.axis
        size[axis] = stored_rows(source, size[axis])
        if source.transposed and mxfp4:
            grid = *size[:2], size[2] // 32
            parts = {f"{source.theirs}_blocks": (*grid, 16), f"{source.theirs}_scales": grid}
        elif by_expert:
            parts = {source.theirs.replace("{expert}", str(expert)): size[1:] for expert in range(size[0])}
        else:
            parts = {source.theirs: [size[0], size[2], size[1]] if source.transposed else size}
        dtype = torch.uint8 if source.transposed and mxfp4 else torch.bfloat16
        tensors = shards.setdefault(f"model-{unit_of(name)}.safetensors", Contents()).tensors
        for part, dims in parts.items():
            tensors[part] = Pending(
                dtype, tuple(dims), partial(random_values, fields["model_type"], part, tuple(dims), dtype)
            )
    for file, contents in shards.items():
        contents.write(folder / file)
    files = {name: file for file, contents in shards.items() for name in contents.tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps(dict(metadata={}, weight_map=files)))
    return folder
