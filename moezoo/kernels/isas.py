"""The extension, and the choice among its instruction sets."""

import os
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch  # noqa: F401  (before the extension, which then shares torch's OpenMP pool)

from moezoo.kernels.threads import read_words

ISAS = ("portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16")  # as in csrc/dispatch.c


class KernelsMissing(ValueError):
    """The package was installed without its extension."""


def extension() -> ModuleType:
    try:
        return import_module("moezoo.kernels._native")
    except ImportError as error:
        cure = "Install a C compiler and reinstall moezoo, without MOEZOO_NO_KERNELS, to build them"
        raise KernelsMissing(f"moezoo's kernels are not available ({error}). {cure}") from error


def fastest(usable: list[str]) -> str:
    """Intel's product of bfloat16 pairs is no faster than float32, so there it would round inputs for nothing."""
    is_intel = "GenuineIntel" in read_words(Path("/proc/cpuinfo"))
    return next(isa for isa in reversed(usable) if not (is_intel and isa == "avx512_bf16"))


def choose_isa() -> str:
    """MOEZOO_ISA if it is set; else the fastest that this machine can run."""
    usable = extension().usable_isas()
    isa = os.environ.get("MOEZOO_ISA", "").strip().lower() or fastest(usable)
    if isa not in usable:
        reason = "this machine cannot run it" if isa in ISAS else "there is no such instruction set"
        raise ValueError(f"MOEZOO_ISA is {isa!r}, but {reason}; choose from {', '.join(usable)}")
    return isa
