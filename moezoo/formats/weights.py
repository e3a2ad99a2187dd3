"""The one weight type: a matrix [out, in], or a stack of them, in any format.

`Codes` is a quantised matrix in plain rows: what loaders read and quantisers make. `Weight` is what a model holds,
laid out for the kernels (docs/kernels.md). Both are plain PyTorch, so every format works without compiled code.
"""

import mmap
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, gcd, prod

import numpy as np
import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

PANEL, GROUP, STRIP = 16, 32, 32  # as in csrc/kernels.h
FLOAT_FORMATS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PARTS = ("data", "scales", "zeros", "order")
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)
MIDDLE_CODE = {"int8": 128, "int4": 8}  # the zero of a symmetric format
ZERO_STEPS = {"int8": 1, "int4": 8}  # int4 zeros count in eighths of a code, which fits the data better


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised memory that starts a cache line. NumPy asks the OS for huge pages, which torch does not."""
    size = prod(shape) * dtype.itemsize
    memory = np.empty(size + 63, np.uint8)
    start = -memory.ctypes.data % 64
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def allocate_lasting(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Pages of its own. On the heap, weights would pin the holes that the quantiser's temporaries leave."""
    if prod(shape) * dtype.itemsize < 1 << 16:
        return allocate(shape, dtype)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@dataclass(frozen=True)
class Codes:
    """One quantised matrix. Its column i is the model's input `order[i]`."""

    format: str
    codes: Tensor  # uint8 [out, in]
    scales: Tensor  # one for each block; edge blocks may be partial
    block: tuple[int, int] = (1, GROUP)  # only fp8 shares a scale between rows
    zeros: Tensor | None = None  # uint8, shaped like the scales, in ZERO_STEPS
    order: Tensor | None = None

    def values(self) -> Tensor:
        """float32 [out, in], in the model's input order."""
        rows, cols = self.codes.shape
        width = min(self.block[1], cols)
        codes = rearrange(_pad_to(self.codes, 1, width), "out (block input) -> out block input", input=width)
        scales = self.scales.float()[torch.arange(rows, device=codes.device) // self.block[0], :, None]
        if self.format == "fp8":
            values = codes.view(torch.float8_e4m3fn).float() * scales
        elif self.format == "mxfp4":
            values = scales.new_tensor(FP4_VALUES)[codes.int()] * torch.exp2(scales - 127)
        elif self.zeros is None:
            values = (codes.float() - MIDDLE_CODE[self.format]) * scales
        else:
            values = (codes.float() - self.zeros[..., None] / ZERO_STEPS[self.format]) * scales
        values = values.flatten(1)[:, :cols]
        return values if self.order is None else values[:, self.order.argsort()]

    def take_rows(self, rows: Tensor) -> "Codes":
        """Blocks stay as tall as the choice of rows allows."""
        blocks = rows // self.block[0]
        height = gcd(self.block[0], *(blocks.diff().nonzero().flatten() + 1).tolist())
        zeros = None if self.zeros is None else self.zeros[rows]
        scales = self.scales[blocks[::height]]
        return replace(self, codes=self.codes[rows], scales=scales, zeros=zeros, block=(height, self.block[1]))

    def take_columns(self, span: slice) -> "Codes":
        """Stored columns, from the start of a group. The result has no order: the caller arranges the inputs."""
        width = self.block[1] if self.scales.shape[1] == 1 else gcd(self.block[1], span.start)
        blocks = torch.arange(span.start, span.stop, width) // self.block[1]
        zeros = None if self.zeros is None else self.zeros[:, blocks]
        return Codes(self.format, self.codes[:, span], self.scales[:, blocks], (self.block[0], width), zeros)

    def pack(self) -> "Weight":
        rows, cols = self.codes.shape
        width = _round_up(cols, GROUP) if self.block[1] >= cols else self.block[1]
        if width % GROUP:  # no kernel has so fine a group; the values stay exact
            return Weight.of(self.values().contiguous())
        if self.format == "fp8":
            scales = self.scales.float().contiguous()
            return Weight("fp8", (rows, cols), self.codes.contiguous(), scales, block=(self.block[0], width))
        codes = _pad_to(_pad_to(self.codes, 0, STRIP), 1, GROUP)
        if self.format != "int8":  # a byte holds inputs i and i + 4, so one shift gives the next quad
            eights = codes.contiguous().view(torch.int64)
            codes = (eights | eights >> 28).int()
        quads = codes.contiguous().view(torch.int32)  # moved four bytes at a time
        data, scales = _into_panels(quads).view(torch.uint8), _into_panels(self.scales)
        zeros = None if self.zeros is None else _into_panels(self.zeros)
        return Weight(self.format, (rows, cols), data, scales, zeros, self.order, (1, width))


@dataclass(frozen=True)
class Weight:
    format: str
    shape: tuple[int, ...]  # [out, in] or [count, out, in]; every part of a stack leads with `count`
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None
    block: tuple[int, int] = (1, GROUP)

    @staticmethod
    def of(values: Tensor) -> "Weight":
        """Float weights are used in place."""
        return Weight(dtype_name(values.dtype), tuple(values.shape), values)

    @staticmethod
    def stack(weights: Iterable["Weight"], count: int) -> "Weight":
        """Copies each matrix in as it arrives, so that only one is held beside the stack."""
        for index, weight in enumerate(weights):
            if index == 0:
                stack = weight.map(
                    lambda part: allocate_lasting((count, *part.shape), part.dtype), (count, *weight.shape)
                )
            if stack[index].layout != weight.layout:
                raise MixedLayouts
            for name, part in weight.parts.items():
                stack.parts[name][index] = part
        return stack

    @property
    def parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    @property
    def layout(self) -> tuple:
        return self.format, self.block, {name: (part.shape, part.dtype) for name, part in self.parts.items()}

    def map(self, change: Callable[[Tensor], Tensor], shape: tuple[int, ...]) -> "Weight":
        parts = {name: change(part) for name, part in self.parts.items()}
        return Weight(self.format, shape, block=self.block, **parts)

    def __getitem__(self, index: int) -> "Weight":
        return self.map(lambda part: part[index], self.shape[1:])

    def around_columns(self, span: slice) -> tuple["Weight", slice]:
        """A view of one packed matrix's whole scale groups around these stored columns, and their place in it."""
        assert self.scales is not None
        width, per_line = self.block[1], 4 if self.format == "int8" else 8
        start, stop = span.start - span.start % width, min(_round_up(span.stop, width), self.shape[1])
        groups, lines = slice(start // width, ceil(stop / width)), slice(start // per_line, ceil(stop / per_line))
        zeros = None if self.zeros is None else self.zeros[:, groups]
        view = replace(
            self,
            shape=(self.shape[0], stop - start),
            data=self.data[:, lines],
            scales=self.scales[:, groups],
            zeros=zeros,
        )
        return view, slice(span.start - start, span.stop - start)

    def dequantize(self) -> Tensor:
        """float32, in the logical shape."""
        if self.format in FLOAT_FORMATS:
            return self.data.float()
        if len(self.shape) == 3:
            return torch.stack([self[index].dequantize() for index in range(self.shape[0])])
        return self.unpack().values()

    def rows(self, ids: Tensor) -> Tensor:
        """ids [...] -> float32 [..., in]"""
        if self.format in FLOAT_FORMATS:
            return self.data[ids].float()
        return self.unpack(ids.flatten()).values().view(*ids.shape, self.shape[1])

    def unpack(self, rows: Tensor | None = None) -> Codes:
        """One quantised matrix, or some rows of it."""
        assert self.scales is not None
        if rows is None:
            if self.format == "fp8":
                return Codes("fp8", self.data, self.scales, self.block)
            rows = torch.arange(self.shape[0], device=self.data.device)
        if self.format == "fp8":
            return Codes("fp8", self.data[rows], self.scales[rows // self.block[0]], (1, self.block[1]))
        index = (rows // PANEL, slice(None), rows % PANEL)
        quads = self.data.view(torch.int32)[index].contiguous()
        if self.format != "int8":
            quads = (quads & 0x0F0F0F0F).long() | (quads >> 4 & 0x0F0F0F0F).long() << 32
        codes = quads.view(torch.uint8)
        zeros = None if self.zeros is None else self.zeros[index]
        return Codes(self.format, codes[:, : self.shape[1]], self.scales[index], self.block, zeros, self.order)


def part_layouts(format: str, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, tuple[tuple, tuple]]:
    """The shape and the possible types of each part that a `Weight` may have. Raises ValueError if there is no such."""
    if format in FLOAT_FORMATS:
        return {"data": (shape, (FLOAT_FORMATS[format],))}
    (*stack, rows, cols), (height, width), byte = shape, block, (torch.uint8,)
    if not all(type(size) is int and 0 < size <= 1 << 30 for size in block) or width % GROUP:
        raise ValueError(f"scales cannot cover blocks of {block}")
    if format == "fp8":
        return {"data": (shape, byte), "scales": ((*stack, ceil(rows / height), ceil(cols / width)), (torch.float32,))}
    if format not in ("int8", "int4", "mxfp4") or height != 1:
        raise ValueError(f"there is no format {format!r} with blocks of {block}")
    panels, lines = _round_up(rows, STRIP) // PANEL, _round_up(cols, GROUP) // (4 if format == "int8" else 8)
    data, grid = ((*stack, panels, lines, 4 * PANEL), byte), (*stack, panels, ceil(cols / width), PANEL)
    if format == "mxfp4":
        return {"data": data, "scales": (grid, byte)}
    order = (*stack, cols), (torch.int32,)
    return {"data": data, "scales": (grid, tuple(FLOAT_FORMATS.values())), "zeros": (grid, byte), "order": order}


class MixedLayouts(ValueError):
    """The matrices of one stack differ in format."""


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _pad_to(matrix: Tensor, axis: int, multiple: int) -> Tensor:
    missing = -matrix.shape[axis] % multiple
    return pad(matrix, (0, missing, 0, 0) if axis else (0, 0, 0, missing)) if missing else matrix


def _into_panels(matrix: Tensor) -> Tensor:
    panels = rearrange(_pad_to(matrix, 0, STRIP), "(panel row) item -> panel item row", row=PANEL)
    return panels.clone(memory_format=torch.contiguous_format)
