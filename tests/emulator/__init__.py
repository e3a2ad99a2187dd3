"""Runs the built extension's own object code on a CPU emulated by Bochs, with no operating system.

`Guest` has the methods of `_native.Ops`. Each adds a call to a C program and returns an array that `run` fills.
"""

import os
import re
import subprocess
from math import prod
from pathlib import Path

import numpy as np
import torch
from elftools.elf.elffile import ELFFile

from moezoo.formats.weights import dtype_name
from moezoo.kernels import _native

HERE = Path(__file__).parent
HEADERS = HERE.parents[1] / "moezoo/kernels/csrc"
PROGRAM, LIBRARY, DATA = 0x100000, 0x400000, 0x800000  # addresses; rom.S jumps to the first
RELATIVE, SYMBOLIC = 8, (1, 6, 7)  # relocation types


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


def literal(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f".{name} = {literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "{" + ", ".join(map(literal, value)) + "}"
    return "__builtin_inff()" if value == np.inf else str(int(value) if isinstance(value, bool) else value)


class Guest:
    def __init__(self):
        self.exact, self.data, self.calls, self.outputs = True, bytearray(), [], []

    def put(self, array):
        """Copies the memory that the array spans, gaps included, so that its strides hold in the guest."""
        if array is None:
            return 0
        if isinstance(array, torch.Tensor):
            array = array.contiguous().view(torch.uint8).numpy()
        base = array.base if isinstance(array.base, np.ndarray) and not array.flags.c_contiguous else array
        self.data += bytes(-len(self.data) % 64)
        address = DATA + len(self.data) + array.ctypes.data - base.ctypes.data
        self.data += base.tobytes()
        return f"(void *){address:#x}"

    def output(self, *shape, dtype=np.float32):
        array = np.full(shape, np.nan if dtype == np.float32 else -1, dtype)
        self.outputs.append((array, pointer := self.put(array)))
        return array, pointer

    def call(self, op, **fields):
        self.calls.append(f"CALL({op}, {literal(fields)});")

    def handle(self, weight, bias=None):
        count, (rows, cols) = prod(weight.shape[:-2]), weight.shape[-2:]
        steps = [0 if part is None else part.nbytes // count for part in (weight.data, weight.scales, weight.zeros)]
        stored_rows = rows if weight.format not in ("int8", "int4", "mxfp4") else rows + -rows % 32
        scale_format = (
            "float32" if weight.scales is None or weight.format == "mxfp4" else dtype_name(weight.scales.dtype)
        )
        return dict(
            format=f"MZ_{weight.format.upper()}", scale_format=f"MZ_{scale_format.upper()}", rows=rows, cols=cols,
            data=self.put(weight.data), scales=self.put(weight.scales), zeros=self.put(weight.zeros),
            bias=self.put(bias),
            row_bytes=steps[0] // stored_rows, scale_rows=weight.block[0], scale_cols=weight.block[1],
            row_scales=-(-cols // weight.block[1]), data_step=steps[0], scale_step=steps[1], zero_step=steps[2],
        )  # fmt: skip

    def heads(self, array, pointer):
        first = dict(format=f"MZ_{array.dtype.name.upper()}", rows=array.shape[2], cols=array.shape[3], data=pointer)
        return dict(
            first=first | dict(data_step=array.strides[1], row_bytes=array.strides[2]), batch_step=array.strides[0]
        )

    def linear(self, x, weight, index=0, precise=False):
        return self.head_linear(x[:, None], weight, 0, weight["rows"], False, precise)[:, 0]

    def head_linear(self, x, weight, start, stop, transposed, precise=False):
        tokens, heads, _ = x.shape
        out, pointer = self.output(tokens, heads, weight["cols"] if transposed else stop - start)
        rows = dict(heads=heads, first_row=start, head_rows=stop - start, head_step=weight["rows"] // heads)
        self.call(
            "linear",
            weight=weight,
            tokens=tokens,
            **rows,
            transposed=transposed,
            precise=precise,
            exact=self.exact,
            x=self.put(x),
            out=pointer,
        )
        return out

    def experts(self, x, ids, weights, gate, up, down, activation):
        out, pointer = self.output(*x.shape)
        self.call(
            "experts", gate=gate, up=up, down=down, experts=ids.max(initial=0) + 1, tokens=len(x), top_k=ids.shape[1],
            activation=dict(zip(("gate_scale", "alpha", "limit", "up_offset"), activation, strict=True)),
            exact=self.exact, x=self.put(x), ids=self.put(ids), weights=self.put(weights), out=pointer,
        )  # fmt: skip
        return out

    def rms_norm(self, x, weight, eps):
        out, pointer = self.output(*x.shape)
        self.call(
            "rms_norm", rows=len(x), width=x.shape[1], eps=eps, x=self.put(x), weight=self.put(weight), out=pointer
        )
        return out

    def combine(self, x, gain, offset, function, low, high):
        def operand(array, pointer=None):
            steps = [stride // 4 for stride in np.broadcast_to(array, x.shape).strides]
            return dict(data=pointer or self.put(array), steps=steps)

        out, pointer = self.output(*x.shape)
        self.call(
            "combine", sizes=list(x.shape), function=f"MZ_{function.upper()}", low=low, high=high,
            x=operand(x), gain=operand(gain), offset=operand(offset), out=operand(out, pointer),
        )  # fmt: skip
        return out

    def rope(self, x, cos, sin, interleaved):
        out, pointer = self.output(*x.shape)
        sizes = dict(
            zip(("batch", "tokens", "heads"), x.shape, strict=False), pairs=cos.shape[2], interleaved=interleaved
        )
        self.call(
            "rope",
            **sizes,
            x=self.put(x),
            cos=self.put(cos),
            sin=self.put(sin),
            out=self.heads(out.swapaxes(1, 2), pointer),
        )
        return out

    def route(self, logits, bias, *rule):
        rule = dict(zip(("top_k", "sigmoid", "normalize", "scale", "groups", "top_groups"), rule, strict=True))
        (ids, to_ids), (weights, to_weights) = (
            self.output(len(logits), rule["top_k"], dtype=t) for t in (np.int64, np.float32)
        )
        self.call(
            "route",
            tokens=len(logits),
            experts=logits.shape[1],
            **rule,
            logits=self.put(logits),
            selection_bias=self.put(bias),
            ids=to_ids,
            weights=to_weights,
        )
        return ids, weights

    def attention(self, q, k, v, scale, mask, sinks, window):
        out, pointer = self.output(*q.shape[:3], v.shape[3])
        self.call(
            "attention", batch=len(q), tokens=q.shape[1], heads=q.shape[2], kv_heads=k.shape[1], scale=scale,
            window=window or k.shape[2], keys=self.heads(k, self.put(k)), values=self.heads(v, self.put(v)),
            queries=self.put(q), mask=self.put(mask), mask_step=k.shape[2], sinks=self.put(sinks), out=pointer,
        )  # fmt: skip
        return out

    def convolution(self, x, weight, bias):
        channels, _, taps = weight.shape
        out, pointer = self.output(len(x), x.shape[1] - taps + 1, channels)
        sizes = dict(batch=len(x), tokens=out.shape[1], channels=channels, taps=taps, slots=x.shape[1], end=x.shape[1])
        self.call("convolution", **sizes, x=self.put(x), weight=self.put(weight), bias=self.put(bias), out=pointer)
        return out

    def recurrence(self, op, sizes, like, **inputs):
        (out, to_out), (state, to_state) = self.output(*like.shape), self.output(*inputs["state"].shape)
        self.call(
            op, **sizes, **{name: self.put(array) for name, array in inputs.items()}, out=to_out, new_state=to_state
        )
        return out, state

    def mamba(self, state, x, log_decay, B, C):
        batch, tokens, groups, heads, width = x.shape
        sizes = dict(batch=batch, tokens=tokens, groups=groups, heads=groups * heads, width=width, size=B.shape[3])
        return self.recurrence("mamba", sizes, x, state=state, x=x, log_decay=log_decay, B=B, C=C)

    def delta(self, state, q, k, v, decay, beta):
        sizes = dict(zip(("batch", "tokens", "heads", "key_width"), q.shape, strict=True), value_width=v.shape[3])
        return self.recurrence("delta", sizes, v, state=state, q=q, k=k, v=v, decay=decay, beta=beta)

    def chances(self, scores, block, best, sharpness, floor):
        out, pointer = self.output(-(-len(scores) // block))
        rule = dict(best=best, sharpness=sharpness, floor=floor)
        self.call("chances", count=len(scores), block=block, **rule, scores=self.put(scores), out=pointer)
        return out

    def run(self, folder, bochs, model, force=None):
        """Returns the name of the kernels that the dispatcher chose, and whether every call finished."""
        library, symbols = library_image()
        chosen = f"(const mz_isa *){symbols[f'mz_{force}']:#x}" if force else "best_isa()"
        prints = [f"print_bytes({pointer}, {array.nbytes});" for array, pointer in self.outputs]
        (folder / "calls.h").write_text(
            "\n".join([f"const mz_isa *isa = {chosen};", "print_line(isa->name);", *self.calls, *prints])
        )
        for command in [
            f"gcc -O1 -ffreestanding -fno-stack-protector -nostdlib -static -no-pie -I. -I{HEADERS} {HERE}/guest.c "
            f"-Wl,-T,{HERE}/guest.ld,--build-id=none,--defsym=mz_usable_isa={symbols['mz_usable_isa']:#x} -o guest.elf",
            "objcopy -O binary guest.elf guest.bin",
            f"gcc -c {HERE}/rom.S",
            "objcopy -O binary -j .text rom.o rom.bin",
        ]:
            subprocess.run(command.split(), cwd=folder, check=True)
        (folder / "image.bin").write_bytes(
            (folder / "guest.bin").read_bytes().ljust(LIBRARY - PROGRAM, b"\0") + library + self.data
        )
        (folder / "continue.rc").write_text("c\n")
        command = [*bochs, "-q", "-f", HERE / "bochsrc"]
        environment = os.environ | dict(MODEL=model, TERM="dumb")
        # Bochs exits with 1 even when all is well.
        text = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=600
        ).stdout
        name, *lines = re.findall(r"@(\w*)\$", text.decode(errors="replace"))
        finished = len(lines) == len(self.outputs) + 1 and lines[-1] == "finished"
        for (array, _), line in zip(self.outputs, lines, strict=False) if finished else ():
            array[...] = np.frombuffer(bytes.fromhex(line), array.dtype).reshape(array.shape)
        return name, finished
