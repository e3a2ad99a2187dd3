"""The processes that share one model, and the sum that joins their work. docs/large-models.md describes its use."""

import atexit
import fcntl
import json
import mmap
import os
import secrets
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moezoo.errors import RankError
from moezoo.kernels.isas import KernelsMissing, extension
from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.marks import replayable
from moezoo.parallel.numa import bind_to_node

DEFAULT_TIMEOUT = 120.0  # seconds that a rank waits for the others at one layer
LOADING_TIMEOUT = timedelta(hours=6)  # ranks on different disks finish loading far apart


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
                raise ValueError(
                    "expert_parallel needs several processes: give the command --ranks N, start a program of your own "
                    "with moezoo launch --ranks N, or use torchrun on several machines"
                )
            with _rank_errors():
                dist.init_process_group("gloo")
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.shared: object = None
        self._ops: Any = None
        with _rank_errors():
            self.patient = dist.new_group(backend="gloo", timeout=LOADING_TIMEOUT)
            self.group = dist.new_group(backend="gloo", timeout=timedelta(seconds=self.timeout))
        self.on_this_host = local_ranks()
        if dist.is_torchelastic_launched() and self.on_this_host == self.size and self.rank == 0:
            warnings.warn(
                "torchrun listens on every network interface, with no key; on one machine, give the command "
                f"--ranks {self.size} instead, or start your program with moezoo launch --ranks {self.size}",
                stacklevel=2,
            )
        bind_to_node(int(os.environ.get("LOCAL_RANK", 0)), self.on_this_host)

    def meet(self) -> None:
        """Waits until every rank has loaded. If all can open one file in memory, they will sum through it."""
        willing = os.environ.get("MOEZOO_SHARED_MEMORY", "1") != "0"
        token = torch.tensor([secrets.randbits(62)])
        shared = None
        with _rank_errors():
            dist.broadcast(token, 0, group=self.patient)
            path = Path(f"/dev/shm/moezoo-{int(token):x}")
            try:
                for turn in (self.rank == 0, self.rank > 0):  # the first rank creates the file
                    if turn and willing:
                        with suppress(OSError, KernelsMissing):
                            self._ops = extension().Ops("portable", True, lambda: 1)
                            shared = _shared_memory(path, self.rank, self.size, self.timeout)
                    opened = torch.tensor([int(shared is not None)])
                    dist.all_reduce(opened, group=self.patient)
            finally:
                if self.rank == 0 and willing:
                    path.unlink(missing_ok=True)
        self.shared = shared if int(opened) == self.size else None

    def sum(self, part: Tensor, start: int = 0, width: int | None = None) -> Tensor:
        """Every rank gets the same bits. With `width`, part [..., columns] stands at `start` among zeros."""
        if part.requires_grad:
            raise ValueError(
                "gradients cannot flow between ranks; run under torch.no_grad(), or without expert_parallel"
            )
        width = width or part.shape[-1]
        if self.shared and self._ops:
            return torch.from_numpy(self._ops.sum_over_ranks(array(part), self.shared, start, width)).to(part.device)
        total = torch.zeros(*part.shape[:-1], width, device="cpu")
        total[..., start : start + part.shape[-1]] = part.cpu()
        with _rank_errors():
            dist.all_reduce(total, group=self.group)
        return total.to(part.device)

    def largest(self, value: float) -> float:
        """For sizes that decide what every rank does next, where the ranks' shares differ."""
        held = torch.tensor([value], dtype=torch.float64, device="cpu")
        with _rank_errors():
            dist.all_reduce(held, dist.ReduceOp.MAX, group=self.patient)
        return float(held)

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
def sum_over_ranks(part: Tensor, ranks: Ranks, start: int = 0, width: int | None = None) -> Tensor:
    return ranks.sum(part, start, width)


@sum_over_ranks.native
def _(kernels: Kernels, part: Tensor, ranks: Ranks, start: int = 0, width: int | None = None) -> object:
    if not ranks.shared:
        return NotImplemented
    return torch.from_numpy(kernels.ops.sum_over_ranks(array(part), ranks.shared, start, width or part.shape[-1]))


class CompleteOutput:
    """A forward hook for a module that holds only this rank's share."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks

    @replayable
    def __call__(self, module: Any, inputs: Any, output: Tensor) -> Tensor:
        return sum_over_ranks(output, self.ranks)


def _shared_memory(path: Path, rank: int, size: int, timeout: float) -> object:
    """For csrc/ranks.c. The first rank creates the file."""
    length = extension().shared_bytes(size)
    file = open(path, "x+b" if rank == 0 else "r+b", opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
    if rank == 0:
        file.write(bytes(length))  # a full /dev/shm fails here, and not with a bus error later
        file.flush()
    fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, rank)  # until this process ends
    return extension().SharedMemory(mmap.mmap(file.fileno(), length), file, rank, size, timeout)


@contextmanager
def _rank_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise RankError(f"another rank has stopped, or did not answer within MOEZOO_RANK_TIMEOUT ({reason})") from error
