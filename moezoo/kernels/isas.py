"""The extension, and the choice among its instruction sets."""

import ctypes
import os
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch  # before the extension, which then shares its threads

from moezoo.kernels.threads import read_words

# As in csrc/dispatch.c, where each architecture's slowest comes first.
X86_ISAS = ("avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx")
ARM_ISAS = ("neon", "neon_dotprod", "neon_i8mm")
ISAS = ("portable", *X86_ISAS, *ARM_ISAS)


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


def default_isa(usable: list[str]) -> str:
    """The newest that pays. It is a rule and no timing, so that every process on a machine gives the same results."""
    passed_over = []
    if "GenuineIntel" in read_words(Path("/proc/cpuinfo")):
        passed_over.append("avx512_bf16")  # there it is no faster than float32, and would round inputs for nothing
    if sys.platform == "darwin":
        passed_over.append("neon_i8mm")  # Apple's cores gain nothing over their dot products
    return [isa for isa in usable if isa not in passed_over][-1]


def choose_isa() -> str:
    """MOEZOO_ISA if it is set, and else this machine's default."""
    usable = extension().usable_isas()
    isa = os.environ.get("MOEZOO_ISA", "").strip().lower() or default_isa(usable)
    if isa not in usable:
        reason = "this machine cannot run it" if isa in ISAS else "there is no such instruction set"
        raise ValueError(f"MOEZOO_ISA is {isa!r}, but {reason}; choose from {', '.join(usable)}")
    return isa
