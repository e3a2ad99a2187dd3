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
from moezoo.formats.weights import (
    GROUP,
    Codes,
    PartLayout,
    Quantized,
    Quantizer,
    Weight,
    allocate,
    check_block,
    pad_to,
    round_up,
)

PANEL = 16  # as in csrc/kernels.h
STRIP = 32  # as in csrc/kernels.h
OVERHANG = 0.2  # of a step, at each end: the least squared error on Granite's weights in int4


class Panels(Quantized):
    code_bits: int  # a group of a panel takes as many lines
    scale_dtypes: tuple[torch.dtype, ...]

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        check_block(block)
        if block[0] != 1:
            raise ValueError(f"{self.name} cannot share a scale between rows")
        *stack, rows, cols = shape
        panels = round_up(rows, STRIP) // PANEL
        lines = ceil(cols / GROUP) * self.code_bits
        return {
            "data": PartLayout((*stack, panels, lines, 4 * PANEL), (torch.uint8,)),
            "scales": PartLayout((*stack, panels, ceil(cols / block[1]), PANEL), self.scale_dtypes),
        }

    def pack(self, matrix: Codes) -> Weight:
        scales = _into_panels(matrix.scales)
        zeros = None if matrix.zeros is None else _into_panels(matrix.zeros)
        block = 1, matrix.block[1]
        if matrix.codes.is_cpu and self.code_bits in (4, 8) and (ops := native.packing_ops()):
            data = allocate(self.part_layouts(matrix.shape, block)["data"].shape, torch.uint8)
            ops.pack(native.as_array(matrix.codes), self.code_bits, matrix.paired, data.numpy())
        else:
            data = self.pack_codes(matrix.unpaired())
        return Weight(self.name, matrix.shape, data, scales, zeros, matrix.order, block)

    def pack_codes(self, codes: Tensor) -> Tensor:
        codes = pad_to(pad_to(codes, 0, STRIP), 1, GROUP)
        return _into_panels(self.to_words(codes.contiguous())).view(torch.uint8)

    def to_words(self, codes: Tensor) -> Tensor:
        """uint8 [row, whole groups of inputs] -> int32 [row, line]"""
        return codes.view(torch.int32) if self.code_bits == 8 else join_nibbles(codes)

    def from_words(self, words: Tensor) -> Tensor:
        return words.view(torch.uint8) if self.code_bits == 8 else split_nibbles(words)

    def unpack(self, weight: Weight, rows: Tensor | None) -> Codes:
        assert weight.scales is not None
        if rows is None:
            rows = torch.arange(weight.shape[0], device=weight.data.device)
        index = (rows // PANEL, slice(None), rows % PANEL)
        codes = self.from_words(weight.data.view(torch.int32)[index].contiguous())[:, : weight.shape[1]]
        zeros = None if weight.zeros is None else weight.zeros[index]
        return Codes(self.name, codes, weight.scales[index], weight.block, zeros, weight.order)

    def around_columns(self, weight: Weight, span: slice) -> tuple[Weight, slice]:
        assert weight.scales is not None
        width = weight.block[1]
        start = span.start - span.start % width
        stop = min(round_up(span.stop, width), weight.shape[1])
        groups = slice(start // width, ceil(stop / width))
        lines = slice(start // GROUP * self.code_bits, ceil(stop / GROUP) * self.code_bits)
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


class Narrow(Integers, Quantizer):
    """Too few codes to waste any, so our quantiser gives each group a zero, which may lie between two codes."""

    requantizable = False
    outside_feed_forward = "int8"

    def quantize_groups(self, groups: Tensor) -> tuple[Tensor, ...]:
        """Even levels across the group's range, drawn in a little: the two extremes lose less than the rest gain.

        There is no sum here, so every CPU and thread count gives the same codes.
        """
        top = (1 << self.code_bits) - 1
        low = groups.amin(-1).clamp(max=0)
        high = groups.amax(-1).clamp(min=0)
        scales = ((high - low) / (top + 2 * OVERHANG)).clamp(min=1e-30).bfloat16()
        steps = self.zero_steps
        zeros = ((top / 2 - (high + low) / 2 / scales.float()) * steps).round().clamp(0, top * steps)
        codes = (groups / scales.float()[..., None]).add_(zeros[..., None] / steps).round_().clamp_(0, top)
        return codes.to(torch.uint8), scales, zeros.to(torch.uint8)

    def could_be_ours(self, weight: Weight) -> bool:
        """Only our quantiser puts zero points between the codes."""
        zeros = weight.zeros
        return super().could_be_ours(weight) and zeros is not None and bool((zeros % self.zero_steps).any())


def join_nibbles(codes: Tensor) -> Tensor:
    """uint8 [row, input] -> int32 [row, input / 8]. A byte holds inputs i and i + 4, so a shift gives the next quad."""
    eights = codes.view(torch.int64)
    return (eights | eights >> 28).int()


def split_nibbles(words: Tensor) -> Tensor:
    return ((words & 0x0F0F0F0F).long() | (words >> 4 & 0x0F0F0F0F).long() << 32).view(torch.uint8)


def _into_panels(matrix: Tensor) -> Tensor:
    panels = rearrange(pad_to(matrix, 0, STRIP), "(panel row) item -> panel item row", row=PANEL)
    return panels.clone(memory_format=torch.contiguous_format)
