"""Only the files that a load needs are fetched, and only once their headers show that it will work."""

import json
import logging
import shutil

import gguf_files
import llama_cpp_tools
import pytest
import tiny
import torch
from gguf import GGUFValueType as Kind
from gguf_files import rewrite
from helpers import load_stock, prompt
from hub import serving
from quantized import quantized_pair

import moezoo
from moezoo import CheckpointError
from moezoo.loaders import memory
from moezoo.loaders.hub import find
from moezoo.loaders.summary import summarize

CONFIGS = {"config.json", "generation_config.json"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    with serving(tmp_path / "repository", tmp_path / "cache", monkeypatch) as served:
        yield served


def publish(hub, folder):
    shutil.copytree(folder, hub.folder, dirs_exist_ok=True)


def assert_same_model(name, path, **options):
    assert torch.equal(
        moezoo.from_pretrained(name, **options)(prompt()).logits, moezoo.from_pretrained(path)(prompt()).logits
    )


@pytest.mark.parametrize("has_ranges", [True, False])
def test_only_the_files_that_the_load_needs_are_fetched(hub, checkpoint, has_ranges):
    load_stock(checkpoint("glm4_moe")).save_pretrained(hub.folder, max_shard_size="300KB")
    needed = {path.name for path in hub.folder.iterdir()}
    for extra in ("original/model.safetensors", "pytorch_model.bin", "extra.safetensors", "tokenizer.json", "a.gguf"):
        (hub.folder / extra).parent.mkdir(exist_ok=True)
        (hub.folder / extra).write_text(extra)
    hub.has_ranges = has_ranges
    assert_same_model("owner/model", checkpoint("glm4_moe"))
    assert hub.downloaded == needed


def test_one_file_comes_before_a_stale_index(hub, checkpoint):
    publish(hub, checkpoint("glm4_moe"))
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=dict(a="gone.safetensors"))))
    assert_same_model("owner/model", checkpoint("glm4_moe"))
    assert_same_model("owner/model", checkpoint("glm4_moe"), local_files_only=True)


def test_the_original_subfolder_has_the_repositorys_end_tokens(hub, checkpoint):
    publish(hub, checkpoint("gpt_oss"))
    (hub.folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    shutil.copytree(checkpoint("gpt_oss"), hub.folder / "original", ignore=shutil.ignore_patterns("gen*", "tok*"))
    assert moezoo.from_pretrained("owner/model", subfolder="original").generation_config.eos_token_id == [5, 6]
    assert moezoo.load_tokenizer("owner/model", subfolder="original").chat_template == tiny.CHAT_TEMPLATE
    assert "model.safetensors" not in hub.downloaded


def in_four_bits(folder):
    name = "model.layers.0.mlp.up_proj.weight"
    tensors = tiny.read(folder) | {name: torch.zeros(3072, 1, dtype=torch.uint8), f"{name}.absmax": torch.ones(96)}
    tiny.store(folder, tensors, dict(quant_method="bitsandbytes"))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda folder: None, MemoryError, "moezoo convert"),
        (lambda folder: tiny.edit_config(folder, model_type="llama"), CheckpointError, "llama"),
        (lambda folder: tiny.edit_config(folder, hidden_size=32), CheckpointError, "config.json implies"),
        (in_four_bits, CheckpointError, "up_proj.weight has type torch.uint8.*bitsandbytes"),
    ],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, checkpoint, monkeypatch, change, error, message):
    publish(hub, checkpoint("glm4_moe"))
    change(hub.folder)
    monkeypatch.setattr(memory, "available_memory", lambda: 400_000)
    with pytest.raises(error, match=message):
        moezoo.from_pretrained("owner/model")
    assert hub.downloaded == CONFIGS


@pytest.mark.parametrize("source", ["gptq-int8", "fp8-fine", "compressed-int4"])
def test_the_estimate_from_the_headers_is_the_size_of_the_load(hub, checkpoint, tmp_path, source):
    folder, _ = quantized_pair(source, checkpoint("falcon_h1", mamba_n_heads=8, mamba_d_ssm=64), tmp_path)
    publish(hub, folder)
    estimate = summarize(find("owner/model"))["memory_bytes"]["as stored"]
    assert hub.downloaded == CONFIGS
    assert estimate == pytest.approx(moezoo.from_pretrained(folder).get_memory_footprint(), rel=0.05)


@pytest.fixture
def uploads(hub, tmp_path):
    whole = llama_cpp_tools.stored("granitemoe", tmp_path)
    (hub.folder / "Q8_0").mkdir()
    rewrite(whole, hub.folder / "Q8_0/model-Q8_0.gguf", lambda name: "Q8_0", split_max_tensors=10)
    for name, type in [("model-F16", "F16"), ("model-BF16", "BF16"), ("model.q4_0", "Q4_0"), ("mmproj-F16", "F16")]:
        rewrite(whole, hub.folder / f"{name}.gguf", lambda _, type=type: type)
    return hub


SPLITS = {f"Q8_0/model-Q8_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)}


@pytest.mark.parametrize(
    ("name", "options", "files"),
    [
        ("owner/model:F16", {}, {"model-F16.gguf"}),
        ("owner/model:Q4_0", {}, {"model.q4_0.gguf"}),
        ("owner/model:q8_0", {}, SPLITS),
        ("owner/model", dict(gguf_file="model-BF16.gguf"), {"model-BF16.gguf"}),
        ("owner/model", dict(gguf_file=max(SPLITS)), SPLITS),
    ],
)
def test_only_the_gguf_files_that_are_named_are_fetched(uploads, name, options, files):
    assert moezoo.load_tokenizer(name, **options).chat_template == tiny.CHAT_TEMPLATE
    assert not uploads.downloaded
    assert_same_model(name, uploads.folder / min(files), **options)
    assert uploads.downloaded == files
    assert_same_model(name, uploads.folder / min(files), local_files_only=True, **options)


@pytest.mark.parametrize("name", ["owner/model", "owner/model:F32"])
def test_a_repository_of_gguf_files_loads_with_no_warning(hub, caplog, monkeypatch, name):
    file = llama_cpp_tools.stored("granitemoe", hub.folder)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    with caplog.at_level(logging.WARNING, "huggingface_hub"):
        assert_same_model(name, file)
    assert not caplog.messages


@pytest.mark.parametrize("is_local", [True, False])
def test_files_that_are_no_model_are_never_chosen(hub, tmp_path, is_local):
    whole = llama_cpp_tools.stored("glm4_moe", tmp_path)
    keys, tensors = gguf_files.read(whole)
    model = gguf_files.write(hub.folder / "a-long-name-Q4_0-imatrix.gguf", keys, tensors)  # made with one
    draft_layer = {name: tensor for name, tensor in tensors.items() if not name.startswith(("blk.0.", "blk.1."))}
    for name, changed, own in [
        ("eagle3-a-Q8_0", {"general.architecture": "eagle3"}, tensors),
        ("a-fast-Q4_0", {"general.architecture": "dflash"}, tensors),
        ("a-vision-Q8_0", {"general.architecture": "clip"}, tensors),
        ("a-lora-Q4_0", {"general.type": "adapter"}, tensors),
        ("a-imatrix", {"general.type": "imatrix"}, tensors),
        ("a-MTP-Q4_0", {}, draft_layer),
    ]:
        changed = {key: (value, [Kind.STRING]) for key, value in changed.items()}
        gguf_files.write(hub.folder / f"{name}.gguf", keys | changed, own)
    (hub.folder / "._a-Q4_0.gguf").write_bytes(bytes(64))
    place = str(hub.folder) if is_local else "owner/model"
    for name in (place, f"{place}:Q4_0"):
        assert_same_model(name, model)
    with pytest.raises(CheckpointError, match="no GGUF file for 'Q8_0'"):
        moezoo.from_pretrained(f"{place}:Q8_0")
    assert hub.downloaded == (set() if is_local else {model.name})


def test_a_gguf_file_is_refused_before_it_is_fetched(uploads, tmp_path):
    whole = tmp_path / "granitemoe-F32.gguf"
    rewrite(whole, uploads.folder / "model-Q8_1.gguf", lambda name: "I8" if "ffn_down" in name else "F32")
    (uploads.folder / max(SPLITS)).unlink()
    for name, message in [
        ("owner/model:Q8_1", "ffn_down_exps.weight in model-Q8_1.gguf has type I8"),
        ("owner/model:Q8_0", "00003-of-00003.gguf"),
        ("owner/model:Q4_K_M", "no GGUF file for 'Q4_K_M'.*model-BF16.gguf"),
        ("owner/model", "several GGUF files"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            moezoo.from_pretrained(name)
    assert not uploads.downloaded
