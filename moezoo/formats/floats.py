"""float32, bfloat16 and float16: plain rows, used where they lie."""

import torch
from torch import Tensor

from moezoo.formats.weights import Format, PartLayout, Weight, dtype_name, register


class Float(Format):
    def __init__(self, dtype: torch.dtype, *, narrow_range: bool = False) -> None:
        self.name = dtype_name(dtype)
        self.bits = 8 * dtype.itemsize
        self.dtype = dtype
        self.narrow_range = narrow_range  # a real model's weights may not fit

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        return {"data": PartLayout(shape, (self.dtype,))}

    def cast(self, values: Tensor) -> Weight:
        cast = values.to(self.dtype)
        if self.narrow_range and values.dtype != self.dtype and cast.isinf().any():
            raise OverflowError(f"values too large for dtype {self.name}; use bfloat16 or float32")
        return Weight.of(cast.contiguous())

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        return weight.data.to(dtype)

    def row_parts(self, weight: Weight, span: slice) -> dict[str, Tensor] | None:
        """A parameter is made contiguous at its first use, so a stack would be copied after all."""
        return {"data": weight.data[span]} if len(weight.shape) == 2 else None

    def rows(self, weight: Weight, ids: Tensor) -> Tensor:
        return weight.data[ids].float()

    def take_rows(self, weight: Weight, rows: Tensor | None) -> Tensor:
        return weight.data if rows is None else weight.data[rows]


FLOATS = {
    format.name: register(format)
    for format in (Float(torch.float32), Float(torch.bfloat16), Float(torch.float16, narrow_range=True))
}
FLOAT_FORMATS = {name: format.dtype for name, format in FLOATS.items()}
