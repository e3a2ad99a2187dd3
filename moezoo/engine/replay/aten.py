"""The ordinary torch operations between our ops, as a capture sees them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
Combine = Callable[..., object]  # the kernels' `combine`


def is_view(operation: OpOverload) -> bool:
    return operation.is_view or operation is aten._unsafe_view.default


def depends_on_values(operation: OpOverload, args: tuple) -> bool:
    """Whether it gives Python a value or a shape that the next step would give differently."""
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    unrepeatable = torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view
    return any(tag in operation.tags for tag in unrepeatable)


def repeat_natively(combine: Combine, operation: OpOverload, out: Any, args: tuple, kwargs: dict) -> bool:
    """Fills `out` again through the kernels, if they can. These operations round only once, so no bit changes."""
    if operation not in NATIVE or kwargs.keys() - {"memory_format"}:
        return False
    try:
        NATIVE[operation](combine, _view(out), *map(_view, args))
    except (ValueError, TypeError):  # another type, or strides that the kernel does not take
        return False
    return True


def _view(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_view, value))
    return value.numpy(force=True) if isinstance(value, Tensor) else value


def _clamp(combine: Combine, out: np.ndarray, x: np.ndarray, low: float | None, high: float | None = None) -> None:
    combine(x, low=-math.inf if low is None else low, high=math.inf if high is None else high, into=out)


def _cat(combine: Combine, out: np.ndarray, parts: list[np.ndarray], axis: int = 0) -> None:
    edges = np.cumsum([part.shape[axis] for part in parts[:-1]], dtype=int)
    for part, place in zip(parts, np.split(out, edges, axis), strict=True):
        combine(part, into=place)


NATIVE: dict[OpOverload, Callable[..., object]] = {
    aten.add.Tensor: lambda combine, out, a, b: combine(a, offset=b, into=out),
    aten.sub.Tensor: lambda combine, out, a, b: combine(b, -1, a, into=out),
    aten.mul.Tensor: lambda combine, out, a, b: combine(a, b, into=out),
    aten.neg.default: lambda combine, out, x: combine(x, -1, into=out),
    aten.clone.default: lambda combine, out, x: combine(x, into=out),
    aten.clamp.default: _clamp,
    aten.cat.default: _cat,
}
