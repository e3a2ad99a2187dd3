"""What a round of GLM's draft layer costs, in plain decode steps, on a few random layers of GLM-4.7-Flash in int8."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from common import alternate, print_machine, random_checkpoint

import moezoo
from moezoo.engine.drafting import COMMON_TOKENS, MTP_DRAFTS, DraftLayerDrafter
from moezoo.harness.speed import random_prompt, seconds

LAYERS, PUBLISHED_LAYERS = 4, 47


def milliseconds(model: Any) -> dict[str, float]:
    cache = model(random_prompt(30000, 128), logits_to_keep=1).cache
    ids = random_prompt(30000, MTP_DRAFTS + 1, seed=1)
    x = model.get_input_embeddings()(ids[:, :1])
    drafter = DraftLayerDrafter(model, MTP_DRAFTS)

    def check(count: int) -> None:
        model(ids[:, :count], cache=cache)
        cache.crop(-count)

    work = {
        "decode": partial(check, 1),
        "check": partial(check, MTP_DRAFTS + 1),
        "head": partial(model.lm_head, x),
        "head of all": partial(model.lm_head, x.repeat(1, MTP_DRAFTS + 1, 1)),
        "draft": lambda: drafter.choose(drafter.advance(x, ids[:, :1], ids[:, :1]), COMMON_TOKENS),
    }
    times = alternate({name: partial(seconds, run) for name, run in work.items()}, 15)
    return {name: 1e3 * median(values) for name, values in times.items()}


if __name__ == "__main__":
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = random_checkpoint(Path(scratch), "GLM-4.7-Flash", num_hidden_layers=LAYERS, draft=True)
        times = milliseconds(moezoo.from_pretrained(folder, quantize="int8", mtp=True))
    print("ms: " + ", ".join(f"{name} {value:.1f}" for name, value in times.items()))
    for layers in (LAYERS, PUBLISHED_LAYERS):  # the second is an estimate: the layers' share of each time is scaled
        decode = times["head"] + (times["decode"] - times["head"]) * layers / LAYERS
        check = times["head of all"] + (times["check"] - times["head of all"]) * layers / LAYERS
        cost = (check + MTP_DRAFTS * times["draft"]) / decode
        print(
            f"{layers} layers: checking {MTP_DRAFTS + 1} tokens costs {check / decode:.2f} steps, and a round "
            f"{cost:.2f}; it pays when {(cost - 1) / MTP_DRAFTS:.0%} of drafts are accepted"
        )
