"""The processes that share one model, and the sum that joins their work. docs/large-models.md describes its use."""

import atexit
import fcntl
import json
import mmap
import os
import platform
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moezoo.errors import RankError
from moezoo.ops.dispatch import Op
from moezoo.ops.plain import OpHook
from moezoo.parallel.numa import bind_to_node

DEFAULT_TIMEOUT = 120.0  # seconds that a rank waits for the others at one layer
LOADING_TIMEOUT = timedelta(hours=6)  # ranks on different disks finish loading far apart
SLOT_FLOATS = 1 << 18


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def own_rank() -> int:
    return int(os.environ.get("RANK", 0))


class Ranks:
    def __init__(self) -> None:
        setting = os.environ.get("MOEZOO_RANK_TIMEOUT") or str(DEFAULT_TIMEOUT)
        self.timeout = float(setting) if setting.replace(".", "", 1).isdecimal() else 0
        if self.timeout <= 0:
            raise ValueError(f"MOEZOO_RANK_TIMEOUT must be a positive number of seconds, not {setting!r}")
        if not dist.is_initialized():
            if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
                raise ValueError("expert_parallel=True needs several processes; start the program with torchrun")
            with _rank_errors():
                dist.init_process_group("gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.shared: SharedSum | None = None
        with _rank_errors():
            self.patient = dist.new_group(backend="gloo", timeout=LOADING_TIMEOUT)
            self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=self.timeout))
        self.on_this_host = local_ranks()
        bind_to_node(int(os.environ.get("LOCAL_RANK", 0)), self.on_this_host)

    def meet(self) -> None:
        """Waits until every rank has loaded. If all can open one file in memory, they will sum through it."""
        # Plain stores publish the data in order only on x86.
        willing = platform.machine() == "x86_64" and os.environ.get("MOEZOO_SHARED_MEMORY", "1") != "0"
        token = torch.tensor([secrets.randbits(62)])
        shared = None
        with _rank_errors():
            dist.broadcast(token, 0, group=self.patient)
            path = Path(f"/dev/shm/moezoo-{int(token):x}")
            try:
                for turn in (self.rank == 0, self.rank > 0):  # the first rank creates the file
                    if turn and willing:
                        with suppress(OSError):
                            shared = SharedSum(path, self.rank, self.size, self.timeout)
                    opened = torch.tensor([int(shared is not None)])
                    dist.all_reduce(opened, group=self.patient)
            finally:
                if self.rank == 0 and willing:
                    path.unlink(missing_ok=True)
        self.shared = shared if int(opened) == self.size else None

    def sum(self, part: Tensor) -> Tensor:
        """Every rank gets the same bits."""
        if part.requires_grad:
            raise ValueError(
                "gradients cannot flow between ranks; run under torch.no_grad(), or without expert_parallel"
            )
        if self.shared:
            return torch.from_numpy(self.shared.sum(part.numpy(force=True))).to(part.device)
        total = part.to("cpu", copy=True).contiguous()
        with _rank_errors():
            dist.all_reduce(total, group=self.group)
        return total.to(part.device)

    def from_first(self, values: Tensor) -> Tensor:
        return self.sum(values if self.rank == 0 else torch.zeros_like(values))

    def broadcast(self, value: Any) -> Any:
        """The first rank's value, through JSON. The others wait for it for hours."""
        data = bytearray(json.dumps(value).encode())
        size = torch.tensor([len(data)])
        with _rank_errors():
            dist.broadcast(size, 0, group=self.patient)
            data = data if self.rank == 0 else bytearray(int(size))
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, group=self.patient)
        return json.loads(data)

    def share_random_state(self, device: torch.device) -> None:
        torch.set_rng_state(self.from_first(torch.get_rng_state().float()).byte())
        if device.type != "cpu":
            torch.get_device_module(device).manual_seed(int(torch.randint(1 << 62, ())))


@Op
def sum_over_ranks(part: Tensor, ranks: Ranks) -> Tensor:
    """It has no native form, so a replay calls it."""
    return ranks.sum(part)


class CompleteOutput(OpHook):
    """A forward hook for a module that holds only this rank's share."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    def __call__(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        return sum_over_ranks(output, self.ranks)


class SharedSum:
    """A sum over one host's ranks in microseconds, where gloo takes a millisecond.

    Each rank writes its part and then its count of rounds. Two slots a rank alternate, so that a part is not
    overwritten while a slower rank still reads it. A rank also locks one byte of the file, until it dies.
    """

    def __init__(self, path: Path, rank: int, size: int, timeout: float) -> None:
        self.rank = rank
        self.size = size
        self.timeout = timeout
        self.round = 0
        self.file = open(path, "x+b" if rank == 0 else "r+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        length = size * (64 + 2 * SLOT_FLOATS * 4)
        os.posix_fallocate(self.file.fileno(), 0, length)  # a full /dev/shm fails here, and not with a bus error later
        memory = mmap.mmap(self.file.fileno(), length)
        self.counters = np.frombuffer(memory, np.int64, size * 8).reshape(size, 8)  # a cache line each: round, 2 sizes
        self.slots = np.frombuffer(memory, np.float32, offset=size * 64).reshape(2, size, SLOT_FLOATS)
        fcntl.lockf(self.file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)

    def sum(self, part: np.ndarray) -> np.ndarray:
        flat = part.reshape(-1)
        total = np.empty(part.size, np.float32)
        for start in range(0, part.size, SLOT_FLOATS):
            self.round += 1
            piece = flat[start : start + SLOT_FLOATS]
            side = self.round % 2
            slots = self.slots[side, :, : len(piece)]
            slots[self.rank] = piece
            self.counters[self.rank, 1 + side] = part.size
            self.counters[self.rank, 0] = self.round
            for rank in range(self.size):
                self.wait_for(rank)
                if self.counters[rank, 1 + side] != part.size:
                    raise RankError(f"rank {rank} has an input of another size; every rank must make the same calls")
            slots.sum(0, out=total[start : start + SLOT_FLOATS])
        return total.reshape(part.shape)

    def wait_for(self, rank: int) -> None:
        start = time.monotonic()
        while self.counters[rank, 0] < self.round:
            waited = time.monotonic() - start
            if waited < 0.005:
                os.sched_yield()
                continue
            time.sleep(0.0002)
            if self.has_ended(rank) and self.counters[rank, 0] < self.round:
                raise RankError(
                    f"rank {rank} has stopped, so the model is incomplete; see its own output for the cause"
                )
            if waited > self.timeout:
                raise RankError(f"rank {rank} did not answer within {self.timeout:g} s (MOEZOO_RANK_TIMEOUT)")

    def has_ended(self, rank: int) -> bool:
        try:
            fcntl.lockf(self.file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, rank)
        except OSError:
            return False
        return True


@contextmanager
def _rank_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise RankError(f"another rank has stopped, or did not answer within MOEZOO_RANK_TIMEOUT ({reason})") from error
