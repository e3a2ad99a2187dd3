"""Every way of generating, with the options that users get: rounded activations and a float16 cache.

Rounding can tip a near tie, so a token counts as right if transformers finds it nearly as likely as its own best.
"""

import copy

import pytest
import torch
from helpers import FAMILIES, left_padded, load, prompt, quick_for, stock

import moezoo

FREELY = dict(max_new_tokens=10, eos_token_id=None, pad_token_id=0)
REPEATING = prompt(1, 6).repeat(1, 4)


def padded(model):
    ids, mask = left_padded((17, 24, 5))
    out = model.generate(ids, attention_mask=mask, **FREELY)
    return [(row[:24][real.bool()].tolist(), row[24:].tolist()) for row, real in zip(out, mask, strict=True)]


def chunked(model):
    return [(prompt()[0].tolist(), model.generate(prompt(), prefill_chunk_size=7, **FREELY)[0, 40:].tolist())]


def from_a_copied_cache(model):
    cache = copy.deepcopy(model(prompt()[:, :31]).cache)
    return [(prompt()[0].tolist(), model.generate(prompt(), cache=cache, **FREELY)[0, 40:].tolist())]


def drafted(model):
    out = model.generate(REPEATING, prompt_lookup_num_tokens=3, **FREELY)
    return [(REPEATING[0].tolist(), out[0, 24:].tolist())]


def hooked(model):
    with model.model.layers[1].mlp.register_forward_hook(lambda *_: None):
        return chunked(model)


def in_an_engine(model):
    """The later requests go on from the earlier ones, and one drafts."""
    engine = moezoo.Engine(model, cache_memory=0.05, max_running=2, prefill_chunk_size=16)
    prompts = [prompt(1, length)[0].tolist() for length in (9, 30, 30, 50)]
    ways = {}, {}, dict(prompt_lookup_num_tokens=2), {}
    requests = [engine.add(a, max_new_tokens=10, eos_token_id=[], **b) for a, b in zip(prompts, ways, strict=True)]
    while engine.busy:
        engine.step()
    assert requests[2].cached_tokens == 29 and requests[3].cached_tokens >= 29
    return [(ids, request.tokens) for ids, request in zip(prompts, requests, strict=True)]


@pytest.mark.parametrize(("quantize", "margin"), [(None, 0.02), ("int8", 0.75)])
@pytest.mark.parametrize("family", quick_for("gpt_oss", "glm_moe_dsa", "falcon_h1", among=FAMILIES))
@torch.no_grad()
def test_each_way_of_generating_gives_transformers_choices(checkpoint, family, quantize, margin):
    model = load(checkpoint(family), "auto", exact=False, quantize=quantize)
    for way in (padded, chunked, from_a_copied_cache, drafted, hooked, in_an_engine):
        shortfalls = []
        for ids, tokens in way(model):
            logits = stock(checkpoint(family))(torch.tensor([ids + tokens[:-1]])).logits[0, -10:]
            shortfalls += (logits.amax(-1) - logits[range(10), tokens]).tolist()
        # A near tie of experts or keys moves a token's logits far. A random token falls short by about 3.
        assert sum(shortfall > margin for shortfall in shortfalls) <= len(shortfalls) // 5, way.__name__
