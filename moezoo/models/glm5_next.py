"""GLM-5.3-Flash, the text model: three layers of linear attention to each of sparse latent attention, with no RoPE.

The residual is four streams joined by hyper-connections, and every SwiGLU is clamped.
"""

from einops import repeat
from torch import Tensor, nn

from moezoo.layers import DeltaAttention, Embedding, HyperConnection, PooledIndexer, RMSNorm, SwiGLU
from moezoo.layers.cache import LayerCache
from moezoo.layers.step import Step
from moezoo.models import glm4_moe
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Config, Family, Source, per_layer
from moezoo.models.glm4_moe_lite import latent_attention


class StreamBlock(Block):
    def __init__(self, c: Config, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__(self_attn, mlp, c.hidden_size, c.rms_norm_eps)
        settings = dict(norm_eps=c.rms_norm_eps, eps=c.hc_eps, rounds=c.hc_sinkhorn_iters)
        self.hc_attn = HyperConnection(c.hidden_size, c.hc_mult, **settings)
        self.hc_ffn = HyperConnection(c.hidden_size, c.hc_mult, **settings)

    def forward(self, streams: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """streams [batch, token, stream, width] -> the same"""
        connection = self.hc_attn(streams)
        streams = connection.update(streams, self.mix(connection.input, step, cache))
        connection = self.hc_ffn(streams)
        return connection.update(streams, self.feed_forward(connection.input, step))


class StreamDecoder(Decoder):
    """Every stream starts as the embedding, and their mean goes to the head."""

    def __init__(self, c: Config, blocks: list[Block]) -> None:
        super().__init__(Embedding(c.vocab_size, c.hidden_size), blocks, RMSNorm(c.hidden_size, c.rms_norm_eps), None)
        self.streams = c.hc_mult

    def enter(self, x: Tensor) -> Tensor:
        return repeat(x, "batch token width -> batch token stream width", stream=self.streams)

    def leave(self, x: Tensor) -> Tensor:
        return x.mean(2)


def linear_attention(c: Config) -> nn.Module:
    return DeltaAttention(
        c.hidden_size,
        c.linear_num_heads,
        c.linear_head_dim,
        taps=c.linear_conv_kernel_dim,
        norm_eps=c.rms_norm_eps,
        least_log_decay=c.linear_lower_bound,
    )


def sparse_attention(c: Config, own_indexer: bool) -> nn.Module:
    sizes = c.hidden_size, c.q_lora_rank, c.index_n_heads, c.index_head_dim, c.index_topk, c.index_kpool
    indexer = PooledIndexer(*sizes, with_tail=c.index_kpool_always_select_tail) if own_indexer else None
    return latent_attention(c, sparse=True, indexer=indexer)


def feed_forward(c: Config, sparse: bool) -> nn.Module:
    return glm4_moe.feed_forward(c, sparse, SwiGLU(limit=c.swiglu_limit))


def build(config: Config) -> Network:
    c, blocks, has_selection = config.text_config, list[Block](), False
    for mixer, indexer, mlp in zip(
        per_layer(c, "layer_types", "linear_attention", "indexed_attention", "deepseek_sparse_attention"),
        per_layer(c, "indexer_types", "full", "shared"),
        per_layer(c, "mlp_layer_types", "dense", "sparse"),
        strict=True,
    ):
        linear = mixer == "linear_attention"
        has_selection |= not linear and indexer == "full"
        if not linear and not has_selection:
            raise ValueError("indexer_types shares an indexer before any layer has one")
        attention = linear_attention(c) if linear else sparse_attention(c, own_indexer=indexer == "full")
        blocks.append(StreamBlock(c, attention, feed_forward(c, mlp == "sparse")))
    return Network(StreamDecoder(c, blocks), tied=config.tie_word_embeddings)


def draft(config: Config) -> DraftLayer:
    c = config.text_config  # the draft layer has a plain residual
    block = Block(sparse_attention(c, own_indexer=True), feed_forward(c, sparse=True), c.hidden_size, c.rms_norm_eps)
    return DraftLayer(block, c.hidden_size, c.rms_norm_eps)


def sources(config: Config) -> list[Source]:
    return [
        *glm4_moe.sources(config.text_config),
        *(Source(f"{hc}.fn.weight", f"{hc}_fn") for hc in ("hc_attn", "hc_ffn")),
        *(Source(f"{hc}.{name}", f"{hc}_{name}") for hc in ("hc_attn", "hc_ffn") for name in ("base", "scale")),
        Source("pool_gate.weight", "index_kpool_compress_gate"),
        Source("pool_bias", "index_kpool_compress_ape"),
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
