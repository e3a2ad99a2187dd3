"""Sources of draft tokens: the prompt, an assistant model, or the model's own draft layer. All draft greedily."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from transformers.generation import candidate_generator as candidates

from moezoo.engine.lookup import DRAFT_COST, Lookup
from moezoo.engine.prompt import PREFILL_CHUNK, Prompt
from moezoo.layers import Cache
from moezoo.ops.dispatch import run_with
from moezoo.ops.layout import Layout
from moezoo.ops.linear import head_linear
from moezoo.ops.marks import only_computes

# (the prompt, the ids so far, the model's last output, the drafts that it rejected) -> drafts
Drafter = Callable[[Prompt, Tensor, Any, int], list[int]]
MTP_DRAFTS = 3  # at most, a round, unless num_assistant_tokens is given
MEMORY = 0.9  # the weight of what a round has shown, one round later
COMMON_TOKENS = 32768  # the least part of the vocabulary that drafts come from
COVERAGE = 0.95  # of the latest tokens, which that part grows to hold
LATEST_TOKENS = 256


def make_drafter(
    model: Any, config: Any, batch: int, cache: Cache | None, assistant: Any, tokenizer: Any, assistant_tokenizer: Any
) -> Drafter | None:
    for option in ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type"):
        if getattr(config, option, None) is not None:
            raise ValueError(f"{option} is not supported; use assistant_model, prompt_lookup_num_tokens or use_mtp")
    drafter: Drafter
    if config.prompt_lookup_num_tokens:
        drafter = fixed_lookup(config)
    elif getattr(config, "use_mtp", None):
        drafter = DraftLayerDrafter(model, config.num_assistant_tokens, config.num_assistant_tokens_schedule)
    elif assistant is not None:
        drafter = AssistantDrafter(assistant, config, tokenizer, assistant_tokenizer)
    else:
        return None
    if batch > 1 or cache is None:
        raise ValueError("drafting needs one sequence at a time, and use_cache=True")
    return drafter


def fixed_lookup(config: Any) -> Drafter:
    """As transformers' options define it: any match gives all the drafts."""
    lookup = candidates.PromptLookupCandidateGenerator(
        eos_token_id=config._eos_token_tensor,
        num_output_tokens=config.prompt_lookup_num_tokens,
        max_matching_ngram_size=config.max_matching_ngram_size or 2,
        max_length=config.max_length,
    )
    return lambda prompt, ids, *_: lookup.get_candidates(ids)[0][0, ids.shape[1] :].tolist()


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

    def __call__(self, prompt: Prompt, ids: Tensor, out: Any, rejected: int) -> list[int]:
        if self.generator is None:
            mask = prompt.mask_until(prompt.slots_with(ids))
            mask = torch.ones_like(ids) if mask is None else mask[:, -ids.shape[1] :]
            self.generator = self.kind(input_ids=ids, model_kwargs=dict(attention_mask=mask), **self.options)
        else:
            self.generator.update_candidate_strategy(ids, out.logits, out.logits.shape[1] - 1 - rejected)
        return self.generator.get_candidates(ids)[0][0, ids.shape[1] :].tolist()


class DraftLength:
    """The number of drafts that gives the most tokens a second, if each is accepted as often as the latest were."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.accepted = 1.0  # it starts hopeful
        self.checked = 1.0

    def next(self, proposed: int, rejected: int) -> int:
        kept = proposed - rejected
        self.accepted = MEMORY * self.accepted + kept
        self.checked = MEMORY * self.checked + kept + (rejected > 0)  # those after a rejected one say nothing
        rate = self.accepted / self.checked
        return max(range(1, self.most + 1), key=lambda n: sum(rate**i for i in range(n + 1)) / (1 + DRAFT_COST * n))


def likely_tokens(ids: Tensor) -> int:
    """How many of the vocabulary's first tokens to draft from. A tokenizer numbers the common ones first."""
    return max(COMMON_TOKENS, int(ids[0, -LATEST_TOKENS:].float().quantile(COVERAGE, interpolation="higher")) + 1)


def need_draft_layer(model: Any) -> None:
    if model.mtp is None:
        raise ValueError("use_mtp needs the draft layer; load the model with from_pretrained(..., mtp=True)")


class DraftLayerDrafter:
    """The draft layer's slot t holds the model's state at t with the embedding of token t + 1.

    With a `lookup`, the layer guesses only when that offers fewer drafts than the layer would make.
    """

    def __init__(
        self,
        model: Any,
        count: int,
        schedule: str | None = None,
        cache: Cache | None = None,
        lookup: Lookup | None = None,
    ) -> None:
        need_draft_layer(model)
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"num_assistant_tokens must be a whole number from 1 up, not {count!r}")
        self.model = model
        self.count = count
        self.length = DraftLength(count) if schedule in ("heuristic", "heuristic_transient") else None
        self.cache = cache or model.mtp.new_cache()
        self.lookup = lookup
        self._has_guessed = True  # whether the last drafts were the layer's

    def __call__(self, prompt: Prompt, ids: Tensor, out: Any, rejected: int) -> list[int]:
        # The model's states that are new and still stand, less those of left padding.
        slots = prompt.slots_with(ids)
        mask = prompt.mask_until(slots)
        real = ids.shape[1] if mask is None else min(int(mask.sum()) - 1, ids.shape[1])
        hidden = self.model.mtp.state_among(out.hidden_states)
        hidden = hidden[:, : hidden.shape[1] - rejected][:, -real:]
        tokens = ids[:, -hidden.shape[1] :].to(hidden.device)
        positions = prompt.positions_of(slots - hidden.shape[1], slots).to(hidden.device)
        for chunk in zip(*(x.split(PREFILL_CHUNK, 1) for x in (hidden, tokens, positions)), strict=True):
            hidden = self.advance(*chunk)
        if self.length and self._has_guessed:
            self.count = self.length.next(out.logits.shape[1] - 1, rejected)
        copied = self.lookup(prompt, ids) if self.lookup else []
        self._has_guessed = len(copied) < self.count
        if not self._has_guessed:
            return copied
        vocabulary = likely_tokens(ids)
        drafts = [self.choose(hidden, vocabulary)]
        self.cache.activate_past_recording()  # the later slots rest on guesses, and are removed below
        for distance in range(1, self.count):
            hidden = self.advance(hidden, drafts[-1], positions[:, -1:] + distance)
            drafts.append(self.choose(hidden, vocabulary))
        self.cache.crop(1 - self.count)
        return torch.cat(drafts, 1)[0].tolist()

    def advance(self, hidden: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        """-> the state at the last of these tokens"""
        step = self.model.model.new_step(positions, Layout.of(tokens.shape, self.cache.length))
        hidden = self.model.mtp(hidden, self.model.model.embed_tokens(tokens), step, self.cache)
        self.cache.commit(tokens, step.sequences)
        return hidden[:, -1:]

    def choose(self, hidden: Tensor, vocabulary: int) -> Tensor:
        """The best of the first so many tokens. The whole head can cost more than the draft layer."""
        head = self.model.lm_head
        hidden = self.model.mtp.head_input(hidden)
        if vocabulary < head.shape[0] and only_computes(head, "head"):
            logits = run_with(head.kernels, head_linear, hidden, head, 0, vocabulary)
        else:
            logits = head(hidden)
        return (self.model.ranks.from_first(logits) if self.model.ranks else logits).argmax(-1)
