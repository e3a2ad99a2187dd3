"""Prefix reuse: finished and running sequences are kept, and a prompt goes on from the longest start that it shares.

Keys, values and latents can go on from any length. A sliding window or a recurrent state cannot go back, so a
sequence keeps snapshots of those, and goes on only from one of them.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from moezoo.layers.cache import Cache, TokenBuffer
from moezoo.ops.state import Row, State
from moezoo.ops.store import SPARE_SLOTS, TokenRow

NEAR = 16  # tokens that are cheaper to read again than to keep a snapshot or a sequence for
SNAPSHOTS = 8  # of one sequence
GROWTH = 1.5  # a TokenBuffer's capacity, over its length

Ids = Sequence[int] | np.ndarray
Snapshot = list[list[Row]]  # the rows of each state that cannot go back


def shared_length(a: Ids, b: Ids) -> int:
    count = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:count]) != np.asarray(b[:count]))
    return int(differences[0]) if len(differences) else count


class Entry:
    """One sequence's state: the model's cache, and after it the draft layer's, if that is in use."""

    def __init__(self, caches: list[Cache], prompt: Ids) -> None:
        self.caches = caches
        self.ids = np.asarray(prompt)  # which the caches hold a start of
        self.prompt_length = len(prompt)
        self.snapshots: dict[int, Snapshot] = {}  # by length
        self.is_running = True
        self.nbytes = 0  # known once it no longer runs
        self.needs_snapshots = not all(state.keeps_every_token for state in self._states())

    @property
    def length(self) -> int:
        return min(cache.length for cache in self.caches)

    def resumes_at(self, prompt: np.ndarray) -> int:
        """The prompt's last token is always fed, for its logits."""
        lookahead = len(self.caches) - 1  # the draft layer's slot t has seen token t + 1
        most = min(shared_length(self.ids, prompt) - lookahead, len(prompt) - 1, self.length)
        if self.needs_snapshots:
            return max((length for length in self.snapshots if length <= most), default=0)
        return max(most, 0)

    def gives_way_at(self, length: int) -> bool:
        """Whether a prompt that shares so much takes this one's memory, with no copy. The rest is then lost."""
        loses_little = self.length - length <= max(NEAR, length // 4)
        return not self.is_running and length >= self.prompt_length - NEAR and loses_little

    def take_snapshot(self) -> None:
        length = self.length
        if not (self.needs_snapshots and length):
            return
        states = [state for state in self._states() if not state.keeps_every_token]
        self.snapshots[length] = [[state.row_at(row, length) for row in state.rows] for state in states]
        if len(self.snapshots) > SNAPSHOTS:  # the first follows the system prompt, and the last serve the next turn
            lengths = sorted(self.snapshots)
            crowded = min(range(1, len(lengths) - 3), key=lambda i: lengths[i + 1] - lengths[i - 1])
            del self.snapshots[lengths[crowded]]

    def go_on_from(self, source: "Entry", length: int, shares_memory: bool) -> None:
        """With `shares_memory`, `source` must not be used again."""
        snapshot = iter(source.snapshots.get(length, ()))
        for state, theirs in zip(self._states(), source._states(), strict=True):
            state.form = theirs.form
            if not state.keeps_every_token:
                state.rows = [state.row_at(row, length) for row in next(snapshot)]
            else:
                state.rows = theirs.rows if shares_memory else [state.row_at(row, length) for row in theirs.rows]
        for cache, other in zip(self.caches, source.caches, strict=True):
            cache.token_ids = other.token_ids[:, :length].clone()
            cache.lengths = [length]
        self.snapshots = {at: rows for at, rows in source.snapshots.items() if at <= length}

    def finish(self, ids: Ids) -> None:
        self.ids = np.array(ids)
        self.take_snapshot()
        self.is_running = False
        rows = [row for snapshot in self.snapshots.values() for rows in snapshot for row in rows]
        self.nbytes = sum(cache.nbytes for cache in self.caches) + _nbytes(rows) + 2 * self.ids.nbytes

    def _states(self) -> Iterator[State]:
        for cache in self.caches:
            yield from cache.states()


class Prefixes:
    """`budget` is the bytes that finished sequences may take. The least recently used go first."""

    def __init__(self, model: Any, budget: float = math.inf, drafts: bool = False) -> None:
        self.model = model
        self.budget = budget
        self.drafts = drafts
        self.entries: list[Entry] = []

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self.entries)

    def open(self, prompt: Ids, reuses: bool = True) -> Entry:
        """A running entry, whose caches hold as much of the prompt as could be found."""
        entry = Entry([self.model.new_cache(), *([self.model.mtp.new_cache()] if self.drafts else [])], prompt)
        lengths = [other.resumes_at(entry.ids) if reuses else 0 for other in self.entries]
        if length := max(lengths, default=0):
            source = self.entries[lengths.index(length)]
            replaces_it = source.gives_way_at(length)
            entry.go_on_from(source, length, shares_memory=replaces_it)
            self.entries.remove(source)
            self.entries += [] if replaces_it else [source]
        self.entries.append(entry)
        return entry

    def gain_by_waiting(self, prompt: Ids) -> int:
        """How many more of its tokens could be reused, once the running sequences have read their prompts."""
        ids = np.asarray(prompt)
        reading = [entry for entry in self.entries if entry.is_running and entry.length < entry.prompt_length]
        shares = [shared for entry in reading if (shared := shared_length(entry.ids, ids)) > entry.length]
        return max(shares) - max(entry.resumes_at(ids) for entry in self.entries) if shares else 0

    def close(self, entry: Entry, ids: Ids | None) -> None:
        """`ids` are its prompt and reply. With None it is dropped."""
        self.entries.remove(entry)
        if ids is not None and entry.length:
            entry.finish(ids)
            if self.model.ranks:  # all must evict alike
                entry.nbytes = int(self.model.ranks.largest(entry.nbytes))
            self.entries.append(entry)
            self.evict()

    def evict(self) -> None:
        excess = self.nbytes - self.budget
        for entry in [entry for entry in self.entries if not entry.is_running]:
            if excess > 0:
                self.entries.remove(entry)
                excess -= entry.nbytes


class Sizes:
    """The most memory that a running sequence takes, found by feeding the model a few tokens."""

    def __init__(self, model: Any, drafts: bool = False) -> None:
        with torch.no_grad():
            cache = model(torch.zeros(1, 2, dtype=torch.long), logits_to_keep=1).cache
        layers = cache.layers + cache.layers[-1:] * drafts  # the draft layer is like the model's last
        self.per_token = 2 * 8.0  # the ids
        self.fixed = 0
        for state in (state for layer in layers for state in layer.values()):
            for row in state.rows:
                if not isinstance(state, TokenBuffer):
                    self.fixed += _nbytes([row]) * (SNAPSHOTS + 2)
                    continue
                token = _token_bytes(row)
                if state.window is None:
                    self.per_token += GROWTH * token
                self.fixed += token * (SPARE_SLOTS + (state.window or 0)) * (SNAPSHOTS + 2 if state.window else 1)
        if model.ranks:
            self.fixed = int(model.ranks.largest(self.fixed))
            self.per_token = model.ranks.largest(self.per_token)

    def of(self, tokens: int) -> int:
        return math.ceil(self.fixed + self.per_token * tokens)

    def tokens_in(self, size: int) -> int:
        return max(0, int((size - self.fixed) / self.per_token))


def _token_bytes(row: TokenRow) -> int:
    return 0 if row.data is None else row.data[:, 0].nbytes


def _nbytes(rows: list[Row]) -> int:
    return sum(tensor.nbytes for row in rows for tensor in row.tensors())
