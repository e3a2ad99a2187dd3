"""A record of one pass's kernel calls, which the following decode steps replay with no Python in between.

Streaming the weights evicts everything else from the CPU's caches, so in decode even a few calls from Python for each
layer take a fifth of the time. A replay repeats the calls on the same arrays, further along in the caches.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy
from torch.nn.functional import pad

from moezoo.layers.cache import RecurrentState, TokenBuffer
from moezoo.layers.step import Step
from moezoo.ops.native import Kernels

Array = np.ndarray


class Tape:
    """Whatever computes on the pass's arrays must go through `ops` or `call`, or a replay would leave it out."""

    def __init__(self, kernels: Kernels, step: Step) -> None:
        self.kernels, self.ops = kernels, kernels.recording_ops()
        self.step, self.past = copy.copy(step), step.past  # callbacks hold this step, and a replay refills it
        self.rotation: tuple | None = None
        if step.rotation:
            cos, sin, interleaved = step.rotation
            self.rotation = as_array(cos).copy(), as_array(sin).copy(), interleaved
        self.entries: list[Callable[[int], None]] = []  # each takes the slots that the caches have gained
        self.buffers: list[tuple[TokenBuffer, Tensor | None]] = []
        self.recurrences: list[tuple[RecurrentState, list[Tensor], tuple[Tensor, ...]]] = []
        self.mask, self.room = step.mask, 1 << 30  # a replay may lie up to `room` slots further on

    def append(
        self, buffer: TokenBuffer, x: Array, dtype: torch.dtype, rotation: tuple | None = None
    ) -> tuple[Array, int]:
        """`buffer.append`, after RoPE. Returns the whole buffer and its length. Replays end when it fills or moves."""
        slots, end = buffer.reserve(self.past, x.shape, dtype)
        self.ops.store(x, rotation, slots, end)
        self.buffers.append((buffer, buffer.data))
        return slots, end

    def advance(self, kept: RecurrentState, op: Callable[..., tuple[Array, Array]], *inputs: Array) -> Array:
        """`kept.advance`. Replays write to two states in turn, so an interrupted one leaves the last whole."""
        old = as_array(kept.state)
        out, new = op(old, *inputs, spare := np.empty_like(old))
        pair, log = [from_numpy(new), from_numpy(spare)], tuple(map(from_numpy, inputs))  # the newer state first
        self.recurrences.append((kept, pair, log))
        kept.adopt(pair[0], log)
        return out

    def call(self, function: Callable[..., Array], *inputs: Any) -> Array:
        """Calls Python, now and in every replay. It gets copies of the arrays, so a hook may keep or change them."""

        def result() -> Array:
            return function(*(x.copy() if isinstance(x, Array) else x for x in inputs))

        self.flush()
        out = result().copy()
        self.entries.append(lambda _: np.copyto(out, result()))
        return out

    def flush(self) -> None:
        """Makes the calls that are pending. Until then their results hold nothing."""
        if recording := self.ops.take_recording():
            recording.play(0)
            self.entries.append(recording.play)
            self.room = min(self.room, recording.room)

    def can_replay(self, step: Step) -> bool:
        if not (0 <= step.past - self.past <= self.room and _continues(step.mask, self.mask)):
            return False
        settled = all(kept.state is kept.base is pair[0] for kept, pair, _ in self.recurrences)
        return settled and all(buffer.data is data for buffer, data in self.buffers)

    def replay(self, step: Step) -> None:
        self.step.__dict__ = vars(step).copy()
        if self.rotation and step.rotation:
            self.rotation[0][...], self.rotation[1][...] = step.rotation.cos.numpy(), step.rotation.sin.numpy()
        room, self.room = self.room, -1  # a replay that is interrupted is the last
        for entry in self.entries:
            entry(step.past - self.past)
        for kept, pair, inputs in self.recurrences:
            pair.reverse()
            kept.adopt(pair[0], inputs)
        self.room = room


class Value:
    """Stands for a tensor in the `forward` of a module that only connects its children."""

    def __init__(self, tape: Tape, array: Array) -> None:
        self.tape, self.array, self.shape = tape, array, array.shape

    def reshape(self, *shape: Any) -> "Value":
        return Value(self.tape, self.array.reshape(*shape))

    def __mul__(self, scale: float) -> "Value":
        return Value(self.tape, self.tape.ops.combine(self.array, scale))

    def __add__(self, other: "Value") -> "Value":
        return Value(self.tape, self.tape.ops.combine(self.array, offset=other.array))


def _continues(mask: Tensor | None, earlier: Tensor | None) -> bool:
    if mask is None or earlier is None:
        return mask is earlier
    return torch.equal(mask, pad(earlier, (0, mask.shape[1] - earlier.shape[1]), value=True))


def slot_mask(mask: Tensor | None, cache: Array) -> Array | None:
    """A mask for all of a cache's slots. Those still to be filled will hold real tokens."""
    return None if mask is None else pad(mask, (0, cache.shape[2] - mask.shape[1]), value=True).contiguous().numpy()


def as_array(tensor: Tensor | None) -> Any:
    """As the kernels take it."""
    if tensor is None:
        return None
    return (tensor if tensor.dtype == torch.bool else tensor.float()).contiguous().numpy(force=True)
