"""The one loop. Every step is one pass of the model over all the requests that are running."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from moezoo.engine.batch import Joined
from moezoo.engine.inputs import checked_ids, checked_number, checked_whole, refuse_media_tokens
from moezoo.engine.prompt import Prompt, prefill_chunk
from moezoo.engine.request import NO_EXTRAS, Feed, Request
from moezoo.engine.sampling import Sampler
from moezoo.engine.steady import Steady
from moezoo.errors import CacheOverflow


class Engine:
    """Runs many sequences on one model. They join and leave between steps, and each chosen expert is read once a step.

    A step gives every running request one token, and reads up to `prefill_chunk_size` tokens of the oldest prompts.
    """

    def __init__(self, model: Any, *, prefill_chunk_size: int | None = None) -> None:
        if not hasattr(model, "replayer"):
            raise ValueError(f"Engine needs a model from moezoo.from_pretrained, not a {type(model).__name__}")
        self._model = model
        self._chunk = checked_whole("prefill_chunk_size", prefill_chunk_size, least=1) or prefill_chunk(model)
        self._requests: list[Request] = []
        self._joined: Joined | None = None  # of the last pass
        self._steady: Steady | None = None

    @property
    def busy(self) -> bool:
        """Whether any request is not done."""
        return not all([request.done for request in self._requests])  # noqa: C419  (a generator is a call for each)

    def add(
        self,
        token_ids: Sequence[int] | Tensor,
        *,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        eos_token_id: int | Sequence[int] | None = None,
    ) -> Request:
        """Queues a prompt. docs/generation.md gives the defaults."""
        model = self._model
        ids = checked_ids(_one_row(token_ids), model.vocabulary).to(model.device, copy=True)
        refuse_media_tokens(ids, model.refused_input)
        new_tokens = checked_whole("max_new_tokens", max_new_tokens, least=1) or 256
        ends = _end_tokens(model.generation_config.eos_token_id if eos_token_id is None else eos_token_id)
        stopping = stop_at(ids.shape[1] + new_tokens, ends)
        warpers = make_warpers(temperature, top_k, top_p, min_p)
        seed = checked_whole("seed", seed, least=0, most=2**64 - 1)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        sampler = Sampler(warpers, bool(temperature), False, model.model.kernels, generator)
        request = Request(model, Prompt(ids, ids.shape[1]), model.new_cache(), sampler, stopping)
        self._requests.append(request)
        return request

    def step(self) -> None:
        """One pass over what is running. If it is interrupted, call it again.

        A request that fails is done, with its `error`. The others get their tokens, and then the error is raised.
        """
        failures: list[Exception] = []
        if not (self._steady and self._steady.step(self._requests, failures)):
            self._steady = None
            self._retire()
            with torch.no_grad():
                self._step_through_model(failures)
        self._retire()
        self._steady = self._steady or Steady.of(self._model, self._requests[:], self._joined)
        if failures:
            raise failures.pop(0)

    def _step_through_model(self, failures: list[Exception]) -> None:
        feeds = self._schedule()
        outputs = self._run_together(feeds) if len(feeds) > 1 and self._model.takes_any_layout() else {}
        for request, feed in feeds.items():
            try:
                request.advance(outputs[request] if outputs else self._model(**feed.arguments))
            except Exception as error:
                failures.append(request.fail(error))

    def _run_alone(self, request: Request) -> None:
        """For `generate`, whose request may have several rows, a mask and drafts."""
        self._requests.append(request)
        try:
            while self.busy:
                self.step()
        finally:
            request.close()

    def _schedule(self) -> dict[Request, Feed]:
        requests = self._requests[:]  # another thread may add one
        feeds = {request: request.next_feed(self._chunk) for request in requests if not request.is_reading_prompt}
        return feeds | self._prompt_feeds([request for request in requests if request not in feeds])

    def _prompt_feeds(self, reading: list[Request]) -> dict[Request, Feed]:
        feeds = {}
        budget = self._chunk
        for request in reading:
            if budget:
                feeds[request] = request.next_feed(budget)
                budget -= feeds[request].count
        return feeds

    def _run_together(self, feeds: dict[Request, Feed]) -> dict[Request, SimpleNamespace]:
        """Each request's output; or none, if one of them spoils the pass, so that they run one by one."""
        arguments = [feed.arguments for feed in feeds.values()]
        caches = [own["cache"] for own in arguments]
        is_recording = True in [cache.recording for cache in caches]
        if self._joined is None or self._joined.parts != caches or self._joined.recording != is_recording:
            self._joined = Joined(caches)
        counts = self._joined.counts = [feed.count for feed in feeds.values()]
        kept = [own["logits_to_keep"] for own in arguments]
        places = [end - back for end, own in zip(accumulate(counts), kept, strict=True) for back in range(own, 0, -1)]
        wants_states = True in [bool(own["output_hidden_states"]) for own in arguments]
        try:
            out = self._model(
                torch.cat([own["input_ids"] for own in arguments], 1),
                cache=self._joined,
                logits_to_keep=0 if kept == counts else torch.tensor(places),
                **NO_EXTRAS | dict(output_hidden_states=-1 if wants_states else False),
            )
        except CacheOverflow:
            return {}
        states = [(own,) for own in out.hidden_states[-1].split(counts, 1)] if wants_states else [None] * len(feeds)
        return {
            request: SimpleNamespace(logits=logits, hidden_states=hidden, router_logits=None)
            for request, logits, hidden in zip(feeds, out.logits.split(kept, 1), states, strict=True)
        }

    def _retire(self) -> None:
        for request in [request for request in self._requests if request.done]:
            self._joined = self._steady = None
            request.close()
            self._requests.remove(request)


def _one_row(token_ids: Sequence[int] | Tensor) -> Tensor:
    try:
        ids = torch.as_tensor(token_ids)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"token_ids must be a list of token ids, not {type(token_ids).__name__} ({error})") from error
    if ids.ndim != 1 and ids.shape[:-1] != (1,):
        raise ValueError(f"token_ids must be one sequence, not of shape {list(ids.shape)}; call add for each")
    return ids.reshape(1, ids.shape[-1])


def _end_tokens(ids: Any) -> list[int]:
    listed = [] if ids is None else list(ids) if isinstance(ids, Iterable) else [ids]
    return [end for value in listed if (end := checked_whole("eos_token_id", value, least=0)) is not None]


def stop_at(length: int, end_tokens: list[int]) -> transformers.StoppingCriteriaList:
    stopping = transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(length)])
    if end_tokens:
        stopping.append(transformers.EosTokenCriteria(end_tokens))
    return stopping


def make_warpers(temperature: float | None, top_k: int | None, top_p: float | None, min_p: float | None) -> list[Any]:
    settings = {
        transformers.TemperatureLogitsWarper: max(checked_number("temperature", temperature, math.inf) or 0, 1e-30),
        transformers.TopKLogitsWarper: checked_whole("top_k", top_k, least=0) or None,
        transformers.TopPLogitsWarper: checked_number("top_p", top_p, most=1),
        transformers.MinPLogitsWarper: checked_number("min_p", min_p, most=1),
    }
    return [kind(value) for kind, value in settings.items() if value is not None] if temperature else []
