import contextlib
import functools
import json
import os
import subprocess
import sys
import time
import timeit
from pathlib import Path

import pytest
import tiny
import torch
import transformers

import moezoo
from moezoo.layers import Step
from moezoo.ops.layout import Layout

ROOT = Path(__file__).parents[2]
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Between them these have every kind of state. Most tests leave the others to the extended run: see conftest.py.
CORE = ["granitemoe", "gpt_oss", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "falcon_h1", "glm5_next"]
OTHERS = [family for family in tiny.FAMILIES if family not in CORE]
FAMILIES = CORE + OTHERS
# DeepSeek-V4 takes no embeddings, and its maps leave out the entries. Its own file has such tests for it.
WITHOUT_COMPRESSION = [family for family in FAMILIES if family != "deepseek_v4"]
EXACT_BACKENDS = ["torch", "native"]


def quick_for(*kept, among=FAMILIES):
    """Parameters, of which all but those kept are left to the extended tests."""
    assert all(value in among for value in kept)
    return [pytest.param(value, marks=[] if value in kept else pytest.mark.extended) for value in among]


def cpu_seconds(work, repeats=3):
    """The least of a few runs. `timeit` holds off the garbage collector, which can take a second late in a test run."""
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=repeats))


def model_type(folder):
    if Path(folder).is_file():
        return None
    adapter = Path(folder) / "adapter_config.json"
    if not (Path(folder) / "config.json").exists() and adapter.exists():
        return model_type(json.loads(adapter.read_text())["base_model_name_or_path"])
    return json.loads((Path(folder) / "config.json").read_text()).get("model_type")


def load(folder, backend="native", **options):
    """Exact, and with the latent epsilon that transformers hard-codes."""
    if model_type(folder) in ("glm4_moe_lite", "glm_moe_dsa"):
        options.setdefault("latent_norm_eps", 1e-6)
    return moezoo.from_pretrained(folder, backend=backend, **({"exact": True} | options))


def load_stock(folder, **options):
    vision = model_type(folder) in ("glm5_next", "qwen3_5_moe", "gemma4", "kimi_k25")
    auto = transformers.AutoModelForImageTextToText if vision else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, **({"dtype": torch.float32} | options))


stock = functools.cache(load_stock)


def prompt(batch=1, length=40, seed=0):
    return torch.randint(8, 240, (batch, length), generator=torch.Generator().manual_seed(seed))


def left_padded(lengths=(37, 40, 22)):
    ids = prompt(len(lengths), max(lengths))
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    return ids * mask, mask.long()


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def in_pieces(model, ids, sizes):
    cache = model.new_cache()
    return torch.cat([model(piece, cache=cache).logits for piece in ids.split(sizes, 1)], 1)


@torch.no_grad()
def decode(model, ids):
    return in_pieces(model, ids, 1)


def rounding_errors(exact, rounding, ids, sizes):
    """Each token's relative error, with the exact model's choices of experts and keys: a flipped one moves it far."""
    choices = []
    with contextlib.ExitStack() as hooks:
        for model, hook in [(exact, lambda _, __, out: choices.append(out)), (rounding, lambda *_: choices.pop(0))]:
            for name, module in model.named_modules():
                if name.endswith((".router", ".indexer")):
                    hooks.enter_context(module.register_forward_hook(hook))
        expected = in_pieces(exact, ids, sizes)
        return (in_pieces(rounding, ids, sizes) - expected).norm(dim=-1) / expected.norm(dim=-1)


def need(available, what):
    """CI installs every tool, so there a missing one is a failure."""
    if not available:
        (pytest.fail if os.environ.get("MOEZOO_REQUIRE_TOOLS") else pytest.skip)(f"not run: needs {what}")


def python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | (env or {}), **options)


def step_for(x, past=0, rope=None, **fields):
    """For calling a layer directly, with a sequence in each row of x."""
    positions = torch.arange(past, past + x.shape[1]).expand(len(x), -1)
    return Step(Layout.of(x.shape, past), positions, rope and rope(positions), **fields)
