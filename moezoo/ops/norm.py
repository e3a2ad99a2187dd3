import torch
from torch import Tensor
from torch.nn import functional

from moezoo.ops.dispatch import Kernels, Op, array


@Op
def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return normed if weight is None else normed * weight


@rms_norm.native
def _(kernels: Kernels, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return torch.from_numpy(kernels.ops.norm(array(x), array(weight), None, eps, False))


@rms_norm.on_device
def _(dtype: torch.dtype, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


@Op
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, eps)


@layer_norm.native
def _(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return torch.from_numpy(kernels.ops.norm(array(x), array(weight), array(bias), eps, True))
