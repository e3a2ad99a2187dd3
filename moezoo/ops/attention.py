"""Causal grouped-query attention of each sequence over its own stored keys, the new ones included."""

import torch
from einops import einsum
from torch import Tensor

from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.layout import Sequences, Span
from moezoo.ops.store import TokenBuffer

QUERY_CHUNK = 128  # tokens scored at a time, so that memory grows linearly with the prompt
GATHER_VALUES = 1 << 22  # of selected keys, copied at a time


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
    layout = step.layout(q)
    selections = None if selection is None else layout.split(selection)
    outputs = []
    for index, (span, queries) in enumerate(zip(layout.spans, layout.split(q), strict=True)):
        first = max(keys.rows[index].first, values.rows[index].first)
        k = keys.rows[index].read(first, span.end)
        v = values.rows[index].read(first, span.end)[..., :value_width]
        if selections is None:
            outputs.append(attend_causally(queries, k, v, span, scale, sinks, window))
        else:
            outputs.append(attend_selected(queries, k, v, span, scale, sinks, selections[index]))
    return layout.join(outputs)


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
    if layout.hides_tokens:
        return NotImplemented
    key_batch = kernels.batch(keys, layout)
    value_batch = key_batch if values is keys else kernels.batch(values, layout)
    slots = None if selection is None else array(layout.pack(selection).int())
    width = value_width or values.form.shape[1]
    out = kernels.ops.attention(
        key_batch, value_batch, array(layout.pack(q)), width, scale, array(sinks), window, slots
    )
    return layout.unpack(torch.from_numpy(out))


def attend_causally(
    q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float, sinks: Tensor | None, window: int | None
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
        outputs.append(_attend(queries[None], k[None, :, seen], v[None, :, seen], visible[None], scale, sinks)[0])
        start = stop
    return torch.cat(outputs)


def attend_selected(
    q: Tensor, k: Tensor, v: Tensor, span: Span, scale: float, sinks: Tensor | None, selection: Tensor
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
        outputs.append(_attend(queries[:, None], own_k, own_v, used[:, None], scale, sinks)[:, 0])
    return torch.cat(outputs)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """q [b, token, head, width], k and v [b, kv_head, key, width], visible [b, token, key] -> like q"""
    # Later passes write to the cache in place, so the backward pass needs copies.
    k, v = (held.to(torch.float32, copy=torch.is_grad_enabled()) for held in (k, v))
    queries = q.unflatten(2, (k.shape[1], q.shape[2] // k.shape[1]))
    scores = einsum(queries * scale, k, "b t kv g w, b kv key w -> b kv g t key")
    scores = scores.masked_fill(~visible[:, None, None], -torch.inf)
    # Without sinks the extra logit is too low to count, except where it is the only one.
    extra = scores.new_full((), torch.finfo(torch.float32).min) if sinks is None else sinks.view(k.shape[1], -1, 1, 1)
    probabilities = torch.cat([scores, extra.expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
    return einsum(probabilities, v, "b kv g t key, b kv key w -> b t kv g w").flatten(2, 3)
