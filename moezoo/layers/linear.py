"""Layers that hold a weight matrix, in any format."""

import torch
from torch import Tensor, nn

from moezoo import ops
from moezoo.formats import FLOAT_FORMATS, FORMATS, GROUP, Weight, dtype_name
from moezoo.formats.weights import PARTS
from moezoo.layers.base import Layer, parameter, random_parameter, scaled


class Matrix(Layer):
    """A weight [out, in], or a stack [count, out, in]. Floats are a parameter; quantised parts are buffers."""

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    mins: Tensor | None
    subscales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None

    def __init__(self, *shape: int, bias: bool = False, quantizable: bool = True) -> None:
        super().__init__()
        self.shape = shape
        self.quantizable = quantizable
        self.weight = random_parameter(*shape)
        self.register_parameter("bias", parameter(*shape[:-1]) if bias else None)
        for name in PARTS[1:]:
            self.register_buffer(name, None)
        self._format = "float32"
        self._block = 1, GROUP

    @property
    def format(self) -> str:
        return dtype_name(self.weight.dtype) if self.weight.is_floating_point() else self._format

    @property
    def stored(self) -> Weight:
        if self.weight.is_floating_point():
            return Weight.of(self.weight)
        parts = {name: self._buffers[name] for name in PARTS[1:]}
        return Weight(self._format, self.shape, self.weight, block=self._block, **parts)

    def store(self, weight: Weight) -> None:
        """Adopts the weight's tensors, without a copy."""
        del self.weight
        if weight.format in FLOAT_FORMATS:
            self.weight = weight.data if isinstance(weight.data, nn.Parameter) else nn.Parameter(weight.data)
        else:
            self.register_buffer("weight", weight.data)
        for name in PARTS[1:]:
            setattr(self, name, getattr(weight, name))
        self.shape = weight.shape
        self._format = weight.format
        self._block = weight.block

    def may_cast(self, tensor: Tensor, dtype: torch.dtype) -> bool:
        return self.quantizable and tensor is self.weight and dtype in FLOAT_FORMATS.values()

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {self.format}" + (", bias" if self.bias is not None else "")


class Linear(Matrix):
    only_multiplies = True  # so a fused op may use the weight in place of a call

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, count: int | None = None, quantizable: bool = True
    ) -> None:
        super().__init__(*(() if count is None else (count,)), outputs, inputs, bias=bias, quantizable=quantizable)

    @property
    def precise(self) -> bool:
        """Whether the kernels must keep more than 8 bits of the input."""
        return False

    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        """x [..., in] -> [..., out]. `index` picks the matrix of a stack."""
        return ops.linear(x, self, index, self.precise)


class Embedding(Matrix):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__(vocabulary, width)

    def forward(self, ids: Tensor) -> Tensor:
        """ids [...] -> [..., width]"""
        return ops.embedding(ids, self)


class Head(Linear):
    only_multiplies = False

    def __init__(self, width: int, vocabulary: int, scale: float = 1.0) -> None:
        super().__init__(width, vocabulary)
        self.scale = scale

    @property
    def precise(self) -> bool:
        """Rounding its input's outliers would add a tenth to int8's KL divergence. Narrower weights err far more."""
        return FORMATS[self.format].bits >= 8

    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        return super().forward(scaled(x, self.scale), index)  # the input is much smaller than the logits
