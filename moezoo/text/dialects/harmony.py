"""GPT-OSS's format, harmony: each message has a header with a channel. It can hold more than its templates show."""

import json
import re
from copy import deepcopy

from moezoo.text.calls import Mark, ToolCall
from moezoo.text.dialects.base import Apply, Dialect, with_schema
from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.partial import JsonArguments
from moezoo.text.probes import MARK, Probes
from moezoo.text.reader import Continued, Reader, Scanner
from moezoo.text.schemas import Json, Schema, listed, loads_or_text, mapped

ENDS = "<|call|>", "<|return|>", "<|endoftext|>"
MARKERS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", *ENDS
ANSWER = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>"
RUN = 32  # messages in one call of the template, which looks through all the later ones for each tool call
COMBINATORS = "$ref", "allOf", "anyOf"


class Harmony(Dialect):
    name = "harmony"
    sign = "<|channel|>"
    ends = "<|return|>", "<|call|>"
    efforts = "low", "medium", "high"
    starts = "<|channel|>", "<|start|>", "to=functions."
    writes_late_system = True
    reasons = True

    @classmethod
    def begun_reply(cls, prompt: str) -> str | None:
        _, found, header = prompt.rpartition("<|start|>assistant")
        return header if found and prompt.endswith(("assistant", "<|message|>")) else None

    def knows_calls(self, probes: Probes) -> bool:
        return True

    def shown_tool(self, tool: Schema) -> Schema:
        """The template writes a tool as a TypeScript type. What it would reduce to `any` goes in the descriptions."""
        tool = deepcopy(tool)
        parameters = tool.get("parameters", {})
        for schema in mapped(parameters.get("properties")).values():
            if not isinstance(schema, dict):
                continue
            if _is_reduced(schema):
                description = schema.pop("description", "")
                schema["description"] = with_schema(description, schema)
            if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
                schema["default"] = json.dumps(schema["default"])  # the template adds it to a string
        rest = {
            key: value for key, value in parameters.items() if key in (*COMBINATORS, "oneOf", "$defs", "definitions")
        }
        description = tool.get("description", "")
        return tool | dict(description=with_schema(description, rest) if rest else description)

    def render(
        self, apply: Apply, messages: list[Schema], tools: list[Schema], variables: dict[str, Json], start: Schema
    ) -> str:
        text = _history(apply, messages, tools)
        text += ANALYSIS + start["thinking"] if "thinking" in start else ""
        if start.get("content"):
            text += "<|end|><|start|>assistant" if "thinking" in start else ""
            return text + ANSWER + start["content"]
        skips_analysis = variables.get("enable_thinking") is False and not tools  # a call needs a header of its own
        return text + ANSWER if skips_analysis and not start else text

    def reader(
        self, parameters: dict[str, Schema], prompt: str, continued: Continued = None, verbatim: bool = False
    ) -> Reader:
        reader = HarmonyReader(parameters, verbatim)
        header = ANSWER if prompt.endswith(ANSWER) else ""
        for part in Scanner(MARKERS).feed({"content": ANSWER, "reasoning": ANALYSIS, None: header}[continued]):
            reader.read(part)
        return reader

    def reasoning_ends(self, has_begun: bool, has_tools: bool) -> list[str]:
        """With the next header's channel, or the model could open more reasoning."""
        headers = [ANSWER, "<|channel|>commentary"] if has_tools else [ANSWER]
        return [f"<|end|><|start|>assistant{header}" for header in headers]

    def reply_grammar(self, grammar: Grammar, prompt: str, continued: Continued) -> str:
        answer = "TEXT" if grammar.constraints.schema is None else grammar.json(grammar.constraints.schema)
        if continued == "content" or prompt.endswith(ANSWER):
            return answer
        channel, constrain, message, end, start = (
            grammar.mark(f"<|{name}|>") for name in ("channel", "constrain", "message", "end", "start")
        )
        ways = [f'{channel} "final" {message} {answer}'] if grammar.may_answer else []
        for name, parameters in grammar.functions.items():
            header = f'{channel} {literal(f"commentary to=functions.{name} ")} {constrain}? "json" {message}'
            ways.append(f"{header} {grammar.json_arguments(name, parameters)}")
        reasoning = f'TEXT {end} {start} "assistant"'
        opening = reasoning if continued else f'({channel} "analysis" {message} {reasoning})?'
        return f"{opening} {either(ways)}"


class HarmonyReader(Reader):
    """GPT-OSS's messages, each with a header that names a channel and perhaps a tool. It starts in a header."""

    def __init__(self, parameters: dict[str, Schema], verbatim: bool = False) -> None:
        super().__init__(parameters, MARKERS)
        self.verbatim = verbatim
        self._in_header = True
        self._held: list[str] = []  # of a header or a call
        self._recipient = ""
        self._partial = JsonArguments(self, "")

    @property
    def is_thinking(self) -> bool:
        return self.is_reasoning and not self._recipient

    def read(self, part: str) -> None:
        in_answer = self.verbatim and not self._in_header and not self.is_reasoning
        marker = part if isinstance(part, Mark) and part in MARKERS and not in_answer else ""
        if marker in ENDS:
            self.end(finished=True)
        elif self._in_header and marker == "<|message|>":
            self._open_message()
        elif marker == "<|end|>" or (not self._in_header and marker in ("<|start|>", "<|channel|>")):
            self.end(finished=False)
            self._held = [marker] if marker == "<|channel|>" else []
        elif self._in_header:
            self._held.append(part)
        elif self._recipient:
            self._held.append(part)
            self._partial.feed(part)
        else:
            self.say("reasoning" if self.is_reasoning else "content", part)

    def end(self, finished: bool) -> None:
        held = "".join(self._held)
        if self._in_header:
            if text := re.sub(r"<\|\w+\|>(assistant|analysis|commentary|final)?", "", held).strip():
                self.keep_as_content(text, "a harmony header has no message")
        elif self._recipient:
            self._call_with(held)
        else:
            self._spaces["reasoning" if self.is_reasoning else "content"] = ["\n"]  # between a channel's messages
        if finished and self.is_reasoning:
            self._answer_with_the_reasoning()
        self._held = []
        self._in_header = True
        self.is_reasoning = False

    def _open_message(self) -> None:
        header = "".join(self._held)
        channel = (re.findall(r"<\|channel\|>\s*([^\s<]*)", header) or [""])[-1]
        recipient = re.search(r"\bto=([^\s<]+)", header)
        if channel not in ("analysis", "commentary", "final"):
            self.problems.append(f"the reply has a malformed harmony channel {channel!r}")
        self._recipient = recipient[1].removeprefix("functions.") if recipient and recipient[1] != "all" else ""
        self._partial = JsonArguments(self, self._recipient)
        # Commentary is meant for the user. A channel that nobody knows is not shown as the answer.
        self.is_reasoning = channel not in ("commentary", "") and not channel.startswith("final")
        self._in_header = False
        self._held = []

    def _call_with(self, body: str) -> None:
        arguments = loads_or_text(body.strip() or "{}")
        if self._recipient == "python" and not isinstance(arguments, dict):  # the built-in tool takes bare code
            arguments = {"code": body}
        if isinstance(arguments, dict):
            self.add_call(ToolCall(self._recipient, arguments))
        else:
            self.keep_as_content(body, f"the arguments for {self._recipient} are not a JSON object")


def _history(apply: Apply, messages: list[Schema], tools: list[Schema]) -> str:
    """Each message has at most one call."""
    answers = [index for index, own in enumerate(messages) if own["role"] == "assistant" and "tool_calls" not in own]
    runs: list[list[Schema]] = [[]]
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and len(runs[-1]) >= RUN:
            runs.append([dict(role="user", content=MARK)])
        run = runs[-1]
        fields = {name: value for name, value in message.items() if name not in ("thinking", "reasoning_content")}
        if "tool_calls" in message:
            if "thinking" in message and not (answers and index < answers[-1]):  # kept until the model has answered
                run.append(_with_header(f"assistant{ANALYSIS}", message["thinking"]))
            if message["content"]:
                run.append(_with_header("assistant<|channel|>commentary<|message|>", message["content"]))
            run.append(fields | dict(content=""))
        elif message["role"] == "system" and index:
            run.append(_with_header("developer<|message|>", message["content"]))
        else:
            run.append(fields)
    texts = [apply(runs[0], tools), *(apply(run, []).partition(f"{MARK}<|end|>")[2] for run in runs[1:])]
    text = "".join([*(own.rpartition("<|start|>")[0] for own in texts[:-1]), texts[-1]])
    text = text.replace(f"user<|message|>{MARK}", "")
    if MARK in text or not all(texts):
        raise ValueError("this model's chat template does not write a user's message as harmony does")
    return text


def _with_header(header: str, text: str) -> Schema:
    """It passes through the template as a user's message, whose own header is then removed."""
    return dict(role="user", content=MARK + header + text)


def _is_reduced(schema: Json) -> bool:
    schema = mapped(schema)
    if any(keyword in schema for keyword in COMBINATORS) or "properties" in mapped(schema.get("items")):
        return True
    members = [schema.get("items"), *listed(schema.get("oneOf")), *mapped(schema.get("properties")).values()]
    return any(_is_reduced(member) for member in members if member)
