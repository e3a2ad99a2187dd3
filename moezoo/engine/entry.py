"""One sequence's state as prefix reuse sees it: where another prompt may match it, and where that can go on from.

Keys, values and latents can go on from any length. A sliding window or a recurrent state cannot go back, so a
sequence keeps snapshots of those, and goes on only from one of them.

A client sees how much of its prompt was reused, in the usage and in the time taken. If that could be any length, it
could read another's text by guessing a token at a time. So a match counts only up to one of the sequence's boundaries.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moezoo.layers.cache import Cache
from moezoo.ops.state import Row, State

NEAR = 16  # tokens that are cheaper to read again than to keep a snapshot or a sequence for
SNAPSHOTS = 8  # that a sequence is sure of. More take only memory that is spare
SNAPSHOT_INTERVAL = 512  # tokens
OPENING = 16_384  # tokens within which conversations often part: an agent's system prompt and tools
BLOCK = 128  # tokens between the boundaries inside a message

Ids = Sequence[int] | np.ndarray


@dataclass(eq=False)
class Snapshot:
    """Several sequences may hold it, and none changes it."""

    rows: list[list[Row]]  # of each state that cannot go back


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
        self.forks: set[int] = set()  # the lengths of the snapshots just before two prompts were seen to part
        self.is_running = True
        self.nbytes = 0  # without the snapshots. Known once it no longer runs
        self.needs_snapshots = not all(state.keeps_every_token for state in self.states())

    @property
    def length(self) -> int:
        return min(cache.length for cache in self.caches)

    @property
    def lookahead(self) -> int:
        """The draft layer's slot t has seen token t + 1."""
        return len(self.caches) - 1

    def digests(self, lengths: list[int], salt: bytes = b"") -> dict[int, bytes]:
        """Of the pool and each of these starts, which come in rising order."""
        running = hashlib.sha256(salt + repr(self.pool).encode())
        digests = {}
        for start, stop in zip([0, *lengths], lengths, strict=False):
            running.update(self.ids[start:stop].tobytes())
            digests[stop] = running.digest()
        return digests

    def matches(self, prompt: np.ndarray) -> int:
        """The last boundary up to which the prompt has the same ids."""
        shared = shared_length(self.ids, prompt)
        return max([shared - shared % BLOCK, *(length for length in self.boundaries if length <= shared)])

    def resumes_at(self, matched: int, prompt_length: float = math.inf) -> int:
        """For a prompt that matches so much. Its last token is always fed, for its logits."""
        most = int(min(matched - self.lookahead, prompt_length - 1, self.length))
        if self.needs_snapshots:
            return max((length for length in self.snapshots if length <= most), default=0)
        return max(most, 0)

    def useful_boundaries(self) -> list[int]:
        """Those that give a prompt more than the one before does, and the first block, by which to find a fork."""
        firsts: dict[int, int] = {}
        lengths = {*self.boundaries, *range(BLOCK, len(self.ids) + 1, BLOCK)}
        for length in sorted(lengths):
            firsts.setdefault(self.resumes_at(length), length)
        return sorted({length for gain, length in firsts.items() if gain} | {BLOCK} & lengths)

    def gives_way_at(self, length: int) -> bool:
        """Whether a prompt that shares so much takes this one's memory, with no copy. The rest is then lost."""
        loses_little = self.length - length <= max(NEAR, length // 4)
        return not self.is_running and length >= self.prompt_length - NEAR and loses_little

    def take_snapshots(self, lengths: Sequence[int]) -> None:
        states = [state for state in self.states() if not state.keeps_every_token]
        for length in lengths if states else ():
            if all(cache.reaches(length) for cache in self.caches):  # after an interrupt, they may not
                self.snapshots[length] = Snapshot(
                    [[state.row_at(row, length) for row in state.rows] for state in states]
                )

    def thin_snapshots(self, most: int) -> None:
        """Drops those that are worth least. The last three serve the next turn, and stay."""
        while len(self.snapshots) > most:
            lengths = [0, *sorted(self.snapshots)]
            neighbours = list(zip(lengths, lengths[1:], lengths[2:-2], strict=False))
            del self.snapshots[min(neighbours, key=lambda three: self._worth(*three))[1]]

    def _worth(self, before: int, length: int, after: int) -> float:
        """The tokens that a snapshot saves, times the chance that a prompt parts between it and the next."""
        chance = 1.0 if length in self.forks else (after - length) / OPENING * min(1, OPENING / length) ** 2
        return (length - before) * chance

    def go_on_from(self, source: "Entry", length: int, shares_memory: bool) -> None:
        """With `shares_memory`, `source` must not be used again."""
        snapshot = iter(source.snapshots[length].rows if self.needs_snapshots else ())
        for state, theirs in zip(self.states(), source.states(), strict=True):
            state.form = theirs.form
            if not state.keeps_every_token:
                state.rows = [state.row_at(row, length) for row in next(snapshot)]
            else:
                state.rows = theirs.rows if shares_memory else [state.row_at(row, length) for row in theirs.rows]
        for cache, other in zip(self.caches, source.caches, strict=True):
            cache.token_ids = other.token_ids[:, :length].clone()
            cache.lengths = [length]
        self.snapshots = {at: rows for at, rows in source.snapshots.items() if at <= length}
        self.forks |= source.forks & self.snapshots.keys()
        matched = source.matches(self.ids)
        self.boundaries |= {at for at in source.boundaries if at <= matched}

    def finish(self, ids: Ids) -> None:
        self.ids = np.array(ids, np.int64)
        self.boundaries |= {len(ids) - 1, len(ids)}  # the whole reply, without and with the token that ended it
        self.take_snapshots([self.length])
        self.is_running = False
        self.nbytes = sum(cache.nbytes for cache in self.caches) + 2 * self.ids.nbytes

    def states(self) -> Iterator[State]:
        for cache in self.caches:
            yield from cache.states()
