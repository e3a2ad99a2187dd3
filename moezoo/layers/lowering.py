"""Runs a few tokens through the blocks as kernel calls on NumPy arrays, which a `Tape` records.

`lower` turns a module into a plain function that calls the same kernels as its `forward`. A module that has a hook, or
that is of a class not named here, is simply called, so hooks fire and a user's layers work.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy, nn

from moezoo.layers.attention import Attention
from moezoo.layers.base import is_plain
from moezoo.layers.cache import LayerCache
from moezoo.layers.convolution import ShortConvolution
from moezoo.layers.latent_attention import LatentAttention
from moezoo.layers.linear import Linear
from moezoo.layers.mamba import Mamba2
from moezoo.layers.mlp import Experts, GatedMLP
from moezoo.layers.moe import MoE, Router
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step
from moezoo.layers.tape import Array, Tape, Value, as_array, slot_mask
from moezoo.ops.native import Kernels

Lowered = Callable[..., Any]


class LoweredBlocks:
    """Replays its last pass while it can. That pass holds the weights and hooks of its time, so this is short-lived."""

    def __init__(self, blocks: Sequence[nn.Module], kernels: Kernels) -> None:
        self.blocks, self.kernels = blocks, kernels
        self.last: tuple[Tape, list[LayerCache], Array, Array] | None = None  # with its caches, input and output

    def __call__(self, x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor:
        if self.last:
            tape, its_caches, given, out = self.last
            if its_caches is caches and given.shape == x.shape and tape.can_replay(step):
                given[...] = x.numpy()
                tape.replay(step)
                return from_numpy(out.copy())
        tape = Tape(self.kernels, step)
        out = given = as_array(x).copy()
        for block, cache in zip(self.blocks, caches, strict=True):
            out = lower(block, tape)(out, tape.step, cache)
        tape.flush()
        self.last = tape, caches, given, out
        return from_numpy(out.copy())


def lower(module: Any, tape: Tape) -> Lowered:
    """A forward hook need not stop this, if it offers `on_array`: the same change of the output, in NumPy."""
    hooks = [hook.on_array for hook in module._forward_hooks.values() if hasattr(type(hook), "on_array")]
    body = _body(module, tape) if is_plain(module, type(module), known_hooks=len(hooks)) else None
    if body is None or len(hooks) > 1:
        return lambda *inputs: tape.call(_on_arrays(module), *inputs)
    return (lambda *inputs: tape.call(hooks[0], body(*inputs))) if hooks else body


def _body(module: Any, tape: Tape) -> Lowered | None:
    kind = type(module)
    if kind is MoE and not (is_plain(module.router, Router) and module.router.kernels is tape.kernels):
        return None  # another router may change its number of choices from step to step
    if vars(kind).get("only_connects"):
        return _connecting(module, tape)
    return LOWERINGS[kind](module, tape) if kind in LOWERINGS and module.kernels is tape.kernels else None


def _connecting(module: nn.Module, tape: Tape) -> Lowered:
    """The module's own `forward`, on a stand-in whose children are lowered."""

    def wrap(x: Any) -> Any:
        return Value(tape, x) if isinstance(x, Array) else tuple(map(wrap, x)) if isinstance(x, tuple) else x

    def on_values(function: Lowered) -> Lowered:
        return lambda *inputs: wrap(function(*(x.array if isinstance(x, Value) else x for x in inputs)))

    stand_in = object.__new__(type(module))
    children = {
        name: None if child is None else on_values(lower(child, tape)) for name, child in module._modules.items()
    }
    stand_in.__dict__.update(vars(module), **children)
    return lambda *inputs: stand_in.forward(*wrap(inputs)).array


def _on_arrays(function: Callable[..., Tensor]) -> Lowered:
    return lambda *inputs: as_array(function(*(from_numpy(x) if isinstance(x, Array) else x for x in inputs)))


def _handle(module: nn.Module) -> Any:
    return module.handle() if isinstance(module, Linear) and is_plain(module, Linear) and module.order is None else None


def _linear(linear: Linear, tape: Tape) -> Lowered | None:
    handle = _handle(linear)
    return handle and (lambda x: tape.ops.linear(x, handle, 0, linear.precise))


def _rms_norm(norm: RMSNorm, tape: Tape) -> Lowered:
    weight = as_array(norm.weight)
    if norm.groups == 1:
        return lambda x: tape.ops.rms_norm(x, weight, norm.eps)
    ones = np.ones(len(weight) // norm.groups, np.float32)
    return lambda x: tape.ops.combine(
        tape.ops.rms_norm(x.reshape(-1, len(ones)), ones, norm.eps).reshape(x.shape), weight
    )


def _router(router: Router, tape: Tape) -> Lowered:
    return lambda x: tape.ops.route(tape.ops.linear(x, router.handle()), as_array(router.selection_bias), *router.rule)


def _experts(experts: Experts, tape: Tape) -> Lowered | None:
    handles = experts.handles()
    return (lambda *inputs: tape.ops.experts(*inputs, *handles, experts.activation)) if handles else None


def _mlp(mlp: GatedMLP, tape: Tape) -> Lowered | None:
    handles = mlp.handles()
    return (lambda x: tape.ops.combine(tape.ops.mlp(x, *handles, mlp.activation), mlp.scale)) if handles else None


def _attention(attention: Attention, tape: Tape) -> Lowered | None:
    projections = tuple(map(_handle, (attention.q_proj, attention.k_proj, attention.v_proj)))

    def run(x: Array, step: Step, cache: LayerCache) -> Array:
        q, k, v = tape.ops.project_heads(x, projections, attention.head_width)
        if attention.q_norm and attention.k_norm:
            q, k = lower(attention.q_norm, tape)(q), lower(attention.k_norm, tape)(k)
        q = tape.ops.rope(q, *tape.rotation) if tape.rotation else q
        keys, end = tape.append(cache["keys"], k, step.cache_dtype, tape.rotation)
        values, _ = tape.append(cache["values"], v, step.cache_dtype)
        mask = slot_mask(step.mask if attention.window is None else step.last_mask(end), keys)
        sinks = as_array(attention.sinks)
        out = tape.ops.attention(q, keys, values, attention.scale, mask, sinks, attention.window, end)
        return lower(attention.o_proj, tape)(out.reshape(*x.shape[:2], -1))

    return run if all(projections) else None


def _latent_attention(attention: LatentAttention, tape: Tape) -> Lowered | None:
    ops, expansion, rank, plain = tape.ops, _handle(attention.kv_b_proj), attention.rank, attention.plain_width

    def through(x: Array, *modules: nn.Module) -> Array:
        return reduce(lambda x, module: lower(module, tape)(x), modules, x)

    def with_rotary(latent: Array, rotary: Array) -> Array:
        joined = np.empty((*latent.shape[:-1], rank + rotary.shape[-1]), np.float32)
        ops.combine(latent, into=joined[..., :rank])
        ops.combine(ops.rope(ops.combine(rotary), *tape.rotation) if tape.rotation else rotary, into=joined[..., rank:])
        return joined

    def run(x: Array, step: Step, cache: LayerCache) -> Array:
        q = through(x, attention.q_a_proj, attention.q_a_layernorm, attention.q_b_proj)
        q = q.reshape(*x.shape[:2], attention.heads, -1)
        queries = with_rotary(ops.head_linear(ops.combine(q[..., :plain]), expansion, 0, plain, True), q[..., plain:])
        kv = through(x, attention.kv_a_proj_with_mqa)[:, :, None]
        new = with_rotary(through(ops.combine(kv[..., :rank]), attention.kv_a_layernorm), kv[..., rank:])
        keys, end = tape.append(cache["latents"], new, step.cache_dtype)
        mixed = ops.attention(queries, keys, keys[..., :rank], attention.scale, slot_mask(step.mask, keys), length=end)
        values = ops.head_linear(mixed, expansion, plain, plain + attention.value_width, False)
        return through(values.reshape(*x.shape[:2], -1), attention.o_proj)

    return run if expansion and not attention.sparse and attention.indexer is None else None


def _mamba(mamba: Mamba2, tape: Tape) -> Lowered | None:
    """`Mamba2.forward`, line by line. A bare `combine` makes a contiguous copy."""
    ops, conv, (inner, _, shared, _, heads) = tape.ops, mamba.conv1d, mamba.sizes

    def run(u: Array, step: Step, cache: LayerCache) -> Array:
        batch, tokens, _ = u.shape
        real = step.last_mask(tokens)
        if (real is not None and not real.all()) or step.past < conv.taps or cache["recurrent"].length != step.past:
            tape.room = -1  # padding, the first tokens and an interrupted pass are left to PyTorch, for this pass only
            return tape.call(_on_arrays(mamba.forward), u, step, cache)
        projected = ops.combine(lower(mamba.in_proj, tape)(u), as_array(mamba.channel_scales))
        z, xBC, dt = np.split(projected, [inner, -heads], -1)
        history, end = tape.append(cache["convolution"], ops.combine(xBC[:, :, None]), torch.float32)
        recent = end - tokens - conv.taps + 1, end
        xBC = ops.convolution(history[:, 0], as_array(conv.weight), as_array(conv.bias), recent)
        x, B, C = np.split(xBC, [inner, inner + shared], -1)
        dt = ops.combine(dt, offset=as_array(mamba.dt_bias))
        dt = ops.combine(dt, function="softplus", low=mamba.least_step, high=mamba.most_step)
        x, by_head = ops.combine(x).reshape(batch, tokens, heads, -1), (batch, tokens, *mamba.heads_shape)
        y = tape.advance(
            cache["recurrent"],
            ops.mamba,
            ops.combine(x, dt[..., None]).reshape(*by_head, -1),
            ops.combine(dt, as_array(-mamba.A_log.exp())).reshape(by_head),
            *(ops.combine(part).reshape(*by_head[:3], -1) for part in (B, C)),
        )
        y = ops.combine(x, as_array(mamba.D)[:, None], y.reshape(x.shape)).reshape(z.shape)
        if mamba.norm and mamba.norm_before_gate:
            y = lower(mamba.norm, tape)(y)
        y = ops.combine(z, y, function="silu")
        if mamba.norm and not mamba.norm_before_gate:
            y = lower(mamba.norm, tape)(y)
        return lower(mamba.out_proj, tape)(y)

    return run if is_plain(conv, ShortConvolution) else None


LOWERINGS: dict[type, Callable[[Any, Tape], Lowered | None]] = {
    Linear: _linear,
    RMSNorm: _rms_norm,
    Router: _router,
    Experts: _experts,
    GatedMLP: _mlp,
    Attention: _attention,
    LatentAttention: _latent_attention,
    Mamba2: _mamba,
}
