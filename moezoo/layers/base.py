"""What every layer shares."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, Self, TypeVar

import torch
from torch import Tensor, nn

from moezoo.ops.dispatch import Kernels, has_backend, run_with

P = ParamSpec("P")
R = TypeVar("R")


class Layer(nn.Module):
    """Activations are always float32. A layer's ops run on the backend of the model that calls it."""

    kernels: Kernels | None = None  # for a call from outside the model

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.kernels is None or has_backend():
            return super().__call__(*args, **kwargs)
        return run_with(self.kernels, super().__call__, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, as_ours(value))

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


def as_ours(value: Any) -> Any:
    """For whatever is put into a model. PEFT's LoRA layer learns about stacks and quantised weights."""
    if isinstance(value, nn.Module) and type(value).__module__.startswith("peft."):
        from moezoo.layers.lora import adopt

        adopt(value)
    return value


def use_kernels(network: nn.Module, kernels: Kernels | None) -> None:
    for module in network.modules():
        if isinstance(module, Layer):
            module.kernels = kernels


def also_named(**aliases: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Lets a function take each of these keywords for the parameter that it names."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)
        def with_aliases(*args: P.args, **kwargs: P.kwargs) -> R:
            for alias in aliases.keys() & kwargs.keys():
                if aliases[alias] in kwargs:
                    raise TypeError(f"{alias} is another name for {aliases[alias]}; pass one of them")
                kwargs[aliases[alias]] = kwargs.pop(alias)
            return function(*args, **kwargs)

        return with_aliases

    return decorate


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def parameter(*shape: int, fill: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, fill, dtype=torch.float32))


def random_parameter(*shape: int) -> nn.Parameter:
    values = torch.empty(shape, dtype=torch.float32)
    return nn.Parameter(values if values.is_meta else values.normal_(std=shape[-1] ** -0.5))
