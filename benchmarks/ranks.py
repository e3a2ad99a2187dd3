"""Granite int8 on two ranks of one thread, against one process on one thread. An argument names another model."""

import os
import subprocess
import sys
from statistics import median

from common import GRANITE, print_machine, spread

import moezoo
from moezoo.harness.speed import random_prompt, time_generate


def compare(name: str) -> None:
    """The first rank also holds the whole model. While it times that, the other sleeps in a barrier."""
    import torch.distributed as dist

    shared = moezoo.from_pretrained(name, quantize="int8", expert_parallel=True)
    alone = moezoo.from_pretrained(name, quantize="int8") if shared.ranks.rank == 0 else None
    speeds, memory_sum = dict(alone=[], memory=[], gloo=[]), shared.ranks.shared
    for _ in range(5):
        for way, values in speeds.items():
            shared.ranks.shared = memory_sum if way == "memory" else None
            if model := alone if way == "alone" else shared:
                values.append(time_generate(model, random_prompt(49000, 1), 33).decode_speed)
            dist.barrier()
    if alone:
        print(f"a rank holds {shared.get_memory_footprint() / alone.get_memory_footprint():.1%} of the weights")
        for way, values in speeds.items():
            print(f"{way:7} decode {spread(values)} tokens/s, {median(values) / median(speeds['alone']):.2f} x")


if "RANK" in os.environ:
    compare(sys.argv[1] if sys.argv[1:] else GRANITE)
else:
    print_machine()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    subprocess.run(
        [*launcher, *sys.argv], env=os.environ | dict(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo"), check=True
    )
