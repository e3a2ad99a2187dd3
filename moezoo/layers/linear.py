"""Layers that hold a weight matrix, in any format."""

from math import inf, prod
from typing import Any

import torch
from torch import Tensor, nn

from moezoo import ops
from moezoo.formats import FLOAT_FORMATS, FORMATS, GROUP, Weight, dtype_name
from moezoo.formats.editing import with_values
from moezoo.formats.quantize import NotFinite
from moezoo.formats.unpacked import Unpacked
from moezoo.formats.weights import PARTS
from moezoo.layers.base import Layer, parameter, random_parameter, scaled
from moezoo.ops.marks import computes


class Matrix(Layer):
    """A weight [out, in], or a stack [count, out, in]. Floats are a parameter; quantised parts are buffers.

    A quantised `weight` reads as its values, and cannot be written to: see `assign`.
    """

    weight: Tensor
    bias: Tensor | None
    scales: Tensor | None
    mins: Tensor | None
    subscales: Tensor | None
    zeros: Tensor | None
    order: Tensor | None
    is_edited = False  # since it was loaded
    is_merged = False  # with an adapter, since it was loaded
    is_widened = False  # it is a quantised matrix plus an update, which quantising it again would round away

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

    def __getattr__(self, name: str) -> Any:
        value: Any = super().__getattr__(name)
        return Unpacked.of(self.stored) if name == "weight" and not value.is_floating_point() else value

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight" or not isinstance(value, Unpacked):
            super().__setattr__(name, value)
        elif value.weight is None or value.weight.data is not self.raw:
            self.store(value.weight or Weight.of(value.read()))

    @property
    def raw(self) -> Tensor:
        """`weight` as it is held: floats, or packed bytes."""
        packed = self._buffers.get("weight")
        return self.weight if packed is None else packed

    @property
    def format(self) -> str:
        return dtype_name(self.raw.dtype) if self.raw.is_floating_point() else self._format

    @property
    def stored(self) -> Weight:
        if self.raw.is_floating_point():
            return Weight.of(self.raw)
        parts = {name: self._buffers[name] for name in PARTS[1:]}
        return Weight(self._format, self.shape, self.raw, block=self._block, **parts)

    def dequantize(self) -> Tensor:
        """A copy of the values: float32 [out, in], or [expert, out, in]."""
        values = self.stored.dequantize().detach()
        return values.clone() if self.raw.dtype == torch.float32 else values

    def assign(self, values: Tensor) -> None:
        """Stores new values in the layer's own format."""
        if not isinstance(values, Tensor) or values.shape != self.shape or not values.is_floating_point():
            found = f"{values.dtype} {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(f"assign needs floats of shape {list(self.shape)}, not {found}")
        old = self.stored
        try:
            new = with_values(old, values.detach().float())
        except (NotFinite, OverflowError) as error:
            raise ValueError(f"{old.format} cannot hold this matrix: {error}") from None
        self.is_edited = True
        if new.layout != old.layout:
            self.store(new)
            return
        for name, part in old.parts.items():  # in place, so that a tied head follows
            part.detach().copy_(new.parts[name])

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
        return self.quantizable and tensor is self.raw and dtype in FLOAT_FORMATS.values()

    def extra_repr(self) -> str:
        return f"{' x '.join(map(str, self.shape))}, {self.format}" + (", bias" if self.bias is not None else "")


class Linear(nn.Linear, Matrix):
    """It is an `nn.Linear` so that PEFT finds it."""

    bias: Tensor | None  # type: ignore[assignment]
    compute_dtype = torch.float32  # PEFT gives its adapters this type
    extra_repr = Matrix.extra_repr

    def __init__(
        self, inputs: int, outputs: int, *, bias: bool = False, count: int | None = None, quantizable: bool = True
    ) -> None:
        Matrix.__init__(self, *(() if count is None else (count,)), outputs, inputs, bias=bias, quantizable=quantizable)

    @property
    def in_features(self) -> int:  # type: ignore[override]
        """Of all the matrices of a stack together."""
        return prod(self.shape[:-2]) * self.shape[-1]

    @property
    def out_features(self) -> int:  # type: ignore[override]
        return prod(self.shape[:-1])

    @property
    def precise(self) -> bool:
        """Whether the kernels must keep more than 8 bits of the input."""
        return False

    @computes("product")
    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        """x [..., in] -> [..., out]. `index` picks the matrix of a stack."""
        return ops.linear(x, self, index, self.precise)

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        """Of a stack: x [token, 1 or top_k, in], ids [token, top_k] -> [token, top_k, out]"""
        return ops.routed_linear(x, ids, self.stored, self.bias)


def vocabulary_of(table: Any) -> int:
    """Of an embedding table or a head. A rank holds only some of the rows."""
    return getattr(table, "vocabulary", None) or table.shape[0]


class Embedding(Matrix):
    def __init__(self, vocabulary: int, width: int, scale: float = 1.0) -> None:
        super().__init__(vocabulary, width)
        self.scale = scale  # unlike the decoder's `input_scale`, it leaves a caller's inputs_embeds alone

    @ops.replayable
    def forward(self, ids: Tensor) -> Tensor:
        """ids [...] -> [..., width]"""
        return scaled(ops.embedding(ids, self), self.scale)


class Head(Linear):
    def __init__(self, width: int, vocabulary: int, scale: float = 1.0, cap: float | None = None) -> None:
        super().__init__(width, vocabulary)
        if cap is not None and not 0 < cap < inf:
            raise ValueError(f"the cap on the logits must be positive and finite, not {cap}")
        self.scale = scale
        self.cap = cap

    @property
    def precise(self) -> bool:
        """Rounding its input's outliers would add a tenth to int8's KL divergence. Narrower weights err far more."""
        return FORMATS[self.format].bits >= 8

    @computes("head")
    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        return self.capped(super().forward(scaled(x, self.scale), index))  # the input is much smaller than the logits

    def capped(self, logits: Tensor) -> Tensor:
        """cap * tanh(logits / cap), where tanh(x) = 2 * sigmoid(2 * x) - 1"""
        return logits if self.cap is None else ops.sigmoid(logits * (2 / self.cap)) * (2 * self.cap) - self.cap
