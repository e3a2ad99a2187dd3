"""What the GLM families share: the mixture of experts, its tensor names, and latent attention's fields."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from moezoo.layers import Experts, GatedMLP, LatentAttention, MoE, Router, SwiGLU
from moezoo.layers.mlp import PLAIN_SWIGLU
from moezoo.layers.rope import yarn_gain
from moezoo.models.family import BaseConfig, Source, gate_then_up


@dataclass(frozen=True, kw_only=True)
class MixtureConfig(BaseConfig):
    moe_intermediate_size: int
    n_routed_experts: int
    n_shared_experts: int
    num_experts_per_tok: int
    n_group: int
    topk_group: int
    norm_topk_prob: bool
    routed_scaling_factor: float
    scoring_func: str = "sigmoid"


@dataclass(frozen=True, kw_only=True)
class LatentConfig(MixtureConfig):
    mlp_layer_types: list[str]  # "dense" or "sparse"
    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int  # `head_dim` means something else in each release
    v_head_dim: int
    attention_bias: bool
    latent_norm_eps: float | None = None  # from_pretrained's option; by default rms_norm_eps
    rope_parameters: dict[str, Any] = field(default_factory=dict)
    rope_interleave: bool = True
    split_kv_b: bool = False  # the loader sets it for files that hold kv_b_proj in two halves


def feed_forward(c: MixtureConfig, sparse: bool, activation: SwiGLU = PLAIN_SWIGLU) -> nn.Module:
    """The first few layers are dense. The others have routed experts, and shared ones that every token uses."""
    if not sparse:
        return GatedMLP(c.hidden_size, c.intermediate_size, activation=activation)
    if c.scoring_func != "sigmoid":
        raise ValueError(f"scoring_func is {c.scoring_func!r}, but GLM routers use a sigmoid")
    router = Router(
        c.hidden_size,
        c.n_routed_experts,
        c.num_experts_per_tok,
        sigmoid=True,
        selection_bias=True,
        groups=c.n_group,
        top_groups=c.topk_group,
        normalize=c.norm_topk_prob,
        scale=c.routed_scaling_factor,
    )
    experts = Experts(c.n_routed_experts, c.hidden_size, c.moe_intermediate_size, activation=activation)
    shared_width = c.moe_intermediate_size * c.n_shared_experts
    return MoE(router, experts, GatedMLP(c.hidden_size, shared_width, activation=activation) if shared_width else None)


def latent_attention(c: LatentConfig, *, sparse: bool = False, indexer: nn.Module | None = None) -> LatentAttention:
    if c.q_lora_rank is None:
        raise ValueError("q_lora_rank must be set: every GLM compresses its queries")
    rope = c.rope_parameters or {}
    stretched = rope.get("rope_type", "default") != "default"
    return LatentAttention(
        c.hidden_size,
        c.num_attention_heads,
        q_lora_rank=c.q_lora_rank,
        kv_lora_rank=c.kv_lora_rank,
        qk_nope_head_dim=c.qk_nope_head_dim,
        qk_rope_head_dim=c.qk_rope_head_dim,
        v_head_dim=c.v_head_dim,
        norm_eps=c.rms_norm_eps if c.latent_norm_eps is None else c.latent_norm_eps,
        bias=c.attention_bias,
        score_gain=yarn_gain(rope, rope.get("mscale_all_dim") or 0) ** 2 if stretched else 1.0,
        sparse=sparse,
        indexer=indexer,
        split_kv_b=c.split_kv_b,
    )


def sources(config: PreTrainedConfig) -> list[Source]:
    return [
        Source("mlp.router.weight", "mlp.gate.weight"),
        Source("mlp.router.selection_bias", "mlp.gate.e_score_correction_bias"),
        Source("mlp.experts", "mlp.experts.{expert}"),
        *gate_then_up("mlp.experts.gate_up_proj", MixtureConfig.read(config).moe_intermediate_size),
        Source("mlp.experts.down_proj.weight", "mlp.experts.down_proj"),
        # MLX's names.
        Source("mlp.experts", "mlp.switch_mlp"),
        Source("kv_b_proj.k_b", "embed_q"),
        Source("kv_b_proj.v_b", "unembed_out"),
    ]
