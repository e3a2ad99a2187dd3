"""Packages, other compilers and other systems."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import FAMILIES, ROOT, assert_close, need, python
from logits_worker import all_logits

from moezoo.kernels.isas import ARM_ISAS

AS_ON_A_MAC = """
import mmap, os, sys
from moezoo.cli import main
from transformers import AutoTokenizer, GenerationMixin, PreTrainedModel

for module in (os, mmap):
    linux = "sched_getaff", "sched_setaff", "posix_f", "memfd", "O_TMP", "MADV_HUGE", "MAP_POP"
    for name in [name for name in dir(module) if name.startswith(linux)]:
        delattr(module, name)

def visible(path):
    if str(path).startswith(("/proc", "/sys")):
        raise FileNotFoundError(2, "No such file or directory", path)
    return path

sys.addaudithook(lambda event, arguments: event in ("open", "os.listdir", "os.scandir") and visible(arguments[0]))
os.stat = lambda path, stat=os.stat, **options: stat(visible(path), **options)
main()
"""
THREADS_AT_WORK = """
import time, numpy as np, torch
from moezoo.kernels.isas import choose_isa, extension
torch.set_num_threads(2)
matrix = extension().Matrix("float32", 1, 2048, 2048, np.ones((1, 2048, 2048), np.float32))
ops, x = extension().Ops(choose_isa(), True, lambda: 2), np.ones((2048, 2048), np.float32)
before = time.process_time() - time.thread_time()
assert (ops.linear(x, matrix) == 2048).all()
print(time.process_time() - time.thread_time() - before)
"""


@pytest.fixture
def source(tmp_path):
    """A copy of the project with nothing built."""
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def test_without_a_compiler_the_error_names_the_way_out(source):
    command = ["setup.py", "-q", "build", "--build-lib", "lib"]
    (source / "moezoo/kernels/_native.cpython-311-x86_64-linux-gnu.so").touch()  # it would hide a new build
    failed = python(*command, cwd=source, env=dict(CC="/no/compiler"))
    assert failed.returncode and "set MOEZOO_NO_KERNELS=1" in failed.stderr and "Traceback" not in failed.stderr
    assert python(*command, cwd=source, env=dict(CC="/no/compiler", MOEZOO_NO_KERNELS="1")).returncode == 0
    assert (source / "lib/moezoo/py.typed").exists() and not list(source.rglob("*.so"))


@pytest.mark.extended
@pytest.mark.parametrize("way", ["wheel from the source distribution", "git"])
def test_an_installed_copy_generates(source, checkpoint, tmp_path, way):
    if way == "git":
        identity = "-c user.name=test -c user.email=test@example.invalid"
        subprocess.run(
            f"git init -q && git add . && git {identity} commit -qm copy", shell=True, cwd=source, check=True
        )
        package = f"git+file://{source}"
    else:
        assert python("-m", "build", cwd=source).returncode == 0
        (package,) = source.glob("dist/*-cp311-abi3-*.whl")
    assert python("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package).returncode == 0
    outside = dict(cwd=tmp_path, env=dict(PYTHONPATH=str(tmp_path / "site")))
    assert str(tmp_path) in python("-c", "import moezoo.kernels._native as n; print(n.__file__)", **outside).stdout
    command = tmp_path / "site/bin/moezoo"
    result = python(command, "generate", checkpoint("gpt_oss"), "--prompt", "Hi", "--max-new-tokens", 9, **outside)
    assert (
        result.stdout.strip()
        and json.loads(python(command, "info", "--json", **outside).stdout)["isa"] in result.stderr
    )


@pytest.mark.extended
def test_the_kernels_under_the_sanitizers(source):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    built = python("setup.py", "-q", "build_ext", "--inplace", cwd=source, env=dict(CFLAGS=flags, LDFLAGS=flags))
    assert built.returncode == 0, built.stderr
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | dict(
        LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0", PYTHONPATH=str(source)
    )
    symbols = subprocess.check_output(["nm", "-D", *source.glob("moezoo/kernels/*.so")], text=True)
    assert "__asan_report" in symbols and "__ubsan_handle" in symbols
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-s", "tests/kernels/test_kernels.py"],
        cwd=source,
        env=environment,
        check=True,
    )


@pytest.mark.extended
def test_generate_needs_nothing_that_only_linux_has(checkpoint):
    arguments = ["generate", checkpoint("gpt_oss"), "--quantize", "int8", "--prompt", "Hi", "--max-new-tokens", 4]
    result = python("-c", AS_ON_A_MAC, *arguments)
    assert result.returncode == 0 and result.stdout.strip(), result.stderr


def logits_from(command, folders, out, **options):
    subprocess.run([*command, ROOT / "tests/support/logits_worker.py", out, *folders], check=True, **options)
    return torch.load(out)


@pytest.mark.extended
def test_clang_builds_without_openmp_and_runs_on_torchs_threads(source, checkpoint):
    need(shutil.which("clang"), "Clang")
    environment = os.environ | dict(CC="clang", LDSHARED="clang -shared", PYTHONPATH=str(source))
    built = python("setup.py", "-q", "build_ext", "--inplace", cwd=source, env=environment)
    assert built.returncode == 0, built.stderr
    symbols = subprocess.check_output(["nm", "-D", *source.glob("moezoo/kernels/*.so")], text=True)
    assert "GOMP" not in symbols and "kmpc" not in symbols
    assert float(python("-c", THREADS_AT_WORK, cwd=source, env=environment).stdout) > 0.01
    tests = python("-m", "pytest", "-q", "tests/kernels/test_kernels.py", cwd=source, env=environment)
    assert tests.returncode == 0, tests.stdout[-3000:]
    folders = list(map(checkpoint, FAMILIES))
    for logits in logits_from([sys.executable], folders, source / "out.pt", env=environment).values():
        assert_close(logits, all_logits(folders))


@pytest.mark.extended
@pytest.mark.skipif(not os.environ.get("MOEZOO_AARCH64_PYTHON"), reason="not run: needs MOEZOO_AARCH64_PYTHON")
def test_each_family_gives_the_same_logits_on_aarch64(checkpoint, tmp_path):
    folders = list(map(checkpoint, FAMILIES))
    results = logits_from(shlex.split(os.environ["MOEZOO_AARCH64_PYTHON"]), folders, tmp_path / "out.pt")
    assert list(results) == ["portable", *ARM_ISAS]
    for logits in results.values():
        assert_close(logits, all_logits(folders))
