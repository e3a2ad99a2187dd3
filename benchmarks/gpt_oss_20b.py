"""A GPT-OSS-20B of full size, with random MXFP4 weights: load, generate, and report the peak. Needs 14 GB of disk."""

import tempfile
from pathlib import Path

from common import in_new_process, memory, print_machine, random_checkpoint

import moezoo
from moezoo.harness.speed import random_prompt, time_generate


def run(folder: Path) -> str:
    model = moezoo.from_pretrained(folder)
    prompt = random_prompt(200_000, 128)
    clock = time_generate(model, prompt, 17)
    assert model(prompt[:, :4]).logits.isfinite().all()
    sizes = f"weights {model.get_memory_footprint() / 2**30:.2f} GiB, peak {memory('VmHWM') / 2**30:.2f} GiB"
    return f"{sizes}; 128-token prefill {clock.prefill_speed:.1f} tokens/s, decode {clock.decode_speed:.1f}"


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        print(in_new_process(run, random_checkpoint(Path(scratch), "GPT-OSS-20B", mxfp4=True)))
