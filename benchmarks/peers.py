"""What llama.cpp's and ik_llama.cpp's programs need."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from common import GRANITE, random_checkpoint
from torch import Tensor

import moezoo
from moezoo.loaders.config import read_config

SMALL_VOCABULARY = dict(vocab_size=49216, pad_token_id=0, eos_token_id=0, num_nextn_predict_layers=0)
CHECKED_TOKENS = 256
# Between the engines. Unrelated answers give about 1 with random weights, and several with trained ones.
MOST_DIVERGENCE = {"the same file": 0.1, "our format": 0.5}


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


def check_answers(binaries: Path, gguf: Path, ours: Any = None) -> None:
    """Exits unless ik_llama.cpp predicts as moezoo does on the same file, and as `ours`, which has our own format."""
    models = dict(zip(MOST_DIVERGENCE, (moezoo.from_pretrained(gguf), ours), strict=True))
    for repack in ([], ["-rtr"]):
        tokens, theirs = peer_predictions(binaries, gguf, repack)
        for name, model in models.items():
            if model is None:
                continue
            own = model(tokens[None]).logits[0, CHECKED_TOKENS // 2 : -1].log_softmax(-1)
            divergence = float((theirs.exp() * (theirs - own)).sum(-1).median())
            report = f"{gguf.stem}, {name}: the median KL divergence between the engines is {divergence:.2g}"
            if not divergence <= MOST_DIVERGENCE[name]:
                sys.exit(f"{report}, so one of them is wrong")
            print(report, file=sys.stderr)


def peer_predictions(binaries: Path, gguf: Path, options: list[str]) -> tuple[Tensor, Tensor]:
    """A text's tokens, and the log-probabilities [token, vocabulary] after each but the last of its second half."""
    with tempfile.TemporaryDirectory() as scratch:
        text, out = Path(scratch, "text"), Path(scratch, "predictions")
        text.write_text(" ".join(topics["exceptions"].split() + topics["naming"].split()))
        sizes = f"-c {CHECKED_TOKENS} -b {CHECKED_TOKENS} --chunks 1 -t {torch.get_num_threads()}".split()
        run(binaries / "llama-perplexity", "-m", gguf, "-f", text, *sizes, *options, "--kl-divergence-base", out)
        data = bytearray(out.read_bytes())
    # After a header and the tokens, each row has a float32 scale and offset, and then 16-bit codes.
    _, vocabulary, _, *tokens = np.frombuffer(data, np.int32, 3 + CHECKED_TOKENS, offset=8).tolist()
    rows = np.frombuffer(data, np.uint16, offset=20 + 4 * CHECKED_TOKENS).reshape(CHECKED_TOKENS // 2 - 1, -1)
    scales, offsets = np.split(rows[:, :4].copy().view(np.float32), 2, axis=1)
    return torch.tensor(tokens), torch.from_numpy(rows[:, 4 : 4 + vocabulary] * scales + offsets)


def run(*command: object) -> str:
    result = subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stdout[-2000:]}")
    return result.stdout
