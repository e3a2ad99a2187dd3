"""What makes compressed attention's entries, and the indexer that chooses among them."""

import torch
from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.norm import RMSNorm
from moezoo.layers.rope import Rope
from moezoo.layers.step import Step


class Compressor(Layer):
    """Makes an entry of each run of `rate` tokens. In each channel, and then turned as the run's first token is:

        entry = kv_norm(sum over the run of softmax(gate_proj(x) + position_bias) * kv_proj(x))

    With `overlap` the projections are twice as wide, and their first halves count towards the next run's entry.
    """

    def __init__(
        self, width: int, head_dim: int, rate: int, *, overlap: bool = False, norm_eps: float, rope: Rope
    ) -> None:
        super().__init__()
        if rate < 2:
            raise ValueError(f"an entry must stand for at least 2 tokens, not {rate}")
        self.rate = rate
        self.overlap = overlap
        self.rope = rope
        inner = 2 * head_dim if overlap else head_dim
        self.kv_proj = Linear(width, inner)
        self.gate_proj = Linear(width, inner)
        self.position_bias = parameter(rate, inner)
        self.kv_norm = RMSNorm(head_dim, norm_eps)

    def new_history(self) -> TokenBuffer:
        return TokenBuffer(window=2 * self.rate if self.overlap else self.rate)

    @ops.replayable
    def forward(self, x: Tensor, step: Step, history: TokenBuffer) -> Tensor:
        """x [batch, token, width] -> [batch, token, 1, head_dim], where a run's last token has its entry"""
        keys = self.kv_proj(x)
        gates = self.gate_proj(x)
        entries, starts = ops.compress(keys, gates, self.position_bias, history, step, self.overlap)
        return self.rope(starts).apply(self.kv_norm(entries)[:, :, None])

    def cached_per_token(self) -> int:
        """Of its entries, rounded up."""
        return -(-len(self.kv_norm.weight) // self.rate)

    def extra_repr(self) -> str:
        return f"rate={self.rate}, overlap={self.overlap}"


class CompressedIndexer(Layer):
    """An `Indexer` whose keys are a compressor's entries. A token keeps the `top_k` best of those finished so far.

    It returns int32 [batch, token, place]: the entries' numbers, with -1 in unused places. None selects them all.
    """

    def __init__(self, width: int, q_lora_rank: int, heads: int, top_k: int, compressor: Compressor) -> None:
        super().__init__()
        self.heads = heads
        self.top_k = top_k
        self.compressor = compressor
        self.q_b_proj = Linear(q_lora_rank, heads * len(compressor.kv_norm.weight))
        self.weights_proj = Linear(width, heads, quantizable=False)  # it routes, so it is float32 like a router

    @property
    def rate(self) -> int:
        return self.compressor.rate

    def new_cache(self) -> LayerCache:
        return {"index_keys": TokenBuffer(rate=self.rate), "index_inputs": self.compressor.new_history()}

    @ops.replayable
    def forward(self, x: Tensor, query_latent: Tensor, step: Step, cache: LayerCache) -> Tensor | None:
        with torch.no_grad():  # a choice has no gradient
            ops.store(self.compressor(x, step, cache["index_inputs"]), cache["index_keys"], step, step.cache_dtype)
            if ops.all_within(x, step, self.top_k * self.rate):
                return None
            q = self.q_b_proj(query_latent).unflatten(-1, (self.heads, -1))
            q = self.compressor.rope(step.positions).apply(q)
            return ops.select_keys(q, self.weights_proj(x), cache["index_keys"], step, self.top_k)
