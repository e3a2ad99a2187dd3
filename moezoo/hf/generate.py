"""transformers' `generate`, with our cache, our prefill, and one loop for greedy, sampled and drafted decoding.

transformers still reads the options, builds the logits processors and stopping criteria, and runs beam search.
We replace its other loops because they feed a warm cache's prompt again, let a drafted run overshoot a stop string,
and sort the whole vocabulary to sample. The overridden hooks are private to transformers; the tests cover each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig, GenerationMixin
from transformers.generation.utils import GenerateDecoderOnlyOutput

from moezoo.engine.drafting import MTP_DRAFTS, make_drafter
from moezoo.engine.sampling import Sampler
from moezoo.hf.inputs import checked_ids, refuse_media_tokens, refuse_other_arguments
from moezoo.layers import Cache

STEP_OUTPUTS = ("scores", "logits", "hidden_states", "router_logits")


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
        refuse_other_arguments(
            {name: kwargs[name] for name in kwargs if name.startswith(("pixel_", "image_", "video_"))}
        )
        if (cache := kwargs.pop("past_key_values", None)) is not None:
            kwargs["cache"] = cache
        self._checked_cache(kwargs.get("cache"))
        if self.ranks:
            self.ranks.share_random_state(self.device)
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        if prompt is not None:
            refuse_media_tokens(checked_ids(prompt, self.lm_head.shape[0]), self.refused_input)
        if kwargs.get("use_mtp"):  # transformers' default is meant for a whole assistant model
            given = (kwargs.get("generation_config") or self.generation_config).num_assistant_tokens
            kwargs.setdefault("num_assistant_tokens", given or MTP_DRAFTS)
        return super().generate(inputs, *args, **kwargs)

    def _prepare_cache_for_generation(self: Any, generation_config: Any, model_kwargs: dict, *_: Any, **__: Any) -> Any:
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"cache_implementation={generation_config.cache_implementation!r} is not supported; leave it out"
            )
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
        """Feeds the part of the prompt that the cache lacks. The logits are those of its last token."""
        cache, mask, embeds = (model_kwargs.get(name) for name in ("cache", "attention_mask", "inputs_embeds"))
        if mask is not None and not mask[:, -1].all():
            raise ValueError("a prompt ends in padding, so there is nothing to continue; set padding_side='left'")
        name, prompt = ("input_ids", input_ids) if embeds is None else ("inputs_embeds", embeds)
        # The prompt may leave out the cached tokens, if the mask still covers them.
        total = mask.shape[1] if mask is not None else getattr(generation_config, "_mask_length", prompt.shape[1])
        omitted = total - prompt.shape[1]
        start = (
            0 if cache is None else _resume(cache, input_ids if embeds is None else None, len(prompt), total, omitted)
        )
        if not 0 <= omitted <= start:
            raise ValueError(
                f"attention_mask covers {total} tokens, but the input has {prompt.shape[1]} and the cache {start}"
            )
        positions = model_kwargs["position_ids"][:, -prompt.shape[1] :]
        chunk = (cache is not None and generation_config.prefill_chunk_size) or total
        passes = [
            self(
                **{name: prompt[:, first - omitted :][:, :chunk]},
                attention_mask=None if mask is None else mask[:, : first + chunk],
                position_ids=positions[:, first - omitted :][:, :chunk],
                logits_to_keep=1,
                **_forward_options(generation_config, model_kwargs),
            )
            for first in range(start, total, chunk)
        ]
        return _joined(passes, len(prompt))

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
        """A draft is kept only if the model, choosing as it always does, picks that very token.

        So drafting changes neither greedy text nor the distribution of sampled text.
        """
        config: Any = generation_config
        options = _forward_options(config, model_kwargs)
        cache = options["cache"]
        drafter = make_drafter(self, config, len(input_ids), cache, assistant_model, tokenizer, assistant_tokenizer)
        wanted = [
            name for name in STEP_OUTPUTS if getattr(config, f"output_{name}", None) or options.get(f"output_{name}")
        ]
        records: dict[str, tuple] = dict.fromkeys(wanted if config.return_dict_in_generate else (), ())
        sampler = Sampler(logits_processor, config.do_sample, "scores" in records, self.model.kernels)
        pads_finished = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        finished = torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)
        ids, drafts, any_finished, proposed, accepted = input_ids, input_ids[:, :0], False, 0, 0
        mask, positions = model_kwargs.get("attention_mask"), model_kwargs["position_ids"]

        out = self._prefill(input_ids, config, model_kwargs)
        options["_lowered"] = self.model.lowered_blocks()
        with _recording(cache if drafter else None):
            while True:
                for kept in range(drafts.shape[1] + 1):  # out has logits for the last token and for each draft
                    logits = out.logits[:, kept].to(ids.device)
                    token, scores = sampler(ids, logits.clone() if "logits" in records else logits)
                    if self.ranks and config.do_sample:  # unlike CPUs round the chances differently
                        token = self.ranks.from_first(token.float()).long()
                    if any_finished and pads_finished:
                        token = token.masked_fill(finished, config._pad_token_tensor)
                    ids = torch.cat([ids, token[:, None]], 1)
                    if records:
                        _record(records, out, scores, logits, kept if drafts.shape[1] else None)
                    if streamer is not None:
                        streamer.put(token.cpu())
                    finished = finished | stopping_criteria(ids, records.get("scores"))
                    any_finished = bool(finished.any())
                    done = any_finished and bool(finished.all())
                    if done or kept == drafts.shape[1] or token != drafts[0, kept]:
                        break
                if drafter:
                    cache.crop(kept - drafts.shape[1])
                    proposed, accepted = proposed + drafts.shape[1], accepted + kept
                if done:
                    break
                mask, positions = _extended(mask, positions, kept + 1)
                if drafter:
                    drafts = drafter(ids, mask, positions, out, drafts.shape[1] - kept)[
                        :, : config.max_length - ids.shape[1] - 1
                    ]
                new = ids if cache is None else torch.cat([ids[:, -1:], drafts], 1)
                step_mask, step_positions = _extended(mask, positions, drafts.shape[1])
                out = self(
                    new, step_mask, step_positions[:, -new.shape[1] :], logits_to_keep=drafts.shape[1] + 1, **options
                )

        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        return Generated(
            sequences=ids, cache=cache, draft_acceptance=accepted / proposed if proposed else None, **records
        )

    _assisted_decoding = _sample  # type: ignore[assignment]


def _forward_options(config: Any, model_kwargs: dict) -> dict[str, Any]:
    refuse_other_arguments(dict(output_attentions=config.output_attentions))
    return dict(
        cache=model_kwargs.get("cache"),
        use_cache=model_kwargs.get("cache") is not None,
        output_hidden_states=config.output_hidden_states or (-1 if getattr(config, "use_mtp", None) else None),
        output_router_logits=model_kwargs.get("output_router_logits"),
    )


def _resume(cache: Cache, ids: Tensor | None, batch: int, total: int, omitted: int) -> int:
    """Fits a warm cache to the prompt, and returns the first slot to feed."""
    if not cache.length:
        return 0
    if batch % cache.batch:
        raise ValueError(f"the cache has {cache.batch} rows, which do not fit {batch} sequences")
    rows = torch.arange(cache.batch).repeat_interleave(batch // cache.batch)  # beams and returned sequences
    if ids is not None and omitted >= 0:
        held = cache.token_ids[rows, omitted:total].to(ids.device)
        if ((held != ids[:, : held.shape[1]]) & (held >= 0)).any():
            raise ValueError("the cache holds other tokens than the prompt starts with; pass the whole sequence so far")
    if batch != cache.batch:
        cache.reorder_cache(rows)
    if cache.length >= total:  # the last token must be fed for its logits
        cache.rewind(total - 1)
    return cache.length


def _joined(passes: list[Any], batch: int) -> Any:
    """The output of a chunked prefill, as if it had been one pass."""
    out = passes[-1]
    if len(passes) > 1 and out.hidden_states:
        out.hidden_states = tuple(torch.cat(layer, 1) for layer in zip(*(p.hidden_states for p in passes), strict=True))
    if len(passes) > 1 and out.router_logits:
        layers = zip(*(p.router_logits for p in passes), strict=True)
        out.router_logits = tuple(
            torch.cat([x.unflatten(0, (batch, -1)) for x in layer], 1).flatten(0, 1) for layer in layers
        )
    return out


def _extended(mask: Tensor | None, positions: Tensor, count: int) -> tuple[Tensor | None, Tensor]:
    if not count:
        return mask, positions
    following = positions[:, -1:] + torch.arange(1, count + 1, device=positions.device)
    return None if mask is None else pad(mask, (0, count), value=1), torch.cat([positions, following], 1)


def _record(records: dict[str, tuple], out: Any, scores: Tensor | None, logits: Tensor, position: int | None) -> None:
    """`position` picks one token out of a pass that also checked drafts."""
    own = slice(None) if position is None else slice(position, position + 1)
    step = dict(
        scores=scores,
        logits=logits,
        hidden_states=tuple(states[:, own] for states in out.hidden_states or ()),
        router_logits=tuple(layer[own] for layer in out.router_logits or ()),
    )
    for name in records:
        records[name] += (step[name],)


@contextmanager
def _recording(cache: Cache | None) -> Iterator[None]:
    if cache is None or cache.recording:
        yield
        return
    cache.activate_past_recording()
    try:
        yield
    finally:
        cache.stop_recording()
