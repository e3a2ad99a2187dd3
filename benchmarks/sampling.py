"""The cost of sampling one of 200,000 tokens, beside a Granite int8 decode step. An argument names another model."""

import sys
from functools import partial
from statistics import mean, median

import torch
from common import GRANITE, print_machine
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import moezoo
from moezoo.engine.sampling import Sampler
from moezoo.harness.speed import random_prompt, seconds, time_generate

SETTINGS = {
    "top-k 50": [TopKLogitsWarper(50)],
    "top-p 0.9": [TopPLogitsWarper(0.9)],
    "temperature 0.7, top-p 0.9": [TemperatureLogitsWarper(0.7), TopPLogitsWarper(0.9)],
    "temperature 0.7, top-k 50, top-p 0.9": [TemperatureLogitsWarper(0.7), TopKLogitsWarper(50), TopPLogitsWarper(0.9)],
}


def stock_sample(warpers: list, scores: torch.Tensor) -> torch.Tensor:
    return torch.multinomial(LogitsProcessorList(warpers)(None, scores).softmax(-1), 1)


print_machine()
model = moezoo.from_pretrained(sys.argv[1] if sys.argv[1:] else GRANITE, quantize="int8")
decode = partial(time_generate, model, random_prompt(49000, 1))
step = 1 / median(decode(65).decode_speed for _ in range(3))
print(f"a step takes {1e3 * step:.1f} ms")
for name, warpers in SETTINGS.items():
    sampler, times = Sampler(warpers, sample=True, keep_scores=False, kernels=model.model.kernels), []
    for row in (rows := 3 * torch.randn(61, 1, 200_000)):
        decode(1)  # as in real use, a step has just emptied the CPU's caches, and the scores are fresh
        times.append(seconds(partial(sampler, torch.empty(1, len(times)), row.clone())))
    ours, stock = mean(times[1:]), median(seconds(partial(stock_sample, warpers, row)) for row in rows[:9])
    print(f"{name:38}{1e3 * ours:.2f} ms, {ours / step:.1%} of a step; transformers {1e3 * stock:.1f} ms")
