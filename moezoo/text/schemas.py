"""What a JSON schema says about a tool's arguments, however it is composed.

GLM writes strings bare and everything else as JSON, so only the schema can tell "true" from true.
"""

import json
import math
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice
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
MOST_DEPTH = 100  # whatever walks a value calls itself for each level
MOST_CASES = 256
MOST_VISITS = 4096  # references can multiply a small schema


def cases(schema: Json, root: Schema) -> list[Case]:
    """The ways to fit a schema. One that is too tangled is a ValueError."""
    visits = 0

    def expand(part: Json, path: tuple[int, ...]) -> list[Case]:
        nonlocal visits
        visits += 1
        if visits > MOST_VISITS or len(path) > 64:
            raise ValueError("the schema has too many nested alternatives")
        if part is False or id(part) in path:  # a reference to itself adds no way
            return []
        if not isinstance(part, dict):
            return [[]]
        path = *path, id(part)
        factors = [expand(member, path) for member in _listed(part.get("allOf"))]
        if isinstance(part.get("$ref"), str):
            factors.append(expand(_target(part["$ref"], root), path))
        for keyword in ("anyOf", "oneOf"):
            if members := _listed(part.get(keyword)):
                factors.append([case for member in members for case in expand(member, path)])
        found = [[part]]
        for factor in factors:
            found = list(islice((a + b for a in found for b in factor), MOST_CASES + 1))
            if len(found) > MOST_CASES:
                raise ValueError(f"the schema has more than {MOST_CASES} alternatives")
        return [*found, [{"type": "null"}]] if part.get("nullable") is True else found

    return expand(schema, ())


def types(case: Case) -> set[str]:
    allowed = set(TYPES.values())
    for part in case:
        if declared := part.get("type"):
            names = {name for name in _listed(declared) or [declared] if isinstance(name, str)}
            allowed &= names | ({"integer"} if "number" in names else set())
    values = constants(case)
    return allowed if values is None else allowed & {TYPES.get(type(value), "") for value in values}


def constants(case: Case) -> list[Json] | None:
    """The only values that fit, if they are listed."""
    lists = [part["enum"] for part in case if isinstance(part.get("enum"), list)]
    lists += [[part["const"]] for part in case if "const" in part]
    return [value for value in lists[0] if all(value in other for other in lists[1:])] if lists else None


def member_schema(case: Case, key: str) -> Schema:
    """What an object's member must fit."""
    return {"allOf": [schema for part in case for schema in _member_schemas(part, key)] or [True]}


def typed(text: str, key: str, parameters: Schema) -> Json:
    """The value of an argument that was written as `text`."""
    value = loads_or_text(text)
    try:
        members = [member_schema(case, key) for case in cases(parameters, parameters)]
        # An alternative that says nothing about the argument must not hide one that does.
        ways = [way for way in cases({"anyOf": members}, parameters) if len(types(way)) < len(TYPES)]
    except ValueError:
        return value
    if value is None and any("null" in types(way) for way in ways):
        return None
    strings = [way for way in ways if "string" in types(way)]
    if any(_may_be(text, way) for way in strings):
        return text
    fits_another = any(TYPES[type(value)] in types(way) for way in ways)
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


def _member_schemas(part: Schema, key: str) -> Iterator[Json]:
    properties = part.get("properties")
    patterns = part.get("patternProperties")
    found = [properties[key]] if isinstance(properties, dict) and key in properties else []
    if isinstance(patterns, dict):
        found += [schema for pattern, schema in patterns.items() if _may_match(pattern, key)]
    yield from found or [part.get("additionalProperties", True)]


def _may_match(pattern: str, key: str) -> bool:
    """By the pattern's literal start alone: a client's pattern could keep Python's matcher busy for hours."""
    start = re.match(r"\^([\w-]*)(?![?*{])", pattern)
    return start is None or "|" in pattern or key.startswith(start[1])


def _listed(value: Json) -> list[Json]:
    return value if isinstance(value, list) else []


def _target(reference: str, root: Schema) -> Json:
    """Only the schema's own parts are followed. Any other reference allows everything."""
    if reference != "#" and not reference.startswith("#/"):
        return True
    node: Json = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(name)] if isinstance(node, list) else node[name]
        except (LookupError, TypeError, ValueError):
            return True
    return node
