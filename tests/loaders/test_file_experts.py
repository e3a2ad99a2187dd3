"""A GGUF file whose experts stay in it gives the bits that it gives in memory."""

import copy
import os
import random
import shutil

import llama_cpp_tools
import pytest
import torch
from gguf_files import rewrite
from helpers import FAMILIES, in_pieces, prompt

import moezoo
from moezoo.engine.model_state import model_digest
from moezoo.errors import CheckpointError
from moezoo.loaders import memory
from moezoo.loaders.gguf import file_experts
from moezoo.loaders.gguf.direct import DirectReader
from moezoo.loaders.gguf.file_experts import FileExperts, StoredExperts
from moezoo.loaders.load import Storage
from moezoo.loaders.opening import open_checkpoint

WITH_EXPERTS = [family for family in FAMILIES if family != "falcon_h1"]
IDS = prompt(1, 60)


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """quantised(family) -> a file whose gates, ups and downs have different types"""
    folder = tmp_path_factory.mktemp("files")

    def make(family):
        if not (path := folder / f"{family}.gguf").exists():
            llama_cpp_tools.stored(family, folder)
            types = dict(ffn_gate_exps="Q4_0", ffn_up_exps="BF16", ffn_down_exps="Q5_1", ffn_gate_up_exps="Q8_0")
            rewrite(folder / f"{family}-F32.gguf", path, lambda name: types.get(name.split(".")[-2], "F32"))
        return path

    return make


def sizes_of(path):
    """The bytes of the least cache, of all the experts, and of the rest."""
    stored = StoredExperts(*open_checkpoint(path).plan()[:2], Storage())
    return stored.least, stored.total, sum(map(Storage().private_bytes, stored.rest))


def streamed(path, share=0.0):
    least, total, _ = sizes_of(path)
    return moezoo.from_pretrained(path, expert_memory=(least + 1 + share * (total - least)) / 2**30)


def cache_of(model):
    return next(module.cache for module in model.modules() if isinstance(module, FileExperts))


@pytest.mark.parametrize("family", WITH_EXPERTS)
@pytest.mark.parametrize("share", [0, 0.7])
@torch.no_grad()
def test_the_logits_have_the_same_bits(quantised, family, share):
    pieces = [30, 1, 1, 1, 1, 1, 1, 4, 20]
    expected = in_pieces(moezoo.from_pretrained(quantised(family)), IDS, pieces)
    assert torch.equal(in_pieces(streamed(quantised(family), share), IDS, pieces), expected)


def test_a_file_that_does_not_fit_runs_and_says_so(quantised, monkeypatch, capsys):
    path = quantised("gpt_oss")
    options = dict(max_new_tokens=20, do_sample=False, eos_token_id=None)
    whole = moezoo.from_pretrained(path)
    assert "Memory holds" not in capsys.readouterr().err
    least, total, rest = sizes_of(path)
    for module in (memory, file_experts):
        monkeypatch.setattr(module, "available_memory", lambda: rest + int(0.9 * total))
    model = moezoo.from_pretrained(path)
    assert f"read from {path.name} as needed" in capsys.readouterr().err
    assert torch.equal(model.generate(IDS, **options), whole.generate(IDS, **options))
    assert model.replayer.guards.holds() and model.replayer.idle
    assert sum(part.nbytes for stack in cache_of(model).stacks for part in stack.parts.values()) <= 0.7 * total
    for module in (memory, file_experts):
        monkeypatch.setattr(module, "available_memory", lambda: rest + least - 1)
    with pytest.raises(MemoryError, match="the weights need"):
        moezoo.from_pretrained(path)


def test_the_most_used_experts_stay(quantised):
    cache = cache_of(streamed(quantised("granitemoe"), 0.5))
    rng = random.Random(0)
    for _ in range(60):
        for layer in range(len(cache.layers)):
            cache.fetch(layer, torch.tensor([[1, rng.randrange(2, cache.experts)]]).numpy())
    before = cache.reader.bytes_read
    for layer in range(len(cache.layers)):
        cache.fetch(layer, torch.tensor([[1]]).numpy())
    assert cache.reader.bytes_read == before > 0 and (cache.places < 0).any()


@torch.no_grad()
def test_a_failed_read_ends_its_pass_and_spoils_no_later_one(quantised, monkeypatch):
    model = streamed(quantised("granitemoe"))
    expected, read = model(IDS).logits, DirectReader.read
    for failing in (0, 5, 17):
        calls = iter(range(10**6))

        def flaky(reader, entry, calls=calls, failing=failing):
            if next(calls) == failing:
                raise CheckpointError("cannot read")
            return read(reader, entry)

        monkeypatch.setattr(DirectReader, "read", flaky)
        with pytest.raises(CheckpointError, match="cannot read"):
            model(IDS)
        assert torch.equal(model(IDS).logits, expected)


def test_what_it_cannot_do_is_refused(quantised, checkpoint, tmp_path):
    path = shutil.copy(quantised("granitemoe"), tmp_path / "copy.gguf")
    model = streamed(path)
    assert model_digest(model) == model_digest(streamed(path)) != model_digest(streamed(quantised("granitemoe")))
    with pytest.raises(ValueError, match="run `moezoo convert`"):
        model.save_pretrained(tmp_path / "saved")
    with pytest.raises(TypeError, match="convert it first"):
        copy.deepcopy(model)
    with pytest.raises(ValueError, match="no gradients"):
        model(inputs_embeds=torch.randn(1, 3, model.config.hidden_size, requires_grad=True))
    for name, options, message in [
        (path, dict(expert_memory=1e-9), "at least"),
        (path, dict(expert_memory="all"), "finite number"),
        (path, dict(expert_memory=1, backend="torch"), "on the CPU's kernels"),
        (checkpoint("granitemoe"), dict(expert_memory=1), "needs a GGUF file"),
    ]:
        with pytest.raises(ValueError, match=message):
            moezoo.from_pretrained(name, **options)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(CheckpointError, match="was changed"):
        model(IDS)
