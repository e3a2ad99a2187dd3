"""Several ranks on loopback."""

import os
import socket
import subprocess
import sys

LOOPBACK = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_ranks(count, *arguments, **environment):
    """Without torchrun, which would stop the survivors itself. Returns each rank's (status, standard error)."""
    shared = os.environ | LOOPBACK | dict(WORLD_SIZE=str(count), MASTER_PORT=free_port()) | environment
    command = [sys.executable, *arguments]
    ranks = [
        subprocess.Popen(command, env=shared | dict(RANK=str(rank)), stderr=subprocess.PIPE, text=True)
        for rank in range(count)
    ]
    try:
        return [(rank.communicate(timeout=300)[1], rank.returncode)[::-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
