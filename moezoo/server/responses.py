"""/v1/responses, without any state: a request holds its whole history."""

from itertools import groupby
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from moezoo.server.content import Content, Parts, Text, loaded_tool, text_for, type_of
from moezoo.server.fields import (
    MOST_MESSAGES,
    MOST_TOOLS,
    VERBOSITY,
    Body,
    Call,
    Effort,
    Format,
    Function,
    Many,
    Part,
    ToolName,
    is_function,
)
from moezoo.server.response_events import FailedResponse, ResponseWriter, full_name
from moezoo.server.service import ContextOverflow, Service
from moezoo.server.writer import Writer
from moezoo.text.calls import ToolCall
from moezoo.text.grammar import Constraints
from moezoo.text.schemas import Json, Schema
from moezoo.text.template import Chat, Message, thinking_variables

# A request that names one of these expects the server to run it. No agent sends them unasked.
HOSTED_TOOLS = "file_search", "code_interpreter", "mcp"
ITEMS = "message", "reasoning", "function_call", "function_call_output"


class MessageItem(Part):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts = Content()
    status: str = ""


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""


class CallItem(Call):
    type: Literal["function_call"]
    call_id: str = ""
    namespace: str | None = None

    @property
    def call(self) -> ToolCall:
        return ToolCall(full_name(self.namespace, self.name), self.arguments)


class Tool(Function):
    namespace: ToolName | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)

    @property
    def tool(self) -> Schema:
        return super().tool | dict(name=self.full_name)


class OutputItem(Part):
    type: Literal["function_call_output"]
    call_id: str = ""
    output: Parts = Content()


def _as_items(value: Json) -> Json:
    items = [dict(role="user", content=value)] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return list(map(_readable, items)) if len(items) <= MOST_MESSAGES else items


def _readable(item: Json) -> Json:
    """As one of the items that a template can show."""
    if not isinstance(item, dict) or type_of(item) in (*ITEMS, "additional_tools"):
        return item
    match type_of(item) or item.get("type") or "message":
        case "message":
            return item | dict(type="message")
        case "custom_tool_call":  # of a tool that takes free text
            return item | dict(type="function_call", arguments=dict(input=item.get("input")))
        case "custom_tool_call_output":
            return item | dict(type="function_call_output")
        case "item_reference":
            raise ValueError("item_reference is not supported, since the server stores no responses")
        case str():
            return dict(type="message", role="developer", content=text_for(item))
    return item


def _functions_only(tools: Json, namespace: Json = None) -> Json:
    if not isinstance(tools, list):
        return tools
    if len(tools) > MOST_TOOLS:
        raise ValueError(f"there may be at most {MOST_TOOLS:,} tools")
    functions = []
    for tool in tools:
        kind = type_of(tool)
        if kind in HOSTED_TOOLS or (kind == "namespace" and namespace):
            raise ValueError(f"a tool of type {kind} is not supported{' in a namespace' if namespace else ''}")
        if kind == "namespace":
            if not isinstance(tool.get("tools"), list):
                raise ValueError("a namespace needs a list of tools")
            members = _functions_only(tool["tools"], tool.get("name"))
            if members and isinstance(members[0], dict) and tool.get("description"):  # it has no other place
                words = tool["description"], members[0].get("description")
                members[0] = members[0] | dict(description="\n\n".join(map(str, filter(None, words))))
            functions += members
        elif is_function(tool, "function"):
            functions.append(tool | dict(namespace=namespace) if namespace and isinstance(tool, dict) else tool)
    return functions


Tools = Annotated[Many[Tool], Field(max_length=MOST_TOOLS), BeforeValidator(lambda tools: _functions_only(tools))]


class ToolsItem(Part):
    type: Literal["additional_tools"]
    tools: Tools = Field(default_factory=list)


Item = Annotated[MessageItem | ReasoningItem | CallItem | OutputItem | ToolsItem, Field(discriminator="type")]


class NamedChoice(Part):
    type: Literal["function"]
    name: str


class TextOptions(Part):
    format: Format = Format.model_validate({})
    verbosity: str = ""


class Reasoning(Part):
    effort: Effort | None = None
    max_tokens: int | None = Field(default=None, ge=0)


class ResponseBody(Body):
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
        added = {tool.full_name: tool for item in self.input if isinstance(item, ToolsItem) for tool in item.tools}
        listed = {tool.full_name for tool in self.tools}
        tools = self.tools + [tool for name, tool in added.items() if name not in listed]
        if len(tools) > MOST_TOOLS:
            raise ValueError(f"there may be at most {MOST_TOOLS:,} tools")
        # With no tool at the top, a template would not say how to call one.
        late = frozenset(tool.full_name for tool in tools[len(self.tools) :] if self.tools)
        chat = Chat(self.messages(late), [function.tool for function in tools], variables, late_tools=late)
        chat.thinking_budget = self.budget(self.reasoning.max_tokens)
        chat.response_format = self.text.format.shown
        last = self.input[-1]
        chat.continues = isinstance(last, MessageItem) and last.status != "completed"
        choice = self.tool_choice
        constraints = Constraints(
            choice if isinstance(choice, str) else "required",
            None if isinstance(choice, str) else choice.name,
            self.parallel_tool_calls,
            self.text.format.demanded,
            frozenset(function.full_name for function in tools if function.strict),
        )
        settings = self.model_dump(include={"tool_choice", "parallel_tool_calls", "max_output_tokens"})
        settings["tools"] = [dict(type="function", **function.model_dump()) for function in tools]
        try:
            generation = service.chat(chat, constraints, self.options(self.max_output_tokens))
        except ContextOverflow as error:
            raise FailedResponse(service, str(error)) if self.stream else error from None
        return ResponseWriter(service, generation, settings)

    def messages(self, late_tools: frozenset[str]) -> list[Message]:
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
                elif isinstance(item, ToolsItem):
                    shown = [loaded_tool(tool.tool) for tool in item.tools if tool.full_name in late_tools]
                    messages += [Message("system", "\n".join(shown))] if shown else []
        return messages


def _is_assistants(item: Item) -> bool:
    return item.role == "assistant" if isinstance(item, MessageItem) else isinstance(item, ReasoningItem | CallItem)


def _assistants_message(items: list[Item]) -> Message:
    said = [item.content for item in items if isinstance(item, MessageItem)]
    words = Content("\n".join(own.text for own in said if own.text), sum((own.images for own in said), ()))
    thoughts = [item.content or item.summary for item in items if isinstance(item, ReasoningItem)]
    calls = [(item.call_id, item.call) for item in items if isinstance(item, CallItem)]
    return words.message("assistant", "\n".join(filter(None, thoughts)), calls)
