"""Anthropic's /v1/messages"""

import json
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from moezoo.server.content import Content, Parts, attachment, joined, loaded_tool, text_for, type_of
from moezoo.server.fields import (
    MOST_MESSAGES,
    MOST_TOOLS,
    Body,
    Effort,
    Format,
    Function,
    Many,
    Part,
    Stops,
    functions_only,
)
from moezoo.server.generation import Generation, Update
from moezoo.server.refusal import Refusal
from moezoo.server.service import Service
from moezoo.server.writer import Events, Writer, new_id
from moezoo.text.calls import ToolCall
from moezoo.text.grammar import Constraints
from moezoo.text.schemas import Json, Schema, listed, mapped
from moezoo.text.template import Chat, Message, thinking_variables

BILLING = "x-anthropic-billing-header:"  # Claude Code's first line. It differs each time, and would spoil every prefix
BLOCKS = None, "text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result"
STOP_REASONS = dict(stop="end_turn", length="max_tokens", tool_calls="tool_use")


class TextBlock(Part):
    type: Literal["text"]
    text: str


class ImageBlock(Part):
    type: Literal["image"]
    source: Json = None


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class UseBlock(Part):
    type: Literal["tool_use"]
    id: str = ""
    name: str
    input: dict[str, Json] = Field(default_factory=dict)


class ResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str = ""
    content: Parts = Content()
    is_error: bool = False

    @property
    def message(self) -> Message:
        text = f"Error: {self.content.text}" if self.is_error else self.content.text
        return Message("tool", text, call_id=self.tool_use_id, images=self.content.images)


def _as_blocks(content: Json) -> Json:
    if not isinstance(content, list):
        return [dict(type="text", text=content)] if isinstance(content, str) else content
    return [dict(type="text", text=text_for(own)) if type_of(own) not in BLOCKS else own for own in content]


def _as_texts(content: Json) -> Json:
    return (
        [dict(type="text", text=text_for(own)) if type_of(own) == "image" else own for own in content]
        if isinstance(content, list)
        else content
    )


def _with_loaded_tools(fields: dict[str, Json]) -> dict[str, Json]:
    """Each `tool_reference` becomes the description of its tool."""
    tools = {
        tool["name"]: tool
        for tool in listed(fields.get("tools"))[:MOST_TOOLS]
        if isinstance(mapped(tool).get("name"), str)
    }

    def described(block: Json) -> Json:
        if type_of(block) == "tool_result" and isinstance(block.get("content"), list):
            return block | dict(content=list(map(referred, block["content"])))
        return referred(block)

    def referred(block: Json) -> Json:
        if type_of(block) != "tool_reference":
            return block
        name = str(block.get("tool_name"))
        tool = tools.pop(name, None)  # once, so that no body can multiply a schema
        text = loaded_tool(Tool.model_validate(tool).tool) if tool else f"The tool {name} was loaded."
        return dict(type="text", text=text)

    turns = [
        turn | dict(content=list(map(described, turn["content"])))
        if isinstance(mapped(turn).get("content"), list)
        else turn
        for turn in fields["messages"]
    ]
    return fields | dict(messages=turns)


Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | UseBlock | ResultBlock, Field(discriminator="type")]


class Turn(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Many[Block], BeforeValidator(_as_blocks)]

    @property
    def messages(self) -> list[Message]:
        """Results come first, since they answer the message before."""
        blocks = self.content
        results = [block.message for block in blocks if isinstance(block, ResultBlock)]
        shown = [block for block in blocks if isinstance(block, TextBlock | ImageBlock)]
        content = joined(block.text if isinstance(block, TextBlock) else attachment(dict(block)) for block in shown)
        reasoning = "\n".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        calls = [(block.id, ToolCall(block.name, block.input)) for block in blocks if isinstance(block, UseBlock)]
        return (
            results
            if results and not (content.text or reasoning or calls)
            else [*results, content.message(self.role, reasoning, calls)]
        )


class Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: Schema | None = Field(None, validation_alias=AliasChoices("input_schema", "parameters"))
    defer_loading: bool = False
    input_examples: Many[Json] = Field(default_factory=list)

    @property
    def tool(self) -> Schema:
        if not self.input_examples:
            return super().tool
        examples = f"Examples of input: {json.dumps(self.input_examples, ensure_ascii=False)}"
        return super().tool | dict(description="\n".join(filter(None, [self.description, examples])))


class ToolChoice(Part):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Part):
    type: str = "disabled"  # every other asks for some kind of thinking
    budget_tokens: int | None = Field(default=None, ge=0)


class OutputConfig(Part):
    effort: Effort | None = None
    format: Format = Format.model_validate({})


class MessageBody(Body):
    messages: Many[Turn] = Field(min_length=1, max_length=MOST_MESSAGES)
    system: Annotated[Many[TextBlock], BeforeValidator(_as_blocks), BeforeValidator(_as_texts)] = Field(
        default_factory=list
    )
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops = Field(default_factory=list)
    tools: Annotated[Many[Tool], functions_only("custom")] = Field(default_factory=list, max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: dict[str, Json] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _described(cls, fields: Json) -> Json:
        if not isinstance(mapped(fields).get("messages"), list) or len(fields["messages"]) > MOST_MESSAGES:
            return fields
        tools = listed(fields.get("tools"))
        if any((type_of(tool) or "").startswith("tool_search") for tool in tools):  # that search is not run here
            fields = fields | dict(tools=[tool | dict(defer_loading=False) if mapped(tool) else tool for tool in tools])
        return _with_loaded_tools(fields)

    @property
    def chat(self) -> Chat:
        texts = [own.text.partition("\n")[2] if own.text.startswith(BILLING) else own.text for own in self.system]
        system = "\n\n".join(filter(None, texts))
        messages = [Message("system", system)] if system else []
        messages += [message for turn in self.messages for message in turn.messages]
        variables = thinking_variables(self.output_config.effort, self.thinking.type != "disabled")
        tools = [tool.tool for tool in self.tools]
        shown = self.output_config.format.shown
        chat = Chat(messages, tools, variables | self.chat_template_kwargs, shown, continues=True)
        chat.thinking_budget = self.budget(self.thinking.budget_tokens)
        late = frozenset(tool.name for tool in self.tools if tool.defer_loading and tool.name != self.tool_choice.name)
        chat.late_tools = late if len(late) < len(tools) else frozenset()  # one must be there to load the others
        return chat

    def prepare(self, service: Service) -> Writer:
        choice = self.tool_choice
        constraints = Constraints(
            choice.type if choice.type in ("auto", "none") else "required",
            choice.name if choice.type == "tool" else None,
            not choice.disable_parallel_tool_use,
            self.output_config.format.demanded,
            frozenset(tool.name for tool in self.tools if tool.strict),
        )
        options = self.options(self.max_tokens)
        options.stop = self.stop_sequences
        return MessageWriter(service, service.chat(self.chat, constraints, options), self.thinking.type != "disabled")


class MessageWriter(Writer):
    def __init__(self, service: Service, generation: Generation, shows_thinking: bool) -> None:
        super().__init__(service, generation)
        self.shows_thinking = shows_thinking
        self.head = dict(id=new_id("msg_"), type="message", role="assistant", model=service.settings.name)
        self.stop: Schema = dict(stop_reason=None, stop_sequence=None)
        self.blocks: list[Schema] = []  # that are done
        self.kind = ""  # of the open block: "text" or "thinking"
        self.texts: list[str] = []
        self.call: Schema = {}  # the open block, if it is a call

    def start(self) -> Events:
        yield dict(type="message_start", message=self.whole())

    def heartbeat(self) -> Events:
        yield dict(type="ping")

    def update(self, update: Update) -> Events:
        for kind, value in update.pieces:
            if kind == "call_start":
                yield from self.open_call(str(value))
            elif kind == "arguments":
                yield self.event("delta", delta=dict(type="input_json_delta", partial_json=value))
            elif kind in ("tool_call", "broken_call"):
                yield from self.close_call(value)
            elif kind == "content" or self.shows_thinking:
                yield from self.text("text" if kind == "content" else "thinking", str(value))
        if update.finish_reason:
            found = update.choice.stream.stops.found
            reason = STOP_REASONS[update.finish_reason] if found is None else "stop_sequence"
            self.stop = dict(stop_reason=reason, stop_sequence=found)

    def end(self) -> Events:
        yield from self.close_text()
        yield dict(type="message_delta", delta=self.stop, usage=self.usage())
        yield dict(type="message_stop")

    def failure(self, refusal: Refusal) -> Events:
        yield refusal.body

    def whole(self) -> Schema:
        return self.head | self.stop | dict(content=self.blocks[:], usage=self.usage())

    def usage(self) -> Schema:
        usage = self.generation.usage
        return dict(
            input_tokens=usage.prompt - usage.cached,
            cache_read_input_tokens=usage.cached,
            cache_creation_input_tokens=0,
            output_tokens=usage.new,
        )

    def event(self, stage: str, **fields: Json) -> Schema:
        return dict(type=f"content_block_{stage}", index=len(self.blocks), **fields)

    def block(self, text: str) -> Schema:
        return {"type": self.kind, self.kind: text} | (dict(signature="") if self.kind == "thinking" else {})

    def text(self, kind: str, text: str) -> Events:
        if kind != self.kind:
            yield from self.close_text()
            self.kind = kind
            yield self.event("start", content_block=self.block(""))
        self.texts.append(text)
        yield self.event("delta", delta={"type": f"{kind}_delta", kind: text})

    def close_text(self) -> Events:
        if self.kind == "thinking":
            yield self.event("delta", delta=dict(type="signature_delta", signature=""))
        if self.kind:
            yield self.event("stop")
            self.blocks.append(self.block("".join(self.texts)))
        self.kind = ""
        self.texts = []

    def open_call(self, name: str) -> Events:
        yield from self.close_text()
        self.call = dict(type="tool_use", id=new_id("toolu_"), name=name, input={})
        yield self.event("start", content_block=self.call)

    def close_call(self, call: ToolCall | str) -> Events:
        """A broken one has only its name. In a reply that is not streamed, a call is opened here."""
        if isinstance(call, ToolCall) and not self.call:
            yield from self.open_call(call.name)
        yield self.event("stop")
        self.blocks.append(self.call | dict(input=call.arguments if isinstance(call, ToolCall) else {}))
        self.call = {}
