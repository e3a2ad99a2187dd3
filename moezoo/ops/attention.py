"""Causal grouped-query attention of each sequence over its own stored keys, the new ones included."""

from collections.abc import Callable
from functools import partial

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from moezoo.formats.panels import STRIP
from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.layout import Layout, Sequences, Span
from moezoo.ops.store import TokenBuffer, store

QUERY_CHUNK = 128  # tokens scored at a time, so that memory grows linearly with the prompt
GATHER_VALUES = 1 << 22  # of selected keys, copied at a time
Product = Callable[[Tensor, Tensor, Tensor, Tensor, float, Tensor | None], Tensor]  # as `_attend`
KeysAndValues = tuple[Tensor, Tensor]  # [kv_head, key, width] each


@Op
def attention(
    q: Tensor,  # [batch, token, head, width]
    keys: TokenBuffer,
    values: TokenBuffer,
    step: Sequences,
    scale: float,
    *,
    value_width: int | None = None,  # only so many of a value's first channels count
    sinks: Tensor | None = None,  # [head]: a logit that joins the softmax and has no value
    window: int | None = None,  # keys that a token sees, itself included
    selection: Tensor | None = None,  # [batch, token, place]: the slots that each token sees, or -1
) -> Tensor:
    """-> [batch, token, head, value width]. A token that sees no key gets zeros."""
    keys.check_stored()
    values.check_stored()
    if keys.rate > 1 or values.rate > 1:
        raise ValueError("attention needs a key for each token; ops.compressed_attention reads a buffer with a rate")
    layout = step.layout(q)
    held = [_held(keys, values, index, span, value_width) for index, span in enumerate(layout.spans)]
    return attend(q, held, step, scale, sinks, window, selection)


def _held(keys: TokenBuffer, values: TokenBuffer, index: int, span: Span, value_width: int | None) -> KeysAndValues:
    first = max(keys.rows[index].first, values.rows[index].first)
    return keys.rows[index].read(first, span.end), values.rows[index].read(first, span.end)[..., :value_width]


def attend(
    q: Tensor,
    held: list[KeysAndValues],  # of each sequence
    step: Sequences,
    scale: float,
    sinks: Tensor | None,
    window: int | None,
    selection: Tensor | None,
    product: Product | None = None,
) -> Tensor:
    """If the step collects attention maps, it gets each sequence's."""
    product = product or _attend
    layout = step.layout(q)
    selections = [None] * len(held) if selection is None else layout.split(selection)
    maps = []
    outputs = []
    for span, queries, (k, v), selected in zip(layout.spans, layout.split(q), held, selections, strict=True):
        if wants_maps(step):
            maps.append(attention_map(queries, k, span, scale, sinks, window, selected))
            by_group = maps[-1][..., span.end - v.shape[1] :].unflatten(0, (len(v), -1))
            outputs.append(weighted_sum(by_group[None], v[None])[0])
        elif selected is None:
            outputs.append(attend_causally(queries, k, v, span, scale, sinks, window, product))
        else:
            outputs.append(attend_selected(queries, k, v, span, scale, sinks, selected, product))
    if maps:
        step.attentions.append(maps)  # type: ignore[attr-defined]
    return layout.join(outputs)


def wants_maps(step: Sequences) -> bool:
    return getattr(step, "attentions", None) is not None


@attention.native
def _(
    kernels: Kernels,
    q: Tensor,
    keys: TokenBuffer,
    values: TokenBuffer,
    step: Sequences,
    scale: float,
    *,
    value_width: int | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    selection: Tensor | None = None,
) -> object:
    layout = step.layout(q)
    if layout.hides_tokens or wants_maps(step) or not (keys.form.shape and values.form.shape):
        return NotImplemented
    key_batch = kernels.batch(keys, layout)
    value_batch = key_batch if values is keys else kernels.batch(values, layout)
    slots = None if selection is None else array(layout.pack(selection).int())
    width = value_width or values.form.shape[1]
    out = kernels.ops.attention(
        key_batch, value_batch, array(layout.pack(q)), width, scale, array(sinks), window, slots
    )
    return layout.unpack(torch.from_numpy(out))


@attention.on_device
def _(
    dtype: torch.dtype,
    q: Tensor,
    keys: TokenBuffer,
    values: TokenBuffer,
    step: Sequences,
    scale: float,
    *,
    value_width: int | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    selection: Tensor | None = None,
) -> object:
    layout = step.layout(q)
    if layout.hides_tokens or wants_maps(step):
        return NotImplemented
    held = [_held(keys, values, index, span, value_width) for index, span in enumerate(layout.spans)]
    if sinks is None and window is None and selection is None and _are_whole(layout.spans, held):
        return layout.join([_causal(own.to(dtype), *kv, scale) for own, kv in zip(layout.split(q), held, strict=True)])
    return attend(q, held, step, scale, sinks, window, selection, partial(_fused, dtype))


def _are_whole(spans: list[Span], held: list[KeysAndValues]) -> bool:
    """torch's fused attention then needs no mask."""
    return all(span.count and not span.past for span in spans) and held[0][0].shape == held[0][1].shape


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """One whole sequence, in q's type. q [token, head, width] -> float32 like it"""
    q, k, v = (tensor.to(q.dtype)[None] for tensor in (q.transpose(0, 1), k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1).float()


def _fused(
    dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """As `_attend`. A group's heads become more queries, since not every device's kernel takes groups with a mask."""
    tokens = q.shape[1]
    queries = rearrange(q.to(dtype), "b t (kv g) w -> b kv (g t) w", kv=k.shape[1])
    mask = visible.repeat(1, q.shape[2] // k.shape[1], 1)[:, None]
    if sinks is not None:  # one more key, of zeros, whose logit comes from the mask
        k, v = (pad(held, (0, 0, 0, 1)) for held in (k, v))
        logits = sinks.view(k.shape[1], -1).repeat_interleave(tokens, 1)[..., None].expand(len(q), -1, -1, 1)
        mask = torch.cat([torch.zeros_like(logits).where(mask, -torch.inf), logits], -1).to(dtype)
    out = scaled_dot_product_attention(queries, k.to(dtype), v.to(dtype), mask, scale=scale)
    return rearrange(out, "b kv (g t) w -> b t (kv g) w", t=tokens).float()


@attention.with_gradients
def _(
    kernels: Kernels, q: Tensor, keys: TokenBuffer, values: TokenBuffer, step: Sequences, scale: float, **others: object
) -> object:
    """It keeps no scores. It needs whole sequences, and has no second derivative."""
    layout = step.layout(q)
    if any(value is not None for value in others.values()) or not getattr(step, "is_training", False):
        return NotImplemented
    held = [_held(keys, values, index, span, None) for index, span in enumerate(layout.spans)]
    if wants_maps(step) or not _are_whole(layout.spans, held):
        return NotImplemented
    sequences = zip(layout.split(q), held, strict=True)
    return layout.join([_CausalAttention.apply(own, _kept(k), _kept(v), scale, kernels) for own, (k, v) in sequences])


class _CausalAttention(torch.autograd.Function):
    """As `_causal` in float32, with both directions on the kernels."""

    @staticmethod
    def forward(ctx, q, k, v, scale, kernels):  # type: ignore[no-untyped-def]
        ctx.save_for_backward(q, k, v)
        ctx.call = scale, kernels
        layout, keys, values = Layout.of((1, len(q))), TokenBuffer(), TokenBuffer()
        store(k.transpose(0, 1)[None], keys, layout, torch.float32)
        store(v.transpose(0, 1)[None], values, layout, torch.float32)
        return attention(q[None], keys, values, layout, scale)[0].clone()  # a caller may not write to a view

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):  # type: ignore[no-untyped-def]
        (q, k, v), (scale, kernels) = ctx.saved_tensors, ctx.call
        padded = [pad(x, (0, -x.shape[2] % STRIP)) for x in (k, v, k.mT)]
        results = kernels.ops.attention_gradient(*map(array, (q, *padded, gradient)), scale)
        of_q, of_k, of_v = map(torch.from_numpy, results)
        of_k, of_v = (of.unflatten(0, (len(k), -1)).sum(1)[..., : x.shape[2]] for of, x in ((of_k, k), (of_v, v)))
        return of_q.permute(2, 0, 1)[: len(q)], of_k, of_v, None, None


def attention_map(
    q: Tensor, k: Tensor, span: Span, scale: float, sinks: Tensor | None, window: int | None, selection: Tensor | None
) -> Tensor:
    """One sequence -> [head, token, position]"""
    positions = torch.arange(span.end - k.shape[1], span.end, device=q.device)
    age = torch.arange(span.past, span.end, device=q.device)[:, None] - positions
    visible = (age >= 0) & (age < (window or span.end))
    if span.visible is not None:
        visible = visible & span.visible[positions]
    if selection is not None:
        slots = visible.new_zeros(len(q), 1 + span.padding + span.end).scatter(1, selection.long() + 1, True)
        visible = visible & slots[:, 1 + span.padding + positions]
    probabilities = attention_weights(q[None], k[None], visible[None], scale, sinks)[0].flatten(0, 1)
    return pad(probabilities, (span.end - k.shape[1], 0))


def attend_causally(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    span: Span,
    scale: float,
    sinks: Tensor | None,
    window: int | None,
    product: Product,
) -> Tensor:
    """One sequence. q [token, head, width]; k and v [kv_head, key, width] end with the same tokens."""
    slots = torch.arange(k.shape[1], device=q.device)
    window = min(window or len(slots), len(slots))
    start = len(slots) - len(q)
    outputs = []
    for queries in q.split(QUERY_CHUNK):
        stop = start + len(queries)
        seen = slice(max(0, start - window + 1), stop)
        age = slots[start:stop, None] - slots[seen]
        visible = (age >= 0) & (age < window)  # [token, key]
        if span.visible is not None:
            visible = visible & span.visible[span.end - len(slots) : span.end][seen]
        outputs.append(product(queries[None], k[None, :, seen], v[None, :, seen], visible[None], scale, sinks)[0])
        start = stop
    return torch.cat(outputs)


def attend_selected(
    q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float, sinks: Tensor | None, selection: Tensor, product: Product
) -> Tensor:
    """Each token becomes a sequence of its own, made of the keys that it selected. No other key is read."""
    count = max(1, GATHER_VALUES // (selection.shape[1] * k.shape[0] * k.shape[2]))
    outputs = []
    for queries, slots in zip(q.split(count), selection.split(count), strict=True):
        positions = slots.long() - span.padding
        used = (positions >= 0) & (positions < span.end)
        # An unused place repeats one of the token's own keys, and is masked.
        positions = torch.where(used, positions, (positions * used).amax(-1, keepdim=True))
        if span.visible is not None:
            used = used & span.visible[positions]
        own_k, own_v = (held[:, positions].transpose(0, 1) for held in (k, v))
        outputs.append(product(queries[:, None], own_k, own_v, used[:, None], scale, sinks)[:, 0])
    return torch.cat(outputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """q [b, token, head, width], k and v [b, kv_head, key, width], visible [b, token, key] -> like q"""
    return weighted_sum(attention_weights(q, k, visible, scale, sinks), v)


def _kept(held: Tensor) -> Tensor:
    """Later passes write to the cache in place, so the backward pass needs a copy."""
    return held.to(torch.float32, copy=torch.is_grad_enabled())


def attention_weights(q: Tensor, k: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """-> [b, kv_head, head of its group, token, key]"""
    queries = q.unflatten(2, (k.shape[1], q.shape[2] // k.shape[1]))
    scores = einsum(queries * scale, _kept(k), "b t kv g w, b kv key w -> b kv g t key")
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    # Without sinks the extra logit is too low to count, except where it is the only one.
    extra = scores.new_full((), torch.finfo(torch.float32).min) if sinks is None else sinks.view(k.shape[1], -1, 1, 1)
    return torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]


def weighted_sum(probabilities: Tensor, v: Tensor) -> Tensor:
    return einsum(probabilities, _kept(v), "b kv g t key, b kv key w -> b t kv g w").flatten(2, 3)
