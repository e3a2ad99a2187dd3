"""Drafts from a request's own text."""

import random

import pytest
import torch
from helpers import FAMILIES, load, prompt
from stepping import calls_in_a_step

import moezoo
from moezoo.engine.lookup import LOOKUP_DRAFTS, Lookup


def rounds(text, start):
    """The drafts and the accepted ones of each step, for a model that goes on to write this text."""
    lookup = Lookup()
    found = []
    while start < len(text):
        drafts = lookup(None, torch.tensor([text[:start]]))
        kept = next((i for i, draft in enumerate(drafts) if text[start + i : start + i + 1] != [draft]), len(drafts))
        found.append((len(drafts), kept))
        start += kept + 1
    return found


def test_a_copy_gets_ever_longer_drafts_and_new_text_gets_none():
    text = random.Random(0).sample(range(200_000), 400)
    assert {count for count, _ in rounds(text, 100)} == {0}
    counts = [count for count, _ in rounds(text + text[50:350], 400)]
    assert counts[0] == 0 and counts == sorted(counts) and counts[-1] == LOOKUP_DRAFTS and len(counts) < 30


def test_a_copy_goes_on_at_once_after_a_changed_name():
    text = list(range(1000, 1300))
    changed = [*text[:100], 1, 2, *text[101:200], 3, *text[203:]]
    assert len(rounds(text + changed, 300)) <= len(rounds(text + text, 300)) + 7


def test_the_longest_match_is_followed_and_of_those_the_latest():
    run = list(range(10, 30))
    text = [*run, 1, 1, 1, *run, 2, 2, 2, *run[-5:], 3, 3, 3, *run]
    assert Lookup()(None, torch.tensor([text]))[:3] == [2, 2, 2]
    assert Lookup(5)(None, torch.tensor([[7, 8] * 40])) == [7, 8, 7, 8, 7]


def test_it_backs_off_where_matches_mislead_and_comes_back():
    rng = random.Random(0)
    noise = [rng.randrange(4) for _ in range(1500)]
    assert sum(count for count, _ in rounds(noise, 1000)[250:]) < 25
    assert len(rounds(noise + noise[:480], 1000)) < len(rounds(noise, 1000)) + 70


def run(engine, prompts, **options):
    requests = [engine.add(ids, max_new_tokens=60, eos_token_id=[], seed=5, **options) for ids in prompts]
    while engine.busy:
        engine.step()
    return requests


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("temperature", [0, 0.7])
def test_drafts_that_are_partly_right_change_no_token(checkpoint, family, temperature):
    """The lookup is shown the true reply, with mistakes in it, so that long drafts are cut short at every place."""
    engine = moezoo.Engine(load(checkpoint(family)), cache_memory=1)
    prompts = prompt(3, 30).tolist()
    expected = [request.tokens for request in run(engine, prompts, temperature=temperature)]
    options = dict(max_new_tokens=60, eos_token_id=[], seed=5, temperature=temperature)
    requests = [engine.add(ids, prompt_lookup_num_tokens=15 * (i > 0), **options) for i, ids in enumerate(prompts)]
    rng = random.Random(0)
    for request, ids, tokens in zip(requests[1:], prompts[1:], expected[1:], strict=True):
        crib = ids + [token if rng.random() < 0.9 else 7 for token in tokens] + [7] * 15
        request.drafter = lambda _, ids, *__, crib=crib: crib[ids.shape[1] :][: rng.choice([0, 0, 1, 7, 15])]
    while engine.busy:
        engine.step()
    assert [request.tokens for request in requests] == expected
    assert all(10 < request.accepted < request.proposed for request in requests[1:])


def test_a_step_with_no_match_is_replayed_as_a_plain_one_is(checkpoint):
    model = load(checkpoint("falcon_h1"), quantize="int8")
    calls = []
    for count in (None, 15):
        engine = moezoo.Engine(model)
        request = engine.add(list(range(8, 28)), eos_token_id=[], prompt_lookup_num_tokens=count, temperature=9, seed=0)
        for _ in range(5):
            engine.step()
        calls.append(calls_in_a_step(engine.step))
    assert not request.proposed and calls[1] <= calls[0] + 20


def test_a_long_match_takes_the_draft_layers_place(checkpoint):
    model = load(checkpoint("glm4_moe", mtp=True), mtp=True)
    ids = prompt(length=40)[0].tolist()
    expected = run(moezoo.Engine(model), [ids])[0].tokens
    engine = moezoo.Engine(model, cache_memory=1)
    request = engine.add(ids, max_new_tokens=60, eos_token_id=[], use_mtp=True, prompt_lookup_num_tokens=15)
    engine.step()
    request.draft_layer.lookup = lambda _, own: expected[own.shape[1] - 40 :][:15] if 50 < own.shape[1] < 80 else []
    counts = set()
    while engine.busy:
        engine.step()
        counts.add(len(request.drafts))
    assert request.tokens == expected and {1, 15} <= counts
    assert run(engine, [ids + expected], use_mtp=True)[0].cached_tokens == 99
