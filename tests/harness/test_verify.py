"""The harness passes sound models, and finds and names planted faults."""

import json
import re

import pytest
import tiny
import torch
from helpers import CORE, FAMILIES, assert_close, load, prompt, quick_for, step_for, stock
from quantized import quantized_pair

import moezoo
from moezoo.engine.replay import aten
from moezoo.harness.reference import Reference, make_reference
from moezoo.harness.subject import FolderSubject
from moezoo.harness.weights import Weights
from moezoo.loaders.convert import convert
from moezoo.loaders.files import Entry
from moezoo.loaders.load import Storage
from moezoo.loaders.safetensors import Checkpoint


def verify(model, reference=None, **options):
    return moezoo.verify(model, reference, **({"input_ids": prompt(1, 24)} | options))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_streamed_reference_is_transformers_own_model(checkpoint, family):
    source, most = Checkpoint(checkpoint(family)), []
    source.config.latent_norm_eps = 1e-6
    reference = make_reference(Weights(source), source.config)
    hooks = [
        (getattr(layer, "input_layernorm", None) or layer.norm).register_forward_hook(
            lambda *_: most.append(
                [any(not p.is_meta for p in layer.parameters()) for layer in reference.decoder.layers]
            )
        )
        for layer in reference.decoder.layers
    ]
    logits, _ = reference.run(prompt())
    assert_close(logits, stock(checkpoint(family))(prompt()).logits, 2e-5)
    assert [sum(loaded) for loaded in most] == [1] * len(hooks)


@pytest.mark.parametrize("family", FAMILIES)
def test_sound_models_pass(checkpoint, tmp_path, family):
    folder = checkpoint(
        family, **{"glm_moe_dsa": dict(shared_indexers=True), "gpt_oss": dict(mxfp4=True)}.get(family, {})
    )
    convert(folder, tmp_path / "int4", Storage("int4"))
    plain, int8, int4 = (
        verify(folder),
        verify(moezoo.from_pretrained(folder, quantize="int8")),
        verify(tmp_path / "int4", folder),
    )
    for report in (plain, int8, int4, verify(load(folder, "torch", dtype="float16"))):
        assert report.ok and report.reference.startswith("transformers"), report
        assert sum(check.kind == "loader" for check in report.checks) > 10, report.notes
    assert plain.quantization_loss is None and int8.quantization_loss.mean_kl > 0
    assert {check.kind for check in int4.checks} >= {"exact", "weights", "rounding", "cached", "split", "padded"}
    assert all(sum(check.kind == "replayed" for check in report.checks) >= 3 for report in (plain, int8, int4))


@pytest.mark.parametrize("source", ["fp8-ragged", "fp8-channel", "gptq-ordered", "awq", "compressed-int8-zeros"])
def test_other_tools_quantisations_pass(checkpoint, tmp_path, source):
    folder, twin = quantized_pair(source, checkpoint("glm4_moe_lite"), tmp_path)
    assert verify(folder).ok and verify(folder, twin).ok and verify(folder, checkpoint("glm4_moe_lite")).ok


COMMON = {"input_layernorm": "weight", "self_attn": "o_proj.weight", "post_attention_layernorm": "weight"}
MOE = COMMON | {"mlp.router": "weight", "mlp.experts": "up_proj.weight"}
GLM = MOE | {"mlp.shared_experts": "gate_proj.weight"}
SPARSE = GLM | {"self_attn.indexer": "k_norm.bias"}
PARTS = dict(
    granitemoe=MOE,
    gpt_oss=MOE | {"self_attn": "sinks"},
    glm4_moe=GLM | {"self_attn": "k_norm.weight"},
    glm4_moe_lite=GLM,
    glm_moe_dsa=SPARSE,
    falcon_h1=COMMON | {"mamba": "A_log", "mlp": "down_proj.weight"},
    glm5_next=SPARSE | {"hc_ffn": "base"},
)


@pytest.mark.parametrize("family", quick_for("granitemoe", "glm4_moe_lite", "falcon_h1", among=CORE))
def test_five_percent_in_one_tensor_is_named(checkpoint, family):
    model = moezoo.from_pretrained(checkpoint(family))
    faults = {f"model.layers.1.{part}": tensor for part, tensor in PARTS[family].items()}
    faults |= {"model.embed_tokens": "weight", "model.norm": "weight"} | ({} if model.tied else {"lm_head": "weight"})
    faults |= {"model.layers.2.self_attn": "dt_bias"} if family == "glm5_next" else {}
    for part, name in faults.items():
        tensor = model.get_parameter(f"{part}.{name}")
        original = tensor.clone()
        tensor.mul_(1.05)
        report = verify(model, input_ids=prompt(1, 24))
        assert report.first_divergence == part
        assert model.tied or {check.part for check in report.checks if not check.ok} <= {part, "model.layers.0"}
        tensor.copy_(original)


@pytest.mark.parametrize("family", [family for family in CORE if family != "glm5_next"])  # which has no RoPE
def test_a_wrong_rope_pairing_is_named(checkpoint, family):
    model = moezoo.from_pretrained(checkpoint(family))
    model.model.rope.interleaved ^= True
    assert verify(model).first_divergence.startswith("model.layers.0.self_attn")


@pytest.mark.parametrize("family", CORE)
def test_a_transposed_square_matrix_is_named(checkpoint, family):
    model = moezoo.from_pretrained(checkpoint(family, intermediate_size=64, moe_intermediate_size=64))
    part = "model.layers.2.mlp" + ".experts" * (family != "falcon_h1")
    weight = model.get_parameter(f"{part}.down_proj.weight")
    weight.copy_(weight.mT.clone())
    assert verify(model).first_divergence == part


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_fault_in_a_quantised_tensor_is_not_taken_for_loss(checkpoint, quantize):
    model = moezoo.from_pretrained(checkpoint("granitemoe"), quantize=quantize)
    model.model.layers[2].mlp.experts.down_proj.scales.mul_(1.05)
    assert verify(model).first_divergence == "model.layers.2.mlp.experts"


def test_faults_in_a_folder_a_residual_and_a_cache(checkpoint, own_checkpoint):
    folder, model = own_checkpoint("granitemoe"), moezoo.from_pretrained(checkpoint("granitemoe"))
    tensors = tiny.read(folder)
    tensors["model.layers.2.self_attn.v_proj.bias"][0] = torch.nan
    report = verify(tiny.store(folder, tensors), checkpoint("granitemoe"))
    assert report.first_divergence == "model.layers.2.self_attn" and json.dumps(report.to_dict(), allow_nan=False)
    assert "FAILED" in report._repr_html_()
    model.model.layers[2].residual_scale = 0.75
    assert verify(model).first_divergence == "model.layers.2"
    attention = model.model.layers[1].self_attn
    forward = attention.forward
    attention.forward = lambda x, step, cache: forward(x, step_for(x, rope=model.model.rope), cache)  # no past
    assert [(c.part, c.kind) for c in verify(model).checks if not c.ok][:2] == [
        ("model.layers.1.self_attn", kind) for kind in ("split", "cached")
    ]


@pytest.mark.parametrize("loaded", [False, True])
def test_a_fault_in_a_replay_is_named(checkpoint, monkeypatch, loaded):
    """Only a recording takes this way of multiplying, and here it hands the later steps a stale factor."""

    def multiply_by_a_copy(combine, out, a, b):
        combine(a.copy(), b, into=out)

    monkeypatch.setitem(aten.NATIVE, torch.ops.aten.mul.Tensor, multiply_by_a_copy)
    folder = checkpoint("granitemoe")
    report = verify(moezoo.from_pretrained(folder) if loaded else folder)
    assert report.first_divergence == "model.layers.0"
    assert {check.kind for check in report.checks if not check.ok} == {"replayed"}


def test_a_flip_on_a_near_tie_is_no_fault(own_checkpoint):
    folder, name = own_checkpoint("granitemoe"), "model.layers.0.block_sparse_moe.router.layer.weight"
    tensors = tiny.read(folder)
    tensors[name][1] = tensors[name][0] * (1 + 2e-6)
    model = moezoo.from_pretrained(tiny.store(folder, tensors))
    model.model.layers[0].mlp.router.weight[0] *= 1 + 4e-6
    report = verify(model, input_ids=prompt(1, 60))
    assert report.ok and report.near_ties > 0


def test_the_verdict_comes_first_and_names_the_part_the_size_and_where_to_look(checkpoint):
    model = moezoo.from_pretrained(checkpoint("granitemoe"))
    assert "was compared with transformers" in repr(verify(model)).split(", and is sound")[0].splitlines()[0]
    model.model.layers[1].self_attn.o_proj.weight.mul_(1.05)
    first, *rest = repr(verify(model)).splitlines()
    assert re.search(
        r"not sound: model.layers.1.self_attn .* 0.0\d+, [\d.]+ times its tolerance of 0.0003. Look", first
    )
    assert any(line.startswith("exact ") and "rounding off" in line for line in rest)


def test_a_quantised_folder_says_that_it_was_compared_with_itself(checkpoint, tmp_path):
    convert(checkpoint("granitemoe"), tmp_path / "out", Storage("int4"))
    alone, against = (repr(verify(tmp_path / "out", own)).splitlines()[0] for own in (None, checkpoint("granitemoe")))
    assert "only with its own quantised weights" in alone and "--reference" in alone and "own" not in against


@pytest.mark.parametrize(("family", "stored"), [("granitemoe", "o_proj"), ("glm4_moe", "experts.0.up_proj")])
def test_a_fault_in_our_reader_is_named(checkpoint, monkeypatch, family, stored):
    """It reaches the model and the streamed reference alike, so only transformers' own loader can show it."""
    read = Entry.read
    monkeypatch.setattr(
        Entry, "read", lambda e, *args, **kwargs: read(e, *args, **kwargs) * (1.05 if stored in e.name else 1)
    )
    failed = [check for check in verify(checkpoint(family)).checks if not check.ok]
    assert {check.kind for check in failed} == {"loader"} and stored.split(".")[-1] in failed[0].part


def test_a_router_fault_is_named_in_a_family_that_transformers_lacks(checkpoint, monkeypatch):
    """With many experts, some two scores are always close. Only those at the cut may excuse a choice."""
    monkeypatch.setattr("moezoo.harness.verification.make_reference", Reference)
    model = moezoo.from_pretrained(checkpoint("glm4_moe", n_routed_experts=256, moe_intermediate_size=8))
    sound = verify(model)
    assert sound.ok and "torch backend" in sound.verdict and "was not checked" in sound.notes[-1]
    model.model.layers[1].mlp.router.selection_bias.neg_()
    assert verify(model).first_divergence == "model.layers.1.mlp.router"


def test_a_folder_reads_only_the_experts_in_use(checkpoint):
    subject = FolderSubject(Checkpoint(checkpoint("granitemoe")), Storage("int8"), None)
    layers = subject.network.model.layers
    with subject.holding("model.layers.1"):
        layers[1].mlp.experts(torch.randn(1, 64), torch.tensor([[5, 2]]), torch.ones(1, 2))
        assert [stack.loaded for stack in subject.stacks.values()] == [{2, 5}] * 3
    assert all(block.self_attn.q_proj.weight.is_meta for block in layers)


def test_reports_and_models_escape_what_they_show(own_checkpoint):
    folder = own_checkpoint("granitemoe")
    model = moezoo.from_pretrained(folder.rename(folder.with_name("<script>")))
    report = moezoo.verify(model, text="<b>$x^$ and more text")
    assert report.tokens == 21 and "passed" in repr(report) and "<img" in report._repr_html_()
    for html in (model._repr_html_(), report._repr_html_()):
        assert "<script>" not in html and "&lt;script&gt;" in html
