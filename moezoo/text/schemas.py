"""What a JSON schema says about a tool's arguments, however it is composed.

Some dialects write strings bare and everything else as JSON, so only the schema can tell "true" from true.
"""

import json
import math
import re
import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeAlias
from urllib.parse import unquote

Json: TypeAlias = Any
Schema: TypeAlias = dict[str, Json]
Case: TypeAlias = list[Schema]  # a value must fit them all. Their $ref, allOf, anyOf and oneOf are already followed

TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}
NULL = {"type": "null"}
MOST_DEPTH = 100  # whatever walks a value calls itself for each level
MOST_CASES = 256
MOST_TYPING_STEPS = 10_000  # for one argument, which is read on the engine's thread
# The keywords whose values are schemas or lists of them, and those whose values map names to schemas.
APPLICATORS = frozenset(
    """allOf anyOf oneOf not if then else items prefixItems additionalItems contains additionalProperties propertyNames
    unevaluatedItems unevaluatedProperties""".split()  # noqa: SIM905
)
MAPS = "properties", "patternProperties", "dependentSchemas"
ANNOTATIONS = frozenset("$defs definitions $schema $id $anchor $comment title description default examples".split())  # noqa: SIM905


class Resolver:
    """Follows one schema's references and alternatives. They can multiply a small schema, so the steps are counted.

    A schema that takes too many is a ValueError. With `is_strict`, so is a reference that leads nowhere.
    """

    def __init__(self, root: Schema, steps: int, is_strict: bool = False) -> None:
        self.root = root
        self.steps = steps  # that are left
        self.is_strict = is_strict

    def cases(self, schema: Json) -> list[Case]:
        """The ways to fit a schema."""
        found = self._expand(schema, ())
        for part in chain.from_iterable(found):  # for whoever goes through them
            lists = [part[keyword] for keyword in ("type", "enum", "const", "required", "pattern") if keyword in part]
            self.spend(len(part) + len(repr(lists)) // 64)
        return found

    def member(self, case: Case, key: str) -> Schema:
        """What an object's member must fit."""
        schemas = []
        for part in case:
            properties, patterns = mapped(part.get("properties")), mapped(part.get("patternProperties"))
            self.spend(1 + len(patterns))
            found = [properties[key]] if key in properties else []
            found += [schema for pattern, schema in patterns.items() if _may_match(pattern, key)]
            schemas += found or [part.get("additionalProperties", True)]
        return {"allOf": schemas or [True]}

    def standalone(self, schema: Schema) -> Schema:
        """A part of the root, with copies of just the parts that it refers to, and without annotations."""
        numbers: dict[str, int] = {}
        references: list[str] = []

        def copy(part: Json) -> Json:
            self.spend(1)
            if not isinstance(part, dict):
                return list(map(copy, part)) if isinstance(part, list) else part
            self.spend(len(part))
            copied: Schema = {}
            for keyword, value in part.items():
                if keyword == "$ref" and isinstance(value, str):
                    if value not in numbers:
                        numbers[value] = len(references)
                        references.append(value)
                    copied[keyword] = f"#/$defs/{numbers[value]}"
                elif keyword in MAPS and isinstance(value, dict):
                    copied[keyword] = {name: copy(member) for name, member in value.items()}
                elif keyword not in ANNOTATIONS:
                    copied[keyword] = copy(value) if keyword in APPLICATORS else value
            return copied

        result = copy(schema)
        definitions = {str(number): copy(self._target(own)) for number, own in enumerate(references)}  # the list grows
        return result | {"$defs": definitions} if definitions else result

    def spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise ValueError("the schema's references and alternatives multiply too far")

    def _expand(self, part: Json, path: tuple[int, ...]) -> list[Case]:
        self.spend(1)
        if len(path) > 64:
            raise ValueError("the schema has too many nested alternatives")
        if part is False or id(part) in path:  # a reference to itself adds no way
            return []
        if not isinstance(part, dict):
            return [[]]
        path = *path, id(part)
        factors = [self._expand(member, path) for member in listed(part.get("allOf"))]
        if isinstance(part.get("$ref"), str):
            factors.append(self._expand(self._target(part["$ref"]), path))
        for keyword in ("anyOf", "oneOf"):
            if members := listed(part.get(keyword)):
                factors.append([case for member in members for case in self._expand(member, path)])
        found = [[part]]
        for factor in factors:
            if len(found) * len(factor) > MOST_CASES:
                raise ValueError(f"the schema has more than {MOST_CASES} alternatives")
            found = [a + b for a in found for b in factor]
            self.spend(len(found) + sum(map(len, found)) // 64)
        return [*found, [NULL]] if part.get("nullable") is True else found

    def _target(self, reference: str) -> Json:
        self.spend(len(reference) // 16)
        found = target(reference, self.root)
        if found is None and self.is_strict:
            raise ValueError(f"the reference {reference!r} is not a JSON pointer to a part of the schema")
        return True if found is None else found


def types(case: Case) -> set[str]:
    allowed = set(TYPES.values())
    for part in case:
        if declared := part.get("type"):
            names = {name for name in listed(declared) or [declared] if isinstance(name, str)}
            allowed &= names | ({"integer"} if "number" in names else set())
    values = constants(case)
    return allowed if values is None else allowed & {TYPES.get(type(value), "") for value in values}


def constants(case: Case) -> list[Json] | None:
    """The only values that fit, if they are listed."""
    lists = [part["enum"] for part in case if isinstance(part.get("enum"), list)]
    lists += [[part["const"]] for part in case if "const" in part]
    if len(lists) < 2:
        return lists[0] if lists else None
    shared = set.intersection(*(set(map(repr, values)) for values in lists))
    return [value for value in lists[0] if repr(value) in shared]


def typed(text: str, key: str, parameters: Schema, words: Mapping[str, Json] | None = None) -> Json:
    """The value of an argument that was written as `text`. `words` are a syntax's spellings beside JSON's."""
    value = words[text] if words and text in words else loads_or_text(text)
    if value is text:
        return text
    resolver = Resolver(parameters, MOST_TYPING_STEPS)
    try:
        members = [resolver.member(case, key) for case in resolver.cases(parameters)]
        ways = [(way, types(way)) for way in resolver.cases({"anyOf": members})]
    except ValueError:
        return value
    # An alternative that says nothing about the argument must not hide one that does.
    ways = [(way, allowed) for way, allowed in ways if len(allowed) < len(TYPES)]
    fits_another = any(TYPES[type(value)] in allowed for _, allowed in ways)
    if value is None and fits_another:
        return None
    strings = [way for way, allowed in ways if "string" in allowed]
    if fits_another and not isinstance(value, str):  # patterns are not run, so the type that surely fits is taken
        strings = [way for way in strings if not any("pattern" in part or "format" in part for part in way)]
    if any(_may_be(text, way) for way in strings):
        return text
    return text if strings and not fits_another else value


def loads(text: str) -> Json:
    """Strict JSON: there is no NaN, and a number too large for a float becomes the largest."""
    try:
        value = json.loads(text, parse_constant=int, parse_float=_finite, strict=False)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    level = [value]
    for _ in range(MOST_DEPTH):
        members = [own.values() if isinstance(own, dict) else own for own in level if isinstance(own, dict | list)]
        level = list(chain.from_iterable(members))
        if not level:
            return value
    raise ValueError("the JSON is nested too deeply")


def loads_or_text(text: str) -> Json:
    try:
        return loads(text)
    except ValueError:
        return text


def _finite(text: str) -> float:
    number = float(text)
    return math.copysign(sys.float_info.max, number) if math.isinf(number) else number


def _may_be(text: str, case: Case) -> bool:
    values = constants(case)
    if values is not None:
        return text in values
    shortest = [part["minLength"] for part in case if isinstance(part.get("minLength"), int)]
    longest = [part["maxLength"] for part in case if isinstance(part.get("maxLength"), int)]
    return max(shortest, default=0) <= len(text) <= min(longest, default=len(text))


def _may_match(pattern: str, key: str) -> bool:
    """By the pattern's literal start alone: a client's pattern could keep Python's matcher busy for hours."""
    start = re.match(r"\^([\w-]*)(?![?*{])", pattern)
    return start is None or "|" in pattern or key.startswith(start[1])


def listed(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def mapped(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def target(reference: str, root: Schema) -> Json:
    """None unless it is a JSON pointer to a part of the root."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    node: Json = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(name)] if isinstance(node, list) else node[name]
        except (LookupError, TypeError, ValueError):
            return None
    return node
