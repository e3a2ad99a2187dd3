"""Granite 4: Mamba-2 in most layers and attention in the others, with Granite's multipliers and a shared MLP.

x = embedding_multiplier * embedding
x = x + residual_multiplier * mixer(norm(x))
x = x + residual_multiplier * (shared_mlp(norm(x)) + sum of w * expert(norm(x)))     w is a softmax of the top logits
logits = head(norm(x)) / logits_scaling

Attention's scores are multiplied by attention_multiplier. It has RoPE only if position_embedding_type is "rope".
The smaller models have no experts.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from transformers import PreTrainedConfig

from moezoo.layers import Embedding, Experts, GatedMLP, Mamba2, MoE, RMSNorm, Rope, Router
from moezoo.models import falcon_h1, granitemoe
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import Family, ReferenceModel, Source
from moezoo.models.gguf import Gguf, GgufSource, mamba_sources
from moezoo.models.gguf_keys import Fields, GgufKeys, mamba_fields


@dataclass(frozen=True, kw_only=True)
class Config(granitemoe.Config):
    layer_types: list[str]
    position_embedding_type: str | None
    shared_intermediate_size: int
    mamba_n_heads: int
    mamba_d_head: int
    mamba_n_groups: int
    mamba_d_state: int
    mamba_d_conv: int
    mamba_proj_bias: bool
    mamba_conv_bias: bool
    time_step_limit: Sequence[float] | None


def mamba(c: Config) -> Mamba2:
    return Mamba2(
        c.hidden_size,
        heads=c.mamba_n_heads,
        head_dim=c.mamba_d_head,
        groups=c.mamba_n_groups,
        state_size=c.mamba_d_state,
        kernel_size=c.mamba_d_conv,
        in_bias=c.mamba_proj_bias,
        conv_bias=c.mamba_conv_bias,
        out_bias=c.mamba_proj_bias,
        norm_eps=c.rms_norm_eps,
        time_step_limit=c.time_step_limit or (0.0, math.inf),
    )


def feed_forward(c: Config) -> nn.Module:
    shared = GatedMLP(c.hidden_size, c.shared_intermediate_size)
    if not c.num_local_experts:
        return shared
    router = Router(c.hidden_size, c.num_local_experts, c.num_experts_per_tok)
    return MoE(router, Experts(c.num_local_experts, c.hidden_size, c.intermediate_size), shared)


def block(c: Config, kind: str) -> Block:
    mixer = mamba(c) if kind == "linear_attention" else granitemoe.attention(c)
    return Block(mixer, feed_forward(c), c.hidden_size, c.rms_norm_eps, residual_scale=c.residual_multiplier)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    if c.position_embedding_type not in ("rope", "nope", None):
        raise ValueError(f"position_embedding_type is {c.position_embedding_type!r:.60}, and must be rope or nope")
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, kind) for kind in c.per_layer("layer_types", "linear_attention", "full_attention")],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters) if c.position_embedding_type == "rope" else None,
        input_scale=c.embedding_multiplier,
    )
    return Network(decoder, tied=c.tie_word_embeddings, logit_scale=1 / c.logits_scaling)


def shared_mlp(config: PreTrainedConfig) -> str:
    return "mlp.shared_experts" if config.num_local_experts else "mlp"


def sources(config: PreTrainedConfig) -> list[Source]:
    ours, halves = shared_mlp(config), (config.shared_intermediate_size,) * 2
    mamba_parts = "in_proj", "conv1d", "dt_bias", "A_log", "D", "norm", "out_proj"
    return [
        *granitemoe.sources(config),
        *(Source(f"self_attn.{name}", f"mamba.{name}") for name in mamba_parts),
        Source(f"{ours}.gate_proj", "shared_mlp.input_linear", halves, 0),
        Source(f"{ours}.up_proj", "shared_mlp.input_linear", halves, 1),
        Source(f"{ours}.down_proj", "shared_mlp.output_linear"),
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    shared = "expert_shared_feed_forward_length" if key("expert_count", 0, "0 or more") else "feed_forward_length"
    return (
        granitemoe.gguf_fields(key)
        | mamba_fields(key)
        | dict(
            layer_types=["linear_attention" if key.has("ssm_in.weight", i) else "full_attention" for i in key.layers],
            position_embedding_type="rope" if key("rope.scaling.finetuned", True, "true or false") else "nope",
            shared_intermediate_size=key(shared),
            mamba_expand=key("ssm.inner_size") // key("embedding_length"),
        )
    )


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    return granitemoe.gguf_sources(config) + mamba_sources("self_attn", config.mamba_n_groups)


def renames(config: PreTrainedConfig) -> list[tuple[str, str]]:
    """Their `block_sparse_moe` lacks the shared MLP, so it is not compared with our `mlp` as a whole."""
    routed = [(f"block_sparse_moe.{name}", f"mlp.{name}") for name in ("router", "experts")]
    shared = [("shared_mlp", shared_mlp(config)), ("output_linear", "down_proj")]
    return [*routed, ("block_sparse_moe", "routed_experts"), *shared, ("mamba", "self_attn")]


FAMILY = Family(
    "granitemoehybrid",
    build,
    sources,
    gguf=Gguf(("granitehybrid",), "GraniteMoeHybridForCausalLM", gguf_fields, gguf_sources),
    reference=ReferenceModel(renames, joined={"input_linear.weight": ["gate_proj.weight", "up_proj.weight"]}),
    limits=falcon_h1.LIMITS
    | {"num_local_experts num_experts_per_tok": (0, 1 << 14), "shared_intermediate_size": (1, 1 << 18)},
)
