"""A live server on a loopback port, with the real clients."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
import time

import anthropic
import dialects
import openai
import torch
from helpers import load

from moezoo.server import jobs
from moezoo.server.run import Server, bind
from moezoo.server.scores import LogitsProcessors
from moezoo.server.service import Service, Settings


class Clients:
    def __init__(self, port, key=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=300)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key=key or "none", max_retries=0, timeout=300)

    def chat(self, messages="Hi", **fields):
        messages = [dict(role="user", content=messages)] if isinstance(messages, str) else messages
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.openai.completions.create(model="any", prompt=prompt, **fields)

    def send(self, path, body=None, **headers):
        """The connection, with the request on its way. A body that is not bytes is sent as JSON."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"content-type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def raw(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (.+)$", self.raw("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0


class Live(Clients):
    """In this process."""

    def __init__(self, service):
        self.service = service
        listener = bind("127.0.0.1", 0)
        self.server = Server(service, listener)
        super().__init__(listener.getsockname()[1], *service.settings.api_keys[:1])

    @contextlib.contextmanager
    def says(self, text):
        """The model then prefers this text, as far as a grammar lets it. A function gives the text for each prompt."""
        vocabulary = self.service.vocabulary

        class Scripted(LogitsProcessors):
            def __init__(self, spec, *others):
                super().__init__(spec, *others)
                script = torch.tensor(vocabulary.encode(text(vocabulary.decode(spec.ids)) if callable(text) else text))

                def prefer(ids, scores):
                    place = ids.shape[1] - len(spec.ids)
                    return scores.index_fill(1, script[place : place + 1], 1e4)

                self.sampler.processors.insert(0, prefer)

        jobs.LogitsProcessors = Scripted
        try:
            yield
        finally:
            jobs.LogitsProcessors = LogitsProcessors


def model_for(checkpoint, family="glm4_moe", **options):
    model = load(checkpoint(family, vocab_size=dialects.VOCABULARY), **options)
    model.generation_config.eos_token_id = None
    return model


@contextlib.contextmanager
def serving(model, dialect, **settings):
    settings = Settings("tiny", **dict(context_length=2048, cache_bytes=1 << 26) | settings)
    live = Live(Service(model, dialects.tokenizer(dialect) if isinstance(dialect, str) else dialect, settings))
    thread = threading.Thread(target=live.server.run, daemon=True)
    thread.start()
    try:
        yield live
    finally:
        live.server.stop()
        thread.join(60)
        assert not thread.is_alive()


@contextlib.contextmanager
def command(*arguments, env=None):
    """`moezoo serve` in a process of its own. Yields its clients and the process."""
    arguments = [sys.executable, "-m", "moezoo", "serve", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            seen = ""
            while not (found := re.search(r"at http://127.0.0.1:(\d+)/v1", seen)):
                line = process.stderr.readline()
                assert line, seen
                seen += line
            yield Clients(int(found[1])), process
        finally:
            process.kill()


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def last_prompt(live):
    wait_until(lambda: not live.service.worker.jobs.by_number)
    entry = [*live.service.worker.jobs.engine.scheduler.prefixes.finished][-1]
    return live.service.vocabulary.decode(entry.ids[: entry.prompt_length].tolist())
