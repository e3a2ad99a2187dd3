"""GPT-OSS's prompts. Its format, harmony, has a place for more than its templates show."""

import json
from collections.abc import Callable
from copy import deepcopy

from moezoo.text.probes import MARK
from moezoo.text.schemas import Json, Schema, listed, mapped

ANSWER = "<|channel|>final<|message|>"
ANALYSIS = "<|channel|>analysis<|message|>"
RUN = 32  # messages in one call of the template, which looks through all the later ones for each tool call
COMBINATORS = "$ref", "allOf", "anyOf"


def render(apply: Callable[[list[Schema], list[Schema]], str], messages: list[Schema], tools: list[Schema]) -> str:
    """`apply` is the template, for messages and tools. Each message has at most one call."""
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


def shown_tool(tool: Schema) -> Schema:
    """The template writes a tool as a TypeScript type. What it would reduce to `any` is added to the descriptions."""
    tool = deepcopy(tool)
    parameters = tool.get("parameters", {})
    for schema in mapped(parameters.get("properties")).values():
        if not isinstance(schema, dict):
            continue
        if _is_reduced(schema):
            description = schema.pop("description", "")
            schema["description"] = _with_schema(description, schema)
        if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])  # the template adds it to a string
    rest = {key: value for key, value in parameters.items() if key in (*COMBINATORS, "oneOf", "$defs", "definitions")}
    description = tool.get("description", "")
    return tool | dict(description=_with_schema(description, rest) if rest else description)


def _is_reduced(schema: Json) -> bool:
    schema = mapped(schema)
    if any(keyword in schema for keyword in COMBINATORS) or "properties" in mapped(schema.get("items")):
        return True
    members = [schema.get("items"), *listed(schema.get("oneOf")), *mapped(schema.get("properties")).values()]
    return any(_is_reduced(member) for member in members if member)


def _with_schema(description: Json, schema: Schema) -> str:
    return f"{description} JSON Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()
