"""Splits the text of a reply into reasoning, content and tool calls, whole or as it streams.

A reply that starts as harmony does is read as GPT-OSS's channels, and any other by its tags. It must be decoded with
its special tokens.
"""

import warnings
from collections.abc import Callable, Sequence

from moezoo.text.calls import ToolCall, parameters_by_name
from moezoo.text.reader import (
    CALL_MARKERS,
    HARMONY_MARKERS,
    THINKING,
    TURN_ENDS,
    HarmonyReader,
    Piece,
    Reader,
    Reply,
    Scanner,
    TagReader,
)

__all__ = ["Piece", "Reply", "ReplyParser", "ToolCall", "parse_reply"]

HARMONY_STARTS = "<|channel|>", "<|start|>", "to=functions."


class ReplyParser:
    """`prompt` matters because a template may open the reasoning itself. `tools` gives the arguments' types."""

    def __init__(self, *, prompt: str = "", tools: Sequence[dict | Callable] | None = None) -> None:
        self._parameters = parameters_by_name(tools or ())
        self._reader: Reader = TagReader(self._parameters, is_reasoning=prompt.rstrip().endswith("<think>"))
        self._scanner = Scanner((*THINKING, *CALL_MARKERS, *TURN_ENDS))
        self._start: str | None = None if self._reader.is_reasoning else ""  # held until it shows the grammar
        if "<|start|>assistant" in prompt and prompt.endswith(("assistant", "<|message|>")):
            self._use_harmony()
            self._read(prompt.rpartition("<|start|>assistant")[2], final=False)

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
        self._reader.end(finished=False)
        return self._take()

    def _read(self, text: str, final: bool) -> None:
        if self._start is not None:
            text = self._start = (self._start + text).lstrip()
            if text.startswith(HARMONY_STARTS):
                self._use_harmony()
            elif not final and any(start.startswith(text) for start in HARMONY_STARTS):
                return
            self._start = None
        for part in self._scanner.feed(text, final):
            self._reader.read(part)

    def _use_harmony(self) -> None:
        self._reader = HarmonyReader(self._parameters)
        self._scanner = Scanner(HARMONY_MARKERS)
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
