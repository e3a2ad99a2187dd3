"""The gated delta rule, for `ops.scan`: a state that forgets, by head or by key channel, and corrects its own errors.

For each head:  S = exp(log_decay) * S;  S += k (beta * (v - S^T k))^T;  output S^T q.
Shapes: b batch, t and s tokens, h head, k key channel, v value channel.
"""

import numpy as np
import torch
from einops import einsum, rearrange
from torch import Tensor

from moezoo.ops.dispatch import Kernels, array
from moezoo.ops.elementwise import exp
from moezoo.ops.layout import Layout
from moezoo.ops.recurrence import NATIVE_SCANS, RecurrentState
from moezoo.ops.state import Form

CHUNK = 16  # a chunk holds a decay for every pair of tokens and every channel


def delta_scan(
    state: Tensor | None, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, chunk: int = CHUNK
) -> tuple[Tensor, Tensor]:
    """state [b h k v]; q, k and log_decay [b t h k]; v [b t h v]; beta [b t h] -> outputs like v, and the new state

    q and k may have fewer heads, each shared by consecutive heads of v. log_decay may have one value a head, [b t h 1].
    """
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    if state is None:
        state = v.new_zeros(len(v), *k.shape[2:], v.shape[-1])
    outputs = []
    by_head = (tensor.transpose(1, 2).split(chunk, 2) for tensor in (q, k, v, log_decay, beta[..., None]))
    for inputs in zip(*by_head, strict=True):
        out, state = (_one_token if inputs[0].shape[2] == 1 else _one_chunk)(state, *inputs)
        outputs.append(out)
    return rearrange(torch.cat(outputs, 2), "b h t v -> b t h v"), state


def _one_token(S: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    S = S * log_decay.exp().mT
    S = S + k.mT @ (beta * (v - k @ S))
    return q @ S, S


def _one_chunk(S: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    total = log_decay.cumsum(2)
    # Key s as token t sees it. Only exponents of at most 0 are used, so nothing overflows.
    faded = k[:, :, None] * (total[:, :, :, None] - total[:, :, None]).clamp(max=0).exp()
    key_overlap, scores = (einsum(x, faded, "b h t k, b h t s k -> b h t s").tril() for x in (k, q))
    # Each token's correction depends on those before it: a triangular system.
    errors = beta * (v - (k * total.exp()) @ S)
    corrections = torch.linalg.solve_triangular(beta * key_overlap, errors, upper=False, unitriangular=True)
    out = (q * total.exp()) @ S + scores @ corrections
    return out, S * total[:, :, -1, :, None].exp() + faded[:, :, -1].mT @ corrections


def _native(kernels: Kernels, state: RecurrentState, layout: Layout, *inputs: Tensor) -> np.ndarray:
    q, k, v, log_decay, beta = inputs
    state.form = Form((v.shape[1], k.shape[2], v.shape[2]), torch.float32)
    return kernels.ops.delta(kernels.batch(state, layout), *map(array, (q, k, v, exp(log_decay), beta)))


NATIVE_SCANS[delta_scan] = _native
