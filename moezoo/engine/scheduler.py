"""Which requests run: admission by the memory of their caches, and the share of a step that each prompt gets.

It reads no clock, so ranks that are given the same requests take the same steps.
"""

import math
from collections.abc import Callable
from typing import Any

from moezoo.engine.prefix import Prefixes
from moezoo.engine.prompt import prefill_chunk
from moezoo.engine.request import Feed, Request
from moezoo.engine.sequence import SequenceRequest
from moezoo.engine.sizes import Sizes
from moezoo.errors import CheckpointError

RESERVED_TOKENS = 1024  # of a reply, ahead of what it has. Few replies come near their limit
WORTH_WAITING = 32  # tokens that a running request is about to read
REVIEW_STEPS = 64  # between checks that the growing replies still fit
STAGE_TOKENS = 4  # that a tower's stage counts as: it has 3 to 160 GFLOP, where GLM-5.3-Flash's token has about 35

Fail = Callable[[Request, Exception], None]


class Scheduler:
    def __init__(self, model: Any, cache_bytes: float | None, max_running: float, shortest_first: bool) -> None:
        """`cache_bytes` is for the running and the finished sequences together. With None, no finished one is kept."""
        self.model = model
        self.cache_bytes = math.inf if cache_bytes is None else cache_bytes
        self.max_running = max_running
        self.shortest_first = shortest_first
        self.sizes = None if self.cache_bytes == math.inf else Sizes(model, drafts=model.mtp is not None)
        snapshot_bytes = self.sizes.snapshot if self.sizes else 0
        self.prefixes = None if cache_bytes is None else Prefixes(model, cache_bytes, snapshot_bytes)
        self.requests: list[Request] = []  # the oldest first
        self.running: list[Request] = []
        self.prompt_tokens = 0  # that the last step read
        self._steps_to_review = 0
        self._is_changing = False  # if it is still set at the next step, an interrupt may have damaged the prefixes

    def add(self, request: Request) -> None:
        self.requests.append(request)
        self._steps_to_review = 0

    def update(self, fail: Fail) -> None:
        """Between steps: lets finished requests go, and admits those that now fit."""
        self._steps_to_review -= 1
        if self._steps_to_review <= 0 or self._is_changing or True in [request.done for request in self.requests]:
            self.retire(fail)
            self._is_changing = True
            self._steps_to_review = REVIEW_STEPS
            self._admit(fail)
            self._is_changing = False

    def retire(self, fail: Fail) -> None:
        if self._is_changing and self.prefixes:
            self.prefixes.clear()
        for request in [request for request in self.requests if request.done]:
            self._is_changing = True
            self._steps_to_review = 0
            try:
                self._release(request)
            except Exception as error:
                fail(request, error)
            self.requests.remove(request)
            self._is_changing = False

    def encode_images(self, chunk: int, fail: Fail) -> None:
        """About as much of the vision tower's work as `chunk` tokens are, for the oldest image and the smallest."""
        images = {request: image for request in self.running if (image := request.awaited_image)}
        if not images:
            return
        chosen = dict.fromkeys([next(iter(images)), min(images, key=lambda request: images[request].tokens)])
        for request in chosen:
            try:
                images[request].encode(math.ceil(chunk / STAGE_TOKENS / len(chosen)))
            except Exception as error:
                fail(request, error)

    def feeds(self, chunk: int) -> dict[Request, Feed]:
        """A token for each request that is decoding, and `chunk` tokens of the prompts."""
        ready = [request for request in self.running if not request.awaited_image]
        feeds = {request: request.next_feed(chunk) for request in ready if not request.is_reading_prompt}
        reading = [request for request in ready if request not in feeds]
        if self.shortest_first and self.prompt_tokens and any(not request.last_tokens for request in feeds):
            reading = []  # a prompt has just been read up to its last token, and its reply should start at once
        threshold = self.model.gpu_prefill_threshold
        if self.shortest_first and threshold and sum(map(_unread, reading)) >= threshold:
            chunk = prefill_chunk(self.model)  # in small steps it would never reach the device
        budget = chunk
        # With the shortest first, a question need not wait for a book. But the oldest still gets half of the step.
        for request in sorted(reading, key=_unread) if self.shortest_first else reading:
            kept = 0 if request is reading[0] or reading[0] in feeds else math.ceil(chunk / 2)
            if budget > kept:
                feeds[request] = request.next_feed(budget - kept)
                budget -= feeds[request].count
        self.prompt_tokens = chunk - budget
        return feeds

    def _admit(self, fail: Fail) -> None:
        requests = self.requests[:]  # another thread may add one
        self.running = [request for request in requests if not request.is_waiting]
        waiting = [request for request in requests if isinstance(request, SequenceRequest) and request.is_waiting]
        try:
            if waiting:
                self.model.check_files()
        except CheckpointError as error:  # the running requests would read the changed weights too
            for request in requests:
                fail(request, error)
            self.running = []
            return
        if waiting and self.prefixes:
            self.prefixes.check_model()
        while self._free_bytes() < 0 and len(self.running) > 1:
            self._release(self.running[-1])  # it waits, and later goes on from the tokens that it has
            waiting = []
        for request in waiting:
            if self.running and (self._reserved(request) > self._free_bytes() or len(self.running) >= self.max_running):
                break
            if self.prefixes and request.gain_by_waiting(self.prefixes) >= WORTH_WAITING:
                self._steps_to_review = 0
                continue
            try:
                request.start(self.prefixes)
                self.running = [*self.running, request]
            except Exception as error:
                fail(request, error)
        if self.prefixes:
            self.prefixes.budget = self._free_bytes()
            self.prefixes.evict()

    def _release(self, request: Request) -> None:
        self.running = [other for other in self.running if other is not request]
        if self.prefixes:
            self.prefixes.budget = self._free_bytes()
        request.close()

    def _free_bytes(self) -> float:
        return self.cache_bytes - sum(map(self._reserved, self.running))

    def _reserved(self, request: Request) -> int:
        tokens = min(request.stopping.max_length or 0, request.slots + RESERVED_TOKENS)
        return self.sizes.of(tokens) if self.sizes else 0


def _unread(request: Request) -> int:
    assert request.cache
    return request.slots - request.cache.length
