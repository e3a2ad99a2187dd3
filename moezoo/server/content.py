"""A message's content, which each protocol sends as a string or as a list of parts."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import PlainValidator

from moezoo.server.images import OMITTED
from moezoo.server.log import note_once, printable
from moezoo.text.calls import ToolCall
from moezoo.text.images import MARK, Attachment
from moezoo.text.schemas import Json, Schema, mapped
from moezoo.text.template import Message

TEXT_PARTS = "text", "input_text", "output_text", "reasoning_text", "summary_text"
IMAGE_PARTS = "image_url", "input_image", "image"


@dataclass(frozen=True)
class Content:
    text: str = ""  # with each image's mark
    images: tuple[Attachment, ...] = ()

    def message(
        self,
        role: Literal["system", "user", "assistant", "tool"],
        reasoning: str = "",
        calls: Iterable[tuple[str, ToolCall]] = (),
        call_id: str = "",
        name: str = "",
    ) -> Message:
        return Message(role, self.text, reasoning, list(calls), call_id, name, self.images)


def joined(parts: Iterable[str | Attachment]) -> Content:
    """Texts get a line each. Nothing comes between an image and its neighbours, as in the publishers' templates."""
    pieces: list[str] = []
    images = []
    follows_text = False
    for part in parts:
        if isinstance(part, str):
            pieces += ["\n", part] if follows_text else [part]
        else:
            pieces.append(part.mark)
            images.append(part)
        follows_text = isinstance(part, str)
    return Content("".join(pieces), tuple(images))


def attachment(part: dict[str, Json]) -> Attachment:
    """Of a part whose type is one of IMAGE_PARTS. What is wrong with it matters only to a model that sees."""
    source = part.get("source") if part["type"] == "image" else part.get("image_url")
    if isinstance(source, dict):
        is_inline = source.get("type") == "base64" and isinstance(source.get("data"), str)
        source = f"data:;base64,{source['data']}" if is_inline else source.get("url")
    return Attachment(part["type"], source if isinstance(source, str) else "")


def type_of(block: Json) -> str | None:
    kind = mapped(block).get("type")
    return kind if isinstance(kind, str) else None


def text_for(block: dict[str, Json]) -> str:
    """For a block of any other type: a plain document's own text, or a note that the model cannot read it."""
    source = mapped(block.get("source"))
    if block["type"] == "document" and source.get("type") == "text" and isinstance(source.get("data"), str):
        return source["data"]
    note_once(f"content of type {printable(block['type'])} is replaced by a note to the model")
    return OMITTED


def _part(part: Json) -> str | Attachment:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in IMAGE_PARTS:
        return attachment(part)
    if not isinstance(part, dict) or not isinstance(kind, str):
        raise ValueError("each part must be an object with a type")
    if kind not in (*TEXT_PARTS, "refusal"):
        return text_for(part)
    key = "refusal" if kind == "refusal" else "text"
    if not isinstance(part.get(key), str):
        raise ValueError(f"a part of type {kind!r} needs a string in {key!r}")
    return part[key]


def _content(value: Json) -> Content:
    if not isinstance(value, str | list):
        raise ValueError("it must be a string or a list of parts")
    return Content(value) if isinstance(value, str) else joined(map(_part, value))


def _text(value: Json) -> str:
    content = _content(value)
    return MARK.sub(OMITTED, content.text) if content.images else content.text


Text = Annotated[str, PlainValidator(_text)]
Parts = Annotated[Content, PlainValidator(_content)]


def loaded_tool(tool: Schema) -> str:
    """A tool that an agent loads late is described where it did so. At the top, it would spoil the prefix."""
    return f"This tool can now be called: {json.dumps(tool, ensure_ascii=False)}"
