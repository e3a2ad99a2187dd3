"""What a chat template shows, found by trying it. Most templates drop in silence whatever they do not know."""

import secrets
from collections.abc import Callable
from functools import cached_property

from moezoo.text.calls import ToolCall
from moezoo.text.effort import levels_of
from moezoo.text.schemas import Json, Schema

MARK = secrets.token_hex(16)  # no template has it, and no client can write it
USER = dict(role="user", content=".")
CALLS = ToolCall("first_probe", dict(key="value")), ToolCall("second_probe", dict(key="value"))
# Mistral's templates insist on ids of nine characters.
CALL_FIELDS = [dict(id=call.name[:9], type="function", function=call._asdict()) for call in CALLS]


class Probes:
    """`apply` is the template, for messages, tools and variables. It refuses with a ValueError."""

    def __init__(self, apply: Callable[[list[Schema], list[Schema], dict[str, Json]], str]) -> None:
        self._apply = apply

    @cached_property
    def efforts(self) -> list[str]:
        return levels_of(lambda level: self._prompt(USER, reasoning_effort=level, enable_thinking=True) or None)

    @cached_property
    def shows_format(self) -> bool:
        return MARK in self._prompt(USER, response_format=dict(description=MARK))

    @cached_property
    def shows_names(self) -> bool:
        return MARK in self._prompt(USER | dict(name=MARK))

    @cached_property
    def shows_system(self) -> bool:
        return MARK in self._prompt(dict(role="system", content=MARK), USER)

    @cached_property
    def shows_late_system(self) -> bool:
        return MARK in self._prompt(USER, dict(role="system", content=MARK), USER)

    @cached_property
    def has_default_system(self) -> bool:
        """Whether a client's system prompt takes the place of the template's own."""
        return len(self._prompt(USER)) > len(self._prompt(dict(role="system", content="."), USER))

    @cached_property
    def shows_results(self) -> bool:
        call = dict(role="assistant", content="", **(dict(tool_calls=CALL_FIELDS[:1]) if self.calls_shown else {}))
        result = dict(role="tool", content=MARK, tool_call_id=CALL_FIELDS[0]["id"], name=CALLS[0].name)
        return MARK in self._prompt(USER, call, result)

    @cached_property
    def calls_shown(self) -> int:
        """Of two in one message."""
        return sum(call.name in self.with_calls for call in CALLS)

    @cached_property
    def with_calls(self) -> str:
        return self._prompt(USER, dict(role="assistant", content="", tool_calls=CALL_FIELDS))

    def _prompt(self, *messages: Schema, **variables: Json) -> str:
        """Empty if the template refuses."""
        try:
            return self._apply(list(messages), [], variables)
        except ValueError:
            return ""
