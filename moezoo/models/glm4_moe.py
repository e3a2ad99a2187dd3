"""GLM-4.5, 4.5-Air, 4.6 and 4.7: grouped-query attention and the GLM mixture of experts.

x = x + attention(norm(x))     RoPE on the first part of each head, after a norm of q and k if use_qk_norm
x = x + mlp(norm(x))

mlp:  down(silu(gate) * up) in the dense layers. In the others, a shared one plus the sum of w * expert:
    s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
    w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Attention, Embedding, RMSNorm, Rope
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.deepseek import MixtureConfig, feed_forward, mixture_fields, sources
from moezoo.models.family import AttentionConfig, Family
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields
from moezoo.models.glm import glm_gguf


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig, MixtureConfig):
    first_k_dense_replace: int  # so many first layers are dense
    use_qk_norm: bool


def block(c: Config, sparse: bool) -> Block:
    attention = Attention(
        c.hidden_size,
        c.num_attention_heads,
        c.num_key_value_heads,
        c.head_dim,
        qkv_bias=c.attention_bias,  # the output projection never has one
        qk_norm_eps=c.rms_norm_eps if c.use_qk_norm else None,
    )
    return Block(attention, feed_forward(c, sparse), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, sparse=index >= c.first_k_dense_replace) for index in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config)
    return DraftLayer(block(c, sparse=True), c.hidden_size, c.rms_norm_eps)


def gguf_fields(key: GgufKeys) -> Fields:
    fields = attention_fields(key) | mixture_fields(key) | dict(use_qk_norm=key.has("attn_q_norm.weight"))
    fields["partial_rotary_factor"] = key("rope.dimension_count") / fields["head_dim"]
    return fields


GGUF = glm_gguf(("glm4moe",), "Glm4MoeForCausalLM", gguf_fields)
FAMILY = Family("glm4_moe", build, sources, draft=draft, gguf=GGUF)
