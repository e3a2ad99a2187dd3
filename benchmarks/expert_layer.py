"""One expert layer at published shapes, against the machine's limits and, if it is installed, kt-kernel."""

import argparse
import itertools
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from statistics import median

import torch
from common import alternate, print_machine, random_values, spread

from moezoo.formats.mxfp4 import FP4_VALUES
from moezoo.formats.quantize import quantize
from moezoo.formats.weights import Codes, Weight
from moezoo.harness.speed import Limits, seconds
from moezoo.layers import Experts
from moezoo.layers.base import use_kernels
from moezoo.ops.dispatch import Kernels

TOKENS = 512
# name: (experts, chosen, width, inner width, formats)
LAYERS = {
    "GPT-OSS-20B": (32, 4, 2880, 2880, ["mxfp4"]),
    "GLM-4.5-Air": (128, 8, 4096, 1408, ["bfloat16", "int8", "int4"]),
    "GLM-5": (32, 8, 6144, 2048, ["fp8"]),
}


def random_matrix(format: str, rows: int, cols: int) -> torch.Tensor | Codes:
    values = random_values("", "weight", (rows, cols), torch.bfloat16)
    if format == "mxfp4":
        return Codes(
            format, torch.randint(len(FP4_VALUES), (rows, cols)).byte(), torch.full((rows, cols // 32), 120).byte()
        )
    if format == "fp8":
        codes = (values * 4096).to(torch.float8_e4m3fn).view(torch.uint8)
        return Codes(format, codes, torch.full((rows // 128, cols // 128), 1 / 4096), (128, 128))
    return values if format == "bfloat16" else quantize(values, format)


def kt_kernel(format: str, matrices: list, count: int, chosen: int) -> Callable[..., torch.Tensor] | None:
    """kt-kernel copies the weights into its own layout, so its experts are distinct in memory too."""
    if format not in ("bfloat16", "fp8", "mxfp4") or not find_spec("kt_kernel"):
        return None
    from kt_kernel import kt_kernel_ext as kt

    def parts(matrix: torch.Tensor | Codes) -> list[torch.Tensor]:
        if format == "mxfp4":
            return [matrix.codes[:, ::2] | matrix.codes[:, 1::2] << 4, torch.exp2(matrix.scales - 127.0).bfloat16()]
        return [matrix.codes, matrix.scales] if format == "fp8" else [matrix, matrix]

    pool = kt.WorkerPoolConfig()
    pool.subpool_count, pool.subpool_numa_map, pool.subpool_thread_count = 1, [0], [torch.get_num_threads()]
    engine, stored, on_gpu = (
        kt.CPUInfer(pool),
        [parts(matrix) for matrix in matrices],
        torch.zeros(count, dtype=torch.bool),
    )
    config = kt.moe.MOEConfig(count, chosen, len(stored[2][0]), len(stored[0][0]), on_gpu.data_ptr())
    config.pool, config.max_len = engine.backend_, TOKENS
    for name, (codes, scales) in zip(("gate", "up", "down"), stored, strict=True):
        setattr(config, f"{name}_projs", [[codes.data_ptr()] * count])
        setattr(config, f"{name}_scales", [[0 if format == "bfloat16" else scales.data_ptr()] * count])
    if format != "bfloat16":
        config.quant_config.bits, config.quant_config.group_size = (8, 128) if format == "fp8" else (4, 32)
        config.quant_config.zero_point = False
    best, fallback = dict(
        bfloat16=("AMXBF16", "AVX2BF16"), fp8=("AMXFP8", "AVX2FP8"), mxfp4=("AMXFP4_KGroup", "AVX2MXFP4")
    )[format]
    layer = (getattr(kt.moe, f"{best}_MOE", None) or getattr(kt.moe, f"{fallback}_MOE"))(config)
    identity = torch.arange(count)
    engine.submit(layer.load_weights_task(identity.data_ptr()))
    engine.sync()

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, keep: object = (on_gpu, stored)) -> torch.Tensor:
        tokens, x = torch.tensor([len(x)], dtype=torch.int32), x.bfloat16()
        out = torch.empty_like(x)
        engine.submit(
            layer.forward_task(tokens.data_ptr(), chosen, *(t.data_ptr() for t in (ids, weights, x, out)), False)
        )
        engine.sync()
        return out

    return run


def measure(name: str, format: str, repeats: int) -> None:
    count, chosen, width, inner, _ = LAYERS[name]
    matrices = [random_matrix(format, *shape) for shape in ((inner, width), (inner, width), (width, inner))]
    with torch.device("meta"):
        experts = Experts(count, width, inner)
    for module, matrix in zip(experts.children(), matrices, strict=True):
        weight = matrix.pack() if isinstance(matrix, Codes) else Weight.of(matrix)
        module.store(Weight.stack(itertools.repeat(weight, count), count))
    use_kernels(experts, kernels := Kernels())
    x, ids, weights = (
        torch.randn(TOKENS, width),
        torch.rand(TOKENS, count).topk(chosen).indices,
        torch.rand(TOKENS, chosen),
    )
    limits, integer = Limits(kernels), format not in ("bfloat16", "fp8")
    runs = dict(ours=partial(seconds, partial(experts, x, ids, weights)), peak=partial(limits.arithmetic, integer))
    if peer := kt_kernel(format, matrices, count, chosen):
        expected = experts(x[:2], ids[:2], weights[:2])
        if (peer(x[:2], ids[:2], weights[:2]) - expected).norm() > 0.05 * expected.norm():
            raise SystemExit("kt-kernel computes something else, so its time would mean nothing")
        runs["kt"] = partial(seconds, partial(peer, x, ids, weights))
        runs["rest"] = partial(time.sleep, 0.3)  # its workers spin for a while after a call
    times = alternate(runs, repeats)
    ours, peak = median(times["ours"]), median(times["peak"])
    share = 6 * width * inner * chosen * TOKENS / ours / peak
    line = f"{name:12}{format:9}{TOKENS} tokens: {spread(times['ours'])} s, {share:.0%} of {peak / 1e9:.0f} GOP/s"
    print(line + (f"; kt-kernel {spread(times['kt'])} s, ours {median(times['kt']) / ours:.1f} x" if peer else ""))

    # Each call takes the experts that were used longest ago, so none is in cache.
    turns = torch.arange(count).view(-1, 1, chosen)
    sweep = partial(seconds, lambda: [experts(x[:1], turn, weights[:1]) for turn in turns])
    times = alternate(dict(ours=sweep, bandwidth=limits.memory_bandwidth), 2 * repeats)
    rate, bandwidth = (
        sum(t.nbytes for t in experts.state_dict().values()) / median(times["ours"]),
        median(times["bandwidth"]),
    )
    print(f"{'':21}1 token: {rate / 1e9:.1f} GB/s, {rate / bandwidth:.0%} of {bandwidth / 1e9:.1f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", help="only these")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    for name, (*_, formats) in LAYERS.items():
        for format in formats:
            if format in (options.formats or formats):
                measure(name, format, options.repeats)
