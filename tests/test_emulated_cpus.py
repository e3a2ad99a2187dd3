"""The built extension on CPUs that this machine is not."""

import json
import os
import platform
import shutil
import subprocess
import sys

import kernel_cases as cases
import pytest
from emulator import Guest
from helpers import need

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86 kernels are not built here")


def bochs(version=2):
    if version == 3:  # Debian 12's Bochs 2.7 lacks AVX512-BF16
        if not os.environ.get("MOEZOO_BOCHS3"):
            pytest.skip("the AVX512-BF16 kernels did not run: needs Bochs 3.0, named by MOEZOO_BOCHS3")
        return [os.environ["MOEZOO_BOCHS3"]]
    need(shutil.which("bochs"), "Bochs, to run the AVX-512 kernels")
    banner = subprocess.run(["bochs", "--help"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return ["bochs", "-rc", "continue.rc"] if "Emulator 2." in banner.stdout + banner.stderr else ["bochs"]


def add_cases(guest, formats, make):
    found = []
    for guest.exact in (True, False):
        found += [case for format in formats for case in make(guest, guest.handle, format, guest.exact)]
    return found


EACH_CPU = pytest.mark.parametrize(
    ("model", "isa", "version"),
    [("corei7_skylake_x", "avx512", 2), ("tigerlake", "avx512_vnni", 2), ("sapphire_rapids", "avx512_bf16", 3)],
)
LATER_FORMATS = cases.FORMATS[len(cases.FIRST_FORMATS) :]


@EACH_CPU
def test_every_op_and_format_in_bochs(tmp_path, model, isa, version):
    command, guest = bochs(version), Guest()
    results = add_cases(guest, cases.FIRST_FORMATS, cases.format_cases)
    results += add_cases(guest, LATER_FORMATS, cases.brief_format_cases)
    results += [case for make in cases.OTHER_CASES for case in make(guest, guest.handle)]
    assert guest.run(tmp_path, command, model) == (isa, True)
    cases.check(results)


@pytest.mark.extended
@EACH_CPU
@pytest.mark.parametrize("third", range(3))
def test_every_edge_of_the_other_formats_in_bochs(tmp_path, model, isa, version, third):
    command, guest = bochs(version), Guest()
    results = add_cases(guest, LATER_FORMATS[third::3], cases.format_cases)
    assert guest.run(tmp_path, command, model) == (isa, True)
    cases.check(results)


@pytest.mark.parametrize(
    ("model", "isa", "format", "finishes"),
    [
        ("corei7_haswell_4770", "avx2", "int8", True),
        ("corei7_haswell_4770", "avx512", "float32", False),
        ("corei7_skylake_x", "avx512_vnni", "int8", False),
        ("tigerlake", "avx512_bf16", "bfloat16", False),
    ],
)
def test_each_kernel_really_uses_its_instructions(tmp_path, model, isa, format, finishes):
    """Forced on the CPU one step older, it must fault."""
    command, guest = bochs(), Guest()
    guest.exact = False
    list(cases.linear_cases(guest, guest.handle, format, False, [(40, 32, 32)]))
    assert guest.run(tmp_path, command, model, force=isa) == (isa, finishes)


OLD_CPU_PROGRAM = """
import json, numpy as np
from moezoo.kernels import _native
isas = _native.usable_isas()
scales, codes = np.ones((1, 2, 1, 16), np.float32), np.full((1, 2, 8, 64), 130, np.uint8)
matrix = _native.Matrix("int8", 1, 32, 32, codes, None, scales)
ops = _native.Ops(isas[-1], False, lambda: 2)
out = ops.mlp(np.full((3, 32), 0.5, np.float32), matrix, matrix, matrix, (1, 1, 7, 0))
try:
    _native.Ops("avx512", False, lambda: 1)
except ValueError as error:
    print(json.dumps([isas, float(out[0, 0]), str(error)]))
"""


@pytest.mark.parametrize(
    ("cpu", "isas"), [("Nehalem", ["portable"]), ("SandyBridge", ["portable"]), ("Haswell", ["portable", "avx2"])]
)
def test_older_cpus_pick_a_legal_path(cpu, isas):
    need(shutil.which("qemu-x86_64"), "qemu-user, to run on older CPUs")
    command = ["qemu-x86_64", "-cpu", f"{cpu},check=off", sys.executable, "-c", OLD_CPU_PROGRAM]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    usable, value, refusal = json.loads(
        subprocess.run(command, capture_output=True, check=True, env=environment).stdout
    )
    assert usable == isas and "cannot run 'avx512'" in refusal
    assert value == pytest.approx(32 * 2 * 7 * 7, rel=0.02)  # gate and up are clamped at 7, and every weight is 2
