"""Falcon-H1: attention and a Mamba-2 mixer read one input side by side, and a dense MLP follows.

    n = norm(x)
    x = x + attention_out * attention(attention_in * n) + ssm_out * mamba(ssm_in * n)
    x = x + mlp(norm(x))

    attention:  grouped queries and RoPE, with the keys times key_multiplier
    mlp:  mlp_multipliers[1] * down(silu(mlp_multipliers[0] * gate) * up)

The model was trained with constant multipliers on nearly every path, and they are not folded into the weights.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import Attention, Embedding, GatedMLP, Mamba2, RMSNorm, Rope, SwiGLU
from moezoo.layers.base import scaled
from moezoo.layers.cache import LayerCache
from moezoo.layers.step import Step
from moezoo.models.decoder import EVERY_TOKEN, Block, Decoder, Kept, Network
from moezoo.models.family import AttentionConfig, Family, ReferenceModel, Source
from moezoo.models.gguf import Gguf, mamba_sources
from moezoo.models.gguf_keys import Fields, GgufKeys, attention_fields, mamba_fields
from moezoo.models.split_rules import LLAMA_3


@dataclass(frozen=True, kw_only=True)
class Config(AttentionConfig):
    mamba_n_heads: int
    mamba_d_head: int
    mamba_n_groups: int
    mamba_d_state: int
    mamba_d_conv: int
    mamba_rms_norm: bool
    mamba_norm_before_gate: bool
    time_step_limit: Sequence[float] | None
    mamba_proj_bias: bool  # of Mamba's input projection
    mamba_conv_bias: bool
    projectors_bias: bool  # of its output projection
    mlp_bias: bool
    embedding_multiplier: float
    lm_head_multiplier: float
    key_multiplier: float
    attention_in_multiplier: float
    attention_out_multiplier: float
    ssm_in_multiplier: float
    ssm_out_multiplier: float
    ssm_multipliers: Sequence[float]
    mlp_multipliers: Sequence[float]


class HybridBlock(Block):
    def __init__(self, c: Config) -> None:
        attention = Attention(
            c.hidden_size,
            c.num_attention_heads,
            c.num_key_value_heads,
            c.head_dim,
            scale=c.key_multiplier * c.head_dim**-0.5,  # scaling the keys scales the scores
            qkv_bias=c.attention_bias,
            out_bias=c.attention_bias,
        )
        gate_scale, out_scale = c.mlp_multipliers
        mlp = GatedMLP(
            c.hidden_size, c.intermediate_size, bias=c.mlp_bias, activation=SwiGLU(gate_scale), scale=out_scale
        )
        super().__init__(attention, mlp, c.hidden_size, c.rms_norm_eps)
        self.mamba = Mamba2(
            c.hidden_size,
            heads=c.mamba_n_heads,
            head_dim=c.mamba_d_head,
            groups=c.mamba_n_groups,
            state_size=c.mamba_d_state,
            kernel_size=c.mamba_d_conv,
            in_bias=c.mamba_proj_bias,
            conv_bias=c.mamba_conv_bias,
            out_bias=c.projectors_bias,
            norm_eps=c.rms_norm_eps if c.mamba_rms_norm else None,
            norm_before_gate=c.mamba_norm_before_gate,
            time_step_limit=c.time_step_limit or (0.0, math.inf),
            multipliers=c.ssm_multipliers,
        )
        self.attention_in = float(c.attention_in_multiplier)
        self.attention_out = float(c.attention_out_multiplier)
        self.ssm_in = float(c.ssm_in_multiplier)
        self.ssm_out = float(c.ssm_out_multiplier)

    def new_cache(self) -> LayerCache:
        return self.self_attn.new_cache() | self.mamba.new_cache()

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache, kept: Kept = EVERY_TOKEN) -> Tensor:
        normed = self.input_layernorm(x)
        x = x + scaled(self.self_attn(scaled(normed, self.attention_in), step, cache), self.attention_out)
        x = x + scaled(self.mamba(scaled(normed, self.ssm_in), step, cache), self.ssm_out)
        return x[:, kept] + self.feed_forward(x[:, kept], step)


def build(config: PreTrainedConfig) -> Network:
    c = Config.read(config)
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [HybridBlock(c) for _ in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(c.head_dim, c.rope_parameters),
        input_scale=c.embedding_multiplier,
    )
    return Network(decoder, tied=c.tie_word_embeddings, logit_scale=c.lm_head_multiplier)


def sources(config: PreTrainedConfig) -> list[Source]:
    return [
        Source("model.norm", "model.final_layernorm"),
        Source("post_attention_layernorm", "pre_ff_layernorm"),
        Source("mlp", "feed_forward"),
    ]


def gguf_fields(key: GgufKeys) -> Fields:
    """The converter has folded every multiplier into the weights."""
    if "output.weight" not in key.tensors:
        warnings.warn(
            "a GGUF file of a Falcon-H1 with tied embeddings does not record the scale of its logits, so greedy text "
            "is right and probabilities are not; the safetensors release has the scale",
            stacklevel=1,
        )
    folded = "embedding", "lm_head", "key", "attention_in", "attention_out", "ssm_in", "ssm_out"
    return (
        attention_fields(key)
        | mamba_fields(key)
        | dict(
            mamba_d_ssm=key("ssm.inner_size"),
            mamba_rms_norm=key.has("ssm_norm.weight"),
            mamba_norm_before_gate=False,
            projectors_bias=key.has("ssm_out.bias"),
            mlp_bias=key.has("ffn_up.bias"),
            ssm_multipliers=[1.0] * 5,
            mlp_multipliers=[1.0] * 2,
            **{f"{name}_multiplier": 1.0 for name in folded},
        )
    )


GGUF = Gguf(
    ("falcon-h1",),
    "FalconH1ForCausalLM",
    gguf_fields,
    lambda config: mamba_sources("mamba", config.mamba_n_groups),
    split_rules={"falcon-h1": LLAMA_3},
    folded="Falcon-H1's multipliers",
)
REFERENCE = ReferenceModel(lambda config: [(s.theirs, s.ours) for s in sources(config)], mixers=("self_attn", "mamba"))
LIMITS = {
    "mamba_d_ssm": (1, 1 << 18),
    "mamba_n_heads mamba_n_groups mamba_d_state": (1, 1 << 14),
    "mamba_expand": (1, 1024),
    "mamba_d_conv": (1, 16),
}
FAMILY = Family("falcon_h1", build, sources, gguf=GGUF, reference=REFERENCE, limits=LIMITS)
