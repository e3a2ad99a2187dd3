"""Finding, saving and converting a vision tower."""

import json
import shutil

import hub
import peft
import pytest
import seeing
import tiny
import torch
from helpers import ROOT, assert_close, load, load_stock, prompt, stock
from seeing import stored_gguf, two_images

import moezoo
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return seeing.checkpoint(tmp_path_factory)


@pytest.fixture(scope="module")
def expected(folder):
    with torch.no_grad():
        return stock(folder)(**two_images()).logits


@pytest.fixture
def gguf(tmp_path):
    return stored_gguf("seeing-F32", tmp_path / "gguf")


def tower_of(folder):
    return {name: tensor for name, tensor in tiny.read(folder).items() if ".visual." in name}


def check_sight(model, expected):
    assert_close(model(**two_images()).logits, expected)
    ours, theirs = (
        own([seeing.picture(3, 200)])["pixel_values"] for own in (model.vision.processor, seeing.processor())
    )
    assert (ours == theirs).all()


def test_a_folder_that_was_converted_before_there_was_a_tower_sees(expected):
    """`moezoo convert` of commit 7dd5a00 wrote it, from a bfloat16 copy of the same checkpoint."""
    check_sight(load(ROOT / "tests/data/format-v1-vision"), expected)


@pytest.mark.parametrize("source", ["safetensors", "gguf"])
def test_saving_and_converting_keep_the_tower_whole(folder, gguf, expected, tmp_path, source):
    stored_gguf("mmproj-seeing-F32", gguf.parent)
    source = gguf if source == "gguf" else folder
    convert(source, tmp_path / "converted", Storage())
    for number, path in enumerate([source, tmp_path / "converted"]):
        check_sight(model := load(path), expected)
        moezoo.load_tokenizer(path).save_pretrained(saved := tmp_path / str(number))
        model.save_pretrained(saved)
        assert_close(tower_of(saved), tower_of(folder), 0)
        check_sight(load(saved), expected)
    assert_close(load_stock(saved)(**two_images()).logits, expected)
    quantized = load(source, quantize="int8")
    quantized.save_pretrained(tmp_path / "int8")
    check_sight(load(tmp_path / "int8"), quantized(**two_images()).logits)


def test_the_best_mmproj_is_found_and_another_can_be_named(gguf, expected, tmp_path):
    narrow = stored_gguf("mmproj-seeing-Q8_0", gguf.parent)
    stored_gguf("mmproj-seeing-F32", gguf.parent)
    shutil.copy(narrow, gguf.with_name("mmproj-another-F16.gguf"))
    gguf.with_name("mmproj-damaged.gguf").write_bytes(b"GGUF")
    check_sight(moezoo.from_pretrained(gguf.parent, exact=True), expected)
    model = load(gguf, mmproj=narrow)
    logits = model(**two_images()).logits
    assert model.vision.tower.merger.proj.format == "int8"
    assert 0 < ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
    model.save_pretrained(tmp_path / "saved")
    check_sight(load(tmp_path / "saved"), logits)


def test_the_hub_gives_one_mmproj_and_the_processors_settings(folder, expected, tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    stored_gguf("seeing-F32", repository / "F32")
    for kind in ("F32", "Q8_0"):
        stored_gguf(f"mmproj-seeing-{kind}", repository).rename(repository / f"mmproj-{kind}.gguf")
    with hub.serving(repository, tmp_path / "cache", monkeypatch) as server:
        check_sight(moezoo.from_pretrained("owner/model:F32", exact=True), expected)
        assert server.downloaded == {"F32/seeing-F32.gguf", "mmproj-F32.gguf"}
    check_sight(moezoo.from_pretrained("owner/model:F32", exact=True, local_files_only=True), expected)
    with hub.serving(folder, tmp_path / "other", monkeypatch):
        check_sight(moezoo.from_pretrained("owner/model", exact=True), expected)


def check_blind(model, reason):
    assert model.generate(prompt(1, 4), max_new_tokens=1).shape == (1, 5)
    with pytest.raises(ValueError, match=f"cannot see images: .*{reason}"):
        model(**two_images())


def test_a_gguf_file_without_a_good_mmproj_reads_text(folder, gguf, tmp_path):
    check_blind(load(gguf), "no mmproj file beside it")
    with pytest.warns(UserWarning, match="will not see images"):
        convert(gguf, tmp_path / "converted", Storage())
    check_blind(load(tmp_path / "converted"), "has no vision tower")
    mmproj = stored_gguf("mmproj-seeing-F32", gguf.parent)
    data = mmproj.read_bytes()
    for damaged, reason in [
        (data[:-100], "truncated"),
        (data.replace(b"glm5v", b"glm4v"), "projector_type 'glm4v'"),
        (data.replace(b"v.post_ln", b"v.past_ln"), "v.post_ln.weight is missing"),
        (data.replace(b"swiglu_clamp", b"swiglu_clump"), "swiglu_clamp' is missing"),
    ]:
        mmproj.write_bytes(damaged)
        check_blind(load(gguf), reason)
        with pytest.raises(moezoo.CheckpointError, match=reason):
            load(gguf, mmproj=mmproj)
    with pytest.raises(ValueError, match="mmproj needs the GGUF file"):
        load(folder, mmproj=mmproj)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (dict(depth=3), "blocks.2.norm1.weight is missing"),
        (dict(depth=1), "belongs to no part of the vision tower"),
        (dict(depth=10**9), "depth must be a whole number"),
        (dict(patch_size=4), "patch_embed.proj.weight .* has shape"),
        (dict(hidden_act="gelu"), "hidden_act"),
        (dict(out_hidden_size=64), "out_hidden_size"),
    ],
)
def test_a_faulty_tower_is_named_when_an_image_comes(folder, tmp_path, fields, reason):
    own = shutil.copytree(folder, tmp_path / "own")
    vision = json.loads((own / "config.json").read_text())["vision_config"]
    check_blind(load(tiny.edit_config(own, vision_config=vision | fields)), reason)


def test_the_processors_settings_come_from_either_file_and_its_code_never_runs(folder, expected, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own")
    fields = json.loads((own / "preprocessor_config.json").read_text())
    (own / "preprocessor_config.json").write_text(json.dumps(fields | dict(patch_size=14)))
    check_blind(load(own), "has patch_size 14, but the tower has 2")
    (own / "code.py").write_text("raise SystemExit")
    named = dict(image_processor_type="Own", auto_map=dict(AutoImageProcessor="code.Own"))
    (own / "processor_config.json").write_text(json.dumps(dict(image_processor=fields | named)))
    check_sight(load(own), expected)


@pytest.mark.parametrize("trains_tower", [False, True])
def test_an_adapter_sees_unless_it_changes_the_tower(folder, tmp_path, trains_tower):
    theirs = peft.get_peft_model(load_stock(folder), peft.LoraConfig(r=2, target_modules=["o_proj", "qkv"]))
    for name, factor in theirs.named_parameters():
        if "lora_B" in name and (trains_tower or "visual" not in name):
            torch.nn.init.normal_(factor, std=0.1)
    theirs.save_pretrained(tmp_path, save_embedding_layers=False)
    if not trains_tower:
        return check_sight(load(tmp_path), theirs(**two_images()).logits)
    for adapted in (lambda: load(tmp_path), lambda: peft.PeftModel.from_pretrained(load(folder), tmp_path).model):
        with pytest.warns(UserWarning, match="also changes the vision tower"):
            check_blind(adapted(), "merge the adapter in transformers")


def test_an_adapter_trains_on_images(folder):
    model, given = peft.get_peft_model(load(folder), peft.LoraConfig(target_modules=["o_proj"])), two_images()
    model.train()(**given, labels=given["input_ids"]).loss.backward()
    gradients = [own.grad for name, own in model.named_parameters() if "lora_B" in name]
    assert len(gradients) == 2 and all(own.abs().max() > 0 for own in gradients)
