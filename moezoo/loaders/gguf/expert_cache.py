"""The experts of a GGUF file that is larger than memory: the most used ones, repacked, and reads of the others."""

import threading
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moezoo.formats.weights import Weight, allocate_lasting
from moezoo.kernels.threads import reader_pool
from moezoo.loaders.encodings.stored import InFile
from moezoo.loaders.files import Entry, bytes_of
from moezoo.loaders.gguf.direct import DirectReader
from moezoo.loaders.gguf.tensors import check_scales
from moezoo.ops.matrices import handle

READERS = 16  # an SSD reaches its rate only with many reads in flight
MEMORY = 0.995  # the weight of an expert's uses, one pass later
MOST_USES = 16  # that one pass counts as, so that a long prompt does not outweigh the reply
BUSY_SHARE = 0.75  # of a layer's experts. A pass that needs so many will need most of the next layer's too


class StoredStack(NamedTuple):
    """One projection of one layer's experts."""

    stored: InFile
    rows: slice  # of each matrix in the file, which may hold the gate and the up projection together
    shape: tuple[int, ...]
    bias: Tensor | None

    def empty(self, count: int) -> Weight:
        shape = count, *self.shape[1:]
        repacking = self.stored.repacking
        return repacking.empty(shape) if repacking else Weight.of(allocate_lasting(shape, self.stored.entry.dtype))

    def entry_of(self, expert: int) -> Entry:
        return self.stored.entry[expert][self.rows]


class ExpertCache:
    """Layers of one layout share a stack of slots. Only one pass may use it at a time, while it holds `lock`."""

    # With a `__dict__`, a replay would take these for a layer's settings, and record again whenever one changed.
    __slots__ = (
        "_is_changing",
        "_is_checked",
        "_pool",
        "_reads",
        "_targets",
        "biases",
        "experts",
        "handles",
        "holders",
        "layers",
        "lock",
        "places",
        "reader",
        "stacks",
        "uses",
    )

    def __init__(self, layers: list[list[StoredStack]], slots: int, reader: DirectReader) -> None:
        self.layers = layers
        self.reader = reader
        self.experts = layers[0][0].shape[0]
        self.stacks = [own.empty(slots) for own in layers[0]]
        self.biases = [None if own.bias is None else own.bias.new_zeros(slots, own.shape[1]) for own in layers[0]]
        self.handles = [handle(stack, bias) for stack, bias in zip(self.stacks, self.biases, strict=True)]
        # The readers use NumPy's views. Each of torch's ops gives up the GIL, and must then queue for it again.
        self._targets = [
            own.stored.repacking.targets(stack) if own.stored.repacking else []
            for own, stack in zip(layers[0], self.stacks, strict=True)
        ]
        self.lock = threading.Lock()
        self.uses = np.zeros((len(layers), self.experts))
        self.places = np.full((len(layers), self.experts), -1)  # each expert's slot
        self.holders = np.full(slots, -1)  # each slot's expert, counted through all the layers
        self._is_checked = np.zeros((len(layers), self.experts), bool)
        self._reads: dict[int, list[Future[None]]] = {}  # by slot, until they have been waited for
        self._pool = reader_pool(READERS)
        self._is_changing = False  # if it is still set at the next pass, an interrupt or a failed read has left damage

    def fetch(self, layer: int, ids: np.ndarray) -> np.ndarray:
        """ids [token, top_k] -> the slot of each of the layer's experts, valid for those that are named"""
        if self._is_changing:
            self._clear()
        counts = np.bincount(ids.ravel(), minlength=self.experts)
        if len(counts) > self.experts:
            raise ValueError(f"expert id {len(counts) - 1} is outside 0 to {self.experts - 1}")
        self._is_changing = True
        self.uses[layer] = MEMORY * self.uses[layer] + counts * min(1, MOST_USES / max(1, len(ids)))
        wanted = np.flatnonzero(counts)
        self._start_reads(layer, wanted, [])
        slots = self.places[layer, wanted]
        is_busy = len(ids) > 1 and len(wanted) >= BUSY_SHARE * self.experts
        if is_busy and layer + 1 < len(self.layers) and len(self.holders) >= 2 * self.experts:
            # These go on while this layer computes.
            self._start_reads(layer + 1, np.arange(self.experts), slots.tolist())
        for slot in slots.tolist():
            self._wait(slot)
        self._is_changing = False
        return self.places[layer]

    def _start_reads(self, layer: int, wanted: np.ndarray, kept: list[int]) -> None:
        """Each missing expert takes the slot of the least used one that is neither wanted nor `kept`."""
        places = self.places[layer, wanted]
        missing = wanted[places < 0]
        if not len(missing):
            return
        worth = np.where(self.holders < 0, -1, self.uses.ravel()[self.holders])
        worth[places[places >= 0]] = worth[kept] = np.inf
        for expert, slot in zip(missing.tolist(), np.argpartition(worth, len(missing) - 1).tolist(), strict=False):
            self._wait(slot)
            if self.holders[slot] >= 0:
                self.places.ravel()[self.holders[slot]] = -1
            self.holders[slot], self.places[layer, expert] = layer * self.experts + expert, slot
            checks = not self._is_checked[layer, expert]
            jobs = range(len(self.stacks))
            self._reads[slot] = [self._pool.submit(self._read, layer, expert, slot, own, checks) for own in jobs]
            self._is_checked[layer, expert] = True

    def _read(self, layer: int, expert: int, slot: int, projection: int, checks: bool) -> None:
        stack, target, bias = self.layers[layer][projection], self.stacks[projection], self.biases[projection]
        entry = stack.entry_of(expert)
        data = self.reader.read(entry)
        if stack.stored.repacking:
            for part, slots in self._targets[projection]:
                part.fill(data.reshape(1, *entry.shape), slots[slot : slot + 1])
            if checks:
                check_scales(target[slot], entry)
        else:
            bytes_of(target.data[slot])[:] = data.data
        if bias is not None and stack.bias is not None:
            bias.numpy()[slot] = stack.bias.numpy()[expert]

    def _wait(self, slot: int) -> None:
        for read in self._reads.pop(slot, ()):
            read.result()

    def _clear(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._pool, self._reads = reader_pool(READERS), {}
        self.places[:] = self.holders[:] = -1
        self._is_checked[:] = False
