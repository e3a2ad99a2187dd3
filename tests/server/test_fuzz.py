"""Whatever one client sends to a server process, the process lives on, and another client's reply stays the same."""

import contextlib
import resource
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dialects
import fuzzing
import pytest
import tiny
from serving import command

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps another process's memory")
SPARE_MEMORY = 1 << 30
HI = [dict(role="user", content="Hi")]


@contextlib.contextmanager
def capped_server(folder, dialect):
    """Clients allow each request 60 s."""
    tiny.gpt_oss(folder, vocab_size=dialects.VOCABULARY)
    dialects.tokenizer(dialect).save_pretrained(folder)
    flags = "--cache-memory", 0.05, "--context-length", 4096, "--cache-dtype", "float32"
    with command(folder, *flags) as (clients, process):
        threading.Thread(target=process.stderr.read, daemon=True).start()
        clients.expected = bystanders_reply(clients)
        size = int(Path(f"/proc/{process.pid}/status").read_text().partition("VmData:")[2].split()[0]) << 10
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (size + SPARE_MEMORY,) * 2)
        yield clients


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("fuzzed"), "glm") as clients:
        yield clients


def bystanders_reply(clients):
    chunks = clients.complete("Once upon a time", max_tokens=24, temperature=0, stream=True, timeout=60)
    return [chunk.choices[0].text for chunk in chunks if chunk.choices[0].text]


def fuzz(clients, seeds):
    def send(seed):
        route, data = fuzzing.request(seed)
        status, text = clients.raw(route, data)
        assert status in (200, 400, 413) and "api_error" not in text, (seed, route, status, text[-500:])
        return route, status

    with ThreadPoolExecutor(3) as pool:
        sent = [pool.submit(send, seed) for seed in seeds]
        try:
            for future in sent[::10]:
                assert bystanders_reply(clients) == clients.expected
                future.result()
            outcomes = Counter(future.result() for future in sent)
        finally:
            pool.shutdown(cancel_futures=True)
    assert bystanders_reply(clients) == clients.expected
    assert all(outcomes[route, status] for route in fuzzing.ROUTES for status in (200, 400)), outcomes


def test_a_thousand_chained_definitions_are_refused(server):
    form = dict(type="json_schema", json_schema=dict(name="x", schema=fuzzing.chain(1000, fuzzing.holding)))
    status, text = server.raw("/v1/chat/completions", dict(messages=HI, response_format=form))
    assert status == 400 and "more than 256 deep, counting through its references" in text
    assert bystanders_reply(server) == server.expected


def test_a_pattern_that_dictates_gigabytes_stalls_nobody(server):
    form = dict(type="json_schema", schema=dict(type="string", pattern="^((a{9999}){9999}){9999}$"))
    body = dict(messages=HI, response_format=form, reasoning_effort="none", max_tokens=9)
    status, text = server.raw("/v1/chat/completions", body)
    assert status == 200 and "aaaa" in text


def test_a_short_fuzz(server):
    fuzz(server, range(80))


@pytest.mark.extended
@pytest.mark.parametrize("dialect", dialects.DIALECTS)
def test_a_long_fuzz(tmp_path, dialect):
    start = 1000 * (1 + list(dialects.DIALECTS).index(dialect))
    with capped_server(tmp_path, dialect) as clients:
        fuzz(clients, range(start, start + 500))
