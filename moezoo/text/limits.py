"""How large and how deep the JSON of a request may be. Templates and llguidance are shown nothing beyond this."""

import json
from collections.abc import Iterable

from moezoo.text.schemas import Json, Schema, listed, target

MOST_SCHEMA_BYTES = 1 << 18  # of one schema, and of all those that a grammar enforces
MOST_SCHEMA_DEPTH = 256  # of objects and lists, through references
MOST_PROPERTIES = 2048  # of one object. GPT-OSS's template looks each up in the list of those that are required
MOST_NESTING = 64  # of objects and lists, as they are written
MOST_VALUES = 1 << 17


def check_json(name: str, value: Json) -> None:
    """For what a template walks and prints, in Python: an indented value costs its size times its depth."""
    level = [value]
    count = 0
    for _ in range(MOST_NESTING + 1):
        level = [own for own in level if isinstance(own, dict | list)]
        if not level:
            return
        count += sum(map(len, level))
        if count > MOST_VALUES:
            raise ValueError(f"there are more than {MOST_VALUES:,} JSON values in {name}")
        objects = [own for own in level if isinstance(own, dict)]
        if any(max(len(own), len(listed(own.get("required")))) > MOST_PROPERTIES for own in objects):
            raise ValueError(f"an object in {name} has more than {MOST_PROPERTIES:,} properties")
        level = [member for own in level for member in _members(own)]
    raise ValueError(f"the JSON in {name} is nested more than {MOST_NESTING} deep")


def check_length(name: str, schemas: Json) -> None:
    if len(json.dumps(schemas)) > MOST_SCHEMA_BYTES:
        raise ValueError(f"{name} may be no longer than {MOST_SCHEMA_BYTES:,} bytes")


def check_depth(name: str, schema: Schema) -> None:
    """Each part is visited once. A reference to a part that is still being visited adds no depth."""
    heights: dict[int, int] = {}

    def height(part: Json, depth: int) -> int:
        if not isinstance(part, dict | list):
            return 0
        if depth + heights.get(id(part), 1) > MOST_SCHEMA_DEPTH:
            raise ValueError(f"{name} is nested more than {MOST_SCHEMA_DEPTH} deep, counting through its references")
        if id(part) not in heights:
            heights[id(part)] = tallest = 0
            members = list(_members(part))
            if isinstance(part, dict) and isinstance(part.get("$ref"), str):
                members.append(target(part["$ref"], schema))
            for member in members:
                tallest = max(tallest, height(member, depth + 1))
            heights[id(part)] = tallest + 1
        return heights[id(part)]

    height(schema, 0)


def _members(value: dict[str, Json] | list[Json]) -> Iterable[Json]:
    return value.values() if isinstance(value, dict) else value
