"""Products with a weight matrix in any format."""

from collections.abc import Callable
from functools import partial

import torch
from einops import einsum
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from moezoo.formats import Weight
from moezoo.ops.dispatch import Kernels, Op, array, needs_torch
from moezoo.ops.matrices import Matrix, handle, handle_of

FEW_ROWS = 16  # beyond, unpacking whole rows in PyTorch is faster


@Op
def linear(x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> Tensor:
    """x [..., in] -> [..., out]. `index` picks the matrix of a stack. If `precise`, a kernel keeps 14 bits of x."""
    weight = matrix.stored if index is None else matrix.stored[index]
    bias = matrix.bias if index is None or matrix.bias is None else matrix.bias[index]
    return _on_values(lambda x, values: functional.linear(x, values, bias), x, weight, None)


def _on_values(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Weight, rows: Tensor | None) -> Tensor:
    def run(x: Tensor) -> Tensor:
        return product(x, weight.dequantize() if rows is None else weight.rows(rows))

    wants_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.data.requires_grad)
    if wants_gradient and weight.format != "float32" and not torch.compiler.is_compiling():
        # Otherwise autograd would keep a float32 copy of every matrix until the backward pass.
        return checkpoint(run, x, use_reentrant=False, preserve_rng_state=False)
    return run(x)


@linear.native
def _(kernels: Kernels, x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> Tensor:
    if (order := matrix.order) is not None:
        x = x[..., order if index is None else order[index]]
    return torch.from_numpy(kernels.ops.linear(array(x), handle_of(kernels, matrix), index or 0, precise))


@linear.on_device
def _(dtype: torch.dtype, x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> object:
    if matrix.raw.dtype == torch.float32:  # such as a router
        return NotImplemented
    weight = matrix.stored if index is None else matrix.stored[index]
    out = functional.linear(x.to(dtype), weight.dequantize(dtype)).float()
    return out if matrix.bias is None else out + (matrix.bias if index is None else matrix.bias[index])


@linear.with_gradients
def _(kernels: Kernels, x: Tensor, matrix: Matrix, index: int | None = None, precise: bool = False) -> object:
    if index is not None or needs_torch(matrix) or matrix.raw.dtype == torch.float32:
        return NotImplemented
    x = x if matrix.order is None else x[..., matrix.order]
    return FrozenProduct.apply(x, kernels, matrix.stored, matrix.bias, False, precise)


class FrozenProduct(torch.autograd.Function):
    """The gradient of a product with a constant matrix is a product with its transpose, so nothing is kept."""

    @staticmethod
    def forward(ctx, x, kernels, weight, bias, transposed, precise):  # type: ignore[no-untyped-def]
        ctx.call = kernels, weight, None, not transposed, precise  # no handle: the weight may move before backward
        matrix = handle(weight, bias)
        if transposed:
            return torch.from_numpy(kernels.ops.linear_gradient(array(x), matrix))
        return torch.from_numpy(kernels.ops.linear(array(x), matrix, 0, precise))

    @staticmethod
    def backward(ctx, gradient):  # type: ignore[no-untyped-def]
        return FrozenProduct.apply(gradient, *ctx.call), None, None, None, None, None


@Op
def head_linear(x: Tensor, matrix: Matrix, start: int, stop: int, transposed: bool = False) -> Tensor:
    """Each head owns an equal share of the rows, and uses rows start to stop of its share. The matrix has no bias.

    x [..., head, in] -> [..., head, stop - start], or the reverse if `transposed`.
    """
    rows = torch.arange(matrix.stored.shape[0], device=x.device).view(x.shape[-2], -1)[:, start:stop]
    return _on_values(partial(_by_head, transposed=transposed), x, matrix.stored, rows)


def _by_head(x: Tensor, values: Tensor, transposed: bool) -> Tensor:
    given, result = ("row", "col") if transposed else ("col", "row")
    return einsum(x, values, f"... head {given}, head row col -> ... head {result}")


@head_linear.on_device
def _(dtype: torch.dtype, x: Tensor, matrix: Matrix, start: int, stop: int, transposed: bool = False) -> object:
    if matrix.raw.dtype == torch.float32:
        return NotImplemented
    values = matrix.stored.dequantize(dtype).unflatten(0, (x.shape[-2], -1))[:, start:stop]
    return _by_head(x.to(dtype), values, transposed).float()


@head_linear.native
def _(kernels: Kernels, x: Tensor, matrix: Matrix, start: int, stop: int, transposed: bool = False) -> object:
    if matrix.order is not None:
        return NotImplemented
    return torch.from_numpy(kernels.ops.head_linear(array(x), handle_of(kernels, matrix), start, stop, transposed))


@Op
def embedding(ids: Tensor, matrix: Matrix, first: int | None = None) -> Tensor:
    """ids [...] -> those rows [..., in]. A share of a table starts at id `first`, and has zeros for the rest."""
    if first is None:
        return matrix.stored.rows(ids)
    rows = (ids - first).clamp(0, matrix.stored.shape[0] - 1)
    return matrix.stored.rows(rows).where((rows == ids - first)[..., None], 0)


@embedding.native
def _(kernels: Kernels, ids: Tensor, matrix: Matrix, first: int | None = None) -> object:
    if ids.numel() > FEW_ROWS or ids.dtype != torch.int64 or matrix.order is not None:
        return NotImplemented
    return torch.from_numpy(kernels.ops.lookup(array(ids), handle_of(kernels, matrix), first))
