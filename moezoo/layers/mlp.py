"""MLPs, one dense or a stack of experts.

gated:    down_proj(activation(gate_proj(x), up_proj(x)))
ungated:  down_proj(activation(up_proj(x)))
"""

from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, scaled
from moezoo.layers.linear import Linear
from moezoo.ops.activations import Activation, GeGLU, SquaredReLU, SwiGLU
from moezoo.ops.marks import computes

PLAIN_SWIGLU = SwiGLU()


class FeedForward(Layer):
    def __init__(
        self, width: int, inner: int, count: int | None, bias: bool, activation: Activation, gated: bool
    ) -> None:
        super().__init__()
        if isinstance(activation, SquaredReLU if gated else SwiGLU | GeGLU):
            cure = "takes no gate; use MLP, or Experts with gated=False" if gated else "needs a gate; use GatedMLP"
            raise ValueError(f"{type(activation).__name__} {cure}")
        self.gate_proj = Linear(width, inner, bias=bias, count=count) if gated else None
        self.up_proj = Linear(width, inner, bias=bias, count=count)
        self.down_proj = Linear(inner, width, bias=bias, count=count)
        self.activation = activation

    def projections(self) -> dict[str, Linear]:
        matrices = dict(gate_proj=self.gate_proj, up_proj=self.up_proj, down_proj=self.down_proj)
        return {name: matrix for name, matrix in matrices.items() if matrix is not None}


class MLP(FeedForward):
    """A dense MLP with no gate."""

    gated = False
    splits_among_ranks = True

    def __init__(
        self, width: int, inner: int, *, bias: bool = False, activation: Activation = PLAIN_SWIGLU, scale: float = 1.0
    ) -> None:
        super().__init__(width, inner, None, bias, activation, self.gated)
        self.scale = scale

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        """x [..., width] -> the same"""
        return scaled(ops.dense_mlp(x, self.gate_proj, self.up_proj, self.down_proj, self.activation), self.scale)

    def describe(self) -> str:
        return "dense MLP"

    def resized(self, inner: int) -> "MLP":
        """A layer like this one, with new weights, to hold a rank's part of the inner width."""
        bias = self.up_proj.bias is not None
        return type(self)(self.up_proj.shape[-1], inner, bias=bias, activation=self.activation, scale=self.scale)


class GatedMLP(MLP):
    gated = True
    splits_among_ranks = True


class Experts(FeedForward):
    splits_among_ranks = True

    def __init__(
        self,
        count: int,
        width: int,
        inner: int,
        *,
        bias: bool = False,
        activation: Activation = PLAIN_SWIGLU,
        gated: bool = True,
    ) -> None:
        super().__init__(width, inner, count, bias, activation, gated)
        self.count = count

    @computes("experts")
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [token, width], ids and weights [token, top_k] -> the weighted sum of each token's experts"""
        return ops.experts(x, ids, weights, self.count, self.gate_proj, self.up_proj, self.down_proj, self.activation)

    def resized(self, inner: int, count: int | None = None) -> "Experts":
        """A layer like this one, with new weights, to hold a rank's part of the inner width, or some experts."""
        if type(self).forward is not Experts.forward:
            raise ValueError(f"{type(self).__name__} has its own forward, so to be divided it needs its own `resized`")
        return Experts(
            count or self.count,
            self.up_proj.shape[-1],
            inner,
            bias=self.up_proj.bias is not None,
            activation=self.activation,
            gated=self.gate_proj is not None,
        )
