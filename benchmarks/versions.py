"""This checkout against another built one, such as the last release. Each runs in its own process, in turns."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from common import GRANITE, alternate, print_machine, random_checkpoint, spread

from moezoo.loaders.convert import convert
from moezoo.loaders.hub import locate
from moezoo.loaders.load import Storage

FEW = dict(num_hidden_layers=4, n_routed_experts=16, vocab_size=32768, pad_token_id=0)
FEW |= dict(mlp_layer_types=["dense", "sparse", "sparse", "sparse"])
MIXERS = ["linear_attention"] * 3 + ["indexed_attention"]
MODELS = {  # the shape and its changes, if the weights are random; and the format
    "Granite-bfloat16": (None, None),
    "Granite-int8": (None, "int8"),
    "Granite-int4": (None, "int4"),
    "Granite-int4+int5": (None, "int4+int5"),
    "GLM-4.7-Flash": (dict(num_hidden_layers=5), "int4+int5"),
    "GLM-5": (FEW, "int8"),
    "GLM-5.3-Flash": (dict(text_config=FEW | dict(index_kpool=4, layer_types=MIXERS)), "int8"),
    "Falcon-H1-0.5B": ({}, "int8"),
}

# It uses the public interface alone, so that any version can run it.
WORKER = """
import copy, json, sys, time, torch, moezoo
torch.set_grad_enabled(False)
model = moezoo.from_pretrained(sys.argv[1])
context, prefill, steps = map(int, sys.argv[2:])
ids = torch.randint(1, 30000, (1, max(context + 1, prefill)), generator=torch.Generator().manual_seed(0))
start = model(ids[:, :context], logits_to_keep=1).cache

class Clock(list):
    def put(self, tokens): self.append(time.perf_counter())
    def end(self): pass

def generate(prompt, count, **options):
    clock = Clock()
    model.generate(prompt, max_new_tokens=count, eos_token_id=None, pad_token_id=0, streamer=clock, **options)
    return clock

for _ in sys.stdin:
    reading = generate(ids[:, :prefill], 1)
    writing = generate(ids[:, : context + 1], steps + 1, cache=copy.deepcopy(start))
    token, cache, began = ids[:, context : context + 1], copy.deepcopy(start), time.perf_counter()
    for _ in range(steps):
        token = model(token, cache=cache).logits.argmax(-1)
    loop = steps / (time.perf_counter() - began)
    speeds = dict(prefill=prefill / (reading[1] - reading[0]), decode=steps / (writing[-1] - writing[1]), loop=loop)
    print(json.dumps(speeds), flush=True)
"""


def prepared(name: str, folder: Path) -> Path:
    overrides, quantize = MODELS[name]
    if not (folder / name).exists():
        with tempfile.TemporaryDirectory() as scratch:
            source = locate(GRANITE) if overrides is None else random_checkpoint(Path(scratch), name, **overrides)
            convert(source, folder / name, Storage(quantize))
    return folder / name


def one_round(worker: subprocess.Popen) -> dict[str, float]:
    print(file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def compare(model: Path, options: argparse.Namespace) -> None:
    command = [sys.executable, "-P", "-c", WORKER, model, *map(str, (options.context, options.prefill, options.steps))]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    environment = os.environ | dict(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    with (
        start(env=environment | dict(PYTHONPATH=str(Path(__file__).parents[1]))) as ours,
        start(env=environment | dict(PYTHONPATH=str(options.other))) as other,
    ):
        results = alternate(dict(ours=partial(one_round, ours), other=partial(one_round, other)), options.repeats + 1)
    for work in ("prefill", "decode", "loop"):
        mine, theirs = ([run[work] for run in rounds[1:]] for rounds in results.values())  # the first warms up
        print(f"  {work:8}{spread(mine):28}other {spread(theirs):28}{median(mine) / median(theirs):.2f} x", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout whose extension is built in place")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--context", type=int, default=1, help="tokens before the decode")
    parser.add_argument("--prefill", type=int, default=512)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--keep", type=Path, help="keep the converted checkpoints here")
    options = parser.parse_args()
    print_machine()
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"{name}, tokens a second; `loop` calls the model directly", flush=True)
            compare(prepared(name, options.keep or Path(scratch)), options)
