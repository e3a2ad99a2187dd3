"""The table of hooks in docs/looking-inside.md, and modules of one's own under those names."""

import pytest
import torch
from helpers import CORE, assert_close, in_pieces, left_padded, load, prompt, stock
from torch import nn

import moezoo

PARTS = [
    ("glm4_moe", ""),
    ("glm4_moe", ".self_attn"),
    ("glm4_moe", ".mlp"),
    ("glm4_moe", ".mlp.router"),
    ("glm4_moe", ".mlp.experts"),
    ("glm4_moe", ".mlp.shared_experts"),
    ("falcon_h1", ".mamba"),
]


def record(model, part):
    calls = []

    def keep(module, inputs, output):
        copies = [value.clone() if torch.is_tensor(value) else value for value in inputs]
        calls.append((copies, output.clone() if torch.is_tensor(output) else [value.clone() for value in output]))

    model.get_submodule(f"model.layers.1{part}").register_forward_hook(keep)
    return calls


def check_shapes(part, inputs, output, batch, tokens):
    x = inputs[0]
    assert x.dtype == torch.float32
    if part == ".mlp.router":
        assert [value.shape for value in inputs] == [(batch * tokens, 64)]
        assert [value.shape for value in output] == [(batch * tokens, 3)] * 2
        return
    assert output.shape == x.shape
    assert output.dtype == torch.float32
    if part == ".mlp.experts":
        assert [value.shape for value in inputs] == [(batch * tokens, 64), (batch * tokens, 3), (batch * tokens, 3)]
        return
    assert x.shape == (batch, tokens, 64)
    assert len(inputs) == (1 if part.startswith(".mlp") else 3)


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(("family", "part"), PARTS)
def test_a_hook_fires_at_every_step_of_generate(checkpoint, family, part, backend):
    model = load(checkpoint(family), backend)
    ids = prompt(2, 10)
    options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=4)
    expected = model.generate(ids, **options)
    calls = record(model, part)
    assert torch.equal(model.generate(ids, **options), expected)
    for (inputs, output), tokens in zip(calls, [10, 1, 1, 1], strict=True):
        check_shapes(part, inputs, output, 2, tokens)
    stepwise = torch.cat([inputs[0].view(2, -1, 64) for inputs, _ in calls], 1)
    model(expected[:, :-1])
    assert_close(stepwise, calls[-1][0][0].view(2, 13, 64))


@pytest.mark.parametrize(("family", "part"), PARTS)
def test_a_hook_on_a_padded_batch(checkpoint, family, part):
    model = load(checkpoint(family))
    ids, mask = left_padded((10, 6))
    calls = record(model, part)
    out = model.generate(ids, attention_mask=mask, max_new_tokens=3)
    model(ids, attention_mask=mask)
    model(out[1:, 4:-1])
    prefill, first, second, direct, alone = calls
    check_shapes(part, *first, 2, 1)
    check_shapes(part, *second, 2, 1)
    expected = alone[0][0].view(8, 64)
    assert_close(torch.stack([first[0][0][1], second[0][0][1]]).view(2, 64), expected[6:])
    for inputs, output in (prefill, direct):
        if part not in (".mlp.router", ".mlp.experts"):  # whether those see padding tokens is left open
            check_shapes(part, inputs, output, 2, 10)
        assert_close(inputs[0].reshape(-1, 64)[-6:], expected[:6])


@pytest.mark.parametrize("family", CORE)
def test_every_family_has_the_same_names(checkpoint, family):
    model = load(checkpoint(family))
    parts = ["", ".self_attn", ".mlp"]
    parts += [".mamba"] if family == "falcon_h1" else [".mlp.router", ".mlp.experts"]
    parts += [".mlp.shared_experts"] if family.startswith("glm") else []
    records = {part: record(model, part) for part in parts}
    pasts = []
    model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda _, inputs: pasts.append(int(inputs[1].positions[0, 0]))
    )
    model.generate(prompt(1, 10), max_new_tokens=3)
    for part, calls in records.items():
        assert len(calls) == 3
        if part or family != "glm5_next":  # its blocks pass on several streams
            check_shapes(part, *calls[-1], 1, 1)
    assert pasts == [0, 10, 11]


def halved(output):
    if torch.is_tensor(output):
        return 0.5 * output
    return output[0], 0.5 * output[1]


class Halved(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def new_cache(self):
        return self.inner.new_cache()

    def forward(self, *inputs):
        return halved(self.inner(*inputs))


def halve_in_stock(layer, part):
    """Halving the routing weights is halving the experts' sum."""

    def first_halved(module, inputs, output):
        return 0.5 * output if torch.is_tensor(output) else (0.5 * output[0], *output[1:])

    name = part.replace("router", "experts").removeprefix(".")
    return layer.get_submodule(name).register_forward_hook(first_halved)


@pytest.mark.parametrize("way", ["hook", "module"])
@pytest.mark.parametrize(("family", "part"), PARTS)
def test_a_changed_part_changes_the_result(checkpoint, family, part, way):
    model = load(checkpoint(family))
    ids, mask = left_padded((10, 6))
    model.generate(ids, attention_mask=mask, max_new_tokens=3)
    name = f"model.layers.1{part}"
    if way == "hook":
        model.get_submodule(name).register_forward_hook(lambda module, inputs, output: halved(output))
    else:
        model.set_submodule(name, Halved(model.get_submodule(name)))
    out = model.generate(ids, attention_mask=mask, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    row = out.sequences[1:, 4:-1]
    reference = stock(checkpoint(family))
    with halve_in_stock(reference.model.layers[1], part):
        expected = reference(row).logits
    assert_close(torch.stack(out.logits, 1)[1:], expected[:, -3:])
    assert_close(in_pieces(model, row, [6, 1, 1]), expected)


def test_a_pre_hook_inside_a_fused_kernel_and_its_removal(checkpoint):
    model = load(checkpoint("glm4_moe"))
    reference = stock(checkpoint("glm4_moe"))
    ids = prompt(1, 8)

    def halve_input(each):
        return each.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: 0.5 * inputs[0])

    with halve_input(model), halve_input(reference):
        assert_close(in_pieces(model, ids, [6, 1, 1]), reference(ids).logits)
    assert_close(in_pieces(model, ids, [6, 1, 1]), reference(ids).logits)


def test_record_routing(checkpoint):
    model = load(checkpoint("glm4_moe"))
    reference = stock(checkpoint("glm4_moe"))
    with moezoo.record_routing(model) as routing:
        fed = model.generate(prompt(1, 10), max_new_tokens=3)[:, :-1]
    model(fed)
    seen = []
    with reference.model.layers[2].mlp.experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
        reference(fed)
    expected = torch.zeros(12, 8).scatter(1, seen[1], seen[2])
    counts = (expected > 0).sum(0)
    assert torch.equal(routing.tokens, fed[0])
    assert list(routing.ids) == list(routing.weights) == list(routing.load()) == [1, 2]
    assert_close(torch.zeros(12, 8).scatter(1, routing.ids[2], routing.weights[2]), expected)
    assert torch.equal(routing.load()[2], counts)
    assert torch.equal(counts[routing.most_used(count=2)[2]], counts.topk(2).values)
