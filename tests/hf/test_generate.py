"""One suite of `generate`'s modes, for every family."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from generating import NEW, assert_same, run
from helpers import EXACT_BACKENDS, FAMILIES, OTHERS, assert_close, left_padded, load, prompt, stock

from moezoo.engine.sampling import Sampler
from moezoo.ops.dispatch import Kernels


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(
            (family, backend),
            marks=pytest.mark.extended if family in OTHERS or (backend == "torch" and "glm" in family) else [],
        )
        for family in FAMILIES
        for backend in EXACT_BACKENDS
    ],
    ids="-".join,
)
def pair(request, checkpoint):
    """Our model, and transformers'."""
    family, backend = request.param
    return load(checkpoint(family), backend), stock(checkpoint(family))


def repetitive_prompt():
    return torch.cat([prompt(1, 11)] * 2 + [prompt(1, 3)], 1)


@pytest.mark.parametrize(
    "options",
    [
        dict(repetition_penalty=1.3, eos_token_id=list(range(100, 130))),
        dict(do_sample=True, temperature=0.8, top_k=20, top_p=0.9, num_return_sequences=2),
        dict(num_beams=3, num_return_sequences=2, max_new_tokens=8),
    ],
    ids=["greedy", "sampled", "beams"],
)
def test_padded_batches_equal_transformers(pair, options):
    (model, reference), (ids, mask) = pair, left_padded((18, 21))
    expected = run(reference, ids, mask, **options)
    assert_same(run(model, ids, mask, **options), expected)
    assert_same(run(model, ids, mask, prefill_chunk_size=5, **options), expected)
    cache = model(ids[:, :13], attention_mask=mask[:, :13]).cache
    assert_same(run(model, ids, mask, cache=cache, prefill_chunk_size=3, **options), expected)


def test_beams_that_swap_equal_the_uncached_search(pair):
    options = dict(num_beams=3, num_return_sequences=3, max_new_tokens=8)
    searches = ((ids := prompt(1, 20, seed), run(pair[0], ids, **options)) for seed in range(5))
    ids, cached = next(search for search in searches if (search[1].beam_indices.diff() != 0).sum() > 3)
    assert_same(cached, run(pair[0], ids, use_cache=False, **options))


@pytest.mark.parametrize("sample", [False, True])
def test_drafting_changes_nothing(pair, checkpoint, sample):
    (model, reference), ids = pair, repetitive_prompt()
    expected = run(model, ids, do_sample=sample)
    other = load(checkpoint("gpt_oss", sliding_window=4, seed=1))
    for assistant in (model, other, reference):
        assistant.generation_config.assistant_confidence_threshold = 0.0
        assistant.generation_config.num_assistant_tokens = 4
    for drafting in (dict(prompt_lookup_num_tokens=3), *(dict(assistant_model=m) for m in (model, other, reference))):
        out = run(model, ids, do_sample=sample, cache=model(ids[:, :9]).cache, prefill_chunk_size=7, **drafting)
        assert_same(out, expected)
        assert out.cache.get_seq_length() == out.sequences.shape[1] - 1 and not out.cache.recording
        if not sample and drafting.get("assistant_model") in (model, reference):
            assert out.draft_acceptance == 1
    assert run(model, ids, assistant_model=other).draft_acceptance < 0.5


def test_prompt_lookup_is_kept_and_rolled_back(pair):
    """Only two tokens are allowed, so the text repeats itself and drafts are sometimes right."""
    options = dict(prefix_allowed_tokens_fn=lambda row, ids: [20, 21, 22] if len(ids) % 7 else [23], max_new_tokens=40)
    ids, mask = (x[:1] for x in left_padded((9, 12)))
    out = run(pair[0], ids, mask, prompt_lookup_num_tokens=3, **options)
    assert 0 < out.draft_acceptance < 1
    assert_same(out, run(pair[0], ids, mask, **options))


def test_our_model_assists_a_stock_one(pair):
    model, reference = pair
    assert torch.equal(
        run(reference, prompt(1, 20), assistant_model=model).sequences, run(model, prompt(1, 20)).sequences
    )


def test_stop_strings_and_streaming_even_inside_a_drafted_run(pair):
    (model, _), ids = pair, repetitive_prompt()
    tokenizer, whole = transformers.AutoTokenizer.from_pretrained(model.origin.path), run(model, ids).sequences[0]
    stop = tokenizer.decode(whole[ids.shape[1] + 1 : ids.shape[1] + 3])
    end = next(n for n in range(ids.shape[1] + 1, len(whole)) if tokenizer.decode(whole[:n]).endswith(stop))
    model.generation_config.assistant_confidence_threshold = 0.0
    for drafting in ({}, dict(assistant_model=model)):
        streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
        out = run(model, ids, stop_strings=stop, tokenizer=tokenizer, streamer=streamer, **drafting)
        assert torch.equal(out.sequences[0], whole[:end]) and out.cache.get_seq_length() == end - 1
        assert "".join(streamer) == tokenizer.decode(whole[ids.shape[1] : end])


def test_continuing_from_a_cache(pair):
    model, first = pair[0], run(pair[0], prompt(1, 20))
    ids = torch.cat([first.sequences, prompt(1, 5, seed=1)], 1)
    expected, held = run(model, ids), first.cache.get_seq_length()
    assert_same(run(model, ids, past_key_values=copy.deepcopy(first.cache)), expected)
    assert_same(run(model, ids, cache=model(ids).cache), expected)  # it already covers the whole prompt
    assert_close(
        run(model, ids[:, held:], torch.ones_like(ids), cache=copy.deepcopy(first.cache)).logits, expected.logits
    )
    with pytest.raises(ValueError, match="holds other tokens"):
        run(model, ids.flip(1), cache=first.cache)


def test_hidden_states_and_router_logits_of_each_step(pair):
    model, wanted = pair[0], dict(output_hidden_states=True, output_router_logits=True)
    out = run(model, repetitive_prompt(), prefill_chunk_size=10, assistant_model=model, **wanted)
    whole = model(out.sequences[:, :-1], **wanted)
    assert_close([torch.cat(layer, 1) for layer in zip(*out.hidden_states, strict=True)], list(whole.hidden_states))
    assert_close([torch.cat(layer) for layer in zip(*out.router_logits, strict=True)], list(whole.router_logits))


def test_from_embeddings(pair):
    model, ids = pair[0], prompt(2, 9)
    if model.config.model_type == "deepseek_v4":
        pytest.skip("hash routing refuses embeddings")
    new = model.generate(inputs_embeds=model.get_input_embeddings()(ids), max_new_tokens=NEW)
    assert torch.equal(new, run(model, ids).sequences[:, 9:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(mask=torch.tensor([[1, 1, 1, 0], [1, 1, 1, 1]])), "padding_side='left'"),
        (dict(prompt_lookup_num_tokens=2), "one sequence at a time"),
        (dict(cache_implementation="static"), "cache_implementation"),
        (dict(use_mtp=True), "mtp=True"),
        (dict(pixel_values_videos=torch.ones(1)), "video is not supported"),
        (dict(ids=torch.tensor([[9, 253, 255]])), "image placeholder"),
        (dict(ids=torch.zeros(1, 0, dtype=torch.long)), "at least one token"),
        (dict(cache=transformers.DynamicCache()), "not from this model"),
    ],
)
def test_what_cannot_be_right_is_refused(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        run(load(checkpoint("glm5_next")), **(dict(ids=prompt(2, 4)) | options))


def test_two_threads_share_a_model(checkpoint, monkeypatch):
    monkeypatch.setenv("MOEZOO_THREADS", "2")
    model, prompts = (
        load(checkpoint("glm4_moe"), exact=False, quantize="int8"),
        [prompt(1, 60, seed) for seed in range(6)],
    )
    with ThreadPoolExecutor(2) as pool:
        for ids, out in zip(prompts, pool.map(lambda ids: run(model, ids), prompts), strict=True):
            assert_close(out.logits, run(model, ids).logits, 0)


@pytest.mark.parametrize(
    "settings",
    [
        dict(top_k=7),
        dict(top_k=100, top_p=0.6),
        dict(top_p=0.5),
        dict(top_p=0.05, temperature=2.0),
        dict(temperature=0.5),
        dict(min_p=0.1),
        dict(top_p=0.8, min_p=0.02, temperature=0.8),
        dict(top_k=9000),
        dict(top_k=40, top_p=0.9, min_p=0.05, temperature=1.5),
    ],
    ids=str,
)
@pytest.mark.parametrize("kernels", [None, Kernels()], ids=["numpy", "native"])
def test_sampling_a_large_vocabulary_keeps_transformers_distribution(settings, kernels):
    kinds = dict(temperature="Temperature", top_k="TopK", top_p="TopP", min_p="MinP")
    warpers = [
        getattr(transformers, f"{kind}LogitsWarper")(settings[name]) for name, kind in kinds.items() if name in settings
    ]
    scores, draws = 3 * torch.randn(1, 5003), 3000
    scores[0, -1], scores[0, :200] = scores.max() - 0.5, -torch.inf
    expected = transformers.LogitsProcessorList(warpers)(None, scores)[0].softmax(-1) * draws
    counts = torch.tensor(Sampler(warpers, True, False, kernels)(prompt(), scores.expand(draws, -1))[0]).bincount(
        minlength=5003
    )
    assert not counts[expected == 0].any()
    common = expected > 5  # the others are pooled, for a chi-squared test
    observed, expected = (torch.cat([x[common], x[~common].sum()[None] + 1e-9]) for x in (counts.float(), expected))
    assert ((observed - expected) ** 2 / expected).sum() < len(expected) + 5 * (2 * len(expected)) ** 0.5


@pytest.mark.parametrize("warper", [transformers.TopKLogitsWarper(50), transformers.TopPLogitsWarper(0.0)])
def test_sampling_with_one_allowed_token_or_none(warper):
    sampler, scores = Sampler([warper], True, False, Kernels()), torch.full((20, 5003), -torch.inf)
    scores[:, 5002] = -1e30
    assert sampler(prompt(), scores)[0] == [5002] * 20
    for value in (-torch.inf, torch.inf, torch.nan):
        scores[3, 5002] = value
        with pytest.raises(ValueError, match="cannot sample|logits are nan"):
            sampler(prompt(), scores)
