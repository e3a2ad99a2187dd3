"""Causal grouped-query attention, with optional biases, QK norm, sinks and a sliding window, and two variants."""

from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.mixers.heads import HeadLayout, HeadSlice, Rows, channels
from moezoo.layers.norm import RMSNorm
from moezoo.layers.rope import Rope
from moezoo.layers.step import Step


class Attention(Layer):
    """softmax(scale * q . k) v over a token's own sequence so far. Consecutive query heads share a key-value head."""

    splits_among_ranks = True
    sensitive: tuple[str, ...] = ("v_proj",)  # it is small, and in Granite its errors cost ten times q_proj's

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        scale: float | None = None,  # by default 1 / sqrt(head_dim)
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm_eps: float | None = None,  # None: no norm of each head's query and key
        sinks: bool = False,  # a learnt logit for each head, which joins the softmax and has no value
        window: int | None = None,  # the tokens that a token sees, itself included
        rope: Rope | None = None,  # by default the decoder's
    ) -> None:
        super().__init__()
        if heads % kv_heads:
            raise ValueError(f"{heads} attention heads cannot share {kv_heads} key-value heads evenly")
        self.head_dim = head_dim
        self.window = window
        self.rope = rope
        self.scale = head_dim**-0.5 if scale is None else scale
        self.q_proj = Linear(width, heads * head_dim, bias=qkv_bias)
        self.k_proj = Linear(width, kv_heads * head_dim, bias=qkv_bias)
        self.v_proj = Linear(width, kv_heads * head_dim, bias=qkv_bias)
        self.o_proj = Linear(heads * head_dim, width, bias=out_bias)
        self.q_norm = None if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps)
        self.k_norm = None if qk_norm_eps is None else RMSNorm(head_dim, qk_norm_eps)
        self.sinks = parameter(heads) if sinks else None

    def new_cache(self) -> LayerCache:
        return {"keys": TokenBuffer(self.window), "values": TokenBuffer(self.window)}

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        q = self.by_head(self.q_proj(x))
        k = self.by_head(self.k_proj(x))
        v = self.by_head(self.v_proj(x))
        if self.q_norm and self.k_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        return self.o_proj(self.attend(q, k, v, step, cache).flatten(2))

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_dim))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """Turns q and k, stores k and v, and attends. Each is [batch, token, head, head_dim]. -> like q"""
        if rotation := self.rope(step.positions) if self.rope else step.rotation:
            q = rotation.apply(q)
            k = rotation.apply(k)
        ops.store(k, cache["keys"], step, step.attention_dtype)
        ops.store(v, cache["values"], step, step.attention_dtype)
        return ops.attention(q, cache["keys"], cache["values"], step, self.scale, sinks=self.sinks, window=self.window)

    def cached_per_token(self) -> int:
        return 2 * self.k_proj.shape[0] if self.window is None else 0  # a window has a fixed size

    def head_layout(self) -> HeadLayout:
        return HeadLayout(self.o_proj.shape[1] // self.head_dim, groups=self.k_proj.shape[0] // self.head_dim)

    def keep_heads(self, own: HeadSlice) -> Rows:
        keys = channels(own.groups, self.head_dim)
        return dict(q_proj=channels(own.heads, self.head_dim), k_proj=keys, v_proj=keys, sinks=own.heads)

    def describe(self) -> str:
        return ("sliding " if self.window else "") + type(self).__name__

    def extra_repr(self) -> str:
        return "" if self.window is None else f"window={self.window}"


class GatedAttention(Attention):
    """q_proj also gives a gate, after each head's query. Its sigmoid weights each channel of the head's output."""

    splits_among_ranks = True

    def __init__(
        self, width: int, heads: int, kv_heads: int, head_dim: int, *, bias: bool, norm_eps: float, norm: type[RMSNorm]
    ) -> None:
        super().__init__(width, heads, kv_heads, head_dim, qkv_bias=bias, out_bias=bias)
        self.q_proj = Linear(width, 2 * heads * head_dim, bias=bias)
        self.q_norm: RMSNorm = norm(head_dim, norm_eps)
        self.k_norm: RMSNorm = norm(head_dim, norm_eps)

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        q, gate = self.q_proj(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)
        k = self.by_head(self.k_proj(x))
        v = self.by_head(self.v_proj(x))
        out = self.attend(self.q_norm(q), self.k_norm(k), v, step, cache)
        return self.o_proj((out * ops.sigmoid(gate)).flatten(2))

    def keep_heads(self, own: HeadSlice) -> Rows:
        return super().keep_heads(own) | dict(q_proj=channels(own.heads, 2 * self.head_dim))


class WideNormAttention(Attention):
    """The QK norm spans all heads together."""

    splits_among_ranks = True

    def __init__(self, width: int, heads: int, kv_heads: int, head_dim: int, *, norm_eps: float) -> None:
        super().__init__(width, heads, kv_heads, head_dim)
        self.q_norm: RMSNorm = RMSNorm(heads * head_dim, norm_eps)
        self.k_norm: RMSNorm = RMSNorm(kv_heads * head_dim, norm_eps)
        self.own_keys = slice(None)

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        q = self.q_proj(x)
        k = self.k_proj(x)
        v = self.by_head(self.v_proj(x))
        q = self.by_head(self.q_norm(q))
        k = self.by_head(self.k_norm(k))[:, :, self.own_keys]
        return self.o_proj(self.attend(q, k, v, step, cache).flatten(2))

    def keep_heads(self, own: HeadSlice) -> Rows:
        """The norms need every head. k_proj is small and stays whole, and the ranks gather the queries."""
        queries = channels(own.heads, self.head_dim)
        self.q_norm = own.gathered_norm(self.q_norm, queries)
        self.own_keys = own.groups
        return dict(q_proj=queries, v_proj=channels(own.groups, self.head_dim))
