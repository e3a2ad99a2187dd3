"""A part of a stored tensor, which a process loads in place of the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from math import ceil
from typing import Any, Self

import torch
from torch import Tensor, nn

from moezoo.formats import FLOAT_FORMATS, GROUP, Codes, Weight
from moezoo.loaders.plan import Item


@dataclass
class ItemSlice(Item):
    """Some experts of a stack; or some inner channels, which are an MLP's, a mixer's heads' or the vocabulary."""

    whole: Any = None  # the Item that this is a slice of
    experts: Sequence[int] | None = None
    inner: slice | Tensor | None = None  # inputs are always a slice
    reads_inner: bool = False  # the inner channels are its inputs, as for down, and not its outputs
    ordered_by: Item | None = None  # a down matrix whose activation order decides which channels belong together

    @classmethod
    def of(cls, whole: Item, module: nn.Module, shape: Sequence[int], **choice: Any) -> Self:
        known = {field.name: getattr(whole, field.name) for field in fields(Item)}
        known.update(module=module, shape=tuple(shape))
        return cls(**known, whole=whole, **choice)

    @property
    def is_whole(self) -> bool:
        return False

    @property
    def can_map(self) -> bool:
        return self.packed is not None and self._view is not None

    @property
    def mapping(self) -> Weight:
        assert self._view
        return self._view

    @cached_property
    def _view(self) -> Weight | None:
        """Only a run of rows lies in a file as it does in memory."""
        has_all_experts = self.experts is None or list(self.experts) == list(range(self.whole.shape[0]))
        if self.reads_inner or self.ordered_by or not (isinstance(self.inner, slice) and has_all_experts):
            return None
        return self.whole.mapping.row_view(self.inner)

    def stored_name(self, index: int) -> str:
        return self.whole.stored_name(index if self.experts is None else self.experts[index])

    def channels(self, expert: int | None) -> Tensor:
        if not isinstance(self.inner, slice):
            assert self.inner is not None
            return self.inner
        down = self.ordered_by and self.ordered_by.read_matrix(expert)
        order = down.order if isinstance(down, Codes) else None
        return torch.arange(self.inner.start, self.inner.stop) if order is None else order[self.inner].long()

    def read_matrix(self, index: int | None, rows: Tensor | None = None) -> Tensor | Codes:
        expert = index if self.experts is None or index is None else self.experts[index]
        if not (self.reads_inner and isinstance(self.inner, slice)):
            return self.whole.read_matrix(expert, None if self.inner is None else self.channels(expert))
        if self.whole.packed and self.format not in FLOAT_FORMATS and self.whole.mapping.order is None:
            weight = self.whole.mapping if expert is None else self.whole.mapping[expert]
            view, span = weight.around_columns(self.inner)
            return view.unpack().take_columns(span)
        matrix = self.whole.read_matrix(expert)  # a row is shorter than a few pages, so its parts cannot be read apart
        if not isinstance(matrix, Codes):
            return matrix[:, self.inner]
        return (
            matrix.take_columns(self.inner)
            if matrix.order is None or self.ordered_by
            else matrix.values()[:, self.inner]
        )

    def read_floats(self) -> Tensor:
        bias = self.whole.read_floats()
        if isinstance(self.inner, slice) and self.reads_inner:
            bias = bias * (self.inner.start == 0)  # the ranks' results are summed, so only one adds it
        elif self.inner is not None and self.experts is None:
            bias = bias[self.channels(None)]
        elif self.inner is not None:
            bias = torch.stack([row[self.channels(expert)] for expert, row in enumerate(bias)])
        return bias if self.experts is None else bias[list(self.experts)]


def rank_slice(count: int, rank: int, ranks: int, unit: int = GROUP) -> slice:
    """Whole groups by default, so that a rank quantises its weights and inputs exactly as one process would."""
    units = ceil(count / unit)
    start, stop = (min(count, unit * ceil(units * r / ranks)) for r in (rank, rank + 1))
    return slice(start, stop)
