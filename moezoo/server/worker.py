"""The engine's thread: it takes orders from other threads, sizes each step by the clock, and tells the other ranks."""

import itertools
import threading
import time
from dataclasses import asdict, dataclass, field

from moezoo.engine.prompt import PREFILL_CHUNK
from moezoo.parallel.ranks import Ranks
from moezoo.server.order import Listener, Order
from moezoo.server.scheduler import Scheduler

PAUSE_SECONDS = 0.5  # that reading prompts may add between two tokens of a running reply
ALONE_SECONDS = 4.0  # of a step with nothing to decode: a new request or a cancellation waits as long
LEAST_CHUNK = 16
IDLE_SECONDS = 60  # between signs of life for the other ranks


class QueueFull(Exception):
    pass


@dataclass
class News:
    """All that a step depends on."""

    orders: list[tuple[int, Order]] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    chunk: int = LEAST_CHUNK
    stops: bool = False


class Worker:
    def __init__(self, scheduler: Scheduler, ranks: Ranks | None, most_waiting: int) -> None:
        self.scheduler = scheduler
        self.ranks = ranks
        self.most_waiting = most_waiting
        self.failure: BaseException | None = None
        self._listeners: dict[int, Listener] = {}  # of every order that has not ended
        self._inbox: list[tuple[int, Order]] = []
        self._numbers = itertools.count()
        self._changed = threading.Condition()
        self._stops = False
        self._prefill_speed = 2.0 * LEAST_CHUNK  # tokens a second, in the latest steps

    @property
    def waiting(self) -> int:
        return max(0, len(self._listeners) - len(self.scheduler.running))

    def submit(self, orders: list[tuple[Order, Listener]]) -> None:
        """All of them, or none."""
        with self._changed:
            if self._stops:
                raise QueueFull("the server is stopping")
            if len(self._listeners) + len(orders) > self.scheduler.capacity.running + self.most_waiting:
                raise QueueFull(f"the queue is full: at most {self.most_waiting} sequences wait (--max-waiting)")
            for order, listener in orders:
                number = next(self._numbers)
                self._listeners[number] = listener
                self._inbox.append((number, order))
            self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self._stops = True
            self._changed.notify()

    def run(self) -> None:
        """Until `stop`. Whatever ends it, no listener is left waiting."""
        try:
            while not (news := self._shared_news()).stops:
                self._step(news)
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.stop()
            for listener in self._listeners.values():
                listener.end(RuntimeError(f"the engine has stopped: {self.failure or 'the server is stopping'}"))

    def _step(self, news: News) -> None:
        scheduler = self.scheduler
        for number, order in news.orders:
            scheduler.submit(number, order, self._listeners.get(number) or Listener())
        for number in news.cancelled:
            scheduler.cancel(number)
        start = time.perf_counter()
        if scheduler.jobs:
            scheduler.take_step(news.chunk)
            if 2 * scheduler.prompt_tokens > news.chunk:  # a smaller pass says little about the speed
                self._prefill_speed = scheduler.prompt_tokens / (time.perf_counter() - start)
        if len(self._listeners) > len(scheduler.jobs):
            with self._changed:
                unended = {*scheduler.jobs, *(number for number, _ in self._inbox)}
                self._listeners = {number: own for number, own in self._listeners.items() if number in unended}

    def _shared_news(self) -> News:
        if self.ranks is None:
            return self._news()
        fields = self.ranks.broadcast(asdict(self._news()) if self.ranks.rank == 0 else None)
        return News(**fields | dict(orders=[(number, Order(**order)) for number, order in fields["orders"]]))

    def _news(self) -> News:
        with self._changed:
            if not (self._listeners or self._stops):
                self._changed.wait(IDLE_SECONDS)
            orders = self._inbox
            self._inbox = []
            cancelled = [number for number, listener in self._listeners.items() if listener.is_over]
        seconds = PAUSE_SECONDS if self.scheduler.is_decoding else ALONE_SECONDS
        chunk = min(max(int(seconds * self._prefill_speed), LEAST_CHUNK), PREFILL_CHUNK)
        return News(orders, cancelled, chunk, self._stops)
