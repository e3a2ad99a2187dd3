"""Prefixes on disk, which outlast the process and what the memory can hold.

A sequence is stored in pieces, each named by a digest of the model, the owner and all the tokens up to its end. A turn
therefore writes only what is new, and conversations share the files of their common start. To go on from a length takes
the `tokens` file of that length and of each interval before it, and its `snapshot` file if the model needs one.
"""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moezoo.engine.cache_files import CacheFiles
from moezoo.engine.entry import BLOCK, SNAPSHOT_INTERVAL, Entry, Snapshot
from moezoo.engine.images import LARGEST_KEY
from moezoo.engine.model_state import model_digest
from moezoo.engine.sizes import example_caches
from moezoo.errors import CheckpointError
from moezoo.kernels.threads import worker_pool
from moezoo.ops.state import Row, State

Tensors = dict[str, Tensor]  # under "the state's number.the tensor's number"
READERS = 16  # at most
HEADER_BYTES = 128  # at most, for each tensor in a file


class Write(NamedTuple):
    future: Future[None]
    held_bytes: int  # of memory that it keeps from being freed


class DiskCache:
    def __init__(self, model: Any, files: CacheFiles, most_pending_bytes: int) -> None:
        self.model = model
        self.files = files
        self.most_pending_bytes = most_pending_bytes
        self._salt = model_digest(model)
        caches = example_caches(model, drafts=model.mtp is not None)
        self._examples = [state for cache in caches for state in cache.states()]
        self._writer = ThreadPoolExecutor(1, "moezoo-cache")
        self._writes: list[Write] = []
        self._has_warned = False

    @property
    def is_writing(self) -> bool:
        """While it is, no kept sequence's memory may be overwritten."""
        self._writes = [write for write in self._writes if not write.future.done()]
        return bool(self._writes)

    def flush(self) -> None:
        for write in self._writes:
            write.future.result()

    def store(self, entry: Entry) -> None:
        """A finished sequence. This only lists the tensors, and another thread writes them."""
        held_bytes = entry.nbytes + sum(
            row.nbytes for own in entry.snapshots.values() for rows in own.rows for row in rows
        )
        is_behind = (
            self.is_writing and held_bytes + sum(own.held_bytes for own in self._writes) > self.most_pending_bytes
        )
        if entry.length < BLOCK or is_behind:
            return
        try:
            self.model.check_files()
        except CheckpointError:  # it may have been computed with other weights than the digest's
            return
        self._writes.append(Write(self._writer.submit(self._write, self._pieces(entry)), held_bytes))

    def restore(self, entry: Entry, least: int) -> bool:
        """Fills a new entry's caches with the longest start that is stored, if that has at least so many tokens."""
        most = len(entry.ids) - 1  # the last token is always fed, for its logits
        while most >= least:
            length = self._among_ranks(self._longest(entry, most))
            if length < least:
                break
            rows = self._read(entry, length)
            if self._among_ranks(rows is not None):
                assert rows is not None
                self._fill(entry, length, rows)
                return True
            most = length - 1
        return False

    def _among_ranks(self, value: int) -> int:
        """The least. Each rank has files of its own, and all must go on from one length."""
        return -int(self.model.ranks.largest(-value)) if self.model.ranks else value

    def _names(self, entry: Entry, lengths: set[int]) -> dict[int, str]:
        """What follows the kind in each length's file names."""
        digests = entry.digests([length + entry.lookahead for length in sorted(lengths)], self._salt)
        return {length: f"-{length}-{digests[length + entry.lookahead].hex()}.moezoo" for length in sorted(lengths)}

    def _longest(self, entry: Entry, most: int) -> int:
        stored = self.files.lengths()
        longest = 0
        intervals = _intervals(most)
        for length, name in self._names(entry, {*intervals, *(own for own in stored.values() if own <= most)}).items():
            if f"tokens{name}" in stored and (f"snapshot{name}" in stored or not entry.needs_snapshots):
                longest = length
            elif f"tokens{name}" not in stored and length in intervals:
                break
        return longest

    def _read(self, entry: Entry, length: int) -> dict[int, Row] | None:
        """Each state's row, by its number. None if a file is missing or damaged."""
        names = self._names(entry, {*_intervals(length), length})
        earlier = {f"tokens{name}": stop for stop, name in names.items() if stop < length}
        last = [f"{kind}{names[length]}" for kind in ("tokens", "snapshot")[: 1 + entry.needs_snapshots]]
        self.files.mark_used([*earlier, *last])
        states = self._examples
        rows: dict[int, Row] = {}
        for name in last:
            if (tensors := self.files.read(name)) is None:
                return None
            rows |= {i: states[i].restore(states[i].rows[0], own, length) for i, own in _by_state(tensors).items()}

        def read_earlier(name: str) -> bool:
            tensors = self.files.read(name)
            for number, own in _by_state(tensors or {}).items():
                states[number].restore_earlier(rows[number], own, earlier[name])
            return tensors is not None

        with worker_pool(READERS) as readers:
            return rows if all(list(readers.map(read_earlier, earlier))) else None

    def _fill(self, entry: Entry, length: int, rows: dict[int, Row]) -> None:
        for number, state in enumerate(entry.states()):
            if number in rows:
                state.form, state.rows = self._examples[number].form, [rows[number]]
        for cache in entry.caches:
            cache.move_to(torch.tensor(entry.ids[None, :length], device=self.model.device), [length])
        entry.take_snapshots([length])

    def _pieces(self, entry: Entry) -> dict[str, Tensors]:
        """The sequence's files, the most useful first. They end before any image, whose tower the digest leaves out."""
        images = np.flatnonzero(entry.ids <= LARGEST_KEY)
        end = min([entry.length, len(entry.ids) - entry.lookahead, *(int(own) - entry.lookahead for own in images[:1])])
        points = {*entry.snapshots} if entry.needs_snapshots else {entry.prompt_length - 1, end}
        names = self._names(entry, {*_intervals(end), *(point for point in points if BLOCK <= point <= end)})
        states = list(enumerate(entry.states()))
        whole = [(number, state, state.rows) for number, state in states if state.keeps_every_token]
        pieces = {f"tokens{name}": _exported(whole, length) for length, name in names.items()}
        for length in sorted(entry.snapshots.keys() & names.keys(), reverse=True):
            pieces[f"snapshot{names[length]}"] = _exported(_with_rows(states, entry.snapshots[length]), length)
        return pieces

    def _write(self, pieces: dict[str, Tensors]) -> None:
        sizes = {name: sum(own.nbytes + HEADER_BYTES for own in tensors.values()) for name, tensors in pieces.items()}
        totals = np.cumsum([size + HEADER_BYTES for size in sizes.values()])
        fitting = [name for name, total in zip(pieces, totals, strict=True) if total <= self.files.most_bytes]
        stored = self.files.lengths()
        missing = [name for name in fitting if name not in stored]
        self.files.mark_used(fitting)
        try:
            self.files.make_room(sum(sizes[name] + HEADER_BYTES for name in missing))
            for name in missing:
                self.files.write(name, pieces[name])
        except (OSError, MemoryError) as error:
            if not self._has_warned:
                cause = getattr(error, "strerror", None) or "there is no memory left"
                logging.getLogger("moezoo").warning("a prefix was not kept in %s: %s", self.files.folder, cause)
            self._has_warned = True
        self.files.mark_used(fitting)
        self.files.make_room(0)  # another server may have written too


def _intervals(length: int) -> range:
    """The ends of the whole intervals within a length. As for a snapshot, each is a token early."""
    return range(SNAPSHOT_INTERVAL - 1, length + 1, SNAPSHOT_INTERVAL)


def _with_rows(states: list[tuple[int, State]], snapshot: Snapshot) -> list[tuple[int, State, list[Row]]]:
    forgetful = [(number, state) for number, state in states if not state.keeps_every_token]
    return [(number, state, rows) for (number, state), rows in zip(forgetful, snapshot.rows, strict=True)]


def _exported(states: list[tuple[int, State, list[Row]]], length: int) -> Tensors:
    start = max(_intervals(length - 1), default=0)
    used = [(number, state, row) for number, state, rows in states for row in rows if row.tensors()]
    return {
        f"{number}.{place}": tensor
        for number, state, row in used
        for place, tensor in enumerate(state.export(row, start, length))
    }


def _by_state(tensors: Tensors) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for number, place in sorted(tuple(map(int, key.split("."))) for key in tensors):
        found.setdefault(number, []).append(tensors[f"{number}.{place}"])
    return found
