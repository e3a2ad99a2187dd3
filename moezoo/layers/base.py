"""What every layer shares: the choice between its PyTorch definition and a kernel."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from moezoo.ops.native import Kernels


class Layer(nn.Module):
    """A module whose op has a fast form. Activations are always float32."""

    kernels: Kernels | None = None

    def native(self, *inputs: Tensor) -> Kernels | None:
        """The kernels, if they may serve this call."""
        if torch.is_grad_enabled():
            return None if self.kernels is None or needs_torch(*inputs, *self.parameters()) else self.kernels
        return self.kernels if inputs[0].is_cpu else None

    def may_cast(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`model.to(dtype)` must not round norms, routers or scales: a rounded router picks other experts."""

        def keep_type(tensor: Tensor) -> Tensor:
            changed = fn(tensor)
            allowed = changed.dtype == tensor.dtype or self.may_cast(tensor, changed.dtype)
            return changed if allowed else tensor.to(changed.device)

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(keep_type, recurse=False)


def needs_torch(*tensors: Tensor) -> bool:
    """Kernels run on the CPU and have no gradients, so PyTorch takes over when one is wanted."""
    return not tensors[0].is_cpu or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))


def use_kernels(module: nn.Module, kernels: Kernels | None) -> None:
    if isinstance(module, Layer):
        module.kernels = kernels
    for child in getattr(module, "kernel_users", module.children)():
        use_kernels(child, kernels)


def is_plain(module: nn.Module, kind: type, known_hooks: int = 0) -> bool:
    """Whether a fused kernel may stand in for calling the module: nobody has replaced it or hooked into it."""
    return module.__class__ == kind and not (
        len(module._forward_hooks) > known_hooks
        or module._forward_pre_hooks
        or nn.modules.module._global_forward_hooks
        or nn.modules.module._global_forward_pre_hooks
        or "forward" in module.__dict__
    )


def parameter(*shape: int, fill: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, fill, dtype=torch.float32))


def random_parameter(*shape: int) -> nn.Parameter:
    values = torch.empty(shape, dtype=torch.float32)
    return nn.Parameter(values if values.is_meta else values.normal_(std=shape[-1] ** -0.5))
