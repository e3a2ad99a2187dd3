"""How many threads the kernels use."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from math import ceil
from pathlib import Path

import torch

MAX_THREADS = 1024  # as in csrc/kernels.h
_pooled = threading.local()  # `threads` is set in a thread of `worker_pool`


def thread_counter() -> Callable[[], int]:
    """MOEZOO_THREADS if it is set; else torch's count at the time of each call, capped by the CPU quota."""
    if forced := os.environ.get("MOEZOO_THREADS", "").strip():
        if not (forced.isdecimal() and 1 <= int(forced) <= MAX_THREADS):
            raise ValueError(f"MOEZOO_THREADS must be a whole number from 1 to {MAX_THREADS}, not {forced!r}")
        return lambda: getattr(_pooled, "threads", int(forced))
    most = min(cpu_quota() or MAX_THREADS, MAX_THREADS)
    return lambda: min(torch.get_num_threads(), most)


def worker_pool(most: int) -> ThreadPoolExecutor:
    """Workers that divide the threads among them, for jobs of many short ops.

    An op on all threads ends only when each has had a turn on a core. While other work fills the cores, that wait is
    many times the op. A worker with one thread waits for nobody.
    """
    threads = thread_counter()()
    workers = min(most, threads)
    return ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(threads // workers,))


def reader_pool(workers: int) -> ThreadPoolExecutor:
    """Workers that mostly wait for a disk, and so may outnumber the cores. Each has one thread."""
    return ThreadPoolExecutor(workers, initializer=_take_threads, initargs=(1,))


def _take_threads(count: int) -> None:
    _pooled.threads = count
    torch.get_num_threads()  # a thread's first call sets its count, which would undo the next line
    # torch.set_num_threads would also change the count of threads that start later.
    ctypes.CDLL(torch._C.__file__).omp_set_num_threads(count)


def limit_torch_threads(local_ranks: int = 1) -> None:
    """Gives torch the kernels' count. Only the command line does this: a library should leave the setting alone."""
    if local_ranks > 1 and torch.get_num_threads() == 1:  # torchrun's default, meant for work on GPUs
        hardware_threads = 2 if read_words(Path("/sys/devices/system/cpu/smt/active")) == ["1"] else 1
        cores = min(len(usable_cpus()) // hardware_threads, cpu_quota() or MAX_THREADS)
        torch.set_num_threads(max(1, cores // local_ranks))
    torch.set_num_threads(thread_counter()())


def usable_cpus() -> set[int]:
    """Only Linux can limit a process to some of them."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest limit, in CPUs, of this process's control groups. A container still sees all of its host's."""
    limits = []
    for folder in control_groups("cpu", root):
        words = read_words(folder / "cpu.max") or [
            *read_words(folder / "cpu.cfs_quota_us"),
            *read_words(folder / "cpu.cfs_period_us"),
        ]
        if len(words) == 2 and all(word.isdecimal() and int(word) > 0 for word in words):  # "max" and -1: no limit
            limits.append(ceil(int(words[0]) / int(words[1])))
    return min(limits, default=None)


def control_groups(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """The folders of this process's control groups (version 1 or 2), and of their ancestors."""
    mount = root / "sys/fs/cgroup"
    yield mount
    for line in read_words(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:  # version 2
            hierarchies = [mount]
        elif controller in controllers.split(","):  # the folder need not list the controllers in the line's order
            hierarchies = [folder for folder in mount.glob("*") if controller in folder.name.split(",")]
        else:
            continue
        group = Path(path.lstrip("/"))
        yield from (hierarchy / ancestor for hierarchy in hierarchies for ancestor in (group, *group.parents))


def read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
