"""The reader and the grammar of calls that look like XML: an element for each call, and in it one for each argument."""

import re
from collections.abc import Mapping
from functools import cache
from typing import ClassVar, NamedTuple

from llguidance import regex_to_lark

from moezoo.text.calls import NAME, Mark, ToolCall
from moezoo.text.dialects.arguments import FREE_KEY, Arguments
from moezoo.text.dialects.hermes import JsonExtent
from moezoo.text.dialects.tags import CallReader, TagReader
from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.partial import LONGEST_TOKEN, BareArguments
from moezoo.text.schemas import Json, typed


class Elements(NamedTuple):
    """The markers. An opening one stops where the name or the key starts."""

    call: str
    call_end: str
    argument: str
    argument_end: str
    block_end: str
    after_name: str  # of a call or an argument


class _Argument:
    """The text after an argument's opening marker, as it arrives."""

    def __init__(self, elements: Elements) -> None:
        self.elements = elements
        self.quoted_calls = 0  # that have begun in it and not ended
        self._parts: list[str] = []
        self._end: int | None = None  # among the parts, of a closing tag that only white space has followed
        self._in_head = False  # of a quoted call, before its first argument
        self._has_newline = False  # since that closing tag, or the start of that call
        self._json: JsonExtent | None = JsonExtent()
        self._json.feed(elements.argument)  # it may open the quotes around the key

    def add(self, part: str, marker: str) -> None:
        if marker in (self.elements.call, self.elements.argument_end):
            self._in_head, self._has_newline = marker == self.elements.call, False
        if marker == self.elements.argument_end:
            self._end = len(self._parts)
        elif part.strip(" \t\r\n"):
            self._end = None
        self._has_newline |= "\n" in part
        self._parts.append(part)
        if self._json and self._json.feed(part) is not None:
            self._json = None

    @property
    def is_closed(self) -> bool:
        return self._end is not None and self._tags_count

    @property
    def begins_call(self) -> bool:
        """Whether an argument's marker here would be the first of a quoted call."""
        return self._in_head and self._tags_count

    @property
    def text(self) -> str:
        return "".join(self._parts[: self._end])

    @property
    def _tags_count(self) -> bool:
        """A string inside a list or an object may hold any tags, but no newline."""
        return self._has_newline or not (self._json and self._json.depth > 0 and self._json.quote == '"')


class _PartialArgument:
    """Streams an argument's key and value, up to the first marker in it."""

    def __init__(self, reader: "ElementReader", arguments: BareArguments) -> None:
        self.reader = reader
        self.arguments = arguments
        self.is_open = False
        self._held = ""  # the start, until it shows the key; then a newline that may only pad the value
        self._has_stopped = False

    def add(self, part: str, marker: str) -> None:
        self._has_stopped |= marker in self.reader.markers or len(self._held) > LONGEST_TOKEN
        if self._has_stopped:
            return
        text = self._held + part
        if not self.is_open:
            self._held = text
            if not (opening := self.reader.opening(text)):
                return
            key, text, is_text = opening
            self.arguments.open(key, is_text)
            self.is_open = True
        self._held = "\n" * text.endswith("\n")
        self.arguments.add(text.removesuffix("\n"))

    def close(self, key: str, value: Json) -> None:
        if not self.is_open:
            self.arguments.open(key)
        self.arguments.close(value)


class ElementReader(CallReader):
    """Nothing is escaped, so a closing tag ends a value only if another argument or the call's end follows it.

    A value may quote whole calls. If one only seemed to begin, that shows at the end, and the text is read again.
    """

    elements: ClassVar[Elements]
    words: ClassVar[Mapping[str, Json]] = {}  # other spellings of true, false and null

    def __init__(self, reader: TagReader, held: list[str], nests: bool = True) -> None:
        super().__init__(reader, held)
        self._nests = nests
        self._has_nested = False
        self._head: list[str] | None = None  # the text after a call's opening marker, while that is being read
        self._argument: _Argument | None = None
        self._call: ToolCall | None = None  # it is given only once something follows that may follow a call
        self._partial: _PartialArgument | None = None

    def __init_subclass__(cls) -> None:
        cls.markers = cls.elements[:-1]

    def key_and_value(self, text: str, name: str) -> tuple[str, Json]:
        """From the text between an argument's markers. It is a ValueError if that is malformed."""
        key, found, value = text.partition(self.elements.after_name)
        if not found:
            raise ValueError("the key does not end")
        return key, typed(self.bare(value), key, self.reader.parameters.get(name, {}), self.words)

    def opening(self, text: str) -> tuple[str, str, bool | None] | None:
        """From the start of that text: the key, the value so far, and whether the syntax says that it is a string."""
        key, _, value = text.partition(self.elements.after_name)
        return (key, value, None) if value else None

    def bare(self, value: str) -> str:
        """Without what the syntax puts around every value."""
        return value

    def read(self, part: str) -> str:
        marker = part if isinstance(part, Mark) else ""
        try:
            if self._argument:
                self._read_argument(part, marker, self._argument)
            elif self._head is not None:
                self._read_head(part, marker, self._head)
            else:
                self._read_between_calls(part, marker)
        except ValueError:
            self.give_up()
            return part
        self.held.append(part)
        self.is_quoting = self._argument is not None
        return ""

    def end(self) -> None:
        last = next((part for part in reversed(self.held) if not part.isspace()), "")
        if self._argument and self._has_nested and last == self.elements.block_end:
            self._read_again()
        elif self._call and not self._argument:
            self.reader.add_call(self._call)
        else:
            self.give_up()

    def _read_between_calls(self, part: str, marker: str) -> None:
        if part.isspace():
            return
        if marker != self.elements.call and not (self._call and marker == self.elements.block_end):
            raise ValueError("no call begins")
        if self._call:
            self.reader.add_call(self._call)
            self._call, self.held = None, []
        self._head = []
        self.is_over = marker == self.elements.block_end

    def _read_head(self, part: str, marker: str, head: list[str]) -> None:
        if not marker:
            head.append(part)
            return
        name, found, rest = "".join(head).partition(self.elements.after_name)
        goes_on = marker in (self.elements.argument, self.elements.call_end)
        if not (found and goes_on and NAME.fullmatch(name)) or rest.strip():
            raise ValueError("the call has no name")
        self._head, self._call = None, ToolCall(name, {})
        self._argument = _Argument(self.elements) if marker == self.elements.argument else None
        if self._argument and self.reader.streams_calls and self._nests and not self._has_nested:
            self._partial = _PartialArgument(self, BareArguments(self.reader, name))

    def _read_argument(self, part: str, marker: str, argument: _Argument) -> None:
        assert self._call
        is_next, is_last = marker == self.elements.argument, marker == self.elements.call_end
        if (is_next or is_last) and argument.is_closed and not argument.quoted_calls:
            key, value = self.key_and_value(argument.text, self._call.name)
            self._call.arguments[key] = value
            self._argument = _Argument(self.elements) if is_next else None
            partial, self._partial = self._partial, None
            if partial and is_next and not self._has_nested:  # with a quoted call, the text may yet be read again
                partial.close(key, value)
                self._partial = _PartialArgument(self, partial.arguments)
            return
        if is_next and self._nests and argument.begins_call:
            argument.quoted_calls += 1
            self._has_nested = True
        elif is_last and argument.is_closed:
            argument.quoted_calls -= 1
        argument.add(part, marker)
        if self._partial:
            self._partial.add(part, marker)

    def _read_again(self) -> None:
        openers = {
            own for dialect in self.reader.dialects if type(self) in dialect.call_readers for own in dialect.openers
        }
        flat = type(self)(self.reader, [], nests=False)
        for part in self.held:
            is_opener = isinstance(part, Mark) and part in openers
            if is_opener and (flat.is_over or not flat.held):
                flat = type(self)(self.reader, [part], nests=False)
            elif rest := part if flat.is_over else flat.read(part):
                self.reader.say("content", rest)
        if not flat.is_over:
            flat.end()


class ElementArguments(Arguments):
    """A newline follows each element."""

    elements: ClassVar[Elements]
    padding = ""  # on each side of a value

    @classmethod
    def call(cls, grammar: Grammar) -> str:
        """The expression for one call of any tool."""
        elements = cls.elements
        ways = [
            f"{literal(name + elements.after_name)} NEWLINE {cls(grammar, name).expression()}"
            for name in grammar.functions
        ]
        return grammar.rule(
            f"{grammar.mark(elements.call)} {either(ways)} NEWLINE? {grammar.mark(elements.call_end)} NEWLINE"
        )

    def argument(self, key: str | None, values: list[str]) -> str:
        elements = self.elements
        if key is not None and re.search(f"[<{re.escape(elements.after_name)}]", key):
            raise ValueError(f"this model cannot write the key {key!r}")
        written = FREE_KEY if key is None else literal(key)
        return self.grammar.rule(f"{self.grammar.mark(elements.argument)} {written} {either(values)}")

    def opening(self, is_string: bool) -> str:
        """What comes between a key and its value."""
        return self.elements.after_name + self.padding

    def string(self, pattern: str | None) -> str:
        grammar, end = self.grammar, self.elements.argument_end
        opening = literal(self.opening(is_string=True))
        padded = f"({pattern}) {literal(self.padding)}" if pattern else None
        if not grammar.is_text(end):
            return f"{opening} {grammar.text_until(end, padded)} NEWLINE"
        # One terminal, since the lexer never gives back what a pattern has taken of the closing tag.
        plain = grammar.rule(_unambiguous(self.elements), "STRING")
        text = grammar.rule(f"(({padded or 'TEXT'}) & {plain}) {literal(end)} NEWLINE", "STRING")
        return f"{opening} {text}"

    def other(self, expression: str) -> str:
        end = self.grammar.mark(self.padding + self.elements.argument_end)
        return f"{literal(self.opening(is_string=False))} {expression} {end} NEWLINE"


@cache
def _unambiguous(elements: Elements) -> str:
    """Text that may mention the tags, but in which the reader sees neither a value's end nor another call's start.

    Lark's ~ would be shorter, but beside a maxLength llguidance then runs out of memory proving that a way is closed.
    """
    unended = _unless(elements.argument_end, then=r"[ \t\r]*[^ \t\r\n<][^<]*")
    patterns = f"[^<]*({unended})*", f"[^<]*({_unless(elements.call)})*({_unless(elements.argument)})*"
    return " & ".join(f"/{regex_to_lark(pattern)}/" for pattern in patterns)


def _unless(marker: str, then: str = "") -> str:
    """A pattern for the text from one "<" up to the next. It starts with the marker only if `then` matches the rest."""
    rest = then
    for character in reversed(marker[1:]):
        rest = f"([^<{character}][^<]*|{character}{rest})?" if rest else f"([^<{character}][^<]*)?"
    return f"<{rest}"
