"""Each safetensors encoding, as its makers' own code writes and reads it."""

import json
import shutil
from importlib.util import find_spec

import pytest
import tiny
import torch
from helpers import ROOT, assert_close, load, load_stock, need, prompt, python

import moezoo

WIDE = dict(moe_intermediate_size=64, intermediate_size=128, head_dim=32)


def made_by(maker, source, out):
    need(find_spec(maker), maker)
    result = python(ROOT / "tests/support/makers.py", maker, source, out)
    assert result.returncode == 0, result.stderr[-3000:]
    return sorted(out.iterdir())


@pytest.mark.parametrize(
    ("maker", "formats"),
    [
        ("auto_round", ["int4"] * 4),
        pytest.param("modelopt", ["fp8", "nvfp4"], marks=pytest.mark.extended),
        ("compressed_tensors", ["mxfp4", "nvfp4"]),
    ],
)
@pytest.mark.extended
def test_matrices_have_the_makers_values_and_stay_packed(checkpoint, tmp_path, maker, formats):
    source = checkpoint("glm4_moe", **WIDE)
    for folder, format in zip(made_by(maker, source, tmp_path / "made"), formats, strict=True):
        model, values = load(folder), torch.load(folder / "expected.pt")
        experts = model.model.layers[1].mlp.experts
        assert experts.up_proj.format == format
        ours = experts.down_proj.stored[3].dequantize()
        is_rounded = (maker, format) == ("compressed_tensors", "nvfp4")  # its reader gives bfloat16
        theirs = values["model.layers.1.mlp.experts.3.down_proj.weight"]
        torch.testing.assert_close(ours, theirs, atol=0, rtol=2**-7 if is_rounded else 1e-6)
        if not is_rounded:
            twin = tiny.store(shutil.copytree(source, tmp_path / folder.name), values)
            assert_close(model(prompt()).logits, load_stock(twin)(prompt()).logits)


@pytest.mark.extended
def test_mlxs_conversions_give_its_own_logits(own_checkpoint, tmp_path):
    latent = dict(q_lora_rank=64, kv_lora_rank=64, qk_nope_head_dim=64, v_head_dim=32, first_k_dense_replace=1)
    for family, fields in [
        ("granitemoe", dict(intermediate_size=64, embedding_multiplier=2.0)),  # MLX may multiply in bfloat16
        ("glm4_moe", WIDE),
        ("glm4_moe_lite", dict(moe_intermediate_size=64, intermediate_size=128, rms_norm_eps=1e-6) | latent),
    ]:
        folder = shutil.move(own_checkpoint(family, **fields), tmp_path / "sources" / family)
        stored = json.loads((folder / "config.json").read_text())
        older = dict(rope_theta=500.0, rope_scaling=None, topk_method="noaux_tc")
        older["partial_rotary_factor"] = stored["rope_parameters"].get("partial_rotary_factor", 1.0)
        tiny.edit_config(folder, **(older | stored))
    folders = made_by("mlx", tmp_path / "sources", tmp_path / "made")
    assert len(folders) == 9
    for folder in folders:
        model = load(folder)
        assert model.model.layers[1].mlp.experts.up_proj.format == folder.name.split("-")[1].replace("44", "4")
        assert_close(model(prompt()).logits, torch.load(folder / "expected.pt"))
        model.save_pretrained(tmp_path / "saved")
        assert_close(load(tmp_path / "saved").state_dict(), model.state_dict(), 0)
    assert moezoo.verify(folders[3], tokens=8).ok
