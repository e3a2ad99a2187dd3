"""Emulated CPUs. Each builds guest.c with a folder's calls.h, runs it, and returns what it printed."""

import fcntl
import functools
import os
import runpy
import shutil
import subprocess
from pathlib import Path

from elftools.elf.elffile import ELFFile
from helpers import ROOT, need

from moezoo.kernels import _native

HERE = Path(__file__).parent
SOURCES = ROOT / "moezoo/kernels/csrc"
PROGRAM, LIBRARY, DATA, SCRATCH = 0x100000, 0x400000, 0xC00000, 0x7000000  # rom.S jumps to the first; see guest.c
RELATIVE, SYMBOLIC = 8, (1, 6, 7)  # relocation types
ARM_GCC = "aarch64-linux-gnu-gcc"


@functools.cache
def library_image():
    """The extension as the dynamic linker would lay it out, and its symbols' addresses."""
    with open(_native.__file__, "rb") as file:
        elf, image = ELFFile(file), bytearray(DATA - LIBRARY)
        for segment in elf.iter_segments("PT_LOAD"):
            image[segment["p_vaddr"] : segment["p_vaddr"] + segment["p_filesz"]] = segment.data()
        for section in elf.iter_sections("SHT_RELA"):
            symbols = elf.get_section(section["sh_link"])
            for entry in section.iter_relocations():
                assert entry["r_info_type"] in (RELATIVE, *SYMBOLIC)
                target = entry["r_addend"] + symbols.get_symbol(entry["r_info_sym"])["st_value"]
                image[entry["r_offset"] : entry["r_offset"] + 8] = (LIBRARY + target).to_bytes(8, "little")
        return image, {s.name: LIBRARY + s["st_value"] for s in elf.get_section_by_name(".dynsym").iter_symbols()} | {
            s.name: LIBRARY + s["st_value"] for s in elf.get_section_by_name(".symtab").iter_symbols()
        }


class Bochs:
    """The built extension's own code, with no operating system."""

    def __init__(self, model):
        self.model = model
        if model in ("sapphire_rapids", "arrow_lake"):  # Debian 12's Bochs 2.7 lacks them
            need(os.environ.get("MOEZOO_BOCHS3"), "Bochs 3.0, named by MOEZOO_BOCHS3")
            self.command = [os.environ["MOEZOO_BOCHS3"]]
            return
        need(shutil.which("bochs"), "Bochs, to run the AVX-512 kernels")
        banner = subprocess.run(["bochs", "--help"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
        self.command = ["bochs", "-rc", "continue.rc"] if "Emulator 2." in banner.stdout + banner.stderr else ["bochs"]

    def isa_pointer(self, name):
        return f"(const mz_isa *){library_image()[1][f'mz_{name}']:#x}"

    def run(self, folder, data):
        library, symbols = library_image()
        assert len(library) == DATA - LIBRARY
        for command in [
            f"gcc -O1 -ffreestanding -fno-stack-protector -nostdlib -static -no-pie -I. -I{SOURCES} {HERE}/guest.c "
            f"-Wl,-T,{HERE}/guest.ld,--build-id=none,--defsym=mz_usable_isa={symbols['mz_usable_isa']:#x} -o guest.elf",
            "objcopy -O binary guest.elf guest.bin",
            f"gcc -c {HERE}/rom.S",
            "objcopy -O binary -j .text rom.o rom.bin",
        ]:
            subprocess.run(command.split(), cwd=folder, check=True)
        program = (folder / "guest.bin").read_bytes()
        (folder / "image.bin").write_bytes(program.ljust(LIBRARY - PROGRAM, b"\0") + library + data)
        (folder / "continue.rc").write_text("c\n")
        command = [*self.command, "-q", "-f", HERE / "bochsrc"]
        environment = os.environ | dict(MODEL=self.model, TERM="dumb")
        # Bochs exits with 1 even when all is well.
        return subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=600
        ).stdout


class Qemu:
    """One instruction set's code, cross-compiled with setup.py's flags, in a Linux program for aarch64."""

    def __init__(self, model, isa, objects):
        """`objects` is a folder that test workers share, since an instruction set takes a while to compile."""
        need(shutil.which("qemu-aarch64") and shutil.which(ARM_GCC), f"qemu-user and {ARM_GCC}, to run the Arm kernels")
        self.model, self.isa, self.object = model, isa, objects / f"{isa}.o"
        setup = runpy.run_path(str(ROOT / "setup.py"))
        self.flags = setup["isa_flags"](["__aarch64__"])
        with open(objects / f"{isa}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.object.exists():
                flags = ["-fPIC", "-fwrapv", *setup["OP_FLAGS"], *self.flags[isa]]
                subprocess.run([ARM_GCC, *flags, "-c", SOURCES / f"isa_{isa}.c", "-o", self.object], check=True)

    def isa_pointer(self, name):
        return f"&mz_{name}"

    def run(self, folder, data):
        (folder / "data.bin").write_bytes(data)
        # The others are only names, for the dispatcher to choose among.
        names = [f'const mz_isa mz_{name} = {{.name = "{name}"}};' for name in self.flags if name != self.isa]
        (folder / "others.h").write_text("\n".join([*names, f"extern const mz_isa mz_{self.isa};"]))
        sources = [HERE / "guest.c", SOURCES / "dispatch.c", self.object]
        build = [ARM_GCC, "-O1", "-static", "-I.", f"-I{SOURCES}", "-Wl,-Ttext-segment=0x10000000", "-o", "guest"]
        subprocess.run([*build, *sources], cwd=folder, check=True)
        command = ["prlimit", "--core=0", "qemu-aarch64", "-cpu", self.model, "guest"]
        return subprocess.run(command, cwd=folder, capture_output=True, timeout=600).stdout
