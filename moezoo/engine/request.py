"""One generation, step by step: what to feed next, which token to choose, and when to stop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from moezoo.engine.drafting import Drafter
from moezoo.engine.images import Image
from moezoo.engine.prompt import Prompt, joined_outputs
from moezoo.engine.sampling import Sampler
from moezoo.layers import Cache
from moezoo.ops.dispatch import run_with

# Said outright, since the model would otherwise go by its config.
NO_EXTRAS: dict[str, Any] = dict(output_hidden_states=False, output_router_logits=False, output_attentions=False)


class Feed(NamedTuple):
    count: int  # type: ignore[assignment]  # of tokens in each row
    arguments: dict[str, Any]  # for the model


@dataclass
class Output:
    """One request's share of a pass that several made together."""

    logits: Tensor | np.ndarray  # an array from a replay: on cold caches, NumPy's calls cost less than torch's
    hidden_states: tuple[Tensor, ...] | None = None


class Request:
    """`Engine.add` makes one for a sequence. `generate` makes one for its whole batch, whose rows keep in step.

    All progress follows from `ids` and the cache's length, so a step that was interrupted is simply made again.
    """

    def __init__(
        self,
        model: Any,
        prompt: Prompt,
        cache: Cache | None,
        sampler: Sampler,
        stopping: StoppingCriteriaList,
        *,
        pad_token: int | None = None,  # follows a finished row's last token
        streamer: Any = None,
        drafter: Drafter | None = None,
        outputs: Sequence[str] = (),  # to keep from each step: scores, logits, hidden_states, router_logits, attentions
        options: dict[str, Any] | None = None,  # more arguments for the model
    ) -> None:
        self.kernels = model.model.kernels
        self.ranks = model.ranks
        self.prompt = prompt
        self.cache = cache
        self.sampler = sampler
        self.stopping = stopping
        self._end_tokens, self._free_length = _when_to_ask(stopping)
        self.pad_token = pad_token
        self.streamer = streamer
        self.drafter = drafter
        self.options = NO_EXTRAS | (options or {})
        self.outputs: dict[str, tuple] = dict.fromkeys(outputs, ())
        self.ids = prompt.ids
        self._array = prompt.ids.numpy().copy() if prompt.ids.is_cpu else None  # the same, and quicker to extend
        self._omitted = prompt.slots - prompt.ids.shape[1]
        self.finished = [False] * len(prompt.ids)
        self.done = False
        self.error: str | None = None
        self.last_tokens: list[int] = []  # of each row, once it has chosen one
        self.drafts: list[int] = []  # guesses at what follows `ids`
        self.proposed = 0
        self.accepted = 0
        self._was_recording = cache is not None and cache.recording
        self._chunks: list[Any] = []  # the outputs of the prompt's passes so far

    @property
    def tokens(self) -> list[int]:
        """The ids generated so far."""
        return self.ids[0, self.prompt.ids.shape[1] :].tolist()

    def cancel(self) -> None:
        """It takes no further step, and keeps the tokens that it has."""
        self.done = True

    def fail(self, error: Exception) -> None:
        self.error, self.done = f"{type(error).__name__}: {error}", True

    @property
    def slots(self) -> int:
        return self._omitted + self.ids.shape[1]

    @property
    def is_waiting(self) -> bool:
        """For the scheduler to give it a cache."""
        return False

    @property
    def awaited_image(self) -> Image | None:
        """The one that the scheduler must encode before this request can go on."""
        return None

    @property
    def is_reading_prompt(self) -> bool:
        return self.cache is not None and self.cache.length < self.slots - 1

    def next_feed(self, most: int) -> Feed:
        """At most so many of the tokens that the cache lacks, and after the last of them the drafts."""
        start = 0
        stop = self.slots
        if self.cache is not None:
            if self.cache.length >= stop:  # the last token must be fed for its logits
                run_with(self.kernels, self.cache.rewind, stop - 1)
            start = self.cache.length
            stop = min(stop, start + most)
        drafts = len(self.drafts)
        ids = torch.cat([self.ids, self.ids.new_tensor([self.drafts])], 1) if drafts else self.ids
        arguments = self.prompt.inputs(ids, start, stop + drafts) | self.options
        arguments |= dict(cache=self.cache, use_cache=self.cache is not None, logits_to_keep=drafts + 1)
        return Feed(stop + drafts - start, arguments)

    def advance(self, out: Any) -> None:
        """Takes the model's output for the last feed.

        A draft is kept only if the model, choosing as it always does, picks that very token. So drafting changes
        neither greedy text nor the distribution of sampled text.
        """
        if self.cache is not None and self.cache.length < self.slots:
            self._chunks += [out] if any(self.options.values()) else []
            return
        if self._chunks:
            out, self._chunks = joined_outputs([*self._chunks, out]), []
        drafts = self.drafts
        for kept, draft in enumerate([*drafts, None]):
            self._choose(out, kept if drafts else None)
            if self.done or self.last_tokens[0] != draft:
                break
        self.proposed += len(drafts)
        self.accepted += kept
        if self.drafter and self.cache and not self.done:
            self._draft(self.drafter, self.cache, out, len(drafts) - kept)

    def _draft(self, drafter: Drafter, cache: Cache, out: Any, rejected: int) -> None:
        """The cache records its past only while there are drafts, so a step with none costs what a plain one does."""
        self._drop_rejected()
        room = (self.stopping.max_length or 1 << 30) - self.ids.shape[1] - 1
        drafts = drafter(self.prompt, self.ids, out, rejected)[: max(0, room)]
        if drafts:
            cache.activate_past_recording()
        self.drafts = drafts
        if cache.recording and not (drafts or self._was_recording):
            run_with(self.kernels, cache.stop_recording)

    def close(self) -> None:
        """Leaves no draft in the cache, and lets go of it."""
        if self.drafter and self.cache:
            self._drop_rejected()
            if not self._was_recording:
                self.cache.stop_recording()
        self.cache, self.drafts = None, []

    def _choose(self, out: Any, place: int | None) -> None:
        """Adds one token to each row. `place` picks its logits out of a pass that also checked drafts."""
        logits = out.logits[:, place or 0]
        if isinstance(logits, Tensor):
            logits = logits.to(self.ids.device)
        tokens, scores = self.sampler(self.ids, logits)
        if self.ranks and self.sampler.sample:  # unlike CPUs round the probabilities differently
            tokens = (
                self.ranks.from_first(torch.tensor(tokens, dtype=torch.float32, device=self.ids.device)).long().tolist()
            )
        if self.pad_token is not None and True in self.finished:
            tokens = [self.pad_token if ended else token for token, ended in zip(tokens, self.finished, strict=True)]
        if self.outputs:
            self._keep_outputs(out, scores, logits, slice(None) if place is None else slice(place, place + 1))
        self._extend(tokens)

    def _extend(self, tokens: list[int]) -> None:
        """Streams a token for each row, adds them, and sees whether to stop."""
        new = np.array(tokens)
        if self.streamer is not None:
            self.streamer.put(torch.from_numpy(new.copy()))
        if self._array is None:
            ids = torch.cat([self.ids, self.ids.new_tensor(tokens)[:, None]], 1)
        else:  # after an interrupt it may have a token too many
            self._array = np.concatenate([self._array[:, : self.ids.shape[1]], new[:, None]], 1)
            ids = torch.from_numpy(self._array)
        finished = self.finished
        if ids.shape[1] >= self._free_length or not self._end_tokens.isdisjoint(tokens):
            stops = self.stopping(ids, self.outputs.get("scores")).tolist()
            finished = [before or now for before, now in zip(finished, stops, strict=True)]
        done = self.done or False not in finished
        self.ids, self.last_tokens, self.finished, self.done = ids, tokens, finished, done  # at once, for an interrupt

    def _keep_outputs(self, out: Any, scores: Tensor | None, logits: Tensor, own: slice) -> None:
        step = dict(
            scores=scores,
            logits=logits,
            hidden_states=tuple(states[:, own] for states in out.hidden_states or ()),
            router_logits=tuple(layer[own] for layer in out.router_logits or ()),
        )
        if "attentions" in self.outputs:  # a draft's own slot, and later ones, were not yet there for this token
            step["attentions"] = tuple(layer[:, :, own, : self.slots] for layer in out.attentions)
        for name in self.outputs:
            self.outputs[name] += (step[name],)

    def _drop_rejected(self) -> None:
        assert self.cache
        if self.cache.recording and self.cache.length >= self.slots - 1:
            run_with(self.kernels, self.cache.crop, self.slots - 1 - self.cache.length)

    def __repr__(self) -> str:
        return f"Request({self.prompt.slots} prompt tokens, {len(self.tokens)} new{', done' if self.done else ''})"


def _when_to_ask(stopping: StoppingCriteriaList) -> tuple[set[int], float]:
    """The criteria cost a dozen calls of torch. They have nothing to say, but at these tokens and from this length."""
    tokens = set()
    length = math.inf
    for criterion in stopping:
        if type(criterion) is EosTokenCriteria:
            tokens.update(criterion.eos_token_id.flatten().tolist())
        elif type(criterion) is MaxLengthCriteria:
            length = min(length, criterion.max_length, criterion.max_position_embeddings or math.inf)
        else:
            length = 0
    return tokens, length
