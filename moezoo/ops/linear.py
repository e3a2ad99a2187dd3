"""Products with a weight matrix in any format."""

import numpy as np
import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.matrices import Matrix, handle_of

ONE = np.ones((1, 1), np.float32)
FEW_ROWS = 16  # up to here a kernel call for each row beats unpacking them in PyTorch


@Op
def linear(x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> Tensor:
    """x [..., in] -> [..., out]. `index` picks the matrix of a stack. If `precise`, a kernel keeps 14 bits of x."""
    wants_gradient = torch.is_grad_enabled() and (x.requires_grad or matrix.weight.requires_grad)
    if wants_gradient and matrix.weight.dtype != torch.float32 and not torch.compiler.is_compiling():
        # Otherwise autograd would keep a float32 copy of every matrix until the backward pass.
        return checkpoint(_product, x, matrix, index, use_reentrant=False, preserve_rng_state=False)
    return _product(x, matrix, index)


def _product(x: Tensor, matrix: Matrix, index: int | None) -> Tensor:
    if index is None:
        return functional.linear(x, matrix.stored.dequantize(), matrix.bias)
    return functional.linear(x, matrix.stored[index].dequantize(), None if matrix.bias is None else matrix.bias[index])


@linear.native
def _(kernels: Kernels, x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> Tensor:
    if (order := matrix.order) is not None:
        x = x[..., order if index is None else order[index]]
    return torch.from_numpy(kernels.ops.linear(array(x), handle_of(kernels, matrix), index or 0, precise))


@Op
def head_linear(x: Tensor, matrix: Matrix, start: int, stop: int, transposed: bool = False) -> Tensor:
    """Each head owns an equal share of the rows, and uses rows start to stop of its share. The matrix has no bias.

    x [..., head, in] -> [..., head, stop - start], or the reverse if `transposed`.
    """
    weight = rearrange(matrix.stored.dequantize(), "(head row) col -> head row col", head=x.shape[-2])[:, start:stop]
    if transposed:
        return einsum(x, weight, "... head row, head row col -> ... head col")
    return einsum(x, weight, "... head col, head row col -> ... head row")


@head_linear.native
def _(kernels: Kernels, x: Tensor, matrix: Matrix, start: int, stop: int, transposed: bool = False) -> object:
    if matrix.order is not None:
        return NotImplemented
    return torch.from_numpy(kernels.ops.head_linear(array(x), handle_of(kernels, matrix), start, stop, transposed))


@Op
def embedding(ids: Tensor, matrix: Matrix) -> Tensor:
    """ids [...] -> those rows [..., in]"""
    return matrix.stored.rows(ids)


@embedding.native
def _(kernels: Kernels, ids: Tensor, matrix: Matrix) -> object:
    """A row of the matrix is its transposed product with a single 1."""
    if not 0 < ids.numel() <= FEW_ROWS or matrix.order is not None:
        return NotImplemented
    handle = handle_of(kernels, matrix)
    rows = [kernels.ops.head_linear(ONE, handle, row, row + 1, True) for row in ids.flatten().tolist()]
    return torch.from_numpy(np.concatenate(rows).reshape(*ids.shape, -1))
