"""Splits a model's reply into reasoning, content and tool calls, whole or as it streams.

Two grammars are known, and told apart by how the reply starts: GLM's tags, and GPT-OSS's harmony channels.
Other text is all content. The reply must be decoded with its special tokens.
"""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

HARMONY_STARTS = ("<|channel|>", "<|start|>", "to=functions.")
HARMONY_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>", "<|endoftext|>")
GLM_ENDS = ("<|user|>", "<|observation|>", "<|endoftext|>")
# The markers that end each state.
MARKERS = {
    "content": ("<think>", "</think>", "<tool_call>", *GLM_ENDS),
    "reasoning": ("</think>", "<think>", *GLM_ENDS),
    "call": ("</tool_call>", *GLM_ENDS),
    "value": ("</arg_value>",),  # inside a call; a value may quote any other tag
    "header": ("<|message|>", "<|end|>", "<|return|>"),
    "message": HARMONY_ENDS,
}
ARGUMENT = re.compile(r"\s*<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class Piece(NamedTuple):
    kind: str  # "reasoning", "content" or "tool_call"
    value: str | ToolCall


class ReplyParser:
    """`prompt` matters because a template may open the reasoning itself. `tools` gives the arguments' types."""

    def __init__(self, *, prompt: str = "", tools: Sequence[dict | Callable] | None = None) -> None:
        self.reply = Reply()
        self._schemas = dict(map(_parameters, tools or ()))
        opening = (
            prompt.rpartition("<|start|>assistant")[2] if prompt.endswith(("assistant", "<|message|>")) else prompt
        )
        self._state = "header" if opening != prompt else "reasoning" if prompt.rstrip().endswith("<think>") else "start"
        self._unread = opening if opening != prompt else ""
        self._held = ""  # of a header or a call, which mean nothing until they are whole
        self._channel = "content"
        self._recipient = ""
        self._spaces = {"reasoning": "", "content": ""}  # trailing white space waits for more text
        self._pieces: list[Piece] = []

    def feed(self, text: str) -> list[Piece]:
        """Returns what has become certain. However the text is cut up, the pieces add up to the same reply."""
        self._unread += text
        self._read(final=False)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def finish(self) -> list[Piece]:
        self._read(final=True)
        self._close("")
        self._state = "content"
        return self.feed("")

    def _read(self, final: bool) -> None:
        if self._state == "start":
            text = self._unread.lstrip()
            if not final and any(start.startswith(text) for start in HARMONY_STARTS):
                return
            self._state = "header" if text.startswith(HARMONY_STARTS) else "content"
        while True:
            markers = MARKERS[self._state] + (("<arg_value>",) if self._state == "call" else ())
            found = re.search("|".join(map(re.escape, markers)), self._unread)
            if not found:
                break
            self._take(self._unread[: found.start()])
            self._unread = self._unread[found.end() :]
            self._close(found.group())
        start = self._unread.rfind("<")
        undecided = not final and start >= 0 and any(marker.startswith(self._unread[start:]) for marker in markers)
        end = start if undecided else len(self._unread)
        self._take(self._unread[:end])
        self._unread = self._unread[end:]

    def _take(self, text: str) -> None:
        if self._state in ("header", "call", "value") or (self._state == "message" and self._recipient):
            self._held += text
        else:
            self._say(self._channel if self._state == "message" else self._state, text)

    def _say(self, kind: str, text: str) -> None:
        text = self._spaces[kind] + text if getattr(self.reply, kind) else text.lstrip()
        words = text.rstrip()
        self._spaces[kind] = text[len(words) :]
        if words:
            setattr(self.reply, kind, getattr(self.reply, kind) + words)
            self._pieces.append(Piece(kind, words))

    def _close(self, marker: str) -> None:
        """An empty marker is the end of the reply."""
        if marker in ("<arg_value>", "</arg_value>"):
            self._held = self._held + marker
            self._state = "value" if marker == "<arg_value>" else "call"
            return
        held = self._held
        self._held = ""
        if self._state == "header":
            self._open_message(held, marker)
        elif self._state == "message":
            if self._recipient:
                self._harmony_call(held)
            self._spaces[self._channel] = "\n"  # between the messages of one channel
            self._state = "header"
            self._held = marker if marker == "<|channel|>" else ""
        else:
            if self._state in ("call", "value"):
                self._glm_call(held, marker)
            self._state = {"<think>": "reasoning", "<tool_call>": "call"}.get(marker, "content")

    def _open_message(self, header: str, marker: str) -> None:
        if marker != "<|message|>":
            if text := re.sub(r"<\|\w+\|>(assistant|analysis|commentary|final)?", "", header).strip():
                self._keep_as_content(text, "a harmony header has no message")
            return
        channel = (re.findall(r"<\|channel\|>\s*([^\s<]*)", header) or [""])[-1]
        recipient = re.search(r"\bto=([^\s<]+)", header)
        if channel not in ("analysis", "commentary", "final"):
            warnings.warn(f"the reply has a malformed harmony channel {channel!r}", stacklevel=5)
        self._recipient = recipient[1].removeprefix("functions.") if recipient and recipient[1] != "all" else ""
        # Commentary is meant for the user. A channel that nobody knows is not shown as the answer.
        spoken = channel in ("commentary", "") or channel.startswith("final")
        self._state = "message"
        self._channel = "content" if spoken else "reasoning"

    def _harmony_call(self, body: str) -> None:
        arguments = _json(body.strip() or "{}")
        if self._recipient == "python" and not isinstance(arguments, dict):  # the built-in tool takes bare code
            arguments = {"code": body}
        if isinstance(arguments, dict):
            self._call(ToolCall(self._recipient, arguments))
        else:
            self._keep_as_content(body, f"the arguments for {self._recipient} are not a JSON object")

    def _glm_call(self, body: str, marker: str) -> None:
        name = body.partition("<arg_key>")[0].strip()
        if marker != "</tool_call>" or not re.fullmatch(r"[\w.:/-]+", name) or ARGUMENT.sub("", body).strip() != name:
            closing = marker if marker == "</tool_call>" else ""
            self._keep_as_content(f"<tool_call>{body}{closing}", "a tool call is malformed or was cut off")
            return
        schemas = self._schemas.get(name, {})
        self._call(
            ToolCall(
                name, {key.strip(): _typed(text, schemas.get(key.strip())) for key, text in ARGUMENT.findall(body)}
            )
        )

    def _call(self, call: ToolCall) -> None:
        self.reply.tool_calls.append(call)
        self._pieces.append(Piece("tool_call", call))

    def _keep_as_content(self, text: str, problem: str) -> None:
        warnings.warn(f"{problem}; its text is kept as content", stacklevel=6)
        self._say("content", text)


def parse_reply(text: str, *, prompt: str = "", tools: Sequence[dict | Callable] | None = None) -> Reply:
    parser = ReplyParser(prompt=prompt, tools=tools)
    parser.feed(text)
    parser.finish()
    return parser.reply


def _parameters(tool: Any) -> tuple[str, dict[str, Any]]:
    if callable(tool):
        from transformers.utils import get_json_schema

        tool = get_json_schema(tool)
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise ValueError(f"a tool must be a function, or a JSON schema with a name, not {tool!r}")
    return function["name"], (function.get("parameters") or {}).get("properties") or {}


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type") or ["string" for value in schema.get("enum", ()) if isinstance(value, str)]
    alternatives = (kind for part in (*schema.get("anyOf", ()), *schema.get("oneOf", ())) for kind in _types(part))
    return {
        *([declared] if isinstance(declared, str) else declared),
        *alternatives,
        *(["null"] * bool(schema.get("nullable"))),
    }


def _typed(text: str, schema: Any) -> Any:
    """GLM writes strings bare and everything else as JSON, so only the schema can tell "true" from true."""
    types = _types(schema)
    return text if "string" in types and not (text == "null" and "null" in types) else _json(text)


def _json(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=int)  # int refuses NaN and Infinity, which JSON lacks
    except (ValueError, RecursionError):
        return text
