"""Prefill, decode, long contexts and batches beside ik_llama.cpp, which gets the better of `-rtr 0` and `-rtr 1`."""

import argparse
import csv
import json
import re
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
from common import GRANITE, alternate, print_machine
from engines import llama_bench
from peers import check_answers, convert_to_gguf, convertible_checkpoint, run

import moezoo
from moezoo.harness.speed import Limits, bytes_per_token, random_prompt, seconds, time_generate
from moezoo.loaders.convert import convert
from moezoo.loaders.hub import locate
from moezoo.loaders.load import Storage

GEMMA_LAYERS = ["sliding_attention", "sliding_attention", "full_attention"]
MODELS = {  # our format, theirs, and for random weights the changes to the published shape
    "Granite-bfloat16": (None, "BF16", None),
    "Granite-int8": ("int8", "Q8_0", None),
    "Granite-int4+int5": ("int4+int5", "Q4_K_M", None),
    "GPT-OSS-20B": ("int8", "Q8_0", dict(num_hidden_layers=4, mxfp4=True)),
    "GLM-4.5-Air": ("int4+int5", "Q4_K_M", dict(num_hidden_layers=3, n_routed_experts=64)),
    "GLM-4.7-Flash": ("int4+int5", "Q4_K_M", dict(num_hidden_layers=5, scoring_func="sigmoid")),  # or ik guesses
    "Qwen3-30B-A3B": ("int4+int5", "Q4_K_M", dict(num_hidden_layers=3)),
    "Qwen3.5-35B-A3B": ("int4+int5", "Q4_K_M", dict(num_hidden_layers=4)),
    "Gemma-4-26B-A4B": ("int4+int5", "Q4_K_M", dict(num_hidden_layers=3, layer_types=GEMMA_LAYERS)),
}
PROMPT, LONG, NEW, SEQUENCES = 512, 8192, 64, 16
SAMPLES = 4  # of a short work in each turn, of which llama-bench gives the mean. One lasts well under a second
WORKS = {"short": ["prefill", "decode"], "batch": ["16 sequences"], "long": ["prefill 8k", "decode at 8k"]}
Speeds = dict[str, float]  # tokens a second


def prepare(name: str, options: argparse.Namespace) -> None:
    """The same weights in each engine's format, made by its own tools."""
    ours, theirs, overrides = MODELS[name]
    gguf = options.keep / f"{name}.gguf"
    if gguf.exists():
        return
    with tempfile.TemporaryDirectory() as scratch:
        if overrides is None:
            source = locate(GRANITE, side_files=True)
        else:
            source = convertible_checkpoint(Path(scratch, name), name, **overrides)
        if not (options.keep / name).exists():
            convert(source, options.keep / name, Storage(ours))
        direct = name == "GPT-OSS-20B" or theirs == "BF16"  # the converter alone leaves MXFP4 as it is
        first = gguf if direct else Path(scratch, "whole.gguf")
        kind = theirs.lower() if direct else "bf16"
        convert_to_gguf(options.converter, source, first, kind)
        if not direct:
            run(options.binaries / "llama-quantize", first, gguf, theirs, torch.get_num_threads())


def ours(model: Any, work: str) -> Speeds:
    prompt = partial(random_prompt, model.config.vocab_size)
    time_generate(model, prompt(PROMPT, 1), 4)  # as the peers warm up: weights that lay idle may have been paged out
    if work == "short":
        prefill = mean(time_generate(model, prompt(PROMPT), 1).prefill_speed for _ in range(SAMPLES))
        bandwidth = Limits(model.model.kernels).memory_bandwidth()  # just before, since it changes with the host's load
        decode = mean(time_generate(model, prompt(1), NEW + 1).decode_speed for _ in range(SAMPLES))
        return dict(prefill=prefill, decode=decode, share=decode * bytes_per_token(model) / bandwidth)
    if work == "long":
        clock = time_generate(model, prompt(LONG), NEW + 1)
        return {"prefill 8k": clock.prefill_speed, "decode at 8k": clock.decode_speed}
    engine = moezoo.Engine(model)
    for seed in range(SEQUENCES):
        engine.add(prompt(16, seed), max_new_tokens=NEW + 1, eos_token_id=[])
    engine.step()
    return {"16 sequences": SEQUENCES * NEW / seconds(lambda: [engine.step() for _ in range(NEW)])}


def theirs(binaries: Path, gguf: Path, repack: int, work: str, batched_bench: Path | None = None) -> Speeds:
    common = ["-m", gguf, "-t", torch.get_num_threads()]
    if work == "batch":
        sizes = f"-tb {torch.get_num_threads()} -c 2048 -npp 16 -ntg {NEW} -npl {SEQUENCES}".split()
        text = run(batched_bench or binaries / "llama-batched-bench", *common, *sizes, *["-rtr"] * repack)
        return {"16 sequences": float(re.findall(r"^\| +16 \|.*", text, re.MULTILINE)[-1].split("|")[8])}
    sizes = f"-p {PROMPT} -n {NEW}" if work == "short" else f"-p 0 -n 0 -gp {LONG},{NEW} -ub 2048 -w 0 -v"
    samples = SAMPLES if work == "short" else 1
    text = run(binaries / "llama-bench", *common, *sizes.split(), "-rtr", repack, "-r", samples, "-o", "csv")
    rows = csv.DictReader(line for line in text.splitlines() if line.startswith(("build_commit,", '"')))
    speeds = [float(row["avg_ts"]) for row in rows]
    if work == "long":  # its log has the time of the prompt that it read first
        (milliseconds,) = re.findall(rf"prompt eval time = +([\d.]+) ms / +{LONG} tokens", text)
        speeds.insert(0, 1e3 * LONG / float(milliseconds))
    return dict(zip(WORKS[work], speeds, strict=True))


def compare(name: str, options: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Prints a row, and returns each column's two speeds."""
    model = moezoo.from_pretrained(options.keep / name)
    check_answers(options.binaries, options.keep / f"{name}.gguf", model)
    cells = []
    columns = {}
    for work in options.works:
        runs: dict[str, Callable[[], Any]] = {"ours": partial(ours, model, work)}
        for repack in (0, 1):
            runs[f"rtr {repack}"] = partial(theirs, options.binaries, options.keep / f"{name}.gguf", repack, work)
        for flash in (0, 1) if options.llama_cpp and work == "short" else ():
            runs[f"llama.cpp {flash}"] = partial(
                llama_bench, options.llama_cpp, options.keep / f"{name}.gguf", flash, SAMPLES
            )
        for repack in (0, 1) if options.varied_batches and work == "batch" else ():
            runs[f"varied, rtr {repack}"] = partial(runs[f"rtr {repack}"], batched_bench=options.varied_batches)
        results = alternate(runs, 1 if work == "long" else options.repeats)
        for column in WORKS[work]:
            speeds = {engine: median(own[column] for own in rounds) for engine, rounds in results.items()}
            print(f"{name}, {column}:", {engine: round(own, 1) for engine, own in speeds.items()}, file=sys.stderr)
            mine = speeds.pop("ours")
            varied = [speeds.pop(engine) for engine in list(speeds) if engine.startswith("varied")]
            best = max(speeds.values())
            columns[column] = mine, best
            more = f", {median(own['share'] for own in results['ours']):.0%}" if column == "decode" else ""
            more += f"; varied {max(varied):.1f} / {mine / max(varied):.2f}" if varied else ""
            cells.append(f"{mine:.1f} / {best:.1f} / {mine / best:.2f}{more}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)
    return columns


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binaries", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("converter", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
    parser.add_argument("keep", type=Path, help="a folder for both engines' files, which take 30 GB")
    parser.add_argument(
        "--llama-cpp", type=Path, help="llama.cpp's llama-bench; in the short works the faster peer counts"
    )
    parser.add_argument(
        "--varied-batches", type=Path, help="also time this llama-batched-bench, changed to feed random tokens"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--works", nargs="*", choices=WORKS, default=list(WORKS))
    parser.add_argument("--repeats", type=int, default=3, help="the long works run once")
    parser.add_argument("--json", type=Path, help="also write the results here, for chart.py")
    options = parser.parse_args()
    for name in options.models:
        prepare(name, options)
    print_machine()
    print("Tokens a second: ours / theirs / the ratio. Decode also has our share of the memory bandwidth.")
    print(f"| Model | {' | '.join(column for work in options.works for column in WORKS[work])} |")
    results = {name: compare(name, options) for name in options.models}
    if options.json:
        options.json.write_text(json.dumps(results))
