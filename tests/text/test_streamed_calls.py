"""A call's arguments as they are written, in every syntax. The reader of whole calls is the oracle."""

import itertools
import json
import random

import dialects
import pytest

from moezoo.text.calls import ToolCall
from moezoo.text.partial import JsonTokens
from moezoo.text.stream import ReplyStream
from moezoo.text.template import Chat, Message, Template

every_dialect = pytest.mark.parametrize("name", [*dialects.DIALECTS, *dialects.MORE_DIALECTS])
TYPES = dict(path="string", size="integer", text="string", more="object")
TOOLS = [dict(name="write", parameters=dict(properties={key: dict(type=kind) for key, kind in TYPES.items()}))]
WORDS = ["def", " ", "\n", '"', "\\", "é😀", "{", "}", "[1]", "true", "7", ",", ":", "<", "'", "\t"]


def reply_with(template, calls):
    """As the template writes it."""
    if template.dialect.name == "harmony":
        return f"<|channel|>commentary to=functions.write json<|message|>{json.dumps(calls[0].arguments, indent=1)}"
    history = [Message("user", "Go"), Message("assistant", calls=[(f"call{i:05}", own) for i, own in enumerate(calls)])]
    text = template.render(
        Chat([*history, *(Message("tool", "RESULT", call_id=i) for i, _ in history[1].calls)], TOOLS)
    )
    text = text[text.index(template.dialect.openers[0], text.index("Go")) : text.index("RESULT")]
    return text[: min(text.find(end) for end in template.dialect.ends if end in text)]


def read(template, text, streams, finished=True):
    """The pieces that came while it was written, and those that came at its end."""
    stream = ReplyStream.after(template, "", TOOLS)
    stream.reader.streams_calls = streams
    early = [piece for token in template.vocabulary.encode(text) for piece in stream.put(token)]
    return early, stream.end(finished)


def assembled(pieces):
    """Each call as a client has it, and whether it became whole."""
    calls = []
    for kind, value in pieces:
        if kind == "call_start":
            assert not calls or calls[-1][2] is not None
            calls.append([value, "", None])
        elif kind == "arguments":
            assert calls[-1][2] is None
            calls[-1][1] += value
        elif kind == "tool_call":
            assert ToolCall(calls[-1][0], json.loads(calls[-1][1])) == value and calls[-1][2] is None
            calls[-1][2] = True
        elif kind == "broken_call":
            with pytest.raises(json.JSONDecodeError):
                json.loads(calls[-1][1])
            calls[-1][2] = False
        else:
            assert not calls or calls[-1][2] is not None
    assert all(is_whole is not None for *_, is_whole in calls)
    return calls


@every_dialect
def test_long_values_arrive_while_they_are_written(name):
    template = Template(dialects.tokenizer(name))
    rng = random.Random(name)
    for start in ("import os\n", '{"a": ', '"""Doc', "12345678", "\n\n  x"):
        texts = [start + "".join(rng.choices(WORDS, k=80)) for _ in range(1 if name == "harmony" else 2)]
        calls = [ToolCall("write", dict(more=dict(a=[1.5, None]), path="7", size=3, text=text)) for text in texts]
        early, late = read(template, reply_with(template, calls), streams=True)
        assert [(own, json.loads(text), True) for own, text, _ in assembled(early + late)] == [
            (*c, True) for c in calls
        ]
        lengths = [len(value) for kind, value in early + late if kind == "arguments"]
        assert max(lengths) < 40 and sum(len(value) for kind, value in late if kind == "arguments") < 8


@every_dialect
def test_a_spoilt_call_never_streams_as_a_sound_one(name):
    template = Template(dialects.tokenizer(name))
    rng = random.Random(name)
    whole = reply_with(template, [ToolCall("write", dict(path="a b c d e", size=3, text="one two\nthree"))] * 2)
    inserts = [*WORDS, *template.dialect.call_markers(), *template.dialect.thinking]
    for _ in range(120):
        place = rng.randrange(len(whole))
        text = whole[:place] + rng.choice(["", whole[place + 3 :], rng.choice(inserts) + whole[place:]])
        expected = [
            value for part in read(template, text, streams=False) for kind, value in part if kind == "tool_call"
        ]
        early, late = read(template, text, streams=True)
        found = [ToolCall(own, json.loads(text)) for own, text, is_whole in assembled(early + late) if is_whole]
        is_list = name in ("granite", "mistral")  # whose sound calls are sent before the list turns out to be spoilt
        assert found == expected or (is_list and not expected), text


def test_json_is_rewritten_alike_however_it_is_cut():
    value = {"a\n": [1, -2.5e-9, True, None, {}], "é😀": '"\\/\b\x01 \u2028', "": []}
    rng = random.Random(0)
    for options in (dict(indent=2), dict(ensure_ascii=False, separators=(",", ":"))):
        text = json.dumps(value, **options)
        for _ in range(30):
            cuts = [0, *sorted(rng.sample(range(len(text)), 20)), len(text)]
            tokens = JsonTokens()
            found = [own for start, stop in itertools.pairwise(cuts) for own in tokens.feed(text[start:stop])]
            assert "".join(found) == json.dumps(value, ensure_ascii=False)
