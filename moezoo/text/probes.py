"""What a chat template shows, found by trying it. Most templates drop in silence whatever they do not know."""

import secrets
from collections.abc import Callable
from functools import cached_property

from moezoo.text.calls import ToolCall
from moezoo.text.effort import levels_of
from moezoo.text.schemas import Json, Schema

MARK = secrets.token_hex(16)  # no template has it, and no client can write it
BEFORE = secrets.token_hex(16)
USER = dict(role="user", content=".")
CALLS = ToolCall("first_probe", dict(key="value")), ToolCall("second_probe", dict(key="value"))


class Probes:
    """`apply` is the template, for messages, tools and variables. It refuses with a ValueError.

    `call_id` is the dialect's. A template may insist on the form of an id, or show a call's name only there.
    """

    def __init__(
        self,
        apply: Callable[[list[Schema], list[Schema], dict[str, Json]], str],
        call_id: Callable[[str, str, int], str],
    ) -> None:
        self._apply = apply
        self._calls = [
            dict(id=call_id(call.name[:9], call.name, index), type="function", function=call._asdict())
            for index, call in enumerate(CALLS)
        ]
        self._result = dict(role="tool", content=MARK, tool_call_id=self._calls[0]["id"], name=CALLS[0].name)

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
        """Where it stands, after either speaker. Some templates move it to the front."""
        histories = [USER | dict(content=BEFORE)], [USER, dict(role="assistant", content=BEFORE)]
        texts = (self._prompt(*history, dict(role="system", content=MARK), USER) for history in histories)
        return all(MARK in text.partition(BEFORE)[2] for text in texts)

    @cached_property
    def insists_on_turns(self) -> bool:
        """Whether it refuses two messages in a row from one speaker."""
        return bool(self._prompt(USER)) and not self._prompt(USER, USER)

    @cached_property
    def has_default_system(self) -> bool:
        """Whether a client's system prompt takes the place of the template's own."""
        return len(self._prompt(USER)) > len(self._prompt(dict(role="system", content="."), USER))

    @cached_property
    def shows_results(self) -> bool:
        call = dict(role="assistant", content="", **(dict(tool_calls=self._calls[:1]) if self.calls_shown else {}))
        return MARK in self._prompt(USER, call, self._result)

    @cached_property
    def shows_stray_results(self) -> bool:
        """Those that follow no call."""
        return MARK in self._prompt(USER, self._result)

    @cached_property
    def shows_words_before_calls(self) -> bool:
        text = self._prompt(USER, dict(role="assistant", content=MARK, tool_calls=self._calls[:1]))
        return CALLS[0].name in text.partition(MARK)[2]

    @cached_property
    def calls_shown(self) -> int:
        """Of two in one message."""
        return sum(call.name in self.with_calls for call in CALLS)

    @cached_property
    def with_calls(self) -> str:
        return self._prompt(USER, dict(role="assistant", content="", tool_calls=self._calls))

    def _prompt(self, *messages: Schema, **variables: Json) -> str:
        """Empty if the template refuses."""
        try:
            return self._apply(list(messages), [], variables)
        except ValueError:
            return ""
