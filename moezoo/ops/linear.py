"""Products with a weight matrix in any format."""

import torch
from einops import einsum
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from moezoo.formats import Weight
from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.matrices import Matrix, handle_of

FEW_ROWS = 16  # beyond, unpacking whole rows in PyTorch is faster


@Op
def linear(x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> Tensor:
    """x [..., in] -> [..., out]. `index` picks the matrix of a stack. If `precise`, a kernel keeps 14 bits of x."""
    weight = matrix.stored if index is None else matrix.stored[index]
    bias = matrix.bias if index is None or matrix.bias is None else matrix.bias[index]
    wants_gradient = torch.is_grad_enabled() and (x.requires_grad or matrix.weight.requires_grad)
    if wants_gradient and weight.format != "float32" and not torch.compiler.is_compiling():
        # Otherwise autograd would keep a float32 copy of every matrix until the backward pass.
        return checkpoint(_product, x, weight, bias, use_reentrant=False, preserve_rng_state=False)
    return _product(x, weight, bias)


def _product(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.dequantize(), bias)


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
    rows = torch.arange(matrix.stored.shape[0], device=x.device).view(x.shape[-2], -1)[:, start:stop]
    weight = matrix.stored.rows(rows)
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
    if ids.numel() > FEW_ROWS or ids.dtype != torch.int64 or matrix.order is not None:
        return NotImplemented
    return torch.from_numpy(kernels.ops.lookup(array(ids), handle_of(kernels, matrix)))
