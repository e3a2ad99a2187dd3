"""/v1/chat/completions"""

import json
from typing import Annotated, Literal

from pydantic import Field, model_validator

from moezoo.server.choices import ChoicesWriter
from moezoo.server.content import Content, Parts
from moezoo.server.fields import (
    MOST_MESSAGES,
    MOST_TOOLS,
    VERBOSITY,
    Call,
    ChoicesBody,
    Effort,
    Format,
    Function,
    Many,
    Part,
    functions_only,
)
from moezoo.server.generation import Generation, Update
from moezoo.server.service import Service
from moezoo.server.spec import Scored
from moezoo.server.writer import Events, Writer, new_id
from moezoo.text.calls import ToolCall
from moezoo.text.grammar import Constraints
from moezoo.text.schemas import Json, Schema
from moezoo.text.template import Chat, Message, leading_system, thinking_variables


class PastCall(Part):
    id: str = ""
    function: Call


class ChatMessage(Part):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Parts = Content()
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: Many[PastCall] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _readable(cls, fields: Json) -> Json:
        if not isinstance(fields, dict):
            return fields
        if fields.get("function_call"):
            raise ValueError("function_call is not supported; send tool_calls")
        if fields.get("audio") and not fields.get("content"):
            return fields | dict(content=[dict(type="audio")])
        return fields

    @property
    def message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        calls = [(call.id, call.function.call) for call in self.tool_calls]
        content = Content("\n".join(filter(None, [self.content.text, self.refusal])), self.content.images)
        return content.message(role, self.reasoning_content or self.reasoning, calls, self.tool_call_id, self.name)


class Tool(Part):
    type: Literal["function"] = "function"
    function: Function


class NamedChoice(Part):
    type: Literal["function"]
    function: Call


class ResponseFormat(Format):
    """The schema is one level down, except in llama.cpp's form."""

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, fields: Json) -> Json:
        if not isinstance(fields, dict) or not isinstance(named := fields.get("json_schema"), dict):
            return fields
        return fields | {key: named[key] for key in ("schema", "name", "description") if named.get(key) is not None}


class ChatBody(ChoicesBody):
    messages: Many[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: Annotated[Many[Tool], functions_only("function")] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat.model_validate({})
    reasoning_effort: Effort | None = None
    verbosity: str = ""
    chat_template_kwargs: dict[str, Json] = Field(default_factory=dict)
    continue_final_message: bool = True
    add_generation_prompt: bool = False  # beside a message that is continued. vLLM's clients send the two together
    modalities: Many[Literal["text"]] = Field(default_factory=list)

    def prepare(self, service: Service) -> Writer:
        functions = [tool.function for tool in self.tools]
        variables = thinking_variables(self.reasoning_effort) | self.chat_template_kwargs
        chat = Chat([own.message for own in self.messages], [function.tool for function in functions], variables)
        if self.verbosity in VERBOSITY:
            chat.messages.insert(leading_system(chat.messages), Message("system", VERBOSITY[self.verbosity]))
        chat.thinking_budget = self.budget()
        chat.response_format = self.response_format.shown
        chat.continues = self.continue_final_message and not self.add_generation_prompt
        is_opened = not (chat.continues and self.messages[-1].role == "assistant")
        if is_opened and "add_generation_prompt" in self.model_fields_set and not self.add_generation_prompt:
            raise ValueError("add_generation_prompt can be false only if the assistant's last message is continued")
        choice = self.tool_choice
        constraints = Constraints(
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.function.name,
            self.parallel_tool_calls,
            self.response_format.demanded,
            frozenset(function.name for function in functions if function.strict),
        )
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        options = self.options(self.max_completion_tokens or self.max_tokens, logprobs=logprobs)
        return ChatWriter(service, service.chat(chat, constraints, options), self.stream_options.include_usage)


class ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    chunk_kind = "chat.completion.chunk"
    whole_kind = "chat.completion"

    def __init__(self, service: Service, generation: Generation, includes_usage: bool) -> None:
        super().__init__(service, generation, includes_usage)
        kinds = "reasoning", "content", "tool_call", "logprobs"
        self.said: list[dict[str, list[Json]]] = [{kind: [] for kind in kinds} for _ in generation.choices]

    def nothing(self) -> Schema:
        return dict(delta={})

    def start(self) -> Events:
        for choice in self.generation.choices:
            yield self.chunk(choice.index, delta=dict(role="assistant"))

    def update(self, update: Update) -> Events:
        index = update.choice.index
        said = self.said[index]
        deltas: list[Schema] = []
        for kind, value in update.pieces:
            calls = said["tool_call"]
            if kind == "call_start":
                calls.append(_call(str(value), ""))
                deltas.append(dict(tool_calls=[calls[-1] | dict(index=len(calls) - 1)]))
            elif kind == "arguments":
                deltas.append(dict(tool_calls=[dict(index=len(calls) - 1, function=dict(arguments=value))]))
            elif isinstance(value, ToolCall) and not update.choice.stream.reader.streams_calls:
                calls.append(_call(value.name, json.dumps(value.arguments, ensure_ascii=False)))
            elif kind in ("content", "reasoning"):
                said[kind].append(value)
                deltas.append(dict(content=value) if kind == "content" else self.reasoning(str(value)))
        ends = update.choice.spec.end_tokens
        logprobs = [self.logprob(scored) for scored in update.logprobs if scored.token not in ends]
        said["logprobs"] += logprobs
        for place, delta in enumerate(deltas or [{}] * bool(logprobs)):
            yield self.chunk(index, delta=delta, logprobs=dict(content=logprobs) if logprobs and not place else None)
        if update.finish_reason:
            self.reasons[index] = update.finish_reason
            yield self.chunk(index, finish_reason=update.finish_reason)

    def all_of(self, index: int) -> Schema:
        said = self.said[index]
        message: Schema = dict(role="assistant", content="".join(said["content"]))
        if not said["content"] and (said["tool_call"] or said["reasoning"]):
            message["content"] = None
        if said["reasoning"]:
            message |= self.reasoning("".join(said["reasoning"]))
        if said["tool_call"]:
            message["tool_calls"] = said["tool_call"]
        is_scored = self.generation.choices[index].spec.logprobs is not None
        return dict(message=message, logprobs=dict(content=said["logprobs"]) if is_scored else None)

    def reasoning(self, text: str) -> Schema:
        return dict.fromkeys(self.service.settings.reasoning_fields, text)

    def logprob(self, scored: Scored) -> Schema:
        def entry(token: int, logprob: float | None) -> Schema:
            return dict(token=self.spelt(token), logprob=logprob, bytes=list(self.service.vocabulary.bytes_of(token)))

        return entry(scored.token, scored.logprob) | dict(top_logprobs=[entry(*other) for other in scored.top])


def _call(name: str, arguments: str) -> Schema:
    return dict(id=new_id("call_"), type="function", function=dict(name=name, arguments=arguments))
