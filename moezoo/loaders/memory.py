"""Whether a model fits this machine, and keeping a load to the model's size."""

import ctypes
import shlex
from contextlib import suppress
from pathlib import Path

from moezoo.kernels.threads import control_groups, read_words


def available_memory(root: Path = Path("/")) -> int | None:
    """Bytes that this process could still take, within its container's limit. None where Linux's files are absent."""
    limits = []
    if (free := _kilobytes(root / "proc/meminfo", "MemAvailable:")) is not None:
        limits.append(free)
    held = _kilobytes(root / "proc/self/status", "RssAnon:") or 0
    for folder in control_groups("memory", root):
        words = read_words(folder / "memory.max") or read_words(folder / "memory.limit_in_bytes")
        if words and words[0].isdecimal():
            limits.append(max(0, int(words[0]) - held))
    return min(limits, default=None)


def check_fits(needed: int, smaller: dict[str, int], fitting_size: str | None = None, name: str = "MODEL") -> None:
    """`smaller` gives the bytes that each value of `quantize` would need, and `fitting_size` a --size that fits."""
    available = available_memory()
    if available is None or needed <= available:
        return
    ways = [f'quantize="{format}" ({gibibytes(size)})' for format, size in smaller.items() if size <= available]
    ways += [f"`{fitting_command(name, fitting_size)}`"] if fitting_size else []
    ways.append("`moezoo convert`, whose output is mapped from disk and may be larger than memory")
    raise MemoryError(
        f"the weights need {gibibytes(needed)}, but {gibibytes(available)} is free. Use {', or '.join(ways)}"
    )


def fitting_command(name: str, size: str) -> str:
    return f"moezoo convert {shlex.quote(name)} OUT --size {size} --calibration TEXT_FILE"


def gibibytes(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def _kilobytes(path: Path, label: str) -> int | None:
    words = read_words(path)
    return int(words[words.index(label) + 1]) * 1024 if label in words else None


def release_free_heap() -> None:
    """glibc keeps the pages of freed temporaries that lie below a live block: a hundred MiB over a quantised load."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)
