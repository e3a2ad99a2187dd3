"""Gemma 4's mixture of experts, the text model: experts beside a dense MLP, and a norm on both sides of everything.

x = sqrt(width) * embedding
x = x + norm(attention(norm(x)))
x = layer_scalar * (x + norm(norm(dense_mlp(norm(x))) + norm(sum of w * expert(norm(x)))))
logits = cap * tanh(head(norm(x)) / cap)

attention:  q, k and v are each normed by head, v with no weight, and the scores have no scale.
    Sliding and full layers have their own head sizes, key-value heads and RoPE.
    With attention_k_eq_v, a full layer's v is k_proj's output too, taken before k's norm and RoPE.
router:  reads x under a norm of its own, over sqrt(width);  w is a softmax of the top logits, times a scale an expert
dense_mlp and expert:  down(gelu(gate) * up)
"""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import Attention, Embedding, Experts, GatedMLP, GeGLU, MoE, RMSNorm, Rope, Router, Step
from moezoo.layers.base import parameter
from moezoo.layers.cache import LayerCache
from moezoo.models.decoder import EVERY_TOKEN, Block, Decoder, Kept, Network
from moezoo.models.family import BaseConfig, Family, ReferenceModel, Source, require, stacked_experts
from moezoo.models.gguf import Gguf, GgufSource
from moezoo.models.gguf_keys import Fields, GgufKeys


@dataclass(frozen=True, kw_only=True)
class Config(BaseConfig):
    """The fields of `text_config`, as one layer sees them."""

    layer_types: list[str]
    num_key_value_heads: int
    head_dim: int
    attention_bias: bool
    attention_k_eq_v: bool
    sliding_window: int
    rope_parameters: dict[str, Any]  # for each type of layer
    num_experts: int
    top_k_experts: int
    moe_intermediate_size: int
    final_logit_softcapping: float | None


class NormedAttention(Attention):
    splits_among_ranks = True
    q_norm: RMSNorm
    k_norm: RMSNorm
    v_proj: Any  # None where the keys serve as values

    def __init__(self, c: Config, kind: str) -> None:
        super().__init__(
            c.hidden_size,
            c.num_attention_heads,
            c.num_key_value_heads,
            c.head_dim,
            scale=1.0,
            qkv_bias=c.attention_bias,
            out_bias=c.attention_bias,
            qk_norm_eps=c.rms_norm_eps,
            window=c.sliding_window if kind == "sliding_attention" else None,
            rope=Rope(c.head_dim, c.rope_parameters[kind]),
        )
        if c.attention_k_eq_v and kind == "full_attention":
            self.v_proj = None
            self.sensitive = ("k_proj",)

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        q = self.by_head(self.q_proj(x))
        k = self.by_head(self.k_proj(x))
        v = k if self.v_proj is None else self.by_head(self.v_proj(x))
        out = self.attend(self.q_norm(q), self.k_norm(k), ops.rms_norm(v, None, self.k_norm.eps), step, cache)
        return self.o_proj(out.flatten(2))


class NormedRouter(Router):
    def __init__(self, c: Config) -> None:
        super().__init__(c.hidden_size, c.num_experts, c.top_k_experts, expert_scales=True)
        self.input_scale = parameter(c.hidden_size, fill=1.0)
        self.eps = c.rms_norm_eps

    @ops.replayable
    def logits(self, x: Tensor) -> Tensor:
        return super().logits(ops.rms_norm(x, self.input_scale * x.shape[-1] ** -0.5, self.eps))


class NormedMoE(MoE):
    """It is given the residual, since the router and the experts each have their own norm."""

    splits_among_ranks = True

    def __init__(self, c: Config) -> None:
        experts = Experts(c.num_experts, c.hidden_size, c.moe_intermediate_size, activation=GeGLU())
        super().__init__(NormedRouter(c), experts)
        self.norm = RMSNorm(c.hidden_size, c.rms_norm_eps)

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        ids, weights = self.router(tokens)
        return self.experts(self.norm(tokens), ids, weights).reshape(x.shape)


class SandwichBlock(Block):
    feed_forwards = ("mlp", "dense_mlp")

    def __init__(self, c: Config, kind: str) -> None:
        super().__init__(NormedAttention(c, kind), NormedMoE(c), c.hidden_size, c.rms_norm_eps)
        self.dense_mlp = GatedMLP(c.hidden_size, c.intermediate_size, activation=GeGLU())
        self.pre_feedforward_layernorm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.post_feedforward_layernorm_1 = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.post_feedforward_layernorm_2 = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.post_feedforward_layernorm = RMSNorm(c.hidden_size, c.rms_norm_eps)
        self.layer_scalar: Tensor
        self.register_buffer("layer_scalar", parameter(1, fill=1.0).detach())

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache, kept: Kept = EVERY_TOKEN) -> Tensor:
        x = x[:, kept] + self.post_attention_layernorm(self.mix(x, step, cache)[:, kept])
        if step.router_logits is not None:
            step.router_logits.append(self.mlp.router_logits(x))
        dense = self.post_feedforward_layernorm_1(self.dense_mlp(self.pre_feedforward_layernorm(x)))
        routed = self.post_feedforward_layernorm_2(self.mlp(x))
        return (x + self.post_feedforward_layernorm(dense + routed)) * self.layer_scalar


def build(config: PreTrainedConfig) -> Network:
    text = config.get_text_config()
    require(text, enable_moe_block=True, hidden_activation="gelu_pytorch_tanh", use_bidirectional_attention="vision")
    require(text, hidden_size_per_layer_input=0, num_kv_shared_layers=0)
    c = Config.read(text.per_layer_config[0])
    kinds = c.per_layer("layer_types", "sliding_attention", "full_attention")
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size, scale=c.hidden_size**0.5),
        [SandwichBlock(Config.read(text.per_layer_config[layer]), kind) for layer, kind in enumerate(kinds)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        None,
    )
    return Network(decoder, tied=config.tie_word_embeddings, logit_cap=c.final_logit_softcapping)


def respell(fields: Fields) -> Fields:
    """transformers saves the full layers' sizes layer by layer, where the publisher has one field for each."""
    text = fields.get("text_config") or fields
    if by_layer := text.pop("per_layer_config", None):
        full = {layer for layer, kind in enumerate(text["layer_types"]) if kind == "full_attention"}
        first, *others = by_layer.values()
        is_usual = first.keys() <= {"head_dim", "num_key_value_heads"} and all(other == first for other in others)
        if not is_usual or set(map(int, by_layer)) != full:
            raise ValueError("per_layer_config may give only the full layers a head_dim and num_key_value_heads")
        text["global_head_dim"] = first.get("head_dim", text.get("head_dim", 256))
        text["num_global_key_value_heads"] = first.get("num_key_value_heads")
    elif by_layer is not None:
        text["global_head_dim"] = text.get("head_dim", 256)
    return fields


NAMES = {  # ours: theirs
    "dense_mlp": "mlp",
    "mlp.router.weight": "router.proj.weight",
    "mlp.router.input_scale": "router.scale",
    "mlp.router.expert_scales": "router.per_expert_scale",
    "mlp.norm": "pre_feedforward_layernorm_2",
}


def sources(config: PreTrainedConfig) -> list[Source]:
    return [
        *(Source(ours, theirs) for ours, theirs in NAMES.items()),
        *stacked_experts("experts", config.get_text_config().moe_intermediate_size),
        Source("mlp.experts", "experts.{expert}"),  # quantising tools split the stacks
        Source("mlp.experts", "moe.experts.{expert}"),
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    slides = key.per_layer("attention.sliding_window_pattern", must_be="true or false")
    kv_heads = dict(zip(slides, key.per_layer("attention.head_count_kv"), strict=True))
    turning = key.read_tensor("rope_freqs.weight") == 1  # the other pairs' frequencies are divided by 1e30
    full = dict(rope_type="proportional", partial_rotary_factor=int(turning.sum()) / len(turning))
    return dict(
        layer_types=["sliding_attention" if sliding else "full_attention" for sliding in slides],
        sliding_window=key("attention.sliding_window"),
        num_key_value_heads=kv_heads[True],
        num_global_key_value_heads=kv_heads[False],
        head_dim=key("attention.key_length_swa"),
        global_head_dim=key("attention.key_length"),
        attention_bias=key.has("attn_q.bias"),
        attention_k_eq_v=not all(key.has("attn_v.weight", layer) for layer in key.layers),
        rope_parameters=dict(
            sliding_attention=dict(rope_type="default", rope_theta=key("rope.freq_base_swa", 10000.0)),
            full_attention=full | dict(rope_theta=key("rope.freq_base")),
        ),
        enable_moe_block=key.has("ffn_gate_inp.weight"),
        num_experts=key("expert_count", None),
        top_k_experts=key("expert_used_count", None),
        moe_intermediate_size=key("expert_feed_forward_length", None),
        hidden_size_per_layer_input=key("embedding_length_per_layer_input", 0, "0 or more"),
        num_kv_shared_layers=key("attention.shared_kv_layers", 0, "0 or more"),
        final_logit_softcapping=key("final_logit_softcapping", None),
    )


GGUF_SOURCES = [
    GgufSource(r"post_attention_layernorm", "post_attention_norm"),
    GgufSource(r"pre_feedforward_layernorm", "ffn_norm"),
    GgufSource(r"post_feedforward_layernorm(|_1|_2)", r"post_ffw_norm\1"),
    GgufSource(r"dense_mlp\.(gate|up|down)_proj", r"ffn_\1"),
    GgufSource(r"mlp\.norm", "pre_ffw_norm_2"),
    GgufSource(r"mlp\.router\.input_scale", "ffn_gate_inp.scale"),
    GgufSource(r"mlp\.router\.expert_scales", "ffn_down_exps.scale"),
    GgufSource(r"layer_scalar", "layer_output_scale.weight"),
]
GGUF = Gguf(
    ("gemma4",),
    "Gemma4ForConditionalGeneration",
    gguf_fields,
    lambda config: GGUF_SOURCES,
    skipped=lambda config: {"RoPE frequencies, which are recomputed": ("rope_freqs.weight",)},
    end_tokens=("<eos>", "<turn|>", "<|tool_response>"),
    in_text_config=True,
)
REFERENCE = ReferenceModel(
    renames=lambda config: [
        ("mlp", "dense_mlp"),
        *((name, f"mlp.{name}") for name in ("router", "experts")),
        *((theirs.replace("router", "mlp.router"), ours) for ours, theirs in NAMES.items() if ours != "dense_mlp"),
    ],
    before_mlp=("post_attention_layernorm", "pre_feedforward_layernorm", "mlp.norm"),
    other_mlps=("dense_mlp",),
)
TEXT_FAMILY = Family(
    "gemma4_text",
    build,
    sources,
    reference=REFERENCE,
    respell=respell,
    limits={"global_head_dim num_global_key_value_heads top_k_experts": (1, 1 << 14)},
)
FAMILY = replace(
    TEXT_FAMILY,
    model_type="gemma4",
    prefix="model.language_model.",
    skipped=tuple(
        (f"the {sense} tower", f"model.{part}.")
        for sense in ("vision", "audio")
        for part in (f"{sense}_tower", f"embed_{sense}")
    ),
    refused_input=lambda config: {
        "image": (config.boi_token_id, config.image_token_id),
        "video": (config.boi_token_id, config.video_token_id),
        "audio": (config.boa_token_id, config.audio_token_id),
    },
    gguf=GGUF,
)
