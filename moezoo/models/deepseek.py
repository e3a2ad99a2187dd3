"""The mixture of experts and the latent attention of DeepSeek-V3, which other families share, and their names."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from moezoo.layers import Experts, GatedMLP, LatentAttention, MoE, Router, SwiGLU
from moezoo.layers.mlp import PLAIN_SWIGLU
from moezoo.layers.rope import yarn_gain
from moezoo.models.family import BaseConfig, Source, stacked_experts
from moezoo.models.gguf import GgufSource
from moezoo.models.gguf_keys import Fields, GgufKeys, rope_parameters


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
    mlp_layer_types: list[str] = field(default_factory=list)  # "dense" or "sparse"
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


def router(c: MixtureConfig | PreTrainedConfig) -> Router:
    return Router(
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


def feed_forward(c: MixtureConfig, sparse: bool, activation: SwiGLU = PLAIN_SWIGLU) -> nn.Module:
    """The first few layers are dense. The others have routed experts, and shared ones that every token uses."""
    if not sparse:
        return GatedMLP(c.hidden_size, c.intermediate_size, activation=activation)
    if c.scoring_func != "sigmoid":
        raise ValueError(f"scoring_func is {c.scoring_func!r}, but only 'sigmoid' is supported")
    experts = Experts(c.n_routed_experts, c.hidden_size, c.moe_intermediate_size, activation=activation)
    shared_width = c.moe_intermediate_size * c.n_shared_experts
    return MoE(
        router(c), experts, GatedMLP(c.hidden_size, shared_width, activation=activation) if shared_width else None
    )


def latent_attention(c: LatentConfig, *, sparse: bool = False, indexer: nn.Module | None = None) -> LatentAttention:
    if c.q_lora_rank is None:
        raise ValueError("q_lora_rank must be set: queries that are not compressed are not supported")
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
        *stacked_experts("mlp.experts", config.moe_intermediate_size),
        # MLX's names.
        Source("mlp.experts", "mlp.switch_mlp"),
        Source("kv_b_proj.k_b", "embed_q"),
        Source("kv_b_proj.v_b", "unembed_out"),
    ]


def mixture_fields(key: GgufKeys) -> Fields:
    gating = key("expert_gating_func", 0, "0 or more")  # the earliest files lack it
    if gating not in (0, 2):
        raise ValueError(f"expert_gating_func is {gating}, but only 2, a sigmoid, is supported")
    sparse = [key.has("ffn_gate_inp.weight", layer) for layer in key.layers]
    return dict(
        moe_intermediate_size=key("expert_feed_forward_length"),
        n_routed_experts=key("expert_count"),
        n_shared_experts=key("expert_shared_count", 0, "0 or more"),
        num_experts_per_tok=key("expert_used_count"),
        n_group=key("expert_group_count", 1, "0 or more") or 1,
        topk_group=key("expert_group_used_count", 1, "0 or more") or 1,
        norm_topk_prob=key("expert_weights_norm", False, "true or false"),
        routed_scaling_factor=key("expert_weights_scale", 1.0),
        first_k_dense_replace=[*sparse, True].index(True),
        num_nextn_predict_layers=int(key.has("nextn.eh_proj.weight", len(key.layers))),
    )


def latent_fields(key: GgufKeys) -> Fields:
    rope_width = key("rope.dimension_count", 0, "0 or more")
    has_quantized_halves = any(name.endswith(("attn_k_b.weight", "attn_v_b.weight")) for name in key.quantized)
    is_whole = any(name.endswith("attn_kv_b.weight") for name in key.tensors)
    fields = dict(
        num_key_value_heads=key("attention.head_count"),
        q_lora_rank=key("attention.q_lora_rank"),
        kv_lora_rank=key("attention.kv_lora_rank"),
        qk_rope_head_dim=rope_width,
        qk_nope_head_dim=key("attention.key_length_mla", key("attention.key_length")) - rope_width,
        v_head_dim=key("attention.value_length_mla", key("attention.value_length")),
        attention_bias=key.any_has("attn_q_a.bias"),
        mlp_layer_types=["sparse" if key.has("ffn_gate_inp.weight", layer) else "dense" for layer in key.layers],
    )
    if has_quantized_halves and not is_whole:
        fields["split_kv_b"] = True
    return fields | (dict(rope_parameters=rope_parameters(key)) if rope_width else {})


def indexer_fields(key: GgufKeys) -> Fields:
    return dict(
        index_n_heads=key("attention.indexer.head_count"),
        index_head_dim=key("attention.indexer.key_length"),
        index_topk=key("attention.indexer.top_k"),
    )


def latent_gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    return [
        GgufSource(r"self_attn\.(q_a|q_b|kv_b)_proj", r"attn_\1"),
        GgufSource(r"self_attn\.(q_a|kv_a)_layernorm", r"attn_\1_norm"),
        GgufSource(r"self_attn\.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
        GgufSource(r"self_attn\.kv_b_proj\.(k_b|v_b)", r"attn_\1", groups=config.num_attention_heads),
        GgufSource(r"self_attn\.indexer\.w(q_b|k)", r"indexer.attn_\1"),
        GgufSource(r"self_attn\.indexer\.k_norm", "indexer.k_norm"),
        GgufSource(r"self_attn\.indexer\.weights_proj", "indexer.proj"),
    ]


def set_latent_norm_eps(decoder: nn.Module, config: PreTrainedConfig, default: float | None = None) -> None:
    """transformers fixes it at 1e-6, whatever the config says."""
    for name, module in decoder.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = getattr(config, "latent_norm_eps", default or config.rms_norm_eps)
