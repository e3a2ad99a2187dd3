"""The one loop. Every step is one pass of the model over all the requests that are running."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor

from moezoo.engine.batch import Joined
from moezoo.engine.inputs import checked_ids, checked_whole, refuse_media_tokens
from moezoo.engine.prompt import Prompt, prefill_chunk
from moezoo.engine.request import NO_EXTRAS, Feed, Request
from moezoo.engine.sampling import Sampler, make_warpers
from moezoo.engine.steady import Steady
from moezoo.errors import RankError
from moezoo.ops.dispatch import run_with

# What is left of a step for one request once the pass is made: the request, its ids at the pass, and the call that
# gives it its token. If it has other ids by now, that call has been made.
Ending = tuple[Request, Tensor, Callable[[], None]]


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
        # How far the step has come, so that one which was interrupted ends just as it would have.
        self._starts: dict[Request, int] = {}  # during the pass: each cache's length before it
        self._endings: list[Ending] = []  # after the pass
        self._failures: dict[Request, Exception] = {}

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
        model.check_files()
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
        if failures := self._step():
            raise failures.pop(next(iter(failures)))

    def _step(self) -> dict[Request, Exception]:
        """-> the requests that failed"""
        has_gradients = torch.is_grad_enabled()
        try:  # neither `with` nor `finally`, whose own lines an interrupt could skip
            torch.set_grad_enabled(False)
            self._endings = self._endings or self._forward()
            self._end_step()
            torch.set_grad_enabled(has_gradients)
        except BaseException:
            torch.set_grad_enabled(has_gradients)
            raise
        failures, self._failures = self._failures, {}
        return failures

    def _forward(self) -> list[Ending]:
        advances = self._steady.forward(self._requests) if self._steady else {}
        if not advances:
            self._steady = None
            self._retire()
            advances = {request: partial(request.advance, out) for request, out in self._run_model().items()}
        return [(request, request.ids, advance) for request, advance in advances.items()]

    def _end_step(self) -> None:
        self._starts = {}
        for request, ids, advance in self._endings:
            if request.ids is ids and not request.done:
                try:
                    advance()
                except Exception as error:
                    self._fail(request, error)
        self._endings = []
        if self._steady:
            self._steady.release()
        self._retire()
        self._steady = self._steady or Steady.of(self._model, self._requests[:], self._joined)

    def _run_model(self) -> dict[Request, Any]:
        """Each request's output. If the shared pass fails they run one by one, and only those at fault fail."""
        self._undo_pass()
        feeds = self._schedule()
        self._starts = {request: request.cache.length for request in feeds if request.cache}
        if len(feeds) > 1 and self._model.takes_any_layout():
            try:
                return self._run_together(feeds)
            except Exception as error:
                self._refuse_to_go_on_with_ranks(error)
                self._undo_pass()
                feeds = self._schedule()
        outputs = {}
        for request, feed in feeds.items():
            try:
                outputs[request] = self._model(**feed.arguments)
            except Exception as error:
                self._refuse_to_go_on_with_ranks(error)
                self._fail(request, error)
        return outputs

    def _undo_pass(self) -> None:
        """The model commits a pass just before it returns. One whose outputs were then lost is made again."""
        for request, start in self._starts.items():
            if request.cache and request.cache.length > start:
                run_with(request.kernels, request.cache.rewind, start)

    def _refuse_to_go_on_with_ranks(self, error: Exception) -> None:
        """All ranks refuse a bad argument alike. After any other fault, they would add the sums of different layers."""
        if self._model.ranks and not isinstance(error, ValueError | RankError):
            raise RankError(f"a step failed on this rank, and the others cannot follow: {error!r}") from error

    def _fail(self, request: Request, error: Exception) -> None:
        if isinstance(error, RankError):  # no request can go on
            raise error
        self._failures[request] = error
        request.fail(error)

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
        arguments = [feed.arguments for feed in feeds.values()]
        caches = [own["cache"] for own in arguments]
        is_recording = True in [cache.recording for cache in caches]
        if self._joined is None or self._joined.parts != caches or self._joined.recording != is_recording:
            self._joined = Joined(caches)
        counts = self._joined.counts = [feed.count for feed in feeds.values()]
        kept = [own["logits_to_keep"] for own in arguments]
        places = [end - back for end, own in zip(accumulate(counts), kept, strict=True) for back in range(own, 0, -1)]
        wants_states = True in [bool(own["output_hidden_states"]) for own in arguments]
        out = self._model(
            torch.cat([own["input_ids"] for own in arguments], 1),
            cache=self._joined,
            logits_to_keep=0 if kept == counts else torch.tensor(places),
            **NO_EXTRAS | dict(output_hidden_states=-1 if wants_states else False),
        )
        states = [(own,) for own in out.hidden_states[-1].split(counts, 1)] if wants_states else [None] * len(feeds)
        return {
            request: SimpleNamespace(logits=logits, hidden_states=hidden, router_logits=None)
            for request, logits, hidden in zip(feeds, out.logits.split(kept, 1), states, strict=True)
        }

    def _retire(self) -> None:
        for request in [request for request in self._requests if request.done]:
            self._joined = self._steady = None
            try:
                request.close()
            except Exception as error:
                self._fail(request, error)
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
