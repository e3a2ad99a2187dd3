"""The activations that the fused MLP kernel knows. A gated one takes (gate, up), and an ungated one takes up alone."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moezoo.ops.elementwise import gelu_tanh, sigmoid, silu
from moezoo.ops.marks import computes, role_of


class SwiGLU(NamedTuple):
    """g * sigmoid(alpha * g) * (u + up_offset), where g = min(gate_scale * gate, limit), u = clamp(up, -limit, limit).

    The defaults give silu(gate) * up.
    """

    gate_scale: float = 1.0
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    @computes("activation")
    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self == SwiGLU():  # the same in two passes over memory, not eight
            return silu(gate) * up
        gate = (gate * self.gate_scale).clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        return gate * sigmoid(self.alpha * gate) * (up + self.up_offset)


class GeGLU(NamedTuple):
    """gelu(gate) * up, with GELU in its tanh form."""

    kernel_name: str = "geglu"

    @computes("activation")
    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return gelu_tanh(gate) * up


class SquaredReLU(NamedTuple):
    """relu(up) ** 2, for an MLP with no gate."""

    kernel_name: str = "relu2"

    @computes("activation")
    def __call__(self, up: Tensor) -> Tensor:
        positive = up.clamp(min=0)  # a replay runs this and the product natively, unlike `relu` and `square`
        return positive * positive


# Any other must treat each channel alone, as these do, since ranks hold different channels.
Activation = SwiGLU | GeGLU | SquaredReLU | Callable[..., Tensor]


def kernel_form(activation: Activation) -> object:
    """As the fused kernel takes it, or None if the kernel does not compute it."""
    if role_of(type(activation).__call__) != "activation":
        return None
    return getattr(activation, "kernel_name", activation)
