"""What llama.cpp's and ik_llama.cpp's programs need."""

import json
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
    architecture = type(config).__name__.replace("Config", "ForCausalLM")
    spelt_out = dict(first_k_dense_replace=1) | config.to_dict() | fields | dict(architectures=[architecture])
    (folder / "config.json").write_text(json.dumps(spelt_out))
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    tokenizer.add_tokens(["<|endoftext|>", "<|user|>", "<|observation|>", "[gMASK]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout[-2000:]}")
    return result.stdout
