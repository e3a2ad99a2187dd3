"""Estimates of the AVX-512 inner loops' multiply-adds a cycle, from llvm-mca's models. Nothing is run."""

import argparse
import re
import subprocess

from moezoo.kernels import _native

CPUS = ["icelake-server", "sapphirerapids", "znver4"]
# name: (function, the instruction that multiplies, how many of it the widest tile's loop has, multiply-adds in each)
LOOPS = {
    "float32 (vfmadd)": ("multiply_slice", "vfmadd", 80, 16),
    "int8 without VNNI": ("multiply_int", "vpmaddubsw", 96, 64),
    "int8 with VNNI": ("multiply_int", "vpdpbusd", 96, 64),
    "bfloat16 (vdpbf16ps)": ("multiply_bf16", "vdpbf16ps", 80, 32),
}


def straight_runs(listing: str, function: str) -> list[list[str]]:
    """The function's instructions, in every build of it, cut at each jump."""
    bodies = re.findall(rf"<{function}[.\w]*>:\n(.*?)\n\n", listing, re.DOTALL)
    lines = [re.sub(r"\s*#.*", "", line.partition("\t")[2]) for body in bodies for line in body.splitlines()]
    return [run.splitlines() for run in re.split(r"^(?:j\w+|ret|call).*$", "\n".join(lines), flags=re.MULTILINE)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca-19")
    mca = parser.parse_args().llvm_mca
    listing = subprocess.check_output(["objdump", "-d", "--no-show-raw-insn", _native.__file__], text=True)
    print(f"{'':22}", *(f"{cpu:>15}" for cpu in CPUS))
    for name, (function, instruction, count, each) in LOOPS.items():
        runs = straight_runs(listing, function)
        tiles = [run for run in runs if sum(instruction in line and "zmm" in line for line in run) == count]
        loop = min((run for run in tiles if not any("vpand" in line for line in run)), key=len)  # not the 4-bit ones
        cycles = []
        for cpu in CPUS:
            report = subprocess.check_output([mca, f"-mcpu={cpu}", "-iterations=200"], input="\n".join(loop), text=True)
            cycles.append(int(re.search(r"Total Cycles:\s+(\d+)", report)[1]) / 200)
        print(f"{name:22}", *(f"{count * each / value:15.0f}" for value in cycles))


if __name__ == "__main__":
    main()
