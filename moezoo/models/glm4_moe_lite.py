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
from moezoo.models.family import Family
from moezoo.models.glm import LatentConfig, feed_forward, latent_attention, sources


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


FAMILY = Family("glm4_moe_lite", build, sources, draft=draft)
