"""The one loop. Every step is one pass of the model over all the requests that are running."""

import math
import warnings
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from moezoo.engine.batch import Joined
from moezoo.engine.drafting import need_draft_layer
from moezoo.engine.images import checked_images, place, with_keys
from moezoo.engine.inputs import checked_ids, checked_number, checked_whole, refuse_media_tokens
from moezoo.engine.prompt import prefill_chunk
from moezoo.engine.replay.decode import DecodeReplay
from moezoo.engine.request import NO_EXTRAS, Feed, Output, Request
from moezoo.engine.sampling import make_sampler
from moezoo.engine.scheduler import Scheduler
from moezoo.engine.sequence import SequenceRequest
from moezoo.errors import RankError
from moezoo.ops.dispatch import run_with


class Engine:
    """Runs many sequences on one model. They join and leave between steps, and each chosen expert is read once a step.

    A step gives every running request one token, and reads up to `prefill_chunk_size` tokens of the oldest prompts.
    `cache_memory` is in GiB. With it, finished sequences are kept, and later prompts go on from them.
    """

    def __init__(
        self,
        model: Any,
        *,
        prefill_chunk_size: int | None = None,
        cache_memory: float | None = None,
        max_running: int | None = None,
        shortest_first: bool = False,
    ) -> None:
        if not hasattr(model, "replayer"):
            raise ValueError(f"Engine needs a model from moezoo.from_pretrained, not a {type(model).__name__}")
        self.model = model
        self.chunk = checked_whole("prefill_chunk_size", prefill_chunk_size, least=1) or prefill_chunk(model)
        gibibytes = math.inf if cache_memory == math.inf else checked_number("cache_memory", cache_memory, math.inf)
        most = checked_whole("max_running", max_running, least=1) or math.inf
        self.scheduler = Scheduler(model, None if gibibytes is None else gibibytes * 2**30, most, shortest_first)
        self._joined: Joined | None = None  # of the last pass
        self._replay: DecodeReplay | None = None
        # How far the step has come, so that one which was interrupted ends just as it would have.
        self._starts: dict[Request, Tensor] = {}  # during the pass: the ids that each cache held before it
        self._outputs: list[tuple[Request, Tensor, Any]] = []  # after it: a request, its ids then, and its output
        self._failures: dict[Request, Exception] = {}

    @property
    def busy(self) -> bool:
        """Whether any request is not done."""
        return False in [request.done for request in self.scheduler.requests]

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
        prompt_lookup_num_tokens: int | None = None,
        use_mtp: bool | None = False,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
    ) -> SequenceRequest:
        """Queues a prompt. docs/generation.md gives the defaults."""
        model = self.model
        model.check_files()
        ids = checked_ids(_one_row(token_ids), model.vocabulary)
        images = checked_images(model, pixel_values, image_grid_thw)
        placed = place(ids, images, model.vision.tokens.placeholder) if images else []
        refuse_media_tokens(with_keys(ids, placed), model)
        new_tokens = checked_whole("max_new_tokens", max_new_tokens, least=1) or 256
        ends = _end_tokens(model.generation_config.eos_token_id if eos_token_id is None else eos_token_id)
        settings: dict[str, Any] = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        sampler = make_sampler(model.model.kernels, seed, **settings)
        lookup = checked_whole("prompt_lookup_num_tokens", prompt_lookup_num_tokens, least=0)
        if use_mtp:
            need_draft_layer(model)
        sizes, longest = self.scheduler.sizes, ids.shape[1] + new_tokens
        if sizes and sizes.of(longest) > self.scheduler.cache_bytes:
            fitting = sizes.tokens_in(int(self.scheduler.cache_bytes))
            raise ValueError(f"the prompt and its reply may have {longest} tokens, but cache_memory holds {fitting}")
        request = SequenceRequest(
            model,
            ids[0].tolist(),
            sampler,
            new_tokens,
            ends,
            images=placed,
            use_mtp=bool(use_mtp),
            lookup_tokens=lookup,
        )
        self.scheduler.add(request)
        return request

    def run(self, request: Request) -> None:
        """Steps until it is done. One from `generate` may have several rows and a mask, and so must be alone."""
        self.scheduler.add(request)
        try:
            while not request.done:
                self.step()
        finally:
            request.cancel()
            self._outputs = []
            self.scheduler.retire(self.fail)

    def step(self) -> None:
        """One pass over what is running. If it is interrupted, call it again.

        A request that fails is done, with its `error`. The others get their tokens, and then the error is raised.
        """
        if failures := self.try_step():
            raise failures.pop(next(iter(failures)))

    def try_step(self) -> dict[Request, Exception]:
        """The same, but it returns the errors."""
        has_gradients = torch.is_grad_enabled()
        try:  # neither `with` nor `finally`, whose own lines an interrupt could skip
            self._outputs = self._outputs or self._forward()
            self._advance()
            if torch.is_grad_enabled() != has_gradients:
                torch.set_grad_enabled(has_gradients)
        except BaseException:
            torch.set_grad_enabled(has_gradients)
            raise
        failures, self._failures = self._failures, {}
        return failures

    def fail(self, request: Request, error: Exception) -> None:
        """All ranks refuse a bad argument alike. After any other fault, they would add the sums of different layers."""
        if isinstance(error, RankError):
            raise error
        if self.model.ranks and not isinstance(error, ValueError):
            raise RankError(f"a step failed on this rank, and the others cannot follow: {error!r}") from error
        self._failures[request] = error
        request.fail(error)

    def _forward(self) -> list[tuple[Request, Tensor, Any]]:
        if self._starts:
            self._undo_pass()
        self.scheduler.update(self.fail)
        running = self.scheduler.running
        self._starts = {request: request.cache.token_ids for request in running if request.cache}
        if self._replay and (outputs := self._replay.forward(running)):
            self.scheduler.prompt_tokens = 0
            return [(request, request.ids, out) for request, out in zip(running, outputs, strict=True)]
        self._replay = None
        torch.set_grad_enabled(False)
        self.scheduler.encode_images(self.chunk, self.fail)
        return [(request, request.ids, out) for request, out in self._call_model().items()]

    def _advance(self) -> None:
        """Each request takes its token, if it has not done so before an interrupt."""
        self._starts = {}
        if not self._replay:  # for the draft layer
            torch.set_grad_enabled(False)
        for request, ids, out in self._outputs:
            if request.ids is ids and not request.done:
                try:
                    request.advance(out)
                except Exception as error:
                    self.fail(request, error)
        self._outputs = []
        if self._joined and self._joined.recording:  # a request that drafts has made all of them record their past
            for cache in self._joined.parts:
                if not cache.recording:
                    run_with(self.model.model.kernels, cache.crop, 0)
            self._joined.follow_recording()
        if self._replay:
            self._replay.release()
        if True in [request.done for request in self.scheduler.requests]:
            self._joined = self._replay = None
            self.scheduler.retire(self.fail)
        self._replay = self._replay or DecodeReplay.of(self.model, self.scheduler.running, self._joined)

    def _call_model(self) -> dict[Request, Any]:
        """Each request's output. If the shared pass fails they run one by one, and only those at fault fail."""
        feeds = self.scheduler.feeds(self.chunk)
        shared_error = ""
        if len(feeds) > 1:
            try:
                return self._run_together(feeds)
            except Exception as error:
                if self.model.ranks and not isinstance(error, ValueError):
                    self.fail(next(iter(feeds)), error)
                shared_error = repr(error)
                self._undo_pass()
                feeds = self.scheduler.feeds(self.chunk)
        outputs = {}
        for request, feed in feeds.items():
            try:
                outputs[request] = self.model(**feed.arguments)
            except Exception as error:
                self.fail(request, error)
        if shared_error and len(outputs) == len(feeds):
            warnings.warn(f"requests ran one by one, because their shared pass raised {shared_error}", stacklevel=2)
        return outputs

    def _undo_pass(self) -> None:
        """The model commits a pass just before it returns. One whose outputs were then lost is made again."""
        for request, before in self._starts.items():
            if request.cache and request.cache.length > before.shape[1]:
                run_with(request.kernels, request.cache.rewind, before.shape[1])

    def _run_together(self, feeds: dict[Request, Feed]) -> dict[Request, Output]:
        arguments = [feed.arguments for feed in feeds.values()]
        caches = [own["cache"] for own in arguments]
        if self._joined is None or self._joined.parts != caches:
            self._joined = Joined(caches)
        self._joined.follow_recording()
        counts = self._joined.counts = [feed.count for feed in feeds.values()]
        kept = [own["logits_to_keep"] for own in arguments]
        places = [end - back for end, own in zip(accumulate(counts), kept, strict=True) for back in range(own, 0, -1)]
        wants_states = True in [bool(own["output_hidden_states"]) for own in arguments]
        starts = zip(accumulate(counts, initial=0), arguments, strict=False)
        out = self.model(
            torch.cat([own["input_ids"] for own in arguments], 1),
            placed_images=[placed.moved(start) for start, own in starts for placed in own.get("placed_images", ())],
            cache=self._joined,
            logits_to_keep=0 if kept == counts else torch.tensor(places),
            **NO_EXTRAS | dict(output_hidden_states=-1 if wants_states else False),
        )
        layers = [layer.split(counts, 1) for layer in out.hidden_states or ()]
        states = [tuple(layer[index] for layer in layers) or None for index in range(len(feeds))]
        return {
            request: Output(logits, hidden)
            for request, logits, hidden in zip(feeds, out.logits.split(kept, 1), states, strict=True)
        }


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
