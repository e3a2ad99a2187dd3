"""What a model remembers between calls. The model makes a `Cache` and the caller owns it.

Every state is addressed by slot (the number of tokens before, padding included), and the length moves only when a
whole forward pass has ended. So a pass that is interrupted leaves the cache as it was.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

SPARE_SLOTS = 64


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
    with torch.inference_mode(False):  # or it could not be written to outside that mode
        return torch.empty(shape, dtype=dtype, device=device)


class TokenBuffer:
    """A vector for each token and head: keys, values, latents, or a convolution's inputs.

    Capacity grows by half at a time, so a token is copied a few times in all, not at every step.
    With a `window`, older tokens are dropped, again in batches.
    """

    def __init__(self, window: int | None = None) -> None:
        self.window = window
        self.data: Tensor | None = None  # [batch, head, capacity, width]
        self.first = self.capacity = 0  # `first` is the slot of data[:, :, 0]

    def append(self, new: Tensor, past: int, dtype: torch.dtype) -> Tensor:
        """new [batch, token, head, width] -> a view [batch, head, kept + token, width] that ends with it."""
        data, end = self._make_room(past, new.shape, dtype, new.device)
        data[:, :, end - new.shape[1] : end] = new.transpose(1, 2)
        return data[:, :, :end]

    def reserve(self, past: int, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[np.ndarray, int]:
        """Like `append`, but a kernel fills the new slots. Returns the whole buffer and the end of those slots."""
        data, end = self._make_room(past, shape, dtype, "cpu")
        return data.numpy(force=True), end

    def _make_room(self, past: int, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> tuple[Any, int]:
        batch, tokens, heads, width = shape
        end = past - self.first + tokens
        if past == 0 or self.data is None:
            self.capacity = end + SPARE_SLOTS
            self.data = _empty((batch, heads, self.capacity, width), dtype, device)
        elif end > self.capacity:
            self._move(self.first, past, end + end // 2)
        return self.data, end

    def settle(self, length: int, recording: bool) -> None:
        if self.window is None or self.data is None or recording:
            return
        capacity = 2 * self.window + SPARE_SLOTS
        if length - self.first >= capacity or self.capacity > capacity:
            self._move(max(self.first, length - self.window), length, capacity)

    def reaches(self, length: int) -> bool:
        """Whether decoding can resume at this length."""
        return self.window is None or self.first <= max(0, length - self.window + 1)

    def rewind(self, length: int) -> None:
        if length == 0:
            self.data, self.first = None, 0
        self.settle(length, recording=False)

    def select(self, rows: Tensor) -> None:
        if self.data is not None:
            picked = self.data[rows.to(self.data.device)]
            self.data = (
                _empty(picked.shape, picked.dtype, picked.device).copy_(picked) if picked.is_inference() else picked
            )

    def tensors(self) -> list[Tensor]:
        return [] if self.data is None else [self.data]

    def _move(self, first: int, end: int, capacity: int) -> None:
        assert self.data is not None
        batch, heads, _, width = self.data.shape
        data = _empty((batch, heads, capacity, width), self.data.dtype, self.data.device)
        data[:, :, : end - first] = self.data[:, :, first - self.first : end - self.first]
        self.data, self.first, self.capacity = data, first, capacity


Scan = Callable[..., tuple[Tensor, Tensor]]  # (state or None, *inputs [batch, token, ...]) -> (outputs, new state)


class RecurrentState:
    """A state that cannot be cut back. While recording, it keeps an older state and the inputs since, to replay."""

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self.length = self.base_length = 0
        self.state: Tensor | None = None
        self.base: Tensor | None = None  # the state at base_length
        self.log: list[tuple[Tensor, ...]] = []  # the inputs from base_length to length

    def advance(self, past: int, *inputs: Tensor) -> Tensor:
        if past != self.length:  # an earlier pass was interrupted after this layer
            self._replay(past)
        outputs, state = self.scan(self.state, *inputs)
        self.adopt(state, inputs)
        return outputs

    def adopt(self, state: Tensor, inputs: tuple[Tensor, ...]) -> None:
        """`state` is the scan's result for these inputs."""
        self.state, self.length, self.log = state, self.length + inputs[0].shape[1], [*self.log, inputs]

    def settle(self, length: int, recording: bool) -> None:
        if not recording:
            self.base, self.base_length, self.log = self.state, self.length, []

    def reaches(self, length: int) -> bool:
        return self.base_length <= length

    def rewind(self, length: int) -> None:
        if length == 0:
            self.state, self.length = None, 0
        elif length != self.length:
            self._replay(length)
        self.settle(length, recording=False)

    def select(self, rows: Tensor) -> None:
        def pick(tensor: Any) -> Any:
            return None if tensor is None else tensor[rows.to(tensor.device)]

        state = pick(self.state)
        self.state, self.base = state, state if self.base is self.state else pick(self.base)
        self.log = [tuple(map(pick, inputs)) for inputs in self.log]

    def tensors(self) -> list[Tensor]:
        states = [self.state] if self.base is self.state else [self.state, self.base]
        return [tensor for inputs in (states, *self.log) for tensor in inputs if tensor is not None]

    def _replay(self, length: int) -> None:
        count = length - self.base_length
        inputs = tuple(torch.cat(parts, 1)[:, :count] for parts in zip(*self.log, strict=True))
        state, log = (self.scan(self.base, *inputs)[1], [inputs]) if count else (self.base, [])
        self.state, self.length, self.log = state, length, log


State = TokenBuffer | RecurrentState
LayerCache = dict[str, Any]  # a layer's states, under names of its own choice


class Cache:
    """The states of every layer. The method names are those that transformers' `generate` calls."""

    is_compileable = False
    is_croppable = True

    def __init__(self, layers: list[LayerCache], owner: int = 0) -> None:
        self.layers, self.owner, self.length, self.recording = layers, owner, 0, False
        self.ids = TokenBuffer()  # what was read, so that `generate` can check a prompt against it; -1 if unknown

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    @property
    def token_ids(self) -> Tensor:
        """[batch, length]"""
        return torch.empty(0, 0, dtype=torch.long) if self.ids.data is None else self.ids.data[:, 0, : self.length, 0]

    @property
    def batch(self) -> int:
        return 0 if self.ids.data is None else len(self.ids.data)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for state in layer.values() for tensor in state.tensors())

    def commit(self, ids: Tensor) -> None:
        """Ends a forward pass over ids [batch, token]."""
        self.ids.append(ids[:, :, None, None], self.length, torch.long)
        self.length += ids.shape[1]
        for layer in self.layers:
            for state in layer.values():
                state.settle(self.length, self.recording)

    def reorder_cache(self, rows: Tensor) -> None:
        """Row i becomes the old row rows[i]. The batch may change size."""
        for state in self._states():
            state.select(rows)

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None) -> None:
        """From now on, `crop` can go back as far as this call or the last `crop`."""
        self.recording = True

    def stop_recording(self) -> None:
        self.crop(0)
        self.recording = False

    def reaches(self, length: int) -> bool:
        return length == 0 or all(state.reaches(length) for state in self._states())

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
        for state in self._states():
            state.rewind(length)
        self.length = length

    def rewind(self, length: int) -> None:
        """Goes back to `length` tokens if it can, and else to none."""
        self.crop((length if self.reaches(length) else 0) - self.length)

    def branch(self) -> "Cache":
        """A cheap copy to return to. It shares the buffers, so only one of the two may go on from here."""

        branch = copy.copy(self)
        branch.ids, branch.layers = (
            copy.copy(self.ids),
            [{n: copy.copy(s) for n, s in layer.items()} for layer in self.layers],
        )
        return branch

    def _states(self) -> Iterator[State]:
        yield self.ids
        for layer in self.layers:
            yield from layer.values()

    def __repr__(self) -> str:
        return f"Cache({len(self.layers)} layers, {self.length} tokens, {self.nbytes / 2**20:.1f} MiB)"
