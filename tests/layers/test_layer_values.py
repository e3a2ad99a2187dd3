"""Every class that a family is made of, on its own: built and called by position, and by keyword."""

import plain
import pytest
import torch
from helpers import assert_close, step_for
from plain import fill, random, under

import moezoo.layers
import moezoo.models
from moezoo.layers import (
    Attention,
    Cache,
    DeltaAttention,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    HyperConnection,
    Indexer,
    LatentAttention,
    Linear,
    Mamba2,
    MoE,
    PooledIndexer,
    RMSNorm,
    Rope,
    Router,
    SwiGLU,
)
from moezoo.layers.step import Step
from moezoo.models import Block, Decoder, Network
from moezoo.ops.layout import Layout

WIDTH = 32
LENGTH = 21
EPS = 0.05
X = random("x", 2, LENGTH, WIDTH)
ROPE = dict(rope_type="default", rope_theta=500.0)
ACTIVATION = dict(gate_scale=1.3, alpha=1.7, limit=0.9, up_offset=0.4)
SPLITS = [[LENGTH], [9, 1, 1, 10]]


@pytest.fixture(params=["positions", "keywords"])
def call(request):
    """call(function, leading, **keywords) passes the dictionary `leading` by position or by name."""

    def call(function, leading, **keywords):
        if request.param == "positions":
            return function(*leading.values(), **keywords)
        return function(**leading, **keywords)

    return call


def pieces(sizes, rope=None):
    """Each piece's slice of the tokens, and its step."""
    past = 0
    for size in sizes:
        yield slice(past, past + size), step_for(X[:, :size], past, rope)
        past += size


def check_mixer(call, mixer, expected, rope=None, input_name="x"):
    for sizes in SPLITS:
        cache = mixer.new_cache()
        for tokens, step in pieces(sizes, rope):
            out = call(mixer, {input_name: X[:, tokens], "step": step, "cache": cache})
            assert_close(out, expected[:, tokens])


def test_the_names_are_still_exported():
    layers = "Attention Cache DeltaAttention Embedding Experts GatedMLP Head HyperConnection Indexer LatentAttention "
    layers += "Linear Mamba2 MoE PooledIndexer RMSNorm Rope Router SwiGLU"
    assert set(layers.split()) <= set(moezoo.layers.__all__)
    assert {"Block", "Decoder", "Family", "Network", "Source", "register_family"} <= set(moezoo.models.__all__)


def test_linear(call):
    layer = call(Linear, dict(inputs=WIDTH, outputs=7), bias=True, count=None, quantizable=False)
    w = fill(layer)
    assert_close(call(layer, dict(x=X)), X @ w["weight"].T + w["bias"])


def test_a_stack_of_linears(call):
    layer = call(Linear, dict(inputs=WIDTH, outputs=7), count=3)
    w = fill(layer)
    assert set(w) == {"weight"}
    assert_close(call(layer, dict(x=X, index=2)), X @ w["weight"][2].T)


def test_embedding(call):
    layer = call(Embedding, dict(vocabulary=11, width=WIDTH))
    w = fill(layer)
    ids = torch.tensor([[3, 10], [0, 3]])
    assert_close(call(layer, dict(ids=ids)), w["weight"][ids])


def test_head(call):
    layer = call(Head, dict(width=WIDTH, vocabulary=11, scale=0.6))
    w = fill(layer)
    assert_close(call(layer, dict(x=X, index=None)), 0.6 * X @ w["weight"].T)


@pytest.mark.parametrize("groups", [1, 4])
def test_rms_norm(call, groups):
    layer = call(RMSNorm, dict(width=WIDTH, eps=EPS, groups=groups))
    w = fill(layer)
    assert_close(call(layer, dict(x=X)), plain.norm({"norm.weight": w["weight"]}, "norm", X, EPS, groups))


def test_swiglu(call):
    up = random("up", *X.shape)
    assert_close(call(call(SwiGLU, ACTIVATION), dict(gate=X, up=up)), plain.swiglu(X, up, **ACTIVATION))
    assert_close(SwiGLU()(X, up), torch.nn.functional.silu(X) * up)


def test_gated_mlp(call):
    layer = call(GatedMLP, dict(width=WIDTH, inner=24), bias=True, activation=SwiGLU(**ACTIVATION), scale=0.7)
    w = fill(layer)
    assert "down_proj.bias" in w
    assert_close(call(layer, dict(x=X)), 0.7 * plain.mlp(w, X, **ACTIVATION))


def test_experts(call):
    layer = call(Experts, dict(count=5, width=WIDTH, inner=24), bias=True, activation=SwiGLU(**ACTIVATION))
    w = fill(layer)
    best = random("scores", LENGTH, 5).topk(2)
    out = call(layer, dict(x=X[0], ids=best.indices, weights=best.values))
    assert "down_proj.bias" in w
    assert_close(out, plain.experts(w, X[0], best.indices, best.values, **ACTIVATION))


def by_expert(ids, weights):
    return torch.zeros(len(ids), 12).scatter(1, ids.long(), weights)


def test_a_softmax_router(call):
    layer = call(Router, dict(width=WIDTH, experts=12, top_k=3))
    best = (X[0] @ fill(layer)["weight"].T).topk(3)
    assert_close(by_expert(*call(layer, dict(x=X[0]))), by_expert(best.indices, best.values.softmax(-1)))


def test_a_grouped_sigmoid_router(call):
    options = dict(sigmoid=True, bias=True, selection_bias=True, groups=4, top_groups=2, normalize=False, scale=1.8)
    layer = call(Router, dict(width=WIDTH, experts=12, top_k=3), **options)
    w = fill(layer)
    scores = (X[0] @ w["weight"].T + w["bias"]).sigmoid()
    ranks = (scores + w["selection_bias"]).view(LENGTH, 4, 3)
    worth = ranks.topk(2).values.sum(-1)
    dropped = worth < worth.topk(2).values[:, -1:]
    ids = ranks.masked_fill(dropped[..., None], -torch.inf).flatten(1).topk(3).indices
    assert_close(by_expert(*layer(X[0])), by_expert(ids, 1.8 * scores.gather(1, ids)))


def test_moe(call):
    parts = dict(router=Router(WIDTH, 5, 2), experts=Experts(5, WIDTH, 24), shared_experts=GatedMLP(WIDTH, 16))
    layer = call(MoE, parts)
    w = fill(layer)
    routed = plain.moe(w, X, 2)
    assert_close(call(layer, dict(x=X)), routed + plain.mlp(under(w, "shared_experts"), X))
    assert_close(MoE(parts["router"], parts["experts"])(X), routed)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(call, interleaved):
    settings = dict(rope_type="linear", rope_theta=90.0, factor=2.0, partial_rotary_factor=0.5)
    rope = call(Rope, dict(head_dim=16, settings=settings), interleaved=interleaved)
    rotation = call(rope, dict(positions=torch.arange(LENGTH).expand(2, -1)))
    heads = X.unflatten(-1, (2, 16))
    assert_close(rotation.apply(heads), plain.rotate(heads, 8, 90.0, interleaved, 2.0))


def test_attention(call):
    options = dict(scale=0.2, qkv_bias=True, out_bias=True, qk_norm_eps=EPS, sinks=True, window=5)
    layer = call(Attention, dict(width=WIDTH, heads=4, kv_heads=2, head_dim=8), **options)
    w = fill(layer)
    assert {"q_proj.bias", "o_proj.bias", "sinks"} <= set(w)
    check_mixer(call, layer, plain.attention(w, X, 8, scale=0.2, window=5, eps=EPS), Rope(8, ROPE))


def test_attention_with_its_defaults_and_an_empty_step():
    layer = Attention(WIDTH, 4, 2, 8)
    w = fill(layer)
    assert set(w) == {"q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight"}
    assert_close(layer(X, step_for(X), layer.new_cache()), plain.attention(w, X, 8, rotary=False))


def latent_attention(call, **options):
    sizes = dict(q_lora_rank=24, kv_lora_rank=16, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=10)
    return call(LatentAttention, dict(width=WIDTH, heads=3), **sizes, norm_eps=EPS, score_gain=1.4, **options)


def delta_attention(call, lower_bound=-3.0):
    sizes = dict(width=WIDTH, heads=3, head_dim=8)
    return call(DeltaAttention, sizes, kernel_size=3, norm_eps=EPS, lower_bound=lower_bound)


def mamba(call, **options):
    return call(Mamba2, dict(width=WIDTH), heads=6, head_dim=4, groups=2, state_size=5, kernel_size=3, **options)


def test_a_mixers_own_rope_comes_before_the_decoders(call):
    another = Rope(8, dict(rope_theta=3.0))
    layer = Attention(WIDTH, 4, 2, 8, rope=Rope(8, ROPE))
    check_mixer(call, layer, plain.attention(fill(layer), X, 8), another)
    layer = latent_attention(call, rope=Rope(8, ROPE))
    expected = plain.latent_attention(fill(layer), X, 3, 8, 10, EPS, 1.4, plain.causal(LENGTH))
    check_mixer(call, layer, expected, another)
    check_indexer(call, Indexer(WIDTH, 24, 32, 16, 6, rope=Rope(8, ROPE)), another, top_k=6, rotary_width=8)


def test_latent_attention(call):
    layer = latent_attention(call, bias=True, sparse=False, indexer=None)
    w = fill(layer)
    assert "o_proj.bias" in w
    check_mixer(call, layer, plain.latent_attention(w, X, 3, 8, 10, EPS, 1.4, plain.causal(LENGTH)), Rope(8, ROPE))


def test_sparse_latent_attention_and_a_layer_that_shares_its_selection(call):
    layer = latent_attention(call, sparse=True, indexer=Indexer(WIDTH, 24, 32, 16, 6))
    follower = latent_attention(call, sparse=True)
    w = fill(layer)
    fill(follower)
    query_latent = plain.norm(w, "q_a_layernorm", plain.linear(w, "q_a_proj", X), EPS)
    visible = plain.indexed_keys(under(w, "indexer"), X, query_latent, 6, rotary_width=8)
    expected = plain.latent_attention(w, X, 3, 8, 10, EPS, 1.4, visible)
    check_mixer(call, layer, expected, Rope(8, ROPE))
    _, step = next(pieces([LENGTH], Rope(8, ROPE)))
    layer(X, step, layer.new_cache())
    assert_close(follower(X, step, follower.new_cache()), expected)


def check_indexer(call, indexer, rope, **settings):
    query_latent = random("query", 2, LENGTH, 24)
    expected = plain.indexed_keys(fill(indexer), X, query_latent, **settings)
    for sizes in SPLITS:
        cache = indexer.new_cache()
        for tokens, step in pieces(sizes, rope):
            slots = call(indexer, dict(x=X[:, tokens], query_latent=query_latent[:, tokens], step=step, cache=cache))
            visible = (slots[..., None] == torch.arange(LENGTH)).any(2)
            assert torch.equal(visible, expected[:, tokens])


def test_indexer(call):
    indexer = call(Indexer, dict(width=WIDTH, q_lora_rank=24, heads=32, head_dim=16, top_k=6))
    check_indexer(call, indexer, Rope(8, ROPE), top_k=6, rotary_width=8)


@pytest.mark.parametrize("with_tail", [False, True])
def test_pooled_indexer(call, with_tail):
    settings = dict(top_k=6, pool=3, with_tail=with_tail)
    indexer = call(PooledIndexer, dict(width=WIDTH, q_lora_rank=24, heads=32, head_dim=16) | settings)
    check_indexer(call, indexer, None, **settings)


@pytest.mark.parametrize("lower_bound", [None, -3.0])
def test_delta_attention(call, lower_bound):
    layer = delta_attention(call, lower_bound)
    w = fill(layer)
    assert w["q_conv1d.weight"].shape == (24, 1, 3)
    check_mixer(call, layer, plain.delta_attention(w, X, 3, EPS, lower_bound))


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_mamba(call, norm_before_gate):
    options = dict(norm_before_gate=norm_before_gate, time_step_limit=(0.1, 0.4), multipliers=(0.8, 1.2, 1.4, 1.1, 0.6))
    layer = mamba(call, in_bias=True, conv_bias=False, out_bias=True, norm_eps=EPS, **options)
    w = fill(layer)
    assert {name for name in w if name.endswith(".bias")} == {"in_proj.bias", "out_proj.bias"}
    assert w["conv1d.weight"].shape == (44, 1, 3)
    check_mixer(call, layer, plain.mamba(w, X, 6, 2, 5, EPS, **options), input_name="u")


def test_mamba_with_its_defaults(call):
    layer = mamba(call)
    w = fill(layer)
    assert {name for name in w if name.endswith(".bias")} == {"conv1d.bias"}
    check_mixer(call, layer, plain.mamba(w, X, 6, 2, 5, None, False, (0, torch.inf), [1] * 5), input_name="u")


@pytest.mark.parametrize("kind", ["attention", "latent", "delta", "mamba"])
def test_left_padding(call, kind):
    layers = dict(
        attention=Attention(WIDTH, 4, 2, 8, window=5),
        latent=latent_attention(call),
        delta=delta_attention(call),
        mamba=mamba(call),
    )
    layer = layers[kind]
    fill(layer)
    rope = Rope(8, ROPE)
    mask = torch.arange(LENGTH) >= torch.tensor([[0], [4]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    cache = layer.new_cache()
    outputs = []
    for past, end in [(0, 15), (15, LENGTH)]:
        step = Step(
            Layout.of((2, end - past), past, mask[:, :end]), positions[:, past:end], rope(positions[:, past:end])
        )
        outputs.append(layer(X[:, past:end], step, cache))
    alone = layer(X[1:, 4:], step_for(X[1:, 4:], rope=rope), layer.new_cache())
    assert_close(torch.cat(outputs, 1)[1:, 4:], alone)


def test_hyper_connection(call):
    layer = call(HyperConnection, dict(width=8, streams=4), norm_eps=EPS, eps=0.01, rounds=2)
    w = fill(layer)
    streams = X.unflatten(-1, (4, 8))
    logits = plain.linear(w, "fn", plain.unit_rms(X, EPS))
    logits = logits * w["scale"].repeat_interleave(torch.tensor([4, 4, 16])) + w["base"]
    read, write, mix = logits.split([4, 4, 16], -1)
    mix = mix.unflatten(-1, (4, 4)).softmax(-1) + 0.01
    for axis in (-2, -1, -2):
        mix = mix / (mix.sum(axis, keepdim=True) + 0.01)
    output = random("output", 2, LENGTH, 8)
    connection = call(layer, dict(streams=streams))
    assert_close(connection.input, ((read.sigmoid() + 0.01)[..., None] * streams).sum(2))
    expected = mix.mT @ streams + 2 * write.sigmoid()[..., None] * output[:, :, None]
    assert_close(connection.update(streams, output), expected)


def block(call, kind=Block):
    parts = dict(self_attn=Attention(WIDTH, 4, 2, 8), mlp=MoE(Router(WIDTH, 5, 2), Experts(5, WIDTH, 24)))
    return call(kind, parts | dict(width=WIDTH, norm_eps=EPS, residual_scale=0.8))


def plain_mix(w, x):
    return plain.attention(under(w, "self_attn"), plain.norm(w, "input_layernorm", x, EPS), 8)


def plain_feed_forward(w, x):
    return plain.moe(under(w, "mlp"), plain.norm(w, "post_attention_layernorm", x, EPS), 2)


def plain_block(w, x):
    x = x + 0.8 * plain_mix(w, x)
    return x + 0.8 * plain_feed_forward(w, x)


def test_block(call):
    layer = block(call)
    check_mixer(call, layer, plain_block(fill(layer), X), Rope(8, ROPE))


def test_a_step_collects_router_logits(call):
    layer = block(call)
    w = fill(layer)
    step = step_for(X, rope=Rope(8, ROPE), router_logits=[])
    layer(X, step, layer.new_cache())
    normed = plain.norm(w, "post_attention_layernorm", X + 0.8 * plain_mix(w, X), EPS)
    assert_close(step.router_logits, [plain.linear(w, "mlp.router", normed).flatten(0, 1)])


def test_a_subclass_of_block(call):
    class Parallel(Block):
        def forward(self, x, step, cache):
            return x + self.mix(x, step, cache) - self.feed_forward(x, step)

    layer = block(call, Parallel)
    w = fill(layer)
    check_mixer(call, layer, X + plain_mix(w, X) - plain_feed_forward(w, X), Rope(8, ROPE))


def decoder(call, kind=Decoder):
    parts = dict(embed_tokens=Embedding(11, WIDTH), layers=[block(call), block(call)], norm=RMSNorm(WIDTH, EPS))
    return call(kind, parts | dict(rope=Rope(8, ROPE), input_scale=1.7))


def test_decoder(call):
    model = decoder(call)
    w = fill(model)
    middle = plain_block(under(w, "layers.0"), 1.7 * X)
    expected = plain.norm(w, "norm", plain_block(under(w, "layers.1"), middle), EPS)
    check_mixer(call, model, expected, Rope(8, ROPE))
    _, step = next(pieces([LENGTH], Rope(8, ROPE)))
    trace = []
    assert_close(call(model, dict(x=X, step=step, cache=None, trace=trace)), expected)
    assert_close(trace, [1.7 * X, middle])


def test_a_subclass_of_decoder(call):
    class Shifted(Decoder):
        def enter(self, x):
            return x + 0.3

        def leave(self, x):
            return x.tanh()

    model = decoder(call, Shifted)
    w = fill(model)
    last = plain_block(under(w, "layers.1"), plain_block(under(w, "layers.0"), 1.7 * X + 0.3))
    check_mixer(call, model, plain.norm(w, "norm", last.tanh(), EPS), Rope(8, ROPE))


def test_cache(call):
    model = decoder(call)
    fill(model)
    cache = call(Cache, dict(layers=[layer.new_cache() for layer in model.layers], owner=7))
    assert cache.get_seq_length() == 0
    assert isinstance(model.new_cache(), Cache)
    outputs = [model(X[:, tokens], step, cache) for tokens, step in pieces([20, 1])]
    assert_close(torch.cat(outputs, 1), model(X, step_for(X), None))


@pytest.mark.parametrize("tied", [False, True])
def test_network(call, tied):
    model = decoder(call)
    table = fill(model)["embed_tokens.weight"]
    network = call(Network, dict(model=model), tied=tied, logit_scale=0.6)
    head = table if tied else fill(network.lm_head)["weight"]
    assert_close(network.lm_head(X), 0.6 * X @ head.T)
    assert_close(network.model.embed_tokens(torch.arange(11)), table)
