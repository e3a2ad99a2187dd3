"""Models on a second device: MOEZOO_TEST_DEVICE is "standin" or "accelerator". test_placement.py runs both."""

import itertools
import os
import weakref

import pytest
import torch
from helpers import assert_close, in_pieces, left_padded, load, prompt, quick_for, rounding_errors

import moezoo
from moezoo.parallel import split_experts, streaming

if os.environ.get("MOEZOO_TEST_DEVICE") == "accelerator":
    DEVICE, standin = torch.accelerator.current_accelerator(), None
else:
    import standin

    DEVICE = standin.DEVICE

IDS = prompt(2, 22)
PIECES = [20, 1, 1]  # the first pass has 40 tokens


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def placed(folder, **options):
    return load(folder, **(dict(backend="auto", device=DEVICE) | options))


def assert_unchanged(model, folder, pieces=PIECES, **options):
    logits = in_pieces(model, IDS, pieces)
    assert logits.device.type == DEVICE.type
    assert_close(logits.cpu(), load(folder, **options)(IDS).logits)


@pytest.fixture
def copies(monkeypatch):
    """For each copy of experts to the device: the bytes of all the copies that are alive with it."""
    alive, totals, copy_of = weakref.WeakSet(), [], streaming.copy_of

    def counted(*arguments):
        alive.add(copy := copy_of(*arguments))
        totals.append(sum(streaming.expert_bytes(experts) * experts.count for experts in alive))
        return copy

    monkeypatch.setattr(streaming, "copy_of", counted)
    return totals


def test_the_device_refuses_to_mix():
    there = torch.ones(3, device=DEVICE)
    for mixed in (lambda: there + torch.ones(3), lambda: torch.ones(3)[there.long()], lambda: torch.ones(3) @ there):
        with pytest.raises(RuntimeError, match="device"):
            mixed()


@pytest.mark.parametrize("family", quick_for("gpt_oss", "falcon_h1"))
def test_each_family_exactly_and_in_bfloat16(checkpoint, family):
    folder = checkpoint(family)
    model, alone = placed(folder), load(folder)
    assert_unchanged(model, folder)
    ids, mask = left_padded((9, 12))
    options = dict(max_new_tokens=3, do_sample=False)
    generated = model.generate(ids.to(DEVICE), attention_mask=mask.to(DEVICE), **options)
    assert torch.equal(generated.cpu(), alone.generate(ids, attention_mask=mask, **options))
    errors = rounding_errors(model, placed(folder, exact=False, dtype="bfloat16"), IDS, PIECES).cpu()
    assert 1e-4 < errors.median() < 0.03


@pytest.mark.parametrize("gpu_experts", [0, 8, {1: [6, 2], 2: [7]}], ids=str)
def test_any_placement(checkpoint, gpu_experts):
    assert_unchanged(placed(checkpoint("glm4_moe"), gpu_experts=gpu_experts), checkpoint("glm4_moe"))


@pytest.mark.extended
def test_every_format_streamed_and_swapped(every_format, monkeypatch, copies):
    monkeypatch.setattr(split_experts, "SWAP_TOKENS", 1)
    for folder, options in every_format:
        copies.clear()
        model = placed(folder, gpu_experts=3, gpu_prefill_threshold=8, dynamic_experts=True, **options)
        assert_unchanged(model, folder, **options)
        assert copies


@pytest.mark.parametrize(("threshold", "is_streamed"), [(1, True), (40, True), (41, False)])
@pytest.mark.parametrize("gpu_experts", [0, 3])
def test_the_threshold_below_and_above_the_prompt(checkpoint, copies, gpu_experts, threshold, is_streamed):
    folder = checkpoint("glm4_moe")
    assert_unchanged(placed(folder, gpu_experts=gpu_experts, gpu_prefill_threshold=threshold), folder)
    assert bool(copies) == is_streamed


def test_streaming_keeps_to_its_budget_and_copies_ahead(checkpoint, monkeypatch, copies):
    folder, expert = checkpoint("gpt_oss"), 4 * (3 * 64 * 96 + 2 * 96 + 64)
    monkeypatch.setenv("MOEZOO_STREAM_MEMORY", f"{5 * expert / 2**30:.9f}")
    model = placed(folder, gpu_experts=0, gpu_prefill_threshold=8)
    ahead, streamer = [], model.model.layers[0].mlp.experts.streamer
    for block in model.model.layers[1:]:
        block.self_attn.register_forward_pre_hook(lambda *_: ahead.append(streamer._coming and streamer._coming[0]))
    assert_unchanged(model, folder)
    assert len(copies) == 4 * 4 and max(copies) <= 4 * expert
    assert ahead[:3] == [(layer, slice(0, 2)) for layer in (1, 2, 3)]


def test_experts_swapped_at_every_step(checkpoint, monkeypatch):
    for name, value in dict(SWAP_TOKENS=1, SWAP_MARGIN=0).items():
        monkeypatch.setattr(split_experts, name, value)
    model = placed(checkpoint("gpt_oss"), gpu_experts=2, dynamic_experts=True)
    layers, held = [block.mlp.experts for block in model.model.layers], []
    model.register_forward_hook(lambda *_: held.append([layer.is_on_device.tolist() for layer in layers]))
    assert_unchanged(model, checkpoint("gpt_oss"), 1)
    assert len(held) == 22 and all(before != after for before, after in itertools.pairwise(held))
    assert {sum(layer) for step in held for layer in step} == {2}


def test_the_busiest_experts_come_to_the_device(checkpoint, monkeypatch):
    monkeypatch.setattr(split_experts, "SWAP_MARGIN", 1)
    model = placed(checkpoint("glm4_moe"), gpu_experts=2, dynamic_experts=True)
    with moezoo.record_routing(model) as routing:
        model(prompt(1, 80))
    model(prompt(1, 1))
    load = routing.load()[2].cpu()
    assert load[model.model.layers[2].mlp.experts.is_on_device].sum() == load.topk(2).values.sum() > load[:2].sum()


@pytest.mark.skipif(not standin, reason="it watches the stand-in")
@pytest.mark.parametrize("options", [dict(dtype="bfloat16"), dict(quantize="int4")], ids=str)
def test_products_are_fused_and_no_matrix_is_widened_to_float32(checkpoint, options):
    model = placed(checkpoint("glm4_moe", hidden_size=128, moe_intermediate_size=64), exact=False, **options)
    with standin.watching() as made:
        in_pieces(model, prompt(1, 5), [4, 1])
    assert max(shape.numel() for _, dtype, shape in made if dtype == torch.float32) < 64 * 128 // 2
    names = {str(operation) for operation, *_ in made}
    assert any("_grouped_mm" in name for name in names) == ("dtype" in options)
