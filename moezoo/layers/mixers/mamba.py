"""The Mamba-2 state-space mixer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, RecurrentState
from moezoo.layers.linear import Linear
from moezoo.layers.mixers.convolution import ShortConvolution
from moezoo.layers.mixers.heads import HeadLayout, HeadSlice, Rows, channels, length
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step


class Mamba2(Layer):
    """For each head, at each token:  state = exp(dt * A) * state + dt * x B^T;  y = state C + D * x.

    Consecutive heads share a group's B and C. z gates the result.
    """

    splits_among_ranks = True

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
        multipliers: Sequence[float] | None = None,  # on z, x, B, C and dt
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
        self.multipliers = None if multipliers is None else _repeated(multipliers, (inner, *self.xBC_sizes, heads))
        self.in_proj = Linear(width, sum(self.projected_sizes), bias=in_bias)
        self.conv1d = ShortConvolution(sum(self.xBC_sizes), kernel_size, bias=conv_bias)
        self.dt_bias = parameter(heads)
        self.A_log = parameter(heads)
        self.D = parameter(heads, fill=1.0)
        self.norm = None if norm_eps is None else RMSNorm(inner, norm_eps, groups)
        self.out_proj = Linear(inner, width, bias=out_bias)

    def new_cache(self) -> LayerCache:
        return {"convolution": self.conv1d.new_cache(), "recurrent": RecurrentState(ops.mamba_scan)}

    @ops.replayable
    def forward(self, u: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """u [batch, token, width] -> the same"""
        projected = self.in_proj(u) if self.multipliers is None else self.in_proj(u) * self.multipliers.to(u.device)
        z, xBC, dt = projected.split(self.projected_sizes, -1)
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

    def head_layout(self) -> HeadLayout:
        return HeadLayout(math.prod(self.head_shape), groups=self.head_shape[0], output="out_proj")

    def keep_heads(self, own: HeadSlice) -> Rows:
        inner, states, _ = self.xBC_sizes
        heads, groups, _ = self.head_layout()
        x = channels(own.heads, inner // heads)
        state = channels(own.groups, states // groups)
        xBC = torch.cat([_indices(x), _indices(state) + inner, _indices(state) + inner + states])
        projected = torch.cat([_indices(x), xBC + inner, _indices(own.heads) + 2 * (inner + states)])
        rows: Rows = dict(in_proj=projected, conv1d=xBC, dt_bias=own.heads, A_log=own.heads, D=own.heads)
        self.multipliers = None if self.multipliers is None else self.multipliers[projected]
        self.xBC_sizes = length(x), length(state), length(state)
        self.projected_sizes = length(x), len(xBC), length(own.heads)
        self.head_shape = length(own.groups), length(own.heads) // length(own.groups)
        if self.norm and own.splits_groups:
            self.norm = own.gathered_norm(self.norm, x)
        elif self.norm:
            self.norm.groups = length(own.groups)
            rows["norm"] = x
        return rows


def _indices(span: slice) -> Tensor:
    return torch.arange(span.start, span.stop, device="cpu")


def _repeated(values: Sequence[float], counts: Sequence[int]) -> Tensor:
    parts = zip(counts, values, strict=True)
    with torch.inference_mode(False):  # so that a backward pass may keep it
        return torch.cat([torch.full((count,), value, dtype=torch.float32, device="cpu") for count, value in parts])
