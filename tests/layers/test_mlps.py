"""MLPs that are not SwiGLU, blocks with one half, and what layers tell the loader and the ranks about themselves."""

import json
import os
import sys
from unittest import mock

import plain
import pytest
import tiny
import torch
import transformers
from helpers import assert_close, in_pieces, prompt
from launching import run_ranks
from plain import under
from torch import nn
from transformers.activations import ACT2FN

import moezoo
from moezoo import ops
from moezoo.layers import (
    MLP,
    Attention,
    Embedding,
    Experts,
    GatedMLP,
    GeGLU,
    HeadLayout,
    Linear,
    MoE,
    RMSNorm,
    Rope,
    Router,
    SquaredReLU,
    TokenBuffer,
)
from moezoo.layers.base import use_kernels
from moezoo.layers.mixers.heads import channels
from moezoo.loaders.summary import summarize
from moezoo.models import Block, Decoder, Family, Network, register_family
from moezoo.ops.dispatch import Kernels

WIDTH, INNER, HEAD, EPS = 64, 96, 32, 0.01
ROPE = dict(rope_type="default", rope_theta=500.0)


@ops.replayable
def reglu(gate, up):
    return gate.relu() * up


# Ours, whether it is gated, and the same from transformers' functions.
ACTIVATIONS = {
    "geglu": (GeGLU(), True, lambda gate, up: ACT2FN["gelu_pytorch_tanh"](gate) * up),
    "relu2": (SquaredReLU(), False, ACT2FN["relu2"]),
    "marked": (reglu, True, lambda gate, up: ACT2FN["relu"](gate) * up),
    "unmarked": (nn.Mish(), False, ACT2FN["mish"]),
}


class OwnAttention(nn.Module):
    """With a gain for each head, and one key head for every two."""

    splits_among_ranks = True
    sensitive = ("k_proj",)

    def __init__(self):
        super().__init__()
        self.q_proj = Linear(WIDTH, 4 * HEAD)
        self.k_proj = Linear(WIDTH, 2 * HEAD)
        self.out = Linear(4 * HEAD, WIDTH, bias=True)
        self.register_buffer("gain", torch.ones(4))

    def new_cache(self):
        return {"keys": TokenBuffer()}

    @ops.replayable
    def forward(self, x, step, cache):
        ops.store(self.k_proj(x).unflatten(-1, (-1, HEAD)), cache["keys"], step, step.cache_dtype)
        q = self.q_proj(x).unflatten(-1, (-1, HEAD))
        return self.out((ops.attention(q, cache["keys"], cache["keys"], step, 0.2) * self.gain[:, None]).flatten(2))

    def cached_per_token(self):
        return self.k_proj.shape[0]

    def head_layout(self):
        return HeadLayout(4, groups=2, output="out")

    def keep_heads(self, own):
        return dict(q_proj=channels(own.heads, HEAD), k_proj=channels(own.groups, HEAD), gain=own.heads)


class Doubled(Attention):
    """Its own class does not say that it splits, so it must stay whole."""

    @ops.replayable
    def forward(self, x, step, cache):
        return super().forward(x, step, cache).clamp(min=0) * 2


def build(config):
    activation, gated, _ = ACTIVATIONS[config.kind]
    experts = Experts(6, WIDTH, INNER, bias=True, activation=activation, gated=gated)
    halves = [
        (Attention(WIDTH, 4, 2, HEAD, rope=Rope(HEAD, ROPE)), None),
        (None, MoE(Router(WIDTH, 6, 2), experts)),
        (OwnAttention(), (GatedMLP if gated else MLP)(WIDTH, INNER, bias=True, activation=activation)),
        (Doubled(WIDTH, 2, 2, HEAD, window=4), None),
    ]
    blocks = [Block(mixer, mlp, WIDTH, EPS) for mixer, mlp in halves]
    return Network(Decoder(Embedding(config.vocab_size, WIDTH), blocks, RMSNorm(WIDTH, EPS), None))


register_family(Family("outside_halves", build))


def plain_mlp(w, x, kind):
    _, gated, activation = ACTIVATIONS[kind]
    names = ("gate_proj", "up_proj") if gated else ("up_proj",)
    return plain.linear(w, "down_proj", activation(*(plain.linear(w, name, x) for name in names)))


def plain_experts(w, x, ids, weights, kind):
    every = torch.stack([plain_mlp({name: w[name][expert] for name in w}, x, kind) for expert in range(6)], -2)
    return (every.take_along_dim(ids[..., None], -2) * weights[..., None]).sum(-2)


def plain_logits(w, ids, kind, experts=range(6)):
    layers = [under(w, f"model.layers.{index}") for index in range(4)]
    x = w["model.embed_tokens.weight"][ids]
    x = x + plain.attention(under(layers[0], "self_attn"), plain.norm(layers[0], "input_layernorm", x, EPS), HEAD)

    normed = plain.norm(layers[1], "post_attention_layernorm", x, EPS)
    best = plain.linear(layers[1], "mlp.router", normed)[..., experts].topk(2)
    chosen = torch.tensor(experts)[best.indices]
    x = x + plain_experts(under(layers[1], "mlp.experts"), normed, chosen, best.values.softmax(-1), kind)

    own, normed = under(layers[2], "self_attn"), plain.norm(layers[2], "input_layernorm", x, EPS)
    q, k = (plain.linear(own, name, normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for name in ("q_proj", "k_proj"))
    out = nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True, scale=0.2, enable_gqa=True)
    x = x + plain.linear(own, "out", (out.transpose(1, 2) * own["gain"][:, None]).flatten(2))
    x = x + plain_mlp(under(layers[2], "mlp"), plain.norm(layers[2], "post_attention_layernorm", x, EPS), kind)

    normed = plain.norm(layers[3], "input_layernorm", x, EPS)
    x = x + 2 * plain.attention(under(layers[3], "self_attn"), normed, HEAD, window=4, rotary=False).relu()
    return plain.linear(w, "lm_head", plain.norm(w, "model.norm", x, EPS))


def write(folder, kind):
    fields = dict(vocab_size=tiny.VOCAB_SIZE, hidden_size=WIDTH, num_hidden_layers=4, pad_token_id=0, kind=kind)
    weights = plain.fill(build(transformers.PreTrainedConfig(**fields)))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields | dict(model_type="outside_halves")))
    tiny.store(folder, weights)
    return weights


def count_calls(monkeypatch, op):
    calls, definition = [], op.definition
    monkeypatch.setattr(op, "definition", lambda *args: calls.append(1) or definition(*args))
    return calls


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_values_and_replay_with_no_loop_over_experts(tmp_path, monkeypatch, kind):
    weights, ids = write(tmp_path, kind), prompt(1, 80)
    expected = plain_logits(weights, ids, kind)
    assert_close(moezoo.from_pretrained(tmp_path, backend="torch")(ids).logits, expected)
    model = moezoo.from_pretrained(tmp_path, exact=True)
    loops, products = count_calls(monkeypatch, ops.experts), []
    routed = ops.routed_linear.native_form
    monkeypatch.setattr(ops.routed_linear, "native_form", lambda *args: products.append(1) or routed(*args))
    assert_close(in_pieces(model, ids, [68] + [1] * 12), expected)
    assert not loops and model.replayer.guards.is_untouched == (kind != "unmarked")
    if kind == "marked":
        assert 0 < len(products) < 3 * 6  # of 13 passes, most were replayed
    else:
        assert len(products) == (2 * 13 if kind == "unmarked" else 0)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_gradients(monkeypatch, kind):
    activation, gated, _ = ACTIVATIONS[kind]
    layer = Experts(6, WIDTH, INNER, bias=True, activation=activation, gated=gated)
    w = {name: tensor.clone().requires_grad_() for name, tensor in plain.fill(layer).items()}
    layer.up_proj.weight = nn.Parameter(w["up_proj.weight"].detach().mT.contiguous().mT)
    use_kernels(layer, Kernels(exact=True))
    loops = count_calls(monkeypatch, ops.experts)
    x, best = plain.random("x", 9, WIDTH).requires_grad_(), plain.random("scores", 9, 6).topk(2)
    routing = best.indices, best.values.requires_grad_()
    direction = plain.random("direction", 9, WIDTH)
    ours = torch.autograd.grad(layer(x, *routing), [x, routing[1], *map(layer.get_parameter, w)], direction)
    assert_close(
        ours, torch.autograd.grad(plain_experts(w, x, *routing, kind), [x, routing[1], *w.values()], direction)
    )
    assert not loops


@pytest.mark.parametrize("kind", ["geglu", "relu2"])
def test_lora_is_replayed_and_saved(tmp_path, kind):
    import peft

    weights, ids = write(tmp_path / "base", kind), prompt(1, 14)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=["gate_proj", "up_proj", "down_proj"])
    model = peft.get_peft_model(moezoo.from_pretrained(tmp_path / "base", exact=True), config).eval()
    for name, module in model.base_model.model.named_modules():
        if hasattr(module, "lora_B"):
            b = module.lora_B["default"].weight
            b.data = 0.3 * plain.random(name, *b.shape)
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + module.get_delta_weight("default").detach()
    expected = plain_logits(weights, ids, kind)
    assert_close(model(ids).logits, expected)
    with torch.no_grad():
        assert_close(in_pieces(model, ids, [6] + [1] * 8), expected)
    model.save_pretrained(tmp_path / "adapter")
    assert_close(moezoo.from_pretrained(tmp_path / "adapter", exact=True)(ids).logits, expected)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_placement_and_pruning(tmp_path, kind):
    weights, ids = write(tmp_path / "whole", kind), prompt(1, 12)
    for options in ({}, dict(dynamic_experts=True, gpu_prefill_threshold=4)):
        placed = moezoo.from_pretrained(tmp_path / "whole", exact=True, gpu_experts=2, **options)
        assert_close(in_pieces(placed, ids, [11, 1]), plain_logits(weights, ids, kind))
    model = moezoo.from_pretrained(tmp_path / "whole", exact=True)
    moezoo.prune_experts(model, {1: [0, 3, 5]})
    model.save_pretrained(tmp_path / "pruned")
    pruned = moezoo.from_pretrained(tmp_path / "pruned", exact=True)
    assert_close(pruned(ids).logits, plain_logits(weights, ids, kind, [0, 3, 5]))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_the_form_for_a_device(kind):
    activation, gated, _ = ACTIVATIONS[kind]
    layer = Experts(6, WIDTH, INNER, bias=True, activation=activation, gated=gated).requires_grad_(False)
    w, x, best = plain.fill(layer), plain.random("x", 9, WIDTH), plain.random("scores", 9, 6).topk(2)
    mlp = layer.gate_proj, layer.up_proj, layer.down_proj, activation
    out = ops.experts.device_form(torch.float32, x, best.indices, best.values, 6, *mlp)
    assert_close(out, plain_experts(w, x, best.indices, best.values, kind))


def test_layers_report_their_sizes_and_sensitive_matrices(tmp_path):
    write(tmp_path, "relu2")
    facts = summarize(tmp_path)
    assert facts["cache_bytes_per_token"] == 2 * (2 * 2 * HEAD + 2 * HEAD)
    assert list(facts["layer_kinds"]) == ["Attention", "2 of 6 experts", "OwnAttention, dense MLP", "sliding Doubled"]
    assert facts["total_parameters"] - facts["active_parameters"] == 4 * (2 * WIDTH * INNER + WIDTH + INNER)
    model = moezoo.from_pretrained(tmp_path, quantize="int4+int5")
    formats = {name: own.format for name, own in model.model.layers.named_modules() if isinstance(own, Linear)}
    sensitive = {"0.self_attn.v_proj", "2.self_attn.k_proj", "3.self_attn.v_proj"}
    assert formats == {name: "int4" if "mlp" in name else "int8" if name in sensitive else "int5" for name in formats}
    assert "OwnAttention, dense MLP" in repr(model) + model._repr_html_()
    assert moezoo.verify(model, tokens=8).ok


def test_an_activation_must_fit_its_mlp():
    with pytest.raises(ValueError, match="SquaredReLU takes no gate"):
        Experts(2, 32, 32, activation=SquaredReLU())
    with pytest.raises(ValueError, match="GeGLU needs a gate"):
        MLP(32, 32, activation=GeGLU())
    layer = MLP(32, 32, activation=SquaredReLU()).requires_grad_(False)
    use_kernels(layer, Kernels())
    layer.activation = GeGLU()
    with pytest.raises(ValueError, match="needs a gate"):
        layer(torch.ones(1, 32))


@pytest.mark.parametrize(
    ("has_gate", "name", "op"),
    [(True, "gelu_pytorch_tanh", "experts"), (False, "relu2", "experts"), (False, "mish", "routed")],
)
@torch.no_grad()
def test_the_plug_in_for_transformers_experts(monkeypatch, has_gate, name, op):
    from transformers.models.mixtral.modeling_mixtral import MixtralExperts
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

    from moezoo.hf import plugin

    kernels = Kernels(exact=True)
    kernels.ops = mock.Mock(wraps=kernels.ops)
    monkeypatch.setattr(plugin, "Kernels", lambda exact: kernels)
    moezoo.register_experts()
    if has_gate:
        config = transformers.MixtralConfig(hidden_size=WIDTH, intermediate_size=INNER, hidden_act=name)
    else:
        config = transformers.NemotronHConfig(hidden_size=WIDTH, moe_intermediate_size=INNER, mlp_hidden_act=name)
    layer = (MixtralExperts if has_gate else NemotronHExperts)(config)
    plain.fill(layer)
    x, best = plain.random("x", 9, WIDTH), plain.random("scores", 9, 6).topk(2)
    config._experts_implementation = "eager"
    expected = layer(x, best.indices, best.values)
    config._experts_implementation = "moezoo"
    assert_close(layer(x, best.indices, best.values), expected)
    assert {call[0] for call in kernels.ops.method_calls} == {op}


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.extended
def test_ranks(tmp_path, count):
    weights = {kind: write(tmp_path / kind, kind) for kind in ACTIVATIONS}
    for status, errors in run_ranks(count, __file__, tmp_path, PYTHONPATH=os.pathsep.join(sys.path)):
        assert status == 0, errors[-3000:]
    for kind, w in weights.items():
        ranks = [torch.load(tmp_path / kind / f"{rank}.pt") for rank in range(count)]
        for logits, _ in ranks:
            assert_close(logits, plain_logits(w, prompt(1, 14), kind))
        held = {name: sum(sizes[name] for _, sizes in ranks) / w[name].numel() for name in w}
        split = "0.self_attn.q_proj.weight", "1.mlp.experts.up_proj.weight", "2.self_attn.gain", "2.mlp.up_proj.bias"
        assert [held[f"model.layers.{name}"] for name in split] == [1] * 4
        assert held["model.layers.3.self_attn.q_proj.weight"] == count


if __name__ == "__main__":  # one rank of test_ranks
    for kind in ACTIVATIONS:
        model = moezoo.from_pretrained(f"{sys.argv[1]}/{kind}", exact=True, expert_parallel=True)
        sizes = {name: tensor.numel() for name, tensor in model.state_dict().items()}
        torch.save(
            (in_pieces(model, prompt(1, 14), [6] + [1] * 8), sizes), f"{sys.argv[1]}/{kind}/{model.ranks.rank}.pt"
        )
