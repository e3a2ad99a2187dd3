"""Splits the text of a reply into reasoning, content and tool calls, whole or as it streams.

There is no template here, so a reply that starts as only one dialect's does is read as that one's, and any other by the
tags of all the rest. It must be decoded with its special tokens.
"""

import warnings
from collections.abc import Callable, Sequence

from moezoo.text.calls import Mark, ToolCall, parameters_by_name
from moezoo.text.dialects import DIALECTS, Dialect
from moezoo.text.dialects.tags import TagReader
from moezoo.text.reader import Piece, Reader, Reply, Scanner

__all__ = ["Piece", "Reply", "ReplyParser", "ToolCall", "parse_reply"]


class ReplyParser:
    """`prompt` matters because a template may open the reasoning itself. `tools` gives the arguments' types."""

    def __init__(self, *, prompt: str = "", tools: Sequence[dict | Callable] | None = None) -> None:
        self._parameters = parameters_by_name(tools or ())
        dialects = list(reversed(DIALECTS.values()))
        tagged = [dialect for dialect in dialects if not dialect.starts]
        markers = {tag for dialect in tagged for tag in dialect.thinking + dialect.call_markers() + dialect.ends}
        self._reader: Reader = TagReader(self._parameters, markers, tagged)
        self._reader.is_reasoning = any(prompt.rstrip().endswith(dialect.thinking[0]) for dialect in tagged)
        self._scanner = Scanner(markers)
        self._ordinary = {end for dialect in tagged if dialect.ends_are_ordinary for end in dialect.ends}
        self._last: list[str] = []  # such ends, which are text if more follows
        self._starts = {start: dialect for dialect in DIALECTS.values() for start in dialect.starts}
        self._start: str | None = None if self._reader.is_reasoning else ""  # held until it shows the dialect
        for dialect in dialects:
            if (begun := dialect.begun_reply(prompt)) is not None:
                self._use(dialect)
                self._read(begun, final=False)
                break

    @property
    def reply(self) -> Reply:
        """All that is certain so far."""
        return self._reader.reply

    def feed(self, text: str) -> list[Piece]:
        """Returns what has become certain. However the text is cut up, the pieces add up to the same reply."""
        self._read(text, final=False)
        return self._take()

    def finish(self) -> list[Piece]:
        self._read("", final=True)
        if self._last:
            self._reader.read(self._last[0])
        self._last = []
        self._reader.end(finished=False)
        return self._take()

    def _read(self, text: str, final: bool) -> None:
        if self._start is not None:
            text = self._start = (self._start + text).lstrip()
            if dialect := next((own for start, own in self._starts.items() if text.startswith(start)), None):
                self._use(dialect)
            elif not final and any(start.startswith(text) for start in self._starts):
                return
            self._start = None
        for part in self._scanner.feed(text, final):
            if isinstance(part, Mark) and part in self._ordinary:
                self._last.append(part)
                continue
            if self._last:
                self._reader.read("".join(map(str, self._last)))
                self._last = []
            self._reader.read(part)

    def _use(self, dialect: type[Dialect]) -> None:
        self._reader = dialect("", ()).reader(self._parameters, prompt="")
        self._scanner = Scanner(self._reader.markers)
        self._start = None

    def _take(self) -> list[Piece]:
        while self._reader.problems:
            warnings.warn(self._reader.problems.pop(0), stacklevel=3)
        return self._reader.take()


def parse_reply(text: str, *, prompt: str = "", tools: Sequence[dict | Callable] | None = None) -> Reply:
    parser = ReplyParser(prompt=prompt, tools=tools)
    parser.feed(text)
    parser.finish()
    return parser.reply
