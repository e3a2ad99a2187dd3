"""Kimi K2's calls: a section in which each has an id, functions.NAME:INDEX, and JSON arguments."""

import re

from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.sections import Section, SectionReader, section_grammar
from moezoo.text.grammar import Grammar, literal

SECTION = Section(
    "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"
)
APPEND = re.compile(r"set _ = (\w+\.\w+)\.append\((\w+)\)")
POP = re.compile(r"set (\w+) = (\w+\.\w+)\.pop\(0\)")


class KimiReader(SectionReader):
    section = SECTION

    def name_and_arguments(self, head: str, body: str) -> tuple[str, str]:
        name, _, index = head.removeprefix("functions.").rpartition(":")
        return name if index.isdecimal() else "", body


class Kimi(Dialect):
    name = "kimi"
    sign = "<|tool_calls_section_begin|>"
    openers = ("<|tool_calls_section_begin|>",)
    call_readers = (KimiReader,)
    ends = ("<|im_end|>",)
    switch = "thinking"

    def mended_source(self) -> str | None:
        """The copies made for llama.cpp change a list of ids in place, which transformers' sandbox forbids."""
        source = APPEND.sub(r"set \1 = \1 + [\2]", self.source)
        source = POP.sub(r"set \1 = \2[0] %}{% set \2 = \2[1:]", source)
        return None if source == self.source else source

    def call_id(self, given: str, name: str, index: int) -> str:
        """The id is the only place for the name, and a model that is shown other ids starts to write them."""
        return f"functions.{name}:{index}"

    def calls_grammar(self, grammar: Grammar) -> str:
        def inside(name: str, arguments: str) -> str:
            return f"{literal(f'functions.{name}:')} /[0-9]{{1,6}}/ {grammar.mark(SECTION.separator)} {arguments}"

        return section_grammar(grammar, SECTION, inside)
