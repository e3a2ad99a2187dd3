"""The memory that the kernels are given: it stays where it is, and holds any value."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing  # teaches ForkingPickler to move tensors into shared memory
from helpers import FAMILIES, assert_close, decode, in_pieces, load, prompt, quick_for, stock

import moezoo
from moezoo import ops
from moezoo.layers import Attention


def steps(model, ids, cache):
    """Memory that torch has freed is filled with NaN before each."""
    logits = []
    for token in ids.split(1, 1):
        litter = [torch.full_like(own, torch.nan) for state in cache.states() for own in state.tensors() * 4]
        logits.append(model(token, cache=cache).logits)
        assert all(own.isnan().all() for own in litter)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("family", quick_for("gpt_oss", "glm5_next", among=FAMILIES))
@torch.no_grad()
def test_a_cache_that_was_sent_to_another_process_goes_on_in_both(checkpoint, family):
    """A queue pickles it so. The two then read different tokens, by turns."""
    model = load(checkpoint(family))
    ids = torch.cat([prompt(1, 20).repeat(2, 1), prompt(2, 6, seed=1)], 1)
    cache = model(ids[:1, :17]).cache
    steps(model, ids[:1, 17:20], cache)
    caches = cache, pickle.loads(ForkingPickler.dumps(cache))
    rounds = [[steps(model, ids[row, None, i, None], caches[row]) for row in (0, 1)] for i in range(20, 26)]
    assert_close(torch.cat([torch.cat(own) for own in rounds], 1), stock(checkpoint(family))(ids).logits[:, 20:])


@pytest.mark.parametrize("batch", [1, 2])
@torch.no_grad()
def test_a_mixer_may_send_away_what_the_cache_gives_it(checkpoint, batch):
    class Sending(Attention):
        def forward(self, x, step, cache):
            ops.store(x[:, :, None], cache["keys"], step, torch.float32)
            return ops.for_each_sequence(self.running_sum, step, x, cache["keys"])

        def running_sum(self, x, held):
            return held.share_memory_()[0].cumsum(0)[-len(x) :] / 10

    model = load(checkpoint("granitemoe"))
    model.model.layers[1].self_attn.__class__ = Sending
    ids = prompt(batch, 9)
    assert_close(steps(model, ids, model.new_cache()), model(ids).logits)


def test_weights_may_move_between_a_pass_and_its_backward_pass(checkpoint):
    gradients = []
    for moves in (False, True):
        model = load(checkpoint("gpt_oss"), quantize="int8")
        x = model.get_input_embeddings()(prompt(1, 6)).requires_grad_()
        loss = model(inputs_embeds=x).logits.square().mean()
        if moves:
            model.share_memory()
        litter = [torch.full_like(own, 77) for own in [*model.buffers()] * 4]
        gradients += torch.autograd.grad(loss, x)
        del litter
    assert torch.equal(*gradients)


def test_second_derivatives_leave_out_the_bias(checkpoint):
    results = []
    for backend in ("native", "torch"):
        projection = load(checkpoint("gpt_oss"), backend, quantize="int8").model.layers[0].self_attn.q_proj
        x = torch.linspace(-1, 1, 64)[None].requires_grad_()
        (first,) = torch.autograd.grad(projection(x).pow(3).sum(), x, create_graph=True)
        results += torch.autograd.grad(first.sum(), x)
    assert_close(*results, tolerance=1e-3)


LARGE = dict(  # a weight that goes into the cache, and one that makes up for it
    granitemoe=("v_proj", "o_proj"), gpt_oss=("k_proj", "q_proj"), glm4_moe_lite=("kv_a_layernorm", "kv_b_proj")
)


def enlarge(model, family):
    """The logits stay as they were."""
    attention = model.model.layers[1].self_attn
    stored, other = map(attention.get_submodule, LARGE[family])
    for parameter in stored.parameters():
        parameter.mul_(2.0**18)
    for parameter in [other.weight] if family == "granitemoe" else other.parameters():
        parameter.div_(2.0**18)


@pytest.mark.parametrize("options", [{}, dict(backend="torch", cache_dtype="float16")], ids=["default", "torch"])
@pytest.mark.parametrize("sizes", [[1] * 12, [12], [200]], ids=["replayed", "short", "long"])
@pytest.mark.parametrize("family", LARGE)
@torch.no_grad()
def test_a_value_too_large_for_float16_widens_the_cache(checkpoint, family, sizes, options):
    model = moezoo.from_pretrained(checkpoint(family), **options)
    ids = prompt(2, sum(sizes))
    expected = in_pieces(model, ids, sizes)
    enlarge(model, family)
    for _ in range(3):  # a plain pass, then a recorded one, then a replay
        errors = (in_pieces(model, ids, sizes) - expected).abs().amax(-1)
        assert errors.isfinite().all() and errors.quantile(0.9) < 0.02  # a near tie of experts moves a few tokens far


@torch.no_grad()
def test_only_the_sequence_with_the_large_value_is_widened_and_its_past_is_kept(checkpoint):
    model = moezoo.from_pretrained(checkpoint("granitemoe"))
    first = model.model.layers[0]
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[5, 0] = 1
    first.self_attn.v_proj.weight[0, 0] = 1e6
    first.self_attn.o_proj.weight[:, ::16] /= 1e6
    wide = copy.deepcopy(model)
    wide.model.cache_dtype = torch.float32
    ids = prompt(2, 12)
    plain = decode(model, ids)
    ids[0, 7] = 5
    cache = model.new_cache()
    logits = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    assert [row.data.dtype for row in cache.layers[0]["values"].rows] == [torch.float32, torch.float16]
    assert torch.equal(logits[1], plain[1])
    assert_close(logits, wide(ids).logits, 0.02)
