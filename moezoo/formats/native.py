"""The kernels that loading uses. They give the bytes that the Python forms give, which serve without them."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moezoo.kernels.isas import KernelsMissing, choose_isa, extension
from moezoo.kernels.threads import thread_counter

_thread_counter = cache(thread_counter)


@cache
def _ops(module: ModuleType) -> Any:
    return module.Ops(choose_isa(), True, _thread_counter())


def packing_ops() -> Any:
    """None without the extension."""
    try:
        return _ops(extension())
    except KernelsMissing:
        return None


def read_on_threads(descriptor: int, offset: int, buffer: memoryview) -> bool:
    """Whether it filled the buffer. One thread copies from the disk cache more slowly than two quantise."""
    return bool(packing_ops()) and extension().read_file(descriptor, offset, buffer, _thread_counter()())


def as_array(tensor: Tensor) -> np.ndarray:
    """It shares a contiguous tensor's memory. 16-bit floats become their bits."""
    plain = tensor.detach().contiguous()
    return (plain.view(torch.uint16) if plain.itemsize == 2 else plain).numpy()
