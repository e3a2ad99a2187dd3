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
from emulator.machines import Bochs, Qemu
from helpers import need, quick_for

from moezoo.kernels.isas import ARM_ISAS, ISAS, extension

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86 kernels are not built here")


FIRST_CPU_WITH = {
    "avx_vnni": "arrow_lake",  # which has no AVX-512, and so catches that encoding of the same instruction
    "avx512": "corei7_skylake_x",
    "avx512_vnni": "tigerlake",
    "avx512_bf16": "sapphire_rapids",
    "amx": "sapphire_rapids",
    "neon": "cortex-a53",
    "neon_dotprod": "neoverse-n1",
    "neon_i8mm": "max",
}
EACH_ISA = pytest.mark.parametrize("isa", FIRST_CPU_WITH)
ONLY_OTHER_PRODUCTS = "avx_vnni", "avx512_vnni", "neon", "neon_dotprod"  # than avx2, avx512 and neon_i8mm
# test_kernels.py runs the sets that this CPU has. Each Arm set takes half a minute to compile.
QUICK_ISAS = FIRST_CPU_WITH.keys() - {*extension().usable_isas(), "neon", "neon_dotprod"}
LATER_FORMATS = cases.FORMATS[len(cases.FIRST_FORMATS) :]


@pytest.fixture
def machine(tmp_path_factory):
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if os.environ.get("PYTEST_XDIST_WORKER") else shared
    return lambda model, isa: Qemu(model, isa, shared) if isa in ARM_ISAS else Bochs(model)


def add_cases(guest, formats, make, modes=(True, False)):
    found = []
    for guest.exact in modes:
        found += [case for format in formats for case in make(guest, guest.handle, format, guest.exact)]
    return found


def run_and_check(guest, results, folder, machine, isa):
    force = isa if isa == "avx512_bf16" else None  # Bochs has no CPU with it and without AMX
    assert guest.run(folder, machine(FIRST_CPU_WITH[isa], isa), force) == (isa, True)
    cases.check(results)


def test_no_instruction_set_is_left_out():
    assert {*FIRST_CPU_WITH, "portable", "avx2"} == set(ISAS)  # those two run in test_kernels.py


@pytest.mark.parametrize("isa", quick_for(*QUICK_ISAS, among=list(FIRST_CPU_WITH)))
def test_every_op_and_format(tmp_path, machine, isa):
    guest = Guest()
    modes = (True, False) if isa in ("avx512", "neon_i8mm") else (False,)  # the others' exact paths are the same source
    results = add_cases(guest, cases.FIRST_FORMATS, cases.format_cases, modes)
    results += add_cases(guest, LATER_FORMATS, cases.brief_format_cases)
    others = [cases.saturation_cases] if isa in ONLY_OTHER_PRODUCTS else cases.OTHER_CASES
    results += [case for make in others for case in make(guest, guest.handle)]
    run_and_check(guest, results, tmp_path, machine, isa)


@pytest.mark.extended
@pytest.mark.parametrize("isa", ONLY_OTHER_PRODUCTS)
def test_the_ops_that_an_instruction_set_shares_with_another(tmp_path, machine, isa):
    guest = Guest()
    guest.exact = False
    results = [case for make in cases.OTHER_CASES for case in make(guest, guest.handle)]
    run_and_check(guest, results, tmp_path, machine, isa)


@pytest.mark.extended
@EACH_ISA
@pytest.mark.parametrize("quarter", range(4))
def test_every_edge_of_every_format(tmp_path, machine, isa, quarter):
    guest = Guest()
    run_and_check(guest, add_cases(guest, cases.FORMATS[quarter::4], cases.format_cases), tmp_path, machine, isa)


@pytest.mark.parametrize(
    ("model", "legal", "isa", "format"),
    [
        ("corei7_haswell_4770", "avx2", "avx_vnni", "int8"),
        ("corei7_haswell_4770", "avx2", "avx512", "float32"),
        ("corei7_skylake_x", "avx512", "avx512_vnni", "int8"),
        ("tigerlake", "avx512_vnni", "avx512_bf16", "bfloat16"),
        ("tigerlake", "avx512_vnni", "amx", "int8"),
        pytest.param("cortex-a53", "neon", "neon_dotprod", "int8", marks=pytest.mark.extended),
        ("neoverse-n1", "neon_dotprod", "neon_i8mm", "int8"),
    ],
)
def test_the_cpu_one_step_older_picks_a_legal_path_and_faults_on_the_newer(
    tmp_path, machine, model, legal, isa, format
):
    older, guest = machine(model, isa), Guest()
    assert guest.run(tmp_path, older) == (legal, True)
    guest.exact = False
    list(cases.linear_cases(guest, guest.handle, format, False, [(40, 32, 32)]))
    assert guest.run(tmp_path, older, force=isa) == (isa, False)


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
