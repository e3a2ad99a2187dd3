"""Qwen3 and Qwen3-Coder: attention with a QK norm, and many small experts.

x = x + attention(norm(x))     grouped queries; a norm of each head's q and k, then RoPE
x = x + mlp(norm(x))

mlp:  down(silu(gate) * up) in the dense layers. In the others, the sum of w * expert over the top experts,
    where w is a softmax of all the logits, divided by the chosen ones' sum if norm_topk_prob
"""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Attention, Embedding, Experts, GatedMLP, MoE, RMSNorm, Rope, Router
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import AttentionConfig, Family, Source, stacked_experts
from moezoo.models.gguf import Gguf
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool = True
    decoder_sparse_step: int = 1  # every so many layers have experts
    mlp_only_layers: Sequence[int] = ()
    sliding_window: int | None = None

    def is_sparse(self, layer: int) -> bool:
        return layer not in self.mlp_only_layers and (layer + 1) % self.decoder_sparse_step == 0


def routed_experts(c: Config) -> tuple[Router, Experts]:
    router = Router(c.hidden_size, c.num_experts, c.num_experts_per_tok, normalize=c.norm_topk_prob)
    return router, Experts(c.num_experts, c.hidden_size, c.moe_intermediate_size)


def block(c: Config, sparse: bool) -> Block:
    attention = Attention(
        c.hidden_size,
        c.num_attention_heads,
        c.num_key_value_heads,
        c.head_dim,
        qkv_bias=c.attention_bias,
        out_bias=c.attention_bias,
        qk_norm_eps=c.rms_norm_eps,
        window=c.sliding_window,
    )
    mlp = MoE(*routed_experts(c)) if sparse else GatedMLP(c.hidden_size, c.intermediate_size)
    return Block(attention, mlp, c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, c.is_sparse(layer)) for layer in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def sources(config: PreTrainedConfig) -> list[Source]:
    return [
        Source("mlp.router", "mlp.gate"),
        Source("mlp.experts", "mlp.experts.{expert}"),
        *stacked_experts("mlp.experts", config.moe_intermediate_size),
        Source("mlp.experts", "mlp.switch_mlp"),  # MLX
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    return attention_fields(key) | dict(
        num_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        moe_intermediate_size=key("expert_feed_forward_length"),
        norm_topk_prob=True,
        mlp_only_layers=[layer for layer in key.layers if not key.has("ffn_gate_inp.weight", layer)],
    )


END_TOKENS = "<|im_end|>", "<|endoftext|>"
LIMITS = {"decoder_sparse_step": (1, 1024)}
GGUF = Gguf(("qwen3moe",), "Qwen3MoeForCausalLM", gguf_fields, end_tokens=END_TOKENS)
FAMILY = Family("qwen3_moe", build, sources, gguf=GGUF, limits=LIMITS)
