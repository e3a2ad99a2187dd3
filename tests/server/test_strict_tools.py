"""GLM writes each argument in its own tags, so its grammar is ours. jsonschema judges what that lets through."""

import datetime
import ipaddress
import json
import random
import uuid
from urllib.parse import urlsplit

import dialects
import jsonschema
import numpy as np
import pytest
from serving import model_for, serving

import moezoo

STRING = dict(type="string")
PAIR = dict(type="object", properties=dict(a=STRING, b=STRING))


@pytest.fixture(scope="module")
def live(checkpoint):
    with serving(model_for(checkpoint), "glm", context_length=1 << 17, cache_bytes=1 << 29) as live:
        yield live


def ask(live, parameters, strict=True):
    """The refusal, or the grammar of the order. The order does not reach the engine."""
    grammars = []

    def submit(pairs):
        grammars.append(pairs[0][0].grammar)
        pairs[0][1].end(ValueError("taken"))

    tools = [dict(function=dict(name="f", parameters=parameters, strict=strict))]
    body = dict(
        messages=[dict(role="user", content="Hi")], tools=tools, tool_choice="required", reasoning_effort="none"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(live.service.worker, "submit", submit)
        _, text = live.raw("/v1/chat/completions", body | dict(parallel_tool_calls=False))
    return grammars[0] if grammars else json.loads(text)["error"]["message"]


def call_with(**values):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in values.items())
    return f"<tool_call>f{pairs}</tool_call>"


def allows(live, grammar, text):
    matcher = live.service.matchers.compiled(grammar).deep_copy()
    return all(matcher.compute_logit_bias()[own] and matcher.consume_token(own) for own in encode(text))


def encode(text):
    return dialects.tokenizer("glm").encode(text)


def random_arguments(live, grammar, parameters, count):
    rng = random.Random(0)
    for _ in range(count):
        matcher = live.service.matchers.compiled(grammar).deep_copy()
        tokens = []
        while tokens[-1:] != encode("</tool_call>"):
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8).nonzero()[0].tolist()
            tokens += rng.choices(allowed, [10 if token >= 256 else 1 for token in allowed])
            assert matcher.consume_token(tokens[-1])
        text = dialects.tokenizer("glm").decode(tokens)
        yield moezoo.parse_reply(text, tools=[dict(name="f", parameters=parameters)]).tool_calls[0].arguments


@pytest.mark.parametrize(
    ("rule", "word"),
    [
        (dict(dependentRequired=dict(a=["b"])), "dependentRequired"),
        ({"if": dict(required=["a"]), "then": dict(required=["b"])}, "if"),
        ({"not": dict(required=["a"])}, "not"),
        (dict(oneOf=[dict(required=["a"]), dict(required=["b"])]), "oneOf"),
        (dict(const=dict(a="x")), "const"),
        (dict(minProperties=1), "minProperties"),
        (dict(maxProperties=1), "maxProperties"),
        (dict(patternProperties={"^c": STRING}), "patternProperties"),
        (dict(properties=dict(a=STRING | {"not": dict(const="x")})), "not"),
        (dict(properties=dict(a=STRING | dict(format="colour"))), "colour"),
        (dict(properties=dict(a={"$ref": "other.json"})), "other.json"),
    ],
)
def test_what_is_not_enforced_is_refused_if_the_tool_is_strict(live, rule, word):
    refusal = ask(live, PAIR | rule)
    assert "cannot be enforced" in refusal and word in refusal
    assert allows(live, ask(live, PAIR | rule, strict=False), call_with(a="x"))


FORMATS = {  # a reader, a text that fits and one that does not
    "date": (datetime.date.fromisoformat, "2024-02-29", "2023-02-29"),
    "time": (datetime.time.fromisoformat, "23:59:00.5+01:00", "24:00:00Z"),
    "date-time": (datetime.datetime.fromisoformat, "2001-12-31T00:00:00Z", "tomorrow"),
    "duration": (str, "P1Y2MT3H", "P"),
    "email": (str, "ann.lee@example.org", "ann"),
    "hostname": (lambda text: text.encode("idna"), "a-b.example", "-a"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.255", "192.0.2.256"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::1", "1::2::3"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
    "uri": (urlsplit, "https://example.org/a%20b?c=d#e", "a b"),
}


def test_a_strings_format_is_enforced(live):
    parameters = dict(type="object", properties={name: STRING | dict(format=name) for name in FORMATS})
    grammar = ask(live, parameters)
    for name, (_, good, bad) in FORMATS.items():
        assert allows(live, grammar, call_with(**{name: good})), name
        assert not allows(live, grammar, call_with(**{name: bad})), name
    parameters["required"] = list(FORMATS)
    for arguments in random_arguments(live, ask(live, parameters), parameters, 20):
        for name, (read, _, _) in FORMATS.items():
            read(arguments[name])


def test_every_call_that_the_grammar_allows_fits_the_schema(live):
    properties = dict(
        short=dict(enum=["a", "long", "7", 7.5], maxLength=2),
        digits=dict(type="string", pattern=r"^\d{2}\\/$"),
        either=dict(anyOf=[dict(type="string", pattern="^[a-c]{2}$"), dict(type="integer", minimum=0, maximum=9)]),
        literal=dict(const={"$ref": "#/$defs/tree"}),
        tree={"$ref": "#/$defs/tree"},
    )
    tree = dict(type="array", items={"$ref": "#/$defs/tree"}, maxItems=1)
    parameters = {"type": "object", "properties": properties, "required": list(properties), "$defs": dict(tree=tree)}
    for arguments in random_arguments(live, ask(live, parameters), parameters, 40):
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("member", [dict(type="integer", description="a number"), {"$ref": "#/$defs/wide"}])
def test_the_grammar_grows_as_the_schema_does(live, member):
    wide = dict(type="object", properties={f"w{i}": dict(type="integer") for i in range(100)})

    def grammar(count):
        properties = {f"p{i}": member | ({} if "$ref" in member else dict(minimum=i)) for i in range(count)}
        return ask(live, {"type": "object", "properties": properties, "$defs": dict(wide=wide)}, strict=False)

    assert len(grammar(200)) < 2.2 * len(grammar(100))
    largest = grammar(1000)
    assert len(largest) < 1 << 19
    assert allows(live, largest, call_with(p999='{"w99": 1}' if "$ref" in member else 999))
    assert not allows(live, largest, call_with(p999=998))
