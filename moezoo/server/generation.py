"""A request's choices as they are generated: from tokens on the engine's thread to updates on the event loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from moezoo.server.log import Timing, cause_of, rate
from moezoo.server.matchers import MOST_OVERTIME, Compiled
from moezoo.server.metrics import Metrics
from moezoo.server.spec import Listener, Scored, SequenceSpec
from moezoo.text.reader import Piece
from moezoo.text.stream import ReplyStream


@dataclass
class Update:
    choice: "Choice"
    pieces: list[Piece] = field(default_factory=list)
    logprobs: list[Scored] = field(default_factory=list)
    finish_reason: str | None = None  # "stop", "length" or "tool_calls", in a choice's last update
    error: Exception | None = None


class Choice(Listener):
    def __init__(self, index: int, spec: SequenceSpec, stream: ReplyStream, metrics: Metrics, one_call: bool) -> None:
        self.index = index
        self.spec = spec
        self.stream = stream
        self.metrics = metrics
        self.one_call = one_call
        self.echo = ""  # text to put before the reply
        self.compiled: Compiled | None = None  # held, so that the engine's thread need not compile the grammar
        self.send: Callable[[Update], None] = lambda _: None
        self.cached_tokens = 0
        self.new_tokens = 0
        self.reasoning_tokens = 0
        self._calls = 0
        self._has_broken_call = False
        self.label = ""  # of its request, in the log
        self.outcome = "abandoned"  # until it has a finish reason, or has failed
        self.timing = Timing()

    def progress(self, cached_tokens: int, read_tokens: int) -> None:
        self.cached_tokens = cached_tokens
        self.timing.note_progress(self.label, cached_tokens, read_tokens, len(self.spec.ids))

    def begin(self, cached_tokens: int, prompt: list[Scored]) -> None:
        self.cached_tokens = cached_tokens
        self.timing.first_token = time.monotonic()
        self.metrics.first_token.observe(self.timing.first_token - self.timing.queued)
        self.metrics.prompt_tokens.inc(len(self.spec.ids))
        self.metrics.cached_tokens.inc(cached_tokens)
        if self.echo or prompt:
            self.send(Update(self, [Piece("content", self.echo)], prompt))
        if not self.spec.max_tokens:
            self._tell([], None, "length")

    def put(self, token: int, scored: Scored | None) -> None:
        if self.is_over:
            return
        if self.compiled and self.compiled.overtime > MOST_OVERTIME:  # the other ranks see this as a cancellation
            self._fail(ValueError("the schema is too slow to enforce beside other requests"))
            return
        self.new_tokens += 1
        self.timing.last_token = time.monotonic()
        self.reasoning_tokens += self.stream.reader.is_reasoning
        if token in self.spec.end_tokens:
            self._tell(self.stream.end(finished=True), scored, "stop")
        elif self.new_tokens == self.spec.max_tokens:
            self._tell(self.stream.put(token) + self.stream.end(finished=False), scored, "length")
        else:
            self._tell(self.stream.put(token), scored, None)

    def end(self, error: Exception | None) -> None:
        if error and not self.is_over:
            self._fail(error)
        self.is_over = True
        self.metrics.generated_tokens.inc(self.new_tokens)
        self.send = lambda _: None

    def _fail(self, error: Exception) -> None:
        self.outcome = f"failed: {cause_of(str(error))}"
        self.send(Update(self, error=error))
        self.is_over = True

    def _tell(self, pieces: list[Piece], scored: Scored | None, reason: str | None) -> None:
        calls = [place for place, piece in enumerate(pieces) if piece.kind == "tool_call"]
        self._calls += len(calls)
        if calls and self.one_call:
            pieces = pieces[: calls[0] + 1]
        if (calls and self.one_call) or self.stream.stops.found is not None:
            reason = "stop"
        self._has_broken_call |= any(piece.kind == "broken_call" for piece in pieces)
        if reason == "stop" and self._has_broken_call:  # the one reason for which clients distrust a call
            reason = "length"
        if reason == "stop" and self._calls:
            reason = "tool_calls"
        if reason:
            self.outcome = reason
            self.is_over = True
        if pieces or scored or reason:
            self.send(Update(self, pieces, [scored] if scored else [], reason))


class Usage(NamedTuple):
    prompt: int
    cached: int
    new: int
    reasoning: int


class Generation:
    def __init__(self, choices: list[Choice], per_prompt: int) -> None:
        self.choices = choices
        self.per_prompt = per_prompt
        self.updates: asyncio.Queue[list[Update] | None] = asyncio.Queue()  # None once it is abandoned

    def connect(self, streams: bool, label: str) -> None:
        """Call it on the event loop. Unless it streams, the loop wakes only when a choice ends."""
        loop = asyncio.get_running_loop()
        held: list[Update] = []
        updates = self.updates

        def send(update: Update) -> None:
            held.append(update)
            if (streams or update.finish_reason or update.error) and not loop.is_closed():
                loop.call_soon_threadsafe(updates.put_nowait, held[:])
                held.clear()

        for choice in self.choices:
            choice.send = send
            choice.label = label
            choice.stream.reader.streams_calls = streams

    def abandon(self) -> None:
        for choice in self.choices:
            choice.is_over = True
        self.updates.put_nowait(None)

    @property
    def usage(self) -> Usage:
        firsts = self.choices[:: self.per_prompt]
        return Usage(
            sum(len(choice.spec.ids) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(choice.new_tokens for choice in self.choices),
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def summary(self) -> str:
        """For the log."""
        usage = self.usage
        outcomes = ", ".join(dict.fromkeys(choice.outcome for choice in self.choices))
        prompt, reply = f"{usage.prompt:,} prompt tokens, {usage.cached:,} cached", f"{usage.new:,} new"
        if timings := [choice.timing for choice in self.choices if choice.timing.first_token]:
            first = min(timing.first_token for timing in timings)
            waited = first - timings[0].queued
            prompt += f", {rate(usage.prompt - usage.cached, waited)}, first token after {waited:.1f} s"
            if usage.new > len(timings):
                reply += f", {rate(usage.new - len(timings), max(timing.last_token for timing in timings) - first)}"
        return f"{outcomes}; {prompt}; {reply}"
