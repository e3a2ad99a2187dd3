"""`generate`: transformers reads the options, and our engine runs the request.

transformers builds the logits processors and stopping criteria, and runs beam search. We replace its other loops
because they feed a warm cache's prompt again, let a drafted run overshoot a stop string, and sort the whole vocabulary
to sample. The overridden hooks are private to transformers; the tests cover each.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateDecoderOnlyOutput

from moezoo.engine.drafting import MTP_DRAFTS, make_drafter
from moezoo.engine.images import LARGEST_KEY, with_keys
from moezoo.engine.inputs import checked_ids, checked_whole, refuse_media_tokens, refuse_other_arguments
from moezoo.engine.loop import Engine
from moezoo.engine.prompt import Prompt, joined_outputs, prefill_chunk
from moezoo.engine.request import Request
from moezoo.engine.sampling import Sampler, refuse_nan
from moezoo.layers import Cache

STEP_OUTPUTS = ("scores", "logits", "hidden_states", "router_logits", "attentions")


@dataclass
class Generated(GenerateDecoderOnlyOutput):
    sequences: Any = None
    router_logits: tuple[tuple[Tensor, ...], ...] | None = None  # for each step, then each layer with experts
    draft_acceptance: float | None = None  # the share of drafted tokens that the model kept


class Decoding(GenerationMixin):
    @classmethod
    def can_generate(cls) -> bool:
        return True

    def generate(self: Any, inputs: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        """Takes the arguments of transformers' `generate`. See docs/generation.md."""
        pixels = kwargs.pop("pixel_values", None), kwargs.pop("image_grid_thw", None)
        kwargs.pop("mm_token_type_ids", None)  # with which a processor says again where the placeholders are
        refuse_other_arguments({name: kwargs[name] for name in kwargs if name.startswith(("pixel_", "image", "video"))})
        if (cache := kwargs.pop("past_key_values", None)) is not None:
            kwargs["cache"] = cache
        cache = self._checked_cache(kwargs.get("cache"))
        self.check_files()
        if self.ranks:
            self.ranks.share_random_state(self.device)
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        if prompt is not None:
            checked_ids(prompt, self.vocabulary)
        mask = kwargs.get("attention_mask")
        omitted = 0 if mask is None or prompt is None else mask.shape[-1] - prompt.shape[1]
        cached = cache.length - omitted if cache else 0
        if images := self._place_images(prompt, kwargs.get("inputs_embeds"), *pixels, cached):
            kwargs["placed_images"] = images
        if kwargs.get("use_mtp"):  # transformers' default is meant for a whole assistant model
            given = (kwargs.get("generation_config") or self.generation_config).num_assistant_tokens
            if not given and "num_assistant_tokens" not in kwargs:
                kwargs.setdefault("num_assistant_tokens_schedule", "heuristic")
            kwargs.setdefault("num_assistant_tokens", given or MTP_DRAFTS)
        has_gradients = torch.is_grad_enabled()
        try:
            return super().generate(inputs, *args, **kwargs)
        except BaseException:  # an interrupt can pass by the exit of transformers' `no_grad`
            torch.set_grad_enabled(has_gradients)
            raise

    def _get_logits_processor(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        if generation_config.top_k == -1:  # as servers write "no limit"
            generation_config.top_k = 0
        processors = GenerationMixin._get_logits_processor(self, generation_config, *args, **kwargs)
        if (generation_config.num_beams or 1) > 1:  # our sampler does this itself
            processors.append(_RefuseNan())
        return processors

    def _prepare_cache_for_generation(self: Any, generation_config: Any, model_kwargs: dict, *_: Any, **__: Any) -> Any:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation={generation_config.cache_implementation!r} is not supported; leave it out"
            )
        checked_whole("prefill_chunk_size", generation_config.prefill_chunk_size or None, least=1)
        if self.ranks and generation_config.max_time is not None:
            raise ValueError(
                "max_time cannot be used with expert_parallel: the ranks' clocks would stop them at different tokens"
            )
        if model_kwargs.get("cache") is not None:
            generation_config.use_cache = True
        elif generation_config.use_cache is not False:
            model_kwargs["cache"] = self.new_cache()
            if generation_config.is_assistant:
                model_kwargs["cache"].activate_past_recording()

    def _prefill(self: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict, *_: Any, **__: Any) -> Any:
        """For beam search. Feeds the part of the prompt that the cache lacks, for the logits of its last token."""
        prompt = _prompt(self, input_ids, generation_config, model_kwargs)
        cache = model_kwargs.get("cache")
        if cache is None and prompt.images:  # every later step reads the prompt again
            model_kwargs["placed_images"] = prompt.images
        options = _output_options(generation_config, model_kwargs)
        options |= dict(cache=cache, use_cache=cache is not None, logits_to_keep=1)
        chunk = prompt.slots if cache is None else generation_config.prefill_chunk_size or prefill_chunk(self)
        starts = range(0 if cache is None else cache.length, prompt.slots, chunk)
        passes = [self(**prompt.inputs(input_ids, s, min(s + chunk, prompt.slots)), **options) for s in starts]
        return joined_outputs(passes)

    def _sample(
        self: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: Any = None,
        assistant_model: Any = None,
        assistant_tokenizer: Any = None,
        tokenizer: Any = None,
        **model_kwargs: Any,
    ) -> Any:
        config: Any = generation_config
        cache = model_kwargs.get("cache")
        options = _output_options(config, model_kwargs)
        drafter = make_drafter(self, config, len(input_ids), cache, assistant_model, tokenizer, assistant_tokenizer)
        outputs = [
            name
            for name in (STEP_OUTPUTS if config.return_dict_in_generate else ())
            if getattr(config, f"output_{name}", None) or model_kwargs.get(f"output_{name}")
        ]
        pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        request = Request(
            self,
            _prompt(self, input_ids, config, model_kwargs),
            cache,
            Sampler(logits_processor, config.do_sample, "scores" in outputs, self.model.kernels),
            stopping_criteria,
            pad_token=int(config._pad_token_tensor) if pads_finished else None,
            streamer=streamer,
            drafter=drafter,
            outputs=outputs,
            options=options,
        )
        Engine(self, prefill_chunk_size=config.prefill_chunk_size or None).run(request)
        sequences = request.ids.clone()  # the cache may hold the same tensor
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return sequences
        acceptance = request.accepted / request.proposed if request.proposed else None
        return Generated(sequences=sequences, cache=cache, draft_acceptance=acceptance, **request.outputs)

    _assisted_decoding = _sample  # type: ignore[assignment]


class _RefuseNan:
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        refuse_nan(scores)
        return scores


def _output_options(config: Any, model_kwargs: dict) -> dict[str, Any]:
    return dict(
        output_hidden_states=config.output_hidden_states or (-1 if getattr(config, "use_mtp", None) else False),
        output_router_logits=bool(model_kwargs.get("output_router_logits")),
        output_attentions=bool(config.output_attentions),
    )


def _prompt(model: Any, input_ids: Tensor, config: Any, model_kwargs: dict) -> Prompt:
    """Also fits a warm cache to it, and takes the images out of `model_kwargs`."""
    cache = model_kwargs.get("cache")
    mask = model_kwargs.get("attention_mask")
    embeds = model_kwargs.get("inputs_embeds")
    if mask is not None and not mask[:, -1].all():
        raise ValueError("a prompt ends in padding, so there is nothing to continue; set padding_side='left'")
    batch, tokens = (input_ids if embeds is None else embeds).shape[:2]
    # The prompt may leave out the cached tokens, if the mask still covers them.
    slots = mask.shape[1] if mask is not None else getattr(config, "_mask_length", tokens)
    omitted = slots - tokens
    copies = max(config.num_beams or 1, config.num_return_sequences or 1)  # that transformers has made of each row
    given = model_kwargs.pop("placed_images", ())
    images = [replace(own, row=own.row * copies + copy) for own in given for copy in range(copies)]
    keyed = with_keys(input_ids, images)
    start = 0 if cache is None else _resume(model, cache, keyed if embeds is None else None, batch, slots, omitted)
    if not 0 <= omitted <= start:
        raise ValueError(f"attention_mask covers {slots} tokens, but the input has {tokens} and the cache {start}")
    if not config.is_assistant:  # which is shown no images, and drafts as well as it can without them
        refuse_media_tokens(_unread(model, keyed, start - omitted), model)
    images = [own.moved(omitted) for own in images]
    positions = model_kwargs["position_ids"][:, -tokens:]
    if mask is None and (positions == torch.arange(omitted, slots, device=positions.device)).all():
        return Prompt(input_ids, slots, embeds, images=images)
    # With a mask, positions that start again do not start a new document.
    mask = positions.new_ones(batch, slots) if mask is None else mask
    return Prompt(input_ids, slots, embeds, mask, positions, images)


def _unread(model: Any, ids: Tensor, cached: int) -> Tensor:
    """The tokens that the cache lacks, after the one before them. If it ends inside an image, that is its start."""
    if not cached:
        return ids
    ids = ids[:, cached - 1 :].clone()
    if model.vision:
        ids[:, :1].masked_fill_(ids[:, :1] == model.vision.tokens.placeholder, model.vision.tokens.start)
    return ids


def _resume(model: Any, cache: Cache, ids: Tensor | None, batch: int, total: int, omitted: int) -> int:
    """Returns the first slot to feed."""
    if not cache.length:
        return 0
    if batch % cache.batch:
        raise ValueError(f"the cache has {cache.batch} rows, which do not fit {batch} sequences")
    rows = torch.arange(cache.batch).repeat_interleave(batch // cache.batch)  # beams and returned sequences
    if ids is not None and omitted >= 0:
        held = cache.token_ids[rows, omitted:total].to(ids.device)
        ids = ids[:, : held.shape[1]]
        is_image = held <= LARGEST_KEY
        if (is_image & (ids <= LARGEST_KEY) & (held != ids)).any():
            raise ValueError("the cache holds another image than the prompt has; pass the same one, or a new cache")
        if model.vision:  # the prompt need not come with the images that the cache holds
            held = held.masked_fill(is_image & (ids >= 0), model.vision.tokens.placeholder)
        if ((held != ids) & (held >= 0)).any():
            raise ValueError("the cache holds other tokens than the prompt starts with; pass the whole sequence so far")
    if batch != cache.batch:
        cache.reorder_cache(rows)
    if cache.length >= total:  # the last token must be fed for its logits
        cache.rewind(total - 1)
    return cache.length
