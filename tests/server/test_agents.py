"""Codex, Claude Code and opencode from npm, each started by its recipe, in a network namespace with only loopback."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import transformers
from helpers import GRANITE, ROOT, need

pytestmark = pytest.mark.extended
PACKAGES = "@openai/codex@0.177.4", "@anthropic-ai/claude-code@2.1.358", "opencode-ai@1.19.5"
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    need(all(map(shutil.which, ("npm", "unshare", "ip"))), "npm, unshare and ip")
    need(subprocess.run([*ISOLATED, "true"]).returncode == 0, "network namespaces")
    folder = tmp_path_factory.mktemp("agents")
    subprocess.run(["npm", "install", "--prefix", folder, *PACKAGES], check=True, capture_output=True)
    transformers.AutoTokenizer.from_pretrained(GRANITE)  # it cannot be downloaded in the namespace
    return folder / "node_modules/.bin"


@pytest.mark.parametrize("reading", ["one-by-one", "at-once"])
@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
def test_an_agent_edits_fills_the_context_compacts_and_goes_on(programs, tmp_path, agent, reading):
    context = 40_000 if agent == "claude" else 32_768  # with less, Claude Code compacts before it has read anything
    command = [sys.executable, ROOT / "tests/support/agents.py", agent, tmp_path, str(context), reading]
    environment = os.environ | dict(PATH=f"{programs}{os.pathsep}{os.environ['PATH']}")
    subprocess.run([*ISOLATED, *command], env=environment, check=True, timeout=600)
    report = json.loads((tmp_path / "report.json").read_text())
    assert "ALL-DONE" in report["said"], report["errors"]
    assert report["summaries"] and "SCRIPTED-SUMMARY" in report["prompts"][-1]
    for name in ("first.txt", "second.txt"):
        assert (tmp_path / "project" / name).read_text() == "The color is red.\n"
    if reading == "at-once" and agent != "claude":  # which counts, and compacts before it sends
        assert "prompt is too long" in (tmp_path / "server.log").read_text()
    if agent == "claude":
        place = next(i for i, prompt in enumerate(report["prompts"]) if "This tool can now be called" in prompt)
        assert report["prompts"][place].startswith(report["prompts"][place - 1].removesuffix("<think>"))
