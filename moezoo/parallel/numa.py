"""Binds a rank to one NUMA node. Linux places a page where it is first written, so the weights follow."""

import os
import warnings
from contextlib import suppress
from pathlib import Path

from moezoo.kernels.threads import read_words, usable_cpus

NODES = Path("/sys/devices/system/node")


def node_cpus(nodes: Path = NODES) -> list[set[int]]:
    """The CPUs that this process may use, by node. Nodes with none are left out."""
    found = []
    for path in sorted(nodes.glob("node[0-9]*/cpulist"), key=lambda path: int(path.parent.name.removeprefix("node"))):
        spans = [span.split("-") for word in read_words(path) for span in word.split(",")]  # such as 0-15,32-47
        found.append({cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)} & usable_cpus())
    return [cpus for cpus in found if cpus]


def advice(command: str, nodes: Path = NODES) -> str | None:
    """For a command that runs as one process."""
    if (count := len(node_cpus(nodes))) < 2:
        return None
    return f"note: to use the memory of all {count} NUMA nodes, run moezoo {command} ... --ranks {count}"


def bind_to_node(local_rank: int, local_ranks: int, nodes: Path = NODES) -> set[int] | None:
    """Binds only if the host's ranks divide evenly among several nodes. Returns the CPUs, if it did."""
    cpus_by_node = node_cpus(nodes)
    if len(cpus_by_node) < 2 or local_ranks % len(cpus_by_node):
        return None
    cpus = cpus_by_node[local_rank * len(cpus_by_node) // local_ranks]
    try:
        for thread in os.listdir("/proc/self/task"):  # torch's workers may already be running
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)
    except OSError as error:
        warnings.warn(f"could not bind this rank to its NUMA node ({error}), so it may run slower", stacklevel=2)
        return None
    return cpus
