"""Granite's calls: a JSON list after <|tool_call|>."""

import json
from collections.abc import Sequence

from moezoo.text.dialects.base import Dialect
from moezoo.text.dialects.hermes import JsonCallReader, json_call_grammar
from moezoo.text.grammar import Grammar
from moezoo.text.schemas import Schema


class Granite(Dialect):
    name = "granite"
    sign = "<|tool_call|>"
    openers = "<|tool_call|>", "<tool_call>"
    call_readers = (JsonCallReader,)
    ends = ("<|end_of_text|>",)
    tool_role = "tool_response"  # its template prints any role, and the model knows this one

    def end_tokens(self) -> Sequence[str]:
        """Its only end is the checkpoint's own."""
        return ()

    def written_calls(self, calls: list[Schema]) -> str:
        return f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"

    def calls_grammar(self, grammar: Grammar) -> str:
        call = json_call_grammar(grammar)
        return f'"[" {call} (", " {call})* "]"' if grammar.may_repeat else f'"[" {call} "]"'
