"""DeepSeek-V3.1's calls: a section in which each has a name and JSON arguments."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)
import json

from moezoo.text.dialects.base import Apply, Dialect
from moezoo.text.dialects.sections import Section, SectionReader, section_grammar
from moezoo.text.grammar import Grammar, literal
from moezoo.text.probes import Probes
from moezoo.text.schemas import Json, Schema

OPENER = "<｜tool▁calls▁begin｜>"
SECTION = Section("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁end｜>")


class DeepSeekReader(SectionReader):
    """It reads the fenced form too, which has the same markers."""

    section = SECTION

    def name_and_arguments(self, head: str, body: str) -> tuple[str, str]:
        if head != "function" or not body.endswith("```"):
            return head, body
        name, _, arguments = body.removesuffix("```").partition("```")
        return name.strip(), arguments.removeprefix("json").strip()

    def name_before(self, head: str, body: str) -> str:
        return body.partition("```")[0].strip() if head == "function" and "```" in body else head


class DeepSeek(Dialect):
    """Its templates take no tools. They disagree on the form of arguments, and some garble a second round of calls."""

    name = "deepseek"
    sign = SECTION.separator
    openers = (OPENER,)
    call_readers = (DeepSeekReader,)
    ends = ("<｜end▁of▁sentence｜>",)
    switch = "thinking"
    writes_tools = True
    writes_calls = True
    joins_replies = True
    between_calls = ""

    def knows_calls(self, probes: Probes) -> bool:
        return True

    def written_call(self, name: str, arguments: str) -> str:
        """What is between a call's markers."""
        return name + SECTION.separator + arguments

    def written_calls(self, calls: list[Schema]) -> str:
        texts = [self.written_call(own["name"], json.dumps(own["arguments"], ensure_ascii=False)) for own in calls]
        return OPENER + self.between_calls.join(SECTION.call + text + SECTION.call_end for text in texts) + SECTION.end

    def render(
        self, apply: Apply, messages: list[Schema], tools: list[Schema], variables: dict[str, Json], start: Schema
    ) -> str:
        if tools and "tools" not in self.source:
            system = [own["content"] for own in messages[:1] if own["role"] == "system"]
            content = "\n\n".join([*system, self._described(tools)])
            messages = [dict(role="system", content=content), *messages[len(system) :]]
        return super().render(apply, messages, tools, variables, start)

    def calls_grammar(self, grammar: Grammar) -> str:
        separator = grammar.mark(SECTION.separator)
        return section_grammar(grammar, SECTION, lambda name, arguments: f"{literal(name)} {separator} {arguments}")

    def _described(self, tools: list[Schema]) -> str:
        """Under the headings that V3.1's model card gives."""
        paragraphs = ["## Tools\nThese tools can be called:"]
        for tool in (own["function"] for own in tools):
            paragraphs.append(f"### {tool['name']}\nDescription: {tool.get('description', '')}")
            paragraphs.append(f"Parameters: {json.dumps(tool.get('parameters', {}), ensure_ascii=False)}")
        example = self.written_calls([dict(name="tool_name", arguments=dict(parameter="value"))])
        paragraphs.append(f"Write a call in exactly this form, with JSON that fits the tool's parameters:\n{example}")
        paragraphs.append(f"To make several calls, write them all before {SECTION.end}.")
        return "\n\n".join(paragraphs)
