"""Many sequences in one step, each as if it ran alone."""

import random

import pytest
import torch
from helpers import FAMILIES, assert_close, left_padded, load, prompt, quick_for, stock

import moezoo
from moezoo.engine.prompt import PREFILL_CHUNK


def run_at_random(model, seed, steps=40):
    """Yields each request with its prompt and options, and whether it was cancelled."""
    rng = random.Random(seed)
    engine = moezoo.Engine(model, prefill_chunk_size=rng.choice([5, 13, 100]))
    jobs, cancelled = [], set()
    for step in range(steps):
        while rng.random() < 0.3:
            ids = prompt(1, rng.choice([1, 2, 9, rng.randint(1, 70)]), seed=len(jobs))[0].tolist()
            options = dict(max_new_tokens=rng.randint(1, 14), eos_token_id=rng.sample(range(256), 8))
            options |= rng.choice([{}, dict(temperature=0.8, top_p=0.9, top_k=30, seed=step)])
            jobs.append((engine.add(ids, **options), ids, options))
        if (running := [job[0] for job in jobs if not job[0].done]) and rng.random() < 0.15:
            cancelled.add(victim := rng.choice(running))
            victim.cancel()
        engine.step()
    while engine.busy:
        engine.step()
    return [(*job, job[0] in cancelled) for job in jobs]


def alone(model, ids, seed=0, **options):
    torch.manual_seed(seed)
    ids = torch.tensor([ids])
    out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample="temperature" in options, **options)
    return out[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize(("backend", "seed"), [("native", 0), ("native", 1), ("native", 5), ("torch", 3)])
@pytest.mark.parametrize("family", quick_for("gpt_oss", "glm_moe_dsa", "falcon_h1"))
def test_requests_that_join_finish_and_are_cancelled_get_the_tokens_of_their_solo_runs(
    checkpoint, family, backend, seed
):
    """The solo runs are transformers' in one case, and `generate`'s in the others."""
    jobs = run_at_random(load(checkpoint(family), backend), seed, steps=20 if backend == "torch" else 40)
    solo = stock(checkpoint(family)) if seed == 0 else load(checkpoint(family))
    assert len(jobs) > 4 and any(cancelled for *_, cancelled in jobs)
    for request, ids, options, cancelled in jobs:
        expected = alone(solo, ids, **options)
        assert request.done and request.tokens == (expected[: len(request.tokens)] if cancelled else expected)
        assert len(request.tokens) < len(expected) or not cancelled


def test_a_step_is_one_pass_with_no_padding_that_mixes_prefill_with_decode(checkpoint):
    model = load(checkpoint("granitemoe"))
    tokens = []
    model.model.layers[0].mlp.experts.register_forward_hook(lambda _, inputs, out: tokens.append(len(out)))
    engine = moezoo.Engine(model, prefill_chunk_size=10)
    requests = [engine.add(prompt(1, length), max_new_tokens=4) for length in (3, 25, 4)]
    progress = []
    while engine.busy:
        engine.step()
        progress.append([len(request.tokens) for request in requests])
    assert tokens == [3 + 7, 1 + 10, 1 + 8 + 2, 1 + 1 + 2, 2, 2, 1]
    assert progress[2:4] == [[3, 1, 0], [4, 2, 1]]
    assert all(request.cache is None for request in requests)


@pytest.mark.parametrize("family", quick_for("gpt_oss", "falcon_h1"))
def test_an_engine_with_cache_memory_reuses_finished_sequences(checkpoint, family):
    model = load(checkpoint(family))
    engine = moezoo.Engine(model, cache_memory=0.01, max_running=2)
    ids = prompt(1, 30)[0].tolist()
    first = engine.add(ids, max_new_tokens=5, eos_token_id=[])
    while engine.busy:
        engine.step()
    prompts = [ids + first.tokens + [7, 8], ids, [9, 10, 11]]
    requests = [engine.add(own, max_new_tokens=4, eos_token_id=[]) for own in prompts]
    engine.step()
    assert [request.cache is None for request in requests] == [False, False, True]
    while engine.busy:
        engine.step()
    assert [request.cached_tokens for request in (first, *requests)] == [0, 34, 29, 0]
    expected = [alone(stock(checkpoint(family)), own, max_new_tokens=4, eos_token_id=None) for own in prompts]
    assert [request.tokens for request in requests] == expected
    with pytest.raises(ValueError, match="cache_memory holds"):
        engine.add(ids, max_new_tokens=10**6)


@pytest.mark.parametrize("cache_memory", [None, 0.01])
def test_requests_that_draft_in_different_ways_share_their_steps(checkpoint, cache_memory):
    model = load(checkpoint("glm4_moe_lite", mtp=True), mtp=True)
    ids = list(range(1, 256))
    expected = alone(model, ids, max_new_tokens=12, eos_token_id=None)
    engine = moezoo.Engine(model, cache_memory=cache_memory)
    for _ in range(2):
        ways = {}, dict(use_mtp=True), dict(prompt_lookup_num_tokens=3)
        requests = [engine.add(ids, max_new_tokens=12, eos_token_id=[], **way) for way in ways]
        requests[2].drafter = lambda *_: [9, 9, 9]
        while engine.busy:
            engine.step()
        assert [request.tokens for request in requests] == [expected] * 3
        assert [request.proposed > 5 for request in requests] == [False, True, True]
    assert {request.cached_tokens for request in requests} == {254 if cache_memory else 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(token_ids=[]), "at least one token"),
        (dict(token_ids="text"), "token_ids must be a list"),
        (dict(token_ids=[[1], [2]]), "one sequence"),
        (dict(token_ids=[1.5]), "integer"),
        (dict(token_ids=[256]), "vocabulary"),
        (dict(token_ids=[9, 253, 255]), "image"),
        *((dict([pair]), pair[0]) for pair in [("max_new_tokens", 0), ("temperature", -1), ("top_k", 1.5)]),
        *((dict([pair]), pair[0]) for pair in [("top_p", 2), ("min_p", "x"), ("seed", -1), ("eos_token_id", "x")]),
        (dict(temperature=float("nan")), "temperature"),
        (dict(use_mtp=True), "mtp=True"),
        (dict(prompt_lookup_num_tokens=-1), "prompt_lookup_num_tokens"),
    ],
)
def test_a_bad_request_is_refused_as_it_is_added(checkpoint, options, message):
    engine = moezoo.Engine(load(checkpoint("glm5_next")))
    with pytest.raises(ValueError, match=message):
        engine.add(**dict(token_ids=[9]) | options)
    assert not engine.busy


@pytest.mark.parametrize("value", [-1, 1.5, "8", True])
def test_a_bad_chunk_size_is_named(checkpoint, value):
    model = load(checkpoint("granitemoe"))
    with pytest.raises(ValueError, match="prefill_chunk_size"):
        moezoo.Engine(model, prefill_chunk_size=value)
    for beams in (1, 2):
        with pytest.raises(ValueError, match="prefill_chunk_size"):
            model.generate(prompt(), max_new_tokens=1, prefill_chunk_size=value, num_beams=beams)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_long_prompt_is_chunked_by_default(checkpoint, beams):
    model = load(checkpoint("gpt_oss", num_hidden_layers=1))
    lengths = []
    model.model.layers[0].register_forward_hook(lambda _, inputs, out: lengths.append(out.shape[1]))
    model.generate(prompt(1, 2 * PREFILL_CHUNK + 5), max_new_tokens=2, num_beams=beams)
    assert lengths == [PREFILL_CHUNK, PREFILL_CHUNK, 5, 1]


def test_the_layers_see_no_padding(checkpoint, monkeypatch):
    tokens = []
    experts = moezoo.ops.experts
    monkeypatch.setattr(moezoo.ops, "experts", lambda x, *rest: tokens.append(len(x)) or experts(x, *rest))
    ids, mask = left_padded((37, 40, 22))
    wanted = dict(output_hidden_states=True, output_router_logits=True)
    ours, theirs = (model(checkpoint("gpt_oss"))(ids, mask, **wanted) for model in (load, stock))
    assert tokens == [99] * 4
    real = mask.bool()
    assert_close([x[real] for x in ours.hidden_states], [x[real] for x in theirs.hidden_states])
    assert_close([x[real.flatten()] for x in ours.router_logits], [x[real.flatten()] for x in theirs.router_logits])


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padding_may_lie_anywhere(checkpoint, family, backend, hooked):
    """One row has nothing but padding at first, and so has the whole of one piece."""
    model = load(checkpoint(family), backend)
    if hooked:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    ids = prompt(3, 30)
    mask = torch.rand(3, 30) > 0.3
    mask[0, :12] = mask[:, 12:14] = False
    cache = model.new_cache()
    spans = [(0, 12), (12, 14), (14, 27), (27, 28), (28, 29), (29, 30)]
    logits = torch.cat([model(ids[:, a:b], mask[:, :b], cache=cache).logits for a, b in spans], 1)
    for row, real, ours in zip(ids, mask, logits, strict=True):
        assert_close(ours[real], stock(checkpoint(family))(row[real][None]).logits[0])


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe_lite"])
def test_a_mask_may_hide_tokens_that_the_cache_has_read(checkpoint, family):
    ids = prompt(2, 20)
    mask = torch.ones_like(ids)
    mask[0, 13:15] = 0
    results = []
    for model in (load(checkpoint(family)), stock(checkpoint(family))):
        cache = model(ids[:, :17], use_cache=True).cache
        results.append(model(ids[:, 17:], attention_mask=mask, position_ids=torch.arange(17, 20)[None], cache=cache))
    assert_close(results[0].logits, results[1].logits)


def test_an_indexer_selects_no_hidden_token(checkpoint):
    model, ids = load(checkpoint("glm_moe_dsa")), prompt(1, 20)
    cache = model(ids[:, :19]).cache
    selections = []
    model.model.layers[0].self_attn.indexer.register_forward_hook(lambda _, __, out: selections.append(out))
    model(ids[:, 19:], (torch.arange(20) % 3 == 1)[None], cache=cache)
    assert set(selections[0].flatten().tolist()) == {-1, 1, 4, 7, 10, 13, 16, 19}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_documents_packed_in_a_row_each_equal_their_own_run(checkpoint, family, backend):
    model, reference = load(checkpoint(family), backend), stock(checkpoint(family))
    ids = prompt(2, 25)
    sizes = [[3, 1, 20], [24]]
    positions = torch.stack([torch.cat([torch.arange(size) for size in row]) for row in sizes])
    out = model(ids[:, :24], position_ids=positions)
    following = model(ids[:, 24:], cache=out.cache).logits  # goes on from each row's last document
    for row, own, ours in zip(ids, sizes, torch.cat([out.logits, following], 1), strict=True):
        documents = row.split([*own[:-1], own[-1] + 1])
        assert_close(ours, torch.cat([reference(document[None]).logits[0] for document in documents]))
    warm = model(ids[:, 2:24], position_ids=positions[:, 2:], cache=model(ids[:, :2]).cache)
    assert_close(warm.logits, out.logits[:, 2:])


def test_the_loss_of_a_left_padded_batch_equals_transformers(checkpoint):
    """It scores each row's last padding token against its first real one."""
    ids, mask = left_padded()
    labels = ids.masked_fill(mask == 0, -100)
    assert_close(*(model(checkpoint("granitemoe"))(ids, mask, labels=labels).loss for model in (load, stock)))


@pytest.mark.parametrize("vocabulary", [256, 5000])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("options", [{}, dict(quantize="int4"), dict(cache_dtype="int8")], ids=str)
def test_logits_that_are_nan_fail_their_request_alone(checkpoint, options, temperature, vocabulary):
    model = load(checkpoint("glm4_moe", vocab_size=vocabulary), exact=False, **options)
    expected = alone(model, [9, 10], max_new_tokens=1)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, x: x.masked_fill(ids[0][..., None] == 5, torch.nan))
    engine = moezoo.Engine(model)
    failing = engine.add([5, 9], temperature=temperature)
    healthy = engine.add([9, 10], max_new_tokens=1, temperature=1e-40)
    with pytest.raises(ValueError, match="logits are nan"):
        engine.step()
    assert failing.done and "nan" in failing.error and not failing.tokens and not engine.busy
    assert healthy.error is None and healthy.tokens == expected


@pytest.mark.parametrize("options", [{}, dict(num_beams=2), dict(prompt_lookup_num_tokens=2)], ids=str)
@pytest.mark.parametrize("after", [0, 6])
def test_generate_raises_when_the_logits_become_nan(checkpoint, options, after):
    """After six tokens, plain decoding is replayed."""
    model = load(checkpoint("granitemoe"))

    def spoil(ids, _):
        if ids.shape[1] > 3 + after:
            model.model.norm.weight[0] = torch.nan
        return torch.zeros(len(ids), dtype=torch.bool)

    with pytest.raises(ValueError, match="logits are nan"):
        model.generate(prompt(1, 3), max_new_tokens=12, stopping_criteria=[spoil], eos_token_id=None, **options)


def test_a_request_that_breaks_the_shared_pass_fails_alone(checkpoint):
    model = load(checkpoint("falcon_h1"))
    prompts = [prompt(1, length)[0].tolist() for length in (4, 7)]
    expected = [alone(model, ids, max_new_tokens=4) for ids in prompts]

    def refuse(_, args, kwargs, out):
        if 5 in (args[0] if args else kwargs["input_ids"]):
            raise MemoryError("none left")

    model.register_forward_hook(refuse, with_kwargs=True)  # by then, the pass is committed
    engine = moezoo.Engine(model)
    healthy = [engine.add(ids, max_new_tokens=4) for ids in prompts]
    engine.step()
    failing = engine.add([5, 9])
    with pytest.raises(MemoryError):
        engine.step()
    while engine.busy:
        engine.step()
    assert "none left" in failing.error and [request.tokens for request in healthy] == expected


def test_a_top_k_of_minus_one_is_no_limit(checkpoint):
    model = load(checkpoint("granitemoe"))
    expected = alone(model, [9], seed=3, max_new_tokens=20, temperature=2.0, top_k=0)
    model.generation_config.top_k = -1
    assert alone(model, [9], seed=3, max_new_tokens=20, temperature=2.0) == expected
    engine = moezoo.Engine(model)
    request = engine.add([9], max_new_tokens=20, temperature=2.0, top_k=-1, seed=3)
    while engine.busy:
        engine.step()
    assert request.tokens == expected


EDITS = {
    "assign": lambda layer: layer.self_attn.v_proj.assign(-layer.self_attn.v_proj.dequantize()),
    "in place": lambda layer: layer.input_layernorm.weight.detach().neg_(),
    "setting": lambda layer: setattr(layer.mlp.router, "top_k", 1),
    "hook": lambda layer: layer.mlp.register_forward_hook(lambda _, __, out: -out),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_nothing_is_reused_from_before_an_edit_to_the_model(checkpoint, backend, is_running, edit):
    model = load(checkpoint("granitemoe"), backend)
    engine = moezoo.Engine(model, cache_memory=0.1)
    ids = prompt()[0].tolist()
    engine.add(ids, max_new_tokens=3 if is_running else 1)
    engine.step()
    engine.step()
    EDITS[edit](model.model.layers[0])
    requests = []
    for _ in range(2):
        requests.append(engine.add(ids, max_new_tokens=4))
        while engine.busy:
            engine.step()
    assert [request.cached_tokens for request in requests] == [0, 39]
    assert requests[0].tokens == requests[1].tokens == alone(model, ids, max_new_tokens=4)


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
def test_a_request_that_drafts_does_not_make_the_others_grow(checkpoint, family):
    model = load(checkpoint(family, num_hidden_layers=1))
    results = []
    for lookup in (None, 3):
        engine = moezoo.Engine(model)
        engine.add(prompt(1, 9), max_new_tokens=900, eos_token_id=[]).drafter = lookup and (lambda *_: [9, 9, 9])
        bystander = engine.add(prompt(1, 5), eos_token_id=[])
        for _ in range(120):
            engine.step()
        results.append((bystander.tokens, bystander.cache.nbytes))
    assert results[0] == results[1]


def test_a_fault_that_only_a_shared_pass_meets_is_reported(checkpoint):
    model = load(checkpoint("granitemoe"))
    model.model.norm.register_forward_hook(lambda _, __, out: out.view(1, 1, 64))
    engine = moezoo.Engine(model)
    requests = [engine.add([token], max_new_tokens=1) for token in (9, 10)]
    with pytest.warns(UserWarning, match="one by one.*invalid for input"):
        engine.step()
    assert [request.tokens for request in requests] == [alone(model, [token], max_new_tokens=1) for token in (9, 10)]
