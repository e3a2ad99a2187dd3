"""The server under load, under faults, and as a process."""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import dialects
import openai
import pytest
import tiny
from serving import Clients, command, model_for, serving, wait_until

from moezoo.server import answer
from moezoo.server.scores import LogitsProcessors

HI = [dict(role="user", content="Hi")]
ENDLESS = dict(prompt=[9], max_tokens=2000, logit_bias={"9": 100})
BODIES = {
    "/v1/chat/completions": dict(messages=HI, max_tokens=4),
    "/v1/completions": dict(prompt="Hi", max_tokens=4),
    "/v1/responses": dict(input="Hi", max_output_tokens=4),
    "/v1/messages": dict(messages=HI, max_tokens=4),
}


@pytest.fixture(scope="module")
def model(checkpoint):
    return model_for(checkpoint)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.gpt_oss(tmp_path_factory.mktemp("served"), vocab_size=dialects.VOCABULARY)
    dialects.tokenizer("harmony").save_pretrained(folder)
    return folder


@contextlib.contextmanager
def stepping(model):
    """Each pass of the model waits for a release of the semaphore."""
    permits = threading.Semaphore(0)
    with model.lm_head.register_forward_pre_hook(lambda *_: permits.acquire() and None):
        try:
            yield permits
        finally:
            permits.release(10_000)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_goes_frees_its_place_within_a_step(model, stream):
    with serving(model, "glm") as live, stepping(model) as permits:
        jobs = live.service.worker.jobs
        connection = live.send("/v1/completions", ENDLESS | dict(stream=stream))
        wait_until(lambda: jobs.running)
        (job,) = jobs.running
        connection.close()
        wait_until(lambda: job.listener.is_over)
        permits.release()
        wait_until(lambda: not jobs.by_number)
        assert job.request.slots == 2


def test_a_full_queue_refuses_and_waiting_streams_get_heartbeats(model, monkeypatch):
    monkeypatch.setattr(answer, "HEARTBEAT_SECONDS", 0.02)
    streams = []
    with serving(model, "glm", max_running=1, max_waiting=3) as live, stepping(model):
        for (path, body), sign in zip(
            BODIES.items(), ['"delta": {}', '"text": ""', "in_progress", "ping"], strict=True
        ):
            lines = live.send(path, body | dict(stream=True)).getresponse()
            assert sum(sign in next(lines).decode() for _ in range(18)) >= 4
            streams.append(lines)  # or it would be closed
        with pytest.raises(openai.InternalServerError, match="queue is full") as caught:
            live.chat()
        assert (caught.value.status_code, caught.value.response.headers["retry-after"]) == (503, "5")
        assert (live.metric("moezoo_requests_running"), live.metric("moezoo_requests_waiting")) == (1, 3)


def test_a_request_that_fails_midway_harms_no_other(model, monkeypatch):
    chosen = LogitsProcessors.chosen

    def failing(self, token):
        if self.spec.seed == 13 and self.counts.total() == 2:
            raise RuntimeError("unlucky")
        return chosen(self, token)

    monkeypatch.setattr(LogitsProcessors, "chosen", failing)
    unlucky = dict(model="any", extra_body=dict(seed=13, temperature=0))
    with serving(model, "glm") as live:
        bystander = live.complete(**ENDLESS, stream=True)
        with pytest.raises(openai.InternalServerError, match="unlucky"):
            live.chat(seed=13)
        with pytest.raises(openai.APIError, match="unlucky"):
            list(live.chat(seed=13, stream=True))
        with pytest.raises(openai.APIError, match="unlucky"):
            list(live.openai.responses.create(input="Hi", stream=True, **unlucky))
        with pytest.raises(anthropic.APIStatusError, match="unlucky"):
            list(live.anthropic.messages.create(messages=HI, max_tokens=9, stream=True, **unlucky))
        assert "".join(chunk.choices[0].text for chunk in bystander) == live.service.vocabulary.decode([9] * 2000)


def test_a_key_guards_every_route_but_health(model):
    with serving(model, "glm", api_keys=("secret",)) as live:
        assert live.chat(max_tokens=1).usage.completion_tokens == 1
        assert live.anthropic.messages.create(model="", messages=HI, max_tokens=1).usage.output_tokens == 1
        stranger = Clients(live.port, "secre")
        with pytest.raises(openai.AuthenticationError):
            stranger.chat()
        with pytest.raises(anthropic.AuthenticationError):
            stranger.anthropic.models.list()
        for path in (*BODIES, "/tokenize", "/detokenize", "/v1/messages/count_tokens"):
            assert live.raw(path, {})[0] == 401
        for path in ("/metrics", "/v1/models", "/tokenizer_info", "/health/../metrics"):
            assert live.raw(path, host="localhost/health?")[0] == 401
        assert live.raw("/health")[0] == 200


def test_without_a_key_a_web_page_cannot_use_it(model):
    with serving(model, "glm") as live:
        assert live.raw("/v1/completions", dict(prompt="Hi"), content_type="text/plain")[0] == 415
        hosts = "example.invalid", "127.0.0.1.example.invalid", "localhost:80", "[::1]:80"
        assert [live.raw("/v1/models", host=host)[0] for host in hosts] == [403, 403, 200, 200]


@pytest.mark.extended
def test_sigterm_lets_a_running_reply_finish(folder):
    with command(folder, "--served-model-name", "small", "--context-length", 2048) as (clients, process):
        stream = clients.complete(**ENDLESS, stream=True)
        assert next(stream).model == "small"
        process.send_signal(signal.SIGTERM)
        chunks = list(stream)
        assert (len(chunks), chunks[-1].choices[0].finish_reason) == (1999, "length")
        assert process.wait(30) == 0


@pytest.mark.extended
def test_two_ranks_serve_what_one_process_does(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = dict(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="2", OMP_NUM_THREADS="1"
    )
    arguments = [str(folder), "--cache-dtype", "float32"]

    def texts(clients):
        clients.send("/v1/completions", ENDLESS).close()
        sampled = clients.complete(["Hi", "Hello"], n=2, seed=3, max_tokens=40, stop="e").choices
        constrained = clients.chat(response_format=dict(type="json_object"), seed=3, max_tokens=40).choices[0]
        return [choice.text for choice in sampled], constrained.message

    with command(*arguments) as (clients, _):
        expected = texts(clients)
    arguments.append("--expert-parallel")
    follow = [sys.executable, "-m", "moezoo", "serve", *arguments]
    with subprocess.Popen(follow, env=os.environ | shared | dict(RANK="1")) as second:
        try:
            with command(*arguments, env=os.environ | shared | dict(RANK="0")) as (clients, first):
                assert texts(clients) == expected
                second.terminate()
                first.terminate()
                assert (first.wait(30), second.wait(30)) == (0, 0)
        finally:
            second.kill()


ODD_VALUES = [None, -1, 0, 1.5, 1e300, 10**30, True, "", "x", "<|end|>", [], [[]], [{}], {}, dict(type="function")]
SCHEMA = dict(type="object", properties=dict(a=dict(type="string", maxLength=3)), required=["a"])
CALL = dict(name="f", arguments="{}")
RICH = {
    "/v1/chat/completions": dict(
        messages=[*HI, dict(role="assistant", tool_calls=[dict(id="a", function=CALL)]), dict(role="tool", content="")],
        tools=[dict(type="function", function=dict(name="f", parameters=SCHEMA))],
        tool_choice="required",
        logit_bias={"9": 1},
        chat_template_kwargs=dict(reasoning_effort="low"),
        response_format=dict(type="json_schema", json_schema=dict(schema=SCHEMA)),
    ),
    "/v1/completions": dict(prompt=[[5, 6]], echo=True, logprobs=1, n=2, stop=["a"], seed=1, top_k=2, temperature=1),
    "/v1/responses": dict(
        input=[*HI, dict(type="function_call", **CALL), dict(type="function_call_output", output="x")],
        tools=[dict(type="function", name="f", parameters=SCHEMA, strict=True)],
        text=dict(format=dict(type="json_schema", schema=SCHEMA)),
    ),
    "/v1/messages": dict(
        messages=[dict(role="user", content=[dict(type="tool_result", content=[dict(type="text", text="x")])])],
        system=[dict(type="text", text="x")],
        tools=[dict(name="f", input_schema=SCHEMA)],
        tool_choice=dict(type="tool", name="f"),
    ),
}


def spoiled(value, rng):
    """With one value, at any depth, replaced."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    copy = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[key] = spoiled(value[key], rng)
    return copy


def any_request(clients, seed):
    """Its status, or 0 if the client hung up."""
    rng = random.Random(seed)
    path = rng.choice(list(BODIES))
    body = BODIES[path] | dict(stream=rng.random() < 0.5)
    kind = rng.choice(["plain", "rich", "spoiled", "spoiled", "spoiled", "cut", "overlong", "hangs up"])
    if kind == "hangs up":
        with contextlib.closing(clients.send("/v1/completions", ENDLESS | dict(stream=body["stream"]))):
            time.sleep(rng.random() / 50)
        return 0
    if kind in ("plain", "overlong"):
        words = f"{seed} " * (rng.randint(1, 30) if kind == "plain" else 5000)
        body = json.loads(json.dumps(body).replace("Hi", words))
    elif kind == "cut":
        body = json.dumps(body).encode()[: rng.randrange(30)]
    else:
        body = RICH[path] if kind == "rich" else spoiled(RICH[path], rng)
        body = BODIES[path] | body if isinstance(body, dict) else [body]
    status, text = clients.raw(path, body)
    if kind == "overlong" and path == "/v1/responses" and body["stream"]:
        assert "event: response.failed" in text and "context_length_exceeded" in text
        return status
    assert status in dict(plain=[200], rich=[200], spoiled=[200, 400]).get(kind, [400]), (path, body, text)
    assert status == 400 or "api_error" not in text
    return status


def soak(clients, seeds):
    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(lambda seed: any_request(clients, seed), seeds))
    wait_until(lambda: clients.metric("moezoo_requests_running") + clients.metric("moezoo_requests_waiting") == 0)
    assert set(statuses) == {0, 200, 400}


@pytest.mark.parametrize("dialect", ["glm", "harmony"])
def test_spoiled_bodies_and_hang_ups(model, dialect):
    with serving(model, dialect) as live:
        soak(live, range(200))


@pytest.mark.extended
def test_a_soak_of_2000_requests_leaves_memory_flat(folder):
    with command(folder, "--cache-memory", 0.01, "--context-length", 2048) as (clients, process):
        threading.Thread(target=process.stderr.read, daemon=True).start()  # or its log would fill the pipe
        soak(clients, range(500))
        warm = clients.metric("process_resident_memory_bytes")
        soak(clients, range(500, 2000))
        growth = clients.metric("process_resident_memory_bytes") - warm
        print(f"the last 1,500 requests added {growth / 2**20:.1f} MiB")
        assert growth < 20 << 20
        assert clients.metric('moezoo_responses_total{status="500"}') == 0
