"""MLPs, one dense or a stack of experts. An ungated one has None for its gate.

Both run on one fused kernel. With an adapter, a gradient, or an activation that the kernel lacks, each projection is a
native product of its own. Only a projection that must be called, such as one with a hook, needs the loop over experts.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moezoo.ops.activations import Activation, kernel_form
from moezoo.ops.dispatch import Kernels, Op, array, needs_torch
from moezoo.ops.grouped import Groups
from moezoo.ops.matrices import handle_of, is_bare, is_composable, is_fusable
from moezoo.ops.routed import trainable_product
from moezoo.ops.streams import mix_streams

Projection = Any  # a `layers.Linear`, or whatever a user has put in its place


@Op
def dense_mlp(x: Tensor, gate: Projection, up: Projection, down: Projection, activation: Activation) -> Tensor:
    return down(activation(*(projection(x) for projection in _present(gate, up))))


@dense_mlp.native
def _(
    kernels: Kernels, x: Tensor, gate: Projection, up: Projection, down: Projection, activation: Activation
) -> object:
    if fused := _fused_arguments(kernels, activation, gate, up, down):
        return torch.from_numpy(kernels.ops.mlp(array(x), *fused))
    if all(map(is_composable, _present(gate, up, down))):  # so a capture may record the ops that it calls
        return dense_mlp.definition(x, gate, up, down, activation)
    return NotImplemented


@Op
def experts(
    x: Tensor,  # [token, width]
    ids: Tensor,  # [token, top_k]
    weights: Tensor,  # [token, top_k]
    count: int,
    gate: Projection,
    up: Projection,
    down: Projection,
    activation: Activation,
    /,
) -> Tensor:
    """The weighted sum of each token's experts."""
    out = torch.zeros_like(x)
    # A compiled graph cannot loop over a tensor's values, so it visits the idle experts too.
    for expert in range(count) if torch.compiler.is_compiling() else ids.unique().tolist():
        if not 0 <= expert < count:
            raise ValueError(f"expert id {expert} is outside 0 to {count - 1}")
        tokens, slots = (index.to(x.device) for index in torch.where(ids == expert))  # ids may be on the CPU
        hidden = activation(*(projection(x[tokens], expert) for projection in _present(gate, up)))
        out.index_add_(0, tokens, down(hidden, expert) * weights[tokens, slots, None])
    return out


@experts.native
def _(kernels: Kernels, x: Tensor, ids: Tensor, weights: Tensor, count: int, *mlp: Any) -> object:
    gate, up, down, activation = mlp
    if fused := _fused_arguments(kernels, activation, gate, up, down):
        return torch.from_numpy(kernels.ops.experts(array(x), array(ids.long()), array(weights.float()), *fused))
    return _unfused(kernels, x, ids, weights, count, *mlp)


@experts.on_device
def _(dtype: torch.dtype, x: Tensor, ids: Tensor, weights: Tensor, count: int, *mlp: Any) -> object:
    """The choices are sorted by expert, so that each projection is one grouped product."""
    gate, up, down, activation = mlp
    if not all(map(is_bare, _present(gate, up, down))) or not ids.numel():
        return NotImplemented
    chosen, order = ids.flatten().sort()
    groups = Groups(chosen, count, x.device)
    rows = x.to(dtype)[order.to(x.device) // ids.shape[1]]
    products = [groups.multiply(rows, projection) for projection in _present(gate, up)]
    hidden = activation(*products if kernel_form(activation) else map(Tensor.float, products))  # a user's gets float32
    results = groups.multiply(hidden.to(dtype), down)[order.argsort().to(x.device)].unflatten(0, ids.shape)
    return (results * weights[..., None]).sum(1)


@experts.with_gradients
def _unfused(kernels: Kernels, x: Tensor, ids: Tensor, weights: Tensor, count: int, *mlp: Any) -> object:
    """Each projection is one product over all the choices, to which adapters can add, and which has gradients."""
    gate, up, down, activation = mlp
    if not all(map(is_composable, _present(gate, up, down))):
        return NotImplemented
    for projection in filter(is_fusable, _present(gate, up, down)):
        handle_of(kernels, projection)  # which makes a weight that was assigned as a view contiguous
    products = [projection.routed(x[:, None], ids) for projection in _present(gate, up)]  # [token, top_k, inner]
    # Our activations' steps would keep up to six tensors for the backward pass, where two will do.
    recomputes = kernel_form(activation) and needs_torch(*products)
    if recomputes and is_fusable(down) and down.bias is None:  # then no choice's result is ever stored
        hidden = checkpoint(lambda *own: activation(*own) * weights[..., None], *products, use_reentrant=False)
        return trainable_product(kernels, hidden, ids, down.stored, summed=True)[:, 0]
    hidden = checkpoint(activation, *products, use_reentrant=False) if recomputes else activation(*products)
    return mix_streams(weights.float()[None, :, :, None], down.routed(hidden, ids)[None])[0, :, 0]


def _present(*projections: Projection) -> list[Projection]:
    return [projection for projection in projections if projection is not None]


def _fused_arguments(kernels: Kernels, activation: Activation, *projections: Projection) -> list[object] | None:
    """The matrices and the activation as the fused kernel takes them, if it can."""
    if not (form := kernel_form(activation)) or not all(map(is_fusable, _present(*projections))):
        return None
    return [*(None if projection is None else handle_of(kernels, projection) for projection in projections), form]
