"""Builds the kernels: one extension in which each instruction set has its own compiler flags."""

import os
import platform
import re
import subprocess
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

They need GCC 11 or Clang 14 or later, and Python's headers (Debian, Ubuntu: apt install build-essential python3-dev).
To install without kernels and run in plain PyTorch, set MOEZOO_NO_KERNELS=1 and repeat the command."""

os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")  # or a Mac's Python may ask for two at once


def isa_flags(macros: list[str]) -> dict[str, list[str]]:
    """From the table in dispatch.c, so that the compiler may use only the features that are checked at run time."""
    flags: dict[str, list[str]] = {"portable": []}
    for architecture, name, needs in re.findall(
        r"(X86|ARM)_ISA\((\w+),([^)]+)\)", (SOURCES / "dispatch.c").read_text()
    ):
        features = re.findall(r"[a-z]\w*", needs.lower())
        if architecture == "X86" and "__x86_64__" in macros:
            flags[name] = [f"-m{feature.replace('_', '-')}" for feature in features]
        if architecture == "ARM" and "__aarch64__" in macros:
            flags[name] = ["+".join(["-march=armv8.2-a", *features])] if features else []
    return flags


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            probe = [*self.compiler.compiler_so, "-dM", "-E", "-x", "c", os.devnull]
            macros = subprocess.check_output(probe, text=True).split()
            if "__linux__" in macros and "__clang__" not in macros:  # only there is it the OpenMP that torch has
                extension.extra_compile_args.append("-fopenmp")
                extension.extra_link_args.append("-fopenmp")
            flags = isa_flags(macros)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                extension.extra_objects = list(pool.map(self.compile_isa, flags, flags.values()))
            super().build_extension(extension)
        except (CCompilerError, ExecError, PlatformError, OSError, subprocess.CalledProcessError) as error:
            sys.exit(NO_COMPILER.format(error=error))

    def run(self) -> None:
        """Python prefers a module for its own version to the abi3 one, so one that an older build left must go."""
        for folder in (Path(), Path(self.build_lib)):
            for stale in folder.glob("moezoo/kernels/_native.cpython-*"):
                stale.unlink()
        super().run()

    def compile_isa(self, isa: str, flags: list[str]) -> str:
        source = str(SOURCES / f"isa_{isa}.c")
        return self.compiler.compile([source], self.build_temp, extra_postargs=[*OP_FLAGS, *flags])[0]


def extensions() -> list[Extension]:
    if os.environ.get("MOEZOO_NO_KERNELS", "0") not in ("", "0"):
        return []
    from Cython.Build import cythonize

    native = Extension(
        "moezoo.kernels._native",
        ["moezoo/kernels/_native.pyx", *(str(SOURCES / name) for name in ("dispatch.c", "host.c", "ranks.c"))],
        include_dirs=[str(SOURCES)],
        depends=sorted(map(str, SOURCES.iterdir())),
        extra_compile_args=["-O2", "-g0"],
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
    )
    return cythonize([native], build_dir="build")


if __name__ == "__main__":  # the tests import the flags
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
