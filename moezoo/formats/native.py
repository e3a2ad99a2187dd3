"""The kernels that quantise and pack. They give the bytes that the PyTorch forms give, which serve without them."""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moezoo.kernels.isas import KernelsMissing, choose_isa, extension
from moezoo.kernels.threads import thread_counter


@cache
def packing_ops() -> Any:
    """None without the extension."""
    try:
        return extension().Ops(choose_isa(), True, thread_counter())
    except KernelsMissing:
        return None


def as_array(tensor: Tensor) -> np.ndarray:
    """It shares a contiguous tensor's memory. 16-bit floats become their bits."""
    plain = tensor.detach().contiguous()
    return (plain.view(torch.uint16) if plain.itemsize == 2 else plain).numpy()
