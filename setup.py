"""Builds the kernels: one extension in which each instruction set has its own compiler flags."""

import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

SOURCES = Path("moezoo/kernels/csrc")
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl"]
VNNI = [*AVX512, "-mavx512vnni"]
X86_ISAS = {"avx2": AVX2, "avx512": AVX512, "avx512_vnni": VNNI, "avx512_bf16": [*VNNI, "-mavx512bf16"]}
ISAS = {"portable": []} | (X86_ISAS if platform.machine().lower() in ("x86_64", "amd64") else {})
# No libc in the ops, so that an emulator can run this very object code with no operating system.
OP_FLAGS = ["-O2", "-g0", "-ffreestanding", "-fno-math-errno", "-fno-stack-protector", "-fvisibility=hidden"]

NO_COMPILER = """moezoo could not compile its kernels: {error}

They need GCC or Clang with OpenMP, and Python's headers (Debian, Ubuntu: apt install build-essential python3-dev).
To install without kernels and run in plain PyTorch, set MOEZOO_NO_KERNELS=1 and repeat the command."""


class BuildKernels(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                extension.extra_objects = list(pool.map(self.compile_isa, ISAS))
            super().build_extension(extension)
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            sys.exit(NO_COMPILER.format(error=error))

    def compile_isa(self, isa: str) -> str:
        source = str(SOURCES / f"isa_{isa}.c")
        return self.compiler.compile([source], self.build_temp, extra_postargs=[*OP_FLAGS, *ISAS[isa]])[0]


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
