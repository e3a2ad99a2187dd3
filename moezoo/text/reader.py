"""The grammar of replies: a machine that takes text and markers, and gives reasoning, content and calls.

Text is kept in lists and joined once, so the time is linear in the length of the reply.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from moezoo.text.calls import ARGUMENT_TAGS, JsonExtent, Malformed, Mark, TaggedCalls, ToolCall, json_calls
from moezoo.text.schemas import Schema, loads_or_text

THINKING = "<think>", "</think>"
CALL_OPENERS = "<tool_call>", "<|tool_call|>"
CALL_MARKERS = *CALL_OPENERS, "</tool_call>", *ARGUMENT_TAGS
TURN_ENDS = "<|user|>", "<|observation|>", "<|endoftext|>", "<|im_end|>", "<|end_of_text|>"
HARMONY_ENDS = "<|call|>", "<|return|>", "<|endoftext|>"
HARMONY_MARKERS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", *HARMONY_ENDS
MALFORMED = "a tool call is malformed or was cut off"


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Piece(NamedTuple):
    kind: str  # "reasoning", "content" or "tool_call"
    value: str | ToolCall


class Scanner:
    """Cuts text into plain runs and marks. It holds back what may begin a marker."""

    def __init__(self, markers: Collection[str]) -> None:
        self._markers = markers
        self._pattern = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._held = ""

    def feed(self, text: str, final: bool = False) -> list[str]:
        *parts, last = self._pattern.split(self._held + text)
        start = last.rfind("<")
        undecided = not final and start >= 0 and any(marker.startswith(last[start:]) for marker in self._markers)
        self._held = last[start:] if undecided else ""
        parts.append(last[:start] if undecided else last)
        return [Mark(part) if index % 2 else part for index, part in enumerate(parts) if part]


class Reader:
    """For a reply that is all content. With `trims`, the white space around reasoning and content is dropped."""

    def __init__(self, parameters: dict[str, Schema], trims: bool = True) -> None:
        self.parameters = parameters
        self.trims = trims
        self.problems: list[str] = []
        self.is_reasoning = False
        self._pieces: list[Piece] = []
        self._said: dict[str, list[str]] = {"reasoning": [], "content": []}
        self._spaces: dict[str, list[str]] = {"reasoning": [], "content": []}  # they wait for more text
        self._calls: list[ToolCall] = []

    @property
    def reply(self) -> Reply:
        return Reply("".join(self._said["reasoning"]), "".join(self._said["content"]), list(self._calls))

    def read(self, part: str) -> None:
        """A run of text, or a `Mark`."""
        self._say("content", part)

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

    def _say(self, kind: str, text: str) -> None:
        if self.trims and not self._said[kind]:
            text = text.lstrip()
        words = text.rstrip() if self.trims else text
        if words:
            said = "".join([*self._spaces[kind], words]) if self._said[kind] else str(words)
            self._spaces[kind] = []
            self._said[kind].append(said)
            self._pieces.append(Piece(kind, said))
        if len(words) < len(text):
            self._spaces[kind].append(text[len(words) :])

    def _call(self, call: ToolCall) -> None:
        self._calls.append(call)
        self._pieces.append(Piece("tool_call", call))

    def _keep_as_content(self, text: str, problem: str) -> None:
        self.problems.append(f"{problem}; its text is kept as content")
        self._say("content", text)

    def _answer_with_the_reasoning(self) -> None:
        """The turn ended inside the reasoning, so the model meant that as its answer."""
        if not self._said["content"] and not self._calls:
            self._say("content", "".join(self._said["reasoning"]))


class TagReader(Reader):
    """<think>, and calls in GLM's tags, as JSON in <tool_call>, or as a JSON list after <|tool_call|>.

    With `verbatim`, no marker counts once the content has begun: it is JSON, whose strings may hold anything.
    """

    def __init__(self, parameters: dict[str, Schema], is_reasoning: bool = False, verbatim: bool = False) -> None:
        super().__init__(parameters)
        self.is_reasoning = is_reasoning
        self.verbatim = verbatim
        self._state = "text"  # or, inside a call: opened, tags, value, json, after json
        self._held: list[str] = []  # a call means nothing until it is whole
        self._tags: set[str] = set()  # that have come since the opener of what is held
        self._unread = ""
        self._extent = JsonExtent()
        self._trial: TagReader | None = None  # reads on from a call that was opened inside the reasoning
        self._tried: list[str] = []

    @property
    def _is_quoting(self) -> bool:
        """Whether a marker here is part of an argument."""
        return self._state == "value" or (self._state == "json" and bool(self._extent.quote))

    def read(self, part: str) -> None:
        self._unread = part
        while part := self._unread:  # a call in JSON may end in the middle of a part
            self._unread = ""
            self._read_part(part)

    def _read_part(self, part: str) -> None:
        inner = self._trial or self
        is_marker = isinstance(part, Mark) and not inner._is_quoting
        if is_marker and part in TURN_ENDS and not self.verbatim:
            self.end(finished=True)
        elif self._trial and is_marker and part == "</think>":
            self._judge_trial(closed=True)
            self.is_reasoning = False
        elif self._trial:
            self._tried.append(part)
            self._trial.read(part)
        elif self._state == "text":
            self._read_text(part)
        elif self._state in ("tags", "value"):
            self._read_tags(part)
        elif self._state == "json":
            self._read_json(part, is_marker)
        else:
            self._choose_syntax(part)

    def end(self, finished: bool) -> None:
        if self._trial:
            self._judge_trial(closed=False)
        if self._state in ("tags", "value"):
            self._read_calls(TaggedCalls(self._held, self.parameters))
        if self._state not in ("text", "after json"):
            self._give_up_call()
        if finished and self.is_reasoning:
            self._answer_with_the_reasoning()
        self._state = "text"
        self.is_reasoning = False

    def _read_text(self, part: str) -> None:
        is_marker = isinstance(part, Mark) and not (self.verbatim and self._said["content"])
        if is_marker and part in THINKING:
            self.is_reasoning = part == "<think>"
        elif is_marker and part in CALL_OPENERS and not self.is_reasoning:
            self._state = "opened"
            self._held = [part]
        elif is_marker and part in CALL_OPENERS and not self.verbatim:
            self._trial = TagReader(self.parameters)
            self._tried = []
            self._read_part(part)
        else:
            self._say("reasoning" if self.is_reasoning else "content", part)

    def _judge_trial(self, closed: bool) -> None:
        """Calls are real if they end the reasoning. If the model went on thinking, it only quoted them."""
        trial = self._trial
        assert trial is not None
        self._trial = None
        trial.end(finished=False)
        if not trial._calls or (closed and trial._said["content"]):
            self._say("reasoning", "".join(self._tried))
            return
        self.is_reasoning = False
        self.problems += trial.problems
        for kind, value in trial.take():
            if isinstance(value, ToolCall):
                self._call(value)
            else:
                self._say(kind, value)

    def _choose_syntax(self, part: str) -> None:
        """After an opener, or after a call in JSON that no closer has followed yet."""
        if part.isspace():
            self._held.append(part)
        elif part.lstrip()[0] in "{[":
            self._state = "json"
            self._extent = JsonExtent()
            self._read_json(part, is_marker=False)
        elif self._state == "opened":
            self._state = "tags"
            self._tags = set()
            self._read_tags(part)
        else:
            self._state = "text"
            if not (isinstance(part, Mark) and part == "</tool_call>"):
                self._say("content", "".join(self._held))
                self._read_text(part)

    def _read_tags(self, part: str) -> None:
        """A call with arguments is certain only when another opens or the turn ends: a value may quote its end."""
        marker = part if isinstance(part, Mark) else ""
        if marker == "<tool_call>" and marker not in self._tags:
            calls = TaggedCalls(self._held, self.parameters)
            if calls.is_one_plain_call:
                self._read_calls(calls)
                self._read_text(part)
                return
        self._held.append(part)
        self._tags.add(marker)
        if marker in ("<arg_value>", "</arg_value>"):
            self._state = "value" if marker == "<arg_value>" else "tags"
        elif marker == "</tool_call>" and "<arg_value>" not in self._tags:
            self._read_calls(TaggedCalls(self._held, self.parameters))

    def _read_calls(self, calls: TaggedCalls) -> None:
        self._state = "text"
        for found in calls:
            if isinstance(found, ToolCall):
                self._call(found)
            elif isinstance(found, Malformed):
                self._keep_as_content(found.text, MALFORMED)
            elif isinstance(found, Mark) and found in THINKING:
                self.is_reasoning = found == "<think>"
            else:
                self._say("reasoning" if self.is_reasoning else "content", found)

    def _read_json(self, part: str, is_marker: bool) -> None:
        length = None if is_marker else self._extent.feed(part)
        self._held.append(part[:length])
        if is_marker:
            self._give_up_call()
        if length is None:
            return
        calls = json_calls("".join(held for held in self._held if not isinstance(held, Mark)))
        for call in calls:
            self._call(call)
        if calls:
            self._state = "after json"
            self._held = []
        else:
            self._give_up_call()
        self._unread = part[length:]

    def _give_up_call(self) -> None:
        self._keep_as_content("".join(self._held), MALFORMED)
        self._state = "text"


class HarmonyReader(Reader):
    """GPT-OSS's messages, each with a header that names a channel and perhaps a tool. It starts in a header."""

    def __init__(self, parameters: dict[str, Schema], verbatim: bool = False) -> None:
        super().__init__(parameters)
        self.verbatim = verbatim
        self._in_header = True
        self._held: list[str] = []  # of a header or a call
        self._recipient = ""

    def read(self, part: str) -> None:
        in_answer = self.verbatim and not self._in_header and not self.is_reasoning
        marker = part if isinstance(part, Mark) and part in HARMONY_MARKERS and not in_answer else ""
        if marker in HARMONY_ENDS:
            self.end(finished=True)
        elif self._in_header and marker == "<|message|>":
            self._open_message()
        elif marker == "<|end|>" or (not self._in_header and marker in ("<|start|>", "<|channel|>")):
            self.end(finished=False)
            self._held = [marker] if marker == "<|channel|>" else []
        elif self._in_header or self._recipient:
            self._held.append(part)
        else:
            self._say("reasoning" if self.is_reasoning else "content", part)

    def end(self, finished: bool) -> None:
        held = "".join(self._held)
        if self._in_header:
            if text := re.sub(r"<\|\w+\|>(assistant|analysis|commentary|final)?", "", held).strip():
                self._keep_as_content(text, "a harmony header has no message")
        elif self._recipient:
            self._call_with(held)
        else:
            self._spaces["reasoning" if self.is_reasoning else "content"] = ["\n"]  # between a channel's messages
        if finished and self.is_reasoning:
            self._answer_with_the_reasoning()
        self._held = []
        self._in_header = True
        self.is_reasoning = False

    def _open_message(self) -> None:
        header = "".join(self._held)
        channel = (re.findall(r"<\|channel\|>\s*([^\s<]*)", header) or [""])[-1]
        recipient = re.search(r"\bto=([^\s<]+)", header)
        if channel not in ("analysis", "commentary", "final"):
            self.problems.append(f"the reply has a malformed harmony channel {channel!r}")
        self._recipient = recipient[1].removeprefix("functions.") if recipient and recipient[1] != "all" else ""
        # Commentary is meant for the user. A channel that nobody knows is not shown as the answer.
        self.is_reasoning = channel not in ("commentary", "") and not channel.startswith("final")
        self._in_header = False
        self._held = []

    def _call_with(self, body: str) -> None:
        arguments = loads_or_text(body.strip() or "{}")
        if self._recipient == "python" and not isinstance(arguments, dict):  # the built-in tool takes bare code
            arguments = {"code": body}
        if isinstance(arguments, dict):
            self._call(ToolCall(self._recipient, arguments))
        else:
            self._keep_as_content(body, f"the arguments for {self._recipient} are not a JSON object")
