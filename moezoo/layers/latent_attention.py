"""Multi-head latent attention, dense or sparse.

Every head's keys and values are linear in one small latent a token. Rather than expand the latents, we fold the key
matrix into the query and apply the value matrix after the weighted sum. All heads then attend to the cache as it is.
"""

import torch
from einops import rearrange
from torch import Tensor, nn

from moezoo.layers.attention import attend
from moezoo.layers.base import Layer
from moezoo.layers.cache import LayerCache, TokenBuffer
from moezoo.layers.linear import Linear
from moezoo.layers.norm import RMSNorm
from moezoo.layers.step import Step
from moezoo.ops.native import Kernels

TOKEN_CHUNK = 192  # queries in latent space are wide: 144 KiB a token in GLM-5
GATHER_VALUES = 1 << 22  # selected latents copied at a time


class LatentAttention(Layer):
    """With `sparse`, a token sees only the keys that `indexer` selects, or, if it has none, an earlier layer's did."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        query_rank: int,
        latent_rank: int,
        plain_width: int,  # of a head's query and key, apart from the rotary channels
        rotary_width: int,
        value_width: int,
        norm_eps: float,
        bias: bool = False,
        score_gain: float = 1.0,
        sparse: bool = False,
        indexer: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.heads, self.rank, self.plain_width, self.value_width = heads, latent_rank, plain_width, value_width
        self.scale = score_gain * (plain_width + rotary_width) ** -0.5
        self.q_a_proj = Linear(width, query_rank, bias=bias)
        self.q_a_layernorm = RMSNorm(query_rank, norm_eps)
        self.q_b_proj = Linear(query_rank, heads * (plain_width + rotary_width))
        self.kv_a_proj_with_mqa = Linear(width, latent_rank + rotary_width, bias=bias)
        self.kv_a_layernorm = RMSNorm(latent_rank, norm_eps)
        self.kv_b_proj = Linear(latent_rank, heads * (plain_width + value_width))
        self.o_proj = Linear(heads * value_width, width, bias=bias)
        self.sparse, self.indexer = sparse, indexer

    def new_cache(self) -> LayerCache:
        return {"latents": TokenBuffer()} | (self.indexer.new_cache() if self.indexer else {})  # type: ignore[operator]

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(query_latent).unflatten(-1, (self.heads, -1))
        q_plain, q_rotary = q[..., : self.plain_width], q[..., self.plain_width :]
        kv = self.kv_a_proj_with_mqa(x)[:, :, None]  # one key head for all
        latent, k_rotary = self.kv_a_layernorm(kv[..., : self.rank]), kv[..., self.rank :]
        kernels = self.native(q, latent)
        if step.rotation:
            q_rotary, k_rotary = step.rotation.apply(q_rotary, kernels), step.rotation.apply(k_rotary, kernels)
        cached = cache["latents"].append(torch.cat([latent, k_rotary], -1), step.past, step.cache_dtype)
        if self.indexer:
            step.selection = self.indexer(x, query_latent, step, cache)

        outputs = []
        for start in range(0, x.shape[1], TOKEN_CHUNK):
            chunk, end = slice(start, start + TOKEN_CHUNK), step.past + start + TOKEN_CHUNK
            q_latent = self.kv_b_proj.per_head(q_plain[:, chunk], 0, self.plain_width, transposed=True)
            queries = torch.cat([q_latent, q_rotary[:, chunk]], -1)
            if self.sparse and step.selection is not None:
                mixed = self.attend_selected(queries, cached[:, 0], step.selection[:, chunk], kernels)
            else:
                keys, mask = cached[:, :, :end], None if step.mask is None else step.mask[:, :end]
                mixed = attend(queries, keys, keys[..., : self.rank], self.scale, mask, kernels=kernels)
            outputs.append(self.kv_b_proj.per_head(mixed, self.plain_width, self.plain_width + self.value_width))
        return self.o_proj(torch.cat(outputs, 1).flatten(2))

    def attend_selected(self, queries: Tensor, latents: Tensor, selection: Tensor, kernels: Kernels | None) -> Tensor:
        """Each token becomes a sequence of its own, made of the keys it selected. No other latent is read.

        queries [batch, token, head, width], latents [batch, key, width], selection [batch, token, slot or -1]
        """
        count, outputs = max(1, GATHER_VALUES // (selection.shape[-1] * latents.shape[-1])), []
        for row in range(len(queries)):
            for q, slots in zip(queries[row].split(count), selection[row].split(count), strict=True):
                # An unused place repeats one of the token's own keys, and is masked.
                filled = torch.where(slots >= 0, slots, slots.amax(-1, keepdim=True).clamp(min=0))
                keys = latents[row].index_select(0, filled.flatten()).view(len(q), 1, slots.shape[-1], -1)
                outputs.append(
                    attend(q[:, None], keys, keys[..., : self.rank], self.scale, slots >= 0, kernels=kernels)
                )
        return rearrange(torch.cat(outputs), "(batch token) 1 head width -> batch token head width", batch=len(queries))
