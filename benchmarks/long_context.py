"""Two layers with the published attention widths and small MLPs: prefill memory, and a sparse step's cost."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import torch
import transformers
from common import alternate, in_new_process, memory, print_machine, random_checkpoint, reset_peak, spread

import moezoo
from moezoo.harness.speed import random_prompt, seconds
from moezoo.layers.cache import TokenBuffer
from moezoo.ops.layout import Layout
from moezoo.ops.store import store

SMALL = dict(num_hidden_layers=2, vocab_size=1024, intermediate_size=128, pad_token_id=0)
GLM = SMALL | dict(mlp_layer_types=["dense"] * 2)
MODELS = {
    "GPT-OSS-20B": SMALL | dict(num_local_experts=4),
    "GLM-4.5-Air": SMALL | dict(first_k_dense_replace=2),
    "Falcon-H1-0.5B": SMALL,
    "GLM-4.7-Flash": GLM,
    "GLM-5": GLM,
    "GLM-5.3-Flash": dict(text_config=GLM | dict(index_kpool=4, layer_types=["linear_attention", "indexed_attention"])),
}


def prefill_memory(folder: Path, lengths: list[int]) -> list[str]:
    model, lines = moezoo.from_pretrained(folder), []
    model(random_prompt(1024, 64))
    before = memory("VmRSS")
    for tokens in lengths:
        reset_peak()
        cache = model(random_prompt(1024, tokens), logits_to_keep=1).cache
        extra = memory("VmHWM") - before
        states = [state for layer in cache.layers for state in layer.values()]
        fixed = sum(t.nbytes for s in states if not isinstance(s, TokenBuffer) or s.window for t in s.tensors())
        lines.append(
            f"{tokens:7} tokens: peak +{extra >> 20} MiB, {extra // tokens >> 10} KiB a token; "
            f"sliding and recurrent state {fixed >> 10} KiB"
        )
    return lines


def sparse_step(folder: Path) -> None:
    model, x, runs = moezoo.from_pretrained(folder), torch.randn(1, 1, 6144), {}
    attention = model.model.layers[0].self_attn
    for length in (2048, 20480):
        step, cache = model.model.new_step(torch.tensor([[length]]), Layout.of((1, 1), length)), attention.new_cache()
        for name, width in (("latents", 576), ("index_keys", 128)):
            store(torch.randn(1, length, 1, width), cache[name], Layout.of((1, length)), step.cache_dtype)
        runs[length] = partial(seconds, partial(attention, x, step, cache))
    times = alternate(runs, 15)
    short, long = median(times[2048]), median(times[20480])
    print(
        f"GLM-5 attention step: {spread(times[2048])} s at 2,048 tokens, "
        f"{spread(times[20480])} s at 20,480: {long / short:.2f} x"
    )

    stock, spent = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), []
    stock.model.layers, stock.config.num_hidden_layers = stock.model.layers[:1], 1
    forward = stock.model.layers[0].self_attn.forward

    def timed(*args: object, **kwargs: object) -> object:
        out = []
        spent.append(seconds(lambda: out.append(forward(*args, **kwargs))))
        return out[0]

    cache = transformers.DynamicCache(config=stock.config)
    cache.update(torch.randn(1, 1, 20480, 512), torch.randn(1, 1, 20480, 64), 0)
    cache.update_compressed_states(torch.randn(1, 20480, 128), 0, None, 20480)
    stock.model.layers[0].self_attn.forward = timed
    for _ in range(3):
        stock(random_prompt(1024, 1), cache=cache)
    print(f"transformers in float32 at 20,480: {spread(spent)} s, ours {median(spent) / long:.0f} x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS), help="for the memory test")
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096, 10240])
    parser.add_argument("--no-step", action="store_true")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            folder = random_checkpoint(Path(scratch, name), name, **MODELS[name])
            print(name, *in_new_process(prefill_memory, folder, options.lengths), sep="\n", flush=True)
        if not options.no_step:
            sparse_step(random_checkpoint(Path(scratch, "step"), "GLM-5", **GLM))
