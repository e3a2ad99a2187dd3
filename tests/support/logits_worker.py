"""Saves the logits of some models, from another build or machine: logits_worker.py OUT FOLDER..."""

import os
import sys

import torch

import moezoo
from moezoo.kernels import _native

IDS = torch.arange(20)[None] * 11 + 8


@torch.no_grad()
def logits(folder, **options):
    """A prefill, a plain step, a recorded one and a replay."""
    model = moezoo.from_pretrained(folder, backend="native", exact=True, **options)
    cache = model.new_cache()
    return torch.cat([model(piece, cache=cache).logits for piece in IDS.split([17, 1, 1, 1], 1)], 1)


def all_logits(folders):
    return [logits(folder, quantize=quantize) for folder in folders for quantize in (None, "int4")]


if __name__ == "__main__":
    results = {}
    for os.environ["MOEZOO_ISA"] in _native.usable_isas():
        results[os.environ["MOEZOO_ISA"]] = all_logits(sys.argv[2:])
    torch.save(results, sys.argv[1])
