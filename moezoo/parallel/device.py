"""All that depends on the kind of device. It goes through `torch.accelerator`, so it names none."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import torch


def _is_accelerator(device: torch.device) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and accelerator.type == device.type


def free_memory(device: torch.device) -> int | None:
    """In bytes. None for the CPU, and for a device that does not say."""
    with suppress(RuntimeError):
        return torch.accelerator.get_memory_info(device)[0] if _is_accelerator(device) else None
    return None


def finish(device: torch.device) -> None:
    """Waits for the work that this thread has given the device."""
    if _is_accelerator(device):
        torch.accelerator.current_stream(device).synchronize()


@contextmanager
def beside_other_work(device: torch.device) -> Iterator[None]:
    """Copies in here do not queue behind the model's work, and have ended by the exit."""
    if not _is_accelerator(device):
        yield
        return
    with _side_stream(device):
        yield
        finish(device)


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
