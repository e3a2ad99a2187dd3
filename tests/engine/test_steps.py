"""A step is all or nothing, and holds up under gradients, autocast, compilers and forks."""

import copy
import gc
import itertools
import os

import pytest
import torch
from generating import with_draft
from helpers import (
    CORE,
    EXACT_BACKENDS,
    WITHOUT_COMPRESSION,
    assert_close,
    decode,
    left_padded,
    load,
    prompt,
    python,
    stock,
)
from stepping import SMALL, at_every_line

import moezoo

EVERY_VISIT = pytest.param(None, marks=pytest.mark.extended, id="every visit")


@pytest.mark.parametrize("repeats", [1, EVERY_VISIT])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt_oss", "long"),
        ("gpt_oss", "replayed"),
        ("falcon_h1", "recorded"),
        ("falcon_h1", "torch"),
        ("glm5_next", "replayed"),
    ],
)
@torch.no_grad()
def test_an_interrupt_at_any_line_of_a_step_leaves_a_cache_that_continues(checkpoint, family, kind, repeats):
    """The cache is full, so the step must slide its windows. After a long one they shrink again."""
    folder = checkpoint(family, **SMALL[family])
    model = load(folder, "torch" if kind == "torch" else "native")
    ids = prompt(1, 170)
    expected = stock(folder)(ids).logits
    start = model(ids[:, :2]).cache
    model(ids[:, 2:66], cache=start)
    end = 160 if kind == "long" else 67
    decode(model, ids[:, :20])

    def prepare():
        cache = copy.deepcopy(start)
        if kind == "recorded":
            model.replayer.idle.clear()
        elif kind == "replayed":
            model(ids[:, 66:67], cache=copy.deepcopy(start))

        def check():
            held = cache.get_seq_length()
            assert held in (66, end)
            assert_close(model(ids[:, held : held + 1], cache=cache).logits, expected[:, held : held + 1])

        return lambda: model(ids[:, 66:end], cache=cache), check

    at_every_line(prepare, repeats)


@pytest.mark.parametrize("repeats", [1, EVERY_VISIT])
@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
@torch.no_grad()
def test_an_interrupt_at_any_line_of_drafting_leaves_a_cache_that_continues(checkpoint, family, repeats):
    """The prompt's repeats make drafts, and only some tokens are allowed, so that a part of them is kept."""
    model = load(checkpoint(family, **SMALL[family]))
    ids = torch.tensor([[20, 20, 20, 21, 22] * 3])
    allowed = dict(prefix_allowed_tokens_fn=lambda row, ids: [21 if len(ids) == 17 else 20], max_new_tokens=5)
    whole = model.generate(ids, **allowed)
    expected = model(whole).logits
    start = model(ids[:, :-1]).cache
    for _ in range(3):
        out = model.generate(ids, prompt_lookup_num_tokens=3, return_dict_in_generate=True, **allowed)
    assert 0 < out.draft_acceptance < 1

    def prepare():
        cache = copy.deepcopy(start)

        def check():
            held = cache.get_seq_length()
            assert_close(model(whole[:, held:], cache=cache).logits, expected[:, held:])

        return lambda: model.generate(ids, cache=cache, prompt_lookup_num_tokens=3, **allowed), check

    at_every_line(prepare, repeats)


def test_an_interrupt_in_the_draft_layer_leaves_a_cache_that_continues(own_checkpoint):
    model = load(with_draft(own_checkpoint, "glm5_next"), mtp=True)
    whole = model.generate(prompt(1, 20), max_new_tokens=8)
    for victim in (model.mtp, model.lm_head, model):
        cache, calls = model.new_cache(), itertools.count()

        def interrupt(*_, calls=calls):
            if next(calls) == 4:
                raise KeyboardInterrupt

        with victim.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            model.generate(prompt(1, 20), max_new_tokens=8, use_mtp=True, cache=cache)
        assert not cache.recording and cache.get_seq_length() >= 20
        assert torch.equal(model.generate(whole[:, :-1], max_new_tokens=1, cache=cache), whole)


@pytest.mark.parametrize("repeats", [2, EVERY_VISIT])
def test_an_engine_goes_on_after_an_interrupt_at_any_line(checkpoint, repeats):
    model = load(checkpoint("falcon_h1", **SMALL["falcon_h1"]))

    def start():
        engine = moezoo.Engine(model, prefill_chunk_size=6)
        requests = [engine.add(prompt(1, length), max_new_tokens=2) for length in (3, 7)]
        engine.step()

        def finish():
            while engine.busy:
                engine.step()
            return [request.tokens for request in requests]

        return engine, finish

    for _ in range(3):  # until every step is a replay
        expected = start()[1]()

    def prepare():
        engine, finish = start()
        return engine.step, lambda: assert_close(finish(), expected, 0)

    at_every_line(prepare, repeats)


@pytest.mark.extended
def test_an_engine_that_keeps_prefixes_goes_on_after_an_interrupt_at_any_line(checkpoint):
    """In two steps a request is admitted, goes on from a finished one, and ends."""
    folder = checkpoint("granitemoe", num_hidden_layers=1)
    model = load(folder, replay=False)
    ids = prompt(1, 5)[0].tolist()
    expected = stock(folder).generate(prompt(1, 5), max_new_tokens=2)[0, 5:].tolist()

    def prepare():
        engine = moezoo.Engine(model, cache_memory=float("inf"), max_running=1)
        requests = [engine.add(ids, max_new_tokens=count) for count in (1, 2, 2)]
        engine.step()
        engine.step()

        def check():
            while engine.busy:
                engine.step()
            assert [request.tokens for request in requests] == [expected[:1], expected, expected]
            assert not engine.scheduler.prefixes.running

        return lambda: [engine.step(), engine.step()], check

    at_every_line(prepare, 1)


@pytest.mark.parametrize(("steps", "vocabulary"), [(1, 256), (3, 5000)], ids=["prefill", "decode"])
def test_an_interrupted_step_gives_seeded_requests_the_same_bits_and_gradients_back(checkpoint, steps, vocabulary):
    """With the default rounding, where a pass of another size would show in the cache."""
    model = moezoo.from_pretrained(checkpoint("granitemoe", num_hidden_layers=1, vocab_size=vocabulary))

    def start():
        torch.manual_seed(5)
        engine = moezoo.Engine(model, prefill_chunk_size=6)
        options = dict(max_new_tokens=4, temperature=5.0, eos_token_id=[])
        requests = [engine.add(prompt(1, length), seed=seed, **options) for length, seed in [(2, None), (9, 1)]]
        for _ in range(steps):
            engine.step()
        caches = [request.cache for request in requests]

        def step():
            torch.set_grad_enabled(True)
            try:
                engine.step()
            finally:
                modes.append(torch.is_grad_enabled())

        def finish():
            while engine.busy:
                engine.step()
            keys = [cache.layers[0]["keys"].rows[0].read(0, cache.length).tolist() for cache in caches]
            return [request.tokens for request in requests], keys

        return step, finish

    modes = []
    for _ in range(3):  # until every step is a replay
        expected = start()[1]()

    def prepare():
        step, finish = start()

        def check():
            assert finish() == expected and modes[-1]

        return step, check

    at_every_line(prepare, 2, lines=60)


@pytest.mark.parametrize("calls", [100, pytest.param(2000, marks=pytest.mark.extended)])
def test_generating_with_the_cycle_collector_off_keeps_memory_flat(checkpoint, calls):
    def resident():
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    model = moezoo.from_pretrained(checkpoint("glm5_next"), quantize="int8")

    def generate(count):
        for call in range(count):
            model.generate(prompt(1, 1 + call % 7), max_new_tokens=4, num_beams=1 + (call % 10 == 0))

    generate(30)
    gc.collect()
    gc.disable()
    try:
        before = resident()
        generate(calls)
        assert resident() - before < 20 << 20 and gc.collect() == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("family", WITHOUT_COMPRESSION)
def test_gradients_reach_an_earlier_pass_through_the_cache(checkpoint, family, monkeypatch):
    """Only the first pass's input asks for one, and a pass without gradients writes to the cache before backward."""
    ids = prompt(2, 16)
    reference = stock(checkpoint(family))
    first = reference.get_input_embeddings()(ids[:, :12]).detach().requires_grad_()
    whole = torch.cat([first, reference.get_input_embeddings()(ids[:, 12:])], 1)
    if family == "falcon_h1":  # transformers scales only the embeddings that it looks up itself
        whole = whole * reference.config.embedding_multiplier
    if family == "gemma4":  # it looks for these tokens' embeddings, so they must be in the vocabulary
        for kind in ("image", "video", "audio"):
            monkeypatch.setattr(reference.config, f"{kind}_token_id", 1)
    (expected,) = torch.autograd.grad(reference(inputs_embeds=whole).logits[:, -1].square().mean(), first)
    assert expected.abs().max() > 1e-4
    for backend in EXACT_BACKENDS:
        model = load(checkpoint(family), backend).requires_grad_(False)
        decode(model, ids)  # so that there is a capture, which must step aside
        cache = model(inputs_embeds=first).cache
        logits = [model(token, cache=cache).logits for token in ids[:, 12:].split(1, 1)][-1]
        with torch.no_grad():
            model(ids[:, :1], cache=cache), model(ids[:, :1], cache=cache)
        assert_close(torch.autograd.grad(logits.square().mean(), first)[0], expected, 1e-5)


def test_a_hook_can_bring_a_gradient_into_decode(checkpoint):
    gradients = []
    for backend in EXACT_BACKENDS:
        model = load(checkpoint("granitemoe"), backend).requires_grad_(False)
        steering = torch.zeros(64, requires_grad=True)
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, out, steering=steering: out + steering)
        decode(model, prompt(1, 6))
        cache = model.new_cache()
        logits = [model(token, cache=cache).logits for token in prompt(1, 6).split(1, 1)][-1]
        gradients += torch.autograd.grad(logits.square().mean(), steering)
    assert gradients[0].abs().max() > 1e-3
    assert_close(*gradients, 1e-5)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1", "glm5_next"])
def test_autocast_changes_nothing(checkpoint, family, backend):
    model = load(checkpoint(family), backend)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        results = model(prompt(1, 12)).logits, decode(model, prompt(1, 12))
        assert torch.is_autocast_enabled("cpu")
    assert_close(results, [stock(checkpoint(family))(prompt(1, 12)).logits] * 2)


TWO_KINDS = {
    family: dict(num_hidden_layers=2, layer_types=(kind, "full_attention"))
    for family, kind in dict(qwen3_next="linear_attention", gemma4="sliding_attention").items()
}


@pytest.mark.extended
@pytest.mark.parametrize("family", [*CORE, "qwen3_next", "gemma4"])
def test_the_torch_backend_exports_and_compiles_as_one_graph(checkpoint, family):
    """Both graphs are traced with one mask, and then run with other tokens and another."""
    folder = checkpoint(family, **(SMALL | TWO_KINDS).get(family, dict(num_hidden_layers=2)))
    model = load(folder, "torch")
    example = left_padded((12, 12))
    ids, mask = left_padded((9, 12))
    expected = stock(folder)(ids, attention_mask=mask).logits[mask.bool()]
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    compiled(*example)
    for graph in (torch.export.export(model, example).module(), compiled):
        assert_close(graph(ids, mask).logits[mask.bool()], expected)
    with pytest.raises(ValueError, match="use_cache=True"):
        model(ids, cache=compiled(ids, mask).cache)
    start = compiled(ids[1:, :10])
    assert_close(torch.cat([start.logits, model(ids[1:, 10:], cache=start.cache).logits], 1)[0], expected[9:])


def test_compiling_the_native_backend_keeps_its_kernels_and_its_cache(checkpoint):
    model, (ids, mask) = load(checkpoint("granitemoe"), quantize="int8", exact=False), left_padded()
    results = []
    for call in (model, torch.compile(model, backend="eager")):
        results.append(call(ids[:, -1:], mask, cache=call(ids[:, :-1], mask[:, :-1]).cache).logits)
    assert torch.equal(*results)


def test_gradients_follow_the_weights_of_a_functional_call(checkpoint):
    gradients = []
    for dtype in ("float32", "bfloat16"):
        model = load(checkpoint("granitemoe"), "torch", dtype=dtype)
        doubled = {name: (2 * weight).detach().requires_grad_() for name, weight in model.named_parameters()}
        loss = torch.func.functional_call(model, doubled, prompt(1, 6), dict(labels=prompt(1, 6))).loss
        gradients += torch.autograd.grad(loss, doubled["model.layers.0.input_layernorm.weight"])
    assert_close(*gradients)


@pytest.mark.extended
def test_a_forked_process_goes_on(checkpoint):
    program = f"""
import os, signal, torch, moezoo
ids = torch.arange(60)[None]
models = [moezoo.from_pretrained({str(checkpoint("granitemoe"))!r}, gpu_experts=count) for count in (None, 2)]
before = [model(ids).logits for model in models]
child = os.fork()
signal.alarm(60)
same = all(torch.equal(model(ids).logits, logits) for model, logits in zip(models, before))
if not child:
    os._exit(not same)
print(same, os.waitpid(child, 0)[1])
"""
    result = python("-c", program, env=dict(MOEZOO_THREADS="2", OMP_NUM_THREADS="2"))
    assert result.stdout.split() == ["True", "0"], result.stderr


def test_a_users_router_is_told_what_router_logits_need(checkpoint):
    class Fixed(torch.nn.Module):
        def forward(self, x):
            return torch.zeros(len(x), 1, dtype=torch.long), torch.ones(len(x), 1)

    model = load(checkpoint("granitemoe"))
    model.model.layers[1].mlp.router = Fixed()
    with pytest.raises(ValueError, match="Fixed to have a method `logits`"):
        model(prompt(), output_router_logits=True)
    Fixed.logits = lambda self, x: torch.full((len(x), 8), 3.0)
    assert torch.equal(model(prompt(), output_router_logits=True).router_logits[1], torch.full((40, 8), 3.0))
