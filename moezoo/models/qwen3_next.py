"""Qwen3-Next: three layers of Gated DeltaNet to each of gated attention, and a gated shared expert.

x = x + mixer(norm(x))
x = x + sum of w * expert(norm(x)) + sigmoid(shared_expert_gate(norm(x))) * shared_expert(norm(x))

mixer:  `GatedDeltaNet`; or attention with a norm of each head's q and k and RoPE on part of the head,
    whose output is multiplied by the sigmoid of a gate that q_proj also gives
router:  w is a softmax of all the logits, divided by the chosen ones' sum if norm_topk_prob

Every norm has a gain of 1 + weight, except the one inside `GatedDeltaNet`.
"""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedConfig

from moezoo.layers import Embedding, GatedAttention, GatedDeltaNet, GatedMLP, Linear, MoE, Rope, ZeroCenteredRMSNorm
from moezoo.models import qwen3_moe
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Family, ReferenceModel, Source, require, under
from moezoo.models.gguf import Gguf, GgufSource, log_of_negated, split_sources
from moezoo.models.gguf_keys import Fields, GgufKeys


@dataclass(frozen=True, kw_only=True)
class Config(qwen3_moe.Config):
    layer_types: list[str]
    shared_expert_intermediate_size: int
    linear_num_key_heads: int
    linear_num_value_heads: int
    linear_key_head_dim: int
    linear_value_head_dim: int
    linear_conv_kernel_dim: int

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return keys, keys, self.linear_num_value_heads * self.linear_value_head_dim


def mixer(c: Config, kind: str) -> nn.Module:
    if kind == "full_attention":
        heads = c.num_attention_heads, c.num_key_value_heads, c.head_dim
        norm = ZeroCenteredRMSNorm
        return GatedAttention(c.hidden_size, *heads, bias=c.attention_bias, norm_eps=c.rms_norm_eps, norm=norm)
    return GatedDeltaNet(
        c.hidden_size,
        key_heads=c.linear_num_key_heads,
        value_heads=c.linear_num_value_heads,
        key_dim=c.linear_key_head_dim,
        value_dim=c.linear_value_head_dim,
        kernel_size=c.linear_conv_kernel_dim,
        norm_eps=c.rms_norm_eps,
    )


def feed_forward(c: Config, sparse: bool) -> nn.Module:
    if not sparse:
        return GatedMLP(c.hidden_size, c.intermediate_size)
    shared = GatedMLP(c.hidden_size, c.shared_expert_intermediate_size)
    return MoE(*qwen3_moe.routed_experts(c), shared, Linear(c.hidden_size, 1, quantizable=False))


def block(c: Config, kind: str, sparse: bool) -> Block:
    return Block(mixer(c, kind), feed_forward(c, sparse), c.hidden_size, c.rms_norm_eps, norm=ZeroCenteredRMSNorm)


def build(config: PreTrainedConfig) -> Network:
    require(config.get_text_config(), attn_output_gate=True)
    c = Config.read(config.get_text_config())
    kinds = c.per_layer("layer_types", "linear_attention", "full_attention")
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [block(c, kind, c.is_sparse(layer)) for layer, kind in enumerate(kinds)],
        ZeroCenteredRMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
    )
    return Network(decoder, tied=config.tie_word_embeddings)


def draft(config: PreTrainedConfig) -> DraftLayer:
    require(config.get_text_config(), mtp_use_dedicated_embeddings=False)
    c = Config.read(config.get_text_config())
    return DraftLayer(block(c, "full_attention", sparse=True), c.hidden_size, c.rms_norm_eps, ZeroCenteredRMSNorm)


def common_sources(config: PreTrainedConfig) -> list[Source]:
    """All but DeltaNet's input projections, which Qwen3.5 stores otherwise."""
    qkv = Config.read(config).qkv_sizes
    mlp = [*qwen3_moe.sources(config), Source("mlp.shared_experts", "mlp.shared_expert")]
    return [
        *mlp,
        *(Source(f"self_attn.{x}_conv1d", "linear_attn.conv1d", qkv, share, axis=0) for share, x in enumerate("qkv")),
        *(Source(f"self_attn.{name}", f"linear_attn.{name}") for name in ("A_log", "dt_bias", "norm", "out_proj")),
        *under("mtp.block", "mtp.layers.0", mlp),
        Source("mtp.block", "mtp.layers.0"),
        Source("mtp.eh_proj", "mtp.fc"),
        Source("mtp.enorm", "mtp.pre_fc_norm_embedding"),
        Source("mtp.hnorm", "mtp.pre_fc_norm_hidden"),
    ]


def fused_projections(c: Config) -> dict[str, tuple[int, ...]]:
    """Each key head in turn has its q and k, then its value heads' v and z; and likewise their b and a."""
    group = c.linear_num_value_heads // c.linear_num_key_heads
    key, values = c.linear_key_head_dim, group * c.linear_value_head_dim
    return dict(qkvz=(key, key, values, values), ba=(group, group))


def sources(config: PreTrainedConfig) -> list[Source]:
    return common_sources(config) + [
        Source(f"self_attn.in_proj_{x}", f"linear_attn.in_proj_{fused}", shares, share)
        for fused, shares in fused_projections(Config.read(config)).items()
        for share, x in enumerate(fused)
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    fields = qwen3_moe.gguf_fields(key)
    fields["rope_parameters"]["partial_rotary_factor"] = key("rope.dimension_count") / fields["head_dim"]
    return fields | dict(
        layer_types=["linear_attention" if key.has("ssm_a", layer) else "full_attention" for layer in key.layers],
        shared_expert_intermediate_size=key("expert_shared_feed_forward_length"),
        linear_num_key_heads=key("ssm.group_count"),
        linear_num_value_heads=key("ssm.time_step_rank"),
        linear_key_head_dim=key("ssm.state_size"),
        linear_value_head_dim=key("ssm.inner_size") // key("ssm.time_step_rank"),
        linear_conv_kernel_dim=key("ssm.conv_kernel"),
    )


def less_one(gain: Tensor) -> Tensor:
    return gain - 1


COMMON_GGUF_SOURCES = [  # the converter adds 1 to the norms' weights
    GgufSource(r"model\.norm", "output_norm", less_one),
    GgufSource(r"input_layernorm", "attn_norm", less_one),
    GgufSource(r"post_attention_layernorm", "post_attention_norm", less_one),
    GgufSource(r"self_attn\.([qk])_norm", r"attn_\1_norm", less_one),
    GgufSource(r"mtp\.([eh]norm)", r"nextn.\1", less_one),
    GgufSource(r"mtp\.norm", "nextn.shared_head_norm", less_one),
    GgufSource(r"self_attn\.norm", "ssm_norm"),
    GgufSource(r"mlp\.shared_expert_gate", "ffn_gate_inp_shexp"),
]


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    c = Config.read(config)
    qkv, fused = c.qkv_sizes, fused_projections(c)
    return [
        *COMMON_GGUF_SOURCES,
        *split_sources(r"self_attn\.in_proj_{}", "qkv", "attn_qkv", qkv),
        *split_sources(r"self_attn\.{}_conv1d", "qkv", "ssm_conv1d", qkv),
        *split_sources(r"self_attn\.in_proj_{}", "ba", "ssm_ba", fused["ba"]),
        GgufSource(r"self_attn\.in_proj_z", "attn_gate"),
        # Early files keep the publisher's fused matrix.
        *split_sources(r"self_attn\.in_proj_{}", "qkvz", "ssm_in", fused["qkvz"]),
        GgufSource(r"self_attn\.A_log", "ssm_a", log_of_negated),
        GgufSource(r"self_attn\.dt_bias", "ssm_dt.bias"),
        GgufSource(r"self_attn\.out_proj", "ssm_out"),
    ]


REFERENCE = ReferenceModel(
    renames=lambda config: [("linear_attn", "self_attn"), ("shared_expert", "shared_experts")],
    joined={
        "conv1d.weight": [f"{x}_conv1d.weight" for x in "qkv"],
        **{f"in_proj_{fused}.weight": [f"in_proj_{x}.weight" for x in fused] for fused in ("qkvz", "ba", "qkv")},
    },
    turns=lambda config: dict.fromkeys(("in_proj_qkvz.weight", "in_proj_ba.weight"), config.linear_num_key_heads),
)
LIMITS = qwen3_moe.LIMITS | {
    "linear_num_key_heads linear_num_value_heads linear_key_head_dim linear_value_head_dim": (1, 1 << 14),
    "shared_expert_intermediate_size": (1, 1 << 18),
    "full_attention_interval": (1, 1024),
    "linear_conv_kernel_dim": (1, 16),
}
GGUF = Gguf(("qwen3next",), "Qwen3NextForCausalLM", gguf_fields, gguf_sources, end_tokens=qwen3_moe.END_TOKENS)
FAMILY = Family("qwen3_next", build, sources, draft=draft, gguf=GGUF, reference=REFERENCE, limits=LIMITS)
