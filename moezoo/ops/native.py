"""The compiled ops, on tensors. Each is a faster form of a definition in `moezoo.layers`."""

from math import prod
from typing import Any

import numpy as np
import torch  # before the extension, which then shares torch's OpenMP pool
from torch import Tensor, from_numpy

from moezoo.formats.weights import Weight, dtype_name
from moezoo.kernels.isas import choose_isa, extension
from moezoo.kernels.threads import thread_counter

ONE = np.ones((1, 1), np.float32)
Handle = Any  # a `_native.Matrix`: a weight that has been checked once


class Kernels:
    """The ops of one instruction set. Without `exact`, a product may round its input to 8 or 16 bits."""

    def __init__(self, exact: bool = False, isa: str | None = None) -> None:
        self.exact, self.isa, self.threads = exact, isa or choose_isa(), thread_counter()
        self.ops = extension().Ops(self.isa, exact, self.threads)

    def __reduce__(self) -> tuple:
        return Kernels, (self.exact,)  # a copy may wake on another CPU

    def recording_ops(self) -> Any:
        """Ops of their own, which only note each call, to be played later."""
        ops = extension().Ops(self.isa, self.exact, self.threads)
        ops.start_recording()
        return ops

    def linear(self, x: Tensor, weight: Handle, index: int = 0, precise: bool = False) -> Tensor:
        return from_numpy(self.ops.linear(_array(x), weight, index, precise))

    def head_linear(self, x: Tensor, weight: Handle, start: int, stop: int, transposed: bool) -> Tensor:
        return from_numpy(self.ops.head_linear(_array(x), weight, start, stop, transposed))

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, matrices: list[Handle], activation: tuple) -> Tensor:
        return from_numpy(self.ops.experts(_array(x), _array(ids), _array(weights), *matrices, activation))

    def mlp(self, x: Tensor, matrices: list[Handle], activation: tuple) -> Tensor:
        return from_numpy(self.ops.mlp(_array(x), *matrices, activation))

    def row(self, weight: Handle, row: int, shape: tuple[int, ...]) -> Tensor:
        """A row of the matrix is its transposed product with a single 1."""
        return from_numpy(self.ops.head_linear(ONE, weight, row, row + 1, True).reshape(*shape, -1))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return from_numpy(self.ops.rms_norm(_array(x), _array(weight), eps))

    def rope(self, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        return from_numpy(self.ops.rope(_array(x), _array(cos), _array(sin), interleaved))

    def route(self, x: Tensor, weight: Handle, selection_bias: Tensor | None, rule: tuple) -> tuple[Tensor, Tensor]:
        ids, weights = self.ops.route(self.ops.linear(_array(x), weight), _optional(selection_bias), *rule)
        return from_numpy(ids), from_numpy(weights)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        mask: Tensor | None,
        sinks: Tensor | None,
        window: int | None,
    ) -> Tensor:
        keys, values = k.numpy(force=True), v.numpy(force=True)  # views of the cache, never copied
        return from_numpy(self.ops.attention(_array(q), keys, values, scale, _optional(mask), _optional(sinks), window))

    def convolution(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return from_numpy(self.ops.convolution(_array(x), _array(weight), _optional(bias)))

    def mamba(self, *state_and_inputs: Tensor) -> tuple[Tensor, Tensor]:
        out, state = self.ops.mamba(*map(_array, state_and_inputs))
        return from_numpy(out), from_numpy(state)

    def delta(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        out, new_state = self.ops.delta(*map(_array, (state, q, k, v, log_decay.exp(), beta)))
        return from_numpy(out), from_numpy(new_state)


def handle(weight: Weight, bias: Tensor | None = None) -> Handle:
    """Shares the tensors' memory, so it follows changes made in place."""
    stacked = len(weight.shape) == 3

    def stack(part: Tensor | None) -> np.ndarray | None:
        if part is None:
            return None
        part = part.detach().view(torch.uint16) if part.dtype.itemsize == 2 else part.detach()
        return (part if stacked else part[None]).numpy()

    scale_format = "float32" if weight.scales is None else dtype_name(weight.scales.dtype)
    sizes = prod(weight.shape[:-2]), *weight.shape[-2:]
    parts = stack(weight.data), stack(bias), stack(weight.scales), scale_format, stack(weight.zeros)
    return extension().Matrix(weight.format, *sizes, *parts, *weight.block)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().numpy(force=True)


def _optional(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else _array(tensor)
