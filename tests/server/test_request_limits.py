"""Each part of a request costs in proportion to its size, up to a limit. Past that it is refused."""

import contextlib
import json
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import dialects
import pytest
import tiny
import transformers
from fuzzing import chain, holding, nested
from helpers import cpu_seconds
from serving import command, model_for, serving, wait_until

import moezoo
from moezoo.server import answer, run
from moezoo.text.calls import ToolCall
from moezoo.text.stream import Stops
from moezoo.text.template import Chat, Message, Template

HI = [dict(role="user", content="Hi")]
CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def model(checkpoint):
    return model_for(checkpoint)


@pytest.fixture(scope="module")
def live(model):
    with serving(model, "glm", context_length=1 << 18, cache_bytes=1 << 30) as live:
        yield live


def with_tools(*schemas):
    tools = [dict(function=dict(name=f"f{i}", parameters=schema)) for i, schema in enumerate(schemas)]
    return dict(messages=HI, tools=tools, max_tokens=1)


def with_format(schema):
    return dict(messages=HI, response_format=dict(type="json_schema", schema=schema), reasoning_effort="none")


def with_calls(name, count):
    calls = [dict(function=dict(name=name))] * count
    return dict(messages=[*HI, dict(role="assistant", tool_calls=calls), *HI], max_tokens=1)


TOO_MUCH = {
    "no longer than 262,144 bytes": (CHAT, lambda: with_tools(dict(description="x" * 15_000_000))),
    "more than 131,072 JSON values": (CHAT, lambda: with_tools(*[dict(enum=[0] * 50_000)] * 3)),
    "more than 2,048 properties": (CHAT, lambda: with_tools(dict(required=["a"] * 2049))),
    "nested more than 64 deep": (CHAT, lambda: with_tools(nested(40, holding))),
    "chat_template_kwargs is nested": (
        CHAT,
        lambda: dict(messages=HI, max_tokens=1, chat_template_kwargs=nested(70, lambda own: dict(a=own))),
    ),
    "16,384 messages, tool calls and results": (CHAT, lambda: with_calls("f", 17_000)),
    "at most 1,024 characters": (CHAT, lambda: with_calls("f" * 1025, 1)),
    "at most 2,097,152": (CHAT, lambda: dict(messages=[dict(role="user", content="<" * 3_000_000)])),
    "2,400,000 bytes": ("/tokenize", lambda: dict(prompt="🦩" * 600_000)),
    "at most 262,144 are decoded": ("/detokenize", lambda: dict(tokens=[5] * 300_000)),
    "2,097,152 commas": ("/detokenize", lambda: b'{"tokens": [' + b"5," * 8_000_000 + b"5]}"),
    "524,288 of": (CHAT, lambda: dict(messages=HI, max_tokens=1, metadata=[[]] * 600_000)),
    "the limit is 4,194,304": ("/v1/completions", lambda: dict(prompt=[5] * 2000, echo=True, logprobs=20, n=128)),
}


@pytest.mark.parametrize("words", TOO_MUCH)
def test_too_much_is_refused_with_its_limit(live, words):
    path, body = TOO_MUCH[words]
    status, text = live.raw(path, body())
    assert status == 400 and words in text, text[:300]


def test_a_schema_that_crashes_the_compiler_is_refused(live):
    """Anchors hide the depth from our own count."""
    definitions = {f"{i}": {"$anchor": f"a{i}", "items": {"items": {"$ref": f"#a{i + 1}"}}} for i in range(2000)}
    status, text = live.raw(CHAT, with_format({"$ref": "#a0", "$defs": definitions | dict(end={"$anchor": "a2000"})}))
    assert status == 400 and "too complex to compile" in text


@pytest.mark.extended
def test_a_schema_that_takes_too_long_to_compile_is_refused(live):
    schema = dict(allOf=[dict(type="integer", multipleOf=prime) for prime in (65537, 65539, 65543)])
    status, text = live.raw(CHAT, with_format(schema))
    assert status == 400 and "too complex to compile" in text


def test_a_schema_just_within_the_depth_is_enforced(live):
    reply = live.chat(max_tokens=9, extra_body=with_format(chain(84, holding)))
    assert reply.choices[0].message.content.replace(" ", "").startswith('{"a":{')


def test_a_schema_with_slow_masks_ends_only_its_own_request(live, monkeypatch):
    monkeypatch.setattr("moezoo.server.matchers.MASK_SECONDS", 0)
    monkeypatch.setattr("moezoo.server.generation.MOST_OVERTIME", 0.02)
    arrays = [dict(type="array", items={"$ref": "#"}, minItems=1, maxItems=i + 1) for i in range(40)]
    status, text = live.raw(CHAT, with_format(dict(anyOf=arrays)) | dict(max_tokens=2000))
    assert status == 400 and "too slow to enforce" in text
    assert live.chat(extra_body=with_format(dict(const="abc"))).choices[0].message.content == '"abc"'


def test_large_bodies_take_turns_and_small_ones_pass_them(live, monkeypatch):
    tokenize = live.service.tokenize
    inside = []
    release = threading.Event()

    def held(text, *others):
        if len(text) > 10:
            inside.append(text)
            release.wait(30)
        return tokenize(text[:10], *others)

    monkeypatch.setattr(live.service, "tokenize", held)
    with ThreadPoolExecutor(12) as pool:
        large = [pool.submit(live.raw, "/tokenize", dict(prompt="x" * 300_000)) for _ in range(12)]
        try:
            wait_until(lambda: inside)
            assert live.raw("/tokenize", dict(prompt="x"))[0] == 200
            assert live.chat(max_tokens=20).usage.completion_tokens
            assert len(inside) == 1
        finally:
            release.set()
    assert [future.result()[0] for future in large] == [200] * 12


def test_large_bodies_wait_only_up_to_a_limit(live, monkeypatch):
    monkeypatch.setattr("moezoo.server.intake.MOST_WAITING_BYTES", 500_000)
    statuses = [live.raw(CHAT, dict(messages=HI, max_tokens=1, user="x" * size))[0] for size in (900_000, 700_000) * 2]
    assert statuses == [503, 200] * 2


def test_gpt_oss_template_looks_ahead_only_so_far():
    """The published template goes through all the later messages for each call. This one prints a ~ for each."""
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=dialects.tokenizer("harmony").backend_tokenizer)
    calling = "{% if m.tool_calls %}"
    tokenizer.chat_template = dialects.HARMONY.replace(calling, calling + "{{ '~' * messages[loop.index:] | length }}")

    def looks(calls):
        exchange = [Message("assistant", calls=[("a", ToolCall("f", {}))]), Message("tool", "x", call_id="a")]
        return Template(tokenizer).render(Chat([Message("user", "Hi"), *exchange * calls])).count("~")

    assert 0 < looks(800) < 4.5 * looks(200)


def test_stop_strings_agree_with_a_search_of_the_whole_text():
    rng = random.Random(0)
    for _ in range(2000):
        strings = ["".join(rng.choices("ab", k=rng.randint(2, 6))) for _ in range(3)]
        stops = Stops(strings)
        text = said = ""
        while stops.found is None and len(text) < 20:
            piece = "".join(rng.choices("abc", k=rng.randint(1, 3)))
            text += piece
            said += stops.feed(piece)
            whole = [text.index(own) for own in strings if own in text]
            begun = [i for i in range(len(text) + 1) if any(own.startswith(text[i:]) for own in strings)]
            assert said == text[: min(whole or begun)]


def test_long_stop_strings_cost_little_more_than_short_ones():
    def seconds(length):
        stops = Stops(["ab" * (length // 2)] + [f"a{i}".ljust(length, "x") for i in range(63)])
        return cpu_seconds(lambda: [stops.feed("ab") for _ in range(length // 2 - 1)], repeats=1) / length

    assert min(seconds(1024) for _ in range(3)) < 4 * min(seconds(32) for _ in range(3))


def test_typing_an_argument_takes_bounded_time():
    listed = dict(allOf=[dict(enum=list(range(5000))), dict(enum=list(range(5000, 10_000)))])
    tools = [dict(name="f", parameters=dict(properties=dict(a=listed | dict(anyOf=[{}] * 20))))]
    text = "<tool_call>f<arg_key>a</arg_key><arg_value>7</arg_value></tool_call>"
    assert moezoo.parse_reply(text, tools=tools).tool_calls == [("f", dict(a=7))]
    assert cpu_seconds(lambda: moezoo.parse_reply(text, tools=tools), repeats=1) < 1


@contextlib.contextmanager
def deaf_client(live):
    """It asks for megabytes, and reads none."""
    body = json.dumps(dict(prompt=[5] * 500, echo=True, logprobs=20, n=32, max_tokens=1, stream=True))
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", live.port))
        head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n"
        client.sendall(f"{head}content-type: application/json\r\n\r\n{body}".encode())
        wait_until(lambda: live.metric("moezoo_generated_tokens_total") and not live.metric("moezoo_requests_running"))
        yield


def test_a_client_that_stops_reading_cannot_keep_the_server_from_stopping(model, monkeypatch):
    monkeypatch.setattr(run, "STOPPING_SECONDS", 0.1, raising=False)
    with serving(model, "glm") as live, deaf_client(live):
        live.server.stop()
        wait_until(lambda: live.service.worker._stops, seconds=10)


@pytest.mark.extended
def test_sigterm_ends_the_process_although_a_client_does_not_read(tmp_path):
    tiny.gpt_oss(tmp_path, vocab_size=dialects.VOCABULARY)
    dialects.tokenizer("harmony").save_pretrained(tmp_path)
    with command(tmp_path, "--context-length", 2048) as (clients, process), deaf_client(clients):
        process.send_signal(signal.SIGTERM)
        assert process.wait(50) == 0


def test_a_client_that_stops_reading_is_dropped(model, monkeypatch):
    monkeypatch.setattr(answer, "UNREAD_SECONDS", 0.1, raising=False)
    with serving(model, "glm") as live, deaf_client(live):
        wait_until(lambda: not live.server.http.server_state.tasks, seconds=10)
