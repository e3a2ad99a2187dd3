"""Families with no trained weights at hand, at published shapes in int8: against transformers, and with drafts."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import transformers
from common import alternate, print_machine, random_checkpoint, spread

import moezoo
from moezoo.harness.speed import random_prompt, seconds, time_generate

MODELS = {"Falcon-H1-0.5B": {}, "GLM-4.7-Flash": dict(num_hidden_layers=4, draft=True)}
DRAFTS = 3


def against_transformers(ours: Any, folder: Path, repeats: int) -> None:
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = {"moezoo int8": ours} | {
        f"transformers {dtype}": load(folder, dtype=dtype) for dtype in ("bfloat16", "float32")
    }
    for work, length, new in (("decode", 1, 17), ("prefill", 512, 1)):
        runs = {
            name: partial(time_generate, model, random_prompt(30000, length), new) for name, model in models.items()
        }
        speeds = {
            name: [getattr(c, f"{work}_speed") for c in clocks] for name, clocks in alternate(runs, repeats).items()
        }
        for name, values in speeds.items():
            print(
                f"  {work:8}{name:22}{spread(values):26} ours {median(speeds['moezoo int8']) / median(values):.2f} x",
                flush=True,
            )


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
    parser.add_argument("--no-transformers", action="store_true", help="only the cost of drafting")
    options = parser.parse_args()
    print_machine()
    for name in options.models:
        print(name, MODELS[name])
        with tempfile.TemporaryDirectory() as scratch:
            folder = random_checkpoint(Path(scratch), name, **MODELS[name])
            ours = moezoo.from_pretrained(folder, quantize="int8", mtp="draft" in MODELS[name])
            if ours.mtp:
                cost_of_drafting(ours)
            if not options.no_transformers:
                against_transformers(ours, folder, options.repeats)
