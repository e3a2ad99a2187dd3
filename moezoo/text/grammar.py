"""What a reply must be, and the parts from which a dialect writes that in llguidance's form of Lark."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Literal

from moezoo.text.calls import around_control
from moezoo.text.limits import check_depth, check_length
from moezoo.text.schemas import Schema

MOST_GRAMMAR_BYTES = 4 << 20
MOST_STEPS = 400_000  # through the schemas of arguments that are enforced one by one
# With free white space, a model can write it for ever.
JSON_STYLE = dict(whitespace_flexible=False, item_separator=", ?", key_separator=": ?")
# Otherwise a mask first spells out all the text that must follow, and `(a{9999}){9999}` would stop the engine.
OPTIONS = '%llguidance {"no_forcing": true}'
TERMINALS = 'TEXT: /(?s:.*)/\nGAP: /[ \\n]{1,2}/\nNEWLINE: "\\n"\nNOTHING: /a/ & /b/'


@dataclass
class Constraints:
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    parallel: bool = True  # whether a reply may hold several calls
    schema: Schema | None = None  # of the content
    strict: frozenset[str] = frozenset()  # the tools whose arguments are enforced under "auto" too


def callable_functions(tools: list[Schema], constraints: Constraints) -> dict[str, Schema] | None:
    """What the arguments of each tool that may be called must fit. None if the reply is free."""
    if constraints.tool_choice == "required" and not tools:
        raise ValueError("tool_choice requires a call, but there are no tools")
    if constraints.tool_name is not None:
        tools = [tool for tool in tools if tool["name"] == constraints.tool_name]
        if not tools:
            raise ValueError(f"tool_choice names {constraints.tool_name!r}, which is not among the tools")
    if constraints.schema is None and not (tools and (constraints.tool_choice != "auto" or constraints.strict)):
        return None
    functions = {}
    for tool in () if constraints.tool_choice == "none" else tools:
        is_enforced = constraints.tool_choice == "required" or tool["name"] in constraints.strict
        functions[tool["name"]] = (tool.get("parameters") or dict(additionalProperties=False)) if is_enforced else {}
    check_length("the schemas to enforce", [constraints.schema, functions])
    check_depth("the response's schema", constraints.schema or {})
    for name, parameters in functions.items():
        check_depth(f"the schema of {name}", parameters)
    return functions


class Grammar:
    """The rules that a dialect writes for one request. Each method returns an expression, and may add rules."""

    def __init__(self, controls: Mapping[str, int], functions: dict[str, Schema], constraints: Constraints) -> None:
        self.controls = controls
        self.functions = functions
        self.constraints = constraints
        self.may_answer = constraints.tool_choice != "required"
        self.may_repeat = constraints.parallel and constraints.tool_name is None  # whether calls may follow the first
        self.rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # of the rules, by what they say
        self._bytes = 0
        self._around_control = cache(partial(around_control, controls=controls))
        self.steps = MOST_STEPS
        self.new_names = map("named_{}".format, count())  # for `define`

    def text(self, start: str) -> str:
        return "\n".join([OPTIONS, f"start: {start}", *self.rules, TERMINALS])

    def json_arguments(self, name: str, parameters: Schema) -> str:
        return self.json(parameters | dict(type="object"), name in self.constraints.strict)

    def json(self, schema: Schema, is_strict: bool = True) -> str:
        """Unless it is to be strict, a keyword that cannot be enforced must not refuse a whole set of tools."""
        style = JSON_STYLE | dict(lenient=not is_strict, coerce_one_of=not is_strict)
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': style})}")

    def mark(self, text: str) -> str:
        before, control, after = self._around_control(text)
        if not control:
            return literal(text)
        token = self.rule(f"<[{self.controls[control]}]>")  # the trial finds it on its own line
        return f"({literal(before)} {token} {literal(after)})" if before or after else token

    def text_until(self, marker: str, pattern: str | None = None) -> str:
        """Text and then the marker. `pattern` is a terminal that the text must match."""
        before, control, after = self._around_control(marker)
        if control:  # no text can match it
            text = self.rule(f"({pattern or 'TEXT'}) {literal(before)}", "STRING") if pattern or before else "TEXT"
            return f"{text} {self.mark(control + after)}"
        return self.rule(f"({pattern or 'TEXT'}) {literal(marker)}", attribute="[lazy]")

    def is_text(self, marker: str) -> bool:
        """Whether it holds no control token, so that free text could spell it."""
        return not self._around_control(marker)[1]

    def several(self, call: str, between: str = "") -> str:
        """One call, or more if the request allows it."""
        return f"{call} ({between} {call})*" if self.may_repeat else call

    def rule(self, expression: str, kind: str = "rule", attribute: str = "") -> str:
        if (expression, attribute) not in self._names:
            name = self._names[expression, attribute] = f"{kind}_{len(self.rules)}"
            self.define(name + attribute, expression)
        return self._names[expression, attribute]

    def define(self, name: str, expression: str) -> None:
        """For a rule that is named before it is written, because it may refer to itself."""
        self._bytes += len(expression)
        if self._bytes > MOST_GRAMMAR_BYTES:
            raise ValueError(f"the grammar is longer than {MOST_GRAMMAR_BYTES >> 20} MiB")
        self.rules.append(f"{name}: {expression}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def either(ways: list[str]) -> str:
    return f"({' | '.join(ways)})"
