"""Attention whose keys and values are linear in one small latent a token. Its native form is that of the ops it calls.

`expanded` is the plain statement. `absorbed` gives the same result without ever forming the keys and values,
and `expanded_by_heads` forms a few heads' at a time, which is less work for a long prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moezoo.ops.attention import attend, attention, wants_maps
from moezoo.ops.layout import Layout, Sequences, Span
from moezoo.ops.linear import head_linear, linear
from moezoo.ops.marks import only_computes
from moezoo.ops.mlp import Projection
from moezoo.ops.store import TokenBuffer, TokenRow, store

TOKEN_CHUNK = 192  # queries in latent space are wide: 144 KiB a token in GLM-5
CALL_TOKENS = 32  # expanding a sequence at all costs about as much as this many more of its latents
KEY_CHUNK = 1024  # latents expanded at a time
EXPANDED_VALUES = 1 << 23  # of keys and values, held at a time; but never less than one head's


class LowRank(NamedTuple):
    """An adapter's addition to a matrix: scale * b @ a"""

    a: Projection
    b: Projection
    scale: float


def latent_attention(
    q_nope: Tensor,  # [batch, token, head, qk_nope_head_dim]
    q_rope: Tensor,  # [batch, token, head, qk_rope_head_dim]
    latents: TokenBuffer,  # each token's latent, then its rotary key
    kv_b_proj: Projection,  # from a latent to each head's key and value
    step: Sequences,
    scale: float,
    selection: Tensor | None,
) -> Tensor:
    """-> [batch, token, head, v_head_dim]"""
    is_adapted = only_computes(kv_b_proj, "lora")
    base, updates = (kv_b_proj.base_layer, kv_b_proj.low_ranks()) if is_adapted else (kv_b_proj, [])
    if not only_computes(base, "product") or base.bias is not None or updates is None or wants_maps(step):
        return expanded(q_nope, q_rope, latents, kv_b_proj, step, scale, selection)
    if q_nope.shape[0] * q_nope.shape[1] <= TOKEN_CHUNK or not step.layout(q_nope).tokens:
        return absorbed(q_nope, q_rope, latents, base, step, scale, selection, updates)
    layout = step.layout(q_nope)
    if q_nope.is_cpu and selection is None and not updates and expanding_pays(layout, q_nope.shape[2], base):
        sequences = zip(layout.split(q_nope), layout.split(q_rope), latents.rows, layout.spans, strict=True)
        return layout.join(
            [expanded_by_heads(nope, rope, row, base, span, scale) for nope, rope, row, span in sequences if span.count]
        )
    q_nope, q_rope = layout.pack(q_nope), layout.pack(q_rope)
    selection = None if selection is None else layout.pack(selection)
    outputs = []
    for tokens, piece in layout.pieces(TOKEN_CHUNK):
        selected = None if selection is None else selection[None, tokens]
        outputs.append(
            absorbed(q_nope[None, tokens], q_rope[None, tokens], latents, base, piece, scale, selected, updates)
        )
    return layout.unpack(torch.cat(outputs, 1)[0])


def expanded(
    q_nope: Tensor,
    q_rope: Tensor,
    latents: TokenBuffer,
    kv_b_proj: Projection,
    step: Sequences,
    scale: float,
    selection: Tensor | None,
) -> Tensor:
    """Calls the projection on every latent held, as a hook or a replacement expects."""
    layout = step.layout(q_nope)
    heads, nope_width = q_nope.shape[2:]
    held = [row.read(0, span.end)[0].float() for row, span in zip(latents.rows, layout.spans, strict=True)]
    rank = held[0].shape[1] - q_rope.shape[3]
    latent, k_rope = pad_sequence(held, batch_first=True).split([rank, q_rope.shape[3]], -1)
    kv = kv_b_proj(latent).unflatten(-1, (heads, -1))  # [sequence, key, head, width]
    keys = torch.cat([kv[..., :nope_width], k_rope[:, :, None].expand(-1, -1, heads, -1)], -1)
    values = kv[..., nope_width:]
    own = [
        (k[: span.end].transpose(0, 1), v[: span.end].transpose(0, 1))
        for k, v, span in zip(keys, values, layout.spans, strict=True)
    ]
    return attend(torch.cat([q_nope, q_rope], -1), own, step, scale, None, None, selection)


def expanding_pays(layout: Layout, heads: int, kv_b_proj: Projection) -> bool:
    """Compares one head's multiplications. Either way each new token meets the matrix once; expanding adds the past."""
    rows, rank = kv_b_proj.shape
    width = rows // heads
    spans = [span for span in layout.spans if span.count]
    saved = sum(span.count * (span.past + span.count // 2) for span in spans) * (2 * rank - width)
    return saved > sum(span.past + CALL_TOKENS for span in spans) * rank * width


def expanded_by_heads(
    q_nope: Tensor, q_rope: Tensor, latents: TokenRow, kv_b_proj: Projection, span: Span, scale: float
) -> Tensor:
    """One sequence. q_nope and q_rope [token, head, width] -> [token, head, v_head_dim]"""
    held = latents.read(0, span.end)[0]  # [key, width]
    dtype = torch.float32 if latents.view(0, 0).dtype == torch.float32 else torch.float16
    tokens, heads, nope_width = q_nope.shape
    rows, rank = kv_b_proj.shape
    width = rows // heads
    group = max(1, EXPANDED_VALUES // (len(held) * (width + q_rope.shape[2])))
    layout = Layout((1, tokens), [span])
    out = q_nope.new_empty(tokens, heads, width - nope_width)
    for first in range(0, heads, group):
        last = min(first + group, heads)
        keys, values = TokenBuffer(), TokenBuffer()
        for start in range(0, len(held), KEY_CHUNK):
            chunk = held[None, start : start + KEY_CHUNK, None].float()
            kv = expand_heads(chunk[:, :, 0, :rank], kv_b_proj, heads, first, last)
            k_rope = chunk[..., rank:].expand(-1, -1, last - first, -1)
            piece = Layout.of(chunk.shape, start)
            store(torch.cat([kv[..., :nope_width], k_rope], -1), keys, piece, dtype)
            store(kv[..., nope_width:], values, piece, dtype)
        queries = torch.cat([q_nope[None, :, first:last], q_rope[None, :, first:last]], -1)
        out[:, first:last] = attention(queries, keys, values, layout, scale)[0]
    return out


def expand_heads(latent: Tensor, kv_b_proj: Projection, heads: int, first: int, last: int) -> Tensor:
    """latent [..., rank] -> the keys and values of heads first to last, [..., head, key + value]"""
    rank = latent.shape[-1]

    def rows_of(matrix: Projection) -> Tensor:
        width = matrix.shape[0] // heads
        return head_linear(latent[..., None, :], matrix, first * width, last * width)[..., 0, :].unflatten(
            -1, (-1, width)
        )

    if not hasattr(kv_b_proj, "k_b"):
        return rows_of(kv_b_proj)
    keys = [
        head_linear(latent[..., None, :], kv_b_proj.k_b, head * rank, (head + 1) * rank, transposed=True)
        for head in range(first, last)
    ]
    return torch.cat([torch.cat(keys, -2), rows_of(kv_b_proj.v_b)], -1)


def absorbed(
    q_nope: Tensor,
    q_rope: Tensor,
    latents: TokenBuffer,
    kv_b_proj: Projection,
    step: Sequences,
    scale: float,
    selection: Tensor | None,
    updates: Sequence[LowRank] = (),
) -> Tensor:
    """Folds the key matrix into the query, and applies the value matrix after the weighted sum."""
    heads, nope_width = q_nope.shape[2:]
    rows, rank = kv_b_proj.shape
    is_split = hasattr(kv_b_proj, "k_b")
    if is_split:
        q_latent = head_linear(q_nope, kv_b_proj.k_b, 0, rank)
    else:
        q_latent = head_linear(q_nope, kv_b_proj, 0, nope_width, transposed=True)
    for a, b, gain in updates:
        low = head_linear(q_nope, b, 0, nope_width, transposed=True) * gain
        q_latent = q_latent + head_linear(low[..., None, :], a, 0, a.shape[0], transposed=True)[..., 0, :]
    queries = torch.cat([q_latent, q_rope], -1)
    mixed = attention(queries, latents, latents, step, scale, value_width=rank, selection=selection)
    if is_split:
        return head_linear(mixed, kv_b_proj.v_b, 0, rows // heads - nope_width)
    out = head_linear(mixed, kv_b_proj, nope_width, rows // heads)
    for a, b, gain in updates:
        out = out + head_linear(linear(mixed, a) * gain, b, nope_width, rows // heads)
    return out
