"""Prefix reuse: finished and running sequences are kept, and a prompt goes on from the longest start that it shares."""

import math
from collections import Counter, OrderedDict
from typing import Any

from moezoo.engine.disk_cache import DiskCache
from moezoo.engine.entry import BLOCK, NEAR, SNAPSHOTS, Entry, Ids, Snapshot
from moezoo.engine.model_state import model_state

SNAPSHOT_SHARE = 1 / 3  # of the cache memory, at most, for one sequence's snapshots
MOST_SNAPSHOTS = 64


class Index:
    """Finished sequences by the digests of their starts, so that finding one costs the same however many there are."""

    def __init__(self) -> None:
        self._holders: dict[bytes, dict[Entry, None]] = {}  # the latest last
        self._digests: dict[Entry, dict[int, bytes]] = {}  # by length
        self._lengths = Counter[int]()  # of all those starts

    def add(self, entry: Entry) -> None:
        self._digests[entry] = entry.digests(entry.useful_boundaries())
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
        found = [self._holders[digest] for digest in entry.digests(lengths).values() if digest in self._holders]
        return [next(reversed(holders)) for holders in found[:-3:-1]]


class Prefixes:
    """Finished sequences may take `budget` bytes, and `most` are kept. The least recently used go first."""

    def __init__(self, model: Any, budget: float, snapshot_bytes: int) -> None:
        """`snapshot_bytes` is 0 if it is not known."""
        self.model = model
        self.snapshot_bytes = snapshot_bytes
        fitting = int(SNAPSHOT_SHARE * budget // snapshot_bytes) if snapshot_bytes else 0
        self.most_snapshots = min(max(fitting, SNAPSHOTS), MOST_SNAPSHOTS)
        self.disk: DiskCache | None = None
        self.budget = budget
        self.most = math.inf
        self._model_state = model_state(model)
        self.clear()

    def clear(self) -> None:
        """The sequences that are running go on, but are neither shared nor kept."""
        self.running: list[Entry] = []
        self.finished: OrderedDict[Entry, None] = OrderedDict()  # the latest last
        self._cache_bytes = 0  # of the finished ones
        self._snapshots = Counter[Snapshot]()  # how many of those hold each
        self._index = Index()

    @property
    def nbytes(self) -> int:
        """Of the finished sequences, and of the running ones' snapshots beyond those that were reserved for them."""
        extra = sum(max(0, len(entry.snapshots) - SNAPSHOTS) for entry in list(self.running))
        return self._cache_bytes + self.snapshot_bytes * (len(self._snapshots) + extra)

    def check_model(self) -> None:
        """After an edit to the model, no sequence so far may be reused, finished or running."""
        if (state := model_state(self.model)) != self._model_state:
            self.clear()
            self._model_state = state

    def open(self, entry: Entry, reuses: bool) -> None:
        """Fills a new entry's caches with as much of its prompt as can be found."""
        if reuses:
            self._note_fork(entry)
            source, length = self._best_source(entry)
            is_restored = self.disk and self.disk.restore(entry, least=length + BLOCK)
            if source and length and not is_restored:
                self._go_on(entry, source, length)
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
            entry.thin_snapshots(self.most_snapshots)
            if self.model.ranks:  # all must evict alike
                entry.nbytes = int(self.model.ranks.largest(entry.nbytes))
            self._index.add(entry)
            self.finished[entry] = None
            self._cache_bytes += entry.nbytes
            self._snapshots.update(entry.snapshots.values())
            if self.disk:
                self.disk.store(entry)
            self.evict()

    def evict(self) -> None:
        for entry in self.running:
            entry.thin_snapshots(self.most_snapshots)
        while self.finished and (self.nbytes > self.budget or len(self.finished) > self.most):
            self._drop(next(iter(self.finished)))
        while self.nbytes > max(self.budget, 0):
            richest = max(self.running, key=lambda entry: len(entry.snapshots))
            richest.thin_snapshots(len(richest.snapshots) - 1)

    def _go_on(self, entry: Entry, source: Entry, length: int) -> None:
        replaces_it = source.gives_way_at(length)
        if replaces_it:
            self._drop(source)
        elif not source.is_running:
            self.finished.move_to_end(source)
        is_being_written = self.disk is not None and self.disk.is_writing
        entry.go_on_from(source, length, shares_memory=replaces_it and not is_being_written)

    def _note_fork(self, entry: Entry) -> None:
        """Where two prompts have parted, a third is likely to."""
        for source in self._sources(entry) if entry.needs_snapshots else ():
            if NEAR < (matched := source.matches(entry.ids)) < min(source.prompt_length, entry.prompt_length) - NEAR:
                entry.forks.add(matched - 1)

    def _sources(self, entry: Entry) -> list[Entry]:
        return self._index.candidates(entry) + [other for other in self.running if other.pool == entry.pool]

    def _best_source(self, entry: Entry) -> tuple[Entry | None, int]:
        lengths = [(own, own.resumes_at(own.matches(entry.ids), len(entry.ids))) for own in self._sources(entry)]
        return max(lengths, key=lambda pair: pair[1], default=(None, 0))

    def _drop(self, entry: Entry) -> None:
        del self.finished[entry]
        self._cache_bytes -= entry.nbytes
        for snapshot in entry.snapshots.values():
            self._snapshots[snapshot] -= 1
            if not self._snapshots[snapshot]:
                del self._snapshots[snapshot]
        self._index.remove(entry)
