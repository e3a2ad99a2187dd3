"""Time and peak memory in loading, the peak in converting, and opening a converted model. Each in a new process."""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from common import GRANITE, alternate, in_new_process, memory, print_machine, random_checkpoint, reset_peak, spread

from moezoo import from_pretrained
from moezoo.harness.speed import random_prompt, seconds, time_generate
from moezoo.kernels.threads import usable_cpus
from moezoo.loaders.convert import convert
from moezoo.loaders.hub import locate
from moezoo.loaders.load import Storage


def warm_disk_cache(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def load(folder: Path, quantize: str | None) -> str:
    warm_disk_cache(folder)
    before, private, start = reset_peak(), memory("RssAnon"), time.perf_counter()
    model = from_pretrained(folder, quantize=quantize)
    took, peak, weights = time.perf_counter() - start, memory("VmHWM") - before, model.get_memory_footprint()
    layer = sum(tensor.nbytes for tensor in model.model.layers[0].state_dict().values())
    time_generate(model, random_prompt(49000, 8), 8)
    private = memory("RssAnon") - private
    sizes = f"peak +{peak >> 20} MiB for {weights >> 20} of weights ({layer >> 20} a layer)"
    return f"{took:.2f} s, {sizes}; after generating, {private >> 20} MiB private ({private / weights:.1%})"


def load_on_busy_cores(folder: Path, quantize: str) -> str:
    """Beside a process for each core, so that a fair share is half of the machine."""
    busy = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in usable_cpus()]
    try:
        return f"{seconds(lambda: from_pretrained(folder, quantize=quantize)):.2f} s"
    finally:
        for process in busy:
            process.kill()


def conversion(folder: Path, out: Path) -> str:
    before = reset_peak()
    convert(folder, out, Storage("int8"))
    return f"peak +{memory('VmHWM') - before >> 20} MiB"


if __name__ == "__main__":
    print_machine()
    granite = locate(GRANITE)
    for quantize in (None, "int8", "int4"):
        print(f"load Granite, quantize={quantize}:", in_new_process(load, granite, quantize), flush=True)
    print("load it in int8 on busy cores:", in_new_process(load_on_busy_cores, granite, "int8"), flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        for layers in (4, 40):
            folder = random_checkpoint(Path(scratch, str(layers)), "Granite-3.1-1B", num_hidden_layers=layers)
            print(
                f"convert {layers} layers:",
                in_new_process(conversion, folder, Path(scratch, f"out{layers}")),
                flush=True,
            )
        convert(granite, converted := Path(scratch, "granite"), Storage("int8"))
        print("open converted Granite:", in_new_process(load, converted, None))
        models = dict(mapped=from_pretrained(converted), private=from_pretrained(granite, quantize="int8"))
        runs = {name: partial(time_generate, model, random_prompt(49000, 1), 33) for name, model in models.items()}
        for name, clocks in alternate(runs, 5).items():
            print(f"decode from {name} weights: {spread([clock.decode_speed for clock in clocks])} tokens/s")
