"""The two ops of hyper-connections."""

import torch
from einops import einsum
from torch import Tensor

from moezoo.ops.dispatch import Kernels, Op, array


@Op
def sinkhorn(logits: Tensor, rounds: int, eps: float) -> Tensor:
    """logits [..., n, n] -> a positive matrix whose columns, and nearly its rows, sum to one"""
    matrix = logits.softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (rounds - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


@sinkhorn.native
def _(kernels: Kernels, logits: Tensor, rounds: int, eps: float) -> Tensor:
    return torch.from_numpy(kernels.ops.sinkhorn(array(logits), max(rounds, 1), eps))


@Op
def mix_streams(weights: Tensor, streams: Tensor) -> Tensor:
    return einsum(weights, streams, "... old new, ... old width -> ... new width")


@mix_streams.native
def _(kernels: Kernels, weights: Tensor, streams: Tensor) -> Tensor:
    return torch.from_numpy(kernels.ops.mix(array(weights), array(streams)))
