"""A damaged or foreign GGUF file gives a CheckpointError that names the cause, quickly."""

import json
import struct

import gguf
import gguf_files
import llama_cpp_tools
import numpy as np
import pytest
from gguf import GGUFValueType as Kind
from helpers import python

import moezoo
from moezoo import CheckpointError


@pytest.fixture
def file(tmp_path):
    return llama_cpp_tools.stored("glm4_moe_lite", tmp_path)


def patched(data, place, code, value):
    return data[:place] + struct.pack(code, value) + data[place + struct.calcsize(code) :]


def after(data, text):
    return data.index(text.encode()) + len(text)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: b"", "is not a GGUF file"),
        (lambda d: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda d: d[:1000], "header runs past its end"),
        (lambda d: d[:-100], "is truncated: .*weight ends at byte"),
        (lambda d: patched(d, 4, ">I", 3), "little-endian"),
        (lambda d: patched(d, 8, "<Q", 2**60), "tensors, and the limit is 65,536"),
        (lambda d: patched(d, 16, "<Q", 2**60), "keys, and the limit is 4,096"),
        (lambda d: patched(d, 24, "<Q", 2**60), "header runs past its end"),
        (lambda d: patched(d, after(d, "ggml.tokens") + 8, "<Q", 2**40), "items in an array"),
        (lambda d: patched(d, after(d, "block_count") + 4, "<I", 2**31), "layers, and a model may have 1 to 1,024"),
        (lambda d: patched(d, after(d, "expert_count") + 4, "<I", 2**31), "n_routed_experts must be"),
        (lambda d: patched(d, after(d, "embedding_length") + 4, "<I", 64), "token_embd.weight .* keys imply"),
        (lambda d: patched(d, after(d, "token_embd.weight") + 20, "<I", 35), "type TQ2_0, which moezoo does not"),
        (lambda d: patched(d, after(d, "token_embd.weight") + 20, "<I", 144), "one of ik_llama.cpp's own"),
        (lambda d: patched(d, after(d, "token_embd.weight") + 20, "<I", 1), "does not start where"),
        (lambda d: patched(d, after(d, "token_embd.weight") + 20, "<I", 12), "impossible shape"),
        (lambda d: d.replace(b"deepseek2", b"starcoder"), "architecture 'starcoder'; moezoo runs .*granitemoe"),
        (lambda d: d.replace(b"q_lora_rank", b"q_lora_rang"), "deepseek2.attention.q_lora_rank' is missing"),
        (lambda d: d.replace(b"blk.1.attn_norm", b"blk.1.attn_nurm"), "blk.1.attn_norm.weight is missing"),
        (lambda d: d.replace(b"nextn.eh_proj", b"nextn.he_proj"), "blk.2.* belongs to no part"),
    ],
)
def test_the_cause_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        moezoo.from_pretrained(file)


def test_a_split_set_must_be_whole(file, tmp_path):
    gguf_files.write(tmp_path / "m.gguf", *gguf_files.read(file), split_max_tensors=25)
    first, second, third = sorted(tmp_path.glob("m-*"))
    with pytest.raises(CheckpointError, match="under their own names"):
        moezoo.from_pretrained(first.rename(tmp_path / "renamed.gguf"))
    (tmp_path / "renamed.gguf").rename(first)
    second.unlink()
    with pytest.raises(CheckpointError, match=f"{second.name} is missing"):
        moezoo.from_pretrained(first)
    second.write_bytes(third.read_bytes())
    with pytest.raises(CheckpointError, match=f"{second.name} is not the part"):
        moezoo.from_pretrained(first)


@pytest.mark.parametrize(("type", "place", "byte"), [("Q8_0", 1, 0x7C), ("Q4_1", 3, 0xFE), ("MXFP4", 0, 0xFF)])
def test_a_scale_that_is_no_number_is_refused(file, type, place, byte):
    keys, tensors = gguf_files.read(file)
    data = gguf.quants.quantize(tensors["output.weight"], gguf.GGMLQuantizationType[type])
    data[-1, place] = byte
    gguf_files.write(file, keys, tensors | {"output.weight": (data, gguf.GGMLQuantizationType[type])})
    with pytest.raises(CheckpointError, match="output.weight holds a scale"):
        moezoo.from_pretrained(file)


def test_an_unknown_tokenizer_stops_only_text(tmp_path):
    file = llama_cpp_tools.stored("falcon_h1", tmp_path)
    keys, tensors = gguf_files.read(file)
    gguf_files.write(file, keys | {"tokenizer.ggml.pre": ("tekken", [Kind.STRING])}, tensors)
    moezoo.from_pretrained(file).save_pretrained(tmp_path / "saved")
    with pytest.raises(CheckpointError, match="rule 'tekken'; moezoo knows"):
        moezoo.load_tokenizer(file)
    gguf_files.write(file, keys, tensors | {"blk.0.ssm_a": np.abs(tensors["blk.0.ssm_a"])})
    with pytest.raises(CheckpointError, match="ssm_a must be -exp"):
        moezoo.from_pretrained(file)


FUZZ = """
import collections, json, random, resource, signal, struct, sys
from pathlib import Path
import gguf, torch, moezoo

outcomes = collections.Counter()
moezoo.from_pretrained(sys.argv[2])
held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + (1 << 30),) * 2)
for path in map(Path, sys.argv[2:]):
    rng, clean, reader = random.Random(path.name), path.read_bytes(), gguf.GGUFReader(path)
    start = reader.data.ctypes.data
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:9])]
    parts = [part for field in fields for part in field.parts[:7] if part.nbytes in (1, 4, 8)]
    places = [(part.ctypes.data - start, part.nbytes) for part in parts]
    for round in range(int(sys.argv[1])):
        data, (place, size), choice = bytearray(clean), rng.choice(places), rng.random()
        if choice < 0.1:
            del data[rng.randrange(reader.data_offset + 99) :]
        elif choice < 0.35:
            data[rng.randrange(reader.data_offset)] = rng.randrange(256)
        else:
            value = rng.choice([0, 1, 2, 3, 6, 7, 8, 9, 12, 30, 999, 1 << 14, 1 << 22, 0x7FC00000, 1 << 62, -1])
            data[place : place + size] = (value % (1 << 8 * size)).to_bytes(size, "little")
        (own := path.with_name("fuzzed.gguf")).write_bytes(data)
        print(path.name, round, file=sys.stderr)
        signal.alarm(20)
        try:
            moezoo.from_pretrained(own)(torch.tensor([[1, 2, 3]]))
            moezoo.load_tokenizer(own)("the 123")
            outcomes["loaded"] += 1
        except moezoo.CheckpointError:
            outcomes["refused"] += 1
print(json.dumps(outcomes))
"""


@pytest.mark.parametrize("rounds", [60, pytest.param(1000, marks=pytest.mark.extended)])
@pytest.mark.extended
def test_fuzzed_headers_load_or_are_refused_within_a_cap_on_memory_and_time(tmp_path, rounds):
    files = [llama_cpp_tools.stored(family, tmp_path) for family in llama_cpp_tools.SMALL]
    result = python("-c", FUZZ, rounds, *files, env=dict(TQDM_DISABLE="1", RAYON_NUM_THREADS="1"))
    assert result.returncode == 0, result.stderr[-2500:]
    assert min(json.loads(result.stdout)[outcome] for outcome in ("loaded", "refused")) > rounds / 4


def test_a_file_that_uses_none_of_its_experts_is_refused(tmp_path):
    keys, tensors = gguf_files.read(llama_cpp_tools.stored("granitemoehybrid", tmp_path))
    name = next(name for name in keys if name.endswith(".expert_used_count"))
    file = gguf_files.write(tmp_path / "none.gguf", keys | {name: (0, keys[name][1])}, tensors)
    with pytest.raises(CheckpointError, match="cannot choose 0 of"):
        moezoo.from_pretrained(file)
