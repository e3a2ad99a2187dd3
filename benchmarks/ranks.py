"""Granite int8 on two ranks of one thread, against one process.  An argument names another model."""

import os
import sys
from statistics import median

import torch
from common import GRANITE, print_machine, spread

import moezoo
from moezoo.harness.speed import random_prompt, time_generate
from moezoo.parallel.launch import launch

ROUNDS = 9


def compare(name: str) -> None:
    """The first rank also holds the whole model. While it times that, the other sleeps in a barrier."""
    import torch.distributed as dist

    shared = moezoo.from_pretrained(name, quantize="int8", expert_parallel=True)
    alone = moezoo.from_pretrained(name, quantize="int8") if shared.ranks.rank == 0 else None
    os.environ["MOEZOO_SHARED_MEMORY"] = "0"
    over_gloo = moezoo.from_pretrained(name, quantize="int8", expert_parallel=True)
    ways = {"one thread": alone, "two threads": alone, "two ranks": shared, "two ranks, gloo": over_gloo}
    speeds = {way: [] for way in ways}
    for _ in range(ROUNDS):
        for way, model in ways.items():
            torch.set_num_threads(2 if way == "two threads" else 1)
            if model:
                speeds[way].append(time_generate(model, random_prompt(49000, 1), 65).decode_speed)
            dist.barrier()
    if alone:
        print(f"a rank holds {shared.get_memory_footprint() / alone.get_memory_footprint():.1%} of the weights")
        for way, values in speeds.items():
            print(f"{way:15} decode {spread(values)} tokens/s, {median(values) / median(speeds['one thread']):.2f} x")


if "RANK" in os.environ:
    compare(sys.argv[1] if sys.argv[1:] else GRANITE)
else:
    print_machine()
    sys.exit(launch(2, sys.argv))
