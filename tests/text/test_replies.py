"""Reasoning, content and tool calls, from GLM's tags and harmony's channels."""

import random
import warnings

import pytest
from helpers import cpu_seconds

import moezoo

TYPES = dict(a="string", b="string", c="string", n="integer", flag="boolean", items="array")
TOOLS = [
    dict(
        type="function",
        function=dict(name="f", parameters=dict(properties={k: dict(type=v) for k, v in TYPES.items()})),
    )
]


def arguments(joint="", **values):
    return "".join(
        f"<arg_key>{key}</arg_key>{joint}<arg_value>{value}</arg_value>{joint}" for key, value in values.items()
    )


def message(header, text, end="<|end|>"):
    return f"<|start|>assistant{header}<|message|>{text}{end}"


KIMI_CALL = "<|tool_calls_section_begin|><|tool_call_begin|>"
KIMI_WITHOUT_A_NAME = KIMI_CALL + "call_1<|tool_call_argument_begin|>{}<|tool_call_end|>"
# (prompt, reply, reasoning, content, calls, warns)
CASES = [
    ("", "  1 < 2, to be sure <thin", "", "1 < 2, to be sure <thin", [], False),
    ("<|assistant|>", "\n<think>Hm.\n</think>\nHello\n\nyou<|user|>", "Hm.", "Hello\n\nyou", [], False),
    ("<|assistant|><think>", "Use <tool_call>?</think>No.", "Use <tool_call>?", "No.", [], False),
    ("<|assistant|></think>", "Yes.", "", "Yes.", [], False),
    ("", "<think>cut off", "cut off", "", [], False),
    ("", "<tool_call>now</tool_call>", "", "", [("now", {})], False),
    (
        "",
        f"<tool_call>f{arguments(a='123_456', b='007', c='true')}</tool_call>",
        "",
        "",
        [("f", dict(a="123_456", b="007", c="true"))],
        False,
    ),
    (
        "",
        "Ok\n<tool_call>f\n"
        + arguments("\n", n=7, flag="true", items="[1]", a=" x\n")
        + "</tool_call>\n<tool_call>now\n</tool_call><|observation|>",
        "",
        "Ok",
        [("f", dict(n=7, flag=True, items=[1], a=" x\n")), ("now", {})],
        False,
    ),
    (
        "",
        f"<tool_call>g{arguments(x='</tool_call>', y='NaN', z='1.5')}</tool_call>",
        "",
        "",
        [("g", dict(x="</tool_call>", y="NaN", z=1.5))],
        False,
    ),
    ("", "<tool_call>f<arg_key>a", "", "<tool_call>f<arg_key>a", [], True),
    (
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|>" + message("<|channel|>final", "Four.", "<|return|>"),
        "Hm.",
        "Four.",
        [],
        False,
    ),
    (
        "",
        "<|channel|>commentary?<|message|>odd<|end|>" + message("<|channel|>final", "Four.", ""),
        "odd",
        "Four.",
        [],
        True,
    ),
    (
        "",
        '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": "007"}<|call|>',
        "",
        "",
        [("f", dict(a="007"))],
        False,
    ),
    (
        "<|start|>assistant",
        " to=functions.now<|channel|>commentary json<|message|><|call|>",
        "",
        "",
        [("now", {})],
        False,
    ),
    (
        "",
        message("<|channel|>commentary", "One.") + message("<|channel|>final", "Two <think>"),
        "",
        "One.\nTwo <think>",
        [],
        False,
    ),
    ("", "<|channel|>commentary to=functions.f<|message|>{oops<|call|>", "", "{oops", [], True),
    ("<|start|>assistant<|channel|>final<|message|>", "Direct.<|return|>", "", "Direct.", [], False),
    ("<think>", "Check it.<tool_call>now</tool_call>", "Check it.", "", [("now", {})], False),
    ("<think>", "42<|user|>", "42", "42", [], False),
    ("<think>", "42", "42", "", [], False),
    (
        "",
        'So:\n<tool_call>\n{"name": "f", "arguments": {"a": "</tool_call>}"}}\n</tool_call><|im_end|>',
        "",
        "So:",
        [("f", dict(a="</tool_call>}"))],
        False,
    ),
    (
        "",
        '<|tool_call|>[{"name": "f", "arguments": {"n": 7}}, {"name": "now"}]<|end_of_text|>',
        "",
        "",
        [("f", dict(n=7)), ("now", {})],
        False,
    ),
    ("", '<|tool_call|>[{"name": 7}]', "", '<|tool_call|>[{"name": 7}]', [], True),
    ("", "A <s>b</s> c</s></s>", "", "A <s>b</s> c", [], False),
    ("", "<s>b</s><|user|>", "", "<s>b</s>", [], False),
    ("", '[THINK]Hm.[/THINK]So.[TOOL_CALLS]f[ARGS]{"n": 7}</s>', "Hm.", "So.", [("f", dict(n=7))], False),
    ("", '[TOOL_CALLS] [{"name": "now", "arguments": {}}]</s>', "", "", [("now", {})], False),
    ("", "[TOOL_CALLS]f[ARGS][7]", "", "[TOOL_CALLS]f[ARGS][7]", [], True),
    (
        "",
        "<tool_call><function=f><parameter=a>True</parameter><parameter=flag>True</parameter></function></tool_call>",
        "",
        "",
        [("f", dict(a="True", flag=True))],
        False,
    ),
    ("", "<tool_call><function=f>{}</function>", "", "<tool_call><function=f>{}</function>", [], True),
    ("<think>", "Hm.<tool_call>\n<function=now>\n</function>\n</tool_call>", "Hm.", "", [("now", {})], False),
    (
        "",
        '<|tool_call>call:g{ a:b : [1, None], <|"|>c,<|"|>:<|"|>}<|"|>}<tool_call|><|tool_response>',
        "",
        "",
        [("g", {"a:b": [1, None], "c,": "}"})],
        False,
    ),
    ("", '<|tool_call>call:g{a:"x,b:y"}<tool_call|>', "", '<|tool_call>call:g{a:"x,b:y"}<tool_call|>', [], True),
    ("", KIMI_WITHOUT_A_NAME, "", KIMI_WITHOUT_A_NAME, [], True),
]


@pytest.mark.parametrize(("prompt", "text", "reasoning", "content", "calls", "warns"), CASES)
def test_whole_and_split_anywhere(prompt, text, reasoning, content, calls, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        reply = moezoo.parse_reply(text, prompt=prompt, tools=TOOLS)
        assert (reply.reasoning, reply.content, reply.tool_calls, bool(caught)) == (reasoning, content, calls, warns)
        for chunks in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
            parser = moezoo.ReplyParser(prompt=prompt, tools=TOOLS)
            pieces = [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish()
            streamed = [
                [value for kind, value in pieces if kind == wanted] for wanted in ("reasoning", "content", "tool_call")
            ]
            assert ("".join(streamed[0]), "".join(streamed[1]), streamed[2]) == (reasoning, content, calls)


TAGS = ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<think>", "</think>"]
QUOTED_CALL = f"<tool_call>g{arguments(x=1, y=2)}</tool_call>"


@pytest.mark.parametrize(
    "value",
    [
        *TAGS,
        "close it with </arg_value> and go on",
        "</arg_value>\n",
        "</arg_value><arg_key>",
        "a</arg_value></tool_call> ends a call",
        "</arg_key><arg_value>",
        QUOTED_CALL,
        f"Write {QUOTED_CALL}{QUOTED_CALL}, as here.",
    ],
)
def test_an_argument_may_hold_the_calls_own_tags(value):
    for values in (dict(a=value), dict(a=value, b="x"), dict(a="x", b=value)):
        call = f"<tool_call>f{arguments(**values)}</tool_call>"
        for text, count in [(call, 1), (f"{call}\n{call}<|observation|>", 2)]:
            parser = moezoo.ReplyParser(tools=TOOLS)
            for letter in text:
                parser.feed(letter)
            parser.finish()
            assert parser.reply == moezoo.parse_reply(text, tools=TOOLS)
            assert (parser.reply.content, parser.reply.tool_calls) == ("", [("f", values)] * count)


def test_random_tags_in_an_argument_come_back_whole():
    rng = random.Random(0)
    for _ in range(500):
        values = {key: " and ".join(rng.choices(TAGS, k=rng.randint(1, 6))) for key in rng.sample("abc", 2)}
        text = f"Now.<tool_call>f{arguments(**values)}</tool_call>"
        reply = moezoo.parse_reply(text, tools=TOOLS)
        assert (reply.content, reply.tool_calls) == ("Now.", [("f", values)]), text


def test_text_between_calls_is_content_and_a_cut_value_is_no_call():
    call = f"<tool_call>f{arguments(a='x')}</tool_call>"
    reply = moezoo.parse_reply(f"{call}One{call} two", tools=TOOLS)
    assert (reply.content, reply.tool_calls) == ("One two", [("f", dict(a="x"))] * 2)
    cut = f"<tool_call>f<arg_key>a</arg_key><arg_value>Write {QUOTED_CALL} and th"
    with pytest.warns(UserWarning, match="cut off"):
        reply = moezoo.parse_reply(call + cut, tools=TOOLS)
    assert (reply.content, reply.tool_calls) == (cut, [("f", dict(a="x"))])


def test_text_is_passed_on_as_soon_as_it_is_certain():
    parser = moezoo.ReplyParser()
    assert [parser.feed(text) for text in ("<think>a", "b</th", "ink>c")] == [
        [("reasoning", "a")],
        [("reasoning", "b")],
        [("content", "c")],
    ]


def test_a_function_gives_its_own_schema():
    def dial(number: str, times: int):
        """Calls.

        Args:
            number: whom
            times: how often
        """

    reply = moezoo.parse_reply(f"<tool_call>dial{arguments(number=112, times=2)}</tool_call>", tools=[dial])
    assert reply.tool_calls == [("dial", dict(number="112", times=2))]


STRING = dict(type="string")


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/code"}, "112", "112"),
        ({"$ref": "#/$defs/loop"}, "112", "112"),
        (dict(allOf=[{"$ref": "#/$defs/code"}, dict(minLength=1)]), "true", "true"),
        (dict(anyOf=[STRING, dict(type="null")]), "null", None),
        (dict(anyOf=[STRING, dict(type="null")]), "7", "7"),
        (dict(oneOf=[dict(enum=["auto"]), dict(type="integer")]), "7", 7),
        (dict(enum=["7", "8"]), "7", "7"),
        (dict(const=7), "7", 7),
        (dict(anyOf=[dict(type="string", pattern="^[a-z]+$"), dict(type="integer")]), "7", 7),
        (dict(type=["array", "null"]), "[7]", [7]),
    ],
)
def test_an_arguments_schema_is_followed_however_it_is_composed(schema, text, value):
    definitions = dict(code=STRING, loop=dict(anyOf=[{"$ref": "#/$defs/loop"}, STRING]))
    plain = dict(properties=dict(a=schema))
    for parameters in (plain, dict(allOf=[plain]), dict(additionalProperties=schema), {"$ref": "#/$defs/all"}):
        tools = [dict(name="f", parameters=parameters | {"$defs": definitions | dict(all=plain)})]
        (call,) = moezoo.parse_reply(f"<tool_call>f{arguments(a=text)}</tool_call>", tools=tools).tool_calls
        assert call.arguments == dict(a=value)


@pytest.mark.parametrize(
    "opening",
    ["", "<think>", "<tool_call>f<arg_key>a</arg_key><arg_value>", '<tool_call>{"a": "', "<|channel|>final<|message|>"],
)
def test_a_piece_costs_no_more_after_four_megabytes(opening):
    def seconds(before):
        parser = moezoo.ReplyParser()
        parser.feed(opening + "word " * before)
        return cpu_seconds(lambda: [parser.feed("word ") for _ in range(2000)])

    assert seconds(800_000) < 5 * seconds(1) + 0.05


@pytest.mark.parametrize(
    ("opening", "piece", "closing"),
    [
        ("<tool_call><function=f><parameter=a>", "</parameter> x<parameter=", "</parameter></function></tool_call>"),
        ("<tool_call><function=f><parameter=a></parameter>", " ", "</function></tool_call>"),
        ('<minimax:tool_call><invoke name="f">', '<parameter name="a">x</parameter>', "</invoke>"),
        (KIMI_CALL + 'f:0<|tool_call_argument_begin|>{"a": "', "<|tool_call_end|>", '"}<|tool_call_end|>'),
        ("<|tool_call>call:f{a:[", '<|"|>x<|"|>,', "1]}<tool_call|>"),
        ('[TOOL_CALLS]f[ARGS]{"a": "', "[ARGS]", '"}'),
    ],
)
def test_a_call_of_many_markers_takes_linear_time(opening, piece, closing):
    def parse(count):
        parser = moezoo.ReplyParser()
        for text in (opening, *[piece] * count, closing):
            parser.feed(text)
        parser.finish()
        assert [call.name for call in parser.reply.tool_calls] == ["f"]

    assert cpu_seconds(lambda: parse(8000)) < 24 * cpu_seconds(lambda: parse(1000)) + 0.05
