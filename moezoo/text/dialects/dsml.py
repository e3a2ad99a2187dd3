"""DSML, the calls of DeepSeek-V3.2 and V4: elements in which each argument says whether it is a string."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
import math
import re
from collections.abc import Container

from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.elements import ElementArguments, ElementReader, Elements
from moezoo.text.grammar import Grammar
from moezoo.text.schemas import Json, loads

TOKEN = "｜DSML｜"
ELEMENTS = Elements(
    f'<{TOKEN}invoke name="',
    f"</{TOKEN}invoke>",
    f'<{TOKEN}parameter name="',
    f"</{TOKEN}parameter>",
    f"</{TOKEN}function_calls>",
    '">',
)
ARGUMENT = re.compile('([^"]*)" string="(true|false)">(.*)', re.DOTALL)


class DsmlReader(ElementReader):
    elements = ELEMENTS

    def key_and_value(self, text: str, name: str) -> tuple[str, Json]:
        if not (found := ARGUMENT.fullmatch(text)):
            raise ValueError("the argument does not say whether it is a string")
        return found[1], found[3] if found[2] == "true" else loads(found[3])

    def opening(self, text: str) -> tuple[str, str, bool | None] | None:
        found = ARGUMENT.fullmatch(text)
        return (found[1], found[3], found[2] == "true") if found else None


class DsmlV4Reader(DsmlReader):
    elements = ELEMENTS._replace(block_end=f"</{TOKEN}tool_calls>")


class _Arguments(ElementArguments):
    elements = ELEMENTS

    def opening(self, is_string: bool) -> str:
        return '" string="true">' if is_string else '" string="false">'


class Dsml(Dialect):
    name = "dsml"
    sign = TOKEN
    openers = (f"<{TOKEN}function_calls>",)
    call_readers = (DsmlReader,)
    ends = ("<｜end▁of▁sentence｜>",)
    switch = "thinking"
    joins_replies = True
    most_messages: float = 1024
    needs_every_result = True  # V3.2's template counts them to close their block

    def calls_grammar(self, grammar: Grammar) -> str:
        closer = self.openers[0].replace("<", "</")
        return f"NEWLINE {grammar.several(_Arguments.call(grammar))} {grammar.mark(closer)}"


class DsmlV4(Dsml):
    """Only the element around the calls has another name."""

    name = "dsml-v4"
    openers = (f"<{TOKEN}tool_calls>",)
    call_readers = (DsmlV4Reader,)
    most_messages = math.inf

    @classmethod
    def recognises(cls, place: Container[str]) -> bool:
        return TOKEN in place and "tool_calls>" in place
