"""MiniMax-M2: a QK norm over all heads together, and sigmoid routing.

x = x + attention(norm(x))     q and k are normed before they are cut into heads; RoPE turns part of each head
x = x + sum of w * expert(norm(x))

router:  s = sigmoid(logits);  the top experts by s + selection bias;  w = s, divided by the chosen s's sum
expert:  down(silu(gate) * up)
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Embedding, Experts, MoE, RMSNorm, Rope, Router, WideNormAttention
from moezoo.models import mixtral
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import AttentionConfig, Family, ReferenceModel, Source, require
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig):
    num_local_experts: int
    num_experts_per_tok: int


def block(c: Config) -> Block:
    heads = c.num_attention_heads, c.num_key_value_heads, c.head_dim
    attention = WideNormAttention(c.hidden_size, *heads, norm_eps=c.rms_norm_eps)
    router = Router(c.hidden_size, c.num_local_experts, c.num_experts_per_tok, sigmoid=True, selection_bias=True)
    experts = Experts(c.num_local_experts, c.hidden_size, c.intermediate_size)
    return Block(attention, MoE(router, experts), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    require(config, use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
    require(config, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    if set(getattr(config, "attn_type_list", None) or ()) - {1}:
        raise ValueError("attn_type_list asks for linear attention, but only 1, full attention, is supported")
    c = Config.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c) for _ in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def sources(config: PreTrainedConfig) -> list[Source]:
    bias = [
        Source("mlp.router.selection_bias", f"{mlp}.e_score_correction_bias") for mlp in ("block_sparse_moe", "mlp")
    ]
    return bias + mixtral.sources(config)


def gguf_fields(key: GgufKeys) -> Fields:
    return attention_fields(key) | dict(
        num_local_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        rotary_dim=key("rope.dimension_count"),
    )


GGUF = Gguf(("minimax-m2",), "MiniMaxM2ForCausalLM", gguf_fields, end_tokens=("[e~[",))
REFERENCE = ReferenceModel(lambda config: [("mlp.e_score_correction_bias", "mlp.router.selection_bias")])
FAMILY = Family("minimax_m2", build, sources, gguf=GGUF, reference=REFERENCE, limits={"rotary_dim": (2, 1 << 14)})
