"""Calls as JSON in <tool_call>, which Hermes introduced and Falcon-H1, Qwen3 and Granite 4 write."""

import ast
import json
import re
import warnings

from moezoo.text.calls import NAME, Mark, ToolCall
from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.tags import CallReader, TagReader
from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.partial import JsonCalls
from moezoo.text.schemas import Json, Schema, loads, loads_or_text

LONGEST_LITERAL = 100_000  # Python's parser takes far more memory than its text


class JsonCallReader(CallReader):
    """An object with a name and arguments, or a list of them. The closing tag may be missing."""

    markers = ("</tool_call>",)

    def __init__(self, reader: TagReader, held: list[str]) -> None:
        super().__init__(reader, held)
        self._extent: JsonExtent | None = None  # None between values
        self._partial = JsonCalls()
        self._given = 0  # of the calls in a list that has not ended

    @staticmethod
    def begins(part: str) -> bool:
        return part.startswith(("{", "["))

    def read(self, part: str) -> str:
        if self._extent is None:
            if part.isspace():
                self.held.append(part)
                return ""
            if isinstance(part, Mark) and part == "</tool_call>":
                self.is_over = True
                return ""
            if not self.begins(part.lstrip()):
                self.reader.say("content", "".join(self.held))
                self.is_over = True
                return part
            self._extent, self._partial, self._given = JsonExtent(), JsonCalls(), 0
        elif isinstance(part, Mark) and not self.is_quoting:
            self.held.append(part)
            self.give_up()
            return ""
        return self._read_value(part, self._extent)

    def _read_value(self, part: str, extent: "JsonExtent") -> str:
        length = extent.feed(part)
        self.is_quoting = bool(extent.quote)
        self.held.append(part[:length])
        if self.reader.streams_calls:
            self._stream(part[:length])
        if length is None:
            return ""
        calls = json_calls("".join(held for held in self.held if not isinstance(held, Mark)))
        if not calls:
            self.give_up()
            return part[length:]
        for call in calls[self._given :]:
            self.reader.add_call(call)
        self._extent = None
        self.held = []
        return part[length:]

    def _stream(self, text: str) -> None:
        for whole in self._partial.feed(text, self.reader):
            for call in json_calls(whole):
                self.reader.add_call(call)
                self._given += 1

    def end(self) -> None:
        if self._extent:
            self.give_up()


class Hermes(Dialect):
    name = "hermes"
    sign = "<tool_call>"
    openers = ("<tool_call>",)
    call_readers = (JsonCallReader,)
    ends = ("<|im_end|>",)

    def written_calls(self, calls: list[Schema]) -> str:
        return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)

    def calls_grammar(self, grammar: Grammar) -> str:
        call = f"NEWLINE? {json_call_grammar(grammar)} NEWLINE? {grammar.mark('</tool_call>')}"
        return grammar.several(call, f"NEWLINE? {grammar.mark('<tool_call>')}")


def json_call_grammar(grammar: Grammar, after_arguments: str = "") -> str:
    ways = []
    for name, parameters in grammar.functions.items():
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        ways.append(f'{literal(opening)} {grammar.json_arguments(name, parameters)} {after_arguments} "}}"')
    return grammar.rule(either(ways))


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
