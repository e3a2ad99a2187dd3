"""Causal grouped-query attention, with optional biases, QK norm, sinks and a sliding window."""

import torch
from einops import einsum, rearrange
from torch import Tensor

from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step
from moezoo.ops.native import Kernels

QUERY_CHUNK = 128  # tokens scored at a time, so that memory grows linearly with the prompt


def attend(
    q: Tensor,  # [batch, token, head, width]; the queries are the last of the keys
    k: Tensor,  # [batch, kv_head, key, width]
    v: Tensor,  # [batch, kv_head, key, value width]
    scale: float,
    mask: Tensor | None = None,  # [batch, key], False at padding
    sinks: Tensor | None = None,  # [head]: a logit that joins the softmax and has no value
    window: int | None = None,  # keys that a token sees, itself included
    kernels: Kernels | None = None,
) -> Tensor:
    """-> [batch, token, head, value width]. A token that sees no key gets zeros."""
    if kernels:
        return kernels.attention(q, k, v, scale, mask, sinks, window)
    slots = torch.arange(k.shape[2], device=q.device)
    window, past, outputs = min(window or len(slots), len(slots)), len(slots) - q.shape[1], []
    for start in range(past, len(slots), QUERY_CHUNK):
        keys = slice(max(0, start - window + 1), start + QUERY_CHUNK)
        age = slots[start : start + QUERY_CHUNK, None] - slots[keys]
        visible = (age >= 0) & (age < window)  # [token, key]
        if mask is not None:
            visible = visible & rearrange(mask[:, keys], "batch key -> batch 1 1 1 key")
        queries = q[:, start - past :][:, :QUERY_CHUNK].unflatten(2, (k.shape[1], -1))
        scores = einsum(queries * scale, k[:, :, keys].float(), "b t kv g w, b kv key w -> b kv g t key")
        # Without sinks the extra logit is too low to count, except where it is the only one.
        extra = scores.new_tensor(torch.finfo().min) if sinks is None else sinks.view(k.shape[1], -1, 1, 1)
        scores = torch.cat([scores.masked_fill(~visible, -torch.inf), extra.expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)[..., :-1]
        outputs.append(einsum(weights, v[:, :, keys].float(), "b kv g t key, b kv key w -> b t kv g w").flatten(2, 3))
    return torch.cat(outputs, 1)


class Attention(Layer):
    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_width: int,
        *,
        scale: float | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,
        sinks: bool = False,
        window: int | None = None,
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
        self.head_width, self.window = head_width, window
        self.scale = head_width**-0.5 if scale is None else scale
        self.q_proj = Linear(width, heads * head_width, bias=qkv_bias)
        self.k_proj = Linear(width, kv_heads * head_width, bias=qkv_bias)
        self.v_proj = Linear(width, kv_heads * head_width, bias=qkv_bias)
        self.o_proj = Linear(heads * head_width, width, bias=out_bias)
        self.q_norm = None if qk_norm_eps is None else RMSNorm(head_width, qk_norm_eps)
        self.k_norm = None if qk_norm_eps is None else RMSNorm(head_width, qk_norm_eps)
        self.sinks = parameter(heads) if sinks else None

    def new_cache(self) -> LayerCache:
        return {"keys": TokenBuffer(self.window), "values": TokenBuffer(self.window)}

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        q, k, v = (proj(x).unflatten(-1, (-1, self.head_width)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        kernels = self.native(q, k, v)
        if step.rotation:
            q, k = step.rotation.apply(q, kernels), step.rotation.apply(k, kernels)
        k = cache["keys"].append(k, step.past, step.cache_dtype)
        v = cache["values"].append(v, step.past, step.cache_dtype)
        mask = step.mask if self.window is None else step.last_mask(k.shape[2])
        return self.o_proj(attend(q, k, v, self.scale, mask, self.sinks, self.window, kernels).flatten(2))

    def extra_repr(self) -> str:
        return "" if self.window is None else f"window={self.window}"
