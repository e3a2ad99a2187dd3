"""What every layer shares.

A module of any class may also tell the rest of the package about itself, through these optional members:

    describe()            a few words for `inspect` and `summary()`; by default its class's name
    cached_per_token()    how many values one more token adds to its own states, without those of its submodules
    idle_parameters()     how many of its parameters a token does not use
    feed_forwards         names of the submodules that take `quantize`'s first format; by default ("mlp",)
    sensitive             names of the submodules that keep more bits than the rest of a mixer
    indexers              names of the submodules whose only output is a choice of keys
    splits_among_ranks    whether ranks may each hold a part of it; mixers/heads.py says what a mixer then needs
"""

from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from moezoo.layers.changes import ReportingDict, reporting
from moezoo.ops.dispatch import Kernels, has_backend, run_with

TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}  # the attributes that every module has


class Layer(nn.Module):
    """Activations are always float32. A layer's ops run on the backend of the model that calls it."""

    kernels: Kernels | None = None  # for a call from outside the model
    defined_code: ClassVar[dict[str, CodeType]]  # of the class's own methods, by which a replay knows a patched one

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.defined_code = {name: own.__code__ for name, own in vars(cls).items() if isinstance(own, FunctionType)}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.kernels is None or has_backend():
            return super().__call__(*args, **kwargs)
        return run_with(self.kernels, super().__call__, *args, **kwargs)

    @reporting
    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)

    @reporting
    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)

    def report_changes(self) -> None:
        """From now on, also those that go straight to its tables."""
        for name in ("_modules", "_parameters", "_buffers"):
            if type(vars(self)[name]) is not ReportingDict:
                vars(self)[name] = ReportingDict(vars(self)[name])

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


def use_kernels(network: nn.Module, kernels: Kernels | None) -> None:
    for module in network.modules():
        if isinstance(module, Layer):
            module.kernels = kernels


def splits_among_ranks(module: nn.Module) -> bool:
    """The flag is not inherited, since a subclass may compute something that needs all the heads or channels."""
    return vars(type(module)).get("splits_among_ranks", False)


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def parameter(*shape: int, fill: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, fill, dtype=torch.float32))


def random_parameter(*shape: int) -> nn.Parameter:
    values = torch.empty(shape, dtype=torch.float32)
    return nn.Parameter(values if values.is_meta else values.normal_(std=shape[-1] ** -0.5))
