"""Mistral's calls up to 2024, as in Mixtral 8x22B and Nemo: a JSON list after [TOOL_CALLS]."""

import hashlib
import re

from moezoo.text.dialects.base import Apply, Dialect
from moezoo.text.dialects.hermes import JsonCallReader, json_call_grammar
from moezoo.text.dialects.tags import CallReader
from moezoo.text.grammar import Grammar, literal
from moezoo.text.schemas import Json, Schema

ID = "[A-Za-z0-9]{9}"


class Mistral(Dialect):
    name = "mistral"
    sign = "[TOOL_CALLS]"
    thinking = "[THINK]", "[/THINK]"
    openers = ("[TOOL_CALLS]",)
    call_readers: tuple[type[CallReader], ...] = (JsonCallReader,)
    ends = ("</s>",)
    ends_are_ordinary = True

    def call_id(self, given: str, name: str, index: int) -> str:
        """The templates refuse any other form. A call keeps its id as the conversation grows."""
        return given if re.fullmatch(ID, given) else hashlib.sha256(str(index).encode()).hexdigest()[:9]

    def render(
        self, apply: Apply, messages: list[Schema], tools: list[Schema], variables: dict[str, Json], start: Schema
    ) -> str:
        # The templates show the tools before every message that equals the last user's, so each is made to differ.
        messages = [self._with_reasoning(own) | dict(place=place) for place, own in enumerate(messages)]
        users = [own for own in messages if own["role"] == "user"]
        if users and messages[0]["role"] == "system" and "[SYSTEM_PROMPT]" not in self.source:
            # The template would put it there too, but only if that message came last.
            users[-1]["content"] = f"{messages.pop(0)['content']}\n\n{users[-1]['content']}"
        return super().render(apply, messages, tools, variables, start)

    def calls_grammar(self, grammar: Grammar) -> str:
        key, quote, comma = literal(', "id": "'), literal('"'), literal(", ")
        call = json_call_grammar(grammar, f"({key} /{ID}/ {quote})?")
        return f'" "? "[" {grammar.several(call, comma)} "]"'

    def _with_reasoning(self, message: Schema) -> Schema:
        """A template that knows reasoning takes it as a part of the content."""
        opener, closer = self.thinking
        if "thinking" not in message or opener not in self.source or "reasoning_content" in self.source:
            return message
        return message | dict(content=opener + message["thinking"] + closer + message["content"])
