"""A LoRA step on 512 tokens of Granite against PEFT on transformers, and decode with an adapter."""

import time
import timeit
from functools import partial
from statistics import median

import peft
import torch
import transformers
from common import GRANITE, alternate, in_new_process, memory, print_machine, spread

import moezoo
from moezoo.harness.speed import random_prompt, time_generate

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TEXT = " ".join(f"On day {day} the ferry carried {day * 37 % 211} passengers across the strait." for day in range(60))


def adapted(engine: str, targets: list[str] | str = ATTENTION) -> peft.PeftModel:
    if engine == "int8":
        model = moezoo.from_pretrained(GRANITE, quantize=engine)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=engine)
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=targets, task_type="CAUSAL_LM"))


@torch.enable_grad()
def train(engine: str, targets: list[str] | str = ATTENTION) -> tuple[float, float]:
    """The seconds of the second step, and the process's peak GiB."""
    model = adapted(engine, targets).train()
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    ids = moezoo.load_tokenizer(GRANITE)(TEXT, return_tensors="pt")["input_ids"][:, :512]
    for _ in range(2):
        start = time.perf_counter()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start, memory("VmHWM") / 2**30


@torch.enable_grad()
def product_seconds(dtype: torch.dtype) -> float:
    x, weight = torch.randn(512, 1024, dtype=dtype, requires_grad=True), torch.randn(1024, 1024, dtype=dtype)
    return min(timeit.repeat(lambda: (x @ weight.T).sum().backward(), number=1, repeat=3))


if __name__ == "__main__":
    print_machine()
    setups = {
        "moezoo int8": ["int8"],
        "transformers float32": ["float32"],
        "moezoo int8, experts too": ["int8", "all-linear"],
    }
    slowdown = product_seconds(torch.bfloat16) / product_seconds(torch.float32)
    print(f"PyTorch's products, forward and back, take {slowdown:.3g} times as long in bfloat16 as in float32")
    if slowdown < 3:  # without the CPU's support, a step takes minutes
        setups["transformers bfloat16"] = ["bfloat16"]
    steps = alternate({name: partial(in_new_process, train, *setup) for name, setup in setups.items()}, 3)
    for name, runs in steps.items():
        seconds, peaks = map(list, zip(*runs, strict=True))
        print(f"{name:26} {spread(seconds)} s a step, {spread(peaks)} GiB", flush=True)

    models = {
        "no adapter": moezoo.from_pretrained(GRANITE, quantize="int8"),
        "attention": adapted("int8").eval(),
        "experts too": adapted("int8", "all-linear").eval(),
    }
    decodes = {name: partial(time_generate, model, random_prompt(49000, 1), 65) for name, model in models.items()}
    speeds = {name: [clock.decode_speed for clock in clocks] for name, clocks in alternate(decodes, 7).items()}
    for name, own in speeds.items():
        print(f"decode, {name:12} {spread(own)} tokens/s: {median(own) / median(speeds['no adapter']):.2f}")
