"""Attention over a sliding window of tokens, and over a compressed record of the whole sequence."""

from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.mixers.compressor import CompressedIndexer, Compressor
from moezoo.layers.mixers.heads import HeadLayout, HeadSlice, Rows, channels
from moezoo.layers.norm import RMSNorm
from moezoo.layers.rope import Rope
from moezoo.layers.step import Step


class CompressedAttention(Layer):
    """All heads share one key a token, which is also its value. One softmax, with a sink, spans the keys of the last
    `window` tokens and the `compressor`'s entries: all that are finished, or those that the `indexer` selects.

    RoPE has turned the values too, so the result is turned back by the token's own position. Each of `groups` runs of
    heads then has its own rows of o_a_proj, and o_b_proj joins them.
    """

    splits_among_ranks = True
    sensitive = ("kv_proj", "compressor")  # small, and every head reads what they make
    indexers = ("indexer",)

    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int,
        *,
        q_lora_rank: int,
        o_lora_rank: int,  # of each group
        groups: int,
        window: int,
        norm_eps: float,
        rope: Rope,
        compressor: Compressor | None = None,  # None leaves the window alone
        indexer: CompressedIndexer | None = None,
    ) -> None:
        super().__init__()
        if heads % groups:
            raise ValueError(f"{heads} attention heads cannot form {groups} equal groups")
        if indexer and (compressor is None or compressor.rate != indexer.rate):
            raise ValueError("an indexer chooses among a compressor's entries, and must have its rate")
        self.head_dim = head_dim
        self.group_width = heads // groups * head_dim
        self.o_lora_rank = o_lora_rank
        self.window = window
        self.norm_eps = norm_eps
        self.scale = head_dim**-0.5
        self.rope = rope
        self.q_a_proj = Linear(width, q_lora_rank)
        self.q_a_norm = RMSNorm(q_lora_rank, norm_eps)
        self.q_b_proj = Linear(q_lora_rank, heads * head_dim)
        self.kv_proj = Linear(width, head_dim)
        self.kv_norm = RMSNorm(head_dim, norm_eps)
        self.o_a_proj = Linear(self.group_width, groups * o_lora_rank)
        self.o_b_proj = Linear(groups * o_lora_rank, width)
        self.sinks = parameter(heads)
        self.compressor = compressor
        self.indexer = indexer

    def new_cache(self) -> LayerCache:
        cache = {"keys": TokenBuffer(self.window)}
        if self.compressor:
            cache |= {"entries": TokenBuffer(rate=self.compressor.rate), "inputs": self.compressor.new_history()}
        return cache | (self.indexer.new_cache() if self.indexer else {})

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        compressed_q = self.q_a_proj(x)
        k = self.kv_norm(self.kv_proj(x))[:, :, None]
        query_latent = self.q_a_norm(compressed_q)
        q = ops.rms_norm(self.q_b_proj(query_latent).unflatten(-1, (-1, self.head_dim)), None, self.norm_eps)
        rotation = self.rope(step.positions)
        q = rotation.apply(q)
        keys = cache["keys"]
        ops.store(rotation.apply(k), keys, step, step.attention_dtype)
        if self.compressor:
            ops.store(self.compressor(x, step, cache["inputs"]), cache["entries"], step, step.attention_dtype)
            selection = self.indexer(x, query_latent, step, cache) if self.indexer else None
            out = ops.compressed_attention(q, keys, cache["entries"], step, self.scale, self.sinks, selection)
        else:
            out = ops.attention(q, keys, keys, step, self.scale, sinks=self.sinks, window=self.window)
        by_group = rotation.undo(out).flatten(2).unflatten(-1, (-1, self.group_width))
        return self.o_b_proj(ops.grouped_linear(by_group, self.o_a_proj).flatten(2))

    def head_layout(self) -> HeadLayout:
        """A group stays on one rank, so it counts as one head."""
        groups = self.o_b_proj.shape[1] // self.o_lora_rank
        return HeadLayout(groups, groups, output="o_b_proj")

    def keep_heads(self, own: HeadSlice) -> Rows:
        """All heads read the keys, the entries and the selection, so what makes those stays whole."""
        return dict(
            q_b_proj=channels(own.heads, self.group_width),
            sinks=channels(own.heads, self.group_width // self.head_dim),
            o_a_proj=channels(own.heads, self.o_lora_rank),
        )

    def describe(self) -> str:
        if self.compressor is None:
            return "sliding attention"
        return f"{'sparse ' if self.indexer else ''}{type(self).__name__} {self.compressor.rate}:1"

    def extra_repr(self) -> str:
        return f"window={self.window}"
