"""Ranks on one machine, as `--ranks` and `moezoo launch` start them."""

import ipaddress
import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest
from helpers import ROOT, python

from moezoo.errors import RankError
from moezoo.parallel import numa


def advised(command, nodes, *arguments):
    """The command that we print on a machine with two NUMA nodes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(numa, "node_cpus", lambda _: [{0}, {1}])
        before, after = numa.advice(command, nodes).partition(", run ")[2].split("...")
    program, *words = before.split()
    module = dict(torchrun="torch.distributed.run").get(program, program)
    return [sys.executable, "-m", module, *words, *map(str, arguments), *after.split()]


@contextmanager
def started(command, **pipes):
    with psutil.Popen(command, text=True, **pipes) as process:
        try:
            yield process
        finally:
            for own in [*process.children(recursive=True), process] if process.poll() is None else []:
                own.kill()


@pytest.mark.extended
def test_the_advised_command_listens_on_loopback_alone_and_stops_cleanly(checkpoint, tmp_path):
    with started(advised("serve", tmp_path, checkpoint("granitemoe"), "--port", 0), stderr=subprocess.PIPE) as server:
        url = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
        ranks = server.children(recursive=True)
        listening = {
            own.pid: [socket.laddr.ip for socket in own.net_connections() if socket.status == psutil.CONN_LISTEN]
            for own in [server, *ranks]
        }
        assert sum(map(bool, listening.values())) == 3  # from Python 3.14 there are also helper processes, with no port
        assert all(ipaddress.ip_address(ip).is_loopback for ips in listening.values() for ip in ips), listening
        body = json.dumps(dict(prompt="Hi", max_tokens=3)).encode()
        request = Request(f"{url}/completions", body, {"Content-Type": "application/json"})
        assert json.load(build_opener(ProxyHandler({})).open(request))["usage"]["completion_tokens"] == 3
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0
        assert not any(rank.is_running() for rank in ranks if listening[rank.pid])


def test_the_docs_give_the_advised_flag_and_no_torchrun_for_one_machine(tmp_path):
    page = (ROOT / "docs/large-models.md").read_text()
    assert " ".join(advised("generate", tmp_path)[-2:]) in page
    assert all("--nnodes" in line for line in page.splitlines() if line.startswith("torchrun"))


@pytest.mark.extended
def test_a_piped_prompt_reaches_every_rank(checkpoint):
    command = ["-m", "moezoo", "generate", checkpoint("falcon_h1"), "--max-new-tokens", "6"]
    shared = python(*command, "--ranks", 2, "--", "-", input="Hello there")
    assert shared.returncode == 0, shared.stderr
    assert shared.stdout.strip() and shared.stdout == python(*command, "Hello there").stdout
    assert shared.stderr.count("prefill") == 1


@pytest.mark.extended
def test_launch_gives_a_program_its_arguments_and_a_group(tmp_path):
    (tmp_path / "own.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(total := torch.tensor(dist.get_rank() + 5))\n"
        "sys.stdout.write(f'{int(total)} {sys.argv[1:]}\\n')\n"
        "dist.destroy_process_group()\n"
    )
    result = python("-m", "moezoo", "launch", "--ranks", 2, tmp_path / "own.py", "--ranks", 7, "-h")
    assert (result.returncode, result.stdout) == (0, "11 ['--ranks', '7', '-h']\n" * 2), result.stderr


def test_a_rank_that_fails_ends_the_others():
    from moezoo.parallel.launch import launch

    before = psutil.Process().children()
    program = "import os, time; time.sleep(600) if os.environ['RANK'] == '0' else {}"
    assert launch(2, ["-c", program.format("exit(3)")]) == 3
    with pytest.raises(RankError, match="rank 1 was ended by a signal"):
        launch(2, ["-c", program.format("os.kill(os.getpid(), 9)")])
    assert psutil.Process().children() == before
