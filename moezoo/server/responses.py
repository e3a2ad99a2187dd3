"""/v1/responses, without any state: a request holds its whole history."""

import json
import logging
from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from moezoo.server.content import Content, Parts, ResultParts, Text
from moezoo.server.fields import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Body,
    Call,
    Effort,
    Format,
    Function,
    Many,
    Part,
    ToolName,
)
from moezoo.server.generation import Generation, Update
from moezoo.server.refusal import Refusal
from moezoo.server.service import Service
from moezoo.server.writer import Events, Writer, new_id
from moezoo.text.calls import ToolCall
from moezoo.text.grammar import Constraints
from moezoo.text.schemas import Json, Schema
from moezoo.text.template import Chat, Message, thinking_variables

VERBOSITY = dict(low="Keep your answers brief.", high="Answer in full detail.")
# A request that names one of these expects the server to run it. No agent sends them unasked.
HOSTED_TOOLS = "file_search", "code_interpreter", "mcp"
_logged_types: set[str] = set()


class MessageItem(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Content()
    status: str = ""


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


def _full_name(namespace: str | None, name: str) -> str:
    """Templates know only a flat list of functions."""
    return f"{namespace}__{name}" if namespace else name


class CallItem(Call):
    type: Literal["function_call"]
    call_id: str = ""
    namespace: str | None = None

    @property
    def call(self) -> ToolCall:
        return ToolCall(_full_name(self.namespace, self.name), self.arguments)


class Tool(Function):
    namespace: ToolName | None = None

    @property
    def full_name(self) -> str:
        return _full_name(self.namespace, self.name)

    @property
    def tool(self) -> Schema:
        return super().tool | dict(name=self.full_name)


class OutputItem(Part):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: ResultParts = Content()


def _as_items(value: Json) -> Json:
    items = [dict(role="user", content=value)] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [item | dict(type=item.get("type") or "message") if isinstance(item, dict) else item for item in items]


def _functions_only(tools: Json, namespace: Json = None) -> Json:
    """Agents also offer tools that run at OpenAI, or take free text. A model that is not shown them does without."""
    if not isinstance(tools, list):
        return tools
    if len(tools) > MOST_TOOLS:
        raise ValueError(f"there may be at most {MOST_TOOLS:,} tools")
    functions = []
    for tool in tools:
        kind = (tool.get("type") or "function") if isinstance(tool, dict) else "function"
        if kind == "function":
            functions.append(tool | dict(namespace=namespace) if namespace and isinstance(tool, dict) else tool)
        elif kind in HOSTED_TOOLS or (kind == "namespace" and namespace):
            raise ValueError(f"a tool of type {kind} is not supported{' in a namespace' if namespace else ''}")
        elif not isinstance(kind, str):
            raise ValueError("a tool's type must be a string")
        elif kind == "namespace":
            if not isinstance(tool.get("tools"), list):
                raise ValueError("a namespace needs a list of tools")
            members = _functions_only(tool["tools"], tool.get("name"))
            if members and isinstance(members[0], dict) and tool.get("description"):  # it has no other place
                words = tool["description"], members[0].get("description")
                members[0] = members[0] | dict(description="\n\n".join(map(str, filter(None, words))))
            functions += members
        elif kind[:40] not in _logged_types and len(_logged_types) < 64:  # no client can fill the log
            _logged_types.add(kind[:40])
            logging.getLogger("moezoo").warning("the model is not shown a client's tool of type %r", kind[:40])
    return functions


Tools = Annotated[Many[Tool], Field(max_length=MOST_TOOLS), BeforeValidator(lambda tools: _functions_only(tools))]
Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem, Field(discriminator="type")]


class NamedChoice(Part):
    type: Literal["function"]
    name: str


class TextOptions(Part):
    format: Format = Format.model_validate({})
    verbosity: Literal["low", "medium", "high"] = "medium"


class Reasoning(Part):
    effort: Effort | None = None


class ResponseBody(Body):
    ignored = Body.ignored | {"stream_options"}

    input: Annotated[Many[Item], Field(min_length=1, max_length=MOST_MESSAGES), BeforeValidator(_as_items)]
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: dict[str, Json] = Field(default_factory=dict)
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    include: Many[str] = Field(default_factory=list)

    def prepare(self, service: Service) -> Writer:
        if "message.output_text.logprobs" in self.include:
            raise ValueError("include: logprobs are not supported here, only in the two routes for completions")
        variables = thinking_variables(self.reasoning.effort) | self.chat_template_kwargs
        chat = Chat(self.messages(), [function.tool for function in self.tools], variables)
        chat.response_format = self.text.format.shown
        last = self.input[-1]
        chat.continues = isinstance(last, MessageItem) and last.status != "completed"
        choice = self.tool_choice
        constraints = Constraints(
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.name,
            self.parallel_tool_calls,
            self.text.format.demanded,
            frozenset(function.full_name for function in self.tools if function.strict),
        )
        settings = self.model_dump(include={"tool_choice", "parallel_tool_calls", "max_output_tokens"})
        settings["tools"] = [dict(type="function", **function.model_dump()) for function in self.tools]
        return ResponseWriter(service, service.chat(chat, constraints, self.options(self.max_output_tokens)), settings)

    def messages(self) -> list[Message]:
        """An assistant's reasoning, words and calls are separate items, and become one message."""
        messages = [Message("system", self.instructions)] if self.instructions else []
        if self.text.verbosity in VERBOSITY:
            messages.append(Message("system", VERBOSITY[self.text.verbosity]))
        for is_assistants, group in groupby(self.input, _is_assistants):
            items = list(group)
            if is_assistants:
                messages.append(_assistants_message(items))
                continue
            for item in items:
                if isinstance(item, OutputItem):
                    messages.append(item.output.message("tool", call_id=item.call_id))
                elif isinstance(item, MessageItem):
                    messages.append(item.content.message("user" if item.role == "user" else "system"))
        return messages


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else not isinstance(item, OutputItem)


def _assistants_message(items: list[Item]) -> Message:
    said = [item.content for item in items if isinstance(item, MessageItem)]
    words = Content("\n".join(own.text for own in said if own.text), sum((own.images for own in said), ()))
    thoughts = [item.content or item.summary for item in items if isinstance(item, ReasoningItem)]
    calls = [(item.call_id, item.call) for item in items if isinstance(item, CallItem)]
    return words.message("assistant", "\n".join(filter(None, thoughts)), calls)


class ResponseWriter(Writer):
    def __init__(self, service: Service, generation: Generation, settings: Schema) -> None:
        super().__init__(service, generation)
        self.fields: Schema = settings | dict(
            id=new_id("resp_"), object="response", created_at=self.created, store=False
        )
        self.fields |= dict(model=service.settings.name, error=None, incomplete_details=None, usage=None)
        self.status = "in_progress"
        self.output: list[Schema] = []  # the items that are done
        self.count = 0
        self.kind = ""  # of the open item, if it is one of text
        self.item: Schema = {}
        self.texts: list[str] = []

    def start(self) -> Events:
        yield self.event("created", response=self.whole())
        yield from self.heartbeat()

    def heartbeat(self) -> Events:
        yield self.event("in_progress", response=self.whole() | dict(output=[]))

    def update(self, update: Update) -> Events:
        for kind, value in update.pieces:
            if kind != self.kind:
                yield from self.close_text("completed")
            if isinstance(value, ToolCall):
                yield from self.call(value)
                continue
            if kind != self.kind:
                yield from self.open_text(kind)
            self.texts.append(value)
            yield self.text_event("delta", delta=value)
        if update.finish_reason:
            self.status = "incomplete" if update.finish_reason == "length" else "completed"

    def end(self) -> Events:
        yield from self.close_text(self.status)
        usage = self.generation.usage
        self.fields["usage"] = dict(
            input_tokens=usage.prompt,
            output_tokens=usage.new,
            total_tokens=usage.prompt + usage.new,
            input_tokens_details=dict(cached_tokens=usage.cached, cache_write_tokens=0),
            output_tokens_details=dict(reasoning_tokens=usage.reasoning),
        )
        if self.status == "incomplete":
            self.fields["incomplete_details"] = dict(reason="max_output_tokens")
        yield self.event(self.status, response=self.whole())

    def failure(self, refusal: Refusal) -> Events:
        self.status = "failed"
        self.fields["error"] = dict(code="server_error", message=str(refusal))
        yield self.event("failed", response=self.whole(), error=refusal.body["error"])

    def whole(self) -> Schema:
        return self.fields | dict(status=self.status, output=self.output)

    def event(self, kind: str, **fields: Json) -> Schema:
        self.count += 1
        return dict(type=f"response.{kind}", sequence_number=self.count - 1, **fields)

    def item_event(self, kind: str, **fields: Json) -> Schema:
        return self.event(kind, item_id=self.item["id"], output_index=len(self.output), **fields)

    def text_event(self, stage: str, **fields: Json) -> Schema:
        if self.kind == "reasoning":
            return self.item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self.item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def part(self, text: str) -> Schema:
        if self.kind == "reasoning":
            return dict(type="reasoning_text", text=text)
        return dict(type="output_text", text=text, annotations=[])

    def open_item(self, **fields: Json) -> Events:
        self.item = dict(status="in_progress", **fields)
        yield self.event("output_item.added", output_index=len(self.output), item=self.item)

    def close_item(self, **fields: Json) -> Events:
        item = self.item | fields
        yield self.event("output_item.done", output_index=len(self.output), item=item)
        self.output = [*self.output, item]

    def open_text(self, kind: str) -> Events:
        self.kind = kind
        self.texts = []
        if kind == "reasoning":
            yield from self.open_item(id=new_id("rs_"), type="reasoning", summary=[], content=[])
        else:
            yield from self.open_item(id=new_id("msg_"), type="message", role="assistant", content=[])
        yield self.item_event("content_part.added", content_index=0, part=self.part(""))

    def close_text(self, status: str) -> Events:
        if self.kind:
            text = "".join(self.texts)
            yield self.text_event("done", text=text)
            yield self.item_event("content_part.done", content_index=0, part=self.part(text))
            yield from self.close_item(status=status, content=[self.part(text)])
        self.kind = ""

    def call(self, call: ToolCall) -> Events:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        identity = dict(id=new_id("fc_"), call_id=new_id("call_"))
        name = call.name
        for tool in self.fields["tools"]:
            if tool["namespace"] and _full_name(tool["namespace"], tool["name"]) == call.name:
                name = tool["name"]
                identity["namespace"] = tool["namespace"]
        yield from self.open_item(type="function_call", name=name, arguments="", **identity)
        yield self.item_event("function_call_arguments.delta", delta=arguments)
        yield self.item_event("function_call_arguments.done", name=name, arguments=arguments)
        yield from self.close_item(status="completed", arguments=arguments)
