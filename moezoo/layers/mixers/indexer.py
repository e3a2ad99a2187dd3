"""The "lightning indexer": a small scoring network that chooses the keys which sparse attention may see."""

import torch
from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.norm import LayerNorm
from moezoo.layers.rope import Rope
from moezoo.layers.step import Step


class Indexer(Layer):
    """A key's score is the sum over heads of weight * relu(q . k). A token keeps the `top_k` best up to itself.

    It returns int32 [batch, token, place]: the slots selected, with -1 in unused places. None selects every key.
    """

    def __init__(
        self, width: int, q_lora_rank: int, heads: int, head_dim: int, top_k: int, *, rope: Rope | None = None
    ) -> None:
        super().__init__()
        self.rope = rope  # by default the decoder's
        self.heads = heads
        self.top_k = top_k
        self.wq_b = Linear(q_lora_rank, heads * head_dim)
        self.wk = Linear(width, head_dim)
        self.k_norm = LayerNorm(head_dim, eps=1e-6)
        self.weights_proj = Linear(width, heads, quantizable=False)  # it routes, so it is float32 like a router

    def new_cache(self) -> LayerCache:
        return {"index_keys": TokenBuffer()}

    @ops.replayable
    def forward(self, x: Tensor, query_latent: Tensor, step: Step, cache: LayerCache) -> Tensor | None:
        with torch.no_grad():  # a choice has no gradient
            ops.store(self.key(x, step), cache["index_keys"], step, step.cache_dtype)
            if ops.all_within(x, step, self.top_k):
                return None
            weights = self.weights_proj(x)  # the usual positive scale factors would not change the order
            return ops.select_keys(self.query(query_latent, step), weights, cache["index_keys"], step, self.top_k)

    def cached_per_token(self) -> int:
        return self.wk.shape[0]

    def key(self, x: Tensor, step: Step) -> Tensor:
        """-> [batch, token, 1, head_dim]"""
        k = self.k_norm(self.wk(x))[:, :, None]
        return self.rotated(k, step)

    def query(self, query_latent: Tensor, step: Step) -> Tensor:
        """-> [batch, token, head, head_dim]"""
        q = self.wq_b(query_latent).unflatten(-1, (self.heads, -1))
        return self.rotated(q, step)

    def rotated(self, x: Tensor, step: Step) -> Tensor:
        rotation = self.rope(step.positions) if self.rope else step.rotation
        return rotation.apply(x) if rotation else x


class PooledIndexer(Indexer):
    """Scores runs of `pool` tokens, counted from a sequence's first, and keeps the best top_k / pool whole runs.

    A run's key is, in each channel, the mean of its members' keys under softmax(pool_gate(x) + pool_bias).
    `with_tail` adds the token's own unfinished run.
    """

    def __init__(
        self,
        width: int,
        q_lora_rank: int,
        heads: int,
        head_dim: int,
        top_k: int,
        pool: int,
        with_tail: bool = True,
        *,
        rope: Rope | None = None,
    ) -> None:
        super().__init__(width, q_lora_rank, heads, head_dim, top_k, rope=rope)
        self.pool = pool
        self.with_tail = with_tail
        self.pool_gate = Linear(width, head_dim)
        self.pool_bias = parameter(pool, head_dim)

    def new_cache(self) -> LayerCache:
        return super().new_cache() | {"pool_inputs": TokenBuffer(window=self.pool)}

    @ops.replayable
    def forward(self, x: Tensor, query_latent: Tensor, step: Step, cache: LayerCache) -> Tensor | None:
        with torch.no_grad():  # a choice has no gradient
            # Every token stores the key of the run that would end with it, so going back needs no special care.
            k = self.key(x, step)[:, :, 0]
            pooled = ops.pool_keys(k, self.pool_gate(x), self.pool_bias, cache["pool_inputs"], step)
            ops.store(pooled[:, :, None], cache["index_keys"], step, step.cache_dtype)
            if self.with_tail and ops.all_within(x, step, self.top_k):
                return None
            q = self.query(query_latent, step)
            weights = self.weights_proj(x)
            return ops.select_keys(q, weights, cache["index_keys"], step, self.top_k, self.pool, self.with_tail)
