"""What a reply must be, as a grammar in the model's own syntax, in llguidance's form of Lark. Reasoning stays free."""

import json
from dataclasses import dataclass
from typing import Literal

from moezoo.text.schemas import Case, Json, Schema, cases, constants, member_schema, types
from moezoo.text.template import HARMONY_ANSWER, Template

MOST_SCHEMA_BYTES = 1 << 18
# With free white space, a model can write it for ever.
JSON_STYLE = dict(whitespace_flexible=False, item_separator=", ?", key_separator=": ?")
COMBINATORS = "$ref", "allOf", "anyOf", "oneOf", "nullable", "$defs", "definitions", "$schema", "$id"
TERMINALS = 'TEXT: /(?s:.*)/\nGAP: /[ \\n]{1,2}/\nNEWLINE: "\\n"'


@dataclass
class Demand:
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str | None = None  # the one that is required
    parallel: bool = True  # whether a reply may hold several calls
    schema: Schema | None = None  # of the content
    strict: frozenset[str] = frozenset()  # the tools whose arguments are enforced under "auto" too


def grammar_for(template: Template, prompt: str, tools: list[Schema], demand: Demand) -> str | None:
    """None if the reply is free."""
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
    if len(json.dumps([demand.schema, functions])) > MOST_SCHEMA_BYTES:
        raise ValueError(f"the schemas to enforce are longer than {MOST_SCHEMA_BYTES:,} bytes")
    writer = _Writer(template, functions, demand)
    start = writer.harmony(prompt) if template.dialect == "harmony" else writer.tagged(prompt)
    return "\n".join([f"start: {start}", *writer.rules, TERMINALS])


class _Writer:
    """Each method returns an expression, and may add rules."""

    def __init__(self, template: Template, functions: dict[str, Schema], demand: Demand) -> None:
        self.template = template
        self.functions = functions
        self.demand = demand
        self.may_answer = demand.tool_choice != "required"
        self.rules: list[str] = []
        # Unless something is to be strict, a keyword that cannot be enforced must not refuse a whole set of tools.
        is_lenient = demand.schema is None and not demand.strict
        self.style = JSON_STYLE | dict(lenient=is_lenient, coerce_one_of=is_lenient)

    def harmony(self, prompt: str) -> str:
        answer = "TEXT" if self.demand.schema is None else self.json(self.demand.schema)
        if prompt.endswith(HARMONY_ANSWER):
            return answer
        channel, constrain, message, end, start = (
            self.mark(f"<|{name}|>") for name in ("channel", "constrain", "message", "end", "start")
        )
        ways = [f'{channel} "final" {message} {answer}'] if self.may_answer else []
        for name, parameters in self.functions.items():
            header = f'{channel} {_literal(f"commentary to=functions.{name} ")} {constrain}? "json" {message}'
            ways.append(f"{header} {self.json(parameters, type='object')}")
        return f'({channel} "analysis" {message} TEXT {end} {start} "assistant")? {_either(ways)}'

    def tagged(self, prompt: str) -> str:
        ways = []
        if self.may_answer:
            ways.append("TEXT" if self.demand.schema is None else f"GAP? {self.json(self.demand.schema)}")
        if self.functions:
            opener = "<|tool_call|>" if self.template.dialect == "granite" else "<tool_call>"
            words_first = self.may_answer and self.demand.schema is None
            ways.append(f"{self.text_until(opener) if words_first else f'GAP? {self.mark(opener)}'} {self.calls()}")
        if not self.template.reasons or prompt.rstrip().endswith("</think>"):
            return _either(ways)
        if prompt.rstrip().endswith("<think>"):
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
        return f'{_literal(opening)} {self.json(parameters, type="object")} "}}"'

    def tagged_call(self, name: str, parameters: Schema) -> str:
        ways = [self.arguments(case, parameters) for case in cases(parameters, parameters) if "object" in types(case)]
        if not ways:
            raise ValueError(f"no object fits the parameters of {name}")
        return f"{_literal(name)} NEWLINE? {_either(ways)}"

    def arguments(self, case: Case, root: Schema) -> str:
        required = [key for part in case for key in _of_kind(part.get("required"), list) if isinstance(key, str)]
        declared = [key for part in case for key in _of_kind(part.get("properties"), dict)]
        if not (declared or required or any(part.get("additionalProperties") is False for part in case)):
            values = [value for way in cases(member_schema(case, ""), root) for value in self.values(way, root)]
            repeats = "+" if any(part.get("minProperties") for part in case) else "*"
            return self.argument("/[A-Za-z0-9_.-]+/", _either(values)) + repeats if values else self.rule('""')
        parts = []
        for key in dict.fromkeys(declared + required):
            values = [value for way in cases(member_schema(case, key), root) for value in self.values(way, root)]
            if values:
                parts.append(self.argument(_literal(key), _either(values)) + ("" if key in required else "?"))
            elif key in required:
                raise ValueError(f"no value fits the required argument {key!r}")
        return self.rule(" ".join(parts) or '""')

    def argument(self, key: str, closed_value: str) -> str:
        opening = f"{self.mark('<arg_key>')} {key} {self.mark('</arg_key>')} NEWLINE? {self.mark('<arg_value>')}"
        return self.rule(f"{opening} {closed_value} NEWLINE?")

    def values(self, case: Case, root: Schema) -> list[str]:
        """Each with its closing tag. GLM writes strings bare, and everything else as JSON."""
        ways = []
        allowed = types(case)
        listed = constants(case)
        if others := sorted(allowed - {"string"}):
            parts = [{key: value for key, value in part.items() if key not in COMBINATORS} for part in case]
            ways.append(self.json(dict(allOf=[*parts, dict(type=others)]), root))
        if "string" in allowed and listed is not None:
            ways += [_literal(value) for value in listed if isinstance(value, str)]
        elif "string" in allowed and (patterns := [pattern for part in case for pattern in _string_patterns(part)]):
            ways.append(self.rule(" & ".join(patterns), "STRING"))
        elif "string" in allowed:
            return [self.text_until("</arg_value>"), *(f"{way} {self.mark('</arg_value>')}" for way in ways)]
        return [f"{way} {self.mark('</arg_value>')}" for way in ways]

    def json(self, schema: Schema, root: Schema | None = None, **more: Json) -> str:
        """`root` is what the schema's references point into, if that is not itself."""
        if root is not None:
            moved = _moved(dict(schema=schema, root=root))
            schema = moved["schema"] | {"$defs": dict(root=moved["root"])}
        return self.rule(f"%json {json.dumps(schema | more | {'x-guidance': self.style})}")

    def mark(self, text: str) -> str:
        token = self.template.vocabulary.controls.get(text)
        return _literal(text) if token is None else f"<[{token}]>"

    def text_until(self, marker: str) -> str:
        if marker in self.template.vocabulary.controls:  # no text can match it
            return f"TEXT {self.mark(marker)}"
        return self.rule(f"TEXT {_literal(marker)}", attribute="[lazy]")

    def rule(self, expression: str, kind: str = "rule", attribute: str = "") -> str:
        name = f"{kind}_{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {expression}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _either(ways: list[str]) -> str:
    return f"({' | '.join(ways)})"


def _of_kind(value: Json, kind: type) -> Json:
    return value if isinstance(value, kind) else kind()


def _string_patterns(part: Schema) -> list[str]:
    patterns = []
    if "minLength" in part or "maxLength" in part:
        longest = _of_kind(part["maxLength"], int) if "maxLength" in part else ""
        patterns.append(f"(?s:.{{{_of_kind(part.get('minLength'), int)},{longest}}})")
    if pattern := _of_kind(part.get("pattern"), str):
        # A schema's pattern may match anywhere, and a grammar's must match all.
        before = "" if "^" in pattern.replace("[^", "") else "(?s:.*)"
        after = "" if "$" in pattern.replace("\\$", "") else "(?s:.*)"
        body = pattern.removeprefix("^") if after else pattern.removeprefix("^").removesuffix("$")
        patterns.append(f"{before}({body}){after}")
    return ["/" + text.replace("\\/", "/").replace("/", "\\/").replace("\n", "\\n") + "/" for text in patterns]


def _moved(value: Json) -> Json:
    """With its references pointing into #/$defs/root."""
    if isinstance(value, list):
        return list(map(_moved, value))
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(member) for key, member in value.items() if not (key == "$id" and isinstance(member, str))}
    if isinstance(reference := moved.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = f"#/$defs/root{reference[1:]}"
    return moved
