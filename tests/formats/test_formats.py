"""Every published way to store weights gives the model that it stands for."""

import json
import re

import pytest
import tiny
import torch
from helpers import (
    EXACT_BACKENDS,
    FAMILIES,
    assert_close,
    in_pieces,
    load,
    load_stock,
    prompt,
    quick_for,
    rounding_errors,
    stock,
)
from quantized import GPTQ, SOURCES, gptq, quantized_pair

import moezoo
from moezoo.formats import FLOAT_FORMATS, FORMATS, Codes
from moezoo.layers import Linear
from moezoo.loaders import load as loading
from moezoo.loaders.config import read_config
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage
from moezoo.loaders.plan import build, model_items
from moezoo.loaders.safetensors import Checkpoint


def assert_equals_twin(folder, twin, tmp_path):
    ids = prompt(2, 20)
    expected = load_stock(twin)(ids).logits
    convert(folder, tmp_path / "converted", Storage())
    for backend in EXACT_BACKENDS:
        model = load(folder, backend)
        logits = in_pieces(model, ids, [18, 1, 1])
        assert_close(logits, expected)
        model.save_pretrained(tmp_path / "saved")
        for copy in ("converted", "saved"):
            assert torch.equal(in_pieces(load(tmp_path / copy, backend), ids, [18, 1, 1]), logits)
    rounding = in_pieces(load(folder, exact=False), ids, [18, 1, 1])
    assert ((rounding - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.08
    assert rounding_errors(model, load(folder, exact=False), ids, [18, 1, 1]).max() < 4 * 0.08
    return model


@pytest.mark.parametrize("family", quick_for("glm4_moe_lite", among=["glm4_moe_lite", "falcon_h1"]))
@pytest.mark.parametrize("source", SOURCES)
def test_quantised_sources_equal_their_twins(checkpoint, tmp_path, family, source):
    folder, twin = quantized_pair(source, checkpoint(family), tmp_path)
    model = assert_equals_twin(folder, twin, tmp_path)
    kept = "float32" if source == "fp8-fine" else "fp8" if "fp8" in source else "int8" if "int8" in source else "int4"
    assert model.model.layers[0].mlp.down_proj.format == kept
    for quantize in ("int8", "int4"):
        mlp = load(folder, quantize=quantize).model.layers[0].mlp
        assert mlp.up_proj.format == ("int4" if kept == "int4" else quantize)
        values = load(twin).model.layers[0].mlp.up_proj.weight
        assert (mlp.up_proj.stored.dequantize() - values).norm() / values.norm() < (0.1 if quantize == "int4" else 0.01)


@pytest.mark.parametrize("inner", [64, 96])
def test_gpt_oss_in_every_layout(checkpoint, tmp_path, inner):
    """With 64 the down matrix is square, so a missed transpose would pass every check of shapes."""
    twin, packed = (
        checkpoint("gpt_oss", intermediate_size=inner, mxfp4=mxfp4, rms_norm_eps=1e-5) for mxfp4 in (False, True)
    )
    model = assert_equals_twin(packed, twin, tmp_path)
    experts = model.model.layers[0].mlp.experts
    assert (
        experts.down_proj.format == "mxfp4" and sum(t.nbytes for t in experts.buffers()) == 3 * 8 * 64 * inner * 17 / 32
    )
    expected = stock(twin)(prompt()).logits
    assert_close(load(twin, dtype="bfloat16")(prompt()).logits, expected)

    original = tmp_path / "release/original"
    tensors = tiny.read(packed)
    original.mkdir(parents=True)
    for name in [name for name in tensors if "q_proj" in name]:
        tensors[name.replace("q_proj", "qkv")] = torch.cat(
            [tensors.pop(name.replace("q_proj", f"{p}_proj")) for p in "qkv"]
        )
    renames = {
        "model.layers": "block",
        "model.embed_tokens": "embedding",
        "lm_head": "unembedding",
        "model.norm.weight": "norm.scale",
        "input_layernorm.weight": "attn.norm.scale",
        "post_attention_layernorm.weight": "mlp.norm.scale",
        "self_attn": "attn",
        "o_proj": "out",
        "router": "gate",
        "experts.gate_up_proj_": "mlp1_weight.",
        "experts.down_proj_": "mlp2_weight.",
        "_weight.bias": "_bias",
    }
    for old, new in renames.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    tiny.store(original, tensors)
    sizes = dict(
        num_hidden_layers=4, num_experts=8, experts_per_token=3, vocab_size=256, hidden_size=64, intermediate_size=inner
    )
    attention = dict(head_dim=24, num_attention_heads=4, num_key_value_heads=2, sliding_window=8, swiglu_limit=1.5)
    rope = dict(initial_context_length=128, rope_theta=500, rope_scaling_factor=4, rope_ntk_alpha=1, rope_ntk_beta=8)
    (original / "config.json").write_text(json.dumps(sizes | attention | rope))
    model = moezoo.from_pretrained(original.parent, subfolder="original", exact=True)
    assert_close(model(prompt()).logits, expected)
    model.save_pretrained(tmp_path / "from-original")
    assert_close(load(tmp_path / "from-original")(prompt()).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["glm4_moe", "granitemoe"])
def test_sharded_floats_and_fused_experts(tmp_path, family, dtype):
    reference = load_stock(tiny.FAMILIES[family](tmp_path / "single", dtype=dtype), dtype=dtype)
    reference.save_pretrained(tmp_path / "sharded", max_shard_size="50KB")
    reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in tiny.read(tmp_path / "fused"))
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 3
    expected = reference.float()(prompt()).logits
    for layout in ("single", "sharded", "fused"):
        model = load(tmp_path / layout)
        assert model.lm_head.weight.dtype == dtype
        assert_close(model(prompt()).logits, expected)


def test_experts_of_mixed_formats(checkpoint, tmp_path):
    folder, twin = quantized_pair("gptq", checkpoint("glm4_moe"), tmp_path, only=re.compile(r"experts\.[25]\.up_proj"))
    assert_close(load(folder)(prompt()).logits, load_stock(twin)(prompt()).logits)


def test_the_last_partial_fp8_block_keeps_its_scale(own_checkpoint):
    folder = own_checkpoint("glm4_moe_lite", hidden_size=128, kv_lora_rank=568)
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
    tensors = tiny.read(folder) | {name: torch.ones(576, 128).to(torch.float8_e4m3fn)}
    settings = dict(quant_method="fp8", weight_block_size=[128, 128])
    with pytest.raises(moezoo.CheckpointError, match="kv_a_proj_with_mqa.weight_scale_inv or .* is missing"):
        load(tiny.store(folder, tensors, settings))
    tiny.store(folder, tensors | {f"{name}_scale_inv": torch.arange(1.0, 6)[:, None]})
    for backend in EXACT_BACKENDS:
        column = load(folder, backend).get_submodule(name.removesuffix(".weight"))(torch.eye(128)[:1])[0]
        assert column.tolist() == [1 + row // 128 for row in range(576)]


@pytest.mark.parametrize(("version", "value"), [("gptq", 0), ("gptq_v2", 1)])
def test_gptq_zero_points_are_one_less_in_version_1(own_checkpoint, version, value):
    folder = own_checkpoint("falcon_h1")
    base = "model.layers.0.feed_forward.up_proj"
    tensors = tiny.read(folder)
    del tensors[f"{base}.weight"]
    parts = dict(
        qweight=torch.full((8, 96), 0x88888888).int(),
        qzeros=torch.full((2, 12), 0x77777777).int(),
        scales=torch.ones(2, 96),
    )
    tiny.store(
        folder,
        tensors | {f"{base}.{part}": t for part, t in parts.items()},
        SOURCES["gptq"][1] | dict(checkpoint_format=version),
    )
    assert (load(folder).model.layers[0].mlp.up_proj.stored.dequantize() == value).all()


def test_int4_is_for_the_mlps_and_routers_and_norms_stay_float32(checkpoint):
    model = load(checkpoint("glm_moe_dsa"), quantize="int4")
    block = model.model.layers[1]
    formats = {
        "mlp.experts.up_proj": "int4",
        "mlp.shared_experts.up_proj": "int4",
        "self_attn.o_proj": "int8",
        "mlp.router": "float32",
        "self_attn.indexer.weights_proj": "float32",
    }
    assert {name: block.get_submodule(name).format for name in formats} == formats
    assert (model.lm_head.format, block.input_layernorm.weight.dtype) == ("int8", torch.float32)
    assert model.get_memory_footprint() == sum(tensor.nbytes for tensor in model.state_dict().values())


def test_int4_reaches_a_feed_forward_of_any_class_and_the_draft_layer(checkpoint):
    family, config, _ = read_config(folder := checkpoint("glm4_moe_lite", mtp=True))
    network = build(family, config, folder, draft=True)
    network.model.layers[0].mlp = torch.nn.Sequential(Linear(64, 32), Linear(32, 64, quantizable=False))
    formats = {item.name: Storage("int4").format_for(item, "bfloat16") for item in model_items(network)}
    expected = {
        "model.layers.0.mlp.0.weight": "int4",
        "model.layers.0.mlp.1.weight": "float32",
        "mtp.block.mlp.experts.down_proj.weight": "int4",
        "mtp.block.self_attn.o_proj.weight": "int8",
        "mtp.eh_proj.weight": "int8",
    }
    assert {name: formats[name] for name in expected} == expected


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in FLOAT_FORMATS])
def test_a_format_packs_into_the_layout_that_it_declares(name):
    format = FORMATS[name]
    cols = 72 if format.kernel_table() is None else 96
    declared = format.part_layouts((40, cols), (1, 32))
    parts = {
        part: torch.randint(100, 120, (40, declared[part].shape[1])).to(declared[part].dtypes[0])
        for part in declared.keys() & {"scales", "mins", "subscales"}
    }
    matrix = Codes(name, torch.randint(1 << getattr(format, "code_bits", 4), (40, cols)).byte(), **parts)
    weight = matrix.pack()
    layouts = format.part_layouts(weight.shape, weight.block)
    assert all(t.shape == layouts[part].shape and t.dtype in layouts[part].dtypes for part, t in weight.parts.items())
    assert torch.equal(weight.unpack().codes, matrix.codes)
    assert torch.equal(weight.rows(torch.tensor([39, 2])), matrix.values()[[39, 2]])
    view, span = weight.around_columns(slice(32, cols))
    assert torch.equal(view.unpack().take_columns(span).values(), matrix.values()[:, 32:])


@pytest.mark.parametrize("storage", [Storage("int8"), Storage("int4"), Storage(dtype="float16")], ids=str)
def test_a_matrix_read_in_bands_is_the_matrix_read_whole(checkpoint, monkeypatch, storage):
    _, items, _ = Checkpoint(checkpoint("falcon_h1", intermediate_size=72)).plan()
    monkeypatch.setattr(loading, "BAND_VALUES", 1)
    for item in [item for item in items if item.is_matrix]:
        whole = loading.encode(item, item.read_matrix(None), storage.format_of(item))
        torch.testing.assert_close(loading.read_weight(item, storage).parts, whole.parts, rtol=0, atol=0)


def test_gptq_may_add_a_bias_of_zeros_but_no_other(checkpoint, tmp_path):
    folder, twin = quantized_pair("gptq", checkpoint("glm4_moe"), tmp_path)
    tensors = tiny.read(folder)
    name = "model.layers.0.mlp.up_proj.bias"
    assert_close(
        load(tiny.store(folder, tensors | {name: torch.zeros(96)}))(prompt()).logits, load(twin)(prompt()).logits
    )
    with pytest.raises(moezoo.CheckpointError, match=name):
        load(tiny.store(folder, tensors | {name: torch.ones(96)}))


@pytest.mark.parametrize("family", ["granitemoe", "glm_moe_dsa"])
def test_a_pair_of_formats_gives_attention_and_the_head_the_second(checkpoint, family, tmp_path):
    model = load(checkpoint(family), quantize="int4+int5")
    block = model.model.layers[1]
    formats = [matrix.format for matrix in (block.mlp.experts.up_proj, block.self_attn.o_proj, model.lm_head)]
    assert formats == ["int4", "int5", "int5"]
    logits = model(prompt()).logits
    assert_close(logits, load(checkpoint(family), "torch", quantize="int4+int5")(prompt()).logits)
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path)(prompt()).logits, logits)
    assert [load(tmp_path, quantize=q).lm_head.format for q in ("int8", "int4+int4")] == ["int5", "int4"]
    with pytest.raises(ValueError, match=r"not 'int4\+'.*int4\+int5"):
        load(checkpoint(family), quantize="int4+")


def test_a_third_format_is_for_the_embeddings_and_the_head(checkpoint):
    model = load(checkpoint("glm4_moe"), quantize="int3+int6+int5")
    block = model.model.layers[1]
    matrices = block.mlp.experts.up_proj, block.self_attn.o_proj, model.model.embed_tokens, model.lm_head
    assert [matrix.format for matrix in matrices] == ["int3", "int6", "int5", "int5"]
    assert block.self_attn.v_proj.format == "int8"
    expected = load(checkpoint("glm4_moe"), "torch", quantize="int3+int6+int5")(prompt()).logits
    assert_close(model(prompt()).logits, expected)
    with pytest.raises(ValueError, match="Up to three"):
        load(checkpoint("glm4_moe"), quantize="int3+int6+int5+int8")


@pytest.mark.parametrize(
    ("bits", "word", "zeros"), [(4, 0x777776EF, [0, 0, 8, 8, 8, 8, 8, 8]), (8, 0x7F7EFF7F, [128, 0, 128, 128])]
)
def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(own_checkpoint, bits, word, zeros):
    folder = own_checkpoint("falcon_h1")
    base = "model.layers.0.feed_forward.up_proj"
    tensors = tiny.read(folder)
    del tensors[f"{base}.weight"]
    parts = dict(qweight=torch.zeros(2 * bits, 96), qzeros=torch.full((2, 3 * bits), word))
    parts = {name: part.int() for name, part in parts.items()} | dict(scales=torch.ones(2, 96))
    tiny.store(folder, tensors | {f"{base}.{part}": t for part, t in parts.items()}, GPTQ | dict(bits=bits))
    column = load(folder).model.layers[0].mlp.up_proj.stored.dequantize()[:, 0]
    assert (-column).tolist() == zeros * (3 * bits)


@pytest.mark.parametrize(
    ("source", "settings"),
    [
        ("awq", dict(quant_method="awq_marlin")),
        ("gptq", dict(quant_method="gptq_marlin")),
        ("gptq-v2", dict(quant_method="auto-round", packing_format="auto_round", checkpoint_format=None)),
        ("gptq-int8", dict(bits=4, group_size=32, dynamic={"+:.*": dict(bits=8, group_size=-1)})),
        ("fp8-tensor", dict(quant_method="someone's")),
    ],
)
def test_the_tensors_decide_and_not_the_name_of_the_method(checkpoint, tmp_path, source, settings):
    folder, twin = quantized_pair(source, checkpoint("glm4_moe"), tmp_path)
    tiny.edit_config(folder, quantization_config=SOURCES[source][1] | settings)
    assert_close(load(folder)(prompt()).logits, load(twin)(prompt()).logits)


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [("awq", dict(version="GEMV"), "AWQ's 'gemv' layout"), ("gptq", dict(checkpoint_format="marlin"), "'marlin'")],
)
def test_a_layout_that_the_shapes_would_hide_is_refused(checkpoint, tmp_path, source, settings, message):
    folder, _ = quantized_pair(source, checkpoint("glm4_moe"), tmp_path)
    with pytest.raises(moezoo.CheckpointError, match=message):
        load(tiny.edit_config(folder, quantization_config=SOURCES[source][1] | settings))


@pytest.mark.parametrize(
    ("odd", "format"),
    [(dict(reorder=False), "int4"), (dict(size=-1), "int4"), (dict(bits=8), "int8")],
    ids=["order", "groups", "bits"],
)
def test_one_odd_expert_leaves_the_stack_packed(own_checkpoint, tmp_path, odd, format):
    folder = own_checkpoint("glm4_moe")
    tensors, values = tiny.read(folder), tiny.read(folder)
    for name in [name for name in values if ".experts." in name]:
        options = dict(reorder=True) | (odd if ".experts.5." in name else {})
        parts, values[name] = gptq(tensors.pop(name), **options)
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    expected = load_stock(tiny.store(folder, values))(prompt()).logits
    model = load(tiny.store(folder, tensors, GPTQ))
    assert model.model.layers[1].mlp.experts.up_proj.format == format
    assert_close(model(prompt()).logits, expected)
    assert moezoo.verify(folder, tokens=8).ok


@pytest.mark.parametrize(
    "layout", ["{expert}.{matrix}_proj", "experts.{expert}.{matrix}_proj", "{matrix}_projs.{expert}"]
)
def test_gpt_oss_with_a_tensor_for_each_expert(own_checkpoint, layout):
    folder = own_checkpoint("gpt_oss", intermediate_size=64)
    expected = load_stock(folder)(prompt()).logits
    tensors = tiny.read(folder)
    for name in [name for name in tensors if ".experts." in name]:
        start, _, matrix = name.removesuffix("_bias").removesuffix("_proj").rpartition(".")
        kind, stack = ("bias", tensors.pop(name)) if name.endswith("bias") else ("weight", tensors.pop(name).mT)
        apart = matrix == "gate_up" and "projs" not in layout
        for matrix, own in dict(gate=stack[:, 0::2], up=stack[:, 1::2]).items() if apart else [(matrix, stack)]:  # noqa: B020
            tensors |= {
                f"{start}.{layout.format(expert=i, matrix=matrix)}.{kind}": t.clone() for i, t in enumerate(own)
            }
    assert_close(load(tiny.store(folder, tensors))(prompt()).logits, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_save_that_keeps_the_names_of_transformers_modules(checkpoint, tmp_path, family):
    stock(checkpoint(family)).save_pretrained(tmp_path, save_original_format=False)
    assert torch.equal(load(tmp_path)(prompt()).logits, load(checkpoint(family))(prompt()).logits)
