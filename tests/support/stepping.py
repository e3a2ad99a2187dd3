"""For tests of single steps: counting their calls, interrupting them, and changing the model between them."""

import gc
import itertools
import os
import sys

import torch
from torch import nn

import moezoo

PACKAGE = os.path.dirname(moezoo.__file__)


SMALL = dict(
    gpt_oss=dict(num_hidden_layers=1),
    falcon_h1=dict(num_hidden_layers=1),
    glm5_next=dict(
        num_hidden_layers=2, layer_types=("linear_attention", "indexed_attention"), mlp_layer_types=("dense", "dense")
    ),
)


def interrupted(work, wanted):
    """Runs `work`, and raises KeyboardInterrupt before the first of our lines for which `wanted(line)` holds."""

    def trace(frame, event, _):
        if event == "line" and wanted((frame.f_code, frame.f_lineno)):
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        with torch.no_grad():  # raised from a trace, the interrupt can pass by the exit of the package's own `with`
            work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def at_every_line(prepare, repeats, lines=100):
    """prepare() -> (work, check). Each line is interrupted at its first `repeats` visits, or at all of them."""
    prepare()[0]()  # what happens only once is then out of the way
    visits = []
    interrupted(prepare()[0], lambda line: visits.append(line))
    counts = {}
    for index, line in enumerate(visits):
        counts[line] = counts.get(line, 0) + 1
        if repeats is None or counts[line] <= repeats:
            work, check = prepare()
            clock = itertools.count()
            assert interrupted(work, lambda _: next(clock) == index), line  # noqa: B023
            check()
    assert len(counts) > lines


def calls_in_a_step(step):
    """Of Python's functions and of C's, from Python."""
    calls = []
    gc.disable()
    sys.setprofile(lambda frame, event, _: calls.append(1) if event in ("call", "c_call") else None)
    step()
    sys.setprofile(None)
    gc.enable()
    return len(calls)


CHANGES = {
    "in place": lambda block: block.mamba.A_log.add_(1),
    "data": lambda block: setattr(block.mamba.D, "data", block.mamba.D * 2),
    "transposed data": lambda block: setattr(w := block.mlp.up_proj.weight, "data", w.data.view(64, 96).T),
    "parameter": lambda block: setattr(block.input_layernorm, "weight", nn.Parameter(torch.ones(64), False)),
    "dictionary": lambda block: block.self_attn.o_proj._parameters.update(bias=torch.ones(64)),
    "number": lambda block: setattr(block.self_attn, "scale", 1.0),
    "activation": lambda block: setattr(block.mlp, "activation", lambda gate, up: gate.relu() * up),
    "module": lambda block: block.mamba.add_module("norm", nn.Identity()),
    "type": lambda block: block.to(torch.float16).mlp.down_proj.weight.mul_(2),
}
