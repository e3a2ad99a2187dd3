"""From generated tokens to the pieces of a reply, in constant time for each.

A marker that has a token of its own counts only as that token. So a model can quote `</think>` in plain letters.
"""

import codecs
from bisect import bisect_left
from collections.abc import Sequence

from moezoo.text.calls import Mark, ToolCall, around_control, parameters_by_name
from moezoo.text.reader import Continued, Piece, Reader, Scanner
from moezoo.text.schemas import Schema
from moezoo.text.template import Template
from moezoo.text.vocabulary import Vocabulary

TOKEN = "\ud800"  # for the scanner, it precedes a control token inside a longer marker. No bytes decode to it


class Stops:
    """Ends a text before the first stop string, and holds back what may begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings = sorted(strings)
        self.found: str | None = None
        self._held = ""

    def feed(self, text: str) -> str:
        """A match must end in the new text, and a place that has begun no string is never looked at again."""
        held = len(self._held)
        text = self._held + text
        starts = [(text.find(string, max(0, held - len(string) + 1)), string) for string in self.strings]
        if matches := [(start, string) for start, string in starts if start >= 0]:
            start, self.found = min(matches)
            self._held = ""
            return text[:start]
        start = max(0, len(text) - max(map(len, self.strings)))
        while start < len(text) and not self._begins_one(text[start:]):
            start += 1
        self._held = text[start:]
        return text[:start]

    def _begins_one(self, text: str) -> bool:
        place = bisect_left(self.strings, text)
        return place < len(self.strings) and self.strings[place].startswith(text)

    def flush(self) -> str:
        held = self._held
        self._held = ""
        return held


class ReplyStream:
    """Special tokens other than the markers give no text. Stop strings apply to the content alone."""

    def __init__(self, vocabulary: Vocabulary, reader: Reader, stops: Sequence[str] = ()) -> None:
        self.vocabulary = vocabulary
        self.reader = reader
        self.stops = Stops(stops)
        self._marks = {vocabulary.controls[text]: Mark(text) for text in reader.markers if text in vocabulary.controls}
        others = [
            around_control(text, vocabulary.controls) for text in reader.markers if text not in vocabulary.controls
        ]
        self._inner = {vocabulary.controls[control]: TOKEN + control for _, control, _ in others if control}
        self._scanner = Scanner([before + (control and TOKEN + control) + after for before, control, after in others])
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    @classmethod
    def raw(cls, vocabulary: Vocabulary, stops: Sequence[str] = ()) -> "ReplyStream":
        return cls(vocabulary, Reader({}, trims=False), stops=stops)

    @classmethod
    def after(
        cls,
        template: Template,
        prompt: str,
        tools: Sequence[Schema] = (),
        stops: Sequence[str] = (),
        verbatim: bool = False,  # the answer is constrained, and no marker in it counts
        continued: Continued = None,
    ) -> "ReplyStream":
        reader = template.dialect.reader(parameters_by_name(tools), prompt, continued, verbatim)
        if continued:
            reader.resume(continued)
        return cls(template.vocabulary, reader, stops)

    def put(self, token: int) -> list[Piece]:
        """Any token but the one that ends the turn."""
        if token in self._marks:
            self._read(b"", final=True)
            self.reader.read(self._marks[token])
        elif token in self._inner:
            self._scan(self._characters.decode(b"", final=True) + self._inner[token], final=False)
        elif token not in self.vocabulary.special:
            self._read(self.vocabulary.bytes_of(token), final=False)
        return self._take()

    def end(self, finished: bool) -> list[Piece]:
        """`finished` says that the model ended its turn, and was not cut off."""
        self._read(b"", final=True)
        self.reader.end(finished)
        self.reader.break_call()
        pieces = self._take()
        return [*pieces, Piece("content", held)] if (held := self.stops.flush()) else pieces

    def _read(self, data: bytes, final: bool) -> None:
        self._scan(self._characters.decode(data, final), final)

    def _scan(self, text: str, final: bool) -> None:
        for part in self._scanner.feed(text, final):
            self.reader.read(type(part)(part.replace(TOKEN, "")))

    def _take(self) -> list[Piece]:
        if not self.stops.strings:
            return self.reader.take()
        pieces = []
        for kind, value in self.reader.take():
            if self.stops.found is not None:
                break
            is_content = kind == "content" and not isinstance(value, ToolCall)
            if text := self.stops.feed(str(value)) if is_content else self.stops.flush():
                pieces.append(Piece("content", text))
            if not is_content:
                pieces.append(Piece(kind, value))
        return pieces
