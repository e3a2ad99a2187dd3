"""The reader and the grammar of a section of calls, each a head and JSON arguments between control tokens."""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from moezoo.text.calls import NAME, Mark, ToolCall
from moezoo.text.dialects.hermes import JsonExtent
from moezoo.text.dialects.tags import MALFORMED, CallReader, TagReader
from moezoo.text.grammar import Grammar, either
from moezoo.text.partial import JsonArguments
from moezoo.text.schemas import loads_or_text


class Section(NamedTuple):
    """The markers that follow the opener."""

    call: str
    separator: str
    call_end: str
    end: str


class SectionReader(CallReader):
    """The marker at the section's end may be missing."""

    section: ClassVar[Section]

    def __init__(self, reader: TagReader, held: list[str]) -> None:
        super().__init__(reader, held)
        self._fields: list[list[str]] = []  # the head and then the body of a call. Empty between calls
        self._extent: JsonExtent | None = None  # of the arguments, until they are complete
        self._has_call = False
        self._partial: JsonArguments | None = None

    def __init_subclass__(cls) -> None:
        cls.markers = cls.section

    @abstractmethod
    def name_and_arguments(self, head: str, body: str) -> tuple[str, str]:
        """From the texts on each side of the separator. The name is empty if there is none."""

    def name_before(self, head: str, body: str) -> str:
        """From the texts that precede the arguments."""
        return self.name_and_arguments(head, body)[0]

    def read(self, part: str) -> str:
        marker = part if isinstance(part, Mark) and not self.is_quoting else ""
        if not self._fields:
            return self._read_between_calls(part, marker)
        if marker and marker != (self.section.separator if len(self._fields) == 1 else self.section.call_end):
            self.give_up()
            return part
        self.held.append(part)
        if not marker:
            if self.reader.streams_calls and self._extent:
                self._stream(part)
            self._fields[-1].append(part)
            if self._extent and self._extent.feed(part) is not None:
                self._extent = None
            self.is_quoting = bool(self._extent and self._extent.quote)
        elif marker == self.section.separator:
            self._fields.append([])
            self._extent, self._partial = JsonExtent(), None
        else:
            self._close_call()
        return ""

    def end(self) -> None:
        if self._fields:
            self.give_up()

    def _stream(self, part: str) -> None:
        if self._partial is None and "{" in part:
            before, brace, rest = part.partition("{")
            head, body = ("".join(field) for field in self._fields)
            self._partial = JsonArguments(self.reader, self.name_before(head.strip(), (body + before).strip()))
            part = brace + rest
        if self._partial:
            self._partial.feed(part)

    def _read_between_calls(self, part: str, marker: str) -> str:
        if marker == self.section.call or part.isspace():
            self.held.append(part)
            self._fields = [[]] if marker else []
            return ""
        if not self._has_call:
            self.give_up()
            return part
        self.is_over = True
        if marker == self.section.end:
            return ""
        self.reader.say("content", "".join(self.held))
        return part

    def _close_call(self) -> None:
        head, body = ("".join(field).strip() for field in self._fields)
        name, text = self.name_and_arguments(head, body)
        arguments = loads_or_text(text or "{}")
        if NAME.fullmatch(name) and isinstance(arguments, dict):
            self.reader.add_call(ToolCall(name, arguments))
        else:  # the calls after it may be sound
            self.reader.keep_as_content("".join(self.held), MALFORMED)
        self.held, self._fields, self._extent, self._has_call = [], [], None, True


def section_grammar(grammar: Grammar, section: Section, inside: Callable[[str, str], str]) -> str:
    """`inside` gives what is between a call's markers, for a tool's name and the expression of its arguments."""
    ways = [inside(name, grammar.json_arguments(name, own)) for name, own in grammar.functions.items()]
    call = grammar.rule(f"{grammar.mark(section.call)} {either(ways)} {grammar.mark(section.call_end)}")
    return f"{grammar.several(call, 'NEWLINE?')} NEWLINE? {grammar.mark(section.end)}"
