import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from moezoo.layers.base import Layer, parameter


def unit_rms(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


class RMSNorm(Layer):
    """With `groups`, each run of width / groups channels is normalised on its own."""

    def __init__(self, width: int, eps: float, groups: int = 1) -> None:
        super().__init__()
        self.weight, self.eps, self.groups = parameter(width, fill=1.0), eps, groups

    def forward(self, x: Tensor) -> Tensor:
        if self.groups == 1 and (kernels := self.native(x)):
            return kernels.rms_norm(x, self.weight, self.eps)
        return unit_rms(x.unflatten(-1, (self.groups, -1)), self.eps).flatten(-2) * self.weight

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"


class LayerNorm(Layer):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = parameter(width, fill=1.0), parameter(width), eps

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
