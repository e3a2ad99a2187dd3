"""GLM-4.7-Flash: the GLM mixture with latent attention, whose cache is one latent and one rotary key a token."""

from torch import nn

from moezoo.layers import Embedding, LatentAttention, RMSNorm, Rope
from moezoo.layers.rope import yarn_gain
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Config, Family, per_layer
from moezoo.models.glm4_moe import feed_forward, sources


def latent_attention(c: Config, *, sparse: bool = False, indexer: nn.Module | None = None) -> LatentAttention:
    if c.q_lora_rank is None:
        raise ValueError("q_lora_rank must be set: every GLM compresses its queries")
    rope = getattr(c, "rope_parameters", None) or {}
    stretched = rope.get("rope_type", "default") != "default"
    return LatentAttention(
        c.hidden_size,
        c.num_attention_heads,
        query_rank=c.q_lora_rank,
        latent_rank=c.kv_lora_rank,
        plain_width=c.qk_nope_head_dim,
        rotary_width=c.qk_rope_head_dim,  # `head_dim` means something else in each release
        value_width=c.v_head_dim,
        norm_eps=getattr(c, "latent_norm_eps", c.rms_norm_eps),
        bias=c.attention_bias,
        score_gain=yarn_gain(rope, rope.get("mscale_all_dim") or 0) ** 2 if stretched else 1.0,
        sparse=sparse,
        indexer=indexer,
    )


def network(c: Config, blocks: list[Block]) -> Network:
    rope = Rope(c.qk_rope_head_dim, c.rope_parameters, interleaved=getattr(c, "rope_interleave", True))
    decoder = Decoder(Embedding(c.vocab_size, c.hidden_size), blocks, RMSNorm(c.hidden_size, c.rms_norm_eps), rope)
    return Network(decoder, tied=c.tie_word_embeddings)


def block(c: Config, sparse: bool) -> Block:
    return Block(latent_attention(c), feed_forward(c, sparse), c.hidden_size, c.rms_norm_eps)


def build(c: Config) -> Network:
    return network(c, [block(c, kind == "sparse") for kind in per_layer(c, "mlp_layer_types", "dense", "sparse")])


def draft(c: Config) -> DraftLayer:
    return DraftLayer(block(c, sparse=True), c.hidden_size, c.rms_norm_eps)


FAMILY = Family("glm4_moe_lite", build, sources, draft=draft)
