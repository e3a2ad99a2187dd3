"""Attention's choices of form: when it may round, and when latent attention expands its keys."""

import importlib
import itertools

import kernel_cases as cases
import numpy as np
import pytest
import torch
from helpers import CORE, EXACT_BACKENDS, assert_close, in_pieces, left_padded, load, prompt, rounding_errors

from moezoo.kernels import _native
from moezoo.layers import Linear
from moezoo.ops.layout import Layout, Span

latent = importlib.import_module("moezoo.ops.latent_attention")  # the package's attribute is the function
every_isa = pytest.mark.parametrize("isa", _native.usable_isas())


def attend(isa, exact, q, k, v, threads=2):
    """q [token, head, width] are the last of the tokens of k and v [kv_head, key, width]."""
    ops, spans = _native.Ops(isa, exact, lambda: threads), [(len(q), k.shape[1] - len(q), 0)]
    return ops.attention(*(cases.bind(ops, spans, [x], [0])[0] for x in (k, v)), q, v.shape[2], 0.125)


def random_inputs(tokens, keys, dtype=np.float16):
    rng = np.random.default_rng(0)
    return cases.floats(rng, tokens, 16, 64), *cases.floats(rng, 2, 2, keys, 64).astype(dtype)


@every_isa
def test_exact_attention_never_rounds(isa):
    cases.check(list(cases.wide_attention_cases(_native.Ops(isa, True, lambda: 2), None, exact=True)))
    cases.check(list(cases.block_cases(_native.Ops(isa, True, lambda: 2), None, exact=True)))


@every_isa
def test_a_float32_cache_keeps_float32_arithmetic(isa):
    inputs = random_inputs(30, 200, np.float32)
    assert np.array_equal(attend(isa, False, *inputs), attend(isa, True, *inputs))


@every_isa
@pytest.mark.parametrize("tokens", [1, 4, 70])
def test_rounded_attention_gives_the_same_bits_on_any_number_of_threads(isa, tokens):
    inputs = random_inputs(tokens, 1100)
    assert np.array_equal(attend(isa, False, *inputs, threads=1), attend(isa, False, *inputs, threads=7))


@pytest.mark.parametrize("isa", [isa for isa in _native.usable_isas() if isa != "amx"])
@pytest.mark.parametrize(
    ("heads", "past", "window"), [(2, 200, None), (9, 700, 301), (3, 16350, None), (4, 33000, 700)]
)
def test_a_query_gets_the_same_bits_in_a_pass_of_any_size(isa, heads, past, window):
    """The keys cross segments, of each length. A window's state starts at the first key that the pass needs."""
    rng, ops = np.random.default_rng(0), _native.Ops(isa, False, lambda: 2)
    q, sinks = cases.floats(rng, 70, heads, 64, scale=2), cases.floats(rng, heads)
    k, v = cases.floats(rng, 2, 1, past + 70, 64).astype(np.float16)

    def run(start, stop):
        first = past + start + 1 - window if window else 0
        spans = [(stop - start, past + start, 0)]
        batches = (cases.bind(ops, spans, [x[:, first : past + stop]], [first])[0] for x in (k, v))
        return ops.attention(*batches, q[start:stop], 64, 0.125, sinks, window)

    whole, cuts = run(0, 70), [0, 1, 2, 6, 22, 33, 34, 35, 69, 70]
    assert np.array_equal(np.concatenate([run(*span) for span in itertools.pairwise(cuts)]), whole)
    inputs = q[-1], k[:, -(window or 99999) :], v[:, -(window or 99999) :], 0.125, sinks
    assert (np.abs(whole[-1] - cases.attended(*inputs)) <= cases.rounded_attention_bound(*inputs, 2**-8)).all()


@every_isa
@pytest.mark.parametrize("size", [1e3, 1e7, 1e20])
def test_huge_scores_pick_the_best_key(isa, size):
    q, k, v = random_inputs(1, 600, np.float32)
    best = np.einsum("hw,hkw->hk", q[0], k.repeat(8, 0)).argmax(1)
    np.testing.assert_allclose(attend(isa, True, q * size * 100, k, v)[0], v[np.arange(16) // 8, best], rtol=1e-6)


@every_isa
@pytest.mark.parametrize("exact", [True, False])
def test_a_nan_key_reaches_only_the_queries_that_see_it(isa, exact):
    q, k, v = random_inputs(10, 150)
    k[0, 145, 3] = np.nan
    expected = np.zeros(q.shape, bool)
    expected[5:, :8] = True
    assert np.array_equal(np.isnan(attend(isa, exact, q, k, v)), expected)


@pytest.mark.parametrize(
    ("spans", "pays"),
    [([(512, 0)], True), ([(2048, 30000)], True), ([(256, 30000)], False), ([(1, 500)] * 300, False)],
)
def test_keys_are_expanded_only_for_enough_new_tokens(spans, pays):
    layout = Layout((1, sum(count for count, _ in spans)), [Span(*span) for span in spans])
    with torch.device("meta"):
        assert latent.expanding_pays(layout, 20, Linear(512, 20 * (192 + 256))) == pays  # GLM-4.7-Flash


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("held_values", [1, 6000, 1 << 23])
@torch.no_grad()
def test_expanding_by_heads_agrees_with_latent_space(checkpoint, monkeypatch, backend, held_values):
    model = load(checkpoint("glm4_moe_lite"), backend)
    ids, mask = left_padded()

    def run():
        return in_pieces(model, prompt(2), [17, 23]), model(ids, attention_mask=mask).logits[mask.bool()]

    expected = run()
    for name, value in dict(TOKEN_CHUNK=8, KEY_CHUNK=16, EXPANDED_VALUES=held_values, absorbed=None).items():
        monkeypatch.setattr(latent, name, value)
    monkeypatch.setattr(latent, "expanding_pays", lambda *_: True)
    assert_close(run(), expected)


def test_expanding_by_heads_gives_the_same_gradients(checkpoint, monkeypatch):
    model = load(checkpoint("glm4_moe_lite"), "torch").requires_grad_()
    weights = list(model.model.layers[0].self_attn.parameters())

    def gradients():
        return torch.autograd.grad(model(prompt()).logits.square().mean(), weights)

    expected = gradients()
    for name, value in dict(TOKEN_CHUNK=8, KEY_CHUNK=16, EXPANDED_VALUES=1, absorbed=None).items():
        monkeypatch.setattr(latent, name, value)
    monkeypatch.setattr(latent, "expanding_pays", lambda *_: True)
    assert_close(gradients(), expected)


@pytest.mark.parametrize("family", CORE)
@torch.no_grad()
def test_an_int8_cache_is_small_near_to_float32_and_the_same_on_both_backends(checkpoint, family):
    ids = prompt(2, 90)
    sizes = [60, 4, 4, 4] + [1] * 18
    exact = load(checkpoint(family))
    native, plain = (load(checkpoint(family), backend, cache_dtype="int8") for backend in ("native", "torch"))
    errors = rounding_errors(exact, native, ids, sizes)
    assert errors.median() > 1e-4 and errors.max() < 0.06
    # A value that lies between two codes may go either way.
    assert rounding_errors(plain, native, ids, sizes).median() < errors.median() / 4
    assert (in_pieces(native, ids, sizes) - in_pieces(plain, ids, sizes)).abs().median() < 2e-3
    layers = [model(ids).cache.layers[-1] for model in (exact, native)]
    whole, small = (layer.get("keys", layer.get("latents")).rows[0].data.nbytes for layer in layers)
    assert small < 0.3 * whole
