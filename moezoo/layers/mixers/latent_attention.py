"""Multi-head latent attention (MLA), dense or sparse."""

from typing import Any

import torch
from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear, Matrix
from moezoo.layers.mixers.heads import HeadLayout, HeadSlice, Rows, channels, length
from moezoo.layers.norm import RMSNorm
from moezoo.layers.rope import Rope
from moezoo.layers.step import Step
from moezoo.ops.latent_attention import expand_heads
from moezoo.ops.marks import computes


class KeysAndValues(Layer):
    """`kv_b_proj` in two halves, as GGUF and MLX quantise it. Joining them again would change their values.

    For each head, `k_b` has its key matrix transposed, [rank, key], and `v_b` its value matrix [value, rank].
    """

    bias = None

    def __init__(self, rank: int, heads: int, key_width: int, value_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.shape = heads * (key_width + value_width), rank
        self.k_b = Matrix(heads * rank, key_width)
        self.v_b = Matrix(heads * value_width, rank)

    @computes("product")
    def forward(self, latent: Tensor) -> Tensor:
        """latent [..., rank] -> [..., head x (key, value)]"""
        return expand_heads(latent, self, self.heads, 0, self.heads).flatten(-2)


def joined_halves(k_b: Tensor, v_b: Tensor) -> Tensor:
    """The values of `KeysAndValues`' two matrices -> the one that they stand for"""
    rank = v_b.shape[1]
    keys = k_b.unflatten(0, (-1, rank)).mT
    return torch.cat([keys, v_b.unflatten(0, (len(keys), -1))], 1).flatten(0, 1)


class LatentAttention(Layer):
    """The cache holds one small latent and one rotary key a token, for all heads. For each head:

        k_nope, v = kv_b_proj(latent);   out = softmax(scale * (q_nope . k_nope + q_rope . k_rope)) v

    With `sparse`, a token sees only the keys that `indexer` selects, or, if it has none, that an earlier layer's did.
    """

    splits_among_ranks = True
    indexers = ("indexer",)

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        q_lora_rank: int,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        norm_eps: float,
        bias: bool = False,
        score_gain: float = 1.0,
        sparse: bool = False,
        indexer: Any = None,  # a module like `Indexer`
        split_kv_b: bool = False,
        rope: Rope | None = None,  # by default the decoder's
    ) -> None:
        super().__init__()
        self.q_sizes = qk_nope_head_dim, qk_rope_head_dim
        self.kv_sizes = kv_lora_rank, qk_rope_head_dim
        self.scale = score_gain * (qk_nope_head_dim + qk_rope_head_dim) ** -0.5
        self.sparse = sparse
        self.rope = rope
        self.q_a_proj = Linear(width, q_lora_rank, bias=bias)
        self.q_a_layernorm = RMSNorm(q_lora_rank, norm_eps)
        self.q_b_proj = Linear(q_lora_rank, heads * (qk_nope_head_dim + qk_rope_head_dim))
        self.kv_a_proj_with_mqa = Linear(width, kv_lora_rank + qk_rope_head_dim, bias=bias)
        self.kv_a_layernorm = RMSNorm(kv_lora_rank, norm_eps)
        self.kv_b_proj = (
            KeysAndValues(kv_lora_rank, heads, qk_nope_head_dim, v_head_dim)
            if split_kv_b
            else Linear(kv_lora_rank, heads * (qk_nope_head_dim + v_head_dim))
        )
        self.o_proj = Linear(heads * v_head_dim, width, bias=bias)
        self.indexer = indexer

    def new_cache(self) -> LayerCache:
        return {"latents": TokenBuffer()} | (self.indexer.new_cache() if self.indexer else {})

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        compressed_q = self.q_a_proj(x)
        compressed_kv = self.kv_a_proj_with_mqa(x)[:, :, None]  # one key head for all
        query_latent = self.q_a_layernorm(compressed_q)
        q_nope, q_rope = self.q_b_proj(query_latent).unflatten(-1, (-1, sum(self.q_sizes))).split(self.q_sizes, -1)
        latent, k_rope = compressed_kv.split(self.kv_sizes, -1)
        latent = self.kv_a_layernorm(latent)
        if rotation := self.rope(step.positions) if self.rope else step.rotation:
            q_rope = rotation.apply(q_rope)
            k_rope = rotation.apply(k_rope)
        ops.store(torch.cat([latent, k_rope], -1), cache["latents"], step, step.attention_dtype)
        if self.indexer:
            step.selection = self.indexer(x, query_latent, step, cache)
        selection = step.selection if self.sparse else None
        out = ops.latent_attention(q_nope, q_rope, cache["latents"], self.kv_b_proj, step, self.scale, selection)
        return self.o_proj(out.flatten(2))

    def cached_per_token(self) -> int:
        return sum(self.kv_sizes)

    def head_layout(self) -> HeadLayout:
        count = self.q_b_proj.shape[0] // sum(self.q_sizes)
        return HeadLayout(count, groups=count)

    def keep_heads(self, own: HeadSlice) -> Rows:
        """All heads read the two narrow projections and the indexer, so those stay whole."""
        count = self.head_layout().total
        rows = dict(q_b_proj=self.q_b_proj.shape[0], kv_b_proj=self.kv_b_proj.shape[0])
        if isinstance(halves := self.kv_b_proj, KeysAndValues):
            rows |= {"kv_b_proj.k_b": halves.k_b.shape[0], "kv_b_proj.v_b": halves.v_b.shape[0]}
            halves.heads = length(own.heads)
            halves.shape = halves.shape[0] // count * halves.heads, halves.shape[1]
        return {name: channels(own.heads, total // count) for name, total in rows.items()}

    def describe(self) -> str:
        return ("sparse " if self.sparse else "") + type(self).__name__
