"""Constrained replies of a random model, checked by jsonschema; and the way from a history to a prompt and back."""

import json

import dialects
import jsonschema
import pytest
import transformers
from serving import model_for, serving

import moezoo
from moezoo.text.calls import ToolCall
from moezoo.text.template import Chat, Message, Template


def record(**properties):
    return dict(type="object", properties=properties, required=list(properties), additionalProperties=False)


SHORT = dict(type="string", maxLength=4)
TREE = dict(anyOf=[dict(type="null"), record(left={"$ref": "#/$defs/tree"})])
SCHEMAS = [
    record(name=SHORT, age=dict(type="integer", minimum=3, maximum=120), ok=dict(type="boolean")),
    record(unit=dict(enum=["°C", "7", 8, None]), code=dict(type="string", pattern="^[0-9]{3}/[a-c]$")),
    record(items=dict(type="array", items={"$ref": "#/$defs/id"}, minItems=1, maxItems=3)) | {"$defs": dict(id=SHORT)},
    record(tree={"$ref": "#/$defs/tree"}, note=dict(type=["string", "null"], maxLength=3)) | {"$defs": dict(tree=TREE)},
    dict(type="object", properties=dict(text=dict(type="string"), flag=dict(const=True)), required=["text"]),
]
TOOLS = [dict(type="function", function=dict(name=f"f{i}", parameters=schema)) for i, schema in enumerate(SCHEMAS)]


@pytest.fixture(scope="module", params=dialects.DIALECTS)
def live(request, checkpoint):
    with serving(model_for(checkpoint), request.param, context_length=4096) as live:
        yield live


def replies(live, **fields):
    """A bias towards whatever closes something lets most of them end."""
    closers = [*range(256, dialects.VOCABULARY), *live.service.vocabulary.encode('"}]')]
    choices = live.chat(max_tokens=150, seed=1, logit_bias=dict.fromkeys(closers, 4), **fields).choices
    return [choice for choice in choices if choice.finish_reason != "length"]


@pytest.mark.extended
def test_fifty_replies_fit_their_schemas_or_end_with_length(live):
    ended = 0
    for index, schema in enumerate(SCHEMAS):
        form = dict(type="json_schema", json_schema=dict(name="x", schema=schema))
        for choice in replies(live, n=5, response_format=form):
            assert choice.finish_reason == "stop"
            jsonschema.validate(json.loads(choice.message.content), schema)
            ended += 1
        named = dict(type="function", function=dict(name=f"f{index}"))
        for choice in replies(live, n=5, tools=TOOLS, tool_choice=named):
            (call,) = choice.message.tool_calls
            assert (call.function.name, choice.finish_reason) == (f"f{index}", "tool_calls")
            jsonschema.validate(json.loads(call.function.arguments), schema)
            ended += 1
    assert ended >= 35


def test_a_call_can_be_required_or_forbidden(live):
    required = replies(live, n=8, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    assert len(required) >= 4
    for choice in required:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), SCHEMAS[int(call.function.name[1])])
    forbidden = replies(live, n=8, tools=TOOLS, tool_choice="none")
    assert forbidden
    assert not any(choice.message.tool_calls for choice in forbidden)


@pytest.mark.parametrize(
    ("dialect", "script"),
    [
        ("gemma", "<|channel>thought\nHm.<channel|>So:<|tool_call>call:f{n:6}<tool_call|><|tool_response>"),
        (
            "dsml-v4",
            'Hm.</think>So:<@tool_calls>\n<@invoke name="f">\n<@parameter name="n" string="false">6</@parameter>\n'
            f"</@invoke>\n</@tool_calls>{dialects.DEEPSEEK_END}".replace("@", "\uff5cDSML\uff5c"),
        ),
    ],
    ids=["gemma", "dsml-v4"],
)
def test_a_marker_that_is_a_token_and_text_is_read_and_enforced(checkpoint, dialect, script):
    strict = [dict(type="function", function=dict(name="f", strict=True, parameters=record(n=dict(const=5))))]
    with serving(model_for(checkpoint), dialect) as live, live.says(script):
        (choice,) = live.chat(tools=strict, reasoning_effort="high", max_tokens=200).choices
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "So:")
    assert (call.function.name, call.function.arguments, choice.finish_reason) == ("f", '{"n": 5}', "tool_calls")


def test_reasoning_is_free_and_a_marker_in_the_json_is_text(checkpoint):
    with serving(model_for(checkpoint), "glm") as live:
        with live.says('No {JSON here.</think>{"a": "<b>"}<|user|>'):
            message = live.chat(response_format=dict(type="json_object")).choices[0].message
        assert (message.reasoning_content, message.content) == ("No {JSON here.", '{"a": "<b>"}')
        with live.says('</think>{"a": 1, "b": 3}<|user|>'):
            form = dict(type="json_object", schema=record(a=dict(const=1), b=dict(const=2)))
            assert live.chat(response_format=form, stop=",").choices[0].message.content == '{"a": 1, "b": 2}'
        strict = [dict(type="function", function=dict(name="f", strict=True, parameters=record(n=dict(const=5))))]
        with live.says("</think>So:<tool_call>g<arg_key>m</arg_key><arg_value>6</arg_value></tool_call><|user|>"):
            message = live.chat(tools=strict).choices[0].message
        call = message.tool_calls[0].function
        assert (message.content, call.name, call.arguments) == ("So:", "f", '{"n": 5}')


@pytest.mark.parametrize(
    "parameters",
    [
        dict(type="object"),
        dict(type="object", additionalProperties=dict(type="array"), minProperties=1),
        record(ids=dict(type="array", uniqueItems=True)),
    ],
)
def test_a_required_call_takes_free_and_loosely_enforced_arguments(checkpoint, parameters):
    tools = [dict(type="function", function=dict(name="f", parameters=parameters))]
    script = "</think><tool_call>f<arg_key>ids</arg_key><arg_value>[1]</arg_value></tool_call><|observation|>"
    with serving(model_for(checkpoint), "glm") as live, live.says(script):
        (call,) = live.chat(tools=tools, tool_choice="required").choices[0].message.tool_calls
    assert call.function.arguments == '{"ids": [1]}'


def test_harmony_is_given_text_where_its_template_needs_it():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=dialects.tokenizer("harmony").backend_tokenizer)
    tokenizer.chat_template = "<|channel|>{% set f = tools[0].function %}"
    tokenizer.chat_template += "{{ f.description + f.parameters.properties.n.default }}"
    tool = dict(name="f", parameters=record(n=dict(enum=[1, None], default=None)))
    assert Template(tokenizer).render(Chat([Message("user", ".")], [tool])) == "<|channel|>null"
    assert tool["parameters"]["properties"]["n"]["default"] is None


def templates():
    """tests/text/test_syntaxes.py has the other dialects' published templates."""
    yield from ((name, name, None) for name in dialects.DIALECTS)
    for name, source in dialects.published().items():
        if "<|channel|>" in source or "<arg_key>" in source:
            yield name, "harmony" if "<|channel|>" in source else "glm", source


@pytest.mark.parametrize(("name", "dialect", "source"), list(templates()), ids=lambda value: str(value)[:24])
def test_calls_survive_rendering_and_parsing(name, dialect, source):
    core = dialects.tokenizer(dialect)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core.backend_tokenizer)
    tokenizer.chat_template = source or core.chat_template
    template = Template(tokenizer)
    assert template.dialect.name == dialect
    parameters = record(code=dict(type="string"), n=dict(type="number"), deep=dict(type="object"))
    tools = [dict(name="f", parameters=parameters), dict(name="now")]
    calls = [ToolCall("f", dict(code="007", n=10, deep={"é": ["a\n", None]})), ToolCall("now", {})]
    messages = [
        Message("system", "Be brief."),
        Message("user", "QUESTION"),
        Message("assistant", reasoning="Hm.", calls=list(zip("ab", calls, strict=True))),
        Message("tool", "SECOND", call_id="b"),
        Message("tool", "FIRST", call_id="a"),
        Message("system", "LATE"),
    ]
    text = template.render(Chat(messages, tools))
    assert text.index("FIRST") < text.index("SECOND") < text.index("LATE")
    opener = dict(glm="<|assistant|>", harmony="<|start|>assistant").get(dialect, "assistant:")
    turns = text.partition("QUESTION")[2].split(opener)[1:-1]
    parsed = [moezoo.parse_reply(turn.partition("<|call|>")[0], prompt=opener, tools=tools) for turn in turns]
    assert [call for reply in parsed for call in reply.tool_calls] == calls
