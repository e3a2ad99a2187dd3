"""The extension, and the choice among its instruction sets."""

import ctypes
import os
import timeit
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np
import torch  # before the extension, which then shares its threads

from moezoo.kernels.threads import read_words

# As in csrc/dispatch.c, where each architecture's slowest comes first.
X86_ISAS = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")
ARM_ISAS = ("neon", "neon_dotprod", "neon_i8mm")
ISAS = ("portable", *X86_ISAS, *ARM_ISAS)
MATRIX_ISAS = ("amx", "neon_i8mm")  # on some CPUs, and for some weights, vectors beat their matrix instructions


class KernelsMissing(ValueError):
    """The package was installed without its extension."""


def extension() -> ModuleType:
    try:
        return _with_threads(import_module("moezoo.kernels._native"))
    except ImportError as error:
        cure = "Install a C compiler and reinstall moezoo, without MOEZOO_NO_KERNELS, to build them"
        raise KernelsMissing(f"moezoo's kernels are not available ({error}). {cure}") from error


@cache
def _with_threads(module: ModuleType) -> ModuleType:
    """A build without OpenMP runs on torch's threads through its C interface, and so needs no torch to compile."""
    if module.borrow_threads(0):
        parallel_for = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # found among the libraries that it links
        module.borrow_threads(ctypes.cast(parallel_for, ctypes.c_void_p).value)
    return module


@cache
def product_seconds(isa: str, packed: bool) -> float:
    """For 64 tokens by a matrix in int8, or else in bfloat16, on one thread. It takes a few milliseconds."""
    size = 512
    random = np.random.default_rng(0)
    if packed:
        codes = random.integers(0, 256, (1, size // 16, size // 4, 64), np.uint8)
        scales = np.full((1, size // 16, size // 32, 16), 0x3C00, np.uint16)
        matrix = extension().Matrix("int8", 1, size, size, codes, None, scales, "bfloat16")
    else:
        values = random.integers(0x3C00, 0x3F80, (1, size, size), np.uint16)
        matrix = extension().Matrix("bfloat16", 1, size, size, values)
    x = random.standard_normal((64, size), np.float32)
    ops = extension().Ops(isa, False, lambda: 1)
    return min(timeit.repeat(lambda: ops.linear(x, matrix), number=1, repeat=10))


def fastest(usable: list[str], packed: bool) -> str:
    """Intel's product of bfloat16 pairs is no faster than float32, so there it would round inputs for nothing."""
    is_intel = "GenuineIntel" in read_words(Path("/proc/cpuinfo"))
    vectors = [isa for isa in usable if isa not in MATRIX_ISAS and not (is_intel and isa == "avx512_bf16")]
    rivals = [vectors[-1], *(isa for isa in usable if isa in MATRIX_ISAS)]
    return rivals[0] if len(rivals) == 1 else min(rivals, key=lambda isa: product_seconds(isa, packed))


def choose_isa(packed: bool = True) -> str:
    """MOEZOO_ISA if it is set; else the fastest that this machine can run, for packed weights or for floats."""
    usable = extension().usable_isas()
    isa = os.environ.get("MOEZOO_ISA", "").strip().lower() or fastest(usable, packed)
    if isa not in usable:
        reason = "this machine cannot run it" if isa in ISAS else "there is no such instruction set"
        raise ValueError(f"MOEZOO_ISA is {isa!r}, but {reason}; choose from {', '.join(usable)}")
    return isa
