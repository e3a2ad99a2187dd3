"""A GPT-OSS-20B of full size, with random MXFP4 weights: load, generate, and report the peak. Needs 14 GB of disk."""

import argparse
import tempfile
import time
from pathlib import Path

from common import in_new_process, memory, print_machine, random_checkpoint

from moezoo import from_pretrained
from moezoo.harness.speed import random_prompt, time_generate


def run(folder: Path) -> str:
    start = time.perf_counter()
    model = from_pretrained(folder)
    took = time.perf_counter() - start
    prompt = random_prompt(200_000, 128)
    clock = time_generate(model, prompt, 17)
    assert model(prompt[:, :4]).logits.isfinite().all()
    sizes = f"weights {model.get_memory_footprint() / 2**30:.2f} GiB, peak {memory('VmHWM') / 2**30:.2f} GiB"
    speeds = f"128-token prefill {clock.prefill_speed:.1f} tokens/s, decode {clock.decode_speed:.1f}"
    return f"loaded in {took:.1f} s; {sizes}; {speeds}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24, help="fewer, for a smaller machine")
    layers = parser.parse_args().layers
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_checkpoint(Path(scratch), "GPT-OSS-20B", mxfp4=True, num_hidden_layers=layers)
        print(in_new_process(run, folder))
