"""Decode through the server with prompt lookup and with --no-lookup, as a model rewrites a file or writes prose."""

import argparse
import ast
import importlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from common import GRANITE, alternate, print_machine
from servers import MOEZOO, complete, server

import moezoo

NEW = 256
# Functions of Python's library, each with a name to change in it.
FUNCTIONS = [
    ("shutil.copyfile", "fsrc", "source_file"),
    ("posixpath.commonpath", "split_paths", "parts"),
    ("posixpath.relpath", "start_list", "start_parts"),
    ("os.makedirs", "head", "parent"),
    ("textwrap.dedent", "margin", "common"),
    ("difflib.get_close_matches", "result", "matches"),
    ("linecache.checkcache", "entry", "record"),
    ("fnmatch.translate", "stuff", "inside"),
]
TOPICS = ["a lighthouse keeper's last winter", "why bread rises", "the silk road", "learning to swim at forty"]
TOPICS += ["how rivers shape cities", "a night train", "the life of a honeybee", "an argument between two neighbours"]


def rewriting(function: str, old: str, new: str) -> str:
    module, _, name = function.rpartition(".")
    text = Path(importlib.import_module(module).__file__).read_text()  # `inspect` cannot read a frozen module
    nodes = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef) and node.name == name)
    source = ast.get_source_segment(text, next(nodes))
    return f"```python\n{source}\n```\nRewrite this file with `{old}` renamed to `{new}`. Keep all the rest."


TASKS = {
    "Rewriting": [rewriting(*own) for own in FUNCTIONS],
    "Prose": [f"Write a long essay about {topic}." for topic in TOPICS],
}


def decode_speed(port: int, prompts: list[list[int]], texts: set[tuple[str, ...]]) -> float:
    """Tokens a second of a client for each prompt together, from the first token on. The prompts are already cached."""
    with ThreadPoolExecutor(len(prompts)) as pool:
        runs = list(pool.map(partial(complete, port, max_tokens=NEW), prompts))
    texts.add(tuple(run.text for run in runs))
    seconds = max(run.end for run in runs) - min(run.first for run in runs)
    return sum(run.usage["completion_tokens"] - 1 for run in runs) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=GRANITE)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    tokenizer = moezoo.load_tokenizer(options.model)
    command = *MOEZOO, options.model, "--quantize", "int8"
    with server(*command) as drafting, server(*command, "--no-lookup") as plain:
        print("| Task | Clients | With lookup | Without | Ratio | The same text |")
        for task in options.tasks:
            chats = [[dict(role="user", content=text)] for text in TASKS[task]]
            prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
            for port in (drafting, plain):
                for prompt in prompts:
                    complete(port, prompt, max_tokens=1)
            for clients in options.clients:
                ours, theirs, is_same = [], [], True
                for start in range(0, len(prompts), clients):  # the servers take turns as often as they can
                    texts: set[tuple[str, ...]] = set()
                    run = partial(decode_speed, prompts=prompts[start : start + clients], texts=texts)
                    speeds = alternate(
                        dict(ours=partial(run, drafting), theirs=partial(run, plain)),
                        options.repeats if clients > 1 else 1,
                    )
                    ours += speeds["ours"]
                    theirs += speeds["theirs"]
                    is_same &= len(texts) == 1
                ratio = median(a / b for a, b in zip(ours, theirs, strict=True))
                print(
                    f"| {task} | {clients} | {median(ours):.0f} | {median(theirs):.0f} | {ratio:.2f} | {is_same} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
