"""The body of a tool call, in GLM's tags or in JSON."""

import ast
import json
import re
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from moezoo.text.schemas import Json, Schema, loads, loads_or_text, typed

NAME = re.compile(r"[\w.:/-]+")
ARGUMENT_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
# The shape of some calls has a letter for each tag, and between them a blank for white space or "t" for other text.
LETTERS = dict(zip(["<tool_call>", "</tool_call>", *ARGUMENT_TAGS], "CcKkVv", strict=True))
WHOLE_CALL = re.compile("Ct(K[t ]?k ?V[t ]?v ?)*c ?")  # with no tag in any value
NEXT_ARGUMENT = re.compile(" ?K[t ]?k ?V")
LAST_TAG = re.compile(" ?c")
# A value can end where another argument follows, or the call's end. That is none if a value then closes outside a call.
VALUE_END = re.compile("v(?= ?K[t ]?k ?V| ?c[^vC]*(C|$))")
LONGEST_LITERAL = 100_000  # Python's parser takes far more memory than its text


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Json]


class Mark(str):
    """A marker of the model's syntax, as opposed to text that spells one."""

    __slots__ = ()


class Malformed(NamedTuple):
    text: str


class JsonExtent:
    """Finds where an object or a list ends, as its text arrives."""

    SIGNIFICANT = re.compile(r"""[\\"'{}\[\]]""")

    def __init__(self) -> None:
        self.depth = 0
        self.quote = ""  # that opened the string in which the text now ends
        self._skip = 0  # characters that a backslash has escaped

    def feed(self, text: str) -> int | None:
        """How much of this text completes the value, if it does."""
        start = self._skip
        while found := self.SIGNIFICANT.search(text, start):
            character = found[0]
            start = found.end()
            if self.quote:
                start += character == "\\"
                self.quote = "" if character == self.quote else self.quote
            elif character in "\"'":
                self.quote = character
            elif character != "\\":
                self.depth += 1 if character in "{[" else -1
                if self.depth == 0:
                    return start
        self._skip = max(0, start - len(text))
        return None


def parameters_by_name(tools: Iterable[dict | Callable]) -> dict[str, Schema]:
    found = {}
    for tool in tools:
        if callable(tool):
            from transformers.utils import get_json_schema

            tool = get_json_schema(tool)
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or "name" not in function:
            raise ValueError(f"a tool must be a function, or a JSON schema with a name, not {tool!r}")
        found[function["name"]] = function.get("parameters") or function.get("input_schema") or {}
    return found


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


def json_calls(text: str) -> list[ToolCall]:
    """From one object with a name and arguments, or a list of them. Empty if any is malformed."""
    value = _json_or_literal(text)
    calls = []
    for call in value if isinstance(value, list) else [value]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not NAME.fullmatch(call["name"]):
            return []
        arguments = call.get("arguments", call.get("parameters"))
        if isinstance(arguments, str):
            arguments = loads_or_text(arguments or "{}")
        if not isinstance(arguments, dict | None):
            return []
        calls.append(ToolCall(call["name"], arguments or {}))
    return calls


def _json_or_literal(text: str) -> Json:
    """Models that were shown a call in Python's quotes sometimes answer in them."""
    try:
        return loads(text)
    except ValueError:
        if len(text) > LONGEST_LITERAL:
            return None
    try:
        with warnings.catch_warnings(action="ignore"):  # about unknown escapes
            return loads(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
