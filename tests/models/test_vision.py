"""GLM-5.3-Flash with images, against transformers."""

import copy
import pickle

import pytest
import seeing
import torch
from helpers import assert_close, load, prompt, stock
from seeing import END, PLACEHOLDER, START, VIDEO_START, inputs, picture, two_images

import moezoo
from moezoo.models import vision

GREEDY = dict(max_new_tokens=6, do_sample=False, eos_token_id=None, pad_token_id=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.checkpoint(tmp_path_factory)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def expected(folder):
    with torch.no_grad():
        return stock(folder)(**two_images()).logits


def pixels(given):
    return {name: given[name] for name in ("pixel_values", "image_grid_thw")}


@pytest.mark.parametrize(
    ("source", "backend"), [("safetensors", "torch"), ("safetensors", "native"), ("gguf", "native")]
)
def test_two_images_give_transformers_logits_however_they_are_fed(folder, expected, tmp_path, source, backend):
    if source == "gguf":
        seeing.stored_gguf("mmproj-seeing-F32", tmp_path)
    model = load(seeing.stored_gguf("seeing-F32", tmp_path) if source == "gguf" else folder, backend)
    given = two_images()
    ids = given["input_ids"]
    assert_close(model(**given).logits, expected)

    cache, between = model.new_cache(), ids[0].tolist().index(12)
    pieces = zip(ids.tensor_split([between], 1), [picture(22, 13), picture(9, 26, 1)], strict=True)
    logits = [model(piece, cache=cache, **pixels(inputs([own]))).logits for piece, own in pieces]
    assert_close(torch.cat(logits, 1), expected)

    for chunk in (7, 1):
        extras = dict(return_dict_in_generate=True, output_hidden_states=True, prefill_chunk_size=chunk)
        states = model.generate(**given, **extras, max_new_tokens=1).hidden_states[0][-1]
        assert_close(model.lm_head(states), expected)


def test_embeddings_can_be_fed_by_hand(model, expected):
    given, cache = two_images(), model.new_cache()
    embeds = model.get_input_embeddings()(given["input_ids"])
    embeds[given["input_ids"] == PLACEHOLDER] = torch.cat(model.get_image_features(**pixels(given)).pooler_output)
    assert_close(torch.cat([model(inputs_embeds=x, cache=cache).logits for x in embeds.split(5, 1)], 1), expected)


def test_generate_goes_on_from_an_image_with_embeddings(model):
    given = two_images()
    ids = given["input_ids"]
    cache = model(ids[:, :-2], **pixels(given)).cache
    new = model.generate(inputs_embeds=model.get_input_embeddings()(ids), cache=cache, **GREEDY)
    assert torch.equal(new, model.generate(**given, **GREEDY)[:, -6:])


def test_an_image_of_several_slices(folder, model):
    given = pixels(inputs([picture(70, 62)]))
    assert len(given["pixel_values"]) > 2 * vision.SLICE
    theirs = stock(folder).model.get_image_features(**given).pooler_output
    assert_close(model.get_image_features(**given).pooler_output, theirs)


def test_the_towers_products_run_on_the_kernels(folder, model, monkeypatch):
    given = pixels(two_images())
    exact = torch.cat(model.get_image_features(**given).pooler_output)
    monkeypatch.setattr(torch.nn.functional, "linear", None)
    rounded = torch.cat(load(folder, exact=False, quantize="int4").get_image_features(**given).pooler_output)
    assert (rounded - exact).norm() < 0.01 * exact.norm()  # and `quantize` leaves the tower as it is


def padded_batch():
    return inputs([9, picture(8, 8), 10], [11, 12, 13], [picture(12, 9, 1), picture(8, 16, 2), 14])


def test_a_padded_batch_and_its_loss(folder, model):
    given = padded_batch()
    is_real = given["attention_mask"].bool()
    labels = given["input_ids"].where(is_real & is_real.roll(1, 1), -100)
    ours, theirs = (own(**given, labels=labels) for own in (model, stock(folder)))
    assert_close(ours.logits[is_real], theirs.logits[is_real])
    assert_close(ours.loss, theirs.loss)
    assert_close(model(**given).logits[is_real], theirs.logits[is_real])


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_gives_transformers_tokens(folder, model, monkeypatch, use_cache):
    runs = seeing.count_tower_runs(model, monkeypatch)
    ours = model.generate(**padded_batch(), **GREEDY, use_cache=use_cache, prefill_chunk_size=5)
    assert torch.equal(ours, stock(folder).generate(**padded_batch(), **GREEDY))
    assert len(runs) == 3


@pytest.mark.parametrize("use_cache", [True, False])
def test_each_beam_sees_its_rows_images(folder, model, monkeypatch, use_cache):
    """Against transformers' forward pass. With two images in a row, its own beams disagree with that."""
    given, runs = padded_batch(), seeing.count_tower_runs(model, monkeypatch)
    beams = dict(num_beams=2, num_return_sequences=2, return_dict_in_generate=True, output_scores=True)
    out = model.generate(**given, **GREEDY, **beams, use_cache=use_cache, prefill_chunk_size=5)
    mask = torch.nn.functional.pad(given["attention_mask"], (0, 6), value=1)
    for beam in range(2):
        ids = out.sequences[beam::2]
        logits = stock(folder)(ids, attention_mask=mask, **pixels(given)).logits[:, -7:-1]
        assert_close(out.sequences_scores[beam::2], logits.log_softmax(2).gather(2, ids[:, -6:, None]).mean((1, 2)))
    assert len(runs) == 3


def test_drafting_changes_nothing(folder, model):
    plain = model.generate(**two_images(), **GREEDY)
    assert torch.equal(model.generate(**two_images(), **GREEDY, prompt_lookup_num_tokens=3), plain)
    assert torch.equal(model.generate(**two_images(), **GREEDY, assistant_model=load(folder)), plain)


def test_a_warm_cache_knows_its_image(model, monkeypatch):
    first, second = picture(12, 12), picture(8, 12, 1)
    turn = model.generate(**inputs([9, first, 10]), **GREEDY, return_dict_in_generate=True)
    reply = turn.sequences[0, -6:].tolist()
    both = inputs([9, first, 10, *reply, second, 11])
    expected = model.generate(**both, **GREEDY)
    runs = seeing.count_tower_runs(model, monkeypatch)
    for given in (both, both | pixels(inputs([second]))):
        assert torch.equal(model.generate(**given, **GREEDY, cache=copy.deepcopy(turn.cache)), expected)
    assert runs == [(6, 4)] * 2
    with pytest.raises(ValueError, match="holds another image"):
        model.generate(**inputs([9, picture(12, 12, 5), 10, *reply, 11]), **GREEDY, cache=turn.cache)
    with pytest.raises(ValueError, match="no image for them"):
        model.generate(both["input_ids"], **GREEDY, cache=turn.cache)


def test_text_alone_never_loads_the_tower(folder):
    model = load(folder)
    size = model.get_memory_footprint()
    model.generate(prompt(1, 5), **GREEDY)
    assert "tower" not in vars(model.vision)
    model(**two_images())
    assert "tower" in vars(model.vision) and model.get_memory_footprint() == size


def test_copies_of_a_model_see(folder, expected):
    for twin in (copy.deepcopy(load(folder)), pickle.loads(pickle.dumps(load(folder)))):
        assert_close(twin(**two_images()).logits, expected)


def changed(name, change):
    return lambda given: given | {name: change(given[name])}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (changed("input_ids", lambda ids: ids.index_fill(1, torch.tensor(5), 9)), r"has 44 image .* need 24 \+ 21"),
        (changed("input_ids", lambda ids: ids.index_fill(1, torch.tensor(0), PLACEHOLDER)), "has 46 image"),
        (changed("image_grid_thw", lambda grids: grids.flip(0)), "are the images in order"),
        (changed("image_grid_thw", lambda grids: None), "needs image_grid_thw"),
        (changed("image_grid_thw", lambda grids: grids[0]), "needs image_grid_thw"),
        (changed("image_grid_thw", lambda grids: grids * 2), "video is not supported"),
        (changed("image_grid_thw", lambda grids: grids - torch.tensor([0, 1, 0])), "multiples of 2"),
        (changed("pixel_values", lambda values: None), r"must be floats \[180, 24\]"),
        (changed("pixel_values", lambda values: values[1:]), r"must be floats \[180, 24\]"),
        (changed("pixel_values", lambda values: values / 0), "infinite"),
        (lambda given: given | dict(pixel_values_videos=given["pixel_values"]), "video is not supported"),
        (lambda given: given | dict(inputs_embeds=torch.zeros(1, 56, 32)), "needs input_ids"),
    ],
)
def test_images_that_do_not_fit_are_refused(model, spoil, message):
    for call in (model, lambda **given: model.generate(**given, **GREEDY)):
        with pytest.raises(ValueError, match=message):
            call(**spoil(two_images()))


def test_a_videos_frames_are_not_taken_for_images(model):
    with pytest.raises(ValueError, match="video frame placeholders"):
        model.generate(**inputs([9, VIDEO_START, picture(8, 8)]), **GREEDY)


def test_a_model_of_random_weights_says_why_it_cannot_see(model):
    with pytest.raises(ValueError, match="from_config makes only the text model"):
        moezoo.from_config(model.config).generate(torch.tensor([[START, PLACEHOLDER, END]]), **GREEDY)
