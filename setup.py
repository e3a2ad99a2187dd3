"""Builds the kernels: one extension in which each instruction set has its own compiler flags."""

import os
import platform
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

SOURCES = Path("moezoo/kernels/csrc")
# No libc in the ops, so that an emulator can run this very object code with no operating system.
OP_FLAGS = ["-O2", "-g0", "-ffreestanding", "-fno-math-errno", "-fno-stack-protector", "-fvisibility=hidden"]

NO_COMPILER = """moezoo could not compile its kernels: {error}

They need GCC or Clang with OpenMP, and Python's headers (Debian, Ubuntu: apt install build-essential python3-dev).
To install without kernels and run in plain PyTorch, set MOEZOO_NO_KERNELS=1 and repeat the command."""


def isa_flags() -> dict[str, list[str]]:
    """From the table in dispatch.c, so that the compiler may use only the features that are checked at run time."""
    flags: dict[str, list[str]] = {"portable": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        for name, features in re.findall(r"X86_ISA\((\w+),([^)]+)\)", (SOURCES / "dispatch.c").read_text()):
            flags[name] = [f"-m{feature.lower().replace('_', '-')}" for feature in re.findall(r"\w+", features)]
    return flags


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        flags = isa_flags()
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                extension.extra_objects = list(pool.map(self.compile_isa, flags, flags.values()))
            super().build_extension(extension)
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            sys.exit(NO_COMPILER.format(error=error))

    def compile_isa(self, isa: str, flags: list[str]) -> str:
        source = str(SOURCES / f"isa_{isa}.c")
        return self.compiler.compile([source], self.build_temp, extra_postargs=[*OP_FLAGS, *flags])[0]


def extensions() -> list[Extension]:
    if os.environ.get("MOEZOO_NO_KERNELS", "0") not in ("", "0"):
        return []
    from Cython.Build import cythonize

    native = Extension(
        "moezoo.kernels._native",
        ["moezoo/kernels/_native.pyx", str(SOURCES / "dispatch.c"), str(SOURCES / "host.c")],
        include_dirs=[str(SOURCES)],
        depends=sorted(map(str, SOURCES.iterdir())),
        extra_compile_args=["-O2", "-g0", "-fopenmp"],
        extra_link_args=["-fopenmp"],
    )
    return cythonize([native], build_dir="build")


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildKernels})
