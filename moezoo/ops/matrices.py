"""A layer's weight matrix, as ops read it and as the kernels take it."""

from math import prod
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from moezoo.formats import FORMATS, Weight, dtype_name
from moezoo.kernels.isas import extension
from moezoo.ops.dispatch import Kernels
from moezoo.ops.marks import only_computes


class Matrix(Protocol):
    """A `layers.linear.Matrix`."""

    bias: Tensor | None
    order: Tensor | None
    _buffers: dict[str, Tensor | None]

    @property
    def raw(self) -> Tensor: ...

    @property
    def stored(self) -> Weight: ...


_HANDLES = WeakIdKeyDictionary()  # by the weight's tensor, so that a handle never keeps a replaced weight alive


def is_bare(module: nn.Module) -> bool:
    """Whether an op may use a projection's weight in place of calling it."""
    return only_computes(module, "product")


def is_fusable(module: nn.Module) -> bool:
    """Whether a kernel may too."""
    return is_bare(module) and module._buffers["order"] is None


def is_composable(module: nn.Module) -> bool:
    """Whether a projection, with any adapters, is made of our ops alone."""
    if only_computes(module, "lora"):
        return is_composable(module.get_submodule("base_layer"))
    return is_fusable(module)


def handle_of(kernels: Kernels, matrix: Matrix) -> object:
    """Made again whenever one of the matrix's tensors has been replaced."""
    addresses, known = _HANDLES.get(matrix.raw, (None, None))
    if addresses != _addresses(matrix):
        with kernels.preparing():
            for tensor in (matrix.raw, matrix.bias):
                if tensor is not None and not tensor.is_contiguous():
                    tensor.data = tensor.data.contiguous()
            known = handle(matrix.stored, matrix.bias)
        _HANDLES[matrix.raw] = _addresses(matrix), known
    return known


def _addresses(matrix: Matrix) -> list[tuple]:
    tensors = matrix.raw, matrix.bias, *matrix._buffers.values()  # the first two may be plain attributes
    return [(own.data_ptr(), own.stride(), own.shape, own.dtype) for own in tensors if own is not None]


def handle(weight: Weight, bias: Tensor | None = None) -> object:
    """A weight that has been checked once. It shares the tensors' memory, so it follows changes made in place."""
    stacked = len(weight.shape) == 3

    def stack(part: Tensor | None) -> np.ndarray | None:
        if part is None:
            return None
        part = part.detach().view(torch.uint16) if part.dtype.itemsize == 2 else part.detach()
        return (part if stacked else part[None]).numpy()

    scale_format = "float32" if weight.scales is None else dtype_name(weight.scales.dtype)
    sizes = prod(weight.shape[:-2]), *weight.shape[-2:]
    parts = stack(weight.data), stack(bias), stack(weight.scales), scale_format, stack(weight.zeros)
    more = stack(weight.mins), stack(weight.subscales), FORMATS[weight.format].kernel_table()
    return extension().Matrix(weight.format, *sizes, *parts, *weight.block, *more)
