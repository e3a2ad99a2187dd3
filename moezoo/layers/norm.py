from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter


class RMSNorm(Layer):
    """x / sqrt(mean(x^2) + eps) * weight. With `groups`, each run of width / groups channels has its own mean."""

    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight = parameter(width, fill=1.0)
        self.eps = eps
        self.groups = groups

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        if self.groups == 1:
            return ops.rms_norm(x, self.weight, self.eps)
        return ops.rms_norm(x.unflatten(-1, (self.groups, -1)), None, self.eps).flatten(-2) * self.weight

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class ZeroCenteredRMSNorm(RMSNorm):
    """Its gain is 1 + weight, so that weight decay pulls it towards 1."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__(width, eps)
        self.weight = parameter(width)

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight + 1, self.eps)


class LayerNorm(Layer):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = parameter(width, fill=1.0)
        self.bias = parameter(width)
        self.eps = eps

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
