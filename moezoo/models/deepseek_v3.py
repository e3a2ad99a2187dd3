"""DeepSeek-V3, R1 and V3.1, and Kimi K2: latent attention, and routed experts beside a shared one.

x = x + attention(norm(x))
x = x + mlp(norm(x))

attention, for each head:
    q_nope, q_rope = q_b(norm(q_a(x)));   latent, k_rope = kv_a(x);   RoPE turns q_rope and k_rope
    k_nope, v = kv_b(norm(latent));   o(softmax(m^2 * (q_nope . k_nope + q_rope . k_rope) / sqrt(width of q)) v)
    With YaRN, m = 1 + 0.1 * mscale_all_dim * ln(factor). Both norms have an epsilon of 1e-6.
mlp:  down(silu(gate) * up) in the dense layers. In the others, a shared one plus the sum of w * expert:
    s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
    w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Embedding, RMSNorm, Rope
from moezoo.models import deepseek
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Family, ReferenceModel, require
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import Fields, GgufKeys


@dataclass(frozen=True, kw_only=True)
class Config(deepseek.LatentConfig):
    first_k_dense_replace: int  # so many first layers are dense
    latent_norm_eps: float | None = 1e-6


def block(c: Config, sparse: bool) -> Block:
    return Block(deepseek.latent_attention(c), deepseek.feed_forward(c, sparse), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    require(config.get_text_config(), topk_method="noaux_tc", moe_layer_freq=1)
    c = Config.read(config.get_text_config())
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, sparse=layer >= c.first_k_dense_replace) for layer in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.qk_rope_head_dim, c.rope_parameters, interleaved=c.rope_interleave),
    )
    return Network(decoder, tied=config.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    c = Config.read(config.get_text_config())
    return DraftLayer(block(c, sparse=True), c.hidden_size, c.rms_norm_eps)


def gguf_fields(key: GgufKeys) -> Fields:
    """DeepSeek-V2 has the same `general.architecture`, and early files do not say how the experts are grouped."""
    if not key.any_has("exp_probs_b.bias"):
        raise ValueError("its routers have no exp_probs_b.bias; of deepseek2 files moezoo runs those that route as V3")
    fields = deepseek.mixture_fields(key) | deepseek.latent_fields(key)
    if key("expert_group_count", 0, "0 or more"):
        return fields
    if (key("embedding_length"), key("attention.head_count"), key("expert_count")) == (7168, 128, 256):  # V3 itself
        return fields | dict(n_group=8, topk_group=4)
    raise ValueError(
        f"it has no {key.prefix}expert_group_count to say how it routes; convert it again with a newer llama.cpp"
    )


REFERENCE = ReferenceModel(prepare=lambda decoder, config: deepseek.set_latent_norm_eps(decoder, config, 1e-6))
END_TOKENS = "<\uff5cend\u2581of\u2581sentence\uff5c>", "<|im_end|>", "[EOS]"  # DeepSeek's, then Kimi's
GGUF = Gguf(("deepseek2",), "DeepseekV3ForCausalLM", gguf_fields, deepseek.latent_gguf_sources, end_tokens=END_TOKENS)
FAMILY = Family("deepseek_v3", build, deepseek.sources, draft=draft, gguf=GGUF, reference=REFERENCE)
