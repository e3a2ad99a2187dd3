"""The shell that makes a network behave as a transformers causal language model."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput
from transformers.utils.hub import convert_file_size_to_int

from moezoo.engine.batch import Batch, Documents, Unfilled, admit, row_for_each_document, traceable, without_padding
from moezoo.engine.capture import Replayer
from moezoo.engine.inputs import checked_ids, refuse_other_arguments
from moezoo.hf.display import summary_html, summary_text
from moezoo.hf.generate import Decoding
from moezoo.layers import Cache
from moezoo.layers.cache import UNKNOWN
from moezoo.loaders.save import SHARD_BYTES, Origin, save
from moezoo.models import Network
from moezoo.models.decoder import Replay
from moezoo.models.family import Family
from moezoo.ops.dispatch import active_kernels, run_with
from moezoo.parallel.ranks import Ranks


@dataclass
class Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # float32 [batch, token, vocabulary]
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # each block's input, then the head's
    router_logits: tuple[Tensor, ...] | None = None  # [batch * token, expert] for each layer with experts

    @property
    def past_key_values(self) -> Cache | None:
        return self.cache

    @property
    def attentions(self) -> None:
        return None


class Wanted(NamedTuple):
    """`forward`'s arguments about its outputs."""

    logits: int | Tensor
    hidden_states: bool | int | None
    router_logits: bool

    @property
    def kept(self) -> slice | Tensor:
        return slice(-self.logits, None) if isinstance(self.logits, int) else self.logits

    @property
    def is_brief(self) -> bool:
        """Whether it is only the last logits, and perhaps the head's input."""
        return isinstance(self.logits, int) and self.hidden_states in (None, False, -1) and not self.router_logits


class CausalLM(Decoding, PreTrainedModel):
    base_model_prefix = "model"

    def __init__(
        self,
        network: Network,
        family: Family,
        config: PreTrainedConfig,
        generation_config: GenerationConfig,
        origin: Origin,
    ) -> None:
        config._attn_implementation = config._experts_implementation = "eager"  # transformers then loads no kernels
        super().__init__(config)
        self.model = network.model
        self.lm_head = network.lm_head
        self.mtp = network.mtp
        self.tied = network.tied
        self.generation_config = generation_config
        self.origin = origin
        self.refused_input = family.refused_input(config)
        self.replayer: Replayer | None = None
        self.ranks: Ranks | None = None
        self.all_tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"} if self.tied else {}

    def forward(
        self,
        input_ids: Tensor | None = None,  # [batch, token]
        attention_mask: Tensor | None = None,  # [batch, cached + token], 0 at padding
        position_ids: Tensor | None = None,  # [batch, token]; by default each row counts its own tokens
        cache: Cache | None = None,  # extended in place
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,  # [batch, token], not shifted; -100 is ignored
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,  # only the last so many positions; 0 is all
        output_hidden_states: bool | int | None = None,  # -1: only the last
        output_router_logits: bool | None = None,
        return_dict: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> Any:
        refuse_other_arguments(kwargs)
        given = past_key_values if cache is None else cache

        def run() -> Output:
            ids, embeds = self._checked_input(input_ids, inputs_embeds)
            batch = self._admit(ids, attention_mask, position_ids, self._checked_cache(given, len(ids)), use_cache)
            if labels is None and batch.has_padding and self._is_untouched():  # a loss may score a padding token
                batch = without_padding(batch)
            wanted = Wanted(logits_to_keep, output_hidden_states, bool(output_router_logits))
            logits, *extras = self._run(ids, embeds, batch, wanted)
            if self.ranks:
                logits = self.ranks.from_first(logits)  # so that rounding on unlike CPUs cannot part the ranks
            loss = None if labels is None else _loss(logits, labels, kwargs.get("num_items_in_batch"))
            if (given is None and use_cache is False) or torch.compiler.is_exporting():
                return Output(loss, logits, None, *extras)
            if not batch.is_kept:
                return Output(loss, logits, Unfilled([]), *extras)
            batch.cache.commit(ids, batch.layout)
            kept = batch.cache.cache if isinstance(batch.cache, Documents) else batch.cache
            return Output(loss, logits, kept, *extras)

        enter = run_with
        if self.model.kernels and torch.compiler.is_compiling() and not torch.compiler.is_exporting():
            enter = torch.compiler.disable(run_with)  # a graph would leave the kernels out
        out = enter(self.model.kernels, run)
        return out.to_tuple() if return_dict is False else out

    def _admit(
        self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, cache: Cache | None, use_cache: bool | None
    ) -> Batch:
        needs_cache = cache is not None or use_cache
        if torch.compiler.is_compiling() and not needs_cache and (mask is not None or positions is not None):
            return traceable(ids, mask, positions, self.new_cache())
        batch = admit(ids, mask, positions, cache or self.new_cache())
        if isinstance(batch.cache, Documents) and not self.takes_any_layout():
            if needs_cache:
                raise ValueError("with a mixer of your own, packed position_ids cannot fill a cache; use one row each")
            return row_for_each_document(batch, self.new_cache())
        return batch

    def _is_untouched(self) -> bool:
        """A hook, or a layer of the user's, expects the rows that the caller passed."""
        return not torch.compiler.is_compiling() and self.current_replayer().survey.is_untouched

    def _run(self, ids: Tensor, embeds: Tensor | None, batch: Batch, wanted: Wanted) -> tuple[Tensor, Any, Any]:
        """The logits, hidden states and router logits: from a replay of `run`, where there can be one."""
        replayer = self.current_replayer() if active_kernels() else None
        trace: list[Tensor] | None = [] if wanted.hidden_states and wanted.hidden_states != -1 else None
        routing: list[Tensor] | None = [] if wanted.router_logits else None

        def run(replay: "Replay | None", ids: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
            x = self.model.embed_tokens(ids) if embeds is None else embeds
            step = self.model.new_step(batch.to_layers(positions), batch.past, batch.mask)
            step.sequences = batch.sequences
            step.router_logits = routing
            hidden = batch.to_caller(self.model(batch.to_layers(x), step, batch.cache, trace, replay))
            logits = self.lm_head(hidden[:, wanted.kept])
            return (logits, hidden) if wanted.hidden_states else (logits,)

        outputs = None
        if replayer and embeds is None and batch.source is None and wanted.is_brief:
            variant = wanted.logits, bool(wanted.hidden_states)
            outputs = replayer.whole(run, variant, [ids, batch.positions], batch.layout, batch.cache.layers)
        logits, *last = outputs or run(replayer.blocks if replayer else None, ids, batch.positions)
        states = (*map(batch.to_caller, trace or ()), *last) if last else None
        if routing is None:
            return logits, states, None
        by_row = [layer.unflatten(0, batch.sequences.shape) for layer in routing]
        return logits, states, tuple(batch.to_caller(layer).flatten(0, 1) for layer in by_row)

    def current_replayer(self) -> Replayer:
        """Drops every capture if a weight, hook or module has changed."""
        replayer = self.replayer
        outer = self.model, self.lm_head
        if replayer is None or replayer.survey.outer != outer or not replayer.survey.holds():
            replayer = Replayer(self.model.layers, outer)
            if self.model.kernels:
                replayer.survey.watch()
            self.replayer = replayer
        return replayer

    def takes_any_layout(self) -> bool:
        """Whether one row may hold many sequences."""
        return self.current_replayer().survey.takes_any_layout

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.replayer = None  # or its captures would keep the old weights
        return super()._apply(fn, recurse)

    def _checked_input(self, input_ids: Tensor | None, embeds: Tensor | None) -> tuple[Tensor, Tensor | None]:
        embedding = self.model.embed_tokens
        vocabulary, width = embedding.shape
        device = embedding.weight.device
        if (input_ids is None) == (embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        if embeds is None:
            return checked_ids(input_ids, vocabulary).to(device), None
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

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        if self.tied:
            self.lm_head.store(self.model.embed_tokens.stored)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("moezoo cannot resize a vocabulary; do it in transformers, save, and load the result")

    def save_pretrained(  # type: ignore[override]
        self,
        save_directory: str | os.PathLike,
        *,
        max_shard_size: int | str = SHARD_BYTES,
        is_main_process: bool = True,
        **others: Any,
    ) -> None:
        """Writes the publisher's layout, or the packed format if any weight is quantised. See docs/format.md."""
        for name, value in others.items():
            if value is not None and (name, value) not in (("safe_serialization", True), ("push_to_hub", False)):
                raise ValueError(f"save_pretrained does not support {name}; it writes the model's own safetensors")
        if not is_main_process:
            return
        folder = Path(save_directory).expanduser()
        save(self, self.config, self.origin, folder, convert_file_size_to_int(max_shard_size))

    def __repr__(self) -> str:
        return f"{summary_text(self)}\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return summary_html(self)


def _loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    if labels.shape != logits.shape[:2]:
        raise ValueError(f"labels must have the logits' shape {list(logits.shape[:2])}, not {list(labels.shape)}")
    targets = labels[:, 1:].flatten().to(logits.device, torch.long)
    total = cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")
    return total / ((targets != -100).sum() if count is None else count)


def model_class(model_type: str) -> type[CausalLM]:
    """`transformers.pipeline` knows a model by the name of its class, so ours take the stock names."""
    return _named(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "MoezooForCausalLM"))


@cache
def _named(name: str) -> type[CausalLM]:
    return type(name, (CausalLM,), {"__module__": __name__})


def __getattr__(name: str) -> type[CausalLM]:  # lets pickle find those classes
    if not name.endswith("ForCausalLM"):
        raise AttributeError(name)
    return _named(name)
