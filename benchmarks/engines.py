"""Granite's prefill and decode, in tokens a second, beside transformers, llama.cpp and any llama-bench."""

import argparse
import copy
import json
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from common import GRANITE, alternate, print_machine, spread

import moezoo
from moezoo.harness.speed import Limits, bytes_per_token, random_prompt, seconds, time_generate

PROMPT, NEW = 512, 64
PEER_FORMATS = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_K_M"}
Run = Callable[[], dict[str, float]]  # {"prefill": tokens a second, "decode": the same}


def through_generate(model: Any, context: int) -> Run:
    """Serves moezoo and transformers alike. With a context, only decode is timed."""
    vocabulary = model.config.vocab_size
    time_generate(model, random_prompt(vocabulary, 8), 2)
    if context:
        prompt = random_prompt(vocabulary, context + 1)
        cache = model(prompt[:, :-1], logits_to_keep=1).cache
        return lambda: dict(decode=time_generate(model, prompt, NEW + 1, cache=copy.deepcopy(cache)).decode_speed)
    return lambda: dict(
        prefill=time_generate(model, random_prompt(vocabulary, PROMPT), 1).prefill_speed,
        decode=time_generate(model, random_prompt(vocabulary, 1), NEW + 1).decode_speed,
    )


def llama_cpp(path: Path, context: int, flash_attention: bool) -> Run:
    """As llama-bench does it: random tokens, and no sampling."""
    from llama_cpp import Llama

    threads = dict(n_threads=torch.get_num_threads(), n_threads_batch=torch.get_num_threads())
    llama = Llama(str(path), n_ctx=max(context + NEW, PROMPT), flash_attn=flash_attention, verbose=False, **threads)
    ids = random_prompt(llama.n_vocab(), max(context, PROMPT))[0].tolist()
    llama.eval(ids[: context or 64])

    def speed(batches: list[list[int]]) -> float:
        llama.n_tokens = context
        return sum(map(len, batches)) / seconds(lambda: [llama.eval(batch) for batch in batches])

    work = ({} if context else dict(prefill=[ids[:PROMPT]])) | dict(decode=[[token] for token in ids[:NEW]])
    return lambda: {name: speed(batches) for name, batches in work.items()}


def llama_bench(command: str, path: Path, context: int) -> Run:
    words = [*shlex.split(command), "-m", str(path), "-t", str(torch.get_num_threads()), "-r", "1", "-o", "json"]
    sizes = f"-p {PROMPT} -n {NEW}"
    if context:  # ik_llama.cpp and llama.cpp spell it differently
        is_ik = "-gp " in subprocess.run([words[0], "--help"], capture_output=True, text=True).stdout
        sizes = f"-p 0 -n 0 -gp {context},{NEW}" if is_ik else f"-p 0 -n {NEW} -d {context}"

    def run() -> dict[str, float]:
        text = subprocess.run(words + sizes.split(), capture_output=True, text=True, check=True).stdout
        return {"decode" if row["n_gen"] else "prefill": row["avg_ts"] for row in json.loads(text[text.index("[\n") :])}

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=PEER_FORMATS, default=list(PEER_FORMATS))
    parser.add_argument("--gguf", type=Path, help="a folder with BF16.gguf, Q8_0.gguf and Q4_K_M.gguf")
    parser.add_argument("--llama-bench", action="append", default=[], help="a binary and its flags; may be repeated")
    parser.add_argument("--no-transformers", action="store_true", help="it otherwise runs beside int8")
    parser.add_argument("--context", type=int, default=0, help="time only decode, after this many tokens")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the results here, for chart.py")
    options = parser.parse_args()
    if options.llama_bench and not options.gguf:
        parser.error("--llama-bench needs --gguf")
    print_machine()
    everything = {}
    for format in options.formats:
        ours = moezoo.from_pretrained(GRANITE, quantize=None if format == "bfloat16" else format)
        runs = {"moezoo": through_generate(ours, options.context)}
        for dtype in ("bfloat16", "float32") if format == "int8" and not options.no_transformers else ():
            stock = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=dtype)
            runs[f"transformers {dtype}"] = through_generate(stock, options.context)
        if options.gguf:
            path = options.gguf / f"{PEER_FORMATS[format]}.gguf"
            runs["llama.cpp"] = llama_cpp(path, options.context, flash_attention=False)
            runs["llama.cpp, flash"] = llama_cpp(path, options.context, flash_attention=True)
            for command in options.llama_bench:
                runs[" ".join(["llama-bench", *shlex.split(command)[1:]])] = llama_bench(command, path, options.context)
        results = alternate(runs | dict(bandwidth=Limits(ours.model.kernels).memory_bandwidth), options.repeats)
        bandwidth = median(results.pop("bandwidth"))
        speeds = {name: {work: [run[work] for run in rounds] for work in rounds[0]} for name, rounds in results.items()}
        for name, by_work in speeds.items():
            ratios = {work: median(speeds["moezoo"][work]) / median(values) for work, values in by_work.items()}
            cells = (f"{work} {spread(values):24} ours {ratios[work]:.2f} x" for work, values in by_work.items())
            print(f"{format:9}{name:23}{'   '.join(cells)}")
        share = median(speeds["moezoo"]["decode"]) * bytes_per_token(ours) / bandwidth
        print(f"{format:9}our decode reads weights at {share:.0%} of {bandwidth / 1e9:.1f} GB/s", flush=True)
        everything[format] = speeds
    if options.json:
        options.json.write_text(json.dumps(everything))


if __name__ == "__main__":
    main()
