"""One stack from experts that a quantiser stored differently, with no value changed."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import gcd

import torch

from moezoo.formats.panels import Integers
from moezoo.formats.weights import GROUP, Codes, MixedLayouts, quantized_format, round_up


def in_bytes(matrix: Codes) -> Codes:
    """int4 as int8. Published zero points are whole codes."""
    steps = quantized_format(matrix.format).zero_steps
    return replace(matrix, format="int8", zeros=_zeros(matrix) // steps)


def _zeros(matrix: Codes) -> torch.Tensor:
    format = quantized_format(matrix.format)
    assert isinstance(format, Integers)
    middle = format.zero_steps << format.code_bits - 1
    return torch.full_like(matrix.scales, middle, dtype=torch.uint8) if matrix.zeros is None else matrix.zeros


@dataclass(frozen=True)
class CommonForm:
    """The parts and the fineness that any of the matrices needs."""

    width: int
    scale_dtype: torch.dtype
    has_zeros: bool
    has_order: bool

    @staticmethod
    def of(matrices: Iterable[Codes | torch.Tensor]) -> "CommonForm":
        widths, dtypes, zeros, orders = [], set(), [], []
        for matrix in matrices:
            if not isinstance(matrix, Codes):
                raise MixedLayouts
            widths.append(matrix.block[1] if matrix.scales.shape[1] > 1 else 0)  # one scale fits any width
            dtypes.add(matrix.scales.dtype)
            zeros.append(matrix.zeros is not None)
            orders.append(matrix.order is not None)
        width = gcd(*widths) or round_up(matrix.shape[1], GROUP)
        return CommonForm(width, dtypes.pop() if len(dtypes) == 1 else torch.float32, any(zeros), any(orders))

    def fit(self, matrix: Codes | torch.Tensor) -> Codes:
        assert isinstance(matrix, Codes)
        cols = matrix.shape[1]
        matrix = matrix.in_blocks_of(self.width, 0, cols)
        return replace(
            matrix,
            scales=matrix.scales.to(self.scale_dtype),
            mins=None if matrix.mins is None else matrix.mins.to(self.scale_dtype),
            zeros=_zeros(matrix) if self.has_zeros else None,
            order=torch.arange(cols, dtype=torch.int32) if self.has_order and matrix.order is None else matrix.order,
        )
