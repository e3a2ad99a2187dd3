"""Gated MLPs, one dense or a stack of experts:  down_proj(activation(gate_proj(x), up_proj(x))).

The activation `SwiGLU(gate_scale, alpha, limit, up_offset)` is  g * sigmoid(alpha * g) * (u + up_offset),  where
g = min(gate_scale * gate, limit) and u = clamp(up, -limit, limit). Its defaults give silu(gate) * up.
"""

from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, scaled
from moezoo.layers.linear import Linear
from moezoo.ops.marks import computes
from moezoo.ops.mlp import SwiGLU

PLAIN_SWIGLU = SwiGLU()


class Gated(Layer):
    def __init__(self, width: int, inner: int, count: int | None, bias: bool, activation: SwiGLU) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner, bias=bias, count=count)
        self.up_proj = Linear(width, inner, bias=bias, count=count)
        self.down_proj = Linear(inner, width, bias=bias, count=count)
        self.activation = activation


class GatedMLP(Gated):
    def __init__(
        self, width: int, inner: int, *, bias: bool = False, activation: SwiGLU = PLAIN_SWIGLU, scale: float = 1.0
    ) -> None:
        super().__init__(width, inner, None, bias, activation)
        self.scale = scale

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        """x [..., width] -> the same"""
        return scaled(ops.gated_mlp(x, self.gate_proj, self.up_proj, self.down_proj, self.activation), self.scale)


class Experts(Gated):
    def __init__(
        self, count: int, width: int, inner: int, *, bias: bool = False, activation: SwiGLU = PLAIN_SWIGLU
    ) -> None:
        super().__init__(width, inner, count, bias, activation)
        self.count = count

    @computes("experts")
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [token, width], ids and weights [token, top_k] -> the weighted sum of each token's experts"""
        return ops.experts(x, ids, weights, self.count, self.gate_proj, self.up_proj, self.down_proj, self.activation)
