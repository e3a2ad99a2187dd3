"""The base of every dialect's reader, which takes text and markers, and gives reasoning, content and calls.

Text is kept in lists and joined once, so the time is linear in the length of the reply.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from moezoo.text.calls import Mark, ToolCall
from moezoo.text.schemas import Schema

Continued = Literal["reasoning", "content"] | None  # the text that a prompt ends in, and its reply goes on with


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Piece(NamedTuple):
    """A reader that streams calls also gives a "call_start" with a name, and then "arguments" with runs of JSON.

    The whole call follows those as a "tool_call", or else a "broken_call" says that it will never be whole.
    """

    kind: str  # "reasoning", "content" or "tool_call"
    value: str | ToolCall


class Scanner:
    """Cuts text into plain runs and marks. It holds back what may begin a marker."""

    def __init__(self, markers: Collection[str]) -> None:
        self._prefixes = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)
        longest_first = sorted(markers, key=len, reverse=True)  # one may begin with another
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._held = ""

    def feed(self, text: str, final: bool = False) -> list[str]:
        *parts, last = self._pattern.split(self._held + text)
        places = () if final else range(max(0, len(last) - self._longest), len(last))
        start = next((place for place in places if last[place:] in self._prefixes), len(last))
        self._held = last[start:]
        parts.append(last[:start])
        return [Mark(part) if index % 2 else part for index, part in enumerate(parts) if part]


class Reader:
    """For a reply that is all content. With `trims`, the white space around reasoning and content is dropped."""

    def __init__(self, parameters: dict[str, Schema], markers: Collection[str] = (), trims: bool = True) -> None:
        self.markers = markers  # each of these reaches `read` as a `Mark`
        self.parameters = parameters
        self.trims = trims
        self.problems: list[str] = []
        self.is_reasoning = False
        self.streams_calls = False
        self._begun: list[str] = []  # the name of the call that is being streamed, and its arguments so far
        self._pieces: list[Piece] = []
        self._said: dict[str, list[str]] = {"reasoning": [], "content": []}
        self._spaces: dict[str, list[str]] = {"reasoning": [], "content": []}  # they wait for more text
        self._calls: list[ToolCall] = []

    @property
    def reply(self) -> Reply:
        return Reply("".join(self._said["reasoning"]), "".join(self._said["content"]), list(self._calls))

    @property
    def is_thinking(self) -> bool:
        """Whether it is in the reasoning, and not in a call that was opened there."""
        return self.is_reasoning

    @property
    def is_in_call(self) -> bool:
        return bool(self._begun)

    def read(self, part: str) -> None:
        """A run of text, or a `Mark`."""
        self.say("content", part)

    def resume(self, kind: str) -> None:
        """The prompt ends inside text of this kind, so the white space that starts the reply belongs to that text."""
        self._said[kind].append("")

    def end(self, finished: bool) -> None:
        """`finished` says that the model ended its turn, and was not cut off."""

    def take(self) -> list[Piece]:
        """What has become certain since the last call."""
        pieces = self._pieces
        self._pieces = []
        return pieces

    def say(self, kind: str, text: str) -> None:
        if self.trims and not self._said[kind]:
            text = text.lstrip()
        words = text.rstrip() if self.trims else text
        if words:
            self.break_call()
            said = "".join([*self._spaces[kind], words]) if self._said[kind] else str(words)
            self._spaces[kind] = []
            self._said[kind].append(said)
            self._pieces.append(Piece(kind, said))
        if len(words) < len(text):
            self._spaces[kind].append(text[len(words) :])

    def begin_call(self, name: str) -> None:
        self.break_call()
        self._begun = [name]
        self._pieces.append(Piece("call_start", name))

    def add_arguments(self, text: str) -> None:
        if not (self._begun and text):
            return
        self._begun.append(text)
        if self._pieces and self._pieces[-1].kind == "arguments":
            text = f"{self._pieces.pop().value}{text}"
        self._pieces.append(Piece("arguments", text))

    def break_call(self) -> None:
        if self._begun:
            self._pieces.append(Piece("broken_call", self._begun[0]))
            self._begun = []

    def add_call(self, call: ToolCall) -> None:
        if self.streams_calls:
            arguments, sent = json.dumps(call.arguments, ensure_ascii=False), "".join(self._begun[1:])
            if self._begun[:1] != [call.name] or not arguments.startswith(sent):
                self.begin_call(call.name)
                sent = ""
            self.add_arguments(arguments[len(sent) :])
            self._begun = []
        self._calls.append(call)
        self._pieces.append(Piece("tool_call", call))

    def keep_as_content(self, text: str, problem: str) -> None:
        self.problems.append(f"{problem}; its text is kept as content")
        self.say("content", text)

    def _answer_with_the_reasoning(self) -> None:
        """The turn ended inside the reasoning, so the model meant that as its answer."""
        if not self._said["content"] and not self._calls:
            self.say("content", "".join(self._said["reasoning"]))
