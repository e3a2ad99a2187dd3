"""The body of a tool call, in GLM's tags or in JSON."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from moezoo.text.schemas import Json, Schema, loads, loads_or_text, typed

NAME = re.compile(r"[\w.:/-]+")
ARGUMENT_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
LONGEST_LITERAL = 100_000  # Python's parser takes far more memory than its text


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Json]


class Mark(str):
    """A marker of the model's syntax, as opposed to text that spells one."""

    __slots__ = ()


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


def tagged_call(parts: Sequence[str], parameters: dict[str, Schema]) -> ToolCall | None:
    """`parts` are the texts and marks between <tool_call> and </tool_call>. None if they are malformed."""
    marks = []
    runs: list[list[str]] = [[]]
    for part in parts:
        if isinstance(part, Mark):
            marks.append(part)
            runs.append([])
        else:
            runs[-1].append(part)
    name, *texts = map("".join, runs)
    name = name.strip()
    if not NAME.fullmatch(name) or marks != ARGUMENT_TAGS * (len(marks) // 4) or "".join(texts[1::2]).strip():
        return None
    pairs = zip(map(str.strip, texts[0::4]), texts[2::4], strict=True)
    return ToolCall(name, {key: typed(text, key, parameters.get(name, {})) for key, text in pairs})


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
