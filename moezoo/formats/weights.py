"""The one weight type: a matrix [out, in], or a stack of them, in any format.

`Codes` is a quantised matrix in plain rows: what loaders read and quantisers make. `Weight` is what a model holds,
laid out for the kernels (docs/kernels.md). Both are plain PyTorch, so every format works without compiled code.
Each names its `Format`, which holds all that differs between formats.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil, gcd, prod
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 32  # as in csrc/kernels.h
OPTIONAL_PARTS = ("zeros", "order")
PARTS = ("data", "scales", "mins", "subscales", *OPTIONAL_PARTS)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def allocate(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Uninitialised memory that starts a cache line. NumPy asks the OS for huge pages, which torch does not."""
    size = prod(shape) * dtype.itemsize
    memory = np.empty(size + 63, np.uint8)
    start = -memory.ctypes.data % 64
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def allocate_lasting(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Pages of its own. On the heap, weights would pin the holes that the quantiser's temporaries leave.

    All threads fault the pages in at once, which is faster than meeting them one at a time.
    """
    if prod(shape) * dtype.itemsize < 1 << 16:
        return allocate(shape, dtype)
    memory = mmap.mmap(-1, prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # not every system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape).zero_()


class Blocks(NamedTuple):
    """A matrix, cut into the blocks that share a scale. A part that it lacks has no elements."""

    codes: Tensor  # uint8 [out, block, input]
    scales: Tensor  # [out, block, 1], in the type that the values are to have
    mins: Tensor  # likewise
    zeros: Tensor  # uint8 [out, block, 1]
    subscales: Tensor  # uint8 [out, block, byte]


@dataclass(frozen=True)
class Codes:
    """One quantised matrix. Its column i is the model's input `order[i]`."""

    format: str
    codes: Tensor  # uint8 [out, in]
    scales: Tensor  # one for each block; edge blocks may be partial
    block: tuple[int, int] = (1, GROUP)  # the rows and the inputs that share a scale
    zeros: Tensor | None = None  # uint8, shaped like the scales, in the format's `zero_steps`
    order: Tensor | None = None
    paired: bool = False  # `codes` is [out, in / 2], with the first of two 4-bit codes in a byte's low half
    mins: Tensor | None = None  # like the scales
    subscales: Tensor | None = None  # uint8 [out, the format's `subscale_bytes` for each group]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.codes.shape[1] * (2 if self.paired else 1)

    def unpaired(self) -> Tensor:
        """uint8 [out, in]"""
        return split_pairs(self.codes) if self.paired else self.codes

    def values(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """[out, in], in the model's input order."""
        rows, cols = self.shape
        format = quantized_format(self.format)
        width = min(self.block[1], round_up(cols, GROUP))

        def cut(part: Tensor | None, size: int) -> Tensor:
            return self.codes[:0] if part is None else pad_to(part, 1, size).unflatten(1, (-1, size))

        scales = self.scales.to(dtype)[torch.arange(rows, device=self.codes.device) // self.block[0]]
        subscales = cut(self.subscales, width // GROUP * format.subscale_bytes)
        blocks = Blocks(
            cut(self.unpaired(), width), cut(scales, 1), cut(self.mins, 1).to(dtype), cut(self.zeros, 1), subscales
        )
        values = format.decode(blocks).flatten(1)[:, :cols]
        return values if self.order is None else values[:, self.order.argsort()]

    def take_rows(self, rows: Tensor) -> "Codes":
        """Blocks stay as tall as the choice of rows allows."""
        blocks = rows // self.block[0]
        height = gcd(self.block[0], *(blocks.diff().nonzero().flatten() + 1).tolist())
        by_row = {name: getattr(self, name) for name in ("codes", "zeros", "mins", "subscales")}
        taken = {name: part[rows] for name, part in by_row.items() if part is not None}
        return replace(self, scales=self.scales[blocks[::height]], block=(height, self.block[1]), **taken)

    def take_columns(self, span: slice) -> "Codes":
        """Stored columns, from the start of a group. The result has no order: the caller arranges the inputs."""
        width = self.block[1] if self.scales.shape[1] == 1 else gcd(self.block[1], span.start)
        narrow = self.in_blocks_of(width, span.start, span.stop)
        size = quantized_format(self.format).subscale_bytes
        groups = slice(span.start // GROUP * size, ceil(span.stop / GROUP) * size)
        subscales = None if self.subscales is None else self.subscales[:, groups]
        return replace(narrow, codes=self.unpaired()[:, span], order=None, paired=False, subscales=subscales)

    def take_runs(self, runs: Tensor) -> "Codes":
        """The stored columns, cut into len(runs) equal runs of whole groups, with the runs in this order."""
        cols = self.shape[1]
        fine = self.in_blocks_of(gcd(self.block[1], cols // len(runs)), 0, cols)
        parts = {name: getattr(fine, name) for name in ("codes", "scales", "zeros", "mins", "subscales")}
        by_run = {name: part.unflatten(1, (len(runs), -1)) for name, part in parts.items() if part is not None}
        return replace(fine, **{name: part[:, runs].flatten(1) for name, part in by_run.items()})

    def in_blocks_of(self, width: int, start: int, stop: int) -> "Codes":
        """With the scales, zeros and minimums of these columns alone, repeated for each `width` of them."""
        blocks = torch.arange(start, stop, width) // self.block[1]
        by_block = {name: getattr(self, name) for name in ("scales", "zeros", "mins")}
        taken = {name: part[:, blocks] for name, part in by_block.items() if part is not None}
        return replace(self, block=(self.block[0], width), **taken)

    def pack(self) -> "Weight":
        cols = self.shape[1]
        width = round_up(cols, GROUP) if self.block[1] >= cols else self.block[1]
        if width % GROUP:  # no kernel has so fine a group; the values stay exact
            return Weight.of(self.values().contiguous())
        return quantized_format(self.format).pack(replace(self, block=(self.block[0], width)))


@dataclass(frozen=True)
class Weight:
    format: str
    shape: tuple[int, ...]  # [out, in] or [count, out, in]; every part of a stack leads with `count`
    data: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None
    block: tuple[int, int] = (1, GROUP)
    mins: Tensor | None = None
    subscales: Tensor | None = None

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
        """A view of one quantised matrix that holds these stored columns' whole scale groups, and their place in it."""
        return quantized_format(self.format).around_columns(self, span)

    def row_view(self, span: slice) -> "Weight | None":
        """These rows of each matrix with no copy, if the layout allows."""
        parts = FORMATS[self.format].row_parts(self, span)
        shape = *self.shape[:-2], span.stop - span.start, self.shape[-1]
        return None if parts is None else Weight(self.format, shape, block=self.block, **self.parts | parts)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """In the logical shape. Only in float32 are the values exact."""
        return FORMATS[self.format].dequantize(self, dtype)

    def rows(self, ids: Tensor) -> Tensor:
        """ids [...] -> float32 [..., in]"""
        return FORMATS[self.format].rows(self, ids)

    def unpack(self, rows: Tensor | None = None) -> Codes:
        """One quantised matrix, or some rows of it."""
        return quantized_format(self.format).unpack(self, rows)


class MixedLayouts(ValueError):
    """The matrices of one stack differ in format."""


class PartLayout(NamedTuple):
    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]  # any one of them


class Format(ABC):
    name: str
    bits: float  # for each weight, with its share of the scales
    requantizable = True  # False where a format of more bits could only lose accuracy

    @abstractmethod
    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        """The parts that a `Weight` may have, in memory and on disk. Raises ValueError for an impossible block."""

    @abstractmethod
    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def row_parts(self, weight: Weight, span: slice) -> dict[str, Tensor] | None:
        """Views of the parts that hold these rows, which the kernels can take as they are."""

    @abstractmethod
    def rows(self, weight: Weight, ids: Tensor) -> Tensor: ...

    @abstractmethod
    def take_rows(self, weight: Weight, rows: Tensor | None) -> Tensor | Codes:
        """All or some rows of one matrix, unchanged, to make another `Weight` of."""

    def kernel_table(self) -> np.ndarray | None:
        """Constants that the kernels take from us."""
        return None


class Quantized(Format):
    """A format of codes and scales."""

    # The most relative error that `verify` lets another tool's quantiser leave in a matrix. A transposed one has 1.4.
    foreign_error: float
    zero_steps = 1  # of a stored zero point, from one code to the next
    subscale_bytes = 0  # for each group of a row

    @abstractmethod
    def decode(self, blocks: Blocks) -> Tensor:
        """-> like the codes, in the scales' type"""

    @abstractmethod
    def pack(self, matrix: Codes) -> Weight:
        """The matrix's blocks are a whole number of groups wide."""

    @abstractmethod
    def unpack(self, weight: Weight, rows: Tensor | None) -> Codes: ...

    def encode(self, values: Tensor, block: tuple[int, int]) -> Codes | None:
        """float32 [out, in] by plain rounding, in a publisher's format for which `assign` has no other way."""
        return None

    def dequantize(self, weight: Weight, dtype: torch.dtype) -> Tensor:
        if len(weight.shape) == 3:
            return torch.stack([self.dequantize(weight[index], dtype) for index in range(weight.shape[0])])
        return self.unpack(weight, None).values(dtype)

    def rows(self, weight: Weight, ids: Tensor) -> Tensor:
        return self.unpack(weight, ids.flatten()).values().view(*ids.shape, weight.shape[1])

    def take_rows(self, weight: Weight, rows: Tensor | None) -> Codes:
        return self.unpack(weight, rows)

    def around_columns(self, weight: Weight, span: slice) -> tuple[Weight, slice]:
        """The whole matrix will do, where unpacking copies nothing."""
        return weight, span


class Quantizer(Quantized):
    """A format that we can also make from floats, and that `quantize=` therefore offers."""

    outside_feed_forward: str | None = None  # the format that attention, the embeddings and the head get instead

    @abstractmethod
    def quantize_groups(self, groups: Tensor) -> tuple[Tensor, ...]:
        """float32 [out, group, GROUP] -> codes like it, bfloat16 scales [out, group], and zeros if it has them"""

    def could_be_ours(self, weight: Weight) -> bool:
        """Whether `quantize_groups` may have made the weight. If so, `verify` allows it no more error than ours."""
        return weight.block == (1, GROUP) and weight.scales is not None and weight.scales.dtype == torch.bfloat16


FORMATS: dict[str, Format] = {}
SomeFormat = TypeVar("SomeFormat", bound=Format)


def register(format: SomeFormat) -> SomeFormat:
    FORMATS[format.name] = format
    return format


def quantized_format(name: str) -> Quantized:
    format = FORMATS[name]
    assert isinstance(format, Quantized)
    return format


def check_block(block: tuple[int, int]) -> None:
    if not all(type(size) is int and 0 < size <= 1 << 30 for size in block) or block[1] % GROUP:
        raise ValueError(f"scales cannot cover blocks of {block}")


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def split_pairs(pairs: Tensor) -> Tensor:
    """uint8 [rows, n] -> its 4-bit halves [rows, 2n], the low one first"""
    wide = pairs.short()
    return (wide | wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)


def pad_to(matrix: Tensor, axis: int, multiple: int) -> Tensor:
    missing = -matrix.shape[axis] % multiple
    return pad(matrix, (0, missing, 0, 0) if axis else (0, 0, 0, missing)) if missing else matrix
