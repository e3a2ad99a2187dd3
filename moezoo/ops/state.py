"""What a layer remembers: one row for each sequence.

A row is addressed by position, and a pass writes only beyond the positions that count. The cache moves its lengths
when the whole pass has ended, so an interrupted pass has changed nothing that will be read.
"""

import copy
from abc import ABC, abstractmethod
from typing import Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

from moezoo.ops.layout import Layout


class Form(NamedTuple):
    shape: tuple[int, ...]  # of a token's vectors [head, width], or of a recurrent state
    dtype: torch.dtype


class Footprint(NamedTuple):
    """The most bytes that one sequence's row takes between passes."""

    fixed: int = 0
    per_slot: int = 0  # if it keeps every token
    snapshot: int = 0  # of a copy from `row_at`, if the state does not keep every token


class Row(ABC):
    checkpoints: tuple[int, ...] = ()  # rising lengths inside the next pass, which it must still reach after that

    @abstractmethod
    def tensors(self) -> list[Tensor]: ...

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    @abstractmethod
    def copy(self, shares_past: bool) -> Self:
        """With `shares_past` the copy is cheap, but only one of the two may go on from here."""


RowType = TypeVar("RowType", bound=Row)


class State(ABC, Generic[RowType]):
    is_recurrent = False
    rate = 1  # the tokens that one of its vectors stands for

    def __init__(self) -> None:
        self.rows: list[RowType] = []
        self.form = Form((), torch.float32)  # known from the first pass on
        self.recording = False  # whether it must be able to go back

    @property
    def keeps_every_token(self) -> bool:
        """And so can go on from any length."""
        return False

    @abstractmethod
    def new_row(self) -> RowType: ...

    @abstractmethod
    def reserve(self, layout: Layout) -> None:
        """Gives each row a `memory` that the kernels can use for this pass."""

    @abstractmethod
    def reaches(self, row: RowType, length: int) -> bool:
        """Whether the row can go on from this length."""

    @abstractmethod
    def settle(self, row: RowType, length: int) -> None:
        """Lets go of what only a return to before `length` would need."""

    @abstractmethod
    def row_at(self, row: RowType, length: int) -> RowType:
        """A row with memory of its own, and just what it needs to go on from a length that `row` reaches."""

    @abstractmethod
    def export(self, row: RowType, start: int, stop: int) -> list[Tensor]:
        """What a row needs to go on from `stop`. If it keeps every token, only those from `start` on."""

    @abstractmethod
    def restore(self, like: RowType, exported: list[Tensor], length: int) -> RowType:
        """A row from its export at `length`. `like` is any row that has read some tokens."""

    def restore_earlier(self, row: RowType, exported: list[Tensor], stop: int) -> None:
        """If it keeps every token, a restored row also needs each export before its last."""
        raise NotImplementedError

    @abstractmethod
    def footprint(self, row: RowType, length: int) -> Footprint:
        """Judged from a row that has read `length` tokens, in two passes or more."""

    def remember(self, layout: Layout, inputs: tuple[Tensor, ...]) -> None:
        """Notes a pass's packed inputs, if going back will need them."""

    def rows_for(self, layout: Layout) -> list[RowType]:
        if len(self.rows) != len(layout.spans):
            if any(span.past for span in layout.spans):
                raise ValueError(f"the cache holds {len(self.rows)} sequences, but {len(layout.spans)} go on from it")
            self.rows = [self.new_row() for _ in layout.spans]
        return self.rows

    def with_rows(self, rows: list[RowType]) -> Self:
        twin = copy.copy(self)
        twin.rows = rows
        return twin

    def tensors(self) -> list[Tensor]:
        return [tensor for row in self.rows for tensor in row.tensors()]

    @property
    @abstractmethod
    def requires_grad(self) -> bool: ...
