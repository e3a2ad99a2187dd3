"""The server's side of the engine: each order becomes a request, and its listener hears how that goes."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moezoo.engine.loop import Engine
from moezoo.engine.sequence import SequenceRequest
from moezoo.engine.sizes import Sizes
from moezoo.errors import RankError
from moezoo.server.matchers import Matchers
from moezoo.server.order import Listener, Order, Scored
from moezoo.server.scores import Chooser, scored


class Job:
    def __init__(self, model: Any, order: Order, listener: Listener, chooser: Chooser) -> None:
        self.order = order
        self.listener = listener
        self.chooser = chooser
        self._prompt_scores = [Scored(order.ids[0], None, [])] if order.scores_prompt else []
        self.request = SequenceRequest(
            model,
            order.ids,
            chooser.sampler,
            max(order.max_tokens, 1),
            order.end_tokens,
            streamer=self,
            use_mtp=model.mtp is not None,
            forks=order.forks,
            boundaries=order.boundaries,
            owner=order.owner,
            score=self._score if order.scores_prompt else None,
        )

    def put(self, tokens: Tensor) -> None:
        if not self.request.last_tokens:
            self.listener.begin(self.request.cached_tokens, self._prompt_scores)
        token = int(tokens)
        self.listener.put(token, self.chooser.chosen(token))

    def end(self, error: Exception | None) -> None:
        self.request.streamer = self.request.score = None  # which point back here
        self.listener.end(error)

    def _score(self, place: int, logits: Tensor, tokens: Tensor) -> None:
        self._prompt_scores[place:] = scored(logits, tokens, self.order.logprobs or 0)


@dataclass
class Capacity:
    cache_bytes: int  # for the states of running and finished sequences together
    running: int
    context: int  # tokens of a prompt and its reply


class Scheduler:
    def __init__(self, model: Any, matchers: Matchers, sizes: Sizes, capacity: Capacity) -> None:
        memory = capacity.cache_bytes / 2**30
        self.engine = Engine(model, cache_memory=memory, max_running=capacity.running, shortest_first=True)
        self.matchers = matchers
        self.capacity = capacity
        self.jobs: dict[int, Job] = {}  # the oldest first

    @property
    def running(self) -> list[Job]:
        return [job for job in list(self.jobs.values()) if job.request.cache]

    @property
    def prefixes(self) -> Any:
        return self.engine.scheduler.prefixes

    @property
    def prompt_tokens(self) -> int:
        return self.engine.scheduler.prompt_tokens

    @property
    def is_decoding(self) -> bool:
        return False in [request.is_reading_prompt for request in self.engine.scheduler.running]

    def submit(self, number: int, order: Order, listener: Listener) -> None:
        model = self.engine.model
        try:
            self.jobs[number] = Job(model, order, listener, Chooser(order, self.matchers, model.model.kernels))
        except Exception as error:
            if model.ranks and not isinstance(error, ValueError):
                raise RankError(f"this rank could not take a request that the others did: {error!r}") from error
            listener.end(error)
            return
        self.engine.scheduler.add(self.jobs[number].request)

    def cancel(self, number: int) -> None:
        """What it has read is kept, so a client that gave up and asks again goes on from there."""
        if number in self.jobs:
            self.jobs[number].request.cancel()
            self.engine.scheduler.retire(self.engine.fail)
            self.jobs.pop(number).end(None)

    def take_step(self, chunk: int) -> None:
        """Reads at most `chunk` tokens of prompts. A request that fails ends alone, with its own error."""
        self.engine.chunk = chunk
        failures = self.engine.try_step()
        for number in [number for number, job in self.jobs.items() if job.request.done]:
            job = self.jobs.pop(number)
            job.end(failures.get(job.request))
