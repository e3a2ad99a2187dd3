"""The speed of experts in the formats that `convert --size` adds, relative to int4, at Granite's shapes."""

import argparse
from functools import partial
from statistics import median

import torch
from common import alternate, print_machine

from moezoo.formats import Weight
from moezoo.formats.feedback import round_matrix
from moezoo.formats.quantize import quantize_packed
from moezoo.harness.speed import seconds
from moezoo.layers import Experts
from moezoo.layers.base import use_kernels
from moezoo.ops.dispatch import Kernels

LAYERS, EXPERTS, CHOSEN, WIDTH, INNER = 12, 32, 8, 1024, 512


def layers_in(format: str) -> torch.nn.ModuleList:
    with torch.device("meta"):
        layers = torch.nn.ModuleList(Experts(EXPERTS, WIDTH, INNER) for _ in range(LAYERS))
    for matrix in (own for layer in layers for own in layer.projections().values()):
        values = torch.randn(matrix.shape[1:]) / 32
        one = quantize_packed(values, format) if format == "int4" else round_matrix(values, format, None).pack()
        matrix.store(Weight.stack([one] * EXPERTS, EXPERTS))
    return layers


def run(layers: torch.nn.ModuleList, passes: list[tuple[torch.Tensor, ...]]) -> None:
    for arguments in passes:
        for layer in layers:
            layer(*arguments)


def inputs(tokens: int) -> tuple[torch.Tensor, ...]:
    weights, ids = torch.rand(tokens, EXPERTS).topk(CHOSEN)
    return torch.randn(tokens, WIDTH), ids, weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isas", nargs="+", default=[Kernels().isa])
    print_machine()
    models = {format: layers_in(format) for format in ("int4", "nl4", "nl3", "nl2")}
    works = dict(Prefill=[inputs(512)], Decode=[inputs(1) for _ in range(24)])
    print("| ISA | Work | nl4 | nl3 | nl2 |")
    for isa in parser.parse_args().isas:
        for layers in models.values():
            use_kernels(layers, Kernels(isa=isa))
        for work, passes in works.items():
            times = alternate({name: partial(seconds, partial(run, own, passes)) for name, own in models.items()}, 21)
            usual = times.pop("int4")
            ratios = [median(a / b for a, b in zip(usual, own, strict=True)) for own in times.values()]
            print(f"| {isa} | {work} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
