"""The events of /v1/responses."""

import json

from moezoo.server.generation import Generation, Update
from moezoo.server.refusal import OVERFLOW, Refusal
from moezoo.server.service import Service
from moezoo.server.writer import Events, Writer, new_id
from moezoo.text.calls import ToolCall
from moezoo.text.schemas import Json, Schema


def full_name(namespace: str | None, name: str) -> str:
    """Templates know only a flat list of functions."""
    return f"{namespace}__{name}" if namespace else name


class FailedResponse(Refusal):
    """A streamed request that is too long. Codex compacts only if it learns that from an event."""

    def __init__(self, service: Service, message: str) -> None:
        super().__init__(400, message, code=OVERFLOW)
        writer = ResponseWriter(
            service, Generation([], 1), dict(tools=[], tool_choice="auto", parallel_tool_calls=True)
        )
        self.events = writer.encoded(writer.start()) + writer.encoded(writer.failure(self))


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
            if kind == "call_start":
                yield from self.open_call(str(value))
            elif kind == "arguments":
                self.texts.append(str(value))
                yield self.item_event("function_call_arguments.delta", delta=value)
            elif kind in ("tool_call", "broken_call"):
                yield from self.close_call(value)
            else:
                yield from self.text(kind, str(value))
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
        self.fields["error"] = dict(code=refusal.code or "server_error", message=str(refusal))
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
        self.item = {}

    def text(self, kind: str, text: str) -> Events:
        if kind != self.kind:
            yield from self.close_text("completed")
            yield from self.open_text(kind)
        self.texts.append(text)
        yield self.text_event("delta", delta=text)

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

    def open_call(self, name: str) -> Events:
        yield from self.close_text("completed")
        self.texts = []
        identity = dict(id=new_id("fc_"), call_id=new_id("call_"), name=name)
        for tool in self.fields["tools"]:
            if tool["namespace"] and full_name(tool["namespace"], tool["name"]) == name:
                identity |= dict(name=tool["name"], namespace=tool["namespace"])
        yield from self.open_item(type="function_call", arguments="", **identity)

    def close_call(self, call: ToolCall | str) -> Events:
        """A broken one has only its name. In a reply that is not streamed, a call is opened here."""
        if not isinstance(call, ToolCall):
            yield from self.close_item(status="incomplete", arguments="".join(self.texts))
            return
        if self.item.get("type") != "function_call":
            yield from self.open_call(call.name)
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        yield self.item_event("function_call_arguments.done", name=self.item["name"], arguments=arguments)
        yield from self.close_item(status="completed", arguments=arguments)
