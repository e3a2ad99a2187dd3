"""Starts servers for the benchmarks, and times their replies."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

MOEZOO = sys.executable, "-m", "moezoo", "serve"


@contextmanager
def server(*command: object) -> Iterator[int]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    sys.exit(f"this failed: {' '.join(arguments)}")
                time.sleep(0.5)
            yield port
        finally:
            process.kill()


def is_healthy(port: int) -> bool:
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
    except OSError:
        return False
    return True


class Timed(NamedTuple):
    start: float
    first: float  # when the first text came
    end: float
    text: str
    usage: dict[str, Any]


def complete(port: int, prompt: list[int], **fields: Any) -> Timed:
    """Streamed, and greedy unless `fields` say otherwise. The client shares the cores, so it parses only afterwards."""
    fields = dict(prompt=prompt, temperature=0, stream=True, stream_options=dict(include_usage=True)) | fields
    url = f"http://127.0.0.1:{port}/v1/completions"
    request = urllib.request.Request(url, json.dumps(fields).encode(), {"Content-Type": "application/json"})
    start = time.perf_counter()
    with urllib.request.urlopen(request) as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [(at, json.loads(line[5:])) for at, line in lines]
    texts = [(at, choice["text"]) for at, event in events for choice in event["choices"] if choice.get("text")]
    first = texts[0][0] if texts else events[-1][0]
    return Timed(start, first, events[-1][0], "".join(text for _, text in texts), events[-1][1]["usage"])
