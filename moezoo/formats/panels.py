"""The layout that all quantised formats but fp8 share: panels of 16 rows, so that a vector lane is one output row.

Data is uint8 [panel, line, 16 rows x 4 bytes]; the other parts are [panel, item, 16 rows]. See docs/format.md.
"""

from dataclasses import replace
from math import ceil
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from moezoo.formats import native
from moezoo.formats.floats import FLOAT_FORMATS
from moezoo.formats.weights import (
    GROUP,
    Blocks,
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
TRIALS = (0.0, -0.25, 0.25)  # of a step. With nine, the squared error is 15% less than with one; with hundreds, 20%


class Panels(Quantized):
    code_bits: int  # a group of a panel takes as many lines
    scale_dtypes: tuple[torch.dtype, ...]
    has_mins = False

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        check_block(block)
        if block[0] != 1:
            raise ValueError(f"{self.name} cannot share a scale between rows")
        *stack, rows, cols = shape
        panels = round_up(rows, STRIP) // PANEL
        lines = ceil(cols / GROUP) * self.code_bits
        parts = {
            "data": PartLayout((*stack, panels, lines, 4 * PANEL), (torch.uint8,)),
            "scales": PartLayout((*stack, panels, ceil(cols / block[1]), PANEL), self.scale_dtypes),
        }
        if self.has_mins:
            parts["mins"] = parts["scales"]
        if self.subscale_bytes:
            items = ceil(cols / GROUP) * self.subscale_bytes
            parts["subscales"] = PartLayout((*stack, panels, items, PANEL), (torch.uint8,))
        return parts

    def pack(self, matrix: Codes) -> Weight:
        parts = {name: into_panels(part) for name, part in _factors(matrix).items()}
        block = 1, matrix.block[1]
        if matrix.codes.is_cpu and self.code_bits in (4, 8) and (ops := native.packing_ops()):
            data = allocate(self.part_layouts(matrix.shape, block)["data"].shape, torch.uint8)
            ops.pack(native.as_array(matrix.codes), self.code_bits, matrix.paired, data.numpy())
        else:
            data = self.pack_codes(matrix.unpaired())
        return Weight(self.name, matrix.shape, data, order=matrix.order, block=block, **parts)

    def pack_codes(self, codes: Tensor) -> Tensor:
        codes = pad_to(pad_to(codes, 0, STRIP), 1, GROUP)
        return into_panels(self.to_words(codes.contiguous())).view(torch.uint8)

    def to_words(self, codes: Tensor) -> Tensor:
        """uint8 [row, whole groups of inputs] -> int32 [row, line]"""
        quads = codes.view(torch.int32)
        if self.code_bits == 8:
            return quads
        lines = []
        for start, width in planes(self.code_bits):
            turns = (quads >> start & _plane_mask(width)).view(len(codes), -1, width, 8 // width)
            lines.append((turns << _shifts(width, codes)).sum(-1, dtype=torch.int32))
        return torch.cat(lines, -1).flatten(1)

    def from_words(self, words: Tensor) -> Tensor:
        if self.code_bits == 8:
            return words.view(torch.uint8)
        groups = words.view(len(words), -1, self.code_bits, 1)
        quads = [
            (groups[:, :, start : start + width] >> _shifts(width, words) & _plane_mask(width)).flatten(1) << start
            for start, width in planes(self.code_bits)
        ]
        return sum(quads[1:], quads[0]).view(torch.uint8)

    def unpack(self, weight: Weight, rows: Tensor | None) -> Codes:
        if rows is None:
            rows = torch.arange(weight.shape[0], device=weight.data.device)
        index = (rows // PANEL, slice(None), rows % PANEL)
        codes = self.from_words(weight.data.view(torch.int32)[index].contiguous())[:, : weight.shape[1]]
        parts: dict[str, Any] = {name: part[index] for name, part in _factors(weight).items()}
        return Codes(self.name, codes, block=weight.block, order=weight.order, **parts)

    def row_parts(self, weight: Weight, span: slice) -> dict[str, Tensor] | None:
        if span.start % STRIP or (span.stop % STRIP and span.stop < weight.shape[-2]):
            return None
        panels = slice(span.start // PANEL, round_up(span.stop, STRIP) // PANEL)
        return {name: part[..., panels, :, :] for name, part in (_factors(weight) | {"data": weight.data}).items()}

    def around_columns(self, weight: Weight, span: slice) -> tuple[Weight, slice]:
        width = weight.block[1]
        start = span.start - span.start % width
        stop = min(round_up(span.stop, width), weight.shape[1])
        first = self.part_layouts((weight.shape[0], start), weight.block)
        last = self.part_layouts((weight.shape[0], stop), weight.block)
        parts: dict[str, Any] = {
            name: part[:, first[name].shape[1] : last[name].shape[1]]
            for name, part in (_factors(weight) | {"data": weight.data}).items()
        }
        view = replace(weight, shape=(weight.shape[0], stop - start), **parts)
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

    def decode(self, blocks: Blocks) -> Tensor:
        dtype = blocks.scales.dtype
        zero = blocks.zeros.to(dtype) / self.zero_steps if blocks.zeros.numel() else 1 << (self.code_bits - 1)
        return (blocks.codes.to(dtype) - zero) * blocks.scales


class Narrow(Integers, Quantizer):
    """Too few codes to waste any, so our quantiser gives each group a zero, which may lie between two codes."""

    requantizable = False
    outside_feed_forward = "int8"
    overhang: float  # of a step, at each end of a group's range: the two extremes lose less than the rest gain

    def quantize_groups(self, groups: Tensor) -> tuple[Tensor, ...]:
        """Even levels across the group's range. Of three widths and three shifts, the pair with the least error.

        Values are rounded to 1/256 of a step, so every sum is exact, and every CPU gives the same codes.
        """
        top = (1 << self.code_bits) - 1
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        widths = [((high - low) / (top + 2 * (self.overhang + trial))).clamp(min=1e-30).bfloat16() for trial in TRIALS]
        best: list[Tensor] = []
        for scales in widths:
            steps = (groups / scales.float() * 256).round_() / 256
            centred = top / 2 - (high + low) / 2 / scales.float()
            ratio = scales.float() / widths[0].float()
            for shift in TRIALS:
                zeros = ((centred + shift) * self.zero_steps).round().clamp(0, top * self.zero_steps)
                levels = steps + zeros / self.zero_steps
                codes = levels.round().clamp_(0, top)
                error = (levels - codes).square_().sum(-1, keepdim=True) * ratio * ratio
                trial = [error, codes, scales, zeros]
                best = (
                    [new.where(error < best[0], old) for new, old in zip(trial, best, strict=True)] if best else trial
                )
        _, codes, scales, zeros = best
        return codes.to(torch.uint8), scales[..., 0], zeros[..., 0].to(torch.uint8)

    def could_be_ours(self, weight: Weight) -> bool:
        """Only our quantiser puts zero points between the codes."""
        zeros = weight.zeros
        return super().could_be_ours(weight) and zeros is not None and bool((zeros % self.zero_steps).any())


def planes(code_bits: int) -> list[tuple[int, int]]:
    """(first bit, width) of the parts into which a code is cut. A plane takes as many lines as it is wide.

    A quad is four consecutive inputs. A line's four bytes hold several quads in turn, so a shift gives the next.
    """
    return [(code_bits & -2 * width, width) for width in (8, 4, 2, 1) if code_bits & width]


def _plane_mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)


def _shifts(width: int, beside: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.int32, device=beside.device)


def _factors(matrix: Codes | Weight) -> dict[str, Tensor]:
    parts = {name: getattr(matrix, name) for name in ("scales", "mins", "subscales", "zeros")}
    return {name: part for name, part in parts.items() if part is not None}


def into_panels(matrix: Tensor) -> Tensor:
    panels = rearrange(pad_to(matrix, 0, STRIP), "(panel row) item -> panel item row", row=PANEL)
    return panels.clone(memory_format=torch.contiguous_format)
