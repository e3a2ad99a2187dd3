"""Which sequences run: admission by cache bytes, and the share of a step that each prompt gets.

It reads no clock and no other thread's data, so ranks that are given the same orders take the same steps.
"""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moezoo.engine.loop import Engine, stop_at
from moezoo.engine.prefix import Prefixes
from moezoo.engine.prompt import prefill_chunk
from moezoo.engine.request import Feed, Request
from moezoo.engine.reusing import ReusingRequest
from moezoo.engine.sizes import Sizes
from moezoo.errors import CheckpointError
from moezoo.server.matchers import Matchers
from moezoo.server.order import Listener, Order, Scored
from moezoo.server.scores import Chooser, scored

RESERVED_TOKENS = 1024  # of a reply, ahead of what it has. Few replies come near their limit
WORTH_WAITING = 32  # tokens that a running request is about to read


class Job:
    """An order on its way. If memory runs short it is suspended, and later goes on from the tokens that it has."""

    def __init__(self, order: Order, listener: Listener, chooser: Chooser) -> None:
        self.order = order
        self.listener = listener
        self.chooser = chooser
        self.ids = list(order.ids)
        self.longest = len(order.ids) + max(order.max_tokens, 1)
        self.request: ReusingRequest | None = None
        self._prompt_scores: list[Scored] = []

    @property
    def is_new(self) -> bool:
        return len(self.ids) == len(self.order.ids)

    @property
    def reserved_tokens(self) -> int:
        return min(self.longest, len(self.ids) + RESERVED_TOKENS)

    def start(self, prefixes: Prefixes) -> ReusingRequest:
        scores_prompt = self.order.scores_prompt and self.is_new
        self._prompt_scores = [Scored(self.ids[0], None, [])] if scores_prompt else []
        self.request = ReusingRequest(
            prefixes,
            self.ids,
            self.chooser.sampler,
            stop_at(self.longest, self.order.end_tokens),
            streamer=self,
            forks=self.order.forks,
            boundaries=self.order.boundaries,
            owner=self.order.owner,
            score=self._score if scores_prompt else None,
        )
        return self.request

    def put(self, tokens: Tensor) -> None:
        assert self.request
        if self.is_new:
            self.listener.begin(self.request.cached_tokens, self._prompt_scores)
        token = int(tokens)
        self.ids.append(token)
        self.listener.put(token, self.chooser.chosen(token))

    def _score(self, logits: Tensor, tokens: Tensor) -> None:
        self._prompt_scores += scored(logits, tokens, self.order.logprobs or 0)


@dataclass
class Capacity:
    cache_bytes: int  # for the states of running and finished sequences together
    running: int
    context: int  # tokens of a prompt and its reply


class Scheduler(Engine):
    def __init__(self, model: Any, matchers: Matchers, sizes: Sizes, capacity: Capacity) -> None:
        super().__init__(model)
        self.matchers = matchers
        self.sizes = sizes
        self.capacity = capacity
        self.prefixes = Prefixes(model, capacity.cache_bytes, drafts=model.mtp is not None)
        self.jobs: dict[int, Job] = {}  # the oldest first
        self.running: list[Job] = []
        self.prompt_tokens = 0  # that the last step read
        self._is_settled = False  # whether admission would find what it last did
        self._steps = 0

    @property
    def is_decoding(self) -> bool:
        return True in [not request.is_reading_prompt for request in self._requests]

    def submit(self, number: int, order: Order, listener: Listener) -> None:
        try:
            chooser = Chooser(order, self.matchers, self._model.model.kernels)
        except Exception as error:
            self._refuse_to_go_on_with_ranks(error)
            listener.end(error)
            return
        self.jobs[number] = Job(order, listener, chooser)
        self._is_settled = False

    def cancel(self, number: int) -> None:
        """What it has read is kept, so a client that gave up and asks again goes on from there."""
        if number in self.jobs:
            self._finish(self.jobs[number], None)

    def take_step(self, chunk: int) -> None:
        """Reads at most `chunk` tokens of prompts. A request that fails ends alone, with its own error."""
        self._chunk = chunk
        self._steps += 1
        self.prompt_tokens = 0
        if not self._is_settled or self._steps % 64 == 0:
            self._admit()
        failures = self._step()
        for job in [job for job in self.running if job.request and job.request.done]:
            assert job.request
            self._finish(job, failures.get(job.request))

    def _admit(self) -> None:
        self._is_settled = True
        try:
            self._model.check_files()
        except CheckpointError as error:  # the running requests would read the changed weights too
            self._refuse_to_go_on_with_ranks(error)
            for job in list(self.jobs.values()):
                self._finish(job, error)
        free = self.capacity.cache_bytes - sum(self.sizes.of(job.reserved_tokens) for job in self.running)
        while free < 0 and len(self.running) > 1:
            youngest = self.running[-1]
            free += self.sizes.of(youngest.reserved_tokens)
            self._suspend(youngest)
        for job in [job for job in self.jobs.values() if job.request is None]:
            size = self.sizes.of(job.reserved_tokens)
            if self.running and (size > free or len(self.running) == self.capacity.running):
                break
            if not job.order.scores_prompt and self.prefixes.gain_by_waiting(job.ids, job.order.owner) >= WORTH_WAITING:
                self._is_settled = False
                continue
            try:
                self._requests.append(job.start(self.prefixes))
            except Exception as error:
                self._refuse_to_go_on_with_ranks(error)
                self._finish(job, error)
                continue
            free -= size
            self.running = [*self.running, job]
        self.prefixes.budget = free
        self.prefixes.evict()

    def _suspend(self, job: Job) -> None:
        self.running = [other for other in self.running if other is not job]
        if job.request:
            job.request.cancel()
            self._retire()
        job.request = None

    def _finish(self, job: Job, error: Exception | None) -> None:
        if job.request:
            self.prefixes.budget += self.sizes.of(job.reserved_tokens)
        self._suspend(job)
        self.jobs = {number: other for number, other in self.jobs.items() if other is not job}
        self._is_settled = False
        job.listener.end(error)

    def _prompt_feeds(self, reading: list[Request]) -> dict[Request, Feed]:
        """The shortest first, so that a question need not wait for a book. But the oldest gets half of the step."""
        threshold = self._model.gpu_prefill_threshold
        if threshold and sum(map(_unread, reading)) >= threshold:  # in small steps it would never reach the device
            self._chunk = prefill_chunk(self._model)
        feeds = {}
        budget = self._chunk
        for request in sorted(reading, key=_unread):
            kept = 0 if request is reading[0] or reading[0] in feeds else math.ceil(self._chunk / 2)
            if budget > kept:
                feeds[request] = request.next_feed(budget - kept)
                budget -= feeds[request].count
        self.prompt_tokens = self._chunk - budget
        return feeds


def _unread(request: Request) -> int:
    assert request.cache
    return request.slots - request.cache.length
