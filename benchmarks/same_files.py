"""The same GGUF files in moezoo and in ik_llama.cpp, which gets the better of `-rtr 0` and `-rtr 1` for speed."""

import argparse
import json
import re
import sys
from functools import partial
from pathlib import Path
from statistics import median

import torch
from against_ik import ours, theirs
from common import alternate, print_machine
from peers import check_answers, run

import moezoo

# In a new process, after the imports.
LOAD = """
import json, resource, sys, time
from moezoo import from_pretrained
held = int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
start = time.perf_counter()
model = from_pretrained(sys.argv[1])
seconds = time.perf_counter() - start
peak = next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([seconds, peak - held]))
"""


def our_load(path: Path) -> list[float]:
    return json.loads(run(sys.executable, "-c", LOAD, path).splitlines()[-1])


def their_load(binaries: Path, path: Path) -> float:
    options = f"-t {torch.get_num_threads()} -p 0 -n 1 -r 1 -w 0 -rtr 1 -v".split()
    text = run(binaries / "llama-bench", "-m", path, *options)
    return float(re.findall(r"load time = +([\d.]+) ms", text)[0]) / 1e3


def compare(path: Path, binaries: Path, repeats: int) -> None:
    loads = alternate(dict(ours=partial(our_load, path), theirs=partial(their_load, binaries, path)), repeats)
    seconds, memory = map(median, zip(*loads["ours"], strict=True))
    model = moezoo.from_pretrained(path)
    check_answers(binaries, path)
    runs = {f"rtr {repack}": partial(theirs, binaries, path, repack, "short") for repack in (0, 1)}
    results = alternate({"ours": partial(ours, model, "short")} | runs, repeats)
    pairs = []
    for column in ("prefill", "decode"):
        mine, *others = (median(speeds[column] for speeds in rounds) for rounds in results.values())
        pairs.append((mine, max(others)))
    cells = [
        f"{mine:.3g} / {other:.3g} / {mine / other:.2f}" for mine, other in [*pairs, (seconds, median(loads["theirs"]))]
    ]
    print(f"| {path.stem} | {' | '.join(cells)} | {memory / path.stat().st_size:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    print("Ours / theirs / the ratio. Memory is our peak while loading, over the file's size.")
    print("| File | Prefill, tokens/s | Decode, tokens/s | Load, s | Memory |")
    for path in options.files:
        compare(path, options.binaries, options.repeats)
