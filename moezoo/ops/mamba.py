"""Mamba-2's recurrence, for `ops.scan`. For each head:  state = exp(log_decay) * state + x B^T;  y = state C.

Shapes: b batch, t and s tokens, g group, h head of a group, p channel of a head, n state size.
"""

import numpy as np
import torch
from einops import einsum, rearrange
from torch import Tensor

from moezoo.ops.dispatch import Kernels, array
from moezoo.ops.layout import Layout
from moezoo.ops.recurrence import NATIVE_SCANS, RecurrentState
from moezoo.ops.state import Form

CHUNK = 64  # it changes only the rounding, so the config's size for GPUs is not used


def mamba_scan(
    state: Tensor | None, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, chunk: int = CHUNK
) -> tuple[Tensor, Tensor]:
    """state [b g h p n], x [b t g h p], log_decay [b t g h], B and C [b t g n] -> y like x, and the new state"""
    if state is None:
        state = x.new_zeros(len(x), *x.shape[2:], B.shape[-1])
    outputs = []
    for inputs in zip(*(tensor.split(chunk, 1) for tensor in (x, log_decay, B, C)), strict=True):
        y, state = (_one_token if inputs[0].shape[1] == 1 else _one_chunk)(state, *inputs)
        outputs.append(y)
    return torch.cat(outputs, 1), state


def _one_token(state: Tensor, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    state = state * log_decay.exp()[:, 0, ..., None, None] + einsum(x, B, "b t g h p, b t g n -> b g h p n")
    return einsum(state, C, "b g h p n, b t g n -> b t g h p"), state


def _one_chunk(state: Tensor, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = rearrange(log_decay, "b t g h -> b g h t")
    # decay[t, s] carries token s to token t. Each span is summed afresh: differences of one long sum lose digits.
    decay = log_decay[..., None].expand(*log_decay.shape, x.shape[1]).tril(-1).cumsum(-2).exp().tril()
    from_start = log_decay.cumsum(-1).exp()
    # Within the chunk the mixer is attention, with C as queries and B as keys.
    scores = einsum(C, B, "b t g n, b s g n -> b g t s")[:, :, None] * decay
    inside = einsum(scores, x, "b g h t s, b s g h p -> b t g h p")
    carried = einsum(state, C, "b g h p n, b t g n -> b t g h p") * rearrange(from_start, "b g h t -> b t g h 1")
    x_at_end = x * rearrange(decay[..., -1, :], "b g h s -> b s g h 1")
    state = state * from_start[..., -1, None, None] + einsum(x_at_end, B, "b s g h p, b s g n -> b g h p n")
    return inside + carried, state


def _native(
    kernels: Kernels, state: RecurrentState, layout: Layout, x: Tensor, log_decay: Tensor, B: Tensor, C: Tensor
) -> np.ndarray:
    state.form = Form((*x.shape[1:], B.shape[-1]), torch.float32)
    return kernels.ops.mamba(kernels.batch(state, layout), *map(array, (x, log_decay, B, C)))


NATIVE_SCANS[mamba_scan] = _native
