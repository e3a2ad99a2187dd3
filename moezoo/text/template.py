"""From a conversation to a prompt. Templates differ in what they can show, so the history is fitted to each."""

import inspect
import json
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from moezoo.engine.prefix import shared_length
from moezoo.text.calls import ToolCall
from moezoo.text.schemas import Json, Schema
from moezoo.text.vocabulary import Vocabulary

Dialect = Literal["harmony", "glm", "granite", "hermes", "plain"]  # how a model writes a call
SIGNS: dict[str, Dialect] = {
    "<|channel|>": "harmony",
    "<arg_key>": "glm",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
}
ENDS = {
    "harmony": ("<|return|>", "<|call|>"),
    "glm": ("<|user|>", "<|observation|>", "<|endoftext|>"),
    "hermes": ("<|im_end|>",),
}
# The three that templates know, for each that clients send.
EFFORTS = dict(none="low", minimal="low", low="low", medium="medium", high="high", xhigh="high", max="high")
HARMONY_ANSWER = "<|channel|>final<|message|>"
# As variables these would reach transformers itself, and one of them is a template.
RESERVED = {
    "messages",
    *inspect.signature(PreTrainedTokenizerFast.apply_chat_template).parameters,
    *inspect.signature(render_jinja_template).parameters,
} - {"documents"}


@dataclass
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, ToolCall]] = field(default_factory=list)  # each with its id
    call_id: str = ""  # that a tool's message answers


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Schema] = field(default_factory=list)  # each with a name, and perhaps a description and parameters
    variables: dict[str, Json] = field(default_factory=dict)  # for the template


def thinking_variables(effort: str | None, think: bool | None = None) -> dict[str, Json]:
    variables: dict[str, Json] = {}
    if effort is not None:
        variables = dict(reasoning_effort=EFFORTS[effort], enable_thinking=effort != "none")
    return variables if think is None else variables | dict(enable_thinking=think)


class Template:
    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = Vocabulary(tokenizer)
        self.source = str(tokenizer.chat_template or "")
        self.takes_tools = "tools" in self.source
        signs = [sign for sign in SIGNS if sign in self.source]
        if self.takes_tools:  # a template that shows no call leaves the syntax to the model's training
            signs += [sign for sign in SIGNS if sign in self.vocabulary.controls] + ["<tool_call>"]
        self.dialect: Dialect = SIGNS[signs[0]] if signs else "plain"
        self.reasons = self.dialect == "harmony" or "think>" in self.source or "<think>" in self.vocabulary.controls

    def end_tokens(self, configured: int | Sequence[int] | None) -> list[int]:
        """The model's own, and those that end a turn in its dialect."""
        configured = self.tokenizer.eos_token_id if configured is None else configured
        listed = [] if configured is None else [configured] if isinstance(configured, int) else list(configured)
        controls = self.vocabulary.controls
        return sorted({*listed, *(controls[end] for end in ENDS.get(self.dialect, ()) if end in controls)})

    def render(self, chat: Chat) -> str:
        """The prompt, for `Vocabulary.encode`. A template's refusal is a ValueError."""
        if not self.source:
            raise ValueError("this model has no chat template, so it can only continue a text")
        if chat.tools and not self.takes_tools:
            raise ValueError("this model's chat template takes no tools")
        if reserved := RESERVED & chat.variables.keys():
            raise ValueError(f"chat_template_kwargs cannot set {', '.join(sorted(reserved))}")
        quoted = self.vocabulary.quoted
        variables = quoted(chat.variables)
        skips_analysis = self.dialect == "harmony" and variables.get("enable_thinking") is False
        if skips_analysis:
            variables.setdefault("reasoning_effort", "low")
        messages = self._fitted(chat.messages)
        names = {identity: call.name for message in messages for identity, call in message.calls}
        functions = map(_for_harmony, chat.tools) if self.dialect == "harmony" else chat.tools
        tools = [dict(type="function", function=quoted(function)) for function in functions]
        text = self._apply([self._fields(message, names) for message in messages], tools, variables)
        return text + HARMONY_ANSWER if skips_analysis and not tools else text  # a call needs a header of its own

    def forks(self, chat: Chat, ids: list[int]) -> list[int]:
        """The lengths of this prompt that later ones will share: the next turn's, and another conversation's.

        A template rewrites a reply once a user has answered it: the reasoning goes, back to the last user's message.
        """
        next_turn = [*chat.messages, Message("assistant", "."), Message("user", ".")]
        another = [*chat.messages[: _leading_system(chat.messages)], Message("user", "\N{SECTION SIGN}")]
        lengths = []
        for messages in (next_turn, another):
            try:
                later = self.vocabulary.encode(self.render(replace(chat, messages=messages)))
            except ValueError:  # the template insists on some order of roles
                continue
            lengths.append(shared_length(later, ids))
        return lengths

    def _apply(self, messages: list[Schema], tools: list[Json], variables: dict[str, Json]) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages, tools=tools or None, add_generation_prompt=True, tokenize=False, **variables
                )
            )
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the model's chat template failed: {error}") from error

    def _shows(self, words: str, *messages: Schema) -> bool:
        try:
            return words in self._apply([dict(role="user", content="."), *messages], [], {})
        except ValueError:
            return False

    @cached_property
    def _shows_late_system(self) -> bool:
        return self._shows("late_probe", dict(role="system", content="late_probe"), dict(role="user", content="."))

    @cached_property
    def _calls_shown(self) -> int:
        """Of two in one message."""
        names = "first_probe", "second_probe"
        calls = [dict(id=name, type="function", function=dict(name=name, arguments={})) for name in names]
        return sum(self._shows(name, dict(role="assistant", content="", tool_calls=calls)) for name in names)

    def _fitted(self, messages: list[Message]) -> list[Message]:
        """Late system messages stay in place: moving them to the front would spoil every cached prefix."""
        start = _leading_system(messages)
        fitted = [Message("system", "\n\n".join(message.content for message in messages[:start]))] if start else []
        while start < len(messages):
            message = messages[start]
            stop = start + 1
            while message.calls and stop < len(messages) and messages[stop].role == "tool":
                stop += 1
            if message.calls:
                fitted += self._exchange(message, messages[start + 1 : stop])
            elif message.role == "system" and not self._shows_late_system:
                fitted.append(replace(message, role="user"))
            else:
                fitted.append(message)
            start = stop
        return fitted

    def _exchange(self, message: Message, results: list[Message]) -> list[Message]:
        """Templates show no ids, so only their order ties results to calls."""
        places = {identity: place for place, (identity, _) in enumerate(message.calls)}
        if all(result.call_id in places for result in results):
            results = sorted(results, key=lambda result: places[result.call_id])
        if self.dialect == "harmony":  # its template has one place for the words before a call
            words = "\n".join(text for text in (message.reasoning, message.content) if text)
            message = replace(message, reasoning=words, content="")
        if self._calls_shown != 1:
            return [message, *results]
        exchange = []
        for place, call in enumerate(message.calls):
            exchange.append(Message("assistant", calls=[call]) if place else replace(message, calls=[call]))
            exchange += results[place : place + 1]
        return exchange + results[len(message.calls) :]

    def _fields(self, message: Message, names: dict[str, str]) -> Schema:
        quoted = self.vocabulary.quoted
        fields = dict(role=message.role, content=quoted(message.content))
        if message.reasoning:
            fields |= dict.fromkeys(("reasoning_content", "thinking"), quoted(message.reasoning))
        if message.role == "tool":
            fields |= quoted(dict(tool_call_id=message.call_id, name=names.get(message.call_id, "")))
        if message.role == "tool" and self.dialect == "granite":  # its template prints any role, and it knows this one
            fields["role"] = "tool_response"
        calls = [
            quoted(dict(id=identity, type="function", function=call._asdict())) for identity, call in message.calls
        ]
        if calls and self._calls_shown:
            fields["tool_calls"] = calls
        elif calls:
            fields["content"] += self._written([call["function"] for call in calls])
        return fields

    def _written(self, calls: list[Schema]) -> str:
        """As the model wrote them, for a template that shows only content."""
        if self.dialect == "granite":
            return f"<|tool_call|>{json.dumps(calls, ensure_ascii=False)}"
        return "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls)


def _leading_system(messages: list[Message]) -> int:
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def _for_harmony(tool: Schema) -> Schema:
    """Its template adds the description to a string, and likewise the default of an enum or a oneOf."""
    tool = deepcopy(tool)
    tool.setdefault("description", "")
    properties = tool.get("parameters", {}).get("properties")
    for schema in properties.values() if isinstance(properties, dict) else ():
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if is_choice and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])
    return tool
