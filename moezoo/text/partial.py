"""A call's arguments while they are being written, as the start of the JSON that the whole call will have.

Only a dialect's reader can say whether a call is sound, and only at its end. What is passed on here therefore always
lacks the closing brace. Wherever the text could still be read in two ways, the rest waits for the reader.
"""

import json
import re
from collections.abc import Iterator

from moezoo.text.calls import NAME
from moezoo.text.reader import Reader
from moezoo.text.schemas import Json, Schema, loads, typed

# Of a string's inside: plain text, or an escape that is whole. Half of a surrogate pair waits for the other.
STRING_RUN = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u(?![dD][89abAB])[0-9a-fA-F]{4})+'
)
TOKEN = re.compile(r'\s*(["{}\[\],:]|[^\s"{}\[\],:]+(?=[\s"{}\[\],:]))')  # outside a string
SPACED = {",": ", ", ":": ": "}
LONGEST_TOKEN = 512  # characters that may wait to become one
CALL_HEAD = re.compile(rf'\{{"name": "({NAME.pattern})", "(?:arguments|parameters)": \{{')
LONGEST_WORD = len("false")


def written(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)


class JsonTokens:
    """Rewrites JSON, as it arrives, the way `written` would write its value. It stops at anything that is not JSON."""

    def __init__(self) -> None:
        self.depth = 0  # after the last token
        self._held = ""
        self._in_string = False
        self._has_stopped = False

    def feed(self, text: str) -> Iterator[str]:
        if self._has_stopped:
            return
        text = self._held + text
        place = 0
        while found := (self._in_string and STRING_RUN.match(text, place)) or self._token_at(text, place):
            place = found.end()
            try:
                yield written(loads(f'"{found[0]}"'))[1:-1] if found.re is STRING_RUN else self._rewritten(found[1])
            except ValueError:
                self._has_stopped = True
                return
        self._held = text[place:] if self._in_string else text[place:].lstrip()
        self._has_stopped = len(self._held) > LONGEST_TOKEN

    def _token_at(self, text: str, place: int) -> re.Match[str] | None:
        return None if self._in_string and not text.startswith('"', place) else TOKEN.match(text, place)

    def _rewritten(self, token: str) -> str:
        self._in_string ^= token == '"'
        self.depth += (token in ("{", "[")) - (token in ("}", "]"))
        return SPACED.get(token, token) if token in '"{}[],:' else written(loads(token))


class JsonArguments:
    """For a call whose name is known, and whose arguments follow as a JSON object."""

    def __init__(self, reader: Reader, name: str) -> None:
        self.reader = reader
        self.name = name
        self._tokens = JsonTokens()
        self._is_over = not (reader.streams_calls and NAME.fullmatch(name))

    def feed(self, text: str) -> None:
        for token in () if self._is_over else self._tokens.feed(text):
            if not self.reader.is_in_call and token == "{":
                self.reader.begin_call(self.name)
            if not (self.reader.is_in_call and self._tokens.depth):
                self._is_over = True
                return
            self.reader.add_arguments(token)


class JsonCalls:
    """For an object with a name and arguments, or a list of them."""

    def __init__(self) -> None:
        self._tokens = JsonTokens()
        self._base: int | None = None  # the depth outside a call
        self._call: list[str] = []  # its tokens so far
        self._in_arguments = False

    def feed(self, text: str, reader: Reader) -> Iterator[str]:
        """Yields the JSON of each call of a list as it ends, since the next cannot begin until that is settled."""
        for token in self._tokens.feed(text):
            if self._base is None:
                self._base = int(token == "[")
            depth = self._tokens.depth - self._base
            if depth > 0 or self._call:
                self._call.append(token)
            self._in_arguments &= depth > 1
            if self._in_arguments:
                reader.add_arguments(token)
            elif depth == 2 and len(self._call) < LONGEST_TOKEN and (head := CALL_HEAD.fullmatch("".join(self._call))):
                reader.begin_call(head[1])
                reader.add_arguments("{")
                self._in_arguments = True
            elif depth <= 0 and self._call:
                call, self._call = "".join(self._call), []
                yield from [call] * self._base


class BareArguments:
    """For a call whose arguments come one by one, with no quotes around a string. Other values wait for their ends."""

    def __init__(self, reader: Reader, name: str) -> None:
        self.reader = reader
        self.parameters = reader.parameters.get(name, {})
        self._separator = ""
        self._key = ""
        self._start: list[str] | None = None  # of the value, until it shows whether that is a string
        self._is_text = False
        self._sent = 0  # characters of the value's JSON
        reader.begin_call(name)
        reader.add_arguments("{")

    def open(self, key: str, is_text: bool | None = None) -> None:
        """`is_text` is for a syntax that says so."""
        self.reader.add_arguments(f"{self._separator}{written(key)}: ")
        self._separator, self._key, self._sent = ", ", key, 0
        self._start = [] if is_text is None else None
        self._is_text = bool(is_text)

    def add(self, text: str) -> None:
        if self._start is not None:
            self._start.append(text)
            text = "".join(self._start)
            if len(text.strip()) <= LONGEST_WORD and len(text) < LONGEST_TOKEN:
                return
            self._start = None
            self._is_text = _is_surely_text(text, self._key, self.parameters)
        if self._is_text and text:
            piece = written(text)[bool(self._sent) : -1]
            self._sent += len(piece)
            self.reader.add_arguments(piece)

    def close(self, value: Json) -> None:
        self.reader.add_arguments(written(value)[self._sent :])


def _is_surely_text(start: str, key: str, parameters: Schema) -> bool:
    """Whether a value that starts so is a string, however it goes on."""
    if len(start.strip()) <= LONGEST_WORD:
        return False
    if start.lstrip()[0] not in '{["-0123456789':
        return True
    return all(typed(sample, key, parameters) == sample for sample in ("{}", "[]", '""', "0", "0.5"))
