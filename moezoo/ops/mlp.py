"""Gated MLPs: one dense, or a stack of experts. Both run on one fused kernel, unless a projection must be called."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moezoo.ops.dispatch import Kernels, Op, array, needs_torch
from moezoo.ops.elementwise import sigmoid, silu
from moezoo.ops.grouped import Groups
from moezoo.ops.marks import computes, role_of
from moezoo.ops.matrices import handle_of, is_bare, is_composable, is_fusable
from moezoo.ops.streams import mix_streams

Projection = Any  # a `layers.Linear`, or whatever a user has put in its place


class SwiGLU(NamedTuple):
    """The defaults give silu(gate) * up."""

    gate_scale: float = 1.0
    alpha: float = 1.0
    limit: float = math.inf
    up_offset: float = 0.0

    @computes("activation")
    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        if self == SwiGLU():  # the same in two passes over memory, not eight
            return silu(gate) * up
        gate = (gate * self.gate_scale).clamp(max=self.limit)
        up = up.clamp(-self.limit, self.limit)
        return gate * sigmoid(self.alpha * gate) * (up + self.up_offset)


Activation = SwiGLU | Callable[[Tensor, Tensor], Tensor]


@Op
def gated_mlp(x: Tensor, gate: Projection, up: Projection, down: Projection, activation: Activation) -> Tensor:
    return down(activation(gate(x), up(x)))


@gated_mlp.native
def _(
    kernels: Kernels, x: Tensor, gate: Projection, up: Projection, down: Projection, activation: Activation
) -> object:
    if not (handles := _handles(kernels, activation, gate, up, down)):
        is_known = _is_composable(activation, gate, up, down)  # so a capture may record the ops that it calls
        return gated_mlp.definition(x, gate, up, down, activation) if is_known else NotImplemented
    return torch.from_numpy(kernels.ops.mlp(array(x), *handles, activation))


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
) -> Tensor:
    """The weighted sum of each token's experts."""
    out = torch.zeros_like(x)
    # A compiled graph cannot loop over a tensor's values, so it visits the idle experts too.
    for expert in range(count) if torch.compiler.is_compiling() else ids.unique().tolist():
        if not 0 <= expert < count:
            raise ValueError(f"expert id {expert} is outside 0 to {count - 1}")
        tokens, slots = (index.to(x.device) for index in torch.where(ids == expert))  # ids may be on the CPU
        hidden = activation(gate(x[tokens], expert), up(x[tokens], expert))
        out.index_add_(0, tokens, down(hidden, expert) * weights[tokens, slots, None])
    return out


@experts.native
def _(
    kernels: Kernels,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    gate: Projection,
    up: Projection,
    down: Projection,
    activation: Activation,
) -> object:
    if not (handles := _handles(kernels, activation, gate, up, down)):
        return _unfused(kernels, x, ids, weights, count, gate, up, down, activation)
    out = kernels.ops.experts(array(x), array(ids.long()), array(weights.float()), *handles, activation)
    return torch.from_numpy(out)


@experts.on_device
def _(
    dtype: torch.dtype,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    gate: Projection,
    up: Projection,
    down: Projection,
    activation: Activation,
) -> object:
    """The choices are sorted by expert, so that each projection is one grouped product."""
    if not (_is_ours(activation) and all(map(is_bare, (gate, up, down)))) or not ids.numel():
        return NotImplemented
    chosen, order = ids.flatten().sort()
    groups = Groups(chosen, count, x.device)
    rows = x.to(dtype)[order.to(x.device) // ids.shape[1]]
    hidden = activation(groups.multiply(rows, gate), groups.multiply(rows, up))
    results = groups.multiply(hidden, down)[order.argsort().to(x.device)].unflatten(0, ids.shape)
    return (results * weights[..., None]).sum(1)


@experts.with_gradients
def _unfused(
    kernels: Kernels,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    count: int,
    gate: Projection,
    up: Projection,
    down: Projection,
    activation: Activation,
) -> object:
    """Three products over all the choices, to which adapters can add, and which have gradients."""
    if not _is_composable(activation, gate, up, down):
        return NotImplemented
    halves = gate.routed(x[:, None], ids), up.routed(x[:, None], ids)
    # The activation's steps would keep up to six tensors for the backward pass, where two will do.
    hidden = checkpoint(activation, *halves, use_reentrant=False) if needs_torch(*halves) else activation(*halves)
    return mix_streams(weights.float()[None, :, :, None], down.routed(hidden, ids)[None])[0, :, 0]


def _is_ours(activation: Activation) -> bool:
    return role_of(type(activation).__call__) == "activation"


def _is_composable(activation: Activation, *projections: Projection) -> bool:
    return _is_ours(activation) and all(map(is_composable, projections))


def _handles(kernels: Kernels, activation: Activation, *projections: Projection) -> list[object] | None:
    if not _is_ours(activation) or not all(map(is_fusable, projections)):
        return None
    return [handle_of(kernels, projection) for projection in projections]
