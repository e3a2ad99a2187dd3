"""Sources of draft tokens: the prompt, an assistant model, or GLM's own draft layer. All draft greedily."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation import candidate_generator as candidates

from moezoo.engine.prompt import PREFILL_CHUNK, Prompt
from moezoo.layers import Cache

# (the prompt, the ids so far, the model's last output, the drafts that it rejected) -> drafts [1, count]
Drafter = Callable[[Prompt, Tensor, Any, int], Tensor]
MTP_DRAFTS = 3  # a round, unless num_assistant_tokens is given


def make_drafter(
    model: Any, config: Any, batch: int, cache: Cache | None, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
) -> Drafter | None:
    for option in ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type"):
        if getattr(config, option, None) is not None:
            raise ValueError(f"{option} is not supported; use assistant_model, prompt_lookup_num_tokens or use_mtp")
    drafter: Drafter
    if config.prompt_lookup_num_tokens:
        drafter = _prompt_lookup(config)
    elif getattr(config, "use_mtp", None):
        drafter = DraftLayerDrafter(model, config.num_assistant_tokens)
    elif assistant is not None:
        drafter = AssistantDrafter(assistant, config, tokenizer, assistant_tokenizer)
    else:
        return None
    if batch > 1 or cache is None:
        raise ValueError("drafting needs one sequence at a time, and use_cache=True")
    return drafter


def _prompt_lookup(config: Any) -> Drafter:
    lookup = candidates.PromptLookupCandidateGenerator(
        eos_token_id=config._eos_token_tensor,
        num_output_tokens=config.prompt_lookup_num_tokens,
        max_matching_ngram_size=config.max_matching_ngram_size or 2,
        max_length=config.max_length,
    )
    return lambda prompt, ids, *_: lookup.get_candidates(ids)[0][:, ids.shape[1] :]


class AssistantDrafter:
    def __init__(self, assistant: Any, config: Any, tokenizer: Any, assistant_tokenizer: Any) -> None:
        ends = dict(max_length=config.max_length, eos_token_id=config.eos_token_id, pad_token_id=config.pad_token_id)
        greedy = GenerationConfig(do_sample=False, num_beams=1, use_cache=True, min_length=0, **ends)
        self.options = dict(assistant_model=assistant, generation_config=greedy, logits_processor=LogitsProcessorList())
        self.kind: Any = candidates.AssistedCandidateGenerator
        if assistant_tokenizer is not None:
            self.kind = candidates.AssistedCandidateGeneratorDifferentTokenizers
            self.options |= dict(target_tokenizer=tokenizer, assistant_tokenizer=assistant_tokenizer)
        self.generator: Any = None

    def __call__(self, prompt: Prompt, ids: Tensor, out: Any, rejected: int) -> Tensor:
        if self.generator is None:
            mask = prompt.mask_until(prompt.slots_with(ids))
            mask = torch.ones_like(ids) if mask is None else mask[:, -ids.shape[1] :]
            self.generator = self.kind(input_ids=ids, model_kwargs=dict(attention_mask=mask), **self.options)
        else:
            self.generator.update_candidate_strategy(ids, out.logits, out.logits.shape[1] - 1 - rejected)
        return self.generator.get_candidates(ids)[0][:, ids.shape[1] :].to(ids.device)


class DraftLayerDrafter:
    """The draft layer's slot t holds the model's state at t with the embedding of token t + 1."""

    def __init__(self, model: Any, count: int) -> None:
        if model.mtp is None:
            raise ValueError("use_mtp needs the draft layer; load the model with from_pretrained(..., mtp=True)")
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"num_assistant_tokens must be a whole number from 1 up, not {count!r}")
        self.model = model
        self.count = count
        self.cache = model.mtp.new_cache()

    def __call__(self, prompt: Prompt, ids: Tensor, out: Any, rejected: int) -> Tensor:
        # The model's states that are new and still stand, less those of left padding.
        slots = prompt.slots_with(ids)
        mask = prompt.mask_until(slots)
        real = ids.shape[1] if mask is None else min(int(mask.sum()) - 1, ids.shape[1])
        hidden = out.hidden_states[-1]
        hidden = hidden[:, : hidden.shape[1] - rejected][:, -real:]
        tokens = ids[:, -hidden.shape[1] :].to(hidden.device)
        positions = prompt.positions_of(slots - hidden.shape[1], slots).to(hidden.device)
        for chunk in zip(*(x.split(PREFILL_CHUNK, 1) for x in (hidden, tokens, positions)), strict=True):
            hidden = self.advance(*chunk)
        drafts = [self.choose(hidden)]
        self.cache.activate_past_recording()  # the later slots rest on guesses, and are removed below
        for distance in range(1, self.count):
            hidden = self.advance(hidden, drafts[-1], positions[:, -1:] + distance)
            drafts.append(self.choose(hidden))
        self.cache.crop(1 - self.count)
        return torch.cat(drafts, 1).to(ids.device)

    def advance(self, hidden: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """-> the state at the last of these tokens"""
        step = self.model.model.new_step(positions, self.cache.length)
        hidden = self.model.mtp(hidden, self.model.model.embed_tokens(tokens), step, self.cache)
        self.cache.commit(tokens, step.layout(tokens))
        return hidden[:, -1:]

    def choose(self, hidden: Tensor) -> Tensor:
        logits = self.model.lm_head(hidden)
        return (self.model.ranks.from_first(logits) if self.model.ranks else logits).argmax(-1)
