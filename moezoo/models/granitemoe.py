"""Granite-MoE: Llama-style blocks with experts in every layer, and four constant multipliers.

x = embedding_multiplier * embedding
x = x + residual_multiplier * attention(norm(x))     grouped queries and RoPE; scores times attention_multiplier
x = x + residual_multiplier * sum of w * expert(norm(x))     over the top experts; w is a softmax of their logits
logits = head(norm(x)) / logits_scaling

expert:  down(silu(gate) * up)
"""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from moezoo.layers import Attention, Embedding, Experts, MoE, RMSNorm, Rope, Router
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import AttentionConfig, Family, Source, gate_then_up, stacked_experts
from moezoo.models.gguf import Gguf, GgufSource, permuted_rope_source
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields
from moezoo.models.split_rules import SplitRule


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig):
    num_local_experts: int
    num_experts_per_tok: int
    embedding_multiplier: float
    attention_multiplier: float
    residual_multiplier: float
    logits_scaling: float


def attention(c: Config) -> Attention:
    return Attention(
        c.hidden_size,
        c.num_attention_heads,
        c.num_key_value_heads,
        c.head_dim,
        scale=c.attention_multiplier,  # in place of 1 / sqrt(head_dim)
        qkv_bias=c.attention_bias,
        out_bias=c.attention_bias,
    )


def block(c: Config) -> Block:
    router = Router(c.hidden_size, c.num_local_experts, c.num_experts_per_tok)
    experts = Experts(c.num_local_experts, c.hidden_size, c.intermediate_size)
    return Block(
        attention(c), MoE(router, experts), c.hidden_size, c.rms_norm_eps, residual_scale=c.residual_multiplier
    )


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c) for _ in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
        input_scale=c.embedding_multiplier,
    )
    return Network(decoder, tied=c.tie_word_embeddings, logit_scale=1 / c.logits_scaling)


def sources(config: PreTrainedConfig) -> list[Source]:
    c = Config.read(config)
    return [
        Source("mlp.router", "block_sparse_moe.router.layer"),
        *gate_then_up("block_sparse_moe.input_linear.weight", c.intermediate_size),
        Source("mlp.experts.down_proj", "block_sparse_moe.output_linear"),
        # The names of transformers 5's modules, which some saves keep.
        Source("mlp.router", "block_sparse_moe.router"),
        *stacked_experts("block_sparse_moe.experts", c.intermediate_size),
        # Quantising tools split the stacks.
        Source("mlp.experts", "block_sparse_moe.experts.{expert}"),
        Source("mlp.experts", "block_sparse_moe.switch_mlp"),  # MLX
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    fields = attention_fields(key)
    return fields | dict(
        num_local_experts=key("expert_count", 0, "0 or more"),
        num_experts_per_tok=key("expert_used_count", 0, "0 or more"),
        embedding_multiplier=key("embedding_scale", 1.0),
        attention_multiplier=key("attention.scale", fields["head_dim"] ** -0.5),
        residual_multiplier=key("residual_scale", 1.0),
        logits_scaling=key("logit_scale", 1.0),
    )


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    return [permuted_rope_source(Config.read(config).head_dim)]


# The converter names Refact's rule, but Granite splits off no digits first.
SPLIT_RULES = {"refact": SplitRule(None, then_gpt2=True)}
GGUF = Gguf(("granitemoe",), "GraniteMoeForCausalLM", gguf_fields, gguf_sources, split_rules=SPLIT_RULES)
FAMILY = Family("granitemoe", build, sources, gguf=GGUF)

BENCHMARK_CONFIG: Fields = dict(  # four layers of Granite 3.1 1B, which `moezoo bench` runs when it is given no model
    model_type="granitemoe",
    vocab_size=8192,
    hidden_size=1024,
    intermediate_size=512,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_local_experts=32,
    num_experts_per_tok=8,
)
