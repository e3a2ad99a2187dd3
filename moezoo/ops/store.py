"""A state with a vector for each token and head, and the op that adds to it."""

import copy
from typing import Self

import torch
from torch import Tensor

from moezoo.errors import CacheOverflow
from moezoo.kernels.isas import extension
from moezoo.ops.blocks import from_blocks, row_bytes, to_blocks
from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.layout import Layout, Sequences
from moezoo.ops.state import Form, Row, State

SPARE_SLOTS = 64


class TokenRow(Row):
    def __init__(self) -> None:
        self.data: Tensor | None = None  # [head, capacity, width]
        self.first = 0  # the position of data[:, 0]
        self.memory: object = None  # the same, as the kernels take it

    def view(self, start: int, end: int) -> Tensor:
        """[head, end - start, width or its bytes]; shorter, if the first positions are no longer held."""
        assert self.data is not None
        return self.data[:, max(start - self.first, 0) : end - self.first]

    def read(self, start: int, end: int) -> Tensor:
        """The same, in floats."""
        held = self.view(start, end)
        return from_blocks(held) if held.dtype == torch.int8 else held

    def replace(self, data: Tensor | None, first: int) -> None:
        self.data, self.first, self.memory = data, first, None  # at once, so that no interrupt parts them

    def move(self, first: int, end: int, capacity: int) -> None:
        kept = self.view(first, end)
        data = _empty((len(kept), capacity, kept.shape[2]), kept.dtype, kept.device)
        data[:, : kept.shape[1]] = kept
        self.replace(data, first)

    def tensors(self) -> list[Tensor]:
        return [] if self.data is None else [self.data]

    def copy(self, shares_past: bool) -> Self:
        twin = copy.copy(self)
        if self.data is not None and not shares_past:
            twin.move(self.first, self.first + self.data.shape[1], self.data.shape[1])
        return twin

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"memory": None}


class TokenBuffer(State[TokenRow]):
    """Keys, values, latents, or a convolution's inputs.

    Capacity grows by half at a time, so a token is copied a few times in all, not at every step.
    With a `window`, older tokens are dropped, again in batches.
    """

    def __init__(self, window: int | None = None) -> None:
        super().__init__()
        self.window = window

    def append(self, new: Tensor, past: int, dtype: torch.dtype) -> Tensor:
        """For a mixer that works on the padded batch, where `past` is `step.past`.

        new [batch, token, head, width] -> a view [batch, head, kept + token, width] that ends with it.
        """
        self.counts_padding = True
        store(new, self, Layout.of(new.shape, past), dtype)
        first = max(row.first for row in self.rows)
        end = past + new.shape[1]
        if self.requires_grad or torch.compiler.is_compiling():
            return torch.stack([row.read(first, end) for row in self.rows])
        return self._side_by_side(first, end)[:, :, : end - first]

    def _side_by_side(self, first: int, end: int) -> Tensor:
        """One tensor [batch, head, capacity, width] whose rows are the rows' own memory, from `first` on."""
        datas = self.tensors()
        base = datas[0]._base
        if base is not None and len(base) == len(datas) and all(row.first == first for row in self.rows):
            offsets = [data.storage_offset() if data._base is base else None for data in datas]
            if offsets == [index * base.stride(0) for index in range(len(base))]:
                return base
        heads, capacity, width = datas[0].shape
        base = _empty((len(datas), heads, max(capacity, end - first), width), datas[0].dtype, datas[0].device)
        for index, row in enumerate(self.rows):
            base[index, :, : end - first] = row.read(first, end)
            with torch.inference_mode(False):
                row.replace(base[index], first)
        return base

    @property
    def keeps_every_token(self) -> bool:
        return self.window is None

    def new_row(self) -> TokenRow:
        return TokenRow()

    @property
    def requires_grad(self) -> bool:
        return any(tensor.requires_grad for tensor in self.tensors())

    def make_room(self, row: TokenRow, past: int, end: int, device: torch.device) -> None:
        if row.data is None or past < row.first:
            heads, width = self.form.shape
            width = row_bytes(width) if self.form.dtype == torch.int8 else width
            row.replace(_empty((heads, end + SPARE_SLOTS, width), self.form.dtype, device), 0)
        elif (
            end - row.first > row.data.shape[1] or row.data.requires_grad or row.data.is_inference()
        ):  # or not writable
            if self.window is None or self.recording:
                row.move(row.first, past, (end - row.first) * 3 // 2)
            else:
                first = max(row.first, past - self.window)
                row.move(first, past, max(end - first, 2 * self.window + SPARE_SLOTS))

    def reserve(self, layout: Layout) -> None:
        for row, span in zip(self.rows_for(layout), layout.spans, strict=True):
            self.make_room(row, span.past, span.end, torch.device("cpu"))
            row.memory = row.memory or extension().Memory(array(row.data), row.first)

    def reaches(self, row: TokenRow, length: int) -> bool:
        return self.window is None or length == 0 or row.first <= max(0, length - self.window + 1)

    def row_at(self, row: TokenRow, length: int) -> TokenRow:
        twin = copy.copy(row)
        if row.data is not None:
            first = row.first if self.window is None else max(row.first, length - self.window)
            twin.move(first, length, length - first + (SPARE_SLOTS if self.window is None else 1))
        return twin

    def settle(self, row: TokenRow, length: int) -> None:
        if length == 0:  # a new sequence may have another type or device
            row.replace(None, 0)
        if self.window is None or row.data is None:
            return
        capacity = 2 * self.window + SPARE_SLOTS
        if row.data.shape[1] > capacity:
            row.move(max(row.first, length - self.window), length, capacity)


@Op
def store(x: Tensor, buffer: TokenBuffer, step: Sequences, dtype: torch.dtype) -> None:
    """Adds x [batch, token, head, width] to each sequence's row."""
    layout = step.layout(x)
    buffer.form = Form(tuple(x.shape[2:]), dtype)
    functional = torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and (x.requires_grad or buffer.requires_grad)
    )
    for row, span, new in zip(buffer.rows_for(layout), layout.spans, layout.split(x), strict=True):
        new = new.transpose(0, 1)
        if functional and not span.past:  # in float32: small gradients would vanish in float16
            row.replace(new.clone(memory_format=torch.contiguous_format), 0)
        elif functional:
            row.replace(torch.cat([row.read(0, span.past).float(), new], 1), row.first)
        else:
            buffer.make_room(row, span.past, span.end, x.device)
            written = row.view(span.past, span.end)
            written.copy_(to_blocks(new) if written.dtype == torch.int8 else new)
            if written.dtype == torch.float16 and (written.isinf() & new.isfinite()).any():
                raise CacheOverflow


@store.native
def _(kernels: Kernels, x: Tensor, buffer: TokenBuffer, step: Sequences, dtype: torch.dtype) -> object:
    if x.dtype != torch.float32 or 0 in x.shape[2:] or dtype not in (torch.float32, torch.float16, torch.int8):
        return NotImplemented
    layout = step.layout(x)
    buffer.form = Form(tuple(x.shape[2:]), dtype)
    return kernels.ops.store(kernels.batch(buffer, layout), array(layout.pack(x)))


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # or it could not be written to outside that mode
        return torch.empty(shape, dtype=dtype, device=device)
