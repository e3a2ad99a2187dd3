"""A real coding agent, started by its recipe, against a server whose tiny model follows a script.

Run it in a network namespace that has only loopback: agents.py AGENT FOLDER CONTEXT one-by-one|at-once
It writes FOLDER/report.json.
"""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import dialects
import tiny
import transformers
from helpers import GRANITE, load
from serving import serving

SUMMARY = "SCRIPTED-SUMMARY: first.txt has been edited, and second.txt has not."
ASKS_FOR_SUMMARY = "CONTEXT CHECKPOINT COMPACTION", "summary of the conversation", "<template>"
NOTES = 24  # files, which together overflow the context


def tokenizer():
    """Agents estimate tokens from bytes, so the tokenizer must be a real one. It gets GLM's syntax."""
    own = transformers.AutoTokenizer.from_pretrained(GRANITE, local_files_only=True)
    own.chat_template, special, added = dialects.DIALECTS["glm"]
    own.add_tokens(special.split(), special_tokens=True)
    own.add_tokens(added.split())
    own.eos_token = "<|user|>"
    return own


def call(name, **arguments):
    members = (f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{''.join(members)}</tool_call>"


TOOLS = dict(
    codex=(
        lambda path: call("exec_command", cmd=f"cat {path}"),
        lambda path: call("exec_command", cmd=f"sed -i s/colour/color/ {path}"),
    ),
    claude=(
        lambda path: call("Read", file_path=path),
        lambda path: call("Edit", file_path=path, old_string="colour", new_string="color"),
    ),
    opencode=(
        lambda path: call("read", filePath=path),
        lambda path: call("edit", filePath=path, oldString="colour", newString="color"),
    ),
)


class Script:
    """It edits a file, reads notes until it is asked for a summary, and then edits another.

    Reading them `at_once` takes the history past the context in one turn.
    """

    def __init__(self, agent, project, at_once):
        read, edit = TOOLS[agent]
        first, second = project / "first.txt", project / "second.txt"
        notes = [read(project / f"notes{i}.txt") for i in range(NOTES)]
        late_tool = [call("ToolSearch", query="select:NotebookEdit", max_results=1)] * (agent == "claude")
        self.steps = [read(first), edit(first), *late_tool, read(project / "large.txt")]
        together = 16 if agent == "claude" else 18  # it keeps its last turn whole, so that must fit by itself
        self.steps += ["".join(notes[:together]), *notes] if at_once else notes
        self.after_summary = [read(second), edit(second)]
        self.prompts = []
        self.summaries = 0

    def __call__(self, prompt):
        self.prompts.append(prompt)
        thought = "Next.</think>" if prompt.endswith("<think>") else ""
        last = prompt.rpartition("</tool_call>")[2].rpartition("<|user|>")[2]
        if any(words in last for words in ASKS_FOR_SUMMARY) and len(self.prompts) > 2:
            self.summaries += 1
            self.steps = self.after_summary
            return f"{thought}<summary>{SUMMARY}</summary><|user|>"
        if not prompt.startswith('<|system|>{"type": "function"'):  # with no tools, it is asked for a title
            return f"{thought}Spelling<|user|>"
        return thought + (f"{self.steps.pop(0)}<|observation|>" if self.steps else "ALL-DONE<|user|>")


def make_project(project):
    project.mkdir()
    for name in ("first.txt", "second.txt"):
        (project / name).write_text("The colour is red.\n")
    for number in range(NOTES):
        lines = (f"Note {number}, line {line}: the quick brown fox jumps over the lazy dog.\n" for line in range(60))
        (project / f"notes{number}.txt").write_text("".join(lines))
    (project / "large.txt").write_text("".join(f"Row {row} of a long table.\n" for row in range(1150)))  # 29 KB
    subprocess.run(["git", "init", "-q", project], check=True)


ARGUMENTS = dict(  # to run one task with no terminal, and to let it edit
    codex="exec --sandbox danger-full-access",
    claude="--permission-mode acceptEdits -p",
    opencode="run",
)


def main(agent, folder, context, at_once):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    project, home = folder / "project", folder / "home"
    make_project(project)
    home.mkdir()
    own = tokenizer()
    model = load(tiny.glm4_moe(folder / "model", vocab_size=len(own), max_position_embeddings=1 << 17), exact=False)
    model.generation_config.eos_token_id = None
    logging.basicConfig(filename=folder / "server.log", level=logging.INFO, format="%(message)s")
    script = Script(agent, project, at_once)
    with (
        serving(model, own, context_length=context, cache_bytes=1 << 30, api_keys=("a key",)) as live,
        live.says(script),
    ):
        environment = dict(PATH=os.environ["PATH"], HOME=str(home), PWD=str(project), MOEZOO_API_KEY="a key")
        recipe = f"{sys.executable} -m moezoo recipe {agent} --url {live.url}"
        command = f"eval \"$({recipe}) {ARGUMENTS[agent]} 'Use American spelling.'\""
        result = subprocess.run(
            ["bash", "-c", command],
            cwd=project,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
    report = dict(status=result.returncode, said=result.stdout, errors=result.stderr, summaries=script.summaries)
    (folder / "report.json").write_text(json.dumps(report | dict(prompts=script.prompts)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), sys.argv[4] == "at-once")
