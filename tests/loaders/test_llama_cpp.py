"""Files made on the spot by llama.cpp's own tools. They need MOEZOO_LLAMA_CPP: see llama_cpp_tools.py."""

import gc
import json
import sys
from pydoc_data.topics import topics

import gguf
import llama_cpp_tools as tools
import pytest
import torch
import transformers
from gguf_files import TEXT
from helpers import FAMILIES, GRANITE, ROOT, assert_close, load_stock, prompt, python
from launching import run_ranks

import moezoo
from moezoo.loaders.gguf.header import read_set
from moezoo.loaders.gguf.tokenizer import build_tokenizer
from moezoo.loaders.hub import locate

pytestmark = pytest.mark.extended
QUESTION = "What is the capital of France? Answer in one word."


@pytest.mark.parametrize("family", FAMILIES)
def test_todays_converter_gives_the_logits_of_the_source(tmp_path, family):
    folder = tools.small_checkpoint(family, tmp_path / family)
    tools.convert(folder, tmp_path / "m.gguf", "--split-max-tensors", 20, "--no-tensor-first-split")
    epsilon = dict(latent_norm_eps=1e-6) if family in ("glm4_moe_lite", "glm_moe_dsa") else {}
    model = moezoo.from_pretrained(tmp_path, exact=True, **epsilon)
    assert_close(model(prompt()).logits, load_stock(folder)(prompt()).logits)


def test_ranks_share_the_heads_of_a_split_latent_projection(tmp_path, monkeypatch):
    monkeypatch.setitem(tools.SMALL, "glm4_moe_lite", tools.SMALL["glm4_moe_lite"] | dict(v_head_dim=32))
    source = tools.small_checkpoint("glm4_moe_lite", tmp_path / "source")
    path = tools.convert(source, tmp_path / "m.gguf", "--outtype", "q8_0")  # float halves would be joined
    for status, errors in run_ranks(2, ROOT / "tests/support/rank_worker.py", json.dumps([(str(path), {})]), tmp_path):
        assert status == 0, errors[-3000:]
    (rank,), alone = torch.load(tmp_path / "1.pt"), moezoo.from_pretrained(path, exact=True)
    assert_close(rank["logits"], alone(prompt(2, 20)).logits)
    name = "model.layers.0.self_attn.kv_b_proj.k_b.weight"
    assert 2 * rank["bytes"][name] == alone.state_dict()[name].nbytes


@pytest.mark.parametrize("rule", ["llama-bpe", "refact"])
def test_the_split_rules_give_llama_cpps_own_ids(rule):
    path = tools.checkout() / f"models/ggml-vocab-{rule}.gguf"
    tokenizer = build_tokenizer(read_set(path)[0])
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40 and [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    """granite(type) -> a file, alone in its folder"""
    folder = tmp_path_factory.getbasetemp() / "granite-gguf"
    folder.mkdir()
    converter = tools.checkout() / "convert_hf_to_gguf.py"
    whole, text, importance = folder / "BF16.gguf", folder / "text.txt", folder / "imatrix.gguf"
    tools.run(sys.executable, converter, locate(GRANITE, side_files=True), "--outfile", whole)
    text.write_text(topics["execmodel"] + topics["types"], encoding="utf-8")
    tools.program("llama-quantize", whole, folder / "quick.gguf", "Q8_0", 2)  # bfloat16 is slow on most CPUs
    tools.program("llama-imatrix", "-m", folder / "quick.gguf", "-f", text, "-o", importance, "--chunks", 4, "--no-ppl")

    def quantized(type):
        (folder / type).mkdir()
        options = ["--imatrix", importance] if type in ("Q2_K", "IQ3_S") else []  # or no engine gets sense from them
        tools.program("llama-quantize", *options, whole, folder / type / "model.gguf", type, 2)
        return folder / type / "model.gguf"

    return quantized


def stock_with_weights_of(path):
    """transformers' Granite, holding what the `gguf` package reads."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).requires_grad_(False)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def values(name):
        tensor = tensors[f"{name}.weight"]
        return torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))

    model.model.embed_tokens.weight.copy_(values("token_embd"))
    for index, block in enumerate(model.model.layers):
        attention, experts = block.self_attn, block.block_sparse_moe.experts
        for name in "qk":
            rows = values(f"blk.{index}.attn_{name}").view(-1, 32, 2, 1024).transpose(1, 2)
            getattr(attention, f"{name}_proj").weight.copy_(rows.reshape(-1, 1024))
        attention.v_proj.weight.copy_(values(f"blk.{index}.attn_v"))
        attention.o_proj.weight.copy_(values(f"blk.{index}.attn_output"))
        experts.gate_up_proj.copy_(torch.cat([values(f"blk.{index}.ffn_{half}_exps") for half in ("gate", "up")], 1))
        experts.down_proj.copy_(values(f"blk.{index}.ffn_down_exps"))
    return model


@pytest.mark.parametrize("type", ["Q8_0", "Q4_K_M", "Q5_K_M", "Q6_K", "Q2_K", "IQ4_XS", "IQ3_S"])
def test_granite_answers_from_its_file_alone(granite, type):
    path = granite(type)
    chat = ["--system", "You are a helpful assistant.", "--prompt", QUESTION]  # the default one has today's date
    result = python("-m", "moezoo", "generate", path, *chat, "--max-new-tokens", 24, "--json")
    ours, original = moezoo.load_tokenizer(path), transformers.AutoTokenizer.from_pretrained(GRANITE)
    text = f"<|start_of_role|>{TEXT} {QUESTION}<|end_of_text|>"
    assert ours.encode(text) == original.encode(text) and ours.chat_template == original.chat_template
    ids = torch.tensor([ours.encode(text)])
    model = moezoo.from_pretrained(path, exact=True)
    assert model.get_memory_footprint() < 1.05 * path.stat().st_size
    assert_close(model(ids).logits, stock_with_weights_of(path)(ids).logits, 1e-3)
    assert "Paris" in json.loads(result.stdout)["content"]
    path.unlink()
    gc.collect()
