"""A GGUF file gives the model that it was made from."""

import copy
import itertools
import json
import pickle
import re
from unittest import mock

import gguf_files
import llama_cpp_tools
import numpy as np
import pytest
import regex
import tiny
import torch
from blocks import TYPES, dequantized, random_blocks
from gguf import GGUFValueType as Kind
from gguf_files import TEXT, rewrite
from helpers import EXACT_BACKENDS, FAMILIES, assert_close, in_pieces, load, load_stock, prompt
from typer.testing import CliRunner

import moezoo
import moezoo.layers
from moezoo.cli.commands import app
from moezoo.formats import Weight, native
from moezoo.loaders.convert import convert
from moezoo.loaders.gguf import tensors as gguf_tensors
from moezoo.loaders.gguf.header import read_set
from moezoo.loaders.gguf.tokenizer import build_tokenizer
from moezoo.loaders.load import Storage, load_item
from moezoo.loaders.opening import open_checkpoint
from moezoo.ops.dispatch import Kernels
from moezoo.parallel.placement import place

SIMPLE_TYPES = ["Q8_0", "Q4_0", "Q5_1", "F16", "IQ4_NL", "Q5_0", "Q4_1", "BF16", "MXFP4"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """small(family) -> its safetensors folder, and the file that llama.cpp's converter made of that"""
    folder = tmp_path_factory.mktemp("small")

    def make(family):
        if not (folder / family).exists():
            llama_cpp_tools.small_checkpoint(family, folder / family)
            llama_cpp_tools.stored(family, folder)
        return folder / family, folder / f"{family}-F32.gguf"

    return make


def exact(path, **options):
    return moezoo.from_pretrained(path, exact=True, **options)


def logits(model):
    return in_pieces(model, prompt(2, 20), [18, 1, 1])


def in_turn(types):
    turns = itertools.cycle(types)
    return lambda name: "F32" if "gate_inp" in name else next(turns)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_converters_file_gives_the_logits_of_its_source(small, family, tmp_path):
    folder, file = small(family)
    epsilon = dict(latent_norm_eps=1e-6) if family in ("glm4_moe_lite", "glm_moe_dsa") else {}
    model = exact(file, **epsilon)
    expected = load_stock(folder)(prompt(2, 20)).logits
    assert_close(logits(model), expected)
    assert_close(logits(pickle.loads(pickle.dumps(copy.deepcopy(model)))), expected)
    model.save_pretrained(tmp_path)
    assert_close(
        (exact if family in ("gpt_oss", "deepseek_v4") else load_stock)(tmp_path)(prompt(2, 20)).logits, expected
    )  # in MXFP4
    assert moezoo.load_tokenizer(tmp_path).encode(TEXT) == moezoo.load_tokenizer(file).encode(TEXT)
    if llama_cpp_tools.SMALL[family].get("mtp"):
        for source in (file, tmp_path):
            assert_close(exact(source, mtp=True).mtp.state_dict(), load(folder, mtp=True).mtp.state_dict(), 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_mix_of_types_equals_its_twin(small, family, tmp_path):
    file = rewrite(small(family)[1], tmp_path / "mixed.gguf", in_turn(SIMPLE_TYPES), tmp_path / "twin.gguf")
    expected = logits(exact(tmp_path / "twin.gguf"))
    mtp = llama_cpp_tools.SMALL[family].get("mtp")
    model = exact(file)
    model.save_pretrained(tmp_path / "saved")
    convert(file, tmp_path / "converted", Storage())
    others = [exact(tmp_path / name, mtp=mtp) for name in ("saved", "converted")]
    for other in (model, exact(file, backend="torch"), *others):
        assert_close(logits(other), expected)
    assert moezoo.load_tokenizer(tmp_path / "converted").chat_template == tiny.CHAT_TEMPLATE
    assert others[1].generation_config.eos_token_id == model.generation_config.eos_token_id
    assert moezoo.verify(file, tokens=12).ok
    if mtp:
        drafted = exact(file, mtp=True).generate(prompt(1, 6), max_new_tokens=8, use_mtp=True)
        assert torch.equal(drafted, model.generate(prompt(1, 6), max_new_tokens=8))


def test_the_halves_of_kv_b_proj_stay_packed_on_every_path(small, tmp_path):
    folder, whole = small("glm4_moe_lite")
    file = rewrite(whole, tmp_path / "q8.gguf", in_turn(["Q8_0"]), tmp_path / "twin.gguf")
    model, twin = exact(file), exact(tmp_path / "twin.gguf")
    projection = model.model.layers[0].self_attn.kv_b_proj
    assert (projection.k_b.format, projection.v_b.format) == ("int8", "int8")
    with mock.patch("moezoo.ops.latent_attention.expanding_pays", lambda *_: True):
        assert_close(model(prompt(1, 200)).logits, twin(prompt(1, 200)).logits)
    seen = []
    for own in (model, twin):
        own.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda _, __, out: seen.append(out))
        seen.append(own(prompt()).logits)
    assert_close(seen[:2], seen[2:])
    assert moezoo.verify(file, reference=folder, tokens=12).ok
    projection.k_b.scales.mul_(1.3)
    assert not moezoo.verify(model, reference=folder, tokens=12).ok


@pytest.fixture(scope="module")
def wide(small, tmp_path_factory):
    """Granite with rows of whole blocks of 256, and each type in some matrix. Returns it and its twin."""
    folder = tmp_path_factory.mktemp("wide")
    keys, tensors = gguf_files.read(small("granitemoe")[1])
    for name, value in {"embedding_length": 256, "feed_forward_length": 768, "block_count": 3}.items():
        keys[f"granitemoe.{name}"] = value, [Kind.UINT32]
    rng = np.random.default_rng(0)
    tensors |= {name.replace("blk.1", "blk.2"): tensor for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        shape = [size * 8 if size in (16, 32) else size for size in tensor.shape]
        if "_exps" in name:
            shape[2 if "down" in name else 1] = 768
        tensors[name] = rng.normal(size=shape).astype(np.float32) * (shape[-1] ** -0.5 if len(shape) > 1 else 1)
    source = gguf_files.write(folder / "source.gguf", keys, tensors)
    turns = in_turn(reversed(TYPES))
    return rewrite(
        source,
        folder / "a.gguf",
        lambda name: turns(name) if re.search(r"(_[qkv]|put|exps|embd)\.w", name) else "F32",
        folder / "twin.gguf",
    ), folder / "twin.gguf"


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_every_type_in_one_model(wide, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(gguf_tensors, "BAND_BYTES", 1)
    model = exact(wide[0], backend=backend)
    assert {blocks.format for blocks in TYPES.values()} <= {getattr(part, "format", 0) for part in model.modules()}
    assert model.get_memory_footprint() < 1.04 * wide[0].stat().st_size
    assert_close(logits(model), logits(exact(wide[1])))
    model.save_pretrained(tmp_path)
    assert_close(exact(tmp_path).state_dict(), model.state_dict(), 0)


def test_ranks_cut_blocks_of_256_anywhere(wide, tmp_path):
    convert(wide[0], tmp_path / "converted", Storage())
    x, whole = torch.randn(1, 5, 256), exact(wide[0])
    for path in (wide[0], tmp_path / "converted"):
        shares = []
        for rank in range(5):
            network, items, _ = open_checkpoint(path).plan()
            for item in place(network, items, Storage(), {}, rank, 5):
                load_item(item, Storage(), torch.device("cpu"))
            assert (
                network.model.layers[0].mlp.experts.down_proj.format
                == whole.model.layers[0].mlp.experts.down_proj.format
            )
            shares.append(torch.stack([block.mlp(x) for block in network.model.layers]))
        assert_close(sum(shares), torch.stack([block.mlp(x) for block in whole.model.layers]))
    assert_close(logits(exact(wide[0], gpu_experts=2)), logits(whole))


def test_quantize_narrows_what_is_wider_and_keeps_the_rest(wide):
    before, after = (exact(wide[0], quantize=quantize) for quantize in (None, "int4+int4"))
    for (name, old), new in zip(before.named_modules(), after.modules(), strict=True):
        if getattr(old, "quantizable", False):
            narrowed = "int4" if re.search("[568]|affine4", old.format) else old.format
            assert new.format == (old.format if name.endswith("v_proj") else narrowed)
            values = old.stored.dequantize()
            assert (new.stored.dequantize() - values).norm() < 0.12 * values.norm()


@pytest.mark.parametrize("name", TYPES)
def test_repacking_keeps_every_value_with_or_without_the_kernels(name, monkeypatch):
    data = random_blocks(np.random.default_rng(0), name, 3, 37, 512)
    repacking, weights = TYPES[name].repacking, []
    for ops in (native.packing_ops(), None):
        monkeypatch.setattr(native, "packing_ops", lambda ops=ops: ops)
        weights.append(repacking.empty((3, 37, 512)))
        repacking.fill(torch.from_numpy(data), weights[-1])
    assert_close(weights[0].parts, weights[1].parts, 0)
    assert np.array_equal(weights[0].dequantize(), dequantized(name, data))


def without(table, pattern):
    return {name: value for name, value in table.items() if not re.search(pattern, name)}


def test_ordinary_variants_of_a_file(small, tmp_path):
    file = small("glm_moe_dsa")[1]
    keys, tensors = gguf_files.read(file)
    expected = logits(exact(file))
    fused = without(tensors, "ffn_(gate|up)_exps")
    for layer in (1, 2):
        pair = [tensors[f"blk.{layer}.ffn_{half}_exps.weight"] for half in ("gate", "up")]
        fused[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(pair, 1)
    copied = {name.replace("blk.0", "blk.1"): tensor for name, tensor in tensors.items() if "blk.0.indexer" in name}
    counted = {"glm-dsa.block_count": (4, [Kind.UINT32]), "glm-dsa.nextn_predict_layers": (1, [Kind.UINT32])}
    for name, own_keys, own_tensors in [
        ("fused.gguf", keys, fused),
        ("copied indexers.GGUF", keys, tensors | copied),
        ("sha256-0123", keys | {"general.alignment": (4096, [Kind.UINT32])}, tensors),
        ("counted draft layer.gguf", without(keys, "gating_func") | counted, tensors),
    ]:
        assert torch.equal(logits(exact(gguf_files.write(tmp_path / name, own_keys, own_tensors))), expected), name
    (tmp_path / "set").mkdir()
    gguf_files.write(tmp_path / "set/m-F32.gguf", keys, tensors, split_max_tensors=40, small_first_shard=True)
    first, *_, last = sorted((tmp_path / "set").iterdir())
    first.write_bytes(first.read_bytes().rstrip(b"\0") + bytes(3))  # it may end before its padding
    for name in (first, last, tmp_path / "set", f"{tmp_path}:F32"):
        assert torch.equal(logits(exact(name)), expected)


def test_the_tokenizer_its_template_and_the_ends_of_a_turn(small):
    folder, file = small("glm4_moe")
    ours, original = moezoo.load_tokenizer(file), moezoo.load_tokenizer(folder)
    text = "[gMASK]<|user|>the café<think> the 123 🙂"
    assert ours.encode(text) == original.encode(text) and ours.decode(ours.encode(TEXT)) == TEXT
    assert ours.decode(ours.encode(text), skip_special_tokens=True) == "the café<think> the 123 🙂"
    assert ours.tokenize("1234") == ["123", "4"] and len(ours) == len(original)
    assert ours.apply_chat_template([dict(role="user", content="hi")], tokenize=False) == "<|user|>hi"
    for family, ends in [("glm4_moe", "<|endoftext|> <|user|> <|observation|>"), ("gpt_oss", "<|endoftext|> <|call|>")]:
        assert exact(small(family)[1]).generation_config.eos_token_id == ours.convert_tokens_to_ids(ends.split())


def test_gpt_osss_words_are_those_of_tiktoken(small, tmp_path):
    from tiktoken_ext import openai_public

    with mock.patch.object(openai_public, "load_tiktoken_bpe", lambda *_, **__: {}):
        pattern = openai_public.o200k_base()["pat_str"]
    keys, tensors = gguf_files.read(small("gpt_oss")[1])
    keys |= {"tokenizer.ggml.pre": ("gpt-4o", [Kind.STRING]), "tokenizer.ggml.add_bos_token": (True, [Kind.BOOL])}
    keys["tokenizer.ggml.bos_token_id"] = 264, [Kind.UINT32]
    tokenizer = moezoo.load_tokenizer(gguf_files.write(tmp_path / "a.gguf", keys, tensors))
    words = tokenizer.backend_tokenizer.pre_tokenizer.pre_tokenize_str(TEXT)
    assert [TEXT[start:end] for _, (start, end) in words] == regex.findall(pattern, TEXT)
    assert tokenizer.encode("")[0] == 264


def test_the_commands_need_no_other_file(small, tmp_path):
    file = rewrite(small("granitemoe")[1], tmp_path / "model-Q8_0.gguf", in_turn(["Q8_0"]))

    def command(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0
        return result.stdout

    ask = "--prompt", "the 123", "--max-new-tokens", 5
    reply = command("generate", file, *ask)
    command("convert", tmp_path, tmp_path / "out", "--gguf-file", file.name)
    assert reply.strip() and command("generate", tmp_path / "out", *ask) == reply
    assert json.loads(command("inspect", file, "--json"))["stored_formats"].keys() == {"int8", "float32"}
    assert json.loads(command("verify", file, "--json"))["ok"]


@pytest.mark.parametrize(("architecture", "pieces"), [("granitemoe", ["a", "Ġ", "Ġ9"]), ("refact", ["a", "ĠĠ", "9"])])
def test_granite_keeps_its_own_split_rule(small, architecture, pieces):
    keys = read_set(small("granitemoe")[1])[0] | {"tokenizer.ggml.pre": "refact", "general.architecture": architecture}
    split = build_tokenizer(keys).backend_tokenizer.pre_tokenizer.pre_tokenize_str("a  9")
    assert [piece for piece, _ in split] == pieces


@pytest.mark.parametrize("run", [128, 8])
@pytest.mark.parametrize("type", ["Q8_0", "Q5_1", "Q4_K", "Q6_K", "Q2_K", "IQ4_XS", "IQ2_XXS", "IQ3_S", "MXFP4"])
def test_a_matrix_with_reordered_inputs_keeps_its_values(tmp_path, type, run):
    """Qwen3.5's heads are half of a K-quant's block."""
    data = random_blocks(np.random.default_rng(0), type, 40, 512)
    keys = {"general.architecture": ("any", [Kind.STRING])}
    gguf_files.write(tmp_path / "m.gguf", keys, {"w": (data.reshape(40, -1), gguf_files.Type[type])})
    columns = torch.arange(512).view(2, -1, run).transpose(0, 1).flatten()
    stored = gguf_tensors.with_columns(gguf_tensors.matrix(read_set(tmp_path / "m.gguf")[1]["w"]), columns)
    matrix = stored.read(None, slice(0, 40))
    layer = moezoo.layers.Linear(512, 40)
    layer.store(matrix.pack() if run == 128 else Weight.of(matrix.contiguous()))
    assert layer.format == stored.format and (layer.format == "float32") == (run == 8)
    layer.kernels = Kernels(exact=True)
    expected = torch.from_numpy(dequantized(type, data))[:, columns]
    with torch.no_grad():
        assert_close(layer(torch.eye(512)).T, expected, 1e-6 * float(expected.abs().max()))
