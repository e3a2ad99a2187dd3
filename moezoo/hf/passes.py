"""A caller's arguments, through the decoder, to the outputs that were asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from moezoo.engine.batch import Batch, Documents, Unfilled, admit, traceable, without_padding
from moezoo.engine.images import PlacedImage, with_embeddings, with_keys
from moezoo.engine.inputs import checked_ids, refuse_other_arguments
from moezoo.engine.maps import placed_maps
from moezoo.engine.replay.capture import FEW_TOKENS, Replayer
from moezoo.layers import Cache
from moezoo.layers.cache import UNKNOWN
from moezoo.layers.linear import vocabulary_of
from moezoo.models.decoder import Decoder, Replay
from moezoo.ops.dispatch import active_kernels, run_with

Tensors = tuple[Tensor, ...]


class Wanted(NamedTuple):
    """`forward`'s arguments about its outputs."""

    logits: int | Tensor = 0
    hidden_states: bool | int | None = None
    router_logits: bool = False
    attentions: bool = False
    padding: bool = False  # whether the padding's own logits count, as they may in a loss

    @property
    def kept(self) -> slice | Tensor:
        return slice(-self.logits, None) if isinstance(self.logits, int) else self.logits

    @property
    def is_brief(self) -> bool:
        """Whether it is only the last logits, and perhaps the head's input."""
        has_extras = self.hidden_states not in (None, False, -1) or self.router_logits or self.attentions
        return isinstance(self.logits, int) and not has_extras

    @property
    def is_only_some_logits(self) -> bool:
        is_every_token = isinstance(self.logits, int) and not self.logits
        return not (is_every_token or self.hidden_states or self.router_logits or self.attentions)


class Results(NamedTuple):
    last: Tensor  # the logits; without a head, its input
    cache: Cache | None = None
    hidden_states: Tensors | None = None
    router_logits: Tensors | None = None
    attentions: Tensors | None = None


class Passes:
    model: Any  # a `Decoder`
    lm_head: Any
    replayer: Replayer | None

    def _pass(
        self,
        input_ids: Tensor | None,
        mask: Tensor | None,
        positions: Tensor | None,
        given: Cache | None,
        inputs_embeds: Tensor | None,
        use_cache: bool | None,
        wanted: Wanted,
        images: Sequence[PlacedImage] = (),
    ) -> Results:
        decoder = self.model
        recomputes = decoder.gradient_checkpointing and decoder.training and torch.is_grad_enabled() and given is None
        use_cache = False if recomputes else use_cache

        def run() -> Results:
            ids, embeds = self._checked_input(input_ids, inputs_embeds)
            batch = self._admit(ids, mask, positions, self._checked_cache(given, len(ids)), use_cache)
            if not (wanted.padding or wanted.attentions) and batch.has_padding and self._is_untouched():
                batch = without_padding(batch)
            if images:
                embeds = with_embeddings(decoder.embed_tokens(ids), images)
            results = self._run(ids, embeds, batch, wanted, recomputes)
            if (given is None and use_cache is False) or torch.compiler.is_exporting():
                return results
            if not batch.is_kept:
                return results._replace(cache=Unfilled([]))
            batch.cache.commit(with_keys(ids, images), batch.layout)
            return results._replace(cache=batch.cache.cache if isinstance(batch.cache, Documents) else batch.cache)

        enter = run_with
        if decoder.kernels and torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            enter = torch.compiler.disable(run_with)  # a graph would leave the kernels out
        return enter(decoder.kernels, run)

    def _admit(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None, use_cache: bool | None
    ) -> Batch:
        needs_cache = cache is not None or use_cache
        if torch.compiler.is_compiling() and not needs_cache and (mask is not None or positions is not None):
            return traceable(ids, mask, positions, self.new_cache())
        return admit(ids, mask, positions, cache or self.new_cache())

    def _is_untouched(self) -> bool:
        """A hook, or a layer of the user's, expects the rows that the caller passed."""
        return not torch.compiler.is_compiling() and self.current_replayer().guards.is_untouched

    def _run(self, ids: Tensor, embeds: Tensor | None, batch: Batch, wanted: Wanted, recomputes: bool) -> Results:
        """From a replay of `run`, where there can be one."""
        may_replay = self.model.replays and active_kernels() and self.lm_head and ids.is_cpu and not recomputes
        replayer = self.current_replayer() if may_replay else None
        trace: list[Tensor] | None = [] if wanted.hidden_states and wanted.hidden_states != -1 else None
        routing: list[Tensor] | None = [] if wanted.router_logits else None
        maps: list[list[Tensor]] | None = [] if wanted.attentions else None

        draft = getattr(self, "mtp", None)
        with_residual = draft is not None and draft.reads_residual
        is_prompt = batch.source is None and batch.layout.tokens > FEW_TOKENS and wanted.is_only_some_logits
        is_alone = not getattr(self, "ranks", None)  # one rank may have a hook, and all must sum the same tokens
        is_plain = is_alone and replayer and replayer.guards.is_untouched
        drops_tokens = is_prompt and is_plain and self.model.can_drop_tokens()

        def run(replay: "Replay | None", ids: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
            x = self.model.embed_tokens(ids) if embeds is None else embeds
            step = self.model.new_step(batch.to_layers(positions), batch.sequences)
            step.token_ids = batch.to_layers(ids) if embeds is None else None
            step.router_logits = routing
            step.attentions = maps
            step.is_training = self.model.training
            step.recomputes = recomputes
            if drops_tokens:
                return (self.lm_head(self.model(x, step, batch.cache, kept=wanted.kept)),)
            hidden = batch.to_caller(self.model(batch.to_layers(x), step, batch.cache, trace, replay))
            last = hidden if self.lm_head is None else self.lm_head(hidden[:, wanted.kept])
            if wanted.hidden_states and with_residual:
                return last, batch.to_caller(step.residual), hidden
            return (last, hidden) if wanted.hidden_states else (last,)

        outputs = None
        if replayer and embeds is None and batch.source is None and wanted.is_brief:
            variant = wanted.logits, bool(wanted.hidden_states) * (1 + with_residual)
            outputs = replayer.whole(run, variant, [ids, batch.positions], batch.layout, batch.cache.layers)
        last, *hidden = outputs or run(replayer.blocks if replayer else None, ids, batch.positions)
        by_row = [batch.to_caller(layer.unflatten(0, batch.sequences.shape)) for layer in routing or ()]
        return Results(
            last,
            hidden_states=(*map(batch.to_caller, trace or ()), *hidden) if hidden else None,
            router_logits=None if routing is None else tuple(layer.flatten(0, 1) for layer in by_row),
            attentions=None if maps is None else tuple(placed_maps(layer, batch) for layer in maps),
        )

    def current_replayer(self) -> Replayer:
        """Drops every capture if a weight, hook or module has changed."""
        replayer = self.replayer
        head = self.lm_head
        outer = (self.model,) if head is None else (self.model, head)
        if replayer is None or replayer.guards.outer != outer or not replayer.guards.holds():
            replayer = Replayer(self.model.layers, outer)
            if self.model.kernels and self._is_on_cpu():
                replayer.guards.watch()
            self.replayer = replayer
        return replayer

    def _is_on_cpu(self) -> bool:
        return next(self.model.parameters()).is_cpu

    def _checked_input(self, input_ids: Tensor | None, embeds: Tensor | None) -> tuple[Tensor, Tensor | None]:
        embedding = self.model.embed_tokens
        width = embedding.shape[1]
        device = embedding.raw.device
        if (input_ids is None) == (embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        if embeds is None:
            return checked_ids(input_ids, vocabulary_of(embedding)).to(device), None
        if embeds.ndim != 3 or embeds.shape[2] != width or not embeds.numel():
            raise ValueError(f"inputs_embeds must be [batch, token, {width}], not {list(embeds.shape)}")
        return torch.full(embeds.shape[:2], UNKNOWN, device=device), embeds.to(device, torch.float32)

    def _checked_cache(self, cache: Any, batch: int | None = None) -> Cache | None:
        if cache is None:
            return None
        if isinstance(cache, Unfilled):
            raise ValueError("the pass that returned this cache could not fill it; pass it use_cache=True")
        if not isinstance(cache, Cache) or cache.owner != self.model.cache_key:
            raise ValueError(
                f"this {type(cache).__name__} is not from this model; use model.new_cache() or an output's cache"
            )
        if cache.length and batch is not None and cache.batch != batch:
            raise ValueError(f"the cache has {cache.batch} rows, but the input has {batch}")
        return cache

    def new_cache(self) -> Cache:
        return self.model.new_cache()


@dataclass
class BackboneOutput(ModelOutput):
    last_hidden_state: Tensor | None = None  # [batch, token, width], after the final norm
    cache: Cache | None = None
    hidden_states: Tensors | None = None
    router_logits: Tensors | None = None
    attentions: Tensors | None = None

    @property
    def past_key_values(self) -> Cache | None:
        return self.cache


class Backbone(Passes):
    """`model.model(input_ids=...)`: the same pass without the head."""

    def __init__(self, decoder: nn.Module) -> None:
        self.model = decoder
        self.lm_head = None
        self.replayer = None

    def __call__(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_router_logits: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> Any:
        refuse_other_arguments(kwargs, has_positions=position_ids is not None)
        wanted = Wanted(0, output_hidden_states, bool(output_router_logits), bool(output_attentions), padding=True)
        given = past_key_values if cache is None else cache
        results = self._pass(input_ids, attention_mask, position_ids, given, inputs_embeds, use_cache, wanted)
        out = BackboneOutput(*results)
        return out.to_tuple() if return_dict is False else out


Decoder.backbone = Backbone
