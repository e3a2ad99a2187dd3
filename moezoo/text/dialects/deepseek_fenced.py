"""The calls of DeepSeek-V3 and R1: V3.1's markers, with the name after the separator and the JSON in a code fence."""

from collections.abc import Container

from moezoo.text.dialects.deepseek import SECTION, DeepSeek
from moezoo.text.dialects.sections import section_grammar
from moezoo.text.grammar import Grammar, literal

FENCE, FENCE_END = "\n```json\n", "\n```"


class DeepSeekFenced(DeepSeek):
    name = "deepseek-fenced"
    between_calls = "\n"

    @classmethod
    def recognises(cls, place: Container[str]) -> bool:
        return cls.sign in place and "```json" in place

    def written_call(self, name: str, arguments: str) -> str:
        return f"function{SECTION.separator}{name}{FENCE}{arguments}{FENCE_END}"

    def calls_grammar(self, grammar: Grammar) -> str:
        def inside(name: str, arguments: str) -> str:
            head = f'"function" {grammar.mark(SECTION.separator)}'
            return f"{head} {literal(name + FENCE)} {arguments} {literal(FENCE_END)}"

        return section_grammar(grammar, SECTION, inside)
