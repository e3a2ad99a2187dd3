"""Mixtral: the plainest mixture of experts.

x = x + attention(norm(x))     grouped queries and RoPE, over the last sliding_window tokens if that is set
x = x + sum of w * expert(norm(x))     over the top experts; w is a softmax of their logits

expert:  down(silu(gate) * up)
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Attention, Embedding, Experts, MoE, RMSNorm, Rope, Router
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import AttentionConfig, Family, Source, stacked_experts
from moezoo.models.gguf import Gguf, GgufSource, permuted_rope_source
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig):
    num_local_experts: int
    num_experts_per_tok: int
    sliding_window: int | None = None


def block(c: Config) -> Block:
    heads = c.num_attention_heads, c.num_key_value_heads, c.head_dim
    attention = Attention(c.hidden_size, *heads, window=c.sliding_window)
    router = Router(c.hidden_size, c.num_local_experts, c.num_experts_per_tok)
    experts = Experts(c.num_local_experts, c.hidden_size, c.intermediate_size)
    return Block(attention, MoE(router, experts), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c) for _ in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def sources(config: PreTrainedConfig) -> list[Source]:
    numbers = dict(gate_proj="w1", down_proj="w2", up_proj="w3")
    return [
        Source("mlp.router.weight", "block_sparse_moe.gate.weight"),
        *(Source(f"mlp.experts.{name}", f"block_sparse_moe.experts.{{expert}}.{w}") for name, w in numbers.items()),
        Source("mlp.router.weight", "mlp.gate.weight", is_module=True),
        *stacked_experts("mlp.experts", config.intermediate_size),
        Source("mlp.experts", "block_sparse_moe.switch_mlp"),  # MLX
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    if not key("expert_count", 0, "0 or more"):
        raise ValueError(f"it has no {key.prefix}expert_count; of llama files moezoo runs only Mixtral's")
    experts = dict(num_local_experts=key("expert_count"), num_experts_per_tok=key("expert_used_count"))
    return attention_fields(key) | experts | dict(sliding_window=key("attention.sliding_window", None))


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    return [permuted_rope_source(Config.read(config).head_dim)]


FAMILY = Family("mixtral", build, sources, gguf=Gguf(("llama",), "MixtralForCausalLM", gguf_fields, gguf_sources))
