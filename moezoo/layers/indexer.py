"""Indexers: small scoring networks that choose the keys which sparse attention may see.

A selection is int32 [batch, token, place]: cache slots, with -1 in unused places. None selects every key.
"""

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import pad

from moezoo.layers.base import Layer, parameter
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.norm import LayerNorm
from moezoo.layers.step import Step

TOKEN_CHUNK, KEY_CHUNK = 32, 2048  # scored at a time: the scores of all heads then stay in cache


class Indexer(Layer):
    """A key's score is the sum over heads of weight * relu(query . key). A token keeps its `top_k` best."""

    def __init__(self, width: int, query_rank: int, heads: int, head_width: int, top_k: int) -> None:
        super().__init__()
        self.heads, self.top_k = heads, top_k
        self.wq_b = Linear(query_rank, heads * head_width)
        self.wk = Linear(width, head_width)
        self.k_norm = LayerNorm(head_width, eps=1e-6)
        self.weights_proj = Linear(width, heads, quantizable=False)  # it routes, so it is float32 like a router

    def new_cache(self) -> LayerCache:
        return {"index_keys": TokenBuffer()}

    @torch.no_grad()  # a choice has no gradient
    def forward(self, x: Tensor, query_latent: Tensor, step: Step, cache: LayerCache) -> Tensor | None:
        keys = cache["index_keys"].append(self.new_keys(x, step, cache), step.past, step.cache_dtype)[:, 0]
        if keys.shape[1] <= self.top_k and self.sees_all_when_short:
            return None
        queries = self.wq_b(query_latent).unflatten(-1, (self.heads, -1))
        if step.rotation:
            queries = step.rotation.apply(queries, self.native(queries))
        weights = self.weights_proj(x)  # the usual positive scale factors would not change the order
        return torch.stack([self.select(queries[row], weights[row], keys[row], step, row) for row in range(len(x))])

    sees_all_when_short = True

    def new_keys(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """-> [batch, token, 1, head_width]"""
        keys = self.k_norm(self.wk(x))[:, :, None]
        return step.rotation.apply(keys, self.native(keys)) if step.rotation else keys

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, step: Step, row: int) -> Tensor:
        slots = torch.arange(len(keys), device=keys.device)
        ready = slots if step.mask is None else slots.masked_fill(~step.mask[row], len(keys))
        return best_keys(queries, weights, keys, ready, step.past, self.top_k)


class PooledIndexer(Indexer):
    """Scores runs of `pool` tokens, counted from a row's first token, and selects whole runs.

    Each slot caches the pooled key of the run that would end there, so padding and rollback need no special care.
    """

    def __init__(
        self, width: int, query_rank: int, heads: int, head_width: int, top_k: int, pool: int, with_tail: bool = True
    ) -> None:
        super().__init__(width, query_rank, heads, head_width, top_k)
        self.pool, self.with_tail, self.sees_all_when_short = pool, with_tail, with_tail
        self.pool_gate = Linear(width, head_width)
        self.pool_bias = parameter(pool, head_width)

    def new_cache(self) -> LayerCache:
        return super().new_cache() | {"pool_inputs": TokenBuffer(window=self.pool)}

    def new_keys(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        inputs = torch.cat([super().new_keys(x, step, cache), self.pool_gate(x)[:, :, None]], 2)
        held = cache["pool_inputs"].append(inputs, step.past, torch.float32)
        recent = pad(held, (0, 0, self.pool - 1, 0))[:, :, -(x.shape[1] + self.pool - 1) :]
        keys, gates = rearrange(recent.unfold(2, self.pool, 1), "b two token w member -> two b token member w")
        return (keys * (gates + self.pool_bias).softmax(2)).sum(2, keepdim=True)

    def select(self, queries: Tensor, weights: Tensor, keys: Tensor, step: Step, row: int) -> Tensor:
        first = 0 if step.padding is None else int(step.padding[row])
        slots = torch.arange(len(keys), dtype=torch.int32, device=keys.device)
        run_ends, members = slice(first + self.pool - 1, None, self.pool), slots.new_tensor(range(self.pool))
        runs = best_keys(queries, weights, keys[run_ends], slots[run_ends], step.past, self.top_k // self.pool)[
            ..., None
        ]
        selection = (first + runs * self.pool + members).masked_fill(runs < 0, -1).flatten(1)
        if not self.with_tail:
            return selection
        own = slots[step.past :, None]
        tail = own - (own + 1 - first) % self.pool + 1 + members[:-1]  # the token's unfinished run
        return torch.cat([selection, tail.masked_fill((tail > own) | (tail < first), -1)], 1)


def best_keys(queries: Tensor, weights: Tensor, keys: Tensor, ready: Tensor, past: int, count: int) -> Tensor:
    """queries [token, head, width], weights [token, head], keys [key, width] -> [token, count] indices into keys.

    Key i may be chosen from slot ready[i] on.
    """
    best = torch.full((len(queries), count), -1, dtype=torch.int32, device=keys.device)
    for start in range(0, len(queries) if len(keys) else 0, TOKEN_CHUNK):
        chunk = slice(start, start + TOKEN_CHUNK)
        q, w = queries[chunk], weights[chunk]
        seen = past + start + len(q)  # no later key can be ready
        products = ((q @ block.float().T).relu_() for block in keys[:seen].split(KEY_CHUNK))
        scores = torch.cat([einsum(block, w, "token head key, token head -> token key") for block in products], 1)
        hidden = ready[:seen] > torch.arange(past + start, seen, device=keys.device)[:, None]
        ids = scores.masked_fill(hidden, -torch.inf).topk(min(count, scores.shape[1]), sorted=False).indices
        best[chunk, : ids.shape[1]] = ids.masked_fill(hidden.gather(1, ids), -1)
    return best
