"""Nemotron 3: each block is one Mamba-2 mixer, one attention or one feed-forward, and nothing encodes positions.

x = x + part(norm(x))

feed-forward:  down(relu(up) ** 2), with no gate; or a shared one of those plus the sum of w * expert:
    s = sigmoid(router logits);  the top experts by s + selection bias, within the topk_group best groups;
    w = routed_scaling_factor * s, divided by the chosen s's sum if norm_topk_prob
    With moe_latent_size the routed experts work in a narrower space, between two projections that all share.
"""

from collections.abc import Iterator

from torch import Tensor, nn
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import MLP, Attention, Embedding, Experts, Linear, Mamba2, MoE, RMSNorm, Router, SquaredReLU
from moezoo.models import deepseek
from moezoo.models.decoder import Block, Decoder, DraftLayer, Network
from moezoo.models.family import Family, ReferenceModel, Source, require, under
from moezoo.models.gguf import Gguf, GgufSource, mamba_sources, permuted_rope_source
from moezoo.models.gguf_keys import ABSENT, Fields, GgufKeys

MIXERS = ("linear_attention", "full_attention")
KINDS = {"M": "linear_attention", "*": "full_attention", "E": "moe", "-": "mlp"}  # by their letters in a pattern


class LatentMoE(MoE):
    splits_among_ranks = True

    def __init__(self, router: Router, experts: Experts, shared_experts: MLP) -> None:
        super().__init__(router, experts, shared_experts)
        width, latent = router.shape[1], experts.up_proj.shape[-1]
        self.fc1_latent_proj = Linear(width, latent)
        self.fc2_latent_proj = Linear(latent, width)

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        ids, weights = self.router(tokens)
        out = self.fc2_latent_proj(self.experts(self.fc1_latent_proj(tokens), ids, weights))
        return out.reshape(x.shape) + self.shared(x)


def mixer(c: PreTrainedConfig, kind: str) -> nn.Module:
    if kind == "full_attention":
        return Attention(c.hidden_size, c.num_attention_heads, c.num_key_value_heads, c.head_dim)
    return Mamba2(
        c.hidden_size,
        heads=c.mamba_num_heads,
        head_dim=c.mamba_head_dim,
        groups=c.n_groups,
        state_size=c.ssm_state_size,
        kernel_size=c.conv_kernel,
        in_bias=c.use_bias,
        conv_bias=c.use_conv_bias,
        out_bias=c.use_bias,
        norm_eps=c.layer_norm_epsilon,
        time_step_limit=c.time_step_limit,
    )


def feed_forward(c: PreTrainedConfig, kind: str) -> nn.Module:
    if kind == "mlp":
        return MLP(c.hidden_size, c.intermediate_size, activation=SquaredReLU())
    width = c.moe_latent_size or c.hidden_size
    experts = Experts(c.n_routed_experts, width, c.moe_intermediate_size, activation=SquaredReLU(), gated=False)
    shared = MLP(c.hidden_size, c.moe_shared_expert_intermediate_size, activation=SquaredReLU())
    return (LatentMoE if c.moe_latent_size else MoE)(deepseek.router(c), experts, shared)


def block(c: PreTrainedConfig, kind: str) -> Block:
    if kind in MIXERS:
        return Block(mixer(c, kind), None, c.hidden_size, c.layer_norm_epsilon)
    return Block(None, feed_forward(c, kind), c.hidden_size, c.layer_norm_epsilon)


def build(c: PreTrainedConfig) -> Network:
    require(
        c, mlp_hidden_act="relu2", mamba_hidden_act="silu", mlp_bias=False, attention_bias=False, sliding_window=None
    )
    blocks = [block(c, kind) for kind in c.layers_block_type]
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size), blocks, RMSNorm(c.hidden_size, c.layer_norm_epsilon), None
    )
    return Network(decoder, tied=c.tie_word_embeddings)


def draft(c: PreTrainedConfig) -> DraftLayer:
    require(c, mtp_layers_block_type=["full_attention", "moe"])
    both = Block(mixer(c, "full_attention"), feed_forward(c, "moe"), c.hidden_size, c.layer_norm_epsilon)
    return DraftLayer(both, c.hidden_size, c.layer_norm_epsilon)


def respell(fields: Fields) -> Fields:
    """The publisher writes the blocks as a pattern of letters."""
    for prefix in ("", "mtp_"):
        name = f"{prefix}hybrid_override_pattern"
        if (pattern := fields.pop(name, None)) and not fields.get(f"{prefix}layers_block_type"):
            if not set(pattern) <= KINDS.keys():
                raise ValueError(f"{name} may hold only the letters {' '.join(KINDS)}")
            fields[f"{prefix}layers_block_type"] = [KINDS[letter] for letter in pattern]
    if "layers_block_type" in fields:
        fields["num_hidden_layers"] = len(fields["layers_block_type"])
    return fields


MIXER_SOURCES = [Source("input_layernorm", "norm"), Source("self_attn", "mixer")]
MLP_SOURCES = [
    Source("post_attention_layernorm", "norm"),
    Source("mlp.router.weight", "mixer.gate.weight", is_module=True),
    Source("mlp.router.selection_bias", "mixer.gate.e_score_correction_bias"),
    Source("mlp.experts", "mixer.experts.{expert}"),
    *(Source(f"mlp.experts.{name}_proj.weight", f"mixer.experts.{name}_proj") for name in ("up", "down")),
    Source("mlp", "mixer"),
]
SOURCES = [
    Source("embed_tokens", "embeddings"),
    Source("model.norm", "model.norm_f"),
    *MIXER_SOURCES,
    *MLP_SOURCES,
    *under("mtp.block", "mtp.layers.0", MIXER_SOURCES),
    *under("mtp.block", "mtp.layers.1", MLP_SOURCES),
    *(Source(f"mtp.{name}", f"mtp.layers.0.{name}") for name in ("enorm", "hnorm", "eh_proj")),
    Source("mtp.norm", "mtp.layers.1.final_layernorm"),
]


def gguf_fields(key: GgufKeys) -> Fields:
    signs = {"ssm_in": "linear_attention", "attn_q": "full_attention", "ffn_gate_inp": "moe"}
    kinds = [
        next((kind for tensor, kind in signs.items() if key.has(f"{tensor}.weight", layer)), "mlp")
        for layer in key.layers
    ]
    fields = dict(
        layers_block_type=kinds,
        layer_norm_epsilon=key("attention.layer_norm_epsilon", None) or key("attention.layer_norm_rms_epsilon"),
        rms_norm_eps=ABSENT,
        intermediate_size=key.in_some_layers("feed_forward_length"),
        num_key_value_heads=key.in_some_layers("attention.head_count_kv"),
        head_dim=key("attention.key_length"),
        mamba_num_heads=key("ssm.time_step_rank"),
        mamba_head_dim=key("ssm.inner_size") // key("ssm.time_step_rank"),
        n_groups=key("ssm.group_count"),
        ssm_state_size=key("ssm.state_size"),
        conv_kernel=key("ssm.conv_kernel"),
        use_bias=key.any_has("ssm_in.bias"),
        use_conv_bias=key.any_has("ssm_conv1d.bias"),
    )
    if "moe" not in kinds:
        return fields
    return (
        deepseek.mixture_fields(key)
        | fields
        | dict(
            first_k_dense_replace=ABSENT,
            moe_shared_expert_intermediate_size=key("expert_shared_feed_forward_length"),
            moe_latent_size=key("moe_latent_size", 0, "0 or more") or None,
        )
    )


def gguf_sources(config: PreTrainedConfig) -> list[GgufSource]:
    return [
        *mamba_sources("self_attn", config.n_groups),
        permuted_rope_source(config.head_dim),
        # Only the draft layer has two norms.
        GgufSource(r"post_attention_layernorm", "post_attention_norm attn_norm"),
        GgufSource(r"mlp\.fc1_latent_proj", "ffn_latent_down"),
        GgufSource(r"mlp\.fc2_latent_proj", "ffn_latent_up"),
    ]


def renames(config: PreTrainedConfig) -> Iterator[tuple[str, str]]:
    yield from (("embeddings", "embed_tokens"), ("norm_f", "norm"))
    for layer, kind in enumerate(config.layers_block_type):
        norm, part = ("input_layernorm", "self_attn") if kind in MIXERS else ("post_attention_layernorm", "mlp")
        yield from (
            (f"layers.{layer}.norm", f"layers.{layer}.{norm}"),
            (f"layers.{layer}.mixer", f"layers.{layer}.{part}"),
        )


FAMILY = Family(
    "nemotron_h",
    build,
    lambda config: SOURCES,
    prefix="backbone.",
    module_prefix="model.",
    draft=draft,
    respell=respell,
    gguf=Gguf(
        ("nemotron_h_moe", "nemotron_h"), "NemotronHForCausalLM", gguf_fields, gguf_sources, end_tokens=("<|im_end|>",)
    ),
    reference=ReferenceModel(lambda config: list(renames(config))),
    limits={
        "moe_shared_expert_intermediate_size moe_latent_size": (1, 1 << 18),
        "mamba_num_heads mamba_head_dim n_groups mamba_n_groups ssm_state_size": (1, 1 << 14),
        "conv_kernel mamba_d_conv": (1, 16),
    },
)
