"""GLM-4.7-Flash: latent attention, whose cache is one latent and one rotary key a token, and the GLM mixture.

x = x + attention(norm(x))
x = x + mlp(norm(x))

attention, for each head:
    q_nope, q_rope = q_b(norm(q_a(x)));   latent, k_rope = kv_a(x);   RoPE turns q_rope and k_rope
    k_nope, v = kv_b(norm(latent));   o(softmax((q_nope . k_nope + q_rope . k_rope) / sqrt(width of q)) v)
    RoPE pairs adjacent channels, and YaRN would also scale the scores. Both norms take rms_norm_eps.
mlp:  down(silu(gate) * up) in the dense layers. In the others, a shared one plus the sum of w * expert:
    s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
    w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob
"""

from transformers import PreTrainedConfig

from moezoo.layers import Embedding, RMSNorm, Rope
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.deepseek import (
    LatentConfig,
    feed_forward,
    latent_attention,
    latent_fields,
    latent_gguf_sources,
    mixture_fields,
    sources,
)
from moezoo.models.family import Family
from moezoo.models.gguf_keys import Fields, GgufKeys
from moezoo.models.glm import LATENT_REFERENCE, SPLIT_RULES, glm_gguf


def block(c: LatentConfig, sparse: bool) -> Block:
    return Block(latent_attention(c), feed_forward(c, sparse), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    c = LatentConfig.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, kind == "sparse") for kind in c.per_layer("mlp_layer_types", "dense", "sparse")],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.qk_rope_head_dim, c.rope_parameters, interleaved=c.rope_interleave),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = LatentConfig.read(config)
    return DraftLayer(block(c, sparse=True), c.hidden_size, c.rms_norm_eps)


def is_glm(key: GgufKeys) -> bool:
    """DeepSeek's and Kimi's files have the same `general.architecture`."""
    heads = key("attention.key_length_mla", 0), key("attention.value_length_mla", 0)
    return heads == (256, 256) or str(key.values.get("tokenizer.ggml.pre")) in SPLIT_RULES


def gguf_fields(key: GgufKeys) -> Fields:
    if not key.any_has("exp_probs_b.bias"):
        raise ValueError("its routers have no exp_probs_b.bias, which GLM's have")
    fields = mixture_fields(key) | latent_fields(key)
    has_glms_heads = (fields["qk_nope_head_dim"], fields["v_head_dim"]) == (192, 256)  # and so one group
    if not (has_glms_heads or key("expert_group_count", 0, "0 or more")):
        raise ValueError(
            f"it is not GLM-4.7-Flash, and has no {key.prefix}expert_group_count to say how it routes; "
            "convert it again with a newer llama.cpp"
        )
    return fields


GGUF = glm_gguf(("deepseek2",), "Glm4MoeLiteForCausalLM", gguf_fields, latent_gguf_sources, recognises=is_glm)
FAMILY = Family("glm4_moe_lite", build, sources, draft=draft, gguf=GGUF, reference=LATENT_REFERENCE)
