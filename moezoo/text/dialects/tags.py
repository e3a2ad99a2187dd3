"""The reader of every dialect that puts reasoning between two tags, and opens its calls with a third."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence

from moezoo.text.calls import Mark, ToolCall
from moezoo.text.reader import Reader
from moezoo.text.schemas import Schema

MALFORMED = "a tool call is malformed or was cut off"


class CallReader(ABC):
    """Reads what follows an opener, and gives the calls to `reader`. `held` is the opener and any space after it."""

    markers: tuple[str, ...] = ()  # inside a call, or at its end
    is_quoting = False  # whether a marker here is part of an argument

    def __init__(self, reader: "TagReader", held: list[str]) -> None:
        self.reader = reader
        self.held = held
        self.is_over = False  # once it is set, the reply goes on as text

    @staticmethod
    def begins(part: str) -> bool:
        """Whether a call that starts with this text, which may be a single character, is in this syntax."""
        return True

    @abstractmethod
    def read(self, part: str) -> str:
        """A run of text, or a `Mark`. Returns what it has not read of it."""

    def end(self) -> None:
        """The reply is over, and the call is not."""
        self.give_up()

    def give_up(self) -> None:
        self.reader.keep_as_content("".join(self.held), MALFORMED)
        self.is_over = True


class Tags:
    """What a `TagReader` needs to know of a dialect."""

    thinking = "<think>", "</think>"
    openers: tuple[str, ...] = ()  # of calls. The grammar writes the first
    call_readers: tuple[type[CallReader], ...] = ()
    ends: tuple[str, ...] = ()  # of a turn
    ends_are_ordinary = False  # whether ordinary text may spell them, as HTML does </s>

    @classmethod
    def call_markers(cls) -> tuple[str, ...]:
        return *cls.openers, *(marker for reader in cls.call_readers for marker in reader.markers)


class TagReader(Reader):
    """It reads any of `dialects`, since `parse_reply` has no template to choose one by.

    With `verbatim`, no marker counts once the content has begun: it is JSON, whose strings may hold anything.
    """

    def __init__(
        self,
        parameters: dict[str, Schema],
        markers: Collection[str],
        dialects: Sequence[type[Tags]],
        verbatim: bool = False,
    ) -> None:
        super().__init__(parameters, markers)
        self.dialects = dialects
        self.verbatim = verbatim
        # For each tag, whether reasoning follows it.
        self.thinking = {tag: tag == dialect.thinking[0] for dialect in dialects for tag in dialect.thinking}
        self._openers = {opener for dialect in dialects for opener in dialect.openers}
        self._ends = {end for dialect in dialects for end in dialect.ends}
        self._opened: list[str] = []  # an opener and white space, until the text after them shows the syntax
        self._call: CallReader | None = None
        self._trial: TagReader | None = None  # reads on from a call that was opened inside the reasoning
        self._tried: list[str] = []

    @property
    def is_thinking(self) -> bool:
        return self.is_reasoning and not (self._trial and (self._trial._call or self._trial._opened))

    def read(self, part: str) -> None:
        while part:  # a call may end in the middle of a part
            part = self._read_part(part)

    def _read_part(self, part: str) -> str:
        """Returns what is still to be read."""
        call = (self._trial or self)._call
        marker = part if isinstance(part, Mark) and not (call and call.is_quoting) else ""
        if marker in self._ends and not self.verbatim:
            self.end(finished=True)
        elif self._trial and self.thinking.get(marker) is False:
            self._judge_trial(closed=True)
            self.is_reasoning = False
        elif self._trial:
            self._tried.append(part)
            self._trial.read(part)
        elif self._call:
            rest = self._call.read(part)
            if self._call.is_over:
                self._call = None
            return rest
        elif not self._opened:
            self._read_text(part)
        elif part.isspace():
            self._opened.append(part)
        else:
            self._open_call(part)
            return part
        return ""

    def end(self, finished: bool) -> None:
        if self._trial:
            self._judge_trial(closed=False)
        if self._call:
            self._call.end()
        if self._opened:
            self.keep_as_content("".join(self._opened), MALFORMED)
        if finished and self.is_reasoning:
            self._answer_with_the_reasoning()
        self._call = None
        self._opened = []
        self.is_reasoning = False

    def _read_text(self, part: str) -> None:
        marker = part if isinstance(part, Mark) and not (self.verbatim and self._said["content"]) else ""
        if marker in self.thinking:
            self.is_reasoning = self.thinking[marker]
        elif marker in self._openers and not self.is_reasoning:
            self._opened = [part]
        elif marker in self._openers and not self.verbatim:
            self._trial = TagReader(self.parameters, self.markers, self.dialects)
            self._tried = []
            self._read_part(part)
        else:
            self.say("reasoning" if self.is_reasoning else "content", part)

    def _open_call(self, part: str) -> None:
        held = self._opened
        self._opened = []
        readers = (own for dialect in self.dialects if held[0] in dialect.openers for own in dialect.call_readers)
        if reader := next((own for own in readers if own.begins(part.lstrip())), None):
            self._call = reader(self, held)
        else:
            self.keep_as_content("".join(held), MALFORMED)

    def _judge_trial(self, closed: bool) -> None:
        """Calls are real if they end the reasoning. If the model went on thinking, it only quoted them."""
        trial = self._trial
        assert trial is not None
        self._trial = None
        trial.end(finished=False)
        if not trial._calls or (closed and trial._said["content"]):
            self.say("reasoning", "".join(self._tried))
            return
        self.is_reasoning = False
        self.problems += trial.problems
        for kind, value in trial.take():
            if isinstance(value, ToolCall):
                self.add_call(value)
            else:
                self.say(kind, value)
