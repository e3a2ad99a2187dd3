"""Layers that hold a weight matrix, in any format."""

from typing import Any

import torch
from einops import einsum, rearrange
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from moezoo.formats import FLOAT_FORMATS, GROUP, Weight, dtype_name
from moezoo.layers.base import Layer, parameter, random_parameter
from moezoo.ops.native import Handle, handle

TENSOR_NAMES = {"data": "weight", "scales": "scales", "zeros": "zeros", "order": "order"}


class Matrix(Layer):
    """A weight [out, in], or a stack [count, out, in]. Floats are a parameter; quantised parts are buffers."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None

    def __init__(self, *shape: int, bias: bool = False, quantizable: bool = True) -> None:
        super().__init__()
        self.shape, self.quantizable = shape, quantizable
        self.weight = random_parameter(*shape)
        self.register_parameter("bias", parameter(*shape[:-1]) if bias else None)
        for name in ("scales", "zeros", "order"):
            self.register_buffer(name, None)
        self._format, self._block = "float32", (1, GROUP)
        self._handle: tuple[Any, Handle] = (None, None)

    @property
    def format(self) -> str:
        return dtype_name(self.weight.dtype) if self.weight.is_floating_point() else self._format

    @property
    def stored(self) -> Weight:
        if self.weight.is_floating_point():
            return Weight.of(self.weight)
        return Weight(self._format, self.shape, self.weight, self.scales, self.zeros, self.order, self._block)

    def store(self, weight: Weight) -> None:
        """Adopts the weight's tensors, without a copy."""
        del self.weight
        if weight.format in FLOAT_FORMATS:
            self.weight = weight.data if isinstance(weight.data, nn.Parameter) else nn.Parameter(weight.data)
        else:
            self.register_buffer("weight", weight.data)
        self.scales, self.zeros, self.order = weight.scales, weight.zeros, weight.order
        self.shape, self._format, self._block, self._handle = weight.shape, weight.format, weight.block, (None, None)

    def handle(self) -> Handle:
        """The weight as the kernels take it, made again whenever a tensor has been replaced."""
        tensors = (*self._parameters.values(), *self._buffers.values())
        addresses = [(tensor.data_ptr(), tensor.stride()) for tensor in tensors if tensor is not None]
        if addresses != self._handle[0]:
            for tensor in self._parameters.values():
                if tensor is not None and not tensor.is_contiguous():
                    tensor.data = tensor.data.contiguous()
                    return self.handle()
            self._handle = addresses, handle(self.stored, self.bias)
        return self._handle[1]

    def may_cast(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return self.quantizable and tensor is self.weight and dtype in FLOAT_FORMATS.values()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_handle": (None, None)}

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {self.format}" + (", bias" if self.bias is not None else "")


class Linear(Matrix):
    precise = False  # whether the kernels must keep more than 8 bits of the input

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, count: int | None = None, quantizable: bool = True
    ) -> None:
        super().__init__(*(() if count is None else (count,)), outputs, inputs, bias=bias, quantizable=quantizable)

    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        """x [..., in] -> [..., out]. `index` picks the matrix of a stack."""
        if kernels := self.native(x):
            if (order := self._buffers["order"]) is not None:
                x = x[..., order if index is None else order[index]]
            return kernels.linear(x, self.handle(), index or 0, self.precise)
        if self.format != "float32" and torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad):
            # Otherwise autograd would keep a float32 copy of every matrix until the backward pass.
            return checkpoint(self._product, x, index, use_reentrant=False, preserve_rng_state=False)
        return self._product(x, index)

    def _product(self, x: Tensor, index: int | None) -> Tensor:
        if index is None:
            return linear(x, self.stored.dequantize(), self.bias)
        return linear(x, self.stored[index].dequantize(), None if self.bias is None else self.bias[index])

    def per_head(self, x: Tensor, start: int, stop: int, *, transposed: bool = False) -> Tensor:
        """Each head owns an equal share of the rows, and uses rows start to stop of its share. There is no bias.

        x [..., head, in] -> [..., head, stop - start], or the reverse if `transposed`.
        """
        if self.order is None and self.bias is None and (kernels := self.native(x)):
            return kernels.head_linear(x, self.handle(), start, stop, transposed)
        weight = rearrange(self.stored.dequantize(), "(head row) col -> head row col", head=x.shape[-2])[:, start:stop]
        if transposed:
            return einsum(x, weight, "... head row, head row col -> ... head col")
        return einsum(x, weight, "... head col, head row col -> ... head row")


class Embedding(Matrix):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)

    def forward(self, ids: Tensor) -> Tensor:
        """ids [...] -> [..., width]"""
        if ids.numel() == 1 and self.order is None and (kernels := self.native(ids)):
            return kernels.row(self.handle(), int(ids), ids.shape)
        return self.stored.rows(ids)


class Head(Linear):
    precise = True  # its input has outliers: rounding it would add a tenth to int8's KL divergence

    def __init__(self, width: int, vocabulary: int, scale: float = 1.0) -> None:
        super().__init__(width, vocabulary)
        self.scale = scale

    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        return super().forward(scaled(x, self.scale), index)  # the input is much smaller than the logits


def scaled(x: Any, scale: float) -> Any:
    return x if scale == 1 else x * scale
