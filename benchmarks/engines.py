"""Prefill and decode in 8 bits, in tokens a second, beside transformers and llama.cpp."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from common import GRANITE, alternate, print_machine, spread
from peers import convertible_checkpoint, run

import moezoo
from moezoo.harness.speed import random_prompt, time_generate
from moezoo.loaders.hub import locate

MODELS = ["Granite", "Falcon-H1-0.5B"]  # the second has random weights
PROMPT, NEW = 512, 64
Run = Callable[[], dict[str, float]]  # {"prefill": tokens a second, "decode": the same}


def through_generate(model: Any) -> Run:
    """Serves moezoo and transformers alike."""
    vocabulary = model.config.vocab_size
    time_generate(model, random_prompt(vocabulary, 8), 2)
    return lambda: dict(
        prefill=time_generate(model, random_prompt(vocabulary, PROMPT), 1).prefill_speed,
        decode=time_generate(model, random_prompt(vocabulary, 1), NEW + 1).decode_speed,
    )


def llama_bench(program: Path, gguf: Path, flash_attention: int, samples: int = 1) -> dict[str, float]:
    sizes = f"-p {PROMPT} -n {NEW} -r {samples} -t {torch.get_num_threads()} -fa {flash_attention} -o jsonl".split()
    rows = [json.loads(line) for line in run(program, "-m", gguf, *sizes).splitlines() if line.startswith("{")]
    return {"decode" if row["n_gen"] else "prefill": row["avg_ts"] for row in rows}


def compare(name: str, scratch: Path, options: argparse.Namespace) -> None:
    source = locate(GRANITE, side_files=True) if name == "Granite" else convertible_checkpoint(scratch / name, name)
    runs = {"moezoo": through_generate(moezoo.from_pretrained(source, quantize="int8"))}
    for dtype in options.transformers:
        stock = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        runs[f"transformers {dtype}"] = through_generate(stock)
    if options.llama_cpp:
        program, converter = options.llama_cpp
        gguf = scratch / "Q8_0.gguf"
        run(sys.executable, converter, source, "--outfile", gguf, "--outtype", "q8_0")
        runs |= {f"llama.cpp -fa {flash}": partial(llama_bench, program, gguf, flash) for flash in (0, 1)}
    results = alternate(runs, options.repeats)
    for work in ("prefill", "decode"):
        speeds = {engine: [result[work] for result in rounds] for engine, rounds in results.items()}
        for engine, values in speeds.items():
            ratio = median(speeds["moezoo"]) / median(values)
            print(f"{name:16}{work:9}{engine:23}{spread(values):26}ours {ratio:.2f} x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--llama-cpp", type=Path, nargs=2, help="its llama-bench, and its convert_hf_to_gguf.py")
    parser.add_argument("--transformers", nargs="*", default=["bfloat16", "float32"], help="its dtypes")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, Path(scratch), options)
