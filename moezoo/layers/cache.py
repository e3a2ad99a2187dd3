"""What a model remembers between calls. The model makes a `Cache` and the caller owns it.

Each layer declares its states, and a state has a row for each sequence, which holds no padding. Every change to a
cache takes effect in one assignment, so an interrupt leaves it as it was before, or as it is after.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moezoo.ops.layout import Layout
from moezoo.ops.recurrence import RecurrentState
from moezoo.ops.state import Row, State
from moezoo.ops.store import SPARE_SLOTS, TokenBuffer

__all__ = ["Cache", "LayerCache", "RecurrentState", "TokenBuffer"]

UNKNOWN, PADDING = -1, -2  # in place of a token's id
LayerCache = dict[str, Any]  # a layer's states, under names of its own choice


class Cache:
    """The states of every layer. The method names are those that transformers' `generate` calls."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layers: list[LayerCache], owner: int = 0) -> None:
        self.layers = layers
        self.owner = owner
        self.recording = False
        self.token_ids = torch.empty(0, 0, dtype=torch.long)  # [batch, slot]: what was read, padding included
        self.lengths: Sequence[int] = ()  # of the sequences, without padding

    @property
    def length(self) -> int:
        return self.token_ids.shape[1]

    @property
    def batch(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for state in self.states() for tensor in state.tensors())

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def states(self) -> Iterator[State]:
        for layer in self.layers:
            yield from layer.values()

    def commit(self, ids: Tensor, layout: Layout) -> None:
        """Ends a forward pass over ids [batch, token]."""
        if layout.places is not None:
            ids = layout.unpack(layout.pack(ids), fill=PADDING)
        token_ids = torch.cat([self.token_ids, ids], 1) if self.length else ids.clone()
        self.move_to(token_ids, [span.past + span.count for span in layout.spans])
        if ids.shape[1] > SPARE_SLOTS and not self.recording and not torch.compiler.is_compiling():
            self._settle()  # a long pass has stretched the sliding windows

    def move_to(self, token_ids: Tensor, lengths: list[int]) -> None:
        self.token_ids, self.lengths = token_ids, lengths  # at once, so that no interrupt parts them

    def reorder_cache(self, rows: Tensor) -> None:
        """Row i becomes the old row rows[i]. The batch may change size."""
        if not self.length:
            return
        picked = torch.arange(self.batch)[rows.cpu()].tolist()

        def reordered(old: list[Row]) -> list[Row]:
            if not old:  # the layer has not used this state
                return []
            return [old[row].copy(shares_past=row not in picked[:i]) for i, row in enumerate(picked)]

        lengths = [self.lengths[row] for row in picked]
        self.layers, self.token_ids, self.lengths = self.with_rows(reordered), self.token_ids[picked], lengths

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None) -> None:
        """From now on, `crop` can go back as far as this call or the last `crop`."""
        self.recording = True
        for state in self.states():
            state.recording = True

    def stop_recording(self) -> None:
        for state in self.states():
            state.recording = False
        self._settle()
        self.recording = False

    def set_checkpoints(self, lengths: Sequence[int]) -> None:
        """For one sequence: after the next pass, which must cross these lengths, it will still reach them."""
        for state in self.states():
            if not state.keeps_every_token:
                state.rows = state.rows or [state.new_row()]
                state.rows[0].checkpoints = tuple(lengths)

    def reaches(self, length: int) -> bool:
        return all(state.reaches(row, own) for state, row, own in self._rows(length))

    def crop(self, tokens: int) -> None:
        """Removes the last -tokens tokens. A positive number is the length to keep, as in transformers."""
        length = min(int(tokens), self.length) if tokens > 0 else self.length + int(tokens)
        if length < 0:
            raise ValueError(f"cannot remove {-tokens} tokens from a cache of {self.length}")
        if not self.reaches(length):
            raise ValueError(
                f"the cache's sliding or recurrent state cannot go back to {length} tokens; "
                "call activate_past_recording() before feeding tokens that you may remove"
            )
        self.move_to(self.token_ids[:, :length], self._lengths_at(length))
        self._settle()

    def rewind(self, length: int) -> None:
        """Goes back to `length` tokens if it can, and else to none."""
        self.crop((length if self.reaches(length) else 0) - self.length)

    def with_rows(self, change: Callable[[list[Row]], list[Row]]) -> list[LayerCache]:
        """New layers, in which each state has other rows."""
        return [{name: state.with_rows(change(state.rows)) for name, state in layer.items()} for layer in self.layers]

    def _lengths_at(self, length: int) -> list[int]:
        return (self.token_ids[:, :length] != PADDING).sum(1).tolist()

    def _rows(self, length: int) -> Iterator[tuple[State, Row, int]]:
        """Each row of each state, with its own length when the cache has `length` slots."""
        lengths = self._lengths_at(length)
        return ((state, row, own) for state in self.states() for row, own in zip(state.rows, lengths, strict=False))

    def _settle(self) -> None:
        for state, row, length in self._rows(self.length):
            state.settle(row, length)

    def __getstate__(self) -> dict[str, object]:
        """A queue pickles on another thread. The lengths are taken first, so the rows hold at least that much."""
        return dict(vars(self))

    def __repr__(self) -> str:
        return f"Cache({len(self.layers)} layers, {self.length} tokens, {self.nbytes / 2**20:.1f} MiB)"
