"""GPT-OSS: attention with sinks, alternately sliding and full; biases throughout; a clamped, shifted SwiGLU.

x = x + attention(norm(x))     grouped queries, YaRN RoPE, and a learnt sink logit in each head's softmax;
                               a "sliding_attention" layer sees only the last sliding_window tokens
x = x + sum of w * expert(norm(x))     over the top experts by the router's logits; w is a softmax of theirs

expert, with a bias in gate, up and down:
    g = min(gate, limit);  u = clamp(up, -limit, limit);  down(g * sigmoid(alpha * g) * (u + 1))
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from moezoo.layers import Attention, Embedding, Experts, MoE, RMSNorm, Rope, Router, SwiGLU
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import AttentionConfig, Family, Source, under
from moezoo.models.gguf import Gguf, GgufSource
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields, rope_parameters


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig):
    layer_types: list[str]
    sliding_window: int
    num_local_experts: int
    num_experts_per_tok: int
    swiglu_limit: float
    swiglu_alpha: float = 1.702


def block(c: Config, sliding: bool) -> Block:
    attention = Attention(
        c.hidden_size,
        c.num_attention_heads,
        c.num_key_value_heads,
        c.head_dim,
        qkv_bias=c.attention_bias,
        out_bias=c.attention_bias,
        sinks=True,
        window=c.sliding_window if sliding else None,
    )
    router = Router(c.hidden_size, c.num_local_experts, c.num_experts_per_tok, bias=True)
    activation = SwiGLU(alpha=c.swiglu_alpha, limit=c.swiglu_limit, up_offset=1.0)
    experts = Experts(c.num_local_experts, c.hidden_size, c.intermediate_size, bias=True, activation=activation)
    return Block(attention, MoE(router, experts), c.hidden_size, c.rms_norm_eps)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    kinds = c.per_layer("layer_types", "sliding_attention", "full_attention")
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, sliding=kind == "sliding_attention") for kind in kinds],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def expert_sources(ours: str, gate_up: str, down: str, transposed: bool = False) -> list[Source]:
    """`ours` has {} for gate, up or down. Gate and up rows alternate, gate first."""
    return [
        Source(ours.format("gate"), gate_up, (1, 1), 0, transposed),
        Source(ours.format("up"), gate_up, (1, 1), 1, transposed),
        Source(ours.format("down"), down, transposed=transposed),
    ]


def sources(config: PreTrainedConfig) -> list[Source]:
    return [
        *expert_sources("{}_proj.weight", "gate_up_proj", "down_proj", transposed=True),
        *expert_sources("{}_proj.bias", "gate_up_proj_bias", "down_proj_bias"),
        # Quantising tools split the stacks, with gate and up apart or still alternating.
        Source("mlp.experts", "mlp.experts.{expert}"),
        Source("mlp.experts", "mlp.experts.experts.{expert}"),
        *expert_sources("mlp.experts.{}_proj", "mlp.experts.gate_up_projs.{expert}", "mlp.experts.down_projs.{expert}"),
        Source("mlp.router", "mlp.router.linear", saved=False),
        *(replace(source, saved=False) for source in original_sources(Config.read(config))),
    ]


def original_sources(c: Config) -> Iterator[Source]:
    """OpenAI's own layout, which a release keeps under `original/`."""
    yield Source("model.embed_tokens", "embedding")
    yield Source("model.norm.weight", "norm.scale")
    yield Source("lm_head", "unembedding")
    qkv = tuple(heads * c.head_dim for heads in (c.num_attention_heads, c.num_key_value_heads, c.num_key_value_heads))
    block = (
        Source("input_layernorm.weight", "attn.norm.scale"),
        *(Source(f"self_attn.{name}_proj", "attn.qkv", qkv, share) for share, name in enumerate("qkv")),
        Source("self_attn.o_proj", "attn.out"),
        Source("self_attn.sinks", "attn.sinks"),
        Source("post_attention_layernorm.weight", "mlp.norm.scale"),
        Source("mlp.router", "mlp.gate"),
        *expert_sources("mlp.experts.{}_proj.weight", "mlp.mlp1_weight", "mlp.mlp2_weight"),
        *expert_sources("mlp.experts.{}_proj.bias", "mlp.mlp1_bias", "mlp.mlp2_bias"),
    )
    yield from under("model.layers.{layer}", "block.{layer}", block)


def translate_original_config(fields: dict) -> dict | None:
    if "rope_ntk_alpha" not in fields:
        return None
    rest = dict(fields)
    rope = dict(
        rope_type="yarn",
        rope_theta=rest.pop("rope_theta"),
        factor=rest.pop("rope_scaling_factor"),
        beta_fast=rest.pop("rope_ntk_beta"),
        beta_slow=rest.pop("rope_ntk_alpha"),
        original_max_position_embeddings=rest.pop("initial_context_length"),
        truncate=False,
    )
    experts = dict(num_local_experts=rest.pop("num_experts"), num_experts_per_tok=rest.pop("experts_per_token"))
    return rest | experts | dict(model_type="gpt_oss", architectures=["GptOssForCausalLM"], rope_parameters=rope)


def gguf_fields(key: GgufKeys) -> Fields:
    return attention_fields(key) | dict(
        intermediate_size=key("expert_feed_forward_length"),
        num_local_experts=key("expert_count"),
        num_experts_per_tok=key("expert_used_count"),
        sliding_window=key("attention.sliding_window"),
        layer_types=["full_attention" if layer % 2 else "sliding_attention" for layer in key.layers],
        swiglu_limit=7.0,
        rope_parameters=rope_parameters(key, truncate=False),
    )


GGUF = Gguf(
    ("gpt-oss",),
    "GptOssForCausalLM",
    gguf_fields,
    lambda config: [GgufSource(r"self_attn\.sinks", "attn_sinks.weight attn_sinks")],
    end_tokens=("<|return|>", "<|endoftext|>", "<|call|>"),
)
FAMILY = Family("gpt_oss", build, sources, translate_config=translate_original_config, gguf=GGUF)
