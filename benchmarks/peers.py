"""What llama.cpp's and ik_llama.cpp's programs need."""

import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import transformers
from common import GRANITE, random_checkpoint

from moezoo.loaders.config import read_config

SMALL_VOCABULARY = dict(vocab_size=49216, pad_token_id=0, eos_token_id=0, num_nextn_predict_layers=0)


def convertible_checkpoint(folder: Path, shape: str, **overrides: Any) -> Path:
    """Random weights. The converter needs every field spelt out, and a tokenizer that it knows."""
    random_checkpoint(folder, shape, **overrides, **SMALL_VOCABULARY)
    _, config, fields = read_config(folder)
    architecture = re.sub("(Text)?Config", "ForCausalLM", type(config).__name__)
    spelt_out = dict(first_k_dense_replace=1) | config.to_dict() | fields | dict(architectures=[architecture])
    (folder / "config.json").write_text(json.dumps(spelt_out))
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokenizer.add_tokens(["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"], special_tokens=True)
    tokenizer.add_tokens([f"<|unused_{number}|>" for number in range(len(tokenizer), config.vocab_size)])
    tokenizer.save_pretrained(folder)
    return folder


def convert_to_gguf(converter: Path, source: Path, out: Path, kind: str) -> None:
    """Gemma's own vocabulary is of another kind than the stand-in's, so the converter is told to take it as it is."""
    program = f"""
import runpy, sys
sys.path[:0] = [{str(converter.parent / "gguf-py")!r}, {str(converter.parent)!r}]
from conversion import base, gemma
gemma.Gemma4Model.set_vocab = base.TextModel._set_vocab_gpt2
runpy.run_path({str(converter)!r}, run_name="__main__")
"""
    no_draft = ["--no-mtp"] * ("qwen3_5" in (source / "config.json").read_text())
    run(sys.executable, "-c", program, source, "--outfile", out, "--outtype", kind, *no_draft)


def run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout[-2000:]}")
    return result.stdout
