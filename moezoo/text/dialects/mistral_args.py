"""Mistral's later calls: each is [TOOL_CALLS], a name, perhaps [CALL_ID] and an id, and then [ARGS] and JSON."""

from collections.abc import Container

from moezoo.text.calls import NAME, Mark, ToolCall
from moezoo.text.dialects.hermes import JsonCallReader, JsonExtent
from moezoo.text.dialects.mistral import ID, Mistral
from moezoo.text.dialects.tags import CallReader, TagReader
from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.partial import JsonArguments
from moezoo.text.schemas import loads_or_text


class ArgsReader(CallReader):
    """One call, which ends where its JSON does."""

    markers = "[CALL_ID]", "[ARGS]"

    def __init__(self, reader: TagReader, held: list[str]) -> None:
        super().__init__(reader, held)
        self._head: list[str] = []
        self._arguments: list[str] | None = None
        self._extent = JsonExtent()
        self._partial: JsonArguments | None = None

    def read(self, part: str) -> str:
        marker = part if isinstance(part, Mark) and not self.is_quoting else ""
        if marker and (self._arguments is not None or marker not in self.markers):
            self.give_up()
            return part
        if self._arguments is None:
            self.held.append(part)
            self._head.append(part)
            self._arguments = [] if marker == "[ARGS]" else None
            return ""
        length = self._extent.feed(part)
        self.is_quoting = bool(self._extent.quote)
        self.held.append(part[:length])
        self._arguments.append(part[:length])
        if self._partial is None:
            self._partial = JsonArguments(self.reader, "".join(self._head[:-1]).partition("[CALL_ID]")[0].strip())
        self._partial.feed(part[:length])
        if length is None:
            return ""
        name = self._partial.name
        arguments = loads_or_text("".join(self._arguments))
        if NAME.fullmatch(name) and isinstance(arguments, dict):
            self.reader.add_call(ToolCall(name, arguments))
            self.is_over = True
        else:
            self.give_up()
        return part[length:]


class MistralArgs(Mistral):
    name = "mistral-args"
    call_readers = JsonCallReader, ArgsReader

    @classmethod
    def recognises(cls, place: Container[str]) -> bool:
        return cls.sign in place and "[ARGS]" in place

    def calls_grammar(self, grammar: Grammar) -> str:
        identity = f"({grammar.mark('[CALL_ID]')} /{ID}/)?" if "[CALL_ID]" in self.source else ""
        ways = [
            f"{literal(name)} {identity} {grammar.mark('[ARGS]')} {grammar.json_arguments(name, parameters)}"
            for name, parameters in grammar.functions.items()
        ]
        return grammar.several(grammar.rule(either(ways)), grammar.mark("[TOOL_CALLS]"))
