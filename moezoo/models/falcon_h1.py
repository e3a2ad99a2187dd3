"""Falcon-H1: attention and a Mamba-2 mixer read one input side by side, and a dense MLP follows.

The model was trained with constant multipliers on nearly every path, and they are not folded into the weights.
"""

import math

from torch import Tensor

from moezoo.layers import Attention, Embedding, GatedMLP, Mamba2, RMSNorm, Rope, SwiGLU
from moezoo.layers.cache import LayerCache
from moezoo.layers.linear import scaled
from moezoo.layers.step import Step
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import Config, Family, Source, head_width


def attention(c: Config) -> Attention:
    return Attention(
        c.hidden_size,
        c.num_attention_heads,
        c.num_key_value_heads,
        head_width(c),
        scale=c.key_multiplier * head_width(c) ** -0.5,  # scaling the keys scales the scores
        qkv_bias=c.attention_bias,
        out_bias=c.attention_bias,
    )


def mamba(c: Config) -> Mamba2:
    return Mamba2(
        c.hidden_size,
        heads=c.mamba_n_heads,
        head_width=c.mamba_d_head,
        groups=c.mamba_n_groups,
        state_size=c.mamba_d_state,
        taps=c.mamba_d_conv,
        in_bias=c.mamba_proj_bias,
        conv_bias=c.mamba_conv_bias,
        out_bias=c.projectors_bias,
        norm_eps=c.rms_norm_eps if c.mamba_rms_norm else None,
        norm_before_gate=c.mamba_norm_before_gate,
        step_limits=c.time_step_limit or (0.0, math.inf),
        multipliers=c.ssm_multipliers,
    )


class HybridBlock(Block):
    only_connects = True

    def __init__(self, c: Config) -> None:
        gate_scale, out_scale = c.mlp_multipliers
        mlp = GatedMLP(
            c.hidden_size, c.intermediate_size, bias=c.mlp_bias, activation=SwiGLU(gate_scale), scale=out_scale
        )
        super().__init__(attention(c), mlp, c.hidden_size, c.rms_norm_eps)
        self.mamba = mamba(c)
        self.attention_in, self.attention_out = float(c.attention_in_multiplier), float(c.attention_out_multiplier)
        self.mamba_in, self.mamba_out = float(c.ssm_in_multiplier), float(c.ssm_out_multiplier)

    def new_cache(self) -> LayerCache:
        return self.self_attn.new_cache() | self.mamba.new_cache()

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        normed = self.input_layernorm(x)
        x = x + scaled(self.self_attn(scaled(normed, self.attention_in), step, cache), self.attention_out)
        x = x + scaled(self.mamba(scaled(normed, self.mamba_in), step, cache), self.mamba_out)
        return x + self.feed_forward(x, step)


def build(c: Config) -> Network:
    decoder = Decoder(
        Embedding(c.vocab_size, c.hidden_size),
        [HybridBlock(c) for _ in range(c.num_hidden_layers)],
        RMSNorm(c.hidden_size, c.rms_norm_eps),
        Rope(head_width(c), c.rope_parameters),
        input_scale=c.embedding_multiplier,
    )
    return Network(decoder, tied=c.tie_word_embeddings, logit_scale=c.lm_head_multiplier)


def sources(c: Config) -> list[Source]:
    return [
        Source("model.norm", "model.final_layernorm"),
        Source("post_attention_layernorm", "pre_ff_layernorm"),
        Source("mlp", "feed_forward"),
    ]


FAMILY = Family("falcon_h1", build, sources)
