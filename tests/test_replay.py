"""Replayed decode steps against steps that are each run afresh, and against one long pass."""

import pytest
import torch
from helpers import FAMILIES, assert_close, left_padded, load, prompt

from moezoo.formats.weights import Weight
from moezoo.kernels import _native
from moezoo.layers.tape import Tape
from moezoo.ops.native import handle


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape, step: seen.append(step.past) or replay(tape, step))
    return seen


def decode(model, ids, sizes, replaying=True):
    cache, lowered = model.new_cache(), model.model.lowered_blocks() if replaying else None
    return torch.cat([model(piece, cache=cache, _lowered=lowered).logits for piece in ids.split(sizes, 1)], 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_give_the_same_bits_while_the_caches_grow_and_slide(checkpoint, family, replays):
    ids, sizes = prompt(2, 110), [1] * 7 + [3] * 30 + [1] * 13
    model = load(checkpoint(family), quantize="int8", exact=False)
    assert torch.equal(decode(model, ids, sizes), decode(model, ids, sizes, replaying=False))
    assert len(replays) > 35
    exact = load(checkpoint(family))
    assert_close(decode(exact, ids[:, :40], 2), exact(ids[:, :40]).logits)


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe_lite", "falcon_h1"])
def test_padded_batches_are_replayed(checkpoint, family, replays):
    model, (ids, mask) = load(checkpoint(family)), left_padded((37, 40, 22))
    cache, lowered = model.new_cache(), model.model.lowered_blocks()
    steps = [model(ids[:, i : i + 1], mask[:, : i + 1], cache=cache, _lowered=lowered).logits for i in range(40)]
    assert_close(torch.cat(steps, 1)[mask.bool()], model(ids, mask).logits[mask.bool()])
    assert replays[-20:] == list(range(20, 40))


def test_hooks_fire_at_every_step_and_may_keep_what_they_get(checkpoint, replays):
    model, ids, names = load(checkpoint("glm4_moe")), prompt(1, 8), ["self_attn.q_norm", "mlp.router", "mlp.experts"]
    for name in names:
        seen = []
        with (
            model.model.layers[1]
            .get_submodule(name)
            .register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0]))
        ):
            decode(model, ids, 1), model(ids)
        assert_close(torch.cat([x.flatten() for x in seen[:-1]]), seen[-1].flatten())
    assert len(replays) == 7 * len(names)


def test_a_router_may_change_its_number_of_choices(checkpoint):
    model, ids, calls = load(checkpoint("granitemoe")), prompt(1, 6), []

    def fewer_and_more(module, inputs, out):
        calls.append(1)
        return tuple(part[:, : 1 + len(calls) % 2] for part in out)

    model.model.layers[0].mlp.router.register_forward_hook(fewer_and_more)
    assert torch.equal(decode(model, ids, 1), decode(model, ids, 1, replaying=False))


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
def test_an_interrupted_replay_and_a_rollback_leave_the_cache_sound(checkpoint, family, replays):
    model, ids = load(checkpoint(family)), prompt(1, 20)
    expected, lowered, cache, failing = model(ids).logits, model.model.lowered_blocks(), model(ids[:, :9]).cache, []
    model.model.layers[-1].mlp.register_forward_hook(lambda *_: 1 / 0 if failing else None)

    def step(place):
        return model(ids[:, place : place + 1], cache=cache, _lowered=lowered).logits[:, 0]

    step(9), step(10), step(11), failing.append(True)
    with pytest.raises(ZeroDivisionError):
        step(12)
    failing.clear()
    assert_close([step(12), step(13)], [expected[:, 12], expected[:, 13]])
    cache.activate_past_recording()
    step(14), step(15), step(16), step(17), cache.crop(-3)
    assert_close([step(15), step(16)], [expected[:, 15], expected[:, 16]])
    assert 12 in replays


def test_a_replay_checks_its_room_and_its_expert_ids():
    ops, x, ids = _native.Ops("portable", True, lambda: 1), torch.ones(1, 1, 1, 8).numpy(), torch.tensor([[1]]).numpy()
    ops.start_recording()
    ops.store(x, None, cache := torch.zeros(1, 1, 3, 8).numpy(), 1)
    ops.experts(x[0, 0], ids, x[0, 0, :, :1], *[handle(Weight.of(torch.randn(2, 8, 8)))] * 3, (1, 1, 7, 0))
    recording = ops.take_recording()
    recording.play(0), recording.play(2)
    assert cache[0, 0, :, 0].tolist() == [1, 0, 1]
    for slots, ids[0, 0], message in [
        (3, 1, "room for 0 to 2"),
        (-1, 1, "room"),
        (0, 2, "expert id"),
        (0, -1, "expert id"),
    ]:
        with pytest.raises(ValueError, match=message):
            recording.play(slots)
