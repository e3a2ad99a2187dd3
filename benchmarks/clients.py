"""Streaming clients beside llama-server: total tokens a second, time to first token, and the gap between tokens."""

import argparse
import asyncio
import itertools
import json
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import torch
from common import alternate, print_machine
from servers import MOEZOO, server

import moezoo
from moezoo.harness.speed import random_prompt, seconds, time_generate

PROMPT, NEW, MOST_CLIENTS = 64, 64, 16
SEEDS = itertools.count()  # every prompt is new, so no prefix is reused


async def client(port: int, end_token: int) -> list[float]:
    """When it asked, and when each event came. It shares the cores, so it does little but read lines."""
    prompt = random_prompt(30000, PROMPT, next(SEEDS))[0].tolist()
    fields = dict(prompt=prompt, max_tokens=NEW, temperature=0, stream=True, logit_bias={end_token: -100})
    body = json.dumps(fields | dict(stream_options=dict(include_usage=True)))
    head = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    times = [time.perf_counter()]
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    last = b"{}"
    async for line in reader:
        if line.startswith(b"data: {"):
            last = line[5:]
            times += (
                [] if b'"text": ""' in line or b'"text":""' in line or b'"usage"' in line else [time.perf_counter()]
            )
    writer.close()
    assert json.loads(last)["usage"]["completion_tokens"] == NEW, last
    return times


def one_round(port: int, clients: int, end_token: int) -> list[float]:
    async def together() -> list[list[float]]:
        return await asyncio.gather(*(client(port, end_token) for _ in range(clients)))

    start = time.perf_counter()
    runs = asyncio.run(together())
    total = clients * NEW / (time.perf_counter() - start)
    gaps = 1e3 * np.concatenate([np.diff(times[1:]) for times in runs])
    return [total, median(times[1] - times[0] for times in runs), np.median(gaps), gaps.max()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a converted folder, such as against_ik.py keeps")
    parser.add_argument("--llama-cpp", type=Path, nargs=2, help="its llama-server, and the same model as GGUF")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 4, MOST_CLIENTS])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    model = moezoo.from_pretrained(options.model)
    end_token = model.generation_config.eos_token_id

    def in_process() -> list[float]:
        prompt = random_prompt(30000, PROMPT, next(SEEDS))
        return [NEW / seconds(partial(time_generate, model, prompt, NEW))]

    with ExitStack() as stack:
        ports = {"moezoo serve": stack.enter_context(server(*MOEZOO, options.model))}
        if options.llama_cpp:
            program, gguf = options.llama_cpp
            sizes = f"-t {torch.get_num_threads()} -np {MOST_CLIENTS} -c {MOST_CLIENTS * 256}".split()
            ports["llama-server"] = stack.enter_context(server(program, "-m", gguf, *sizes))
        print("| Clients | Engine | Tokens/s | First token, s | Gap, ms | Longest gap, ms |")
        for clients in options.clients:
            runs = {name: partial(one_round, port, clients, end_token) for name, port in ports.items()}
            runs |= dict(generate=in_process) if clients == 1 else {}
            for name, rounds in alternate(runs, options.repeats + (3 if clients == 1 else 0)).items():
                cells = " | ".join(f"{value:.4g}" for value in np.median(rounds, 0))
                print(f"| {clients} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
