"""The "lightning indexer": a small scoring network that chooses the keys which sparse attention may see."""

import torch
from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer, also_named
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.norm import LayerNorm
from moezoo.layers.step import Step


class Indexer(Layer):
    """A key's score is the sum over heads of weight * relu(q . k). A token keeps the `top_k` best up to itself.

    It returns int32 [batch, token, place]: the slots selected, with -1 in unused places. None selects every key.
    """

    @also_named(query_rank="q_lora_rank", head_width="head_dim")
    def __init__(self, width: int, q_lora_rank: int, heads: int, head_dim: int, top_k: int) -> None:
        super().__init__()
        self.heads = heads
        self.top_k = top_k
        self.wq_b = Linear(q_lora_rank, heads * head_dim)
        self.wk = Linear(width, head_dim)
        self.k_norm = LayerNorm(head_dim, eps=1e-6)
        self.weights_proj = Linear(width, heads, quantizable=False)  # it routes, so it is float32 like a router

    def new_cache(self) -> LayerCache:
        return {"index_keys": TokenBuffer()}

    def forward(self, x: Tensor, query_latent: Tensor, step: Step, cache: LayerCache) -> Tensor | None:
        with torch.no_grad():  # a choice has no gradient
            ops.store(self.key(x, step), cache["index_keys"], step, step.cache_dtype)
            if ops.all_within(x, step, self.top_k):
                return None
            weights = self.weights_proj(x)  # the usual positive scale factors would not change the order
            return ops.select_keys(self.query(query_latent, step), weights, cache["index_keys"], step, self.top_k)

    def key(self, x: Tensor, step: Step) -> Tensor:
        """-> [batch, token, 1, head_dim]"""
        k = self.k_norm(self.wk(x))[:, :, None]
        return step.rotation.apply(k) if step.rotation else k

    def query(self, query_latent: Tensor, step: Step) -> Tensor:
        """-> [batch, token, head, head_dim]"""
        q = self.wq_b(query_latent).unflatten(-1, (self.heads, -1))
        return step.rotation.apply(q) if step.rotation else q
