"""Prefix reuse: finished and running sequences are kept, and a prompt goes on from the longest start that it shares.

Keys, values and latents can go on from any length. A sliding window or a recurrent state cannot go back, so a
sequence keeps snapshots of those, and goes on only from one of them.

A client sees how much of its prompt was reused, in the usage and in the time taken. If that could be any length, it
could read another's text by guessing a token at a time. So a match counts only up to one of the sequence's boundaries.
"""

import hashlib
import math
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from moezoo.engine.model_state import model_state
from moezoo.layers.cache import Cache
from moezoo.ops.state import Row, State

NEAR = 16  # tokens that are cheaper to read again than to keep a snapshot or a sequence for
SNAPSHOTS = 8  # of one sequence
BLOCK = 128  # tokens between the boundaries inside a message

Ids = Sequence[int] | np.ndarray
Snapshot = list[list[Row]]  # the rows of each state that cannot go back


def shared_length(a: Ids, b: Ids) -> int:
    count = min(len(a), len(b))
    differences = np.flatnonzero(np.asarray(a[:count]) != np.asarray(b[:count]))
    return int(differences[0]) if len(differences) else count


class Entry:
    """One sequence's state: the model's cache, and after it the draft layer's, if that is in use."""

    def __init__(self, caches: list[Cache], prompt: Ids, boundaries: Iterable[int], owner: int) -> None:
        self.caches = caches
        self.ids = np.asarray(prompt, np.int64)  # which the caches hold a start of
        self.boundaries = {*boundaries, len(prompt)}  # beside the multiples of BLOCK
        self.pool = owner, len(caches)  # it shares only with sequences of the same owner that have the same caches
        self.prompt_length = len(prompt)
        self.snapshots: dict[int, Snapshot] = {}  # by length
        self.is_running = True
        self.nbytes = 0  # known once it no longer runs
        self.needs_snapshots = not all(state.keeps_every_token for state in self._states())

    @property
    def length(self) -> int:
        return min(cache.length for cache in self.caches)

    def matches(self, prompt: np.ndarray) -> int:
        """The last boundary up to which the prompt has the same ids."""
        shared = shared_length(self.ids, prompt)
        return max([shared - shared % BLOCK, *(length for length in self.boundaries if length <= shared)])

    def resumes_at(self, matched: int, prompt_length: float = math.inf) -> int:
        """For a prompt that matches so much. Its last token is always fed, for its logits."""
        lookahead = len(self.caches) - 1  # the draft layer's slot t has seen token t + 1
        most = int(min(matched - lookahead, prompt_length - 1, self.length))
        if self.needs_snapshots:
            return max((length for length in self.snapshots if length <= most), default=0)
        return max(most, 0)

    def useful_boundaries(self) -> list[int]:
        """Those from which a prompt gains more than from the one before."""
        firsts: dict[int, int] = {}
        for length in sorted({*self.boundaries, *range(BLOCK, len(self.ids) + 1, BLOCK)}):
            firsts.setdefault(self.resumes_at(length), length)
        return [length for gain, length in firsts.items() if gain]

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
        matched = source.matches(self.ids)
        self.boundaries |= {at for at in source.boundaries if at <= matched}

    def finish(self, ids: Ids) -> None:
        self.ids = np.array(ids, np.int64)
        self.boundaries |= {len(ids) - 1, len(ids)}  # the whole reply, without and with the token that ended it
        self.take_snapshot()
        self.is_running = False
        rows = [row for snapshot in self.snapshots.values() for rows in snapshot for row in rows]
        self.nbytes = sum(cache.nbytes for cache in self.caches) + sum(row.nbytes for row in rows) + 2 * self.ids.nbytes

    def _states(self) -> Iterator[State]:
        for cache in self.caches:
            yield from cache.states()


class Index:
    """Finished sequences by the digests of their starts, so that finding one costs the same however many there are."""

    def __init__(self) -> None:
        self._holders: dict[bytes, dict[Entry, None]] = {}  # the latest last
        self._digests: dict[Entry, dict[int, bytes]] = {}  # by length
        self._lengths = Counter[int]()  # of all those starts

    def add(self, entry: Entry) -> None:
        self._digests[entry] = _digests(entry, entry.useful_boundaries())
        for length, digest in self._digests[entry].items():
            self._holders.setdefault(digest, {})[entry] = None
            self._lengths[length] += 1

    def remove(self, entry: Entry) -> None:
        for length, digest in self._digests.pop(entry).items():
            del self._holders[digest][entry]
            self._lengths[length] -= 1
            if not self._holders[digest]:
                del self._holders[digest]
            if not self._lengths[length]:
                del self._lengths[length]

    def candidates(self, entry: Entry) -> list[Entry]:
        """The latest holders of the two longest starts. A match of the whole prompt may lack the snapshot before it."""
        lengths = sorted(length for length in self._lengths if length <= len(entry.ids))
        found = [self._holders[digest] for digest in _digests(entry, lengths).values() if digest in self._holders]
        return [next(reversed(holders)) for holders in found[:-3:-1]]


def _digests(entry: Entry, lengths: list[int]) -> dict[int, bytes]:
    """Of the pool and each of these starts, which come in rising order."""
    running = hashlib.sha256(repr(entry.pool).encode())
    digests = {}
    for start, stop in zip([0, *lengths], lengths, strict=False):
        running.update(entry.ids[start:stop].tobytes())
        digests[stop] = running.digest()
    return digests


class Prefixes:
    """Finished sequences may take `budget` bytes, and `most` are kept. The least recently used go first."""

    def __init__(self, model: Any, budget: float) -> None:
        self.model = model
        self.budget = budget
        self.most = math.inf
        self._model_state = model_state(model)
        self.clear()

    def clear(self) -> None:
        """The sequences that are running go on, but are neither shared nor kept."""
        self.running: list[Entry] = []
        self.finished: OrderedDict[Entry, None] = OrderedDict()  # the latest last
        self.nbytes = 0  # of the finished ones
        self._index = Index()

    def check_model(self) -> None:
        """After an edit to the model, no sequence so far may be reused, finished or running."""
        if (state := model_state(self.model)) != self._model_state:
            self.clear()
            self._model_state = state

    def open(self, entry: Entry, reuses: bool) -> None:
        """Fills a new entry's caches with as much of its prompt as can be found."""
        source, length = self._best_source(entry) if reuses else (None, 0)
        if source and length:
            replaces_it = source.gives_way_at(length)
            if replaces_it:
                self._drop(source)
            elif not source.is_running:
                self.finished.move_to_end(source)
            entry.go_on_from(source, length, shares_memory=replaces_it)
        self.running.append(entry)

    def gain_by_waiting(self, entry: Entry) -> int:
        """How many more of its tokens could be reused, once the running sequences have read their prompts."""
        reading = [other for other in self.running if other.pool == entry.pool and other.length < other.prompt_length]
        matches = [matched for other in reading if (matched := other.matches(entry.ids)) > other.length]
        return max(matches) - self._best_source(entry)[1] if matches else 0

    def close(self, entry: Entry, ids: Ids | None) -> None:
        """`ids` are its prompt and reply. With None it is dropped."""
        self.check_model()
        if entry not in self.running:
            return
        self.running.remove(entry)
        if ids is not None and entry.length:
            entry.finish(ids)
            if self.model.ranks:  # all must evict alike
                entry.nbytes = int(self.model.ranks.largest(entry.nbytes))
            self._index.add(entry)
            self.finished[entry] = None
            self.nbytes += entry.nbytes
            self.evict()

    def evict(self) -> None:
        while self.finished and (self.nbytes > self.budget or len(self.finished) > self.most):
            self._drop(next(iter(self.finished)))

    def _best_source(self, entry: Entry) -> tuple[Entry | None, int]:
        sources = self._index.candidates(entry) + [other for other in self.running if other.pool == entry.pool]
        lengths = [(source, source.resumes_at(source.matches(entry.ids), len(entry.ids))) for source in sources]
        return max(lengths, key=lambda pair: pair[1], default=(None, 0))

    def _drop(self, entry: Entry) -> None:
        del self.finished[entry]
        self.nbytes -= entry.nbytes
        self._index.remove(entry)
