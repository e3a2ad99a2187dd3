"""Falcon-H1: attention and a Mamba-2 mixer read one input side by side, and a dense MLP follows.

    n = norm(x)
    x = x + attention_out * attention(attention_in * n) + ssm_out * mamba(ssm_in * n)
    x = x + mlp(norm(x))

    attention:  grouped queries and RoPE, with the keys times key_multiplier
    mlp:  mlp_multipliers[1] * down(silu(mlp_multipliers[0] * gate) * up)

The model was trained with constant multipliers on nearly every path, and they are not folded into the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moezoo import ops
from moezoo.layers import Attention, Embedding, GatedMLP, Linear, RMSNorm, Rope, SwiGLU
from moezoo.layers.base import Layer, also_named, parameter, scaled
from moezoo.layers.cache import LayerCache, RecurrentState
from moezoo.layers.convolution import ShortConvolution
from moezoo.layers.step import Step
from moezoo.models.decoder import Block, Decoder, Network
from moezoo.models.family import AttentionConfig, Family, Source
from moezoo.ops.mamba import mamba_scan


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


class Mamba2(Layer):
    """For each head, at each token:  state = exp(dt * A) * state + dt * x B^T;  y = state C + D * x.

    Consecutive heads share a group's B and C. z gates the result.
    """

    @also_named(head_width="head_dim", taps="kernel_size", step_limits="time_step_limit")
    def __init__(
        self,
        width: int,
        *,
        heads: int,
        head_dim: int,
        groups: int,
        state_size: int,
        kernel_size: int,
        in_bias: bool = False,
        conv_bias: bool = True,
        out_bias: bool = False,
        norm_eps: float | None = None,  # None: no norm
        norm_before_gate: bool = False,
        time_step_limit: Sequence[float] = (0.0, math.inf),
        multipliers: Sequence[float] = (1.0,) * 5,  # on z, x, B, C and dt
    ) -> None:
        super().__init__()
        if heads % groups:
            raise ValueError(f"{heads} Mamba heads do not divide into {groups} groups")
        inner = heads * head_dim
        self.xBC_sizes = inner, groups * state_size, groups * state_size
        self.projected_sizes = inner, sum(self.xBC_sizes), heads
        self.head_shape = groups, heads // groups
        self.norm_before_gate = norm_before_gate
        self.dt_min, self.dt_max = map(float, time_step_limit)
        parts = zip(multipliers, (inner, *self.xBC_sizes, heads), strict=True)
        with torch.inference_mode(False):  # so that a backward pass may keep it
            self.multipliers = torch.cat([torch.full((n,), m, dtype=torch.float32, device="cpu") for m, n in parts])
        self.in_proj = Linear(width, sum(self.projected_sizes), bias=in_bias)
        self.conv1d = ShortConvolution(sum(self.xBC_sizes), kernel_size, bias=conv_bias)
        self.dt_bias = parameter(heads)
        self.A_log = parameter(heads)
        self.D = parameter(heads, fill=1.0)
        self.norm = None if norm_eps is None else RMSNorm(inner, norm_eps, groups)
        self.out_proj = Linear(inner, width, bias=out_bias)

    def new_cache(self) -> LayerCache:
        return {"convolution": self.conv1d.new_cache(), "recurrent": RecurrentState(mamba_scan)}

    def forward(self, u: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """u [batch, token, width] -> the same"""
        z, xBC, dt = (self.in_proj(u) * self.multipliers.to(u.device)).split(self.projected_sizes, -1)
        x, B, C = self.conv1d(xBC, step, cache["convolution"]).split(self.xBC_sizes, -1)
        x = x.unflatten(-1, (*self.head_shape, -1))  # [batch, token, group, head, channel]
        B = B.unflatten(-1, (self.head_shape[0], -1))  # [batch, token, group, state]
        C = C.unflatten(-1, (self.head_shape[0], -1))
        dt = ops.softplus(dt + self.dt_bias).clamp(self.dt_min, self.dt_max).unflatten(-1, self.head_shape)
        A = -ops.exp(self.A_log).view(self.head_shape)
        y = ops.scan(cache["recurrent"], step, x * dt[..., None], dt * A, B, C)
        y = (y + x * self.D.view(*self.head_shape, 1)).flatten(2)
        if self.norm and self.norm_before_gate:
            y = self.norm(y)
        y = y * ops.silu(z)
        if self.norm and not self.norm_before_gate:
            y = self.norm(y)
        return self.out_proj(y)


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

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        normed = self.input_layernorm(x)
        x = x + scaled(self.self_attn(scaled(normed, self.attention_in), step, cache), self.attention_out)
        x = x + scaled(self.mamba(scaled(normed, self.ssm_in), step, cache), self.ssm_out)
        return x + self.feed_forward(x, step)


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


FAMILY = Family("falcon_h1", build, sources)
