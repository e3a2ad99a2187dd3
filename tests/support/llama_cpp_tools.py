"""Runs llama.cpp's own converter and quantiser, from the checkout that MOEZOO_LLAMA_CPP names.

As a program, it writes tests/data/gguf again: the small checkpoints below, as that converter gives them.
"""

import json
import lzma
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import tiny
import tokenizers
import transformers

STORED = Path(__file__).parents[1] / "data/gguf"
# The converter knows tokenizers by their hashes, so it is told this one's rule, and that it is byte-level BPE.
CONVERTER = """
import runpy, sys
source, rule, *arguments = sys.argv[1:]
sys.path[:0] = [source + "/gguf-py", source]
from conversion import base, deepseek, gemma
base.TextModel.get_vocab_base_pre = lambda *_: rule
gemma.Gemma4Model.set_vocab = deepseek.DeepseekV32Model.set_vocab = base.TextModel._set_vocab_gpt2
sys.argv = [source + "/convert_hf_to_gguf.py", *arguments]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
RULES = dict(deepseek="deepseek-v3", kimi="kimi-k2", qwen3_5="qwen35", qwen="qwen2")  # by the start of a model_type
SPECIALS = ["<|endoftext|>", "[gMASK]", "<|user|>", "<|assistant|>", "<|observation|>", "<|call|>"]
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("1", "2"), ("12", "3"), ("123", "4"), ("Ã", "©")]
SIZES = dict(vocab_size=288, hidden_size=32, intermediate_size=32, num_hidden_layers=2)
GLM = dict(moe_intermediate_size=32, n_routed_experts=4, n_group=2, topk_group=1, num_experts_per_tok=2)
LATENT = GLM | dict(num_attention_heads=2, num_key_value_heads=2, q_lora_rank=32, qk_nope_head_dim=32)
QWEN = dict(num_experts=4, moe_intermediate_size=32)
DELTA_NET = QWEN | dict(layer_types=["linear_attention", "full_attention"], linear_num_value_heads=4, mtp=True)
# What the converter cannot record has the value that its files imply. Each family's page lists those.
SMALL = {
    "granitemoe": dict(num_local_experts=4),
    "gpt_oss": dict(num_local_experts=4, swiglu_limit=7.0, mxfp4=True),
    "falcon_h1": dict(attention_in_multiplier=1.0),
    "glm4_moe": GLM | dict(mtp=True),
    "glm4_moe_lite": LATENT | dict(mtp=True),
    "glm_moe_dsa": LATENT | dict(num_hidden_layers=3, shared_indexers=True),
    "glm5_next": LATENT
    | dict(layer_types=["linear_attention", "indexed_attention"], mlp_layer_types=["dense", "sparse"])
    | dict(linear_num_heads=2),
    "mixtral": dict(num_local_experts=4),
    "qwen3_moe": QWEN | dict(mlp_only_layers=[]),
    "qwen3_next": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
    "gemma4": dict(vocab_size=270)  # the converter drops rows that have no token
    | dict(layer_types=["sliding_attention", "full_attention"], num_experts=4, moe_intermediate_size=32),
    "deepseek_v3": LATENT,
    "deepseek_v32": LATENT | dict(mtp=True),
    "deepseek_v4": dict(num_hidden_layers=3, moe_intermediate_size=32, n_routed_experts=4, q_lora_rank=32),
    "kimi_k25": LATENT,
    "minimax_m2": dict(num_local_experts=4, rotary_dim=12),
    "nemotron_h": GLM | dict(hybrid_override_pattern="ME*E", topk_group=1, n_group=1, mamba_num_heads=4, mtp=True),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"], num_local_experts=4, mamba_n_heads=4),
}


def checkout():
    if not os.environ.get("MOEZOO_LLAMA_CPP"):
        pytest.skip("not run: needs llama.cpp's source with its programs in build/bin, named by MOEZOO_LLAMA_CPP")
    return Path(os.environ["MOEZOO_LLAMA_CPP"])


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-3000:]


def program(name, *arguments):
    run(checkout() / "build/bin" / name, *arguments)


def convert(folder, out, *options):
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    rule = next((rule for start, rule in RULES.items() if model_type.startswith(start)), "glm4")
    with tempfile.TemporaryDirectory() as scratch:
        if model_type == "deepseek_v4":  # the converter reads only the published form
            folder = tiny.publish_deepseek_v4(folder, Path(scratch, folder.name))
        run(sys.executable, "-c", CONVERTER, checkout(), rule, folder, "--outfile", out, "--outtype", "f32", *options)
    return out


def small_checkpoint(family, folder):
    tiny.FAMILIES[family](folder, **(SIZES | SMALL[family]))
    fields = json.loads((folder / "config.json").read_text())
    if family == "glm5_next":  # the converter reads the published config's spelling
        text = fields["text_config"]
        linear = dict(num_heads=2, head_dim=16, short_conv_kernel_size=4, gate_lower_bound=text["linear_lower_bound"])
        spelt = dict(linear_attn_config=linear, mla_use_nope=True, first_k_dense_replace=1, num_nextn_predict_layers=0)
        tiny.edit_config(folder, text_config=text | spelt)
    if family == "granitemoehybrid":
        tiny.edit_config(folder, layer_types=SMALL[family]["layer_types"])
    if family == "kimi_k25":
        tiny.edit_config(folder, architectures=["KimiK25ForConditionalGeneration"])
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, MERGES))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(SPECIALS)
    core.add_tokens(["<think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIALS[0])
    tokenizer.chat_template = tiny.CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def stored(family, folder):
    path = folder / f"{family}-F32.gguf"
    path.write_bytes(lzma.decompress((STORED / f"{family}.gguf.xz").read_bytes()))
    return path


if __name__ == "__main__":
    STORED.mkdir(exist_ok=True)
    for family in sys.argv[1:] or SMALL:
        folder = small_checkpoint(family, Path(tempfile.mkdtemp(), family))
        data = convert(folder, folder / "out.gguf").read_bytes()
        (STORED / f"{family}.gguf.xz").write_bytes(lzma.compress(data))
        shutil.rmtree(folder.parent)
