"""What all dialects share about a tool call."""

import re
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from moezoo.text.schemas import Json, Schema

NAME = re.compile(r"[\w.:/-]+")


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Json]


class Mark(str):
    """A marker of the model's syntax, as opposed to text that spells one."""

    __slots__ = ()


def around_control(marker: str, controls: Container[str]) -> tuple[str, str, str]:
    """Like `str.partition`, at the longest control token in a marker. Some markers are a token with text around it."""
    for length in range(len(marker), 0, -1):
        for start in range(len(marker) - length + 1):
            if marker[start : start + length] in controls:
                return marker.partition(marker[start : start + length])
    return marker, "", ""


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
