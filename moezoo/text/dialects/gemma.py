"""Gemma 4's calls: call:NAME{key:value}, which is like JSON with bare keys, and with a token around each string."""

import json
import re
from collections import deque

from moezoo.text.calls import NAME, Mark, ToolCall
from moezoo.text.dialects.arguments import FOLLOWED, Arguments
from moezoo.text.dialects.base import Apply, Dialect, with_schema
from moezoo.text.dialects.tags import CallReader, TagReader
from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.partial import JsonArguments
from moezoo.text.schemas import TYPES, Case, Json, Schema, constants, listed, loads_or_text, mapped

QUOTE = '<|"|>'
BARE = re.compile(r"[^{}\[\],]+")  # outside strings: a key and a colon, a number or a word, or both
KEY = r"[^{}\[\],:<\s]([^{}\[\],:<\n]*[^{}\[\],:<\s])?"  # that the grammar leaves without quotes
WORDS = {"None": None}  # the template prints null as Python does
# What the template shows of a schema, by its type. It skips a property that is named like one of the first.
SHOWN = frozenset({"description", "type", "properties", "required", "nullable"})
SHOWN_FOR = {"string": "enum", "array": "items"}


class GemmaReader(CallReader):
    markers = QUOTE, "<tool_call|>"

    def __init__(self, reader: TagReader, held: list[str]) -> None:
        super().__init__(reader, held)
        self._runs: list[list[str]] = [[]]  # every second one is a string
        self._partial: JsonArguments | None = None

    def read(self, part: str) -> str:
        marker = part if isinstance(part, Mark) and (part == QUOTE or not self.is_quoting) else ""
        if marker and marker not in self.markers:
            self.give_up()
            return part
        self.held.append(part)
        if self.reader.streams_calls and marker in ("", QUOTE):
            self._stream(part, is_quote=bool(marker))
        if marker == QUOTE:
            self._runs.append([])
            self.is_quoting = not self.is_quoting
        elif marker:
            self._close()
        else:
            self._runs[-1].append(part)
        return ""

    def _stream(self, part: str, is_quote: bool) -> None:
        """What lies between strings is short, and is passed on when the next string opens."""
        if self.is_quoting and self._partial:
            self._partial.feed('"' if is_quote else json.dumps(part)[1:-1])
        elif is_quote:
            run = "".join(self._runs[-1])
            if self._partial is None:
                head, brace, rest = run.partition("{")
                kind, _, name = head.strip().partition(":")
                self._partial, run = JsonArguments(self.reader, name if kind == "call" else ""), brace + rest
            self._partial.feed(BARE.sub(_as_json, run) + '"')

    def _close(self) -> None:
        first, *others = ("".join(run) for run in self._runs)
        head, brace, rest = first.strip().partition("{")
        runs = enumerate([brace + rest, *others])
        text = "".join(
            json.dumps(run, ensure_ascii=False) if place % 2 else BARE.sub(_as_json, run) for place, run in runs
        )
        kind, _, name = head.strip().partition(":")
        if kind == "call" and NAME.fullmatch(name) and isinstance(arguments := loads_or_text(text), dict):
            self.reader.add_call(ToolCall(name, arguments))
            self.is_over = True
        else:
            self.give_up()


class Gemma(Dialect):
    name = "gemma"
    sign = "<|tool_call>"
    thinking = "<|channel>thought", "<channel|>"
    openers = ("<|tool_call>",)
    call_readers = (GemmaReader,)
    ends = "<turn|>", "<|tool_response>"  # after its calls the model opens their results
    joins_replies = True
    most_messages = 1024
    needs_every_result = True  # or the template leaves a result open

    def shown_tool(self, tool: Schema) -> Schema:
        """If the template would drop any of the schema, all of it goes in the description."""
        if not (parameters := tool.get("parameters")):
            return tool
        parameters = {"type": "object"} | parameters  # or the template leaves a brace open
        if _is_reduced(parameters):
            tool = tool | dict(description=with_schema(tool.get("description", ""), tool["parameters"]))
        return tool | dict(parameters=parameters)

    def render(
        self, apply: Apply, messages: list[Schema], tools: list[Schema], variables: dict[str, Json], start: Schema
    ) -> str:
        # With an id the template would look a result's name up, and ids may repeat.
        messages = [{key: value for key, value in own.items() if key != "tool_call_id"} for own in messages]
        if "thinking" in start and not start["content"]:
            start = start | dict(thinking="\n" + start["thinking"])  # it ends the channel's name
        return super().render(apply, messages, tools, variables, start)

    def reasoning_ends(self, has_begun: bool, has_tools: bool) -> list[str]:
        return [self.thinking[1] if has_begun else f"\n{self.thinking[1]}"]  # the newline ends the channel's name

    def calls_grammar(self, grammar: Grammar) -> str:
        ways = [
            f'{literal(f"call:{name}{{")} {_Arguments(grammar, name).expression()} "}}"' for name in grammar.functions
        ]
        call = f"{grammar.rule(either(ways))} {grammar.mark('<tool_call|>')}"
        return grammar.several(call, grammar.mark("<|tool_call>"))


class _Arguments(Arguments):
    """No list or object is JSON here, so the schema is followed to every depth."""

    words = WORDS

    def __init__(self, grammar: Grammar, name: str) -> None:
        super().__init__(grammar, name)
        self._waiting: deque[tuple[str, str, Case]] = deque()  # a rule's name and type. A case may contain itself

    def ways(self) -> list[str]:
        ways = super().ways()
        while self._waiting:
            name, kind, case = self._waiting.popleft()
            rule = f'"{{" {self.arguments(case)} "}}"' if kind == "object" else f'"[" {self._items(case)} "]"'
            self.grammar.define(name, rule)
        return ways

    def argument(self, key: str | None, values: list[str]) -> str:
        return self.grammar.rule(f"{f'/{KEY}:/' if key is None else self._key(key)} {either(values)}")

    def string(self, pattern: str | None) -> str:
        return f"{self.grammar.mark(QUOTE)} {self.grammar.text_until(QUOTE, pattern)}"

    def other(self, expression: str) -> str:
        return expression

    def repeated(self, argument: str, is_needed: bool) -> str:
        return f'({argument} ("," {argument})*)' + ("" if is_needed else "?")

    def joined(self, arguments: dict[str, tuple[str, bool]]) -> str:
        """In the order of the alphabet, as the template writes both a schema and a call."""
        ordered = [arguments[key] for key in sorted(arguments, key=str.lower)]
        return self._some(ordered) + ("" if any(is_required for _, is_required in ordered) else "?")

    def values(self, case: Case, allowed: set[str]) -> list[str]:
        nested = allowed & {"object", "array"}
        ways = super().values(case, allowed - nested)
        if (listing := constants(case)) is not None:
            others = {key for part in case for key in part} - FOLLOWED - {"type", "enum", "const"}
            if nested and others and self.resolver.is_strict:
                raise ValueError(f"{min(others)} cannot be combined with a constant list or object")
            return ways + [self._constant(own) for own in listing if TYPES[type(own)] in nested]
        for kind in sorted(nested):
            ways.append(next(self.grammar.new_names))
            self._waiting.append((ways[-1], kind, case))
        return ways

    def _some(self, arguments: list[tuple[str, bool]]) -> str:
        """At least one, with commas between. By halves, since a long chain of rules overflows llguidance's stack."""
        if len(arguments) == 1:
            return arguments[0][0]
        first, second = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        later = self._some(second)
        both = f'{self._some(first)} ("," {later})'
        ways = [both if any(is_required for _, is_required in second) else f"{both}?"]
        return self.grammar.rule(either(ways if any(is_required for _, is_required in first) else [*ways, later]))

    def _items(self, case: Case) -> str:
        fewest = max((part["minItems"] for part in case if type(part.get("minItems")) is int), default=0)
        most = min((part["maxItems"] for part in case if type(part.get("maxItems")) is int), default=None)
        tuples = [_tuple_and_rest(part) for part in case]
        items = []  # for each place that has a schema of its own, and then for all the rest
        for place in range(max((len(first) for first, _ in tuples), default=0) + 1):
            values = self.fitting({"allOf": [first[place] if place < len(first) else rest for first, rest in tuples]})
            if not values or (most is not None and place >= most):
                most = place
                break
            items.append(self.grammar.rule(either(values)))
        if most is not None and fewest > most:
            raise ValueError("no list has both minItems and maxItems")
        if not items:
            return '""'
        more = "" if most is None else most - len(items)
        after = "" if more == 0 else f'("," {items[-1]}){{{max(0, fewest - len(items))},{more}}}'
        for place in reversed(range(len(items))):
            comma = '","' if place else ""
            after = self.grammar.rule(f"{comma} {items[place]} {after}") + ("" if place < fewest else "?")
        return after

    def _key(self, key: str) -> str:
        return literal(f"{key}:") if re.fullmatch(KEY, key) else f'{self._constant(key)} ":"'

    def _constant(self, value: Json) -> str:
        self.resolver.spend(1)
        if isinstance(value, str):
            return self.string(literal(value))
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, dict):
            members = [f"{self._key(key)} {self._constant(value[key])}" for key in sorted(value, key=str.lower)]
            return '"{" ' + ' "," '.join(members) + ' "}"'
        return '("null" | "None")' if value is None else literal(json.dumps(value))


def _as_json(found: re.Match[str]) -> str:
    key, colon, value = (part.strip() for part in found[0].rpartition(":"))
    if '"' in value:  # half of a string in JSON's own quotes, which this syntax does not have
        return "?"
    if key.startswith('"') and key.endswith('"'):
        key = key[1:-1]
    return (key and json.dumps(key)) + colon + (json.dumps(WORDS[value]) if value in WORDS else value)


def _tuple_and_rest(part: Schema) -> tuple[list[Json], Json]:
    """The schemas of a list's first items, and the schema of the others."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return listed(part.get("prefixItems")), part.get("items", True)


def _is_reduced(schema: Json) -> bool:
    if not isinstance(schema, dict) or not isinstance(schema.get("type"), str):
        return True
    dropped = schema.keys() - SHOWN - {SHOWN_FOR.get(schema["type"]), "title", "$schema"}
    if schema.get("additionalProperties") is False:  # a model takes that for granted
        dropped.remove("additionalProperties")
    properties = mapped(schema.get("properties"))
    members = [*properties.values(), *([schema["items"]] if "items" in schema else [])]
    return bool(dropped or SHOWN & properties.keys()) or any(map(_is_reduced, members))
