"""PEFT's LoRA on our layers: gradients, and adapters that are saved, loaded, merged and replayed."""

import copy
import json

import peft
import pytest
import torch
from adapters import ATTENTION, adapt, gradients, targets
from helpers import CORE, EXACT_BACKENDS, FAMILIES, assert_close, decode, load, load_stock, prompt
from kernel_cases import FORMATS, random_matrix
from numpy.random import default_rng

import moezoo
from moezoo.formats import Weight
from moezoo.layers import Linear


def assert_same_gradients(ours, theirs):
    assert ours.keys() == theirs.keys() and max(gradient.abs().max() for gradient in theirs.values()) > 1e-2
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).abs().max() <= 1e-4 * min(gradient.abs().max().clamp(min=1e-2), 1), name


@pytest.mark.parametrize("quantize", [None, "int8", "int4+int5"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_kernels_give_the_gradients_of_the_definitions(checkpoint, family, quantize):
    models = [load(checkpoint(family), backend, quantize=quantize) for backend in ("native", "torch")]
    ours, theirs = (gradients(adapt(model, targets(model))) for model in models)
    assert_same_gradients(ours, theirs)
    assert family == "falcon_h1" or any(".experts." in name and ours[name].any() for name in ours)


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_pass_through_every_format(checkpoint, format):
    folder = checkpoint("granitemoe", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    models, rng = [load(folder, backend) for backend in ("native", "torch")], default_rng(0)
    for name, layer in models[0].model.layers.named_modules():
        if isinstance(layer, Linear) and layer.quantizable:
            weight, _ = random_matrix(rng, format, *layer.shape[-2:])
            if len(layer.shape) == 3:
                weight = Weight.stack([weight] * layer.shape[0], layer.shape[0])
            for model in models:
                model.model.layers.get_submodule(name).store(weight)
    assert_same_gradients(*(gradients(adapt(model, targets(model))) for model in models))


@pytest.mark.parametrize("family", CORE)
def test_an_adapter_on_attention_moves_both_ways_and_has_transformers_gradients(checkpoint, family, tmp_path):
    folder = checkpoint(family)
    theirs = adapt(load_stock(folder), ATTENTION)
    theirs.save_pretrained(tmp_path / "theirs")
    assert_close(load(tmp_path / "theirs")(prompt()).logits, theirs(prompt()).logits)
    inward, outward = {"^model.language_model": "model"}, {"^model.layers": "model.language_model.layers"}
    if family != "glm5_next":  # which transformers nests in a multimodal model
        inward = outward = None
    ours = peft.PeftModel.from_pretrained(load(folder), tmp_path / "theirs", is_trainable=True, key_mapping=inward)
    assert_same_gradients(gradients(ours), gradients(theirs))
    ours = adapt(load(folder), ATTENTION, seed=1)
    ours.save_pretrained(tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(load_stock(folder), tmp_path / "ours", key_mapping=outward)
    assert_close(ours(prompt()).logits, theirs(prompt()).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_adapted_model_is_the_stock_model_with_the_updates_added(checkpoint, family, tmp_path):
    model = load(checkpoint(family))
    before = model(prompt()).logits
    adapted = adapt(model, targets(model))
    expected = adapted(prompt()).logits
    assert (expected - before).abs().max() > 0.1
    with adapted.disable_adapter():
        assert_close(adapted(prompt()).logits, before)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    assert_close(load_stock(tmp_path)(prompt()).logits, expected, 2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_adapter_loads_by_its_folder_and_decode_is_replayed(checkpoint, family, tmp_path):
    model = load(checkpoint(family), quantize="int8")
    adapted = adapt(model, targets(model), lora_dropout=0.1)
    expected = adapted(prompt(1, 20)).logits
    adapted.save_pretrained(tmp_path)
    again = load(tmp_path, quantize="int8")
    assert_close(decode(again, prompt(1, 20)), expected, 2e-4)
    assert again.replayer.guards.is_untouched and again.replayer.idle


@pytest.mark.parametrize("family", ["gpt_oss", "glm4_moe"])
def test_all_linear_reaches_the_experts_and_spares_the_router(checkpoint, family, tmp_path):
    adapted = adapt(load(checkpoint(family)), "all-linear")
    names = " ".join(gradients(adapted))
    assert ".experts.gate_proj." in names and ".experts.down_proj." in names and "router" not in names
    adapted.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(prompt()).logits, adapted(prompt()).logits)


def test_a_replay_follows_every_change_to_the_adapters(checkpoint):
    ours, plain = (adapt(load(checkpoint("glm4_moe_lite"), backend), "all-linear") for backend in ("native", "torch"))

    def second(model):
        model.add_adapter("second", peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False))
        model.set_adapter("second")
        model.eval()

    def train(model):
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.data.mul_(0.5)

    def scale(model):
        for layer in model.modules():
            if hasattr(layer, "scale_layer"):
                layer.scale_layer(2)

    changes = [
        train,
        scale,
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: model.base_model.disable_adapter_layers(),
        lambda model: model.base_model.enable_adapter_layers(),
        second,
    ]
    decode(ours, prompt(1, 6))
    for change in changes:
        for model in (ours, plain):
            torch.manual_seed(0)
            change(model)
        assert_close(decode(ours, prompt(1, 6)), plain(prompt(1, 6)).logits, 2e-4)


def test_merging_keeps_a_quantised_model_quantised(checkpoint, tmp_path):
    model = load(checkpoint("granitemoe"), quantize="int8")
    adapted = adapt(model, targets(model))
    layer = model.model.layers[0].mlp.experts.up_proj
    a, b = layer.lora_A.default.weight[:, 3 * 64 : 4 * 64], layer.lora_B.default.weight[3 * 48 : 4 * 48]
    update = 2 * b @ a
    expected = layer.base_layer.dequantize()[3] + update
    merged = adapted.merge_and_unload()
    layer = merged.model.layers[0].mlp.experts.up_proj
    assert layer.format == "int8" and merged.config.tie_word_embeddings
    assert (layer.dequantize()[3] - expected).abs().max() < expected.abs().max() / 127 < update.abs().max() / 5
    merged.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(prompt()).logits, merged(prompt()).logits)


@pytest.mark.parametrize("family", ["granitemoe", "glm_moe_dsa"])
def test_the_backward_pass_keeps_no_widened_matrix(checkpoint, family):
    model = load(checkpoint(family), quantize="int4", exact=False)
    shapes = {layer.shape[-2:] for layer in model.modules() if isinstance(layer, Linear) and layer.quantizable}
    adapted, kept = adapt(model, targets(model)).train(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        adapted(prompt(1, 13), labels=prompt(1, 13)).loss.backward()
    assert kept and not [x.shape for x in kept if {x.shape[-2:], x.shape[-2:][::-1]} & shapes]


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradient_checkpointing_changes_nothing(checkpoint, family, backend):
    model = load(checkpoint(family), backend)
    adapted, calls = adapt(model, targets(model)).train(), []
    model.model.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    expected = gradients(adapted, output_router_logits=family != "falcon_h1")
    adapted.gradient_checkpointing_enable()
    assert_same_gradients(gradients(adapted, output_router_logits=family != "falcon_h1"), expected)
    assert len(calls) == 3


@pytest.mark.parametrize(
    "options", [dict(use_dora=True), dict(use_rslora=True), dict(modules_to_save=["norm"])], ids=str
)
def test_other_settings_of_peft(checkpoint, options, tmp_path):
    folder = checkpoint("glm4_moe")
    theirs = adapt(load_stock(folder), ["q_proj", "o_proj"], **options)
    theirs.save_pretrained(tmp_path)
    ours = load(tmp_path)
    assert_close(decode(copy.deepcopy(ours), prompt(1, 8)), theirs(prompt(1, 8)).logits)


def test_what_cannot_be_adapted_or_loaded_is_refused(checkpoint, tmp_path):
    folder = checkpoint("granitemoe")
    with pytest.raises(ValueError, match="only LoRA adapts routed experts"):
        peft.get_peft_model(load(folder), peft.IA3Config(target_modules=["up_proj"], feedforward_modules=[]))
    adapted = adapt(load(folder), ["q_proj"])
    adapted.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="merge_and_unload"):
        adapted.get_base_model().save_pretrained(tmp_path / "whole")
    path = tmp_path / "adapter_config.json"
    fields = json.loads(path.read_text())
    for change, message in [
        (dict(r=3), "size mismatch"),
        (dict(target_modules=["q_proj", "o_proj"]), "o_proj.lora_A.weight is missing"),
        (dict(peft_type="IA3"), "not of a LoRA adapter"),
        (dict(base_model_name_or_path=None), "names no base model"),
        (dict(megatron_config=dict(a=1)), "megatron_config"),
    ]:
        path.write_text(json.dumps(fields | change))
        with pytest.raises(moezoo.CheckpointError, match=message):
            moezoo.from_pretrained(tmp_path)
