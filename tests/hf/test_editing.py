"""Reading and changing a loaded model: its matrices, its settings and its experts."""

import pytest
import torch
from helpers import FAMILIES, assert_close, decode, left_padded, load, load_stock, prompt, stock
from kernel_cases import FORMATS, random_matrix
from numpy.random import default_rng

import moezoo
from moezoo.layers import Linear

WITH_EXPERTS = [family for family in FAMILIES if family not in ("falcon_h1", "deepseek_v4")]  # which routes by id


@pytest.mark.filterwarnings("ignore:moezoo cannot quantise")
@pytest.mark.parametrize("format", FORMATS)
def test_any_matrix_is_read_and_assigned(format):
    weight, values = random_matrix(default_rng(0), format, 40, 256)
    layer = Linear(256, 40)
    layer.store(weight)
    values = torch.from_numpy(values).float()
    assert_close(layer.dequantize(), values, 1e-6)
    assert_close(layer.weight.float(), values, 1e-6)
    values[3] = 0
    values[5] *= -0.5
    layer.assign(values)
    found = layer.dequantize()
    assert found[3].abs().max() < 1e-29 and (found[5] - values[5]).norm() < 0.25 * values[5].norm()
    assert layer.format in (weight.format, "int8")
    assert (found[6:] - values[6:]).norm() <= 0.01 * values.norm()


def test_an_assigned_expert_is_silenced_and_the_rest_stay(checkpoint):
    ours, plain = (
        load(checkpoint("granitemoe"), quantize="int4"),
        load(checkpoint("granitemoe"), "torch", quantize="int4"),
    )
    before = decode(ours, prompt(1, 9))
    for model in (ours, plain):
        down = model.model.layers[0].mlp.experts.down_proj
        values = down.dequantize()
        values[3] = 0
        down.assign(values)
        assert (down.dequantize() - values).abs().max() < 1e-29 and down.format == "int4"
    assert_close(decode(ours, prompt(1, 9)), plain(prompt(1, 9)).logits)
    assert (before - plain(prompt(1, 9)).logits).abs().max() > 0.01
    for bad, message in [(values[0], "needs floats of shape"), (values * torch.nan, "cannot hold"), (None, "NoneType")]:
        with pytest.raises(ValueError, match=message):
            down.assign(bad)
    assert_close(down.dequantize(), values, 1e-29)


@pytest.mark.parametrize(
    "edit",
    ["w[3].zero_()", "w.data[3] = 0", "w[3, :4].mul_(2)", "w.detach().view(-1).fill_(1)", "w.data = w.data * 2",
     "torch.nn.init.zeros_(w)", "torch.zeros(w.shape, out=w)", "w.requires_grad_()", "w.mT[0][1] += 1"],
)  # fmt: skip
def test_a_quantised_weight_refuses_an_edit_in_place(checkpoint, edit):
    down = load(checkpoint("granitemoe"), quantize="int8").model.layers[0].mlp.experts.down_proj
    before = down.dequantize()
    with pytest.raises(ValueError, match="assign"):
        exec(edit, dict(w=down.weight, torch=torch))
    assert torch.equal(down.dequantize(), before) and torch.equal(down.weight[3] + 0, before[3])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_model_counts_as_many_parameters(checkpoint, family):
    counts = {load(checkpoint(family), quantize=quantize).num_parameters() for quantize in (None, "int8", "int3")}
    assert len(counts) == 1
    if not hasattr(stock(checkpoint(family)).config, "vision_config"):
        assert counts == {stock(checkpoint(family)).num_parameters()}


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_changed_setting_is_saved_or_refused(checkpoint, tmp_path, quantize):
    model = load(checkpoint("granitemoe"), quantize=quantize)
    for block in model.model.layers:
        block.mlp.router.top_k = 4
    with pytest.raises(ValueError, match="router.top_k is 4"):
        model.save_pretrained(tmp_path)
    model.config.num_experts_per_tok = 4
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(prompt()).logits, model(prompt()).logits)


def test_a_routing_record_leaves_out_padding(checkpoint):
    model, (ids, mask) = load(checkpoint("gpt_oss")), left_padded()
    with moezoo.record_routing(model) as padded:
        model(ids, attention_mask=mask)
    with moezoo.record_routing(model) as alone:
        for row, kept in zip(ids, mask, strict=True):
            model(row[kept == 1][None])
    assert torch.equal(padded.tokens, alone.tokens) and torch.equal(padded.load()[1], alone.load()[1])


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_a_pruned_model_is_one_whose_router_never_chooses_those_experts(checkpoint, family, tmp_path):
    folder = checkpoint(
        family, **(dict(n_group=1, topk_group=1) if family.startswith(("glm", "deepseek", "kimi", "nemo")) else {})
    )
    model, theirs, kept = load(folder), load_stock(folder), [0, 2, 3, 5, 7]
    decode(model, prompt(1, 4))
    layers = [number for number, block in enumerate(model.model.layers) if hasattr(block.mlp, "router")]
    moezoo.prune_experts(model, dict.fromkeys(layers, kept[::-1]))
    for module in theirs.modules():  # the same cut, made on transformers' own tensors
        if type(module).__name__.endswith(("Router", "Experts", "SparseMoeBlock")):
            is_router = type(module).__name__.endswith("Router")
            for tensor in (*module.parameters(recurse=is_router), *module.buffers(recurse=False)):
                tensor.data = tensor.data[kept] if len(tensor) == 8 else tensor.data
            vars(module).update({name: 5 for name in vars(module) if name.endswith("experts")})
    expected = theirs(prompt(1, 20)).logits
    assert (expected - stock(folder)(prompt(1, 20)).logits).abs().max() > 0.1
    assert_close(decode(model, prompt(1, 20)), expected)
    model.save_pretrained(tmp_path)
    for again in (load(tmp_path), load_stock(tmp_path)):
        assert_close(again(prompt(1, 20)).logits, expected)


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe_lite"])
def test_layers_may_keep_different_numbers(checkpoint, family, quantize, tmp_path):
    is_glm = family.startswith("glm")
    folder = checkpoint(family, **(dict(n_group=1, topk_group=1, mtp=True) if is_glm else {}))
    model = load(folder, quantize=quantize)
    values = model.model.layers[1].mlp.experts.up_proj.dequantize()
    moezoo.prune_experts(model, {1: [1, 4, 5, 6], 2: range(7)})
    assert torch.equal(model.model.layers[1].mlp.experts.up_proj.dequantize(), values[[1, 4, 5, 6]])
    model.save_pretrained(tmp_path)
    again = load(tmp_path, mtp=is_glm)
    assert [block.mlp.experts.count for block in again.model.layers[1:3]] == [4, 7]
    assert_close(again(prompt()).logits, model(prompt()).logits)


def kept_experts(pruned, whole, layer):
    rows = whole.model.layers[layer].mlp.router.weight
    return [int((rows == row).all(1).nonzero()) for row in pruned.model.layers[layer].mlp.router.weight]


@torch.no_grad()
def stock_contribution(folder, layer, rows):
    """From transformers' own experts, each run with the others' weights at zero."""
    theirs, calls = load_stock(folder), []
    name = next(name for name, _ in theirs.named_modules() if name.endswith("experts") and f"layers.{layer}." in name)
    experts = theirs.get_submodule(name)
    with experts.register_forward_pre_hook(
        lambda _, given, named: calls.append((*given, *named.values())), with_kwargs=True
    ):
        for row in rows:
            theirs(row[None])
    squares = [[experts(x, ids, w * (ids == expert)).square().sum() for expert in range(8)] for x, ids, w in calls]
    return torch.tensor(squares).sum(0)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe"])
def test_an_experts_contribution_is_what_it_adds_in_transformers(checkpoint, family, monkeypatch):
    monkeypatch.setattr("moezoo.harness.routing.BAND", 50)
    model, (ids, mask) = load(checkpoint(family)), left_padded()
    with moezoo.record_routing(model) as routing:
        model(ids, attention_mask=mask)
        decode(model, prompt(1, 4))
    rows = [*(row[kept == 1] for row, kept in zip(ids, mask, strict=True)), prompt(1, 4)[0]]
    expected = stock_contribution(checkpoint(family), 2, rows)
    assert routing.contribution()[2].tolist() == pytest.approx(expected.tolist(), rel=1e-3)


def test_pruning_keeps_a_rare_expert_that_adds_much_and_drops_a_busy_one_that_adds_little(checkpoint):
    whole, model = load(checkpoint("granitemoe")), load(checkpoint("granitemoe"))
    with moezoo.record_routing(model) as before:
        model(prompt(4))
    busiest, *_, rarest = before.most_used(8)[2]
    down = model.model.layers[2].mlp.experts.down_proj
    values = down.dequantize()
    values[rarest] *= 30
    values[busiest] *= 0.01
    down.assign(values)
    with moezoo.record_routing(model) as routing:
        model(prompt(4))
    moezoo.prune_experts(model, 7, routing)
    assert kept_experts(model, whole, 2) == [expert for expert in range(8) if expert != busiest]
    with pytest.raises(ValueError, match="record it again"):  # the experts have new numbers
        moezoo.prune_experts(model, 4, routing)


def test_a_router_with_groups_keeps_the_strongest_of_each(checkpoint):
    folder = checkpoint("glm4_moe", n_group=2, topk_group=1, num_experts_per_tok=2)
    model = load(folder)
    with moezoo.record_routing(model) as routing:
        model(prompt(4))
    with pytest.raises(ValueError, match="multiple of 2"):
        moezoo.prune_experts(model, 5, routing)
    moezoo.prune_experts(model, 4, routing)
    for layer in (1, 2):
        best = stock_contribution(folder, layer, prompt(4)).view(2, 4).topk(2).indices + torch.tensor([[0], [4]])
        assert kept_experts(model, load(folder), layer) == sorted(best.flatten().tolist())


def test_recording_fires_no_hook_of_the_users_twice(checkpoint):
    model, calls = load(checkpoint("granitemoe")), []
    model.model.layers[0].mlp.experts.register_forward_hook(lambda *_: calls.append("experts"))
    model.model.layers[1].mlp.experts.up_proj.register_forward_hook(lambda *_: calls.append("up"))
    with moezoo.record_routing(model) as routing:
        model(prompt(1, 1))
    assert calls == ["experts", "up", "up", "up"]
    with pytest.raises(ValueError, match="layer 1's experts were hooked"):
        moezoo.prune_experts(model, 6, routing)


@pytest.mark.parametrize(
    ("family", "keep", "message"),
    [
        ("granitemoe", {0: range(4), 9: [0]}, "layer 9"),
        ("granitemoe", {0: range(4), 1: [0]}, "too few"),
        ("granitemoe", {0: [0, 0, 1, 2]}, "distinct"),
        ("granitemoe", {0: [0, 1, 2, 8]}, "from 0 to 7"),
        ("granitemoe", {0: 4}, "list of expert ids"),
        ("granitemoe", 4, "routing="),
        ("glm4_moe", {1: [0, 1, 2, 3]}, "groups"),
    ],
)
def test_a_refused_pruning_changes_nothing(checkpoint, family, keep, message):
    model = load(checkpoint(family))
    with pytest.raises(ValueError, match=message):
        moezoo.prune_experts(model, keep)
    assert_close(model(prompt()).logits, stock(checkpoint(family))(prompt()).logits)
