"""Single layers against plain computations, with the inputs on which other engines have gone wrong."""

import itertools
import math
import random

import kernel_cases as cases
import numpy as np
import pytest
import tiny
import torch
from helpers import EXACT_BACKENDS, FAMILIES, assert_close, in_pieces, load, prompt, step_for

import moezoo
from moezoo import ops
from moezoo.layers import Indexer, Rope, Router
from moezoo.layers.base import use_kernels
from moezoo.layers.cache import RecurrentState
from moezoo.layers.rope import yarn_ramp
from moezoo.ops.delta import delta_scan
from moezoo.ops.dispatch import Kernels
from moezoo.ops.layout import Layout
from moezoo.ops.mamba import mamba_scan


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_the_selection_bias_is_never_rounded(own_checkpoint, backend):
    folder = own_checkpoint("glm4_moe", n_group=1, topk_group=1, num_experts_per_tok=2)
    gate = {"weight": torch.zeros(8, 64), "e_score_correction_bias": 7 + 0.002 * torch.arange(8)}
    tiny.store(folder, tiny.read(folder) | {f"model.layers.1.mlp.gate.{name}": value for name, value in gate.items()})
    for options in (dict(dtype="bfloat16"), dict(quantize="int8")):
        router = load(folder, backend, exact=False, **options).to(torch.bfloat16).model.layers[1].mlp.router
        assert router(torch.randn(3, 64))[0].tolist() == [[7, 6]] * 3


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@torch.no_grad()
def test_glm_routes_with_a_sigmoid_when_the_config_is_silent(checkpoint, backend):
    sizes = dict(n_routed_experts=4, num_experts_per_tok=2, n_group=1, topk_group=1, routed_scaling_factor=1.0)
    router = load(checkpoint("glm4_moe_lite", **sizes), backend).model.layers[1].mlp.router
    router.selection_bias.zero_()
    router.weight.zero_()[:, 0] = torch.tensor([2.0, 1, -1, -2])
    ids, weights = router(torch.eye(64)[:1])
    assert ids.tolist() == [[0, 1]] and weights[0].tolist() == pytest.approx([0.5464, 0.4536], abs=1e-4)


@pytest.mark.parametrize("kernels", [None, Kernels()])
def test_losing_groups_lose_even_to_negative_scores_and_ties_go_low(kernels):
    router = Router(4, 6, 3, sigmoid=True, selection_bias=True, groups=3, top_groups=2)
    use_kernels(router, kernels)
    router.selection_bias.copy_(torch.tensor([-9, -9, -3, -2, -3, -3]))
    assert router(torch.zeros(1, 4))[0].tolist() == [[3, 2, 4]]


def test_yarn_does_not_round_its_ramp_when_told_not_to():
    settings = dict(
        rope_type="yarn", rope_theta=150000, factor=32.0, original_max_position_embeddings=4096, truncate=False
    )
    assert yarn_ramp(64, settings) == pytest.approx((8.0928, 17.3980), abs=1e-4)
    assert yarn_ramp(64, settings | dict(truncate=True)) == (8, 18)
    rope, stretch = Rope(64, settings), (17 - 8.0928) / (17.3980 - 8.0928)
    assert rope.amplitude == pytest.approx(1.3466, abs=1e-4)
    assert rope.frequencies[17] == pytest.approx(150000 ** (-17 / 32) * (1 - stretch + stretch / 32), rel=1e-3)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("sizes", [10, 1])
def test_a_window_of_four_sees_four_tokens(checkpoint, backend, sizes):
    model, ids = load(checkpoint("gpt_oss", num_hidden_layers=1, sliding_window=4), backend), prompt(1, 10)
    last = [in_pieces(model, ids + (torch.arange(10) == changed), sizes)[0, 9] for changed in (-1, 5, 6)]
    assert (last[0] - last[1]).abs().max() < 1e-5 and (last[0] - last[2]).abs().max() > 0.01


@pytest.mark.parametrize("seed", range(6))
def test_chunked_scans_equal_the_recurrences_under_random_splits(seed):
    rng, chunk = np.random.default_rng(seed), [1, 3, 8, 16, 64, 100][seed]
    cuts = sorted(random.Random(seed).sample(range(1, 90), 5))
    mamba, delta = cases.mamba_inputs(rng, 90, 5, 6), cases.delta_inputs(rng, 90, 6, 5)
    delta[4][:, 40:44] = 1e-30  # a state that is wiped out
    for scan, oracle, inputs in ((mamba_scan, cases.mamba_by_token, mamba), (delta_scan, cases.delta_by_token, delta)):
        state, *tensors = map(torch.from_numpy, inputs)
        if scan is delta_scan:
            tensors[3] = tensors[3].log()
        outputs = []
        for start, stop in itertools.pairwise([0, *cuts, 90]):
            out, state = scan(state, *(x[:, start:stop] for x in tensors), chunk=chunk)
            outputs.append(out)
        assert_close(
            (torch.cat(outputs, 1).double(), state.double()), tuple(map(torch.from_numpy, oracle(*inputs))), 2e-5
        )


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@torch.no_grad()
def test_consecutive_mamba_heads_share_a_group(checkpoint, backend):
    mamba = (
        load(checkpoint("falcon_h1", mamba_n_heads=4, mamba_d_head=12, mamba_rms_norm=False), backend)
        .model.layers[0]
        .mamba
    )
    mamba.out_proj, u = torch.nn.Identity(), torch.randn(1, 5, 64)
    before = mamba(u, step_for(u), mamba.new_cache())
    mamba.in_proj.weight[96:112] *= 2  # the first group's B, after z and x
    moved = (mamba(u, step_for(u), mamba.new_cache()) - before).view(5, 4, 12).abs().amax((0, 2))
    assert (moved > 0).tolist() == [True, True, False, False]


def test_every_falcon_multiplier_moves_the_logits(own_checkpoint):
    folder = own_checkpoint("falcon_h1")
    model = load(folder)
    fields = {name: value for name, value in model.origin.fields.items() if "multiplier" in name}
    changes = [{name: 2.0} for name, value in fields.items() if not isinstance(value, list)]
    changes += [
        {name: [*v[:i], 2.0, *v[i + 1 :]]} for name, v in fields.items() if isinstance(v, list) for i in range(len(v))
    ]
    assert len(changes) == 14
    for change in changes:
        assert (
            load(tiny.edit_config(folder, **fields | change))(prompt()).logits - model(prompt()).logits
        ).abs().max() > 0.01


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@torch.no_grad()
def test_the_indexer_turns_adjacent_pairs_and_later_layers_share_its_choice(checkpoint, backend):
    model, calls, used = load(checkpoint("glm_moe_dsa", index_topk=4, shared_indexers=True), backend), [], []
    layers = [block.self_attn for block in model.model.layers]
    assert [isinstance(layer.indexer, Indexer) for layer in layers] == [True, False, True, False]
    indexer = layers[0].indexer
    indexer.register_forward_hook(lambda _, inputs, out: calls.append((*inputs[:2], out)))
    layers[1].register_forward_hook(lambda _, inputs, out: used.append(inputs[1].selection))
    model(prompt(1, 16))
    x, latent, selection = calls[0]
    angles = np.arange(16)[None, :, None] * 500.0 ** (-np.arange(4) / 4)
    q = cases.turned(indexer.wq_b(latent).view(1, 16, 32, 16).numpy(), angles, interleaved=True)[0]
    k = cases.turned(indexer.k_norm(indexer.wk(x))[:, :, None].numpy(), angles, interleaved=True)[0, :, 0]
    scores = np.einsum("th,ths->ts", indexer.weights_proj(x)[0].numpy(), np.maximum(q @ k.T, 0))
    for token in range(16):
        assert set(selection[0, token].tolist()) - {-1} == set(np.argsort(-scores[token, : token + 1])[:4])
    assert used[0] is selection


@pytest.mark.parametrize("options", [dict(backend="torch"), dict(exact=True), dict(exact=False)])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
@torch.no_grad()
def test_a_sparse_step_reads_only_the_selected_latents(checkpoint, family, options):
    model, ids, selections = moezoo.from_pretrained(checkpoint(family), **options), prompt(), {}
    clean, poisoned = (model(ids[:, :-1]).cache for _ in range(2))
    for index, block in enumerate(model.model.layers):
        if indexer := getattr(block.self_attn, "indexer", None):
            indexer.register_forward_hook(lambda _, __, out, index=index: selections.update({index: out}))
    expected = model(ids[:, -1:], cache=clean).logits
    for index, selection in selections.items():
        unused = [slot for slot in range(39) if slot not in selection]
        assert len(unused) >= 28
        poisoned.layers[index]["latents"].rows[0].data[:, unused] = math.nan
    assert selections and torch.equal(model(ids[:, -1:], cache=poisoned).logits, expected)


def test_the_cache_holds_the_latent_and_not_its_expansion(checkpoint):
    cache = load(checkpoint("glm4_moe_lite"))(prompt()).cache
    assert [tuple(state.rows[0].data.shape[::2]) for state in cache.layers[0].values()] == [(1, 32 + 8)]


def test_caches_seldom_move_and_sliding_ones_do_not_grow(checkpoint):
    model, buffers, sliding_sizes = load(checkpoint("gpt_oss", num_hidden_layers=2)), [], set()
    cache = model(prompt(1, 200)).cache
    for _ in range(400):
        model(prompt(1, 1), cache=cache)
        buffers.append([layer["keys"].rows[0].held for layer in cache.layers])
        sliding_sizes.add(buffers[-1][0].shape[1])
    assert sliding_sizes == {80}
    assert all(len(set(map(id, layer))) <= 7 for layer in zip(*buffers, strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_rollback_and_interruption_leave_the_cache_right(checkpoint, family):
    model, ids = load(checkpoint(family)), prompt(2, 130)
    expected, cache = model(ids).logits, model(ids[:, :21]).cache
    cache.activate_past_recording()
    for piece in (ids[:, 21:23], ids[:, 23:24], prompt(2, 100, seed=1)):
        model(piece, cache=cache)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.crop(-102)
    cache.stop_recording()

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.model.layers[-1].mlp.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(prompt(2, 90, seed=2), cache=cache)
    assert_close(model(ids.flip(0)[:, 22:], cache=cache).logits, expected.flip(0)[:, 22:])
    if family in ("gpt_oss", "falcon_h1", "glm5_next"):
        with pytest.raises(ValueError, match="activate_past_recording"):
            cache.crop(-50)
    with pytest.raises(ValueError, match="not from this model"):
        load(checkpoint(family))(ids, cache=cache)


def test_a_users_scan_may_keep_several_tensors():
    def scan(state, x, rate):
        total, count = state or (0, torch.zeros(len(x), 1))
        sums = total + (x * rate).cumsum(1)
        return sums, (sums[:, -1:], count + x.shape[1])

    state, x, rate = RecurrentState(scan), torch.randn(2, 9, 4), torch.randn(2, 9, 4)
    state.recording = True
    pieces = [(0, 4), (4, 7), (7, 8), (5, 9)]
    outputs = [ops.scan(state, Layout.of((2, b - a), a), x[:, a:b], rate[:, a:b]) for a, b in pieces]
    assert_close(torch.cat([outputs[0], outputs[1][:, :1], outputs[3]], 1), (x * rate).cumsum(1))
