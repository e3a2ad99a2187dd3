"""GLM's calls: a name in <tool_call>, and then each argument in <arg_key> and <arg_value>."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from moezoo.text.calls import NAME, Mark, ToolCall
from moezoo.text.dialects.arguments import FREE_KEY, Arguments
from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.hermes import JsonCallReader
from moezoo.text.dialects.tags import MALFORMED, CallReader, TagReader
from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.partial import BareArguments
from moezoo.text.schemas import Schema, typed

ARGUMENT_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
# The shape of some calls has a letter for each tag, and between them a blank for white space or "t" for other text.
LETTERS = dict(zip(["<tool_call>", "</tool_call>", *ARGUMENT_TAGS], "CcKkVv", strict=True))
WHOLE_CALL = re.compile("Ct(K[t ]?k ?V[t ]?v ?)*c ?")  # with no tag in any value
NEXT_ARGUMENT = re.compile(" ?K[t ]?k ?V")
LAST_TAG = re.compile(" ?c")
# A value can end where another argument follows, or the call's end. That is none if a value then closes outside a call.
VALUE_END = re.compile("v(?= ?K[t ]?k ?V| ?c[^vC]*(C|$))")


class TaggedCallReader(CallReader):
    """A call with arguments is certain only when another opens or the turn ends: a value may quote its end."""

    markers = "</tool_call>", *ARGUMENT_TAGS

    def __init__(self, reader: TagReader, held: list[str]) -> None:
        super().__init__(reader, held)
        self._tags: set[str] = set()  # that have come since the opener
        self._partial = _PartialCall(reader) if reader.streams_calls else None

    def read(self, part: str) -> str:
        marker = part if isinstance(part, Mark) else ""
        if marker == "<tool_call>" and marker not in self._tags and TaggedCalls(self.held, {}).is_one_plain_call:
            self.end()
            return part
        self.held.append(part)
        self._tags.add(marker)
        if self._partial and not self._partial.read(part, marker):
            self._partial = None
        if marker in ("<arg_value>", "</arg_value>"):
            self.is_quoting = marker == "<arg_value>"
        elif marker == "</tool_call>" and "<arg_value>" not in self._tags:
            self.end()
        return ""

    def end(self) -> None:
        self.is_over = True
        reader = self.reader
        for found in TaggedCalls(self.held, reader.parameters):
            if isinstance(found, ToolCall):
                reader.add_call(found)
            elif isinstance(found, Malformed):
                reader.keep_as_content(found.text, MALFORMED)
            elif isinstance(found, Mark) and found in reader.thinking:
                reader.is_reasoning = reader.thinking[found]
            else:
                reader.say("reasoning" if reader.is_reasoning else "content", found)


class _PartialCall:
    """Streams a call for as long as its tags come in their plain order."""

    def __init__(self, reader: TagReader) -> None:
        self.reader = reader
        self._arguments: BareArguments | None = None
        self._tags = 0  # that have come
        self._runs: list[str] = []  # since the last one
        self._key = ""
        self._last: tuple[str, str] | None = None  # an argument, whose end is certain once the next value opens

    def read(self, part: str, marker: str) -> bool:
        """False once the rest must wait for the call's end."""
        if marker not in LETTERS:
            self._runs.append(part)
            if self._arguments and ARGUMENT_TAGS[self._tags % 4] == "</arg_value>":
                self._arguments.add(part)
            return True
        text = "".join(self._runs)
        if marker != ARGUMENT_TAGS[self._tags % 4]:
            return False
        self._runs = []
        self._tags += 1
        if self._arguments is None:
            self._arguments = BareArguments(self.reader, text.strip()) if NAME.fullmatch(text.strip()) else None
            return self._arguments is not None
        if marker == "</arg_key>":
            self._key = text.strip()
        elif marker == "</arg_value>":
            self._last = text, self._key
        elif text.strip():
            return False
        elif marker == "<arg_value>":
            if self._last:
                self._arguments.close(typed(*self._last, self._arguments.parameters))
            self._arguments.open(self._key)
        return True


class Glm(Dialect):
    name = "glm"
    sign = "<arg_key>"
    openers = ("<tool_call>",)
    call_readers = JsonCallReader, TaggedCallReader
    ends = "<|user|>", "<|observation|>", "<|endoftext|>"

    def calls_grammar(self, grammar: Grammar) -> str:
        ways = [
            f"{literal(name)} NEWLINE? {_TaggedArguments(grammar, name).expression()}" for name in grammar.functions
        ]
        call = f"{grammar.rule(either(ways))} {grammar.mark('</tool_call>')}"
        return grammar.several(call, f"NEWLINE? {grammar.mark('<tool_call>')}")


class Malformed(NamedTuple):
    text: str


class TaggedCalls:
    """GLM's calls, from the first <tool_call> on. GLM escapes nothing, so a value may hold the call's own tags.

    A tag ends a value only where the syntax can go on from it, and not inside an argument that the value quotes whole.
    """

    def __init__(self, parts: Sequence[str], parameters: dict[str, Schema]) -> None:
        self.parameters = parameters
        self.parts: list[str] = []  # marks, and the runs of text between them
        for is_mark, group in groupby(parts, lambda part: isinstance(part, Mark)):
            run = list(group)
            self.parts += run if is_mark else ["".join(run)]
        self.shape = "".join(
            LETTERS.get(part, "m") if isinstance(part, Mark) else "t" if part.strip() else " " for part in self.parts
        )
        self._ends = [found.start() for found in VALUE_END.finditer(self.shape)]
        self._closers: dict[int, int] = {}  # for each opening of a value, if they are paired like brackets
        opened = []
        for found in re.finditer("k ?V|v", self.shape):
            if found[0] != "v":
                opened.append(found.end())
            elif opened:
                self._closers[opened.pop()] = found.start()

    @property
    def is_one_plain_call(self) -> bool:
        return bool(WHOLE_CALL.fullmatch(self.shape))

    def __iter__(self) -> Iterator[ToolCall | Malformed | str]:
        """The calls, and the text and marks between them."""
        start = 0
        while start < len(self.parts):
            if self.shape[start] != "C":
                yield self.parts[start]
                start += 1
                continue
            call, stop = self._call_at(start)
            yield call or Malformed("".join(self.parts[start:stop]))
            start = stop

    def _call_at(self, start: int) -> tuple[ToolCall | None, int]:
        """And where it stops, even if it is malformed."""
        parts, shape = self.parts, self.shape
        place = start + 2
        if not (shape.startswith("Ct", start) and NAME.fullmatch(name := parts[start + 1].strip())):
            return None, shape.find("c", start) + 1 or len(shape)
        spans = []
        while found := NEXT_ARGUMENT.match(shape, place):
            if (end := self._end_of_value(found.end())) is None:
                return None, len(shape)
            key = "".join(parts[shape.index("K", place) + 1 : shape.index("k", place)]).strip()
            spans.append((key, "".join(parts[found.end() : end])))
            place = end + 1
        if not (last := LAST_TAG.match(shape, place)):
            return None, shape.find("c", place) + 1 or len(shape)
        parameters = self.parameters.get(name, {})
        return ToolCall(name, {key: typed(text, key, parameters) for key, text in spans}), last.end()

    def _end_of_value(self, start: int) -> int | None:
        if start not in self._closers and not self.shape.endswith(("c", "c ")):  # cut off, perhaps after a quoted call
            return None
        index = bisect_left(self._ends, self._closers.get(start, start))
        return self._ends[index] if index < len(self._ends) else None


class _TaggedArguments(Arguments):
    def argument(self, key: str | None, values: list[str]) -> str:
        mark = self.grammar.mark
        written = FREE_KEY if key is None else literal(key)
        opening = f"{mark('<arg_key>')} {written} {mark('</arg_key>')} NEWLINE? {mark('<arg_value>')}"
        return self.grammar.rule(f"{opening} {either(values)} NEWLINE?")

    def string(self, pattern: str | None) -> str:
        return self.grammar.text_until("</arg_value>", pattern)

    def other(self, expression: str) -> str:
        return f"{expression} {self.grammar.mark('</arg_value>')}"
