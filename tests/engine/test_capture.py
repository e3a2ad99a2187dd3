"""A decode step is the `forward` that a person reads, replayed without Python."""

import functools
import gc
import importlib
import inspect
import sys
import textwrap
import types
import weakref

import pytest
import torch
from helpers import CORE, FAMILIES, assert_close, decode, in_pieces, left_padded, load, prompt, quick_for, stock
from quantized import quantized_pair
from stepping import CHANGES, calls_in_a_step
from torch import nn

import moezoo
from moezoo import ops
from moezoo.engine.replay.capture import Capture, Replayer
from moezoo.engine.replay.recorder import Recorder
from moezoo.layers import Attention, Linear, RMSNorm
from moezoo.layers.rope import Rotation
from moezoo.models import Block


@pytest.fixture
def replays(monkeypatch):
    """Each replay's capture."""
    seen = []
    replay = Capture.replay
    monkeypatch.setattr(Capture, "replay", lambda capture, *args: seen.append(capture) or replay(capture, *args))
    return seen


def first_mixer(model):
    block = model.model.layers[0]
    return getattr(block, "mamba", block.self_attn)


@pytest.mark.parametrize("family", FAMILIES)
def test_replays_equal_transformers_and_give_a_plain_calls_bits(checkpoint, family, replays, monkeypatch):
    """On the way the caches grow and slide, and the indexers start to select."""
    ids = prompt(2, 110)
    sizes = [1] * 7 + [3] * 30 + [1] * 13
    assert_close(in_pieces(load(checkpoint(family)), ids, sizes), stock(checkpoint(family))(ids).logits)
    model = load(checkpoint(family), quantize="int8", exact=False)
    replays.clear()
    replayed = in_pieces(model, ids, sizes)
    assert len(replays) >= 45 and all(len(capture.notes.calls) == 1 for capture in replays)
    monkeypatch.setattr(Replayer, "_run", lambda *_: None)
    assert torch.equal(replayed, in_pieces(model, ids, sizes))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("family", ["gpt_oss", "glm_moe_dsa", "falcon_h1", "glm5_next"])
def test_one_capture_serves_every_cache_position_and_padding(checkpoint, family, mode, replays):
    with mode():
        model = load(checkpoint(family))
        for lengths in [(37, 40, 22), (30, 20, 25)]:
            ids, mask = left_padded(lengths)
            cache = model(ids[:, :-8], mask[:, :-8]).cache
            steps = [model(ids[:, i, None], mask[:, : i + 1], cache=cache).logits for i in range(ids.shape[1])[-8:]]
            assert_close(torch.cat(steps, 1), stock(checkpoint(family))(ids, mask).logits[:, -8:])
    assert len(replays) == 14 and len(set(replays)) == 1


@pytest.mark.parametrize("family", ["granitemoe", "falcon_h1"])
def test_beam_search_and_drafting_replay(checkpoint, family, replays):
    model = load(checkpoint(family))
    model.generate(prompt(1, 20), num_beams=3, max_new_tokens=10)
    assert len(replays) == 7
    repeating = dict(prefix_allowed_tokens_fn=lambda row, ids: [20], prompt_lookup_num_tokens=2)
    model.generate(prompt(1, 20), max_new_tokens=30, **repeating)
    assert sum(capture.tokens == 3 for capture in replays[7:]) > 4


def halved_output(kind, is_marked):
    """The class's `forward`, compiled from a copy of its source in which the result is halved."""
    source = textwrap.dedent(inspect.getsource(kind.forward))
    source = source if is_marked else source.removeprefix("@ops.replayable\n")
    assert source.count("\n    return ") == 1
    scope = dict(vars(sys.modules[kind.__module__]))
    exec(compile(source.replace("\n    return ", "\n    return 0.5 * "), "copy.py", "exec"), scope)
    return scope["forward"]


@pytest.mark.parametrize("way", ["class", "subclass", "instance", "copied source", "marked copy"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_decode_step_follows_a_change_to_a_mixers_forward(checkpoint, family, way, monkeypatch, replays):
    model, expected = load(checkpoint(family)), load(checkpoint(family), "torch")
    ids = prompt(1, 16)
    before = decode(model, ids)
    kind = type(first_mixer(model))
    mixers = [module for module in model.modules() if type(module) is kind]
    for name, module in expected.named_modules():
        if type(module) is kind:
            for parameter in expected.get_submodule(f"{name}.{module.head_layout().output}").parameters():
                parameter.data *= 0.5
    logits = expected(ids).logits
    original = kind.forward

    @functools.wraps(original)
    def halved(self, *args):
        return 0.5 * original(self, *args)

    if way == "subclass":
        for mixer in mixers:
            mixer.__class__ = type("Halved", (kind,), dict(forward=halved))
    elif way == "instance":
        for mixer in mixers:
            mixer.forward = halved.__get__(mixer)
    else:
        monkeypatch.setattr(kind, "forward", halved if way == "class" else halved_output(kind, way == "marked copy"))
    replays.clear()
    assert_close(decode(model, ids), logits)
    assert (logits - before).abs().max() > 0.1
    assert bool(replays) == (way == "marked copy" or len(mixers) < len(model.model.layers))


@pytest.mark.parametrize(
    ("expression", "is_recorded"),
    [
        ("out * x.tanh().cumsum(-1).sin()", True),
        ("out.mul_(x.sigmoid()).transpose(0, 2).relu().transpose(0, 2) - x", True),
        ("out * x.max().item()", False),
        ("out * x.flatten().tolist()[3]", False),
        ("out * x.numpy().max()", False),
        ("out * x[x > 0].mean()", False),
        ("out * (1 + step.layout(x).longest % 3)", False),
        ("out * torch.tensor([2.0]).add_(1)", False),
    ],
)
def test_any_marked_forward_is_followed(checkpoint, monkeypatch, replays, expression, is_recorded):
    """Torch operations are repeated. A block that reads a value or a length into Python runs there."""
    scope = dict(torch=torch, original=Attention.forward)
    source = f"def forward(self, x, step, cache):\n    out = original(self, x, step, cache)\n    return {expression}"
    exec(compile(source, "notebook", "exec"), scope)
    monkeypatch.setattr(Attention, "forward", ops.replayable(scope["forward"]))
    with torch.no_grad():
        expected = in_pieces(load(checkpoint("granitemoe"), "torch"), prompt(1, 9), 1)
        assert_close(in_pieces(load(checkpoint("granitemoe")), prompt(1, 9), 1), expected)
    assert bool(replays) == is_recorded


def with_layers(checkpoint, family, count, **overrides):
    if family == "glm5_next":
        overrides["layer_types"] = ("linear_attention", "indexed_attention") * (count // 2)
        overrides["mlp_layer_types"] = ("dense", *["sparse"] * (count - 1))
    return checkpoint(family, num_hidden_layers=count, **overrides)


FORMATS = [*(dict(dtype=d) for d in ("float32", "bfloat16", "float16")), dict(quantize="int8"), dict(quantize="int4")]


@pytest.mark.parametrize("family", quick_for("glm_moe_dsa", "falcon_h1", among=CORE))
def test_a_replayed_step_makes_as_many_python_calls_at_8_layers_as_at_2(checkpoint, tmp_path_factory, family):
    def counts(folder, options):
        model = moezoo.from_pretrained(folder, **options)
        token = prompt(1, 1)
        cache = model(prompt(1, 20)).cache
        engine = moezoo.Engine(model)
        for length in (20, 25):
            engine.add(prompt(1, length), max_new_tokens=9)
        for _ in range(3):
            model(token, cache=cache)
            engine.step()
        return calls_in_a_step(lambda: model(token, cache=cache)), calls_in_a_step(engine.step)

    floats = [with_layers(checkpoint, family, count) for count in (2, 8)]
    jobs = [(floats, options) for options in FORMATS]
    if family == "gpt_oss":
        jobs.append(([with_layers(checkpoint, family, count, mxfp4=True) for count in (2, 8)], {}))
    elif family != "granitemoe":  # neither is published with a tensor for each matrix
        jobs.append(([quantized_pair("fp8-128", folder, tmp_path_factory.mktemp("fp8"))[0] for folder in floats], {}))
    for folders, options in jobs:
        few, many = (counts(folder, options) for folder in folders)
        assert few == many and 20 < few[0] < 600, options


def test_a_copy_of_our_attention_in_a_users_module_is_as_good_as_ours(checkpoint, tmp_path, monkeypatch):
    (tmp_path / "my_attention.py").write_text(inspect.getsource(sys.modules[Attention.__module__]))
    monkeypatch.syspath_prepend(tmp_path)
    results = []
    for kind in (Attention, importlib.import_module("my_attention").Attention):
        model = moezoo.from_pretrained(checkpoint("gpt_oss"))
        for block in model.model.layers:
            block.self_attn.__class__ = kind
        engine = moezoo.Engine(model)
        requests = [engine.add(prompt(1, length), eos_token_id=[]) for length in (20, 25)]
        for _ in range(5):
            engine.step()
        results.append((calls_in_a_step(engine.step), [request.tokens for request in requests]))
        assert [capture.tokens for capture in model.replayer.idle] == [2]  # they share one pass
    assert results[0] == results[1]


@pytest.mark.parametrize("method", ["forward", "mix"])
def test_an_unmarked_override_runs_at_every_step(checkpoint, method, replays):
    calls = []
    model = load(checkpoint("granitemoe"))
    override = {method: lambda *args: calls.append(1) or getattr(Block, method)(*args)}
    model.model.layers[1].__class__ = type("Counting", (Block,), override)
    model.generate(prompt(1, 3), max_new_tokens=9, eos_token_id=None)
    assert len(calls) == 9 and replays


def test_an_override_that_forward_never_calls_is_no_obstacle_to_replay(checkpoint):
    model = load(checkpoint("granitemoe"))
    own = dict(new_cache=lambda mixer: Attention.new_cache(mixer), describe=lambda _: "mine")
    model.model.layers[1].self_attn.__class__ = type("Named", (Attention,), own)
    decode(model, prompt(1, 3))
    assert model.replayer.guards.is_untouched and model.replayer.idle


def test_a_replay_follows_the_lists_and_configs_that_a_marked_layer_holds(checkpoint):
    class Scaled(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.gains, self.config = inner, [1.0], types.SimpleNamespace(table=dict(gain=1.0))

        @ops.replayable
        def forward(self, x):
            return self.inner(x) * self.gains[0] * self.config.table["gain"]

    model = load(checkpoint("granitemoe"))
    layer = model.model.layers[1].mlp = Scaled(model.model.layers[1].mlp)
    for holder, key in [(layer.gains, 0), (layer.config.table, "gain")]:
        before = decode(model, prompt(1, 20))
        assert model.replayer.guards.is_untouched and model.replayer.idle
        holder[key] = -2.0
        assert_close(decode(model, prompt(1, 20)), after := model(prompt(1, 20)).logits)
        assert (after - before).abs().max() > 0.1


def test_a_replay_follows_a_global_of_a_marked_activation(checkpoint):
    scope = dict(GAIN=1.0)
    exec("def activation(gate, up): return gate.relu() * up * GAIN", scope)
    model = load(checkpoint("granitemoe"))
    model.model.layers[1].mlp.experts.activation = ops.replayable(scope["activation"])
    before = decode(model, prompt(1, 20))
    scope["GAIN"] = -2.0
    assert model.replayer.idle
    assert_close(decode(model, prompt(1, 20)), after := model(prompt(1, 20)).logits)
    assert (after - before).abs().max() > 0.1


@pytest.mark.parametrize("replay", [False, True])
def test_without_replay_a_marked_forward_runs_at_every_step(checkpoint, monkeypatch, replay):
    calls = []
    forward = Attention.forward
    monkeypatch.setattr(Attention, "forward", ops.replayable(lambda *args: calls.append(1) or forward(*args)))
    model = load(checkpoint("granitemoe", num_hidden_layers=1), replay=replay)
    model.generate(prompt(1, 3), max_new_tokens=9, eos_token_id=None)
    assert len(calls) == (3 if replay else 9)


class Adapter(nn.Module):
    """A user's layer: ours, ordinary torch operations, a branch on a value, and a side effect."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.norm = RMSNorm(64, 1e-3)
        self.proj = Linear(64, 64)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        extra = self.proj(self.norm(x)).tanh()
        return self.inner(x) + torch.stack([row if row[0] > 0 else -row for row in extra.flatten(0, 1)]).view_as(x)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
def test_a_users_layer_works_in_decode_on_the_models_backend(checkpoint, family, replays):
    models = [load(checkpoint(family), backend) for backend in ("native", "torch")]
    for model in models:
        torch.manual_seed(1)
        model.model.layers[1].mlp = Adapter(model.model.layers[1].mlp)
    assert_close(decode(models[0], prompt(1, 20)), models[1](prompt(1, 20)).logits)
    assert models[0].model.layers[1].mlp.calls == 20 and len(replays) > 15


def test_a_layer_assigned_after_loading_uses_the_models_kernels(checkpoint):
    """Only the kernels round a quantised product's input, so the bits tell."""
    model = load(checkpoint("granitemoe"), quantize="int8", exact=False)
    before = model(prompt()).logits
    attention = model.model.layers[0].self_attn
    fresh = Linear(64, 64, bias=True)
    fresh.store(attention.q_proj.stored)
    fresh.bias = attention.q_proj.bias
    attention.q_proj = fresh
    assert torch.equal(model(prompt()).logits, before)
    with torch.no_grad():
        assert torch.equal(model(prompt()).logits, before)


@pytest.mark.parametrize(
    "family", quick_for("glm_moe_dsa", "falcon_h1", among=["glm4_moe", "glm_moe_dsa", "glm5_next", "falcon_h1"])
)
@torch.no_grad()
def test_a_hook_on_any_module_fires_at_every_step_and_may_keep_what_it_gets(checkpoint, family):
    model = load(checkpoint(family, **(dict(shared_indexers=True) if family == "glm_moe_dsa" else {})))
    ids = prompt(1, 12)
    expected = model(ids).logits
    blocks = model.model.layers[1:3] if family in ("glm_moe_dsa", "glm5_next") else model.model.layers[1:2]
    for name, module in [*blocks.named_modules()][1:]:
        seen = []
        with module.register_forward_pre_hook(lambda _, x, seen=seen: seen.append((x[0], x[0].clone()))):
            assert_close(decode(model, ids), expected)
        assert len(seen) >= (4 if "indexer.w" in name else 12), name  # an indexer asks nothing of the first 8 tokens
        assert all(torch.equal(kept, copy) for kept, copy in seen), name


@pytest.mark.parametrize("family", ["glm4_moe_lite", "glm_moe_dsa", "glm5_next"])
def test_a_hook_on_kv_b_proj_sees_and_changes_what_it_does_in_transformers(checkpoint, family):
    results = []
    for model in (load(checkpoint(family)), stock(checkpoint(family))):
        name = next(name for name, _ in model.named_modules() if name.endswith("1.self_attn.kv_b_proj"))
        seen = []
        with model.get_submodule(name).register_forward_hook(
            lambda _, x, out, seen=seen: seen.append(out) or out.sin()
        ):
            results.append((model(prompt(2, 20)).logits, seen[0].flatten()))
    assert_close(*results)


@torch.no_grad()
def test_hooks_may_change_their_input_in_place_and_a_routers_number_of_choices(checkpoint):
    def fewer_and_more(module, inputs, out):
        return tuple(part[:, : 1 + int(inputs[0][0, 0] > 0)] for part in out)

    models = [load(checkpoint("granitemoe"), backend) for backend in ("native", "torch")]
    for model in models:
        model.model.layers[0].mlp.router.register_forward_hook(fewer_and_more)
        model.model.layers[1].input_layernorm.register_forward_pre_hook(lambda _, x: x[0].mul_(0.5))
    assert_close(*(decode(model, prompt(1, 12)) for model in models))


def halve(weight):
    weight.data = weight.data / 2


MID_STEP = {
    "top_k": lambda layers, step: setattr(layers[2].mlp.router, "top_k", 1),
    "weight": lambda layers, step: halve(layers[2].self_attn.o_proj.weight),
    "own block": lambda layers, step: setattr(layers[0].mlp.router, "top_k", 1),
    "earlier layer": lambda layers, step: halve(layers[0].self_attn.o_proj.weight),
    "hook": lambda layers, step: layers[2].mlp.register_forward_hook(lambda _, __, out: -out),
    "step": lambda layers, step: setattr(step, "rotation", None),
}


@pytest.mark.parametrize("change", MID_STEP)
@pytest.mark.parametrize("when", [1, 6], ids=["recording", "replaying"])
@torch.no_grad()
def test_what_a_hook_changes_takes_effect_in_the_same_step(checkpoint, change, when, replays):
    results = []
    for backend in ("native", "torch"):
        model = load(checkpoint("gpt_oss"), backend)
        calls = []

        def hook(_, inputs, out, calls=calls, layers=model.model.layers):
            if len(calls) == when:
                MID_STEP[change](layers, inputs[1])
            calls.append(1)

        model.model.layers[0].self_attn.register_forward_hook(hook)
        results.append(decode(model, prompt(1, 10)))
        assert len(calls) == 10
    assert_close(*results)
    assert replays and (results[0] - load(checkpoint("gpt_oss"))(prompt(1, 10)).logits).abs().max() > 0.01


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize("length", [1, 20])
@torch.no_grad()
def test_a_plain_tensor_in_a_parameters_place_is_followed(checkpoint, name, length):
    results = []
    for backend in ("native", "torch"):
        model = load(checkpoint("gpt_oss"), backend)
        projection = model.model.layers[0].self_attn.o_proj
        tensor = getattr(projection, name).detach().clone()
        delattr(projection, name)
        setattr(projection, name, tensor)
        before = [model(prompt(1, length)).logits for _ in range(3)][-1]
        tensor.data = -3 * tensor
        results.append(model(prompt(1, length)).logits)
    assert_close(*results)
    assert (results[0] - before).abs().max() > 0.01


@pytest.mark.parametrize("hooked", [False, True])
def test_no_batch_size_is_recorded_twice(checkpoint, monkeypatch, hooked):
    recorded = []
    record = Recorder.record

    def counted(recorder, run, inputs):
        recorded.append([span.count for span in recorder.layout.spans])
        return record(recorder, run, inputs)

    monkeypatch.setattr(Recorder, "record", counted)
    model = load(checkpoint("granitemoe"))
    if hooked:
        model.model.layers[0].register_forward_hook(lambda *_: None)
    engine = moezoo.Engine(model)
    for _ in range(4):
        for count in range(16):  # one leaves at each step
            engine.add(prompt(1, 2), max_new_tokens=2 + count, eos_token_id=[])
        while engine.busy:
            engine.step()
        for length in range(5, 17):  # short prompts must not crowd them out
            model(prompt(1, length))
    assert sorted(len(counts) for counts in recorded if max(counts) == 1) == list(range(1, 17))


def test_a_hook_added_from_a_streamer_fires_from_the_next_step(checkpoint):
    model = load(checkpoint("gpt_oss"))
    events = []

    class Streamer:
        def put(self, tokens):
            events.append("token")
            if len(events) == 7:
                model.model.layers[2].mlp.register_forward_hook(lambda *_: events.append("hook"))

        def end(self):
            pass

    model.generate(prompt(1, 5), max_new_tokens=10, streamer=Streamer())
    assert events == ["token"] * 7 + ["hook", "token"] * 4


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_change_between_two_steps_takes_effect_at_once(checkpoint, change, replays):
    results = []
    for backend in ("native", "torch"):
        model = load(checkpoint("falcon_h1"), backend)
        cache = model.new_cache()
        for place, token in enumerate(prompt(1, 10).split(1, 1)):
            if place == 5:
                CHANGES[change](model.model.layers[1])
            results.append(model(token, cache=cache).logits)
    assert_close(results[:10], results[10:])
    assert (results[5] - load(checkpoint("falcon_h1"))(prompt(1, 10)).logits[:, 5]).abs().max() > 0.01
    assert len(replays) >= 5


def test_a_capture_keeps_no_cache_or_model_alive(checkpoint, replays):
    gc.collect()
    gc.disable()
    try:
        model = load(checkpoint("glm5_next"), quantize="int8")
        model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
        model.generate(prompt(1, 3), num_beams=2, max_new_tokens=6)
        cache = model.generate(prompt(1, 3), max_new_tokens=6, return_dict_in_generate=True).cache
        keys = weakref.ref(cache.layers[1]["latents"].rows[0].held)
        weights = weakref.ref(model.model.layers[0].mlp.up_proj.raw.untyped_storage())
        assert replays and keys() is not None
        del cache
        assert keys() is None and weights() is not None
        replays.clear()
        del model
        assert weights() is None
    finally:
        gc.enable()


def drop_rotation(model, monkeypatch):
    model.model.layers[1].register_forward_pre_hook(lambda _, inputs: setattr(inputs[1], "rotation", None))


def patch_rotation(model, monkeypatch):
    monkeypatch.setattr(Rotation, "apply", lambda rotation, x: x * 0.5)


def narrow_router(model, monkeypatch):
    weight = model.model.layers[1].mlp.router.weight
    weight.data = weight.data[:4]


def share_a_hooked_norm(model, monkeypatch):
    block = model.model.layers[1]
    block.post_attention_layernorm = block.input_layernorm
    block.input_layernorm.register_forward_hook(lambda _, __, out: out * 0.5)


def patch_a_helper_method(model, monkeypatch):
    monkeypatch.setattr(Block, "mix", lambda block, x, step, cache: 0.5 * block.self_attn(x, step, cache))


def patch_a_global(model, monkeypatch):
    monkeypatch.setattr("moezoo.models.decoder.scaled", lambda x, scale: x * 0.3)


@pytest.mark.parametrize(
    "edit", [patch_a_helper_method, patch_a_global, drop_rotation, patch_rotation, narrow_router, share_a_hooked_norm]
)
def test_edits_from_the_side_reach_decode(checkpoint, monkeypatch, edit, replays):
    model = load(checkpoint("granitemoe"))
    before = decode(model, prompt(1, 20))
    edit(model, monkeypatch)
    expected = model(prompt(1, 20)).logits
    replays.clear()
    assert_close(decode(model, prompt(1, 20)), expected)
    assert bool(replays) == (edit is not patch_a_helper_method) and (expected - before).abs().max() > 0.1
