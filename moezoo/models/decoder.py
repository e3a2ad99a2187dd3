"""The one decoder that every family fills with its own layers."""

from collections.abc import Iterable
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor, nn

from moezoo.layers import Cache, Embedding, Head, Linear, MoE, RMSNorm, Rope
from moezoo.layers.base import Layer
from moezoo.layers.cache import LayerCache
from moezoo.layers.linear import scaled
from moezoo.layers.lowering import LoweredBlocks
from moezoo.layers.step import Step

FEW_TOKENS = 16  # up to here the cost of calling PyTorch matters


class Block(nn.Module):
    """A pre-norm residual block: a token mixer, then a feed-forward.

    A mixer has `new_cache()` and is called with (x, step, cache). A feed-forward is called with x alone.
    """

    only_connects = True  # `forward` just calls children, scales and adds, so a tape can record it. Not inherited.

    def __init__(
        self, self_attn: Any, mlp: nn.Module, width: int, norm_eps: float, residual_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(width, norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = RMSNorm(width, norm_eps)
        self.mlp = mlp
        self.residual_scale = residual_scale

    def new_cache(self) -> LayerCache:
        return self.self_attn.new_cache()

    def forward(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        """x [batch, token, width] -> the same"""
        x = x + scaled(self.mix(x, step, cache), self.residual_scale)
        return x + scaled(self.feed_forward(x, step), self.residual_scale)

    def mix(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        return self.self_attn(self.input_layernorm(x), step, cache)

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.post_attention_layernorm(x)
        if step.router_logits is not None and isinstance(self.mlp, MoE):
            step.router_logits.append(self.mlp.router.logits(x.flatten(0, 1)))  # type: ignore[operator]
        return self.mlp(x)


class Decoder(Layer):
    """Embeddings, blocks and a final norm."""

    def __init__(
        self,
        embed_tokens: Embedding,
        layers: Iterable[Block],
        norm: RMSNorm,
        rope: Rope | None,
        input_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.input_scale = input_scale
        self.cache_key = uuid4().int  # marks this model's caches, and its copies'
        self.embed_tokens, self.rope, self.layers, self.norm = embed_tokens, rope, nn.ModuleList(layers), norm

    def new_cache(self) -> Cache:
        return Cache([block.new_cache() for block in self.layers], self.cache_key)  # type: ignore[operator]

    def new_step(self, positions: Tensor, past: int = 0, mask: Tensor | None = None) -> Step:
        """positions [batch, token]; mask [batch, past + token]"""
        rounds = self.kernels is not None and not self.kernels.exact and positions.is_cpu
        rotation = self.rope(positions) if self.rope else None
        return Step(past, mask, rotation, torch.float16 if rounds else torch.float32)

    def lowered_blocks(self) -> LoweredBlocks | None:
        """The blocks as functions on arrays, if the kernels may run them now."""
        if self.kernels is None or not self.embed_tokens.weight.is_cpu or torch.is_grad_enabled():
            return None
        return LoweredBlocks(list(self.layers), self.kernels)

    def forward(
        self,
        x: Tensor,  # embeddings [batch, token, width]
        step: Step,
        cache: Cache | None,
        trace: list[Tensor] | None = None,  # collects each block's input
        lowered: LoweredBlocks | None = None,  # `lowered_blocks()`, if the caller has them from an earlier step
    ) -> Tensor:
        """-> the head's input"""
        residual = self.enter(scaled(x, self.input_scale))
        brief = x.shape[0] * x.shape[1] <= FEW_TOKENS and trace is None and step.router_logits is None
        lowered = (lowered or self.lowered_blocks()) if brief else None
        caches = cache.layers if cache else self.new_cache().layers
        if lowered:
            return self.norm(self.leave(lowered(residual, step, caches)))
        for block, layer_cache in zip(self.layers, caches, strict=True):
            if trace is not None:
                trace.append(residual)
            residual = block(residual, step, layer_cache)
        return self.norm(self.leave(residual))

    def enter(self, x: Tensor) -> Tensor:
        """From embeddings to the form of the residual that the blocks pass on."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        return x


class DraftLayer(nn.Module):
    """GLM's multi-token prediction: from the state at token t and the embedding of token t + 1, the state at t + 1."""

    def __init__(self, block: Block, width: int, norm_eps: float) -> None:
        super().__init__()
        self.enorm, self.hnorm = RMSNorm(width, norm_eps), RMSNorm(width, norm_eps)
        self.eh_proj = Linear(2 * width, width)
        self.block = block
        self.norm = RMSNorm(width, norm_eps)

    def new_cache(self) -> Cache:
        return Cache([self.block.new_cache()])

    def forward(self, hidden: Tensor, embeddings: Tensor, step: Step, cache: Cache | None = None) -> Tensor:
        """Both inputs are [batch, token, width]. `hidden`, like the result, is taken after the final norm."""
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        return self.norm(self.block(x, step, self.block.new_cache() if cache is None else cache.layers[0]))


class Network(nn.Module):
    """What a family builds. Its parts have the names under which the loaded model offers them."""

    def __init__(self, model: Decoder, *, tied: bool = False, logit_scale: float = 1.0) -> None:
        super().__init__()
        vocabulary, width = model.embed_tokens.shape
        self.model, self.lm_head, self.tied = model, Head(width, vocabulary, logit_scale), tied
        self.mtp: DraftLayer | None = None
        self.tie()

    def tie(self) -> None:
        if self.tied:
            self.lm_head.store(self.model.embed_tokens.stored)
