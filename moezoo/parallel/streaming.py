"""For a long prompt, the CPU's experts visit the device a piece at a time. One is copied while the last is used."""

import os
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from math import ceil
from threading import Lock

import torch
from torch import nn

from moezoo.layers.mlp import Experts
from moezoo.parallel.device import beside_other_work, finish

DEFAULT_GIBIBYTES = 2.0
TURN = Lock()  # one thread at a time streams or swaps experts

Piece = tuple[int, slice]  # a layer, and some of its experts


@cache
def helper_thread(process: int, job: str) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so each process has its own."""
    return ThreadPoolExecutor(1, thread_name_prefix=f"moezoo-{job}")


def stream_budget() -> int:
    """In bytes."""
    setting = os.environ.get("MOEZOO_STREAM_MEMORY") or str(DEFAULT_GIBIBYTES)
    if not (setting.replace(".", "", 1).isdecimal() and float(setting) > 0):
        raise ValueError(f"MOEZOO_STREAM_MEMORY must be a positive number of GiB, not {setting!r}")
    return int(float(setting) * 2**30)


def expert_bytes(experts: Experts) -> int:
    return sum(tensor.nbytes for tensor in (*experts.parameters(), *experts.buffers())) // experts.count


def copy_of(experts: Experts, chosen: slice | list[int], device: torch.device) -> Experts:
    """Some of the experts, on the device and in their own format."""
    count = len(range(experts.count)[chosen]) if isinstance(chosen, slice) else len(chosen)
    with torch.device("meta"):
        copy = experts.resized(experts.up_proj.shape[-2], count)
    for source, target in zip(experts.projections().values(), copy.projections().values(), strict=True):
        target.store(source.stored.map(lambda part: part.detach()[chosen].to(device), target.shape))
        target.bias = None if source.bias is None else nn.Parameter(source.bias.detach()[chosen].to(device))
    return copy.requires_grad_(False)


class Streamer:
    """At most two pieces are on the device, and together they fit the budget."""

    def __init__(self, threshold: int, budget: int) -> None:
        self.threshold = threshold
        self.budget = budget
        self.layers: list[Experts] = []  # in the order of their use
        self._coming: tuple[Piece, Future[Experts]] | None = None

    def add(self, experts: Experts) -> int:
        """Returns the layer's number."""
        if (least := 2 * expert_bytes(experts)) > self.budget:
            raise ValueError(f"gpu_prefill_threshold needs MOEZOO_STREAM_MEMORY of {least / 2**30:.2g} GiB or more")
        self.layers.append(experts)
        return len(self.layers) - 1

    def visit(self, layer: int, device: torch.device) -> Generator[tuple[slice, Experts], None, None]:
        """Each piece of a layer. The caller must have let go of one before it asks for the next."""
        pieces = self._pieces(layer)
        for piece, following in zip(pieces, [*pieces[1:], *self._pieces(layer + 1)[:1], None], strict=False):
            if self._coming is None or self._coming[0] != piece:
                self.forget()
                self._start(piece, device)
            assert self._coming
            experts = self._coming[1].result()
            self._coming = None
            if following:
                self._start(following, device)
            try:
                yield piece[1], experts
            finally:
                finish(device)  # before its memory goes to another copy
                del experts

    def forget(self) -> None:
        """Drops a copy that an interrupted pass left, since the weights may have changed."""
        if coming := self._coming:
            self._coming = None
            coming[1].exception()

    def _pieces(self, layer: int) -> list[Piece]:
        if layer == len(self.layers):
            return []
        count = self.layers[layer].count
        size = ceil(count / ceil(count / max(1, self.budget // 2 // expert_bytes(self.layers[layer]))))
        return [(layer, slice(start, min(start + size, count))) for start in range(0, count, size)]

    def _start(self, piece: Piece, device: torch.device) -> None:
        def copy() -> Experts:
            with beside_other_work(device):
                return copy_of(self.layers[piece[0]], piece[1], device)

        self._coming = piece, helper_thread(os.getpid(), "copies").submit(copy)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_coming": None}
