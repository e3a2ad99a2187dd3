"""`convert` and `save_pretrained`: what they write, and that they lose nothing."""

import errno
import json
import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
import torch
from helpers import FAMILIES, ROOT, assert_close, load, load_stock, prompt, python
from safetensors.torch import load_file

import moezoo
from moezoo.loaders import convert as converting
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def with_draft(family):
    return dict(mtp=True) if family in ("glm4_moe", "glm4_moe_lite", "glm_moe_dsa") else {}


@pytest.mark.parametrize("family", FAMILIES)
def test_floats_are_saved_exactly_as_published(checkpoint, tmp_path, family):
    """That includes what the load skipped: the draft layer and the vision tower."""
    folder = checkpoint(family, dtype=torch.bfloat16, **with_draft(family))
    convert(folder, tmp_path / "converted", Storage())
    for index, (source, options) in enumerate(
        [(folder, {}), (folder, with_draft(family)), (tmp_path / "converted", {})]
    ):
        load(source, **options).save_pretrained(saved := tmp_path / str(index))
        torch.testing.assert_close(tiny.read(saved), tiny.read(folder), atol=0, rtol=0, check_dtype=source == folder)
    assert (saved / "tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    assert_close(load_stock(saved)(prompt()).logits, load(folder)(prompt()).logits)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_quantised_models_come_back_bit_for_bit(checkpoint, tmp_path, family, quantize):
    folder = checkpoint(family, **with_draft(family))
    direct = load(folder, quantize=quantize, **with_draft(family))
    convert(folder, tmp_path / "converted", Storage(quantize))
    load(folder, quantize=quantize).save_pretrained(tmp_path / "saved")
    load(tmp_path / "converted").save_pretrained(tmp_path / "resaved")
    for name, options in (("converted", {}), ("resaved", {}), ("saved", dict(quantize=quantize))):
        assert_close(load(tmp_path / name, **options, **with_draft(family)).state_dict(), direct.state_dict(), 0)
    with pytest.raises(OSError):  # rather than run on random weights
        load_stock(tmp_path / "converted")


def test_converted_weights_are_mapped_and_aligned(checkpoint, tmp_path):
    convert(checkpoint("gpt_oss", mxfp4=True), tmp_path / "out", Storage("int8"))
    model = load(tmp_path / "out")
    before = contents(tmp_path / "out")
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    for name, tensor in model.named_buffers():
        assert any(tensor.data_ptr() in span for span in spans) and tensor.data_ptr() % 64 == 0, name
    model.lm_head.assign(torch.zeros(model.lm_head.shape))
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_saving_over_the_source_is_safe_and_repeatable(checkpoint, tmp_path, quantize):
    folder = tmp_path / "model"
    convert(checkpoint("glm4_moe", mtp=True), folder, Storage(quantize))
    model = load(folder)
    draft = load(folder, mtp=True).mtp.state_dict()
    for _ in range(3):
        model.model.norm.weight.mul_(1.1)
        expected = model(prompt()).logits
        model.save_pretrained(folder, max_shard_size="400KB", safe_serialization=True)
        assert torch.equal(model(prompt()).logits, expected) and torch.equal(load(folder)(prompt()).logits, expected)
        assert_close(load(folder, mtp=True).mtp.state_dict(), draft, 0)
        (index,) = folder.glob("*.index.json")
        assert {path.name for path in folder.glob("*.safetensors")} == set(
            json.loads(index.read_text())["weight_map"].values()
        )
    if quantize is None:
        assert_close(load_stock(folder)(prompt()).logits, expected)


def fail_at(monkeypatch, count, error):
    """The count-th file from now fails as it is flushed to disk."""
    calls = iter(range(1, 1000))

    def fsync(_):
        if next(calls) == count:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize("count", [1, 3, 7, 11])
def test_an_interrupted_conversion_resumes_to_the_same_bytes(checkpoint, tmp_path, monkeypatch, count, error):
    source = checkpoint("glm4_moe", mtp=True)
    out = tmp_path / "out"
    partial = tmp_path / "out.partial"
    convert(source, tmp_path / "clean", Storage("int4"))
    fail_at(monkeypatch, count, error)
    with pytest.raises(type(error)):
        convert(source, out, Storage("int4"))
    with pytest.raises(moezoo.CheckpointError):
        moezoo.from_pretrained(partial)
    finished = {path.name: path.stat().st_ino for path in partial.glob("moezoo-layer*")}
    if count > 1:
        with pytest.raises(FileExistsError, match="other options"):
            convert(source, out, Storage("int8"))
    assert not out.exists()
    convert(source, out, Storage("int4"))
    assert contents(out) == contents(tmp_path / "clean") and not partial.exists()
    assert all((out / name).stat().st_ino == inode for name, inode in finished.items())


def test_a_full_disk_or_an_existing_output_loses_nothing(own_checkpoint, monkeypatch):
    folder = own_checkpoint("granitemoe")
    before = contents(folder)
    with pytest.raises(FileExistsError, match="already exists"):
        convert(folder, folder, Storage())
    for quantize, count in ((None, 1), ("int8", 4)):
        fail_at(monkeypatch, count, OSError(errno.ENOSPC, "No space left on device"))
        with pytest.raises(OSError, match="No space left on device: .*safetensors"):
            load(folder, quantize=quantize).save_pretrained(folder)
        assert contents(folder) == before


def test_conversion_holds_one_layer(checkpoint, tmp_path, monkeypatch):
    read = converting.read_weight
    alive = []
    most = []

    def counting(*arguments):
        alive.append(weakref.ref((weight := read(*arguments)).data))
        most.append(sum(reference() is not None for reference in alive))
        return weight

    monkeypatch.setattr(converting, "read_weight", counting)
    convert(checkpoint("granitemoe", num_hidden_layers=16), tmp_path / "out", Storage("int8"))
    assert len(most) == 1 + 16 * 8 and max(most) <= 9


@pytest.mark.extended
def test_the_bytes_do_not_depend_on_the_cpu_or_the_threads(checkpoint, tmp_path):
    convert(checkpoint("glm4_moe"), tmp_path / "here", Storage("int4"))
    other = dict(MOEZOO_ISA="portable", ATEN_CPU_CAPABILITY="default", OMP_NUM_THREADS="3")
    assert (
        python(
            "-m", "moezoo", "convert", checkpoint("glm4_moe"), tmp_path / "there", "--quantize", "int4", env=other
        ).returncode
        == 0
    )
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


@pytest.mark.parametrize("backend", ["torch", "native"])
def test_format_version_1_still_opens(tmp_path, backend):
    """The folder has a matrix in every format. Its logits are transformers', from the dequantised weights."""
    folder = ROOT / "tests/data/format-v1"
    expected = load_file(ROOT / "tests/data/format-v1-logits.safetensors")
    model = load(folder, backend, mtp=True)
    assert len({module.format for module in model.modules() if hasattr(module, "format")}) == 7
    assert_close(model(expected["ids"]).logits, expected["logits"])
    index = shutil.copytree(folder, tmp_path / "newer") / "moezoo.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | dict(format_version=2)))
    with pytest.raises(moezoo.CheckpointError, match="format version 2.*upgrade"):
        load(tmp_path / "newer")


def test_the_narrow_formats_of_version_1_still_open():
    """The logits are those of the release that wrote the folder."""
    expected = load_file(ROOT / "tests/data/format-v1-narrow-logits.safetensors")
    model = load(ROOT / "tests/data/format-v1-narrow")
    assert {"int3", "int5", "int6"} <= {getattr(module, "format", None) for module in model.modules()}
    assert_close(model(expected["ids"]).logits, expected["logits"])


def test_a_model_that_could_not_be_loaded_again_is_not_saved(checkpoint, tmp_path):
    model = load(checkpoint("granitemoe"))
    model.model.layers[0].mlp.router = torch.nn.Linear(64, 8)
    with pytest.raises(ValueError, match="cannot save: model.layers.0.mlp.router"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("family", ["glm4_moe_lite", "glm5_next"])
def test_the_users_settings_and_tokenizer_are_kept(checkpoint, tmp_path, family):
    model = load(checkpoint(family), latent_norm_eps=0.5)
    model.config.get_text_config().pad_token_id = 7
    model.generation_config.max_new_tokens = 3
    tiny.add_tokenizer(tmp_path, chat_template="mine")
    model.save_pretrained(tmp_path)
    again = moezoo.from_pretrained(tmp_path, exact=True)
    assert (again.config.get_text_config().pad_token_id, again.generation_config.max_new_tokens) == (7, 3)
    assert torch.equal(again(prompt()).logits, model(prompt()).logits)
    assert (tmp_path / "chat_template.jinja").read_text() == "mine"


def test_a_draft_layer_that_cannot_be_read_is_carried(own_checkpoint, tmp_path):
    folder = own_checkpoint("glm4_moe", mtp=True)
    name = "model.layers.3.mlp.experts.0.up_proj.weight"
    tensors = tiny.read(folder) | {name: torch.arange(9, dtype=torch.int16)}
    with pytest.warns(UserWarning, match="draft layer is carried unchanged"):
        convert(tiny.store(folder, tensors), tmp_path / "out", Storage())
    carried = load_file(tmp_path / "out/moezoo-carried.safetensors")
    assert_close(carried, {name: tensor for name, tensor in tensors.items() if ".layers.3." in name}, 0)
    assert torch.equal(load(tmp_path / "out")(prompt()).logits, load(folder)(prompt()).logits)


def test_two_saves_at_once_leave_one_whole_model(checkpoint, tmp_path):
    models = [load(checkpoint("granitemoe", seed=seed), quantize=q) for seed, q in enumerate(["int8", "int4", None])]
    for model, count in zip(models, range(3), strict=True):
        model.generation_config.max_new_tokens = count + 1
    for attempt in range(10):
        folder = tmp_path / str(attempt)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda model, folder=folder: model.save_pretrained(folder), models))
        saved = load(folder)
        winner = models[saved.generation_config.max_new_tokens - 1]
        assert_close(saved.state_dict(), winner.state_dict(), 0)


@pytest.mark.parametrize("place", [-1, 70_000, 9])
def test_verify_finds_one_changed_byte(checkpoint, tmp_path, place):
    convert(checkpoint("glm4_moe"), tmp_path / "out", Storage("int8"))
    model = load(tmp_path / "out")
    assert moezoo.verify(tmp_path / "out", tokens=4).ok
    path = tmp_path / "out/moezoo-layer-0001.safetensors"
    data = bytearray(path.read_bytes())
    data[data.index(b'"pt"') + 1 if place == 9 else place] ^= 1
    path.unlink()
    path.write_bytes(data)
    for subject in (tmp_path / "out", model):
        with pytest.raises(moezoo.CheckpointError, match="layer-0001.safetensors has changed"):
            moezoo.verify(subject, tokens=4)
