"""Families with no trained weights at hand, at published shapes in int8: against peers, and with drafts."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import transformers
from common import alternate, print_machine, random_checkpoint, spread
from engines import llama_cpp, through_generate

import moezoo
from moezoo.harness.speed import random_prompt, seconds

MODELS = {"Falcon-H1-0.5B": {}, "GLM-4.7-Flash": dict(num_hidden_layers=4, draft=True)}
DRAFTS = 3


def against_peers(ours: Any, folder: Path, repeats: int) -> None:
    """One peer at a time, since together they need more than 24 GiB."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    peers = {
        f"transformers {dtype}": lambda dtype=dtype: through_generate(load(folder, dtype=dtype), 0)
        for dtype in ("bfloat16", "float32")
    }
    if (gguf := folder / "Q8_0.gguf").exists():
        peers["llama.cpp"] = partial(llama_cpp, gguf, 0, True)
    for name, peer in peers.items():
        results = alternate(dict(ours=through_generate(ours, 0), peer=peer()), repeats)
        for work in ("prefill", "decode"):
            mine, theirs = ([run[work] for run in rounds] for rounds in results.values())
            ratio = median(mine) / median(theirs)
            print(f"  {work:8}ours {spread(mine):24}{name:22}{spread(theirs):24}{ratio:.2f} x", flush=True)


def cost_of_drafting(model: Any) -> None:
    cache, draft_cache = model(random_prompt(30000, 128), logits_to_keep=1).cache, model.mtp.new_cache()
    ids = random_prompt(30000, DRAFTS + 1, seed=1)
    x = model.get_input_embeddings()(ids[:, :1])

    def check(count: int) -> None:
        model(ids[:, :count], cache=cache)
        cache.crop(-count)

    work = dict(decode=partial(check, 1), check=partial(check, DRAFTS + 1), head=partial(model.lm_head, x))
    work["layer"] = lambda: model.mtp(x, x, model.model.new_step(ids[:, :1]), draft_cache)
    work["head of 4"] = partial(model.lm_head, x.repeat(1, DRAFTS + 1, 1))
    times = {
        name: median(t)
        for name, t in alternate({name: partial(seconds, run) for name, run in work.items()}, 15).items()
    }
    print("  ms: " + ", ".join(f"{name} {1e3 * value:.1f}" for name, value in times.items()))
    for layers in (4, 47):  # 47, the published depth, is an estimate: the layers' share of each time is scaled
        decode = times["head"] + (times["decode"] - times["head"]) * layers / 4
        check_all = times["head of 4"] + (times["check"] - times["head of 4"]) * layers / 4
        cost = (check_all + DRAFTS * (times["layer"] + times["head"])) / decode
        pays = f"{(cost - 1) / DRAFTS:.0%} of drafts are accepted" if cost < DRAFTS + 1 else "never"
        print(
            f"  {layers} layers: checking {DRAFTS + 1} tokens costs {check_all / decode:.2f} steps, "
            f"and a round {cost:.2f}; pays when {pays}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true", help="only the cost of drafting")
    parser.add_argument("--keep", type=Path, help="keep the checkpoints here; llama.cpp runs any Q8_0.gguf put in one")
    options = parser.parse_args()
    print_machine()
    for name in options.models:
        print(name, MODELS[name])
        with tempfile.TemporaryDirectory() as scratch:
            if not (folder := Path(options.keep or scratch, name)).exists():
                random_checkpoint(folder, name, **MODELS[name])
            ours = moezoo.from_pretrained(folder, quantize="int8", mtp="draft" in MODELS[name])
            if ours.mtp:
                cost_of_drafting(ours)
            if not options.no_peers:
                against_peers(ours, folder, options.repeats)
