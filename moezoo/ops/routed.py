"""Products with the matrices of a stack that a router chose. Experts that cannot be fused are made of these."""

import torch
from torch import Tensor
from torch.nn import functional

from moezoo.formats import Weight
from moezoo.ops.dispatch import Kernels, Op, array, needs_torch
from moezoo.ops.matrices import handle


@Op
def routed_linear(x: Tensor, ids: Tensor, stack: Weight, bias: Tensor | None = None) -> Tensor:
    """x [token, 1 or top_k, in], ids [token, top_k] -> [token, top_k, out]"""
    x = x.expand(*ids.shape, -1)
    out = x.new_zeros(*ids.shape, stack.shape[1])
    for index in ids.unique().tolist():
        own_bias = None if bias is None else bias[index]
        out[ids == index] = functional.linear(x[ids == index], stack[index].dequantize(), own_bias)
    return out


@routed_linear.native
def _(kernels: Kernels, x: Tensor, ids: Tensor, stack: Weight, bias: Tensor | None = None) -> Tensor:
    return torch.from_numpy(kernels.ops.routed(array(x), array(ids.long()), handle(stack, bias), False))


@routed_linear.with_gradients
def _(kernels: Kernels, x: Tensor, ids: Tensor, stack: Weight, bias: Tensor | None = None) -> Tensor:
    out = trainable_product(kernels, x, ids, stack, summed=False)
    return out if bias is None else out + bias[ids]


def trainable_product(kernels: Kernels, x: Tensor, ids: Tensor, stack: Weight, *, summed: bool) -> Tensor:
    """As `routed_linear` with no bias. If `summed`, each token's results are added: -> [token, 1, out]"""
    trained = stack.data if stack.data.requires_grad else None
    return RoutedProduct.apply(x, trained, ids.long(), kernels, stack, False, summed)


class RoutedProduct(torch.autograd.Function):
    """Both directions run on the kernels. Only for a stack that is `trained` does it keep its input."""

    @staticmethod
    def forward(ctx, x, trained, ids, kernels, stack, transposed, summed):  # type: ignore[no-untyped-def]
        ctx.save_for_backward(ids, None if trained is None else x, trained)
        ctx.call = kernels, stack, not transposed
        ctx.is_shared = x.shape[1] == 1
        return torch.from_numpy(kernels.ops.routed(array(x), array(ids), handle(stack), transposed, summed))

    @staticmethod
    def backward(ctx, gradient):  # type: ignore[no-untyped-def]
        ids, x, trained = ctx.saved_tensors
        of_x = of_stack = None
        if ctx.needs_input_grad[0]:
            of_x = RoutedProduct.apply(gradient, None, ids, *ctx.call, ctx.is_shared)
        if trained is not None:
            if needs_torch(trained):
                raise NotImplementedError('second derivatives of trained experts need backend="torch"')
            choices = ids.flatten().argsort()
            counts = ids.flatten().bincount(minlength=len(trained)).tolist()
            outputs = gradient.expand(*ids.shape, -1).flatten(0, 1)[choices].split(counts)
            inputs = x.flatten(0, 1)[choices // ids.shape[1] if ctx.is_shared else choices].split(counts)
            of_stack = torch.stack([out.T @ given for out, given in zip(outputs, inputs, strict=True)]).to(trained)
        return of_x, of_stack, None, None, None, None, None
