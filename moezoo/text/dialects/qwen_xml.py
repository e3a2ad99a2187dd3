"""Calls as <function=NAME> and <parameter=KEY> in <tool_call>, which Qwen3-Coder introduced."""

from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.elements import ElementArguments, ElementReader, Elements
from moezoo.text.grammar import Grammar

ELEMENTS = Elements("<function=", "</function>", "<parameter=", "</parameter>", "</tool_call>", ">")
WORDS = {"True": True, "False": False, "None": None}  # the templates print these as Python does


class QwenXmlReader(ElementReader):
    elements = ELEMENTS
    words = WORDS

    @staticmethod
    def begins(part: str) -> bool:
        return part == ELEMENTS.call

    def opening(self, text: str) -> tuple[str, str, bool | None] | None:
        found = super().opening(text)
        return found and (found[0], found[1].removeprefix("\n"), None)

    def bare(self, value: str) -> str:
        return value.removeprefix("\n").removesuffix("\n")


class _Arguments(ElementArguments):
    elements = ELEMENTS
    words = WORDS
    padding = "\n"


class QwenXml(Dialect):
    name = "qwen-xml"
    sign = "<parameter="
    openers = ("<tool_call>",)
    call_readers = (QwenXmlReader,)
    ends = ("<|im_end|>",)

    def calls_grammar(self, grammar: Grammar) -> str:
        call = f"NEWLINE {_Arguments.call(grammar)} {grammar.mark('</tool_call>')} NEWLINE?"
        return grammar.several(call, grammar.mark("<tool_call>"))
