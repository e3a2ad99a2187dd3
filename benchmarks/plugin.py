"""transformers' own Granite in bfloat16, with its default experts and with ours."""

from functools import partial
from statistics import median

import transformers
from common import GRANITE, alternate, print_machine, spread

import moezoo
from moezoo.harness.speed import random_prompt, time_generate

print_machine()
moezoo.register_experts()
load = partial(transformers.AutoModelForCausalLM.from_pretrained, GRANITE, dtype="bfloat16")
models = dict(stock=load(), moezoo=load(experts_implementation="moezoo"))
for work, length, new in (("decode", 1, 17), ("prefill", 512, 1)):
    runs = {name: partial(time_generate, model, random_prompt(49000, length), new) for name, model in models.items()}
    speeds = {
        name: [getattr(clock, f"{work}_speed") for clock in clocks] for name, clocks in alternate(runs, 3).items()
    }
    ratio = median(speeds["moezoo"]) / median(speeds["stock"])
    print(
        f"{work:8} stock {spread(speeds['stock'])}, with our experts {spread(speeds['moezoo'])} tokens/s: {ratio:.2f} x"
    )
