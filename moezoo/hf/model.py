"""The class that makes a network behave as a transformers causal language model."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import prod
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import ModelOutput
from transformers.utils.hub import convert_file_size_to_int

from moezoo.engine.images import PlacedImage, checked_images, place
from moezoo.engine.inputs import checked_ids, refuse_other_arguments
from moezoo.engine.replay.capture import Replayer
from moezoo.engine.vision import VisionEncoder
from moezoo.hf.display import summary_html, summary_text
from moezoo.hf.generate import Decoding
from moezoo.hf.losses import Frozen, balancing_loss, next_token_loss
from moezoo.hf.passes import Passes, Wanted
from moezoo.layers import Cache, Embedding
from moezoo.layers.linear import Matrix, vocabulary_of
from moezoo.loaders.adapters import Adapter, Base
from moezoo.loaders.names import Names
from moezoo.loaders.origin import Origin
from moezoo.loaders.plan import moe_layers
from moezoo.loaders.save import SHARD_BYTES, save
from moezoo.loaders.settings import settings_of
from moezoo.loaders.state import under_our_names
from moezoo.loaders.tower import ADAPTED, leaves_tower
from moezoo.models import Network
from moezoo.models.family import Family, find_family
from moezoo.ops.marks import computes
from moezoo.parallel.ranks import Ranks
from moezoo.parallel.vocabulary import HeadShare


@dataclass
class Output(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # float32 [batch, token, vocabulary]
    cache: Cache | None = None
    hidden_states: tuple[Tensor, ...] | None = None  # each block's input, then the head's
    router_logits: tuple[Tensor, ...] | None = None  # [batch * token, expert] for each layer with experts
    attentions: tuple[Tensor, ...] | None = None  # [batch, head, token, cached + token] for each layer with attention
    aux_loss: Tensor | None = None  # with the router logits

    @property
    def past_key_values(self) -> Cache | None:
        return self.cache

    def to_tuple(self) -> tuple:
        return tuple(value for name, value in self.items() if name != "aux_loss")


class CausalLM(Passes, Decoding, PreTrainedModel):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True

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
        self.vision: VisionEncoder | None = None
        self.why_blind = "from_config makes only the text model"  # if it has no `vision`
        self.replayer: Replayer | None = None
        self.ranks: Ranks | None = None
        self.gpu_prefill_threshold: int | None = None
        self.all_tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"} if self.tied else {}

    @computes("model")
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
        output_attentions: bool | None = None,
        pixel_values: Tensor | None = None,  # [patch, value], of all the images of all the rows in turn
        image_grid_thw: Tensor | None = None,  # [image, 3]
        placed_images: Sequence[PlacedImage] | None = None,  # from the engine, whose passes may cut an image
        **kwargs: Any,
    ) -> Any:
        refuse_other_arguments(kwargs, has_positions=position_ids is not None)
        images = placed_images or self._place_images(input_ids, inputs_embeds, pixel_values, image_grid_thw)
        wanted = Wanted(
            logits_to_keep,
            self._or_configured("output_hidden_states", output_hidden_states),
            bool(self._or_configured("output_router_logits", output_router_logits)),
            bool(self._or_configured("output_attentions", output_attentions)),
            padding=labels is not None,
        )
        if wanted.attentions and self.ranks:
            raise ValueError("output_attentions cannot be used with expert_parallel: a rank has only some of the heads")
        if self.training and self._or_configured("use_cache", use_cache) is False:
            use_cache = False
        given = past_key_values if cache is None else cache
        if given is None and not torch.compiler.is_compiling():  # not at every step of a loop
            self.check_files()
        results = self._pass(input_ids, attention_mask, position_ids, given, inputs_embeds, use_cache, wanted, images)
        logits = results.last
        if self.ranks and type(self.lm_head) is not HeadShare:  # so that rounding on unlike CPUs cannot part the ranks
            logits = self.ranks.from_first(logits)
        loss = None if labels is None else next_token_loss(logits, labels, kwargs.get("num_items_in_batch"))
        aux_loss = None
        if results.router_logits and not torch.compiler.is_compiling():
            config = self.config.get_text_config()
            top_k = getattr(config, "num_experts_per_tok", None) or next(iter(moe_layers(self).values())).router.top_k
            aux_loss = balancing_loss(results.router_logits, top_k, attention_mask)
            if loss is not None and aux_loss is not None:
                loss = loss + getattr(config, "router_aux_loss_coef", 0) * aux_loss
        if torch.is_grad_enabled() and not logits.requires_grad and not torch.compiler.is_compiling():
            loss = None if loss is None else loss.as_subclass(Frozen)
            logits = logits.as_subclass(Frozen) if self.training else logits
        out = Output(loss, logits, *results[1:], aux_loss)
        return out.to_tuple() if return_dict is False else out

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Tensor) -> BaseModelOutputWithPooling:
        """Its `pooler_output` holds each image's embeddings [token, width]."""
        images = checked_images(self, pixel_values, image_grid_thw)
        for image in images:
            image.encode()
        embeddings: Any = tuple(image.embeddings for image in images)
        return BaseModelOutputWithPooling(pooler_output=embeddings)

    def _place_images(
        self, ids: Tensor | None, embeds: Tensor | None, pixel_values: object, image_grid_thw: object, cached: int = 0
    ) -> list[PlacedImage]:
        images = checked_images(self, pixel_values, image_grid_thw)
        if not (images and self.vision):
            return []
        if ids is None or embeds is not None:
            raise ValueError("pixel_values needs input_ids; into inputs_embeds, put get_image_features' results")
        return place(checked_ids(ids, self.vocabulary), images, self.vision.tokens.placeholder, cached)

    def check_adapter(self, adapter: Adapter) -> None:
        """An adapter of the vision tower cannot be applied, and images would be misread without it."""
        if not leaves_tower(adapter, self.tensor_names.family.vision):
            self.vision, self.why_blind = None, ADAPTED

    @property
    def vocabulary(self) -> int:
        return vocabulary_of(self.lm_head)

    def _or_configured(self, name: str, given: Any) -> Any:
        if given is not None:
            return given
        return getattr(self.config, name, None) or getattr(getattr(self.config, "text_config", self.config), name, None)

    @cached_property
    def peft_config(self) -> Any:  # type: ignore[override]
        """PEFT sets this on a model that it adapts. Before it changes anything, it asks whether the model has one."""
        if "peft" in sys.modules:
            _hook_peft()
        raise AttributeError("peft_config")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "peft_config" in state:
            _hook_peft()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.replayer = None  # or its captures would keep the old weights
        return super()._apply(fn, recurse)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """A quantised matrix counts as its values, and is not trainable."""
        sizes = {id(own): own.numel() for own in self.parameters() if own.requires_grad or not only_trainable}
        matrices = [module for module in self.modules() if isinstance(module, Matrix)]
        if not only_trainable:
            sizes |= {id(matrix.raw): prod(matrix.shape) for matrix in matrices}
        for matrix in matrices:
            if exclude_embeddings and isinstance(matrix, Embedding):
                sizes.pop(id(matrix.raw), None)
        return sum(sizes.values())

    @property
    def tensor_names(self) -> Names:
        return Names(find_family(self.origin.fields["model_type"]), self.config)

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the publisher's names, which `save_pretrained` writes."""
        state = under_our_names(state_dict, self, self.tensor_names)
        if self.tied and "model.embed_tokens.weight" in state:
            state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
        return super().load_state_dict(state, strict, assign)

    def check_files(self) -> None:
        """Raises CheckpointError if another program has written to a file from which the weights are mapped."""
        self.origin.check_files()

    def as_base(self) -> Base:
        """What an adapter on this model must remember in order to be opened on the same model."""
        adapted = {module.base_layer for module in self.modules() if getattr(module, "merged", False)}
        matrices = [module for module in self.modules() if isinstance(module, Matrix)]
        is_edited = any(matrix.is_edited or (matrix.is_merged and matrix not in adapted) for matrix in matrices)
        is_rerouted = any(
            value != self.origin.modules.get(name, value)
            for name, value in settings_of(self).items()
            if name.endswith(".experts.count") or ".router." in name
        )
        return replace(self.origin.base, is_edited=is_edited or is_rerouted)

    def hold_adapter(self, adapted: nn.Module) -> None:
        """Keeps PEFT's wrapper around this model. It must not become a submodule, since it contains the model."""
        vars(self)["_adapted"] = adapted

    def merge_and_unload(self, **options: Any) -> Self:
        """Merges the adapter that the model was opened with into its weights. The options are PEFT's."""
        if "_adapted" not in vars(self):
            raise ValueError("this model was not opened from an adapter, or has been merged already")
        vars(self)["_adapted"].merge_and_unload(**options)
        del vars(self)["_adapted"]
        self.replayer = None  # or its captures would keep the old weights
        return self

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embed_tokens

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        if self.tied and not getattr(self.lm_head, "is_merged", False):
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
        """Writes the publisher's layout, or the packed format if any weight is quantised. See docs/format.md.

        A model that was opened from an adapter saves that adapter.
        """
        for name, value in others.items():
            if value is not None and (name, value) not in (("safe_serialization", True), ("push_to_hub", False)):
                raise ValueError(f"save_pretrained does not support {name}; it writes the model's own safetensors")
        if not is_main_process:
            return
        folder = Path(save_directory).expanduser()
        if "_adapted" in vars(self) and "peft_config" in vars(self):
            vars(self)["_adapted"].save_pretrained(folder)
            return
        save(self, self.config, self.origin, folder, convert_file_size_to_int(max_shard_size))

    def __repr__(self) -> str:
        return f"{summary_text(self)}\n{super().__repr__()}"

    def _repr_html_(self) -> str:
        return summary_html(self)


def _hook_peft() -> None:
    from moezoo.hf.peft_hooks import install

    install()


def model_class(model_type: str) -> type[CausalLM]:
    """`transformers.pipeline` knows a model by the name of its class, so ours take the stock names."""
    return _named(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "MoezooForCausalLM"))


@cache
def _named(name: str) -> type[CausalLM]:
    return type(name, (CausalLM,), {"__module__": __name__})


def __getattr__(name: str) -> type[CausalLM]:  # lets pickle find those classes
    if not name.endswith(("ForCausalLM", "ForConditionalGeneration")):
        raise AttributeError(name)
    return _named(name)
