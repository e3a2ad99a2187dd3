"""The engine's thread: it takes specs from other threads, sizes each step by the clock, and tells the other ranks."""

import itertools
import threading
import time
from base64 import b64decode, b64encode
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from moezoo.engine.prompt import PREFILL_CHUNK
from moezoo.parallel.ranks import Ranks
from moezoo.server.jobs import Jobs
from moezoo.server.spec import Listener, SequenceSpec
from moezoo.text.budget import ThinkingLimit

PAUSE_SECONDS = 0.5  # that reading prompts may add between two tokens of a running reply
ALONE_SECONDS = 4.0  # of a step with nothing to decode: a new request or a cancellation waits as long
LEAST_CHUNK = 16
IDLE_SECONDS = 60  # between signs of life for the other ranks


class QueueFull(Exception):
    pass


@dataclass
class StepInput:
    """All that a step depends on."""

    specs: list[tuple[int, SequenceSpec]] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    chunk: int = LEAST_CHUNK
    stops: bool = False

    def to_json(self) -> dict[str, Any]:
        """The choices of a request share its images' files, and each file is sent once."""
        files = {digest: data for _, spec in self.specs for digest, data in spec.files.items()}
        fields = asdict(self)
        for _, spec in fields["specs"]:
            spec["files"] = list(spec["files"])
        return fields | dict(files={digest: b64encode(data).decode() for digest, data in files.items()})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        files = {digest: b64decode(data) for digest, data in fields.pop("files").items()}
        for _, spec in fields["specs"]:
            spec["files"] = {digest: files[digest] for digest in spec["files"]}
            spec["thinking"] = spec["thinking"] and ThinkingLimit(**spec["thinking"])
        fields["specs"] = [(number, SequenceSpec(**spec)) for number, spec in fields["specs"]]
        return cls(**fields)


class Worker:
    def __init__(self, jobs: Jobs, ranks: Ranks | None, most_waiting: int) -> None:
        self.jobs = jobs
        self.ranks = ranks
        self.most_waiting = most_waiting
        self.failure: BaseException | None = None
        self._listeners: dict[int, Listener] = {}  # of every spec that has not ended
        self._inbox: list[tuple[int, SequenceSpec]] = []
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._stops = False
        self._prefill_speed = 2.0 * LEAST_CHUNK  # tokens a second, in the latest steps

    @property
    def waiting(self) -> int:
        return max(0, len(self._listeners) - len(self.jobs.running))

    def submit(self, specs: list[tuple[SequenceSpec, Listener]]) -> None:
        """All of them, or none."""
        with self._changed:
            if self._stops:
                raise QueueFull("the server is stopping")
            if len(self._listeners) + len(specs) > self.jobs.engine.scheduler.max_running + self.most_waiting:
                raise QueueFull(f"the queue is full: at most {self.most_waiting} sequences wait (--max-waiting)")
            for spec, listener in specs:
                number = next(self._numbers)
                self._listeners[number] = listener
                self._inbox.append((number, spec))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stops = True
            self._changed.notify()

    def run(self) -> None:
        """Until `stop`. Whatever ends it, no listener is left waiting."""
        try:
            while not (step := self._shared_input()).stops:
                self._step(step)
            self.jobs.keep_unfinished()
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.stop()
            for listener in self._listeners.values():
                listener.end(RuntimeError(f"the engine has stopped: {self.failure or 'the server is stopping'}"))

    def _step(self, step: StepInput) -> None:
        jobs = self.jobs
        for number, spec in step.specs:
            jobs.submit(number, spec, self._listeners.get(number) or Listener())
        for number in step.cancelled:
            jobs.cancel(number)
        start = time.perf_counter()
        if jobs.by_number:
            jobs.take_step(step.chunk)
            read = jobs.engine.scheduler.prompt_tokens
            if 2 * read > step.chunk:  # a smaller pass says little about the speed
                self._prefill_speed = read / (time.perf_counter() - start)
        if len(self._listeners) > len(jobs.by_number):
            with self._changed:
                unended = {*jobs.by_number, *(number for number, _ in self._inbox)}
                self._listeners = {number: own for number, own in self._listeners.items() if number in unended}

    def _shared_input(self) -> StepInput:
        if self.ranks is None:
            return self._next_input()
        return StepInput.from_json(self.ranks.broadcast(self._next_input().to_json() if self.ranks.rank == 0 else None))

    def _next_input(self) -> StepInput:
        with self._changed:
            if not (self._listeners or self._stops):
                self._changed.wait(IDLE_SECONDS)
            specs = self._inbox
            self._inbox = []
            cancelled = [number for number, listener in self._listeners.items() if listener.is_over]
        seconds = PAUSE_SECONDS if self.jobs.is_decoding else ALONE_SECONDS
        chunk = min(max(int(seconds * self._prefill_speed), LEAST_CHUNK), PREFILL_CHUNK)
        return StepInput(specs, cancelled, chunk, self._stops)
