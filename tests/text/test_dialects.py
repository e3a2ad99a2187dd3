"""A dialect from outside the package, as docs/adding-a-family.md writes it, through the server and `parse_reply`."""

import json
import random
import re

import dialects
import jsonschema
import openai
import pytest
from helpers import ROOT
from serving import model_for, serving

import moezoo
from moezoo.text.dialects import DIALECTS, register_dialect
from moezoo.text.reader import Scanner
from moezoo.text.template import Template

TEMPLATE = (
    dialects.TOOLS + "{% for m in messages %}[ROLE]{{ m.role }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "[CALL]{{ call.function.name }} {{ call.function.arguments | tojson }}[/CALL]{% endfor %}[END]{% endfor %}"
    "[ROLE]assistant:"
)
SCHEMA = dict(type="object", properties=dict(n=dict(enum=[3, 40])), required=["n"], additionalProperties=False)
TOOLS = [dict(type="function", function=dict(name="dial", parameters=SCHEMA))]
REPLY = 'So.[CALL]dial {"n": 3}[/CALL][CALL]dial {"n": 40}[/CALL][END]'


@pytest.fixture(autouse=True)
def _registry(monkeypatch):
    monkeypatch.setitem(dialects.DIALECTS, "brackets", (TEMPLATE, "[EOS] [END] [ROLE] [CALL] [/CALL]", ""))
    before = dict(DIALECTS)
    yield
    DIALECTS.clear()
    DIALECTS.update(before)


def run_the_example():
    page = (ROOT / "docs/adding-a-family.md").read_text()
    exec(re.search(r"## Adding a dialect.*?```py\n(.*?)```", page, re.DOTALL)[1], {})


def test_the_server_parses_and_enforces_its_calls_once_it_is_registered(checkpoint):
    model = model_for(checkpoint)
    with serving(model, "brackets") as live, pytest.raises(openai.BadRequestError, match="does not know"):
        live.chat(tools=TOOLS)
    run_the_example()
    with serving(model, "brackets") as live:
        with live.says(REPLY):
            (choice,) = live.chat(tools=TOOLS, max_tokens=80).choices
        assert (choice.message.content, choice.finish_reason) == ("So.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [dict(n=3), dict(n=40)]
        for choice in live.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=3, seed=0).choices:
            (call,) = choice.message.tool_calls
            assert call.function.name == "dial"
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_parse_reply_reads_it_however_it_is_cut():
    assert moezoo.parse_reply(REPLY).content == REPLY
    run_the_example()
    for cut in range(len(REPLY)):
        parser = moezoo.ReplyParser()
        parser.feed(REPLY[:cut])
        parser.feed(REPLY[cut:])
        assert (parser.reply.content, parser.reply.tool_calls) == ("So.", [("dial", dict(n=3)), ("dial", dict(n=40))])


def test_a_replaced_dialect_keeps_its_place():
    class Mine(DIALECTS["hermes"]):
        ends = ("<|im_start|>",)

    register_dialect(Mine)
    tokenizer = dialects.tokenizer("hermes")
    assert Template(tokenizer).end_tokens([]) == [tokenizer.convert_tokens_to_ids("<|im_start|>")]
    assert Template(dialects.tokenizer("glm")).dialect.name == "glm"  # whose template has <tool_call> too


def test_markers_of_any_spelling_are_found_across_pieces():
    rng = random.Random(0)
    for _ in range(300):
        pieces = ["".join(rng.choices("[]<>a", k=rng.randint(0, 3))) for _ in range(30)]
        scanner = Scanner(["[a]", "<<a>"])
        parts = [part for piece in pieces for part in scanner.feed(piece)] + scanner.feed("", final=True)
        assert "".join(parts) == "".join(pieces)
        assert [part for part in parts if type(part) is not str] == re.findall(r"\[a]|<<a>", "".join(pieces))
