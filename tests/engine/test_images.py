"""Images in the engine: shared passes, kept prefixes, and the tower's share of a step."""

import shutil

import pytest
import seeing
import tiny
import torch
from helpers import load
from seeing import inputs, picture

import moezoo

BEFORE, AFTER = list(range(20, 60)), list(range(100, 120))
NEW = 6


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a draft layer, made of the last layer's tensors."""
    folder = shutil.copytree(seeing.checkpoint(tmp_path_factory), tmp_path_factory.mktemp("drafting") / "model")
    tensors, layers = tiny.read(folder), "model.language_model.layers"
    like = {name.removeprefix(f"{layers}.1."): own.shape for name, own in tensors.items() if f"{layers}.1." in name}
    like |= {f"{name}.weight": (32,) for name in ("enorm", "hnorm", "shared_head.norm")} | {"eh_proj.weight": (32, 64)}
    draft = {
        f"{layers}.2.{name}": tiny.draw(name, shape, 0, False) for name, shape in like.items() if "hc_" not in name
    }
    model = load(tiny.store(folder, tensors | draft), mtp=True)
    model.generation_config.eos_token_id = None
    return model


def add(engine, *row, **options):
    given = inputs(list(row))
    pixels = {name: given.get(name) for name in ("pixel_values", "image_grid_thw")}
    return engine.add(given["input_ids"], **pixels, **dict(max_new_tokens=NEW) | options)


def finish(engine, request=None):
    while engine.busy:
        engine.step()
    return request


def alone(model, *row):
    return model.generate(**inputs(list(row)), max_new_tokens=NEW, pad_token_id=0)[0, -NEW:].tolist()


@pytest.mark.filterwarnings("error:requests ran one by one")
@pytest.mark.parametrize("memory", [None, 0.01])
def test_requests_share_passes_that_cut_their_images(model, memory):
    rows = [[9, picture(22, 13), 10], [11, 12], [picture(9, 26, 1), picture(8, 8, 2)], [13, picture(16, 16, 3), 14]]
    engine = moezoo.Engine(model, prefill_chunk_size=11, cache_memory=memory, shortest_first=True)
    requests = [add(engine, *row) for row in rows]
    finish(engine)
    assert [request.tokens for request in requests] == [alone(model, *row) for row in rows]
    assert all(placed.image.embeddings is None for request in requests for placed in request.prompt.images)


@pytest.mark.parametrize("drafting", [{}, dict(use_mtp=True), dict(prompt_lookup_num_tokens=3)], ids=str)
def test_a_kept_prefix_is_keyed_by_the_image(model, monkeypatch, drafting):
    cat, dog = picture(48, 48), picture(48, 48, 1)  # of 144 tokens, so that a multiple of 128 falls inside
    rows = [[*BEFORE, cat, *AFTER], [*BEFORE, dog, *AFTER], [*BEFORE, cat, *AFTER], [*BEFORE, cat, 9, 10]]
    expected = [alone(model, *row) for row in rows]
    assert expected[0] != expected[1]
    engine, runs = moezoo.Engine(model, cache_memory=0.01), seeing.count_tower_runs(model, monkeypatch)
    requests = [finish(engine, add(engine, *row, **drafting)) for row in rows]
    assert [request.tokens for request in requests] == expected
    assert [request.cached_tokens for request in requests] == [0, 40, 40 + 146 + 19, 40 + 145]
    assert len(runs) == 2


def test_requests_for_one_image_at_once_run_the_tower_once(model, monkeypatch):
    engine, runs = moezoo.Engine(model, cache_memory=0.01), seeing.count_tower_runs(model, monkeypatch)
    requests = [add(engine, 9, picture(32, 32), last) for last in (10, 11, 10)]
    finish(engine)
    assert len(runs) == 1 and requests[0].tokens == requests[2].tokens


def test_others_go_on_while_the_tower_works(model):
    engine = moezoo.Engine(model, prefill_chunk_size=8, shortest_first=True)
    large, small, text = add(engine, picture(80, 80)), add(engine, picture(8, 8), 9), add(engine, 9)
    for _ in range(NEW):
        engine.step()
    assert text.done and not large.cache.length
    while not small.done:
        engine.step()
    assert not large.cache.length
    engine.chunk = 512
    assert finish(engine, large).tokens == alone(model, picture(80, 80))


@pytest.mark.parametrize("fault", [MemoryError, KeyboardInterrupt])
def test_a_fault_in_the_tower_harms_no_other_request(model, fault):
    def fail_once(*_):
        hook.remove()
        raise fault

    engine = moezoo.Engine(model)
    first, second = add(engine, picture(12, 12), 9), add(engine, picture(8, 8, 1), 9)
    hook = model.vision.tower.merger.register_forward_hook(fail_once)
    with pytest.raises(fault):
        finish(engine)
    finish(engine)
    assert second.tokens == alone(model, picture(8, 8, 1), 9)
    assert first.tokens == ([] if fault is MemoryError else alone(model, picture(12, 12), 9))


def test_a_request_that_gave_up_its_cache_sees_its_image_again(model):
    engine = moezoo.Engine(model)
    request = add(engine, 9, picture(12, 12), 10)
    while len(request.tokens) < 3:
        engine.step()
    engine.scheduler._release(request)
    assert finish(engine, request).tokens == alone(model, 9, picture(12, 12), 10)


def test_a_request_keeps_the_pixels_that_it_was_given(model):
    engine, given = moezoo.Engine(model), inputs([9, picture(12, 12), 10])
    values = given["pixel_values"]
    request = engine.add(
        given["input_ids"], pixel_values=values, image_grid_thw=given["image_grid_thw"], max_new_tokens=NEW
    )
    values.fill_(torch.nan)
    assert finish(engine, request).tokens == alone(model, 9, picture(12, 12), 10)
