"""An agent's recorded conversation, turn by turn, on moezoo and on its peers; or the first token after a restart."""

import argparse
import json
import shlex
import tempfile
import time
from pathlib import Path

import torch
from common import print_machine
from servers import MOEZOO, complete, server

import moezoo
from moezoo.harness.speed import random_prompt
from moezoo.server.chat import ChatBody
from moezoo.text.template import Chat, Template

CONTEXT = 24_576
RESTARTED_TOKENS = 16_000


def turns_of(recording: Path, template: Template) -> list[tuple[list[int], int]]:
    """Each turn's prompt, and the length of its recorded reply. Every engine gets these very tokens."""
    body = ChatBody.model_validate_json(recording.read_text())
    messages, tools = [own.message for own in body.messages], [own.function.tool for own in body.tools]
    encode = template.vocabulary.encode
    turns = []
    for place, message in enumerate(messages):
        if message.role == "assistant":
            reply = message.content + json.dumps([call._asdict() for _, call in message.calls])
            turns.append((encode(template.render(Chat(messages[:place], tools))), len(encode(reply))))
    return turns


def replay(port: int, turns: list[tuple[list[int], int]], end_token: int) -> str:
    runs = [complete(port, prompt, max_tokens=count, logit_bias={end_token: -100}) for prompt, count in turns]
    assert [run.usage["completion_tokens"] for run in runs] == [count for _, count in turns]
    waits, writing = [run.first - run.start for run in runs], sum(run.end - run.first for run in runs)
    return f"{sum(waits) + writing:.0f} | {waits[0]:.0f} | {sum(waits[1:]):.0f} | {writing:.0f}"


def restart(model: str) -> None:
    prompt = random_prompt(30000, RESTARTED_TOKENS)[0].tolist()
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with server(*MOEZOO, model, "--cache-dir", folder) as port:
                runs.append(complete(port, prompt, max_tokens=16))
                time.sleep(5)  # for the files to be written, since the server is then killed
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    cold, warm = (run.first - run.start for run in runs)
    print(f"First token of {RESTARTED_TOKENS:,}: {cold:.1f} s cold, {warm:.2f} s after a restart ({warm / cold:.1%})")
    print(f"{size / 1e6:.0f} MB on disk; the same reply: {runs[0].text == runs[1].text}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a converted folder, such as against_ik.py keeps")
    parser.add_argument("--recording", type=Path, help="from agent_recording.py. Without it, a restart is timed")
    parser.add_argument(
        "--peer", action="append", default=[], help="a llama-server's command, with its model and flags"
    )
    options = parser.parse_args()
    print_machine()
    if not options.recording:
        return restart(options.model)
    tokenizer = moezoo.load_tokenizer(options.model)
    turns = turns_of(options.recording, Template(tokenizer))
    lengths = f"{len(turns[0][0]):,} to {len(turns[-1][0]):,} tokens, replies of {sum(n for _, n in turns):,} in all"
    print(f"{len(turns)} turns, prompts of {lengths}\n| Server | Seconds | First prompt | Later prompts | Replies |")
    sizes = "-t", torch.get_num_threads(), "-c", CONTEXT, "-np", 1
    for command in [(*MOEZOO, options.model), *((*shlex.split(peer), *sizes) for peer in options.peer)]:
        with server(*command) as port:
            print(f"| {shlex.join(map(str, command))} | {replay(port, turns, tokenizer.eos_token_id)} |", flush=True)


if __name__ == "__main__":
    main()
