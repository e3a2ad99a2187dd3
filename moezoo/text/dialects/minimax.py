"""MiniMax-M2's calls: <invoke> and <parameter> elements, all in one <minimax:tool_call>."""

from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.elements import ElementArguments, ElementReader, Elements
from moezoo.text.grammar import Grammar

ELEMENTS = Elements('<invoke name="', "</invoke>", '<parameter name="', "</parameter>", "</minimax:tool_call>", '">')


class MiniMaxReader(ElementReader):
    elements = ELEMENTS


class _Arguments(ElementArguments):
    elements = ELEMENTS


class MiniMax(Dialect):
    name = "minimax"
    sign = "<minimax:tool_call>"
    openers = ("<minimax:tool_call>",)
    call_readers = (MiniMaxReader,)
    ends = ("[e~[",)
    before_calls = "GAP? NEWLINE?"  # its template writes three newlines after the reasoning

    def calls_grammar(self, grammar: Grammar) -> str:
        return f"NEWLINE {grammar.several(_Arguments.call(grammar))} {grammar.mark(ELEMENTS.block_end)}"
