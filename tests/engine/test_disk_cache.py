"""Prefixes on disk: whatever happens to the folder, a request gets the tokens of a cold run."""

import errno
import os
import random
import shutil
import stat
import threading
import time

import pytest
import torch
from driving import Driver, assert_as_cold
from helpers import FAMILIES, load, prompt

import moezoo
from moezoo.engine import cache_files
from moezoo.engine.cache_files import CacheFiles
from moezoo.engine.model_state import model_digest

IDS = prompt(length=1100)[0].tolist()


def ask(model, folder, ids=IDS, most_bytes=1 << 30, **fields):
    """As a server that starts, answers and stops."""
    driver = Driver(model, files=CacheFiles(folder, most_bytes))
    heard = driver.ask(ids, 6, **fields)
    driver.finish()
    driver.jobs.keep_unfinished()
    return heard


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize(("family", "mtp"), [(name, False) for name in FAMILIES] + [("glm_moe_dsa", True)])
def test_a_restart_goes_on_from_the_prompt_its_reply_or_a_part(checkpoint, tmp_path, family, mtp):
    model = load(checkpoint(family, mtp=True), mtp=True) if mtp else load(checkpoint(family))
    first = ask(model, tmp_path)
    again = ask(model, tmp_path)
    assert (first.cached, again.cached, again.logprobs) == (0, 1099, first.logprobs)
    later = ask(model, tmp_path, [*IDS, *first.tokens, 9, 9])
    other = ask(model, tmp_path, [*IDS[:700], 7, 7])
    assert (later.cached, other.cached) == (1105, 511)
    assert_as_cold(model, later)
    assert_as_cold(model, other)


@pytest.mark.parametrize("cache_dtype", ["auto", "int8"])
def test_a_rounded_cache_comes_back_bit_for_bit(checkpoint, tmp_path, cache_dtype):
    model = moezoo.from_pretrained(checkpoint("gpt_oss"), quantize="int8", cache_dtype=cache_dtype)
    first, again = ask(model, tmp_path), ask(model, tmp_path)
    assert (again.cached, again.logprobs) == (1099, first.logprobs)


def test_only_the_owner_can_read_the_files_and_a_turn_adds_only_its_own(checkpoint, tmp_path):
    model, folder = load(checkpoint("granitemoe")), tmp_path / "new/cache"
    first = ask(model, folder)
    assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
    before, inodes = size_of(folder), {path.stat().st_ino for path in folder.iterdir()}
    ask(model, folder, [*IDS, *first.tokens, 9])
    assert size_of(folder) < 1.2 * before and inodes < {path.stat().st_ino for path in folder.iterdir()}


def test_another_key_model_or_format_shares_nothing(checkpoint, tmp_path):
    folder = checkpoint("granitemoe")
    model = load(folder)
    ask(model, tmp_path, owner=1)
    assert [ask(model, tmp_path, owner=owner).cached for owner in (0, 2, 1)] == [0, 0, 1099]
    assert model_digest(load(shutil.copytree(folder, tmp_path / "copy"))) == model_digest(model)
    others = [
        load(folder, **own) for own in ({}, {}, dict(quantize="int8"), dict(cache_dtype="int8"), dict(exact=False))
    ]
    others[0].model.layers[1].self_attn.o_proj.weight[3, 5] += 1e-3
    others[1].model.layers[0].mlp.router.top_k -= 1
    assert len({model_digest(own) for own in (model, *others)}) == 6
    assert ask(others[0], tmp_path, owner=1).cached == 0


def test_an_adapter_and_its_scale_are_part_of_the_key(checkpoint):
    peft = pytest.importorskip("peft")
    digests = {model_digest(load(checkpoint("granitemoe")))}
    for alpha in (4, 8):
        torch.manual_seed(0)
        model = load(checkpoint("granitemoe"))
        peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj"]))
        digests.add(model_digest(model))
    assert len(digests) == 3


def flip(path, others):
    data = bytearray(path.read_bytes())
    data[random.Random(path.name).randrange(len(data))] ^= 4
    path.write_bytes(data)


DAMAGE = dict(
    flipped=flip,
    cut=lambda path, others: os.truncate(path, path.stat().st_size // 2),
    emptied=lambda path, others: path.write_bytes(b""),
    deleted=lambda path, others: path.unlink(),
    swapped=lambda path, others: path.write_bytes(others[0].read_bytes()),
    pipe=lambda path, others: (path.unlink(), os.mkfifo(path)),
)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_costs_a_prefill_and_is_written_again(checkpoint, tmp_path, damage):
    model = load(checkpoint("falcon_h1", num_hidden_layers=1))
    expected = ask(model, tmp_path).tokens
    for pattern, left in [("snapshot-1099-*", 1023), ("tokens-1023-*", 511), ("tokens-511-*", 0)]:
        (path,) = tmp_path.glob(pattern)
        DAMAGE[damage](path, sorted(set(tmp_path.glob(f"{pattern[:6]}*")) - {path}))
        heard = ask(model, tmp_path)
        assert (heard.cached, heard.tokens) == (left, expected)
    assert ask(model, tmp_path).cached == 1099


def test_another_users_file_is_not_read(checkpoint, tmp_path, monkeypatch):
    model = load(checkpoint("granitemoe"))
    ask(model, tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert ask(model, tmp_path).cached == 0


def test_the_limit_evicts_the_oldest_and_never_a_foreign_file(checkpoint, tmp_path):
    model = load(checkpoint("granitemoe"))
    ask(model, tmp_path)
    limit = int(2.2 * size_of(tmp_path))
    abandoned = tmp_path / f"tokens-511-{'0' * 64}.moezoo.abc.tmp"
    for path in (tmp_path / "notes.txt", abandoned):
        path.touch()
        os.utime(path, (0, 0))
    prompts = prompt(3, 1100, seed=1).tolist()
    for ids in (prompts[0], IDS, prompts[1], IDS, prompts[2]):
        ask(model, tmp_path, ids, limit)
        assert size_of(tmp_path) <= limit
    assert [ask(model, tmp_path, ids, limit).cached for ids in (IDS, prompts[0])] == [1099, 0]
    assert (tmp_path / "notes.txt").exists() and not abandoned.exists()
    assert [ask(model, tmp_path / "small", IDS, limit // 4).cached for _ in range(2)] == [0, 511]


def test_a_full_disk_is_logged_and_leaves_no_file(checkpoint, tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    model = load(checkpoint("granitemoe"))
    monkeypatch.setattr(cache_files, "_checksum", full)
    assert_as_cold(model, ask(model, tmp_path))
    assert "No space left" in caplog.text and not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_a_slow_disk_holds_up_no_request_and_stores_what_the_sequence_was(checkpoint, tmp_path, monkeypatch, family):
    """The second prompt takes over the first one's memory, and would overwrite its reply."""
    model = load(checkpoint(family))
    may_write, write = threading.Event(), CacheFiles.write
    monkeypatch.setattr(CacheFiles, "write", lambda *arguments: may_write.wait(60) and write(*arguments))
    driver = Driver(model, files=CacheFiles(tmp_path, 1 << 30))
    start = time.monotonic()
    first = driver.ask(IDS, 6)
    driver.finish()
    second = driver.ask([*IDS, *[7] * 9], 6)
    driver.finish()
    assert second.cached >= 1099 and time.monotonic() - start < 50
    may_write.set()
    driver.jobs.keep_unfinished()
    later = ask(model, tmp_path, [*IDS, *first.tokens, 9])
    assert later.cached == 1105
    assert_as_cold(model, later)


def test_what_memory_has_no_room_for_comes_from_the_disk(checkpoint, tmp_path):
    model = load(checkpoint("granitemoe"))
    driver = Driver(model, Driver(model).sizes.of(1110), files=CacheFiles(tmp_path, 1 << 30))
    for ids in (IDS, IDS[::-1], IDS):
        heard = driver.ask(ids, 6)
        driver.finish()
        driver.jobs.disk.flush()
    assert heard.cached == 1099
