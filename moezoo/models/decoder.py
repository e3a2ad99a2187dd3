"""The one decoder that every family fills with its own layers."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from inspect import signature
from typing import Any, ClassVar
from uuid import uuid4

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moezoo import ops
from moezoo.layers import Cache, Embedding, Head, Linear, MoE, RMSNorm, Rope
from moezoo.layers.base import Layer, scaled
from moezoo.layers.cache import LayerCache
from moezoo.layers.step import Step
from moezoo.ops.dispatch import active_kernels, run_with
from moezoo.ops.layout import Layout

Replay = Callable[[nn.ModuleList, Tensor, Step, list[LayerCache]], Tensor | None]  # see engine/replay/capture.py
Kept = slice | Tensor  # of a pass's tokens, those whose outputs are wanted
EVERY_TOKEN = slice(None)


class Block(Layer):
    """A pre-norm residual block: a token mixer, then a feed-forward. Either may be None, and so is its norm then.

    A mixer has `new_cache()` and is called with (x, step, cache). A feed-forward is called with x alone.
    """

    input_layernorm: Any
    post_attention_layernorm: Any

    def __init__(
        self,
        self_attn: Any,
        mlp: Any,
        width: int,
        norm_eps: float,
        residual_scale: float = 1.0,
        *,
        norm: type[RMSNorm] = RMSNorm,
    ) -> None:
        super().__init__()
        self.input_layernorm = None if self_attn is None else norm(width, norm_eps)
        self.self_attn = self_attn
        self.post_attention_layernorm = None if mlp is None else norm(width, norm_eps)
        self.mlp = mlp
        self.residual_scale = residual_scale

    def new_cache(self) -> LayerCache:
        return {} if self.self_attn is None else self.self_attn.new_cache()

    @ops.replayable
    def forward(self, x: Tensor, step: Step, cache: LayerCache, kept: Kept = EVERY_TOKEN) -> Tensor:
        """x [batch, token, width] -> the same. The last block may be asked for only the `kept` tokens."""
        if self.self_attn is not None:
            x = x + scaled(self.mix(x, step, cache), self.residual_scale)
        x = x[:, kept]
        if self.mlp is not None:
            x = x + scaled(self.feed_forward(x, step), self.residual_scale)
        return x

    def mix(self, x: Tensor, step: Step, cache: LayerCache) -> Tensor:
        return self.self_attn(self.input_layernorm(x), step, cache)

    def feed_forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.post_attention_layernorm(x)
        if step.router_logits is not None and isinstance(self.mlp, MoE):
            step.router_logits.append(self.mlp.router_logits(x))
        return self.mlp(x)


class Decoder(Layer):
    """Embeddings, blocks and a final norm."""

    backbone: ClassVar[Any]  # takes a call with ids, as transformers' decoders do; see hf/passes.py
    gradient_checkpointing = False
    replays = True  # from_pretrained's `replay`

    def __init__(
        self,
        embed_tokens: Embedding,
        layers: Iterable[Block],
        norm: RMSNorm,
        rope: Rope | None,  # for the mixers that have none of their own
        input_scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.input_scale = input_scale
        self.cache_key = uuid4().int  # marks this model's caches, and its copies'
        self.cache_dtype: torch.dtype | None = None  # of keys, values and latents, if the user has chosen
        self.embed_tokens = embed_tokens
        self.rope = rope
        self.layers = nn.ModuleList(layers)
        self.norm = norm

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if "step" in kwargs or (len(args) > 1 and not isinstance(args[1], Tensor | None)):
            return super().__call__(*args, **kwargs)
        return Decoder.backbone(self)(*args, **kwargs)

    def new_cache(self) -> Cache:
        return Cache([block.new_cache() for block in self.layers], self.cache_key)  # type: ignore[operator]

    def new_step(self, positions: Tensor, sequences: Layout | None = None) -> Step:
        """positions [batch, token]. By default each row is one sequence, from its start."""
        rounds = self.kernels is not None and not self.kernels.exact
        narrow = torch.float16 if positions.is_cpu else torch.bfloat16
        quantizes = self.cache_dtype == torch.int8
        dtype = narrow if quantizes else self.cache_dtype or (narrow if rounds else torch.float32)
        rotation = self.rope(positions) if self.rope else None
        return Step(sequences or Layout.of(positions.shape), positions, rotation, dtype, quantizes)

    @ops.replayable
    def forward(
        self,
        x: Tensor,  # embeddings [batch, token, width]
        step: Step,
        cache: Cache | None,
        trace: list[Tensor] | None = None,  # collects each block's input
        replay: Replay | None = None,  # may stand in for the loop below, with a record of that very loop
        kept: Kept | None = None,  # only if it `can_drop_tokens`, and with no trace or replay
    ) -> Tensor:
        """-> the head's input"""
        residual = self.enter(scaled(x, self.input_scale))
        caches = (cache or self.new_cache()).layers
        if replay and trace is None and (replayed := replay(self.layers, residual, step, caches)) is not None:
            step.residual = replayed
            return self.norm(self.leave(replayed))
        for block, layer_cache in zip(self.layers, caches, strict=True):
            if trace is not None:
                trace.append(residual)
            if kept is not None and layer_cache is caches[-1]:  # the mixer needs every token, but the MLP does not
                residual = block(residual, step, layer_cache, kept)
            else:
                residual = recomputed(block, residual, step) if step.recomputes else block(residual, step, layer_cache)
        step.residual = residual
        return self.norm(self.leave(residual))

    def can_drop_tokens(self) -> bool:
        """Whether the last block takes `kept`, with no code around it that may count on seeing every token."""
        last = type(self.layers[-1])
        has_plain_mlp = getattr(last, "feed_forward", None) is Block.feed_forward
        return type(self).forward is Decoder.forward and has_plain_mlp and "kept" in signature(last.forward).parameters

    def enter(self, x: Tensor) -> Tensor:
        """From embeddings to the form of the residual that the blocks pass on."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        return x


def recomputed(block: Any, x: Tensor, step: Step) -> Tensor:
    """The block, with no cache. Its second run finds the step as the first did, and leaves nothing in it."""
    kernels = active_kernels()
    collected: Any = {name: [] for name in ("router_logits", "attentions") if getattr(step, name) is not None}
    before = replace(step, **collected)
    first = [step]

    def run(x: Tensor) -> Tensor:
        return run_with(kernels, block, x, first.pop() if first else replace(before), block.new_cache())

    return checkpoint(run, x, use_reentrant=False)


class DraftLayer(Layer):
    """Multi-token prediction: from the state at token t and the embedding of token t + 1, the state at t + 1."""

    reads_residual = False  # the model's state is what its last block gives; otherwise its head's input

    def __init__(self, block: Block, width: int, norm_eps: float, norm: type[RMSNorm] = RMSNorm) -> None:
        super().__init__()
        self.enorm = norm(width, norm_eps)
        self.hnorm = norm(width, norm_eps)
        self.eh_proj = Linear(2 * width, width)
        self.block = block
        self.norm = norm(width, norm_eps)

    def new_cache(self) -> Cache:
        return Cache([self.block.new_cache()])

    @ops.replayable
    def forward(self, hidden: Tensor, embeddings: Tensor, step: Step, cache: Cache | None = None) -> Tensor:
        """Both inputs are [batch, token, width]. `hidden`, like the result, is taken after the final norm."""
        x = self.eh_proj(torch.cat([self.enorm(embeddings), self.hnorm(hidden)], -1))
        return self.norm(self.block(x, step, self.block.new_cache() if cache is None else cache.layers[0]))

    def state_among(self, hidden_states: tuple[Tensor, ...]) -> Tensor:
        return hidden_states[-2 if self.reads_residual else -1]

    def head_input(self, state: Tensor) -> Tensor:
        return state


class Network(nn.Module):
    """What a family builds. Its parts have the names under which the loaded model offers them."""

    def __init__(
        self, model: Decoder, *, tied: bool = False, logit_scale: float = 1.0, logit_cap: float | None = None
    ) -> None:
        super().__init__()
        vocabulary, width = model.embed_tokens.shape
        self.model = model
        self.lm_head = Head(width, vocabulary, logit_scale, logit_cap)
        self.tied = tied
        self.mtp: DraftLayer | None = None
        self.tie()

    def tie(self) -> None:
        if self.tied:
            self.lm_head.store(self.model.embed_tokens.stored)
