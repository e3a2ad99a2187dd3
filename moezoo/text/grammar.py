"""What a reply must be, as a grammar in the model's own syntax, in llguidance's form of Lark. Reasoning stays free."""

import json
import math
from dataclasses import dataclass
from typing import Literal

from moezoo.text.harmony import ANSWER
from moezoo.text.limits import check_depth, check_length
from moezoo.text.schemas import ANNOTATIONS, Case, Resolver, Schema, constants, listed, mapped, types
from moezoo.text.strings import string_patterns
from moezoo.text.template import Continued, Template

MOST_GRAMMAR_BYTES = 4 << 20
MOST_STEPS = 400_000  # through the schemas of GLM's arguments
# With free white space, a model can write it for ever.
JSON_STYLE = dict(whitespace_flexible=False, item_separator=", ?", key_separator=": ?")
FOLLOWED = ANNOTATIONS | {"$ref", "allOf", "anyOf", "oneOf", "nullable"}  # these add nothing to a case
# Otherwise a mask first spells out all the text that must follow, and `(a{9999}){9999}` would stop the engine.
OPTIONS = '%llguidance {"no_forcing": true}'
TERMINALS = 'TEXT: /(?s:.*)/\nGAP: /[ \\n]{1,2}/\nNEWLINE: "\\n"\nNOTHING: /a/ & /b/'


@dataclass
class Demand:
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    parallel: bool = True  # whether a reply may hold several calls
    schema: Schema | None = None  # of the content
    strict: frozenset[str] = frozenset()  # the tools whose arguments are enforced under "auto" too


def callable_functions(tools: list[Schema], demand: Demand) -> dict[str, Schema] | None:
    """What the arguments of each tool that may be called must fit. None if the reply is free."""
    if demand.tool_choice == "required" and not tools:
        raise ValueError("tool_choice requires a call, but there are no tools")
    if demand.tool_name is not None:
        tools = [tool for tool in tools if tool["name"] == demand.tool_name]
        if not tools:
            raise ValueError(f"tool_choice names {demand.tool_name!r}, which is not among the tools")
    if demand.schema is None and not (tools and (demand.tool_choice != "auto" or demand.strict)):
        return None
    functions = {}
    for tool in () if demand.tool_choice == "none" else tools:
        is_enforced = demand.tool_choice == "required" or tool["name"] in demand.strict
        functions[tool["name"]] = (tool.get("parameters") or dict(additionalProperties=False)) if is_enforced else {}
    check_length("the schemas to enforce", [demand.schema, functions])
    check_depth("the response's schema", demand.schema or {})
    for name, parameters in functions.items():
        check_depth(f"the schema of {name}", parameters)
    return functions


def grammar_for(
    template: Template, prompt: str, functions: dict[str, Schema], demand: Demand, continued: Continued = None
) -> str:
    """`functions` are from `callable_functions`."""
    if continued == "content" and (demand.schema is not None or demand.tool_choice == "required"):
        raise ValueError("the assistant's last message cannot be continued under a response format or a required call")
    writer = _Writer(template, functions, demand)
    start = (writer.harmony if template.dialect == "harmony" else writer.tagged)(prompt, continued)
    return "\n".join([OPTIONS, f"start: {start}", *writer.rules, TERMINALS])


class _Writer:
    """Each method returns an expression, and may add rules."""

    def __init__(self, template: Template, functions: dict[str, Schema], demand: Demand) -> None:
        self.template = template
        self.functions = functions
        self.demand = demand
        self.may_answer = demand.tool_choice != "required"
        self.rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # of the rules, by what they say
        self._bytes = 0
        self._steps = MOST_STEPS

    def harmony(self, prompt: str, continued: Continued) -> str:
        answer = "TEXT" if self.demand.schema is None else self.json(self.demand.schema)
        if continued == "content" or prompt.endswith(ANSWER):
            return answer
        channel, constrain, message, end, start = (
            self.mark(f"<|{name}|>") for name in ("channel", "constrain", "message", "end", "start")
        )
        ways = [f'{channel} "final" {message} {answer}'] if self.may_answer else []
        for name, parameters in self.functions.items():
            header = f'{channel} {_literal(f"commentary to=functions.{name} ")} {constrain}? "json" {message}'
            ways.append(f"{header} {self.json_arguments(name, parameters)}")
        reasoning = f'TEXT {end} {start} "assistant"'
        opening = reasoning if continued else f'({channel} "analysis" {message} {reasoning})?'
        return f"{opening} {_either(ways)}"

    def tagged(self, prompt: str, continued: Continued) -> str:
        ways = []
        if self.may_answer:
            ways.append("TEXT" if self.demand.schema is None else f"GAP? {self.json(self.demand.schema)}")
        if self.functions:
            opener = "<|tool_call|>" if self.template.dialect == "granite" else "<tool_call>"
            words_first = self.may_answer and self.demand.schema is None
            ways.append(f"{self.text_until(opener) if words_first else f'GAP? {self.mark(opener)}'} {self.calls()}")
        if not self.template.reasons or continued == "content" or prompt.rstrip().endswith("</think>"):
            return _either(ways)
        if continued or prompt.rstrip().endswith("<think>"):
            return f"{self.text_until('</think>')} {_either(ways)}"
        return f"(GAP? {self.mark('<think>')} {self.text_until('</think>')})? {_either(ways)}"

    def calls(self) -> str:
        """What follows the first opener."""
        dialect = self.template.dialect
        write = self.tagged_call if dialect == "glm" else self.json_call
        call = self.rule(_either([write(name, parameters) for name, parameters in self.functions.items()]))
        repeats = self.demand.parallel and self.demand.tool_name is None
        if dialect == "granite":
            return f'"[" {call} (", " {call})* "]"' if repeats else f'"[" {call} "]"'
        closed = f"{call} {self.mark('</tool_call>')}"
        if dialect != "glm":
            closed = f"NEWLINE? {call} NEWLINE? {self.mark('</tool_call>')}"
        return f"{closed} (NEWLINE? {self.mark('<tool_call>')} {closed})*" if repeats else closed

    def json_call(self, name: str, parameters: Schema) -> str:
        opening = f'{{"name": {json.dumps(name)}, "arguments": '
        return f'{_literal(opening)} {self.json_arguments(name, parameters)} "}}"'

    def json_arguments(self, name: str, parameters: Schema) -> str:
        return self.json(parameters | dict(type="object"), name in self.demand.strict)

    def tagged_call(self, name: str, parameters: Schema) -> str:
        resolver = Resolver(parameters, self._steps, name in self.demand.strict)
        try:
            ways = _TaggedArguments(self, resolver).ways()
        except ValueError as error:
            raise ValueError(f"the parameters of {name} cannot be enforced: {error}") from None
        self._steps = resolver.steps
        if resolver.is_strict:  # never written, but compiled: llguidance then refuses each keyword that it lacks
            ways.append(f"NOTHING {self.json_arguments(name, parameters)}")
        return f"{_literal(name)} NEWLINE? {_either(ways)}"

    def json(self, schema: Schema, is_strict: bool = True) -> str:
        """Unless it is to be strict, a keyword that cannot be enforced must not refuse a whole set of tools."""
        style = JSON_STYLE | dict(lenient=not is_strict, coerce_one_of=not is_strict)
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': style})}")

    def mark(self, text: str) -> str:
        token = self.template.vocabulary.controls.get(text)
        return _literal(text) if token is None else self.rule(f"<[{token}]>")  # the trial finds it on its own line

    def text_until(self, marker: str) -> str:
        if marker in self.template.vocabulary.controls:  # no text can match it
            return f"TEXT {self.mark(marker)}"
        return self.rule(f"TEXT {_literal(marker)}", attribute="[lazy]")

    def rule(self, expression: str, kind: str = "rule", attribute: str = "") -> str:
        if (expression, attribute) not in self._names:
            self._bytes += len(expression)
            if self._bytes > MOST_GRAMMAR_BYTES:
                raise ValueError(f"the grammar is longer than {MOST_GRAMMAR_BYTES >> 20} MiB")
            name = self._names[expression, attribute] = f"{kind}_{len(self.rules)}"
            self.rules.append(f"{name}{attribute}: {expression}")
        return self._names[expression, attribute]


class _TaggedArguments:
    """The arguments of one GLM call. Each has its own tags, so each is enforced by itself."""

    def __init__(self, writer: _Writer, resolver: Resolver) -> None:
        self.writer = writer
        self.resolver = resolver
        self._values: dict[tuple[int, ...], list[str]] = {}  # many arguments may refer to one large definition

    def ways(self) -> list[str]:
        ways = [self.arguments(case) for case in self.resolver.cases(self.resolver.root) if "object" in types(case)]
        if not ways:
            raise ValueError("no object fits them")
        return ways

    def arguments(self, case: Case) -> str:
        required = dict.fromkeys(key for part in case for key in listed(part.get("required")) if isinstance(key, str))
        keys = dict.fromkeys(key for part in case for key in mapped(part.get("properties"))) | required
        if not (keys or any(part.get("additionalProperties") is False for part in case)):
            values = self.member(case, "")
            is_needed = bool(values) and any(part.get("minProperties") for part in case)
            self.check(case, is_needed, math.inf)
            return self.argument("/[A-Za-z0-9_.-]+/", values) + ("+" if is_needed else "*") if values else '""'
        self.check(case, len(required), len(keys))
        parts = []
        for key in keys:
            if values := self.member(case, key):
                parts.append(self.argument(_literal(key), values) + ("" if key in required else "?"))
            elif key in required:
                raise ValueError(f"no value fits the required argument {key!r}")
        return self.writer.rule(" ".join(parts) or '""')

    def check(self, case: Case, fewest: int, most: float) -> None:
        """Refuses the rules across arguments that llguidance would follow in JSON. `fewest` and `most` are written."""
        for part in case if self.resolver.is_strict else ():
            unmet: list[str] = [keyword for keyword in ("enum", "const", "patternProperties") if keyword in part]
            if isinstance(part.get("minProperties"), int) and part["minProperties"] > fewest:
                unmet.append("minProperties")
            if isinstance(part.get("maxProperties"), int) and part["maxProperties"] < most:
                unmet.append("maxProperties")
            if unmet:
                raise ValueError(f"this model writes each argument by itself, so {unmet[0]} cannot span them")

    def argument(self, key: str, closed_values: list[str]) -> str:
        mark = self.writer.mark
        opening = f"{mark('<arg_key>')} {key} {mark('</arg_key>')} NEWLINE? {mark('<arg_value>')}"
        return self.writer.rule(f"{opening} {_either(closed_values)} NEWLINE?")

    def member(self, case: Case, key: str) -> list[str]:
        values = []
        for way in self.resolver.cases(self.resolver.member(case, key)):
            parts = [part for part in way if part.keys() - FOLLOWED]
            identity = tuple(map(id, parts))
            if identity not in self._values:
                self._values[identity] = self.values(parts)
            values += self._values[identity]
        return values

    def values(self, case: Case) -> list[str]:
        """Each with its closing tag. GLM writes strings bare, and everything else as JSON."""
        writer, is_strict = self.writer, self.resolver.is_strict
        closer = writer.mark("</arg_value>")
        ways = []
        allowed = types(case)
        if others := sorted(allowed - {"string"}):
            parts = [{key: value for key, value in part.items() if key not in FOLLOWED} for part in case]
            schema = self.resolver.standalone(dict(allOf=[*parts, dict(type=others)]))
            self.resolver.spend(len(repr(schema)) // 64)
            ways.append(f"{writer.json(schema, is_strict)} {closer}")
        if "string" in allowed:
            patterns = [pattern for part in case for pattern in string_patterns(part, is_strict)]
            if (texts := constants(case)) is not None:
                patterns.append(_either([_literal(text) for text in texts if isinstance(text, str)]))
            bounded = f"{writer.rule(' & '.join(patterns), 'STRING')} {closer}" if patterns else None
            ways.append(bounded or writer.text_until("</arg_value>"))
        return ways


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _either(ways: list[str]) -> str:
    return f"({' | '.join(ways)})"
