"""GLM-5.3-Flash, the text model: three layers of linear attention to each of sparse latent attention, with no RoPE.

The residual is hc_mult streams, each of which starts as the embedding. The head gets their mean. A block is two
sublayers, a mixer and then an mlp, and each token's hyper-connection says how a sublayer reads and writes the streams:

    x = read . streams;   streams = mix^T streams + write * sublayer(norm(x))

    mixer:  `DeltaAttention`; or latent attention over the keys that a `PooledIndexer` selects:
        q = q_b(norm(q_a(x)));   k, v = kv_b(norm(kv_a(x)));   o(softmax(q . k / sqrt(width of q)) v)
    mlp:  down(silu(gate) * up) in the dense layers. In the others, a shared one plus the sum of w * expert:
        s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
        w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob
        Throughout, gate is capped at swiglu_limit, and up is clamped to plus or minus that.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from einops import repeat
from torch import Tensor, nn
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import Embedding, Indexer, Linear, RMSNorm, SwiGLU
from moezoo.layers.base import Layer, also_named, parameter
from moezoo.layers.cache import LayerCache, RecurrentState, TokenBuffer
from moezoo.layers.convolution import ShortConvolution
from moezoo.layers.step import Step
from moezoo.models import glm
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Family, Source
from moezoo.ops.delta import delta_scan


@dataclass(frozen=True, kw_only=True)
class Config(glm.LatentConfig):
    """The fields of `text_config`."""

    q_lora_rank: int
    layer_types: list[str]
    indexer_types: list[str]  # "full", or "shared" for a layer that reuses the last selection
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    index_kpool: int
    index_kpool_always_select_tail: bool
    linear_num_heads: int
    linear_head_dim: int
    linear_conv_kernel_dim: int
    linear_lower_bound: float | None
    hc_mult: int
    hc_eps: float
    hc_sinkhorn_iters: int
    swiglu_limit: float


class DeltaAttention(Layer):
    """Kimi delta attention (KDA): a state S [key, value] that forgets by key channel and corrects its own errors.

    For each head, at each token:  S = exp(log_decay) * S;  S += k (beta * (v - S^T k))^T;  out = S^T q.
    """

    @also_named(head_width="head_dim", taps="kernel_size", least_log_decay="lower_bound")
    def __init__(
        self, width: int, heads: int, head_dim: int, *, kernel_size: int, norm_eps: float, lower_bound: float | None
    ) -> None:
        super().__init__()
        inner = heads * head_dim
        self.head_shape = heads, head_dim
        self.lower_bound = lower_bound  # of log_decay
        self.q_proj = Linear(width, inner)
        self.k_proj = Linear(width, inner)
        self.v_proj = Linear(width, inner)
        self.q_conv1d = ShortConvolution(inner, kernel_size)
        self.k_conv1d = ShortConvolution(inner, kernel_size)
        self.v_conv1d = ShortConvolution(inner, kernel_size)
        self.f_a_proj = Linear(width, head_dim)  # the forget gate, in low rank
        self.f_b_proj = Linear(head_dim, inner)
        self.A_log = parameter(heads)
        self.dt_bias = parameter(inner)
        self.b_proj = Linear(width, heads)
        self.g_a_proj = Linear(width, head_dim)  # the output gate, in low rank
        self.g_b_proj = Linear(head_dim, inner)
        self.o_norm = RMSNorm(head_dim, norm_eps)
        self.o_proj = Linear(inner, width)

    def new_cache(self) -> LayerCache:
        histories = {"q": self.q_conv1d.new_cache(), "k": self.k_conv1d.new_cache(), "v": self.v_conv1d.new_cache()}
        return histories | {"recurrent": RecurrentState(delta_scan)}

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        q = self.q_conv1d(self.q_proj(x), step, cache["q"]).unflatten(-1, self.head_shape)
        k = self.k_conv1d(self.k_proj(x), step, cache["k"]).unflatten(-1, self.head_shape)
        v = self.v_conv1d(self.v_proj(x), step, cache["v"]).unflatten(-1, self.head_shape)
        q = l2_norm(q) * q.shape[-1] ** -0.5
        k = l2_norm(k)
        forget = (self.f_b_proj(self.f_a_proj(x)) + self.dt_bias).unflatten(-1, self.head_shape)
        rate = ops.exp(self.A_log)[:, None]
        if self.lower_bound is None:
            log_decay = -rate * ops.softplus(forget)
        else:
            log_decay = self.lower_bound * ops.sigmoid(rate * forget)
        beta = ops.sigmoid(self.b_proj(x))
        out = ops.scan(cache["recurrent"], step, q, k, v, log_decay, beta)
        gate = ops.sigmoid(self.g_b_proj(self.g_a_proj(x)))
        return self.o_proj(self.o_norm(out).flatten(2) * gate)


def l2_norm(x: Tensor) -> Tensor:
    """x / sqrt(sum(x^2) + 1e-6)"""
    return ops.rms_norm(x, None, 1e-6 / x.shape[-1]) * x.shape[-1] ** -0.5


class PooledIndexer(Indexer):
    """Scores runs of `pool` tokens, counted from a sequence's first, and keeps the best top_k / pool whole runs.

    A run's key is, in each channel, the mean of its members' keys under softmax(pool_gate(x) + pool_bias).
    `with_tail` adds the token's own unfinished run.
    """

    @also_named(query_rank="q_lora_rank", head_width="head_dim")
    def __init__(
        self, width: int, q_lora_rank: int, heads: int, head_dim: int, top_k: int, pool: int, with_tail: bool = True
    ) -> None:
        super().__init__(width, q_lora_rank, heads, head_dim, top_k)
        self.pool = pool
        self.with_tail = with_tail
        self.pool_gate = Linear(width, head_dim)
        self.pool_bias = parameter(pool, head_dim)

    def new_cache(self) -> LayerCache:
        return super().new_cache() | {"pool_inputs": TokenBuffer(window=self.pool)}

    def forward(self, x: Tensor, query_latent: Tensor, step: Step, cache: LayerCache) -> Tensor | None:
        with torch.no_grad():  # a choice has no gradient
            # Every token stores the key of the run that would end with it, so going back needs no special care.
            k = self.key(x, step)[:, :, 0]
            pooled = ops.pool_keys(k, self.pool_gate(x), self.pool_bias, cache["pool_inputs"], step)
            ops.store(pooled[:, :, None], cache["index_keys"], step, step.cache_dtype)
            if self.with_tail and ops.all_within(x, step, self.top_k):
                return None
            q = self.query(query_latent, step)
            weights = self.weights_proj(x)
            return ops.select_keys(q, weights, cache["index_keys"], step, self.top_k, self.pool, self.with_tail)


class Connection(NamedTuple):
    write: Tensor  # [batch, token, stream]
    mix: Tensor  # [batch, token, old stream, new stream]
    input: Tensor  # [batch, token, width], for the sublayer

    def update(self, streams: Tensor, output: Tensor) -> Tensor:
        return ops.mix_streams(self.mix, streams) + self.write[..., None] * output[:, :, None]


class HyperConnection(Layer):
    """Computes a token's `read`, `write` and `mix` from all its streams.

    Sinkhorn's iteration makes `mix` nearly doubly stochastic, so that it neither amplifies a stream nor loses one:
    a softmax of each row, plus eps; then the columns are divided by their sums plus eps, `rounds` times, and between
    those the rows are.
    """

    def __init__(self, width: int, streams: int, *, norm_eps: float, eps: float, rounds: int) -> None:
        super().__init__()
        self.sizes = streams, streams, streams**2
        self.norm_eps = norm_eps
        self.eps = eps
        self.rounds = rounds
        self.fn = Linear(streams * width, sum(self.sizes), quantizable=False)
        self.base = parameter(sum(self.sizes))
        self.scale = parameter(3, fill=1.0)

    def forward(self, streams: Tensor) -> Connection:
        """streams [batch, token, stream, width]"""
        read, write, mix = self.fn(ops.rms_norm(streams.flatten(2), None, self.norm_eps)).split(self.sizes, -1)
        read_base, write_base, mix_base = self.base.split(self.sizes)
        read = ops.sigmoid(read * self.scale[0] + read_base) + self.eps
        write = 2 * ops.sigmoid(write * self.scale[1] + write_base)
        mix = (mix * self.scale[2] + mix_base).unflatten(-1, (streams.shape[2], -1))
        x = ops.mix_streams(read[..., None], streams)[:, :, 0]
        return Connection(write, ops.sinkhorn(mix, self.rounds, self.eps), x)


class StreamBlock(Block):
    def __init__(self, c: Config, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(self_attn, mlp, c.hidden_size, c.rms_norm_eps)
        sizes = c.hidden_size, c.hc_mult
        self.hc_attn = HyperConnection(*sizes, norm_eps=c.rms_norm_eps, eps=c.hc_eps, rounds=c.hc_sinkhorn_iters)
        self.hc_ffn = HyperConnection(*sizes, norm_eps=c.rms_norm_eps, eps=c.hc_eps, rounds=c.hc_sinkhorn_iters)

    def forward(self, streams: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """streams [batch, token, stream, width] -> the same"""
        connection = self.hc_attn(streams)
        streams = connection.update(streams, self.mix(connection.input, step, cache))
        connection = self.hc_ffn(streams)
        return connection.update(streams, self.feed_forward(connection.input, step))


class StreamDecoder(Decoder):
    def __init__(self, c: Config, blocks: list[Block]) -> None:
        super().__init__(Embedding(c.vocab_size, c.hidden_size), blocks, RMSNorm(c.hidden_size, c.rms_norm_eps), None)
        self.streams = c.hc_mult

    def enter(self, x: Tensor) -> Tensor:
        return repeat(x, "batch token width -> batch token stream width", stream=self.streams)

    def leave(self, x: Tensor) -> Tensor:
        first, *others = x.unbind(2)
        return sum(others, first) * (1 / self.streams)


def linear_attention(c: Config) -> nn.Module:
    return DeltaAttention(
        c.hidden_size,
        c.linear_num_heads,
        c.linear_head_dim,
        kernel_size=c.linear_conv_kernel_dim,
        norm_eps=c.rms_norm_eps,
        lower_bound=c.linear_lower_bound,
    )


def sparse_attention(c: Config, own_indexer: bool) -> nn.Module:
    sizes = c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_head_dim, c.index_topk, c.index_kpool
    indexer = PooledIndexer(*sizes, with_tail=c.index_kpool_always_select_tail) if own_indexer else None
    return glm.latent_attention(c, sparse=True, indexer=indexer)


def feed_forward(c: Config, sparse: bool) -> nn.Module:
    return glm.feed_forward(c, sparse, SwiGLU(limit=c.swiglu_limit))


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config.get_text_config())
    blocks: list[Block] = []
    has_selection = False
    for mixer, indexer, mlp in zip(
        c.per_layer("layer_types", "linear_attention", "indexed_attention", "deepseek_sparse_attention"),
        c.per_layer("indexer_types", "full", "shared"),
        c.per_layer("mlp_layer_types", "dense", "sparse"),
        strict=True,
    ):
        linear = mixer == "linear_attention"
        has_selection |= not linear and indexer == "full"
        if not linear and not has_selection:
            raise ValueError("indexer_types shares an indexer before any layer has one")
        attention = linear_attention(c) if linear else sparse_attention(c, own_indexer=indexer == "full")
        blocks.append(StreamBlock(c, attention, feed_forward(c, mlp == "sparse")))
    return Network(StreamDecoder(c, blocks), tied=config.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config.get_text_config())  # the draft layer has a plain residual
    block = Block(sparse_attention(c, own_indexer=True), feed_forward(c, sparse=True), c.hidden_size, c.rms_norm_eps)
    return DraftLayer(block, c.hidden_size, c.rms_norm_eps)


def sources(config: PreTrainedConfig) -> list[Source]:
    c = Config.read(config.get_text_config())
    qkv = (c.linear_num_heads * c.linear_head_dim,) * 3
    unconverted = [  # the names of transformers' modules, which some saves keep
        *(Source(f"hc_{part}.fn.weight", f"{part}_hc.fn") for part in ("attn", "ffn")),
        *(Source(f"hc_{part}", f"{part}_hc") for part in ("attn", "ffn")),
        *(Source(name, f"forget_gate.{name}") for name in ("f_a_proj", "f_b_proj", "A_log", "dt_bias")),
        *(Source(f"{name}_conv1d", "conv1d", qkv, share, axis=0) for share, name in enumerate("qkv")),
    ]
    return [
        *glm.sources(config.get_text_config()),
        *(Source(f"{hc}.fn.weight", f"{hc}_fn") for hc in ("hc_attn", "hc_ffn")),
        *(Source(f"{hc}.{name}", f"{hc}_{name}") for hc in ("hc_attn", "hc_ffn") for name in ("base", "scale")),
        Source("pool_gate.weight", "index_kpool_compress_gate"),
        Source("pool_bias", "index_kpool_compress_ape"),
        *(replace(source, saved=False) for source in unconverted),
    ]


FAMILY = Family(
    "glm5_next",
    build,
    sources,
    prefix="model.language_model.",
    skipped=(("the vision tower", "model.visual."),),
    draft=draft,
    refused_input=lambda config: {
        "image": (config.image_start_token_id, config.image_token_id),
        "video": (config.video_start_token_id, config.video_token_id),
    },
)
