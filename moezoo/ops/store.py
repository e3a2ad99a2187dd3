"""A state with a vector for each token and head, and the op that adds to it."""

import copy
from math import ceil
from typing import Self

import numpy as np
import torch
from torch import Tensor

from moezoo.errors import CacheOverflow
from moezoo.formats.weights import allocate
from moezoo.kernels.isas import extension
from moezoo.ops.blocks import from_blocks, row_bytes, to_blocks
from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.layout import Layout, Sequences, Span
from moezoo.ops.state import Footprint, Form, Row, State

SPARE_SLOTS = 64
DRAFT_SLOTS = 16
GROWTH = 1.5  # a full buffer's new capacity, over its length


def most_slots(tokens: int) -> float:
    """That a buffer with no window has for so many tokens."""
    return max(tokens + SPARE_SLOTS, tokens * GROWTH)


class TokenRow(Row):
    """On the CPU its memory is a NumPy array, of which every reader gets a tensor of its own.

    The kernels keep its address, and torch moves a tensor's storage when it is sent to another process.
    """

    def __init__(self) -> None:
        self.held: np.ndarray | Tensor | None = None  # [head, capacity, width]
        self.first = 0  # the position of held[:, 0]
        self.memory: object = None  # the same, as the kernels take it

    @property
    def data(self) -> Tensor | None:
        return None if self.held is None else _as_tensor(self.held)

    def view(self, start: int, end: int) -> Tensor:
        """[head, end - start, width or its bytes]; shorter, if the first positions are no longer held."""
        assert self.held is not None
        return _as_tensor(self.held)[:, max(start - self.first, 0) : end - self.first]

    def read(self, start: int, end: int) -> Tensor:
        """The same, in floats."""
        held = self.view(start, end)
        return from_blocks(held) if held.dtype == torch.int8 else held

    def replace(self, held: np.ndarray | Tensor | None, first: int) -> None:
        self.held, self.first, self.memory = held, first, None  # at once, so that no interrupt parts them

    def move(self, first: int, end: int, capacity: int, dtype: torch.dtype | None = None) -> None:
        kept = self.view(first, end)
        held = _empty((len(kept), capacity, kept.shape[2]), dtype or kept.dtype, kept.device)
        _as_tensor(held)[:, : kept.shape[1]] = kept
        self.replace(held, first)

    def widen_if_overflowed(self, span: Span) -> bool:
        """float16 ends at 65,504. If what was just written went beyond, the row becomes float32 and lacks that span."""
        written = self.view(span.past, span.end)
        if written.dtype != torch.float16 or not written.isinf().any():
            return False
        assert self.held is not None
        self.move(self.first, span.past, self.held.shape[1], torch.float32)
        return True

    def tensors(self) -> list[Tensor]:
        return [] if self.held is None else [_as_tensor(self.held)]

    def copy(self, shares_past: bool) -> Self:
        twin = copy.copy(self)
        if self.held is not None and not shares_past:
            twin.move(self.first, self.first + self.held.shape[1], self.held.shape[1])
        return twin

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"memory": None}


class TokenBuffer(State[TokenRow]):
    """Keys, values, latents, or a convolution's inputs.

    Capacity grows by half at a time, so a token is copied a few times in all, not at every step.
    With a `window`, older tokens are dropped, again in batches.
    With a `rate`, only the last token of each run of so many is kept, and a row's positions count those runs.
    """

    def __init__(self, window: int | None = None, rate: int = 1) -> None:
        super().__init__()
        if rate < 1 or (rate > 1 and window is not None):
            raise ValueError(f"a TokenBuffer takes a window or a positive rate, not window={window} and rate={rate}")
        self.window = window
        self.rate = rate

    @property
    def keeps_every_token(self) -> bool:
        return self.window is None

    def check_stored(self) -> None:
        if not self.form.shape:
            raise ValueError("nothing has been stored in this TokenBuffer; call ops.store before the op that reads it")

    def new_row(self) -> TokenRow:
        return TokenRow()

    @property
    def requires_grad(self) -> bool:
        return any(isinstance(row.held, Tensor) and row.held.requires_grad for row in self.rows)

    def make_room(self, row: TokenRow, past: int, end: int, device: torch.device) -> None:
        if row.held is None or past < row.first:
            heads, width = self.form.shape
            width = row_bytes(width) if self.form.dtype == torch.int8 else width
            row.replace(_empty((heads, end + SPARE_SLOTS, width), self.form.dtype, device), 0)
        elif end - row.first > row.held.shape[1] or not _is_writable(row.held):
            if self.window is None or self.recording:
                row.move(row.first, past, int((end - row.first) * GROWTH))
            else:
                first = max(row.first, past - self.window)
                row.move(first, past, max(end - first, 2 * self.window + SPARE_SLOTS))

    def reserve(self, layout: Layout) -> None:
        for row, span in zip(self.rows_for(layout), layout.spans, strict=True):
            self.make_room(row, span.past // self.rate, span.end // self.rate, torch.device("cpu"))
            row.memory = row.memory or extension().Memory(row.held, row.first)

    def widen(self, layout: Layout) -> None:
        """After a store that overflowed, which must then be made again. Only the sequences at fault are widened."""
        for row, span in zip(self.rows, layout.spans, strict=True):
            if span.count:
                row.widen_if_overflowed(span.in_runs(self.rate))
        self.reserve(layout)

    def reaches(self, row: TokenRow, length: int) -> bool:
        return self.window is None or length == 0 or row.first <= max(0, length - self.window + 1)

    def row_at(self, row: TokenRow, length: int) -> TokenRow:
        twin = copy.copy(row)
        length //= self.rate
        if row.held is not None:
            first = row.first if self.window is None else max(row.first, length - self.window)
            twin.move(first, length, length - first + (SPARE_SLOTS if self.window is None else 1))
        return twin

    def export(self, row: TokenRow, start: int, stop: int) -> list[Tensor]:
        first = start // self.rate if self.window is None else max(0, stop - self.window + 1)
        return [row.view(first, stop // self.rate)]

    def restore(self, like: TokenRow, exported: list[Tensor], length: int) -> TokenRow:
        """It takes the export's type, since a row that was widened stays so."""
        heads, count, width = exported[0].shape
        first = 0 if self.window is None else length - count
        shape = heads, length // self.rate - first + SPARE_SLOTS, width
        row = TokenRow()
        row.replace(_empty(shape, exported[0].dtype, like.tensors()[0].device), first)
        self.restore_earlier(row, exported, length)
        return row

    def restore_earlier(self, row: TokenRow, exported: list[Tensor], stop: int) -> None:
        row.view(stop // self.rate - exported[0].shape[1], stop // self.rate).copy_(exported[0])

    def footprint(self, row: TokenRow, length: int) -> Footprint:
        if self.rate > 1:  # its spare slots count runs
            run = row.view(0, 1).nbytes
            return Footprint(SPARE_SLOTS * run, per_slot=ceil(run / self.rate))
        token = row.view(length - 1, length).nbytes
        if self.window is None:
            return Footprint(per_slot=token)
        capacity = 2 * self.window + SPARE_SLOTS
        return Footprint(capacity * token, snapshot=(self.window + 1) * token)

    def settle(self, row: TokenRow, length: int) -> None:
        if length == 0:  # a new sequence may have another type or device
            row.replace(None, 0)
        if self.window is None or row.held is None or row.checkpoints:
            return
        capacity = 2 * self.window + SPARE_SLOTS
        is_nearly_full = length - row.first + DRAFT_SLOTS > row.held.shape[1]  # while recording, it could only grow
        if row.held.shape[1] > capacity or (self.recording and is_nearly_full):
            row.move(max(row.first, length - self.window), length, capacity)


@Op
def store(x: Tensor, buffer: TokenBuffer, step: Sequences, dtype: torch.dtype) -> None:
    """Adds x [batch, token, head, width] to each sequence's row."""
    if x.ndim != 4:
        raise ValueError(f"ops.store takes x [batch, token, head, width], not {list(x.shape)}")
    layout = step.layout(x)
    buffer.form = Form(tuple(x.shape[2:]), dtype)
    functional = torch.compiler.is_compiling() or (
        torch.is_grad_enabled() and (x.requires_grad or buffer.requires_grad)
    )
    for row, span, new in zip(buffer.rows_for(layout), layout.spans, layout.split(x), strict=True):
        new = new[span.run_ends(buffer.rate)].transpose(0, 1)
        span = span.in_runs(buffer.rate)
        if functional and not span.past:  # in float32: small gradients would vanish in float16
            row.replace(new.clone(memory_format=torch.contiguous_format), 0)
        elif functional:
            row.replace(torch.cat([row.read(0, span.past).float(), new], 1), row.first)
        else:
            buffer.make_room(row, span.past, span.end, x.device)
            written = row.view(span.past, span.end)
            written.copy_(to_blocks(new) if written.dtype == torch.int8 else new)
            if row.widen_if_overflowed(span):
                row.view(span.past, span.end).copy_(new)


@store.native
def _(kernels: Kernels, x: Tensor, buffer: TokenBuffer, step: Sequences, dtype: torch.dtype) -> object:
    if (
        x.dtype != torch.float32
        or x.ndim != 4
        or 0 in x.shape[2:]
        or dtype not in (torch.float32, torch.float16, torch.int8)
    ):
        return NotImplemented
    layout = step.layout(x)
    buffer.form = Form(tuple(x.shape[2:]), dtype)
    batch = kernels.batch(buffer, layout)
    new = array(layout.pack(x))
    try:
        kernels.ops.store(batch, new)
    except CacheOverflow:
        with kernels.preparing():
            buffer.widen(layout)
        batch.bind(layout.spans, buffer.rows)
        kernels.ops.store(batch, new)
    return None


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> np.ndarray | Tensor:
    with torch.inference_mode(False):  # or it could not be written to outside that mode
        tensor = allocate(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
    return tensor.numpy() if _suits_numpy(tensor) else tensor


def _suits_numpy(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype != torch.bfloat16


def _as_tensor(held: np.ndarray | Tensor) -> Tensor:
    return held if isinstance(held, Tensor) else torch.from_numpy(held)


def _is_writable(held: np.ndarray | Tensor) -> bool:
    """A tensor on the CPU comes from a pass with gradients, or from a compiled one, and is moved to an array first."""
    return not (isinstance(held, Tensor) and (_suits_numpy(held) or held.requires_grad or held.is_inference()))
