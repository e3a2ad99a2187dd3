"""Runs a few tokens through the blocks without touching PyTorch between kernels.

Streaming the weights evicts everything else from the CPU's caches, so in decode each torch call costs tens of
microseconds, and a layer's calls together as much as its weights. `lower` turns a module into a plain function on
NumPy arrays that calls the same kernels. A module that has a hook, or that is of a class not
named here, is simply called, so hooks fire and a user's layers work.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from moezoo.layers.attention import Attention
from moezoo.layers.base import is_plain
from moezoo.layers.cache import LayerCache
from moezoo.layers.convolution import ShortConvolution
from moezoo.layers.linear import Linear, scaled
from moezoo.layers.mamba import Mamba2
from moezoo.layers.mlp import Experts, GatedMLP
from moezoo.layers.moe import Router
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step

Lowered = Callable[..., Any]
Array = np.ndarray


def lower(module: nn.Module) -> Lowered:
    """The result holds the module's present weights and hooks, so it is made again for each call of the model."""
    kind = type(module)
    if is_plain(module, kind):
        if vars(kind).get("only_connects"):
            return _connecting(module)
        if kind in LOWERINGS and module.kernels and (lowered := LOWERINGS[kind](module, module.kernels.ops)):  # type: ignore[union-attr]
            return lowered
    return _calling(module)


def _connecting(module: nn.Module) -> Lowered:
    """The module's own `forward`, on a stand-in whose children are lowered."""
    stand_in = object.__new__(type(module))
    stand_in.__dict__.update(vars(module), **{name: child and lower(child) for name, child in module._modules.items()})
    return stand_in.forward


def _calling(module: nn.Module) -> Lowered:
    def call(*inputs: Any) -> Any:
        out = module(*(from_numpy(x) if isinstance(x, Array) else x for x in inputs))
        return _array(out) if isinstance(out, Tensor) else tuple(map(_array, out))

    return call


def _array(tensor: Any) -> Any:
    if tensor is None:
        return None
    return (
        (tensor.float() if tensor.is_floating_point() else tensor.long() if tensor.itemsize > 1 else tensor)
        .contiguous()
        .numpy(force=True)
    )


def _handle(module: nn.Module) -> Any:
    return module.handle() if isinstance(module, Linear) and is_plain(module, Linear) and module.order is None else None


def _linear(linear: Linear, ops: Any) -> Lowered | None:
    handle = _handle(linear)
    return handle and (lambda x: ops.linear(x, handle, 0, linear.precise))


def _rms_norm(norm: RMSNorm, ops: Any) -> Lowered | None:
    weight, eps = _array(norm.weight), norm.eps
    return (lambda x: ops.rms_norm(x, weight, eps)) if norm.groups == 1 else None


def _router(router: Router, ops: Any) -> Lowered:
    handle, bias, rule = router.handle(), _array(router.selection_bias), router.rule
    return lambda x: ops.route(ops.linear(x, handle), bias, *rule)


def _experts(experts: Experts, ops: Any) -> Lowered | None:
    handles, activation = experts.handles(), experts.activation
    return (lambda x, ids, weights: ops.experts(x, ids, weights, *handles, activation)) if handles else None


def _mlp(mlp: GatedMLP, ops: Any) -> Lowered | None:
    handles, activation = mlp.handles(), mlp.activation
    return (lambda x: scaled(ops.mlp(x, *handles, activation), mlp.scale)) if handles else None


def _attention(attention: Attention, ops: Any) -> Lowered | None:
    projections = tuple(map(_handle, (attention.q_proj, attention.k_proj, attention.v_proj)))
    if not all(projections):
        return None
    q_norm, k_norm, o_proj = (part and lower(part) for part in (attention.q_norm, attention.k_norm, attention.o_proj))
    width, scale, window, sinks = attention.head_width, attention.scale, attention.window, _array(attention.sinks)

    def run(x: Array, step: Step, cache: LayerCache) -> Array:
        batch, tokens, _ = x.shape
        q, k, v = ops.project_heads(x, projections, width)
        if q_norm and k_norm:
            q, k = q_norm(q), k_norm(k)
        keys, end = cache["keys"].reserve(step.past, k.shape, step.cache_dtype)
        values, _ = cache["values"].reserve(step.past, v.shape, step.cache_dtype)
        mask = _array(step.mask if window is None else step.last_mask(end))
        out = ops.cached_attention(q, k, v, step.rotation_arrays, keys, values, end, scale, mask, sinks, window)
        return o_proj(out.reshape(batch, tokens, -1))  # type: ignore[misc]

    return run


def _mamba(mamba: Mamba2, ops: Any) -> Lowered | None:
    if not is_plain(mamba.conv1d, ShortConvolution):
        return None
    in_proj, out_proj, norm = (part and lower(part) for part in (mamba.in_proj, mamba.out_proj, mamba.norm))
    scales, conv_weight, conv_bias = map(_array, (mamba.channel_scales, mamba.conv1d.weight, mamba.conv1d.bias))
    dt_bias, rate, skip = map(_array, (mamba.dt_bias, -mamba.A_log.exp(), mamba.D.view(*mamba.heads_shape, 1)))
    (inner, _, shared, _, heads), taps, general = mamba.sizes, mamba.conv1d.taps, _calling(mamba)

    def run(u: Array, step: Step, cache: LayerCache) -> Array:
        batch, tokens, _ = u.shape
        if step.mask is not None or step.past < taps:
            return general(u, step, cache)
        projected = in_proj(u) * scales  # type: ignore[misc]
        history, end = cache["convolution"].reserve(step.past, (batch, tokens, 1, inner + 2 * shared), torch.float32)
        history[:, 0, end - tokens : end] = projected[..., inner:-heads]
        xBC = ops.convolution(
            np.ascontiguousarray(history[:, 0, end - tokens - taps + 1 : end]), conv_weight, conv_bias
        )
        dt = np.logaddexp(projected[..., -heads:] + dt_bias, 0).clip(mamba.least_step, mamba.most_step)
        by_head = batch, tokens, *mamba.heads_shape
        x = xBC[..., :inner].reshape(*by_head, -1)
        B, C = (xBC[..., start : start + shared].reshape(*by_head[:3], -1) for start in (inner, inner + shared))
        inputs = x * dt.reshape(*by_head, 1), (dt * rate).reshape(by_head), B, C
        y = (cache["recurrent"].advance(step.past, *map(from_numpy, inputs)).numpy() + x * skip).reshape(
            batch, tokens, -1
        )
        z = projected[..., :inner]
        gate = z * (0.5 + 0.5 * np.tanh(0.5 * z))  # SiLU, in a form that cannot overflow
        return out_proj(y * gate if norm is None else norm(y) * gate if mamba.norm_before_gate else norm(y * gate))  # type: ignore[misc]

    return run


LOWERINGS: dict[type, Callable[[Any, Any], Lowered | None]] = {
    Linear: _linear,
    RMSNorm: _rms_norm,
    Router: _router,
    Experts: _experts,
    GatedMLP: _mlp,
    Attention: _attention,
    Mamba2: _mamba,
}
