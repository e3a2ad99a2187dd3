"""Starts the ranks of one machine, with every socket on loopback.

It gives them the environment that torchrun would. torchrun's own stores listen on every interface, whatever its flags.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from types import FrameType

from torch.distributed import TCPStore

from moezoo.errors import RankError
from moezoo.kernels.threads import thread_counter

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
FORWARDED_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
GRACE = 5.0  # seconds that a rank gets to end after another has failed


def launch(count: int, arguments: Sequence[str]) -> int:
    """Runs `python ARGUMENTS` as `count` ranks, of which the first has standard input. Returns the exit status."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    threads = max(1, thread_counter()() // count)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ} | dict(
        MASTER_ADDR=LOOPBACK,
        MASTER_PORT=str(store.port),
        TORCHELASTIC_USE_AGENT_STORE="True",  # or the first rank would open a store of its own
        GLOO_SOCKET_IFNAME=LOOPBACK_INTERFACE,
        WORLD_SIZE=str(count),
        LOCAL_WORLD_SIZE=str(count),
    )
    ranks: list[subprocess.Popen[bytes]] = []

    def forward(number: int, _: FrameType | None) -> None:
        for rank in ranks:
            rank.send_signal(number)

    handlers = {number: signal.signal(number, forward) for number in FORWARDED_SIGNALS}
    try:
        for index in range(count):
            rank = subprocess.Popen(
                [sys.executable, *arguments],
                env=environment | dict(RANK=str(index), LOCAL_RANK=str(index)),
                stdin=subprocess.DEVNULL if index else None,
                start_new_session=True,  # so that Ctrl-C arrives once, from here
            )
            ranks.append(rank)
        return _wait(ranks)
    finally:
        _stop(ranks)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> int:
    """Until all have ended, or one has failed."""
    while True:
        statuses = [rank.poll() for rank in ranks]
        for index, status in enumerate(statuses):
            if status and status < 0 and -status not in FORWARDED_SIGNALS:  # it had no time to say why
                raise RankError(f"rank {index} was ended by a signal ({signal.strsignal(-status)})")
        if failure := next(filter(None, statuses), 0):
            return failure if failure > 0 else 128 - failure
        if None not in statuses:
            return 0
        time.sleep(0.1)


def _stop(ranks: list[subprocess.Popen[bytes]]) -> None:
    for rank in ranks:
        rank.terminate()
    deadline = time.monotonic() + GRACE
    for rank in ranks:
        with suppress(subprocess.TimeoutExpired):
            rank.wait(deadline - time.monotonic())
        rank.kill()
        rank.wait()
