"""From a caller's rows, mask and positions to the sequences that the layers work on, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moezoo.engine.inputs import checked_mask, checked_positions
from moezoo.layers.cache import PADDING, Cache
from moezoo.ops.layout import Layout, Span


class Joined(Cache):
    """Several caches of one sequence each, for a pass whose one row holds `counts` tokens of each in turn."""

    def __init__(self, parts: list[Cache]) -> None:
        super().__init__([{} for _ in parts[0].layers], parts[0].owner)
        self.parts = parts
        self.counts: list[int] = []
        for index, layer in enumerate(self.layers):
            for name, first in parts[0].layers[index].items():
                states = [part.layers[index][name] for part in parts]
                for state in states:
                    state.rows = state.rows or [state.new_row()]
                layer[name] = first.with_rows([state.rows[0] for state in states])
        self.follow_recording()

    def follow_recording(self) -> None:
        """If one of the parts records its past, the pass makes all of them do so."""
        self.recording = True in [part.recording for part in self.parts]
        for state in self.states():
            state.recording = self.recording

    def commit(self, ids: Tensor, layout: Layout) -> None:
        for part, own, span in zip(self.parts, ids.split(self.counts, 1), layout.spans, strict=True):
            part.commit(own, Layout((1, span.count), [span]))


class Documents(Cache):
    """For rows that each hold several documents. A row's first goes on from the cache, and its last stays there."""

    def __init__(self, cache: Cache, counts: list[list[int]]) -> None:
        super().__init__([{} for _ in cache.layers], cache.owner)
        self.cache = cache
        self.counts = counts
        for layer, given in zip(self.layers, cache.layers, strict=True):
            for name, state in given.items():
                firsts = state.rows if cache.length else [state.new_row() for _ in counts]
                rows = [[first, *(state.new_row() for _ in own[1:])] for first, own in zip(firsts, counts, strict=True)]
                layer[name] = state.with_rows([row for documents in rows for row in documents])

    def spans(self) -> list[Span]:
        pasts = self.cache.lengths if self.cache.length else [0] * len(self.counts)
        rows = zip(self.counts, pasts, strict=True)
        return [Span(count, 0 if i else past) for own, past in rows for i, count in enumerate(own)]

    def commit(self, ids: Tensor, layout: Layout) -> None:
        cache = self.cache
        lasts = (torch.tensor([len(own) for own in self.counts]).cumsum(0) - 1).tolist()
        token_ids = torch.cat([cache.token_ids, ids], 1) if cache.length else ids.clone()
        for row, own in zip(token_ids, self.counts, strict=True):
            row[: -own[-1] if len(own) > 1 else 0] = PADDING
        layers = self.with_rows(lambda rows: [rows[last] for last in lasts])
        cache.layers, cache.token_ids, cache.lengths = layers, token_ids, [layout.spans[last].end for last in lasts]


class Unfilled(Cache):
    """From a pass that could keep no state. Unlike None, it cannot pass for an empty cache."""


@dataclass
class Batch:
    """One pass. With `source` the layers see other rows than the caller's: `source` names the token in each place."""

    cache: Cache  # that the layers work on
    positions: Tensor  # [batch, token], as the caller has them
    layout: Layout  # of the caller's rows
    mask: Tensor | None = None  # bool [batch, token]: False at this pass's padding, if it has any
    source: Tensor | None = None
    real: Tensor | None = None  # bool [batch, token]: the tokens that are no padding, if the layers do not see that
    is_kept: bool = True  # whether the cache can go on from this pass

    @property
    def has_padding(self) -> bool:
        """And some tokens that are not."""
        return self.layout.places is not None and self.layout.tokens > 0

    @property
    def sequences(self) -> Layout:
        """As the layers see them."""
        if self.source is None:
            return self.layout
        rows, tokens = self.source.shape
        return Layout((rows, tokens), self.layout.spans) if self.is_kept else Layout.of((rows, tokens))

    def to_layers(self, x: Tensor) -> Tensor:
        return x if self.source is None else x.flatten(0, 1)[self.source]

    def to_caller(self, x: Tensor) -> Tensor:
        """Padding gets zeros."""
        if self.source is None:
            return x
        out = x.flatten(0, 1)[self._inverse].unflatten(0, self.layout.shape)
        return out if self.real is None else out * self.real.view(*self.real.shape, *[1] * (x.ndim - 2))

    @property
    def _inverse(self) -> Tensor:
        """Each token's first place. Later ones only fill a row."""
        assert self.source is not None
        places = torch.arange(self.source.numel(), device=self.source.device)
        inverse = places.new_zeros(self.layout.shape[0] * self.layout.shape[1])
        return inverse.scatter_reduce(0, self.source.flatten(), places, "amin", include_self=False)


def admit(ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache) -> Batch:
    """Keeps the caller's rows as they are."""
    shape = len(ids), ids.shape[1]
    if isinstance(cache, Joined):
        spans = [Span(count, part.length) for count, part in zip(cache.counts, cache.parts, strict=True)]
        positions = torch.tensor([[p for span in spans for p in range(span.past, span.end)]], device=ids.device)
        return Batch(cache, positions, Layout(shape, spans))
    past = cache.length
    may_be_packed = mask is None and positions is not None
    mask = checked_mask(mask, ids, past)
    held = None  # bool [batch, past + token]: the slots of the sequences' own tokens
    if mask is not None or min(cache.lengths, default=past) < past:
        new = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask[:, past:]
        held = torch.cat([cache.token_ids != PADDING, new], 1) if past else new
    mask = held if mask is None or held is None else mask & held
    positions = checked_positions(positions, ids, past, mask)
    if may_be_packed and (starts := document_starts(positions)).any():
        edges = [[0, *(row.nonzero()[:, 0] + 1).tolist(), shape[1]] for row in starts]
        documents = Documents(cache, [torch.tensor(own).diff().tolist() for own in edges])
        return Batch(documents, positions, Layout(shape, documents.spans()))
    layout = Layout.of(shape, past, held)
    if mask is not None and held is not None and not torch.equal(mask, held):
        layout.spans = [span._replace(visible=mask[row, held[row]]) for row, span in enumerate(layout.spans)]
    return Batch(cache, positions, layout, None if mask is None else mask[:, past:])


def document_starts(positions: Tensor) -> Tensor:
    """bool [batch, token - 1]: where a row's count goes back to 0. A row of zeros is one document."""
    return (positions[:, 1:] == 0) & (positions != 0).any(1, keepdim=True)


def without_padding(batch: Batch) -> Batch:
    """All sequences in one row."""
    assert batch.mask is not None and batch.layout.places is not None
    return Batch(batch.cache, batch.positions, batch.layout, source=batch.layout.places[None], real=batch.mask)


def traceable(ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache) -> Batch:
    """For torch.compile and torch.export, whose shapes cannot depend on a mask: each row's padding goes to its end."""
    layout = Layout.of(ids.shape)
    if mask is None and positions is not None:
        torch._assert_async(~document_starts(positions).any(), "packed position_ids need use_cache=True here")
    real = None if mask is None else mask.to(ids.device, torch.bool)
    positions = checked_positions(positions, ids, 0, real)
    if real is None:
        return Batch(cache, positions, layout, is_kept=False)
    starts = torch.arange(len(ids), device=ids.device)[:, None] * ids.shape[1]
    source = starts + (~real).int().argsort(dim=1, stable=True)
    return Batch(cache, positions, layout, source=source, real=real, is_kept=False)
