"""A token's logits do not depend on the other tokens of its pass. docs/accuracy.md lists the exceptions."""

import random

import pytest
import torch
from helpers import FAMILIES, decode, in_pieces, prompt

import moezoo
from moezoo import ops
from moezoo.models.decoder import Block

RECURRENT = ["falcon_h1", "glm5_next", "qwen3_next", "qwen3_5_moe", "nemotron_h", "granitemoehybrid"]
LATENT = ["glm4_moe_lite", "deepseek_v3", "kimi_k25", "glm_moe_dsa", "deepseek_v32"]
LENGTH = 290  # past the first segment of keys


def cut_at_random(total, longest, seed):
    rng, sizes = random.Random(seed), [longest]
    while sum(sizes) < total:
        sizes.append(min(rng.randint(1, longest), total - sum(sizes)))
    return sizes


@pytest.mark.every_family
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_prompt_cut_at_random_gives_the_bits_of_decode(checkpoint, family):
    options = [dict(quantize="int8"), dict(quantize="int4+int5", cache_dtype="int8")][FAMILIES.index(family) % 2]
    model, ids = moezoo.from_pretrained(checkpoint(family), **options), prompt(1, LENGTH)
    longest = 16 if family in RECURRENT + LATENT else 200
    expected = decode(model, ids)
    assert torch.equal(in_pieces(model, ids, cut_at_random(LENGTH, longest, seed=0)), expected)
    if family in LATENT:  # longer passes transpose the key projection, and so agree only with each other
        assert torch.equal(in_pieces(model, ids, [100, 50, 98, 42]), in_pieces(model, ids, [17] * 16 + [18]))


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@torch.no_grad()
def test_other_sequences_change_no_bit(checkpoint, family):
    model, ids = moezoo.from_pretrained(checkpoint(family), quantize="int8"), prompt(20, 30)
    together = in_pieces(model, ids, [27, 1, 2])
    assert torch.equal(together[7], model(ids[7:8]).logits[0])


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1", "gemma4", "nemotron_h", "glm5_next", "deepseek_v4"])
@pytest.mark.every_family
@torch.no_grad()
def test_the_last_mlp_runs_only_for_the_logits_that_are_kept(checkpoint, family, monkeypatch):
    model, ids = moezoo.from_pretrained(checkpoint(family), quantize="int8"), prompt(2, 40)
    whole, places, seen = model(ids).logits, torch.tensor([30, 3]), []
    fused = ops.experts.native_form, ops.dense_mlp.native_form
    for op, form in zip((ops.experts, ops.dense_mlp), fused, strict=True):
        monkeypatch.setattr(op, "native_form", lambda k, x, *rest, form=form: seen.append(x) or form(k, x, *rest))
    assert torch.equal(model(ids, logits_to_keep=places).logits, whole[:, places])
    assert model(ids, logits_to_keep=places[:0]).logits.shape == whole[:, :0].shape
    assert torch.equal(model(ids, logits_to_keep=3).logits, whole[:, -3:])
    assert seen[-1].shape[:-1].numel() == 6


@torch.no_grad()
def test_a_hook_or_a_wrapping_block_still_sees_every_token(checkpoint):
    class Wrapping(Block):
        @ops.replayable
        def forward(self, x, step, cache):
            return super().forward(x, step, cache) + x

    model, ids, seen = moezoo.from_pretrained(checkpoint("granitemoe"), quantize="int8"), prompt(1, 40), []
    with model.model.layers[-1].mlp.register_forward_hook(lambda _, __, out: seen.append(out.shape[1])):
        model(ids, logits_to_keep=1)
    assert seen == [40]
    model.model.layers[-1].__class__ = Wrapping
    assert torch.equal(model(ids, logits_to_keep=1).logits, model(ids).logits[:, -1:])
