"""Gated MLPs: one dense, or a stack of experts. Both run on one kernel."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moezoo.layers.base import Layer, is_plain
from moezoo.layers.linear import Linear, scaled
from moezoo.ops.native import Handle


class SwiGLU(NamedTuple):
    """The defaults give silu(gate) * up."""

    gate_scale: float = 1.0
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = scaled(gate, self.gate_scale).clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(self.alpha * gate) * (up + self.up_offset)


PLAIN_SWIGLU = SwiGLU()


class Gated(Layer):
    def __init__(self, width: int, inner: int, count: int | None, bias: bool, activation: SwiGLU) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias=bias, count=count)
        self.up_proj = Linear(width, inner, bias=bias, count=count)
        self.down_proj = Linear(inner, width, bias=bias, count=count)
        self.activation = activation

    def handles(self) -> list[Handle] | None:
        """The matrices for the fused kernel, unless it would pass over a hook, a user's module or an input order."""
        parts = [self._modules[name] for name in ("gate_proj", "up_proj", "down_proj")]
        fusable = [part for part in parts if isinstance(part, Linear) and is_plain(part, Linear)]
        if len(fusable) < 3 or type(self.activation) is not SwiGLU:
            return None
        return None if any(part._buffers["order"] is not None for part in fusable) else [p.handle() for p in fusable]


class GatedMLP(Gated):
    def __init__(
        self, width: int, inner: int, *, bias: bool = False, activation: SwiGLU = PLAIN_SWIGLU, scale: float = 1.0
    ) -> None:
        super().__init__(width, inner, None, bias, activation)
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        """x [..., width] -> the same"""
        if (kernels := self.native(x)) and (handles := self.handles()):
            return scaled(kernels.mlp(x, handles, self.activation), self.scale)
        return scaled(self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x))), self.scale)


class Experts(Gated):
    def __init__(
        self, count: int, width: int, inner: int, *, bias: bool = False, activation: SwiGLU = PLAIN_SWIGLU
    ) -> None:
        super().__init__(width, inner, count, bias, activation)
        self.count = count

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [token, width], ids and weights [token, top_k] -> the weighted sum of each token's experts"""
        if (kernels := self.native(x, weights)) and (handles := self.handles()):
            return kernels.experts(x, ids.long(), weights.float(), handles, self.activation)
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            if not 0 <= expert < self.count:
                raise ValueError(f"expert id {expert} is outside 0 to {self.count - 1}")
            tokens, slots = (index.to(x.device) for index in torch.where(ids == expert))  # ids may be on the CPU
            hidden = self.activation(self.gate_proj(x[tokens], expert), self.up_proj(x[tokens], expert))
            out.index_add_(0, tokens, self.down_proj(hidden, expert) * weights[tokens, slots, None])
        return out
