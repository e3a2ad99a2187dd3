"""The layout that the integer formats and mxfp4 share: panels of 16 rows, so that a vector lane is one output row.

Data is uint8 [panel, line, 16 rows x 4 bytes]; scales and zeros are [panel, group, 16 rows]. See docs/format.md.
"""

from dataclasses import replace
from math import ceil

import torch
from einops import rearrange
from torch import Tensor

from moezoo.formats import native
from moezoo.formats.floats import FLOAT_FORMATS
from moezoo.formats.weights import GROUP, Codes, PartLayout, Quantized, Weight, allocate, check_block, pad_to, round_up

PANEL = 16  # as in csrc/kernels.h
STRIP = 32  # as in csrc/kernels.h


class Panels(Quantized):
    code_bits: int  # 4 or 8
    scale_dtypes: tuple[torch.dtype, ...]

    @property
    def line_codes(self) -> int:
        """How many of a row's codes one line holds."""
        return 32 // self.code_bits

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        check_block(block)
        if block[0] != 1:
            raise ValueError(f"{self.name} cannot share a scale between rows")
        *stack, rows, cols = shape
        panels = round_up(rows, STRIP) // PANEL
        lines = round_up(cols, GROUP) // self.line_codes
        return {
            "data": PartLayout((*stack, panels, lines, 4 * PANEL), (torch.uint8,)),
            "scales": PartLayout((*stack, panels, ceil(cols / block[1]), PANEL), self.scale_dtypes),
        }

    def pack(self, matrix: Codes) -> Weight:
        scales = _into_panels(matrix.scales)
        zeros = None if matrix.zeros is None else _into_panels(matrix.zeros)
        block = 1, matrix.block[1]
        if matrix.codes.is_cpu and (ops := native.packing_ops()):
            data = allocate(self.part_layouts(matrix.shape, block)["data"].shape, torch.uint8)
            ops.pack(native.as_array(matrix.codes), self.code_bits, matrix.paired, data.numpy())
        else:
            data = self.pack_codes(matrix.unpaired())
        return Weight(self.name, matrix.shape, data, scales, zeros, matrix.order, block)

    def pack_codes(self, codes: Tensor) -> Tensor:
        codes = pad_to(pad_to(codes, 0, STRIP), 1, GROUP)
        if self.code_bits == 4:  # a byte holds inputs i and i + 4, so one shift gives the next quad
            eights = codes.contiguous().view(torch.int64)
            codes = (eights | eights >> 28).int()
        quads = codes.contiguous().view(torch.int32)  # moved four bytes at a time
        return _into_panels(quads).view(torch.uint8)

    def unpack(self, weight: Weight, rows: Tensor | None) -> Codes:
        assert weight.scales is not None
        if rows is None:
            rows = torch.arange(weight.shape[0], device=weight.data.device)
        index = (rows // PANEL, slice(None), rows % PANEL)
        quads = weight.data.view(torch.int32)[index].contiguous()
        if self.code_bits == 4:
            quads = (quads & 0x0F0F0F0F).long() | (quads >> 4 & 0x0F0F0F0F).long() << 32
        codes = quads.view(torch.uint8)[:, : weight.shape[1]]
        zeros = None if weight.zeros is None else weight.zeros[index]
        return Codes(self.name, codes, weight.scales[index], weight.block, zeros, weight.order)

    def around_columns(self, weight: Weight, span: slice) -> tuple[Weight, slice]:
        assert weight.scales is not None
        width = weight.block[1]
        start = span.start - span.start % width
        stop = min(round_up(span.stop, width), weight.shape[1])
        groups = slice(start // width, ceil(stop / width))
        lines = slice(start // self.line_codes, ceil(stop / self.line_codes))
        view = replace(
            weight,
            shape=(weight.shape[0], stop - start),
            data=weight.data[:, lines],
            scales=weight.scales[:, groups],
            zeros=None if weight.zeros is None else weight.zeros[:, groups],
        )
        return view, slice(span.start - start, span.stop - start)


class Integers(Panels):
    """A value is (code - zero) * scale. Without stored zeros, the zero is the middle code."""

    scale_dtypes = tuple(FLOAT_FORMATS.values())

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        parts = super().part_layouts(shape, block)
        return parts | {
            "zeros": PartLayout(parts["scales"].shape, (torch.uint8,)),
            "order": PartLayout((*shape[:-2], shape[-1]), (torch.int32,)),
        }

    def decode(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        zero = 1 << (self.code_bits - 1) if zeros is None else zeros / self.zero_steps
        return (codes.float() - zero) * scales


def _into_panels(matrix: Tensor) -> Tensor:
    panels = rearrange(pad_to(matrix, 0, STRIP), "(panel row) item -> panel item row", row=PANEL)
    return panels.clone(memory_format=torch.contiguous_format)
