"""The two ranks of test_documented_commands.py: two_ranks.py CHECKPOINT SCRATCH"""

import multiprocessing
import os
import runpy
import sys
import time
from pathlib import Path

import torch

from moezoo import from_pretrained

folder = sys.argv[1]
scratch = Path(sys.argv[2])


def run(rank):
    os.environ["RANK"] = str(rank)
    ids = torch.load(scratch / "ids.pt")
    for shared_memory in "01":
        os.environ["MOEZOO_SHARED_MEMORY"] = shared_memory
        model = from_pretrained(folder, exact=True, expert_parallel=True)
        torch.save(model(ids).logits, scratch / f"{rank}-{shared_memory}.pt")

    sys.argv = ["moezoo", "generate", folder, "--prompt", "Hi there", "--max-new-tokens", "6", "--expert-parallel"]
    try:
        runpy.run_module("moezoo", run_name="__main__")
    except SystemExit as end:
        assert not end.code
    sys.stdout.flush()

    os.environ["MOEZOO_RANK_TIMEOUT"] = "2"
    model = from_pretrained(folder, expert_parallel=True)
    if rank == 1:
        time.sleep(60)  # hangs, until it is ended below
        return
    start = time.monotonic()
    try:
        model(ids)
    except Exception:
        (scratch / "waited").write_text(str(time.monotonic() - start))


# Forked before any work is done, which saves importing torch twice.
ranks = [multiprocessing.get_context("fork").Process(target=run, args=[rank]) for rank in range(2)]
for process in ranks:
    process.start()
ranks[0].join(300)
for process in ranks:
    process.kill()
    process.join()
sys.exit(ranks[0].exitcode)
