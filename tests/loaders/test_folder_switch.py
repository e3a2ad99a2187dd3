"""A folder holds one whole model at every moment of a save, and a loaded model outlives its files."""

import copy
import errno
import fcntl
import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import hub
import numpy as np
import peft
import pytest
import tiny
import torch
from adapters import adapt
from helpers import assert_close, load, load_stock, prompt, quick_for
from safetensors import safe_open
from safetensors.torch import save_file

import moezoo
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage

CHANGES = {"os.rename", "os.remove", "os.link", "os.symlink", "os.mkdir", "os.rmdir"}  # Python's audit events
KINDS = ["float", "packed", "adapter"]


def described(model, template=None):
    with torch.no_grad():
        logits = model(prompt(1, 4)).logits
    return logits.flatten().tolist(), model.generation_config.max_new_tokens, template


def read(folder):
    """As a user opens it: the weights, the config, the generation settings and the tokenizer."""
    return described(moezoo.from_pretrained(folder, exact=True), moezoo.load_tokenizer(folder).chat_template)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """kind -> a folder with the old model, the new model, and what a reader gets from each. No file is alike."""
    made = {}

    def make(kind):
        root = tmp_path_factory.mktemp(kind)
        models = []
        for seed in range(2):
            source = tiny.granitemoe(root / str(seed), seed=seed, num_hidden_layers=1, num_experts_per_tok=2 + seed)
            tiny.add_tokenizer(source, chat_template=f"template {seed}")
            model = load(source, quantize="int8" if kind == "packed" else None)
            if kind == "adapter":
                model = adapt(model, ["q_proj", "up_proj"], seed, lora_alpha=4 + 4 * seed)
            else:
                model.generation_config.max_new_tokens = seed + 1
            models.append(model)
        models[0].save_pretrained(root / "old", **(dict(max_shard_size="200KB") if kind == "float" else {}))
        (root / "old/notes.txt").write_text("mine")
        return root / "old", models[1], [described(model, f"template {seed}") for seed, model in enumerate(models)]

    return lambda kind: made.get(kind) or made.setdefault(kind, make(kind))


def without_links_or_locks(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    for owner, name in ((os, "link"), (os, "symlink"), (fcntl, "flock")):
        monkeypatch.setattr(owner, name, refuse)


def fork(work, at_change):
    """Runs `work` in a child, which calls `at_change(number)` before each change to a file or folder."""
    if child := os.fork():
        return child
    status = 1
    try:
        torch.set_num_threads(1)
        numbers = itertools.count()

        def audit(event, arguments):
            if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                at_change(next(numbers))

        os.fsync = lambda _: None  # a kill loses no written page
        sys.addaudithook(audit)
        work()
        status = 0
    except OSError as error:
        status = error.errno
    finally:
        os._exit(status)


def kill(stop):
    return lambda number: number == stop and os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(stop):
    """From then on every change fails, those that would clean up too."""

    def fail(number):
        if number >= stop:
            raise OSError(errno.ENOSPC, "No space left on device")

    return fail


def assert_tidy(folder):
    assert (folder / "notes.txt").read_text() == "mine"
    assert [path for path in folder.iterdir() if path.is_symlink() or path.name.startswith(".")] == []


def in_transformers(folder):
    if not (folder / "adapter_config.json").exists():
        return load_stock(folder)
    base = load_stock(json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"])
    return peft.PeftModel.from_pretrained(base, folder)


@pytest.mark.parametrize(
    ("kind", "fault", "has_links"),
    [
        pytest.param(
            *case,
            marks=[] if case[1:] == (kill, True) and case[0] != "packed" else pytest.mark.extended,
        )
        for case in itertools.product(KINDS, [kill, fill_disk], [True, False])
    ],
)
def test_a_save_that_stops_at_any_file_operation_leaves_one_whole_model(
    pair, tmp_path, monkeypatch, kind, fault, has_links
):
    old, model, expected = pair(kind)
    if not has_links:
        without_links_or_locks(monkeypatch)
    found = []
    for stop in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(stop))
        status = os.waitpid(fork(lambda folder=folder: model.save_pretrained(folder), fault(stop)), 0)[1]
        assert os.waitstatus_to_exitcode(status) in (0, -signal.SIGKILL, errno.ENOSPC)
        found.append(expected.index(read(folder)))
        if status == 0:
            break
    assert found == sorted(found) and set(found) == {0, 1}
    for stop in (found.index(1) - 1, found.index(1)):  # on either side of the switch
        folder = tmp_path / str(stop)
        if kind != "packed":
            assert_close(described(in_transformers(folder))[0], expected[found[stop]][0])
        model.save_pretrained(folder)
        assert read(folder) == expected[1]
        assert_tidy(folder)


@pytest.mark.parametrize(
    ("kind", "has_links"),
    [
        pytest.param(*case, marks=[] if case == ("packed", False) else pytest.mark.extended)
        for case in itertools.product(KINDS, [True, False])
    ],
)
def test_a_reader_beside_a_save_gets_one_whole_model_at_every_file_operation(
    pair, tmp_path, monkeypatch, kind, has_links
):
    old, model, expected = pair(kind)
    folder = shutil.copytree(old, tmp_path / "model")
    if not has_links:
        without_links_or_locks(monkeypatch)
    child = fork(lambda: model.save_pretrained(folder), lambda _: os.kill(os.getpid(), signal.SIGSTOP))
    found = []
    try:
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            found.append(expected.index(read(folder)))
            if has_links and kind != "packed":
                assert_close(described(in_transformers(folder))[0], expected[found[-1]][0])
            os.kill(child, signal.SIGCONT)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    assert status == 0 and found == sorted(found) and set(found) == {0, 1}
    assert_tidy(folder)


@pytest.mark.parametrize("kind", quick_for("packed", "adapter", among=KINDS))
def test_a_load_that_straddles_a_save_gets_one_whole_model(pair, tmp_path, monkeypatch, kind):
    """A whole save happens just before the load opens its first file, then before its second, and so on."""
    old, model, expected = pair(kind)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    open_file = Path.open
    for stop in itertools.count():
        folder = shutil.copytree(old, tmp_path / str(stop))
        opened = []

        def opening(path, *arguments, folder=folder, opened=opened, stop=stop, **options):
            if path.parent == folder:
                opened.append(path)
                if len(opened) == stop + 1:
                    model.save_pretrained(folder)
            return open_file(path, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", opening)
            assert described(moezoo.from_pretrained(folder, exact=True))[:2] in [whole[:2] for whole in expected]
        if len(opened) <= stop:
            break
    assert stop > 2


@pytest.mark.extended
@pytest.mark.parametrize("has_links", [True, False])
def test_loads_get_whole_models_from_a_folder_that_is_saved_to_without_pause(pair, tmp_path, monkeypatch, has_links):
    old, model, expected = pair("float")
    folder = shutil.copytree(old, tmp_path / "model")
    models = [load(old), model]
    if not has_links:
        monkeypatch.setattr(os, "link", Mock(side_effect=PermissionError))
    child = fork(lambda: [each.save_pretrained(folder) for each in itertools.cycle(models)], lambda _: None)
    try:
        found = [described(moezoo.from_pretrained(folder, exact=True))[:2] for _ in range(100)]
    finally:
        os.kill(child, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(child, 0)[1])
    assert {[whole[:2] for whole in expected].index(one) for one in found} == {0, 1}


@pytest.mark.parametrize("kind", KINDS)
def test_all_is_on_disk_before_the_switch_and_when_the_save_returns(pair, tmp_path, monkeypatch, kind):
    old, model, _ = pair(kind)
    folder = shutil.copytree(old, tmp_path / "model")
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda a, b: (events.append(Path(a).is_dir() or Path(b).parent), replace(a, b)))
    model.save_pretrained(folder)
    changes = [index for index, event in enumerate(events) if event == folder]
    files = {path.stat().st_ino for path in folder.iterdir() if path.name != "notes.txt"}
    assert files <= set(events[: changes[0]]) and folder.stat().st_ino in events[changes[-1] :]


@pytest.mark.parametrize("has_links", [True, False])
def test_the_folder_itself_stays_in_place(checkpoint, tmp_path, monkeypatch, has_links):
    """So it may be a working directory or a mount point, or be reached through a link."""
    (folder := tmp_path / "model").mkdir()
    (tmp_path / "link").symlink_to(folder)
    inode = folder.stat().st_ino
    monkeypatch.chdir(folder)
    if not has_links:
        without_links_or_locks(monkeypatch)
    convert(checkpoint("granitemoe"), Path("."), Storage("int8"))
    assert described(load(".")) == described(load(checkpoint("granitemoe"), quantize="int8"))
    (folder / "notes.txt").write_text("mine")
    for seed, name in enumerate([".", tmp_path / "link"]):
        (model := load(checkpoint("granitemoe", seed=seed))).save_pretrained(name)
        assert described(load(".")) == described(model) and folder.stat().st_ino == inode
    assert_tidy(folder)
    assert (tmp_path / "link").is_symlink() and not list(folder.glob("moezoo*"))


@pytest.mark.extended
@pytest.mark.parametrize("exists", [False, True])
def test_a_conversion_that_is_killed_at_any_file_operation_is_absent_or_whole(pair, tmp_path, exists):
    source = pair("float")[0]
    convert(source, tmp_path / "clean", Storage("int8"))
    expected = read(tmp_path / "clean")
    for stop in itertools.count():
        out = tmp_path / str(stop)
        if exists:
            out.mkdir()
        status = os.waitpid(fork(lambda out=out: convert(source, out, Storage("int8")), kill(stop)), 0)[1]
        if not (out / "config.json").exists():
            convert(source, out, Storage("int8"))
        assert read(out) == expected
        if status == 0:
            break


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda model: setattr(model.config, "kept", np.arange(3)), TypeError, "cannot save kept in config.json"),
        (lambda model: setattr(model.config, "hidden_act", "gelu"), ValueError, "could not be loaded again"),
        (lambda model: setattr(model.generation_config, "top_k", "all"), ValueError, "could not be loaded again"),
    ],
)
def test_a_setting_that_cannot_be_saved_fails_before_anything_is_touched(own_checkpoint, change, error, message):
    folder = own_checkpoint("granitemoe")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    model = load(folder)
    moezoo.prune_experts(model, {layer: range(6) for layer in range(3)})
    change(model)
    with pytest.raises(error) as caught:
        model.save_pretrained(folder)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    caught.match(message)


def test_the_users_tokenizer_stays_and_another_models_goes(checkpoint, own_checkpoint, tmp_path):
    model = load(checkpoint("granitemoe"))
    tiny.add_tokenizer(tmp_path, chat_template="mine")
    for _ in range(2):
        model.save_pretrained(tmp_path)
        assert moezoo.load_tokenizer(tmp_path).chat_template == "mine"
    other = own_checkpoint("gpt_oss")
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<|user|>", "<|human|>"))
    (other / "added_tokens.json").write_text("{}")
    model.save_pretrained(other)
    assert "<|user|>" in moezoo.load_tokenizer(other).get_vocab() and not (other / "added_tokens.json").exists()


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_pickled_model_depends_on_no_file(own_checkpoint, tmp_path, quantize):
    folder = own_checkpoint("glm4_moe", mtp=True)
    if quantize:
        convert(folder, folder := tmp_path / "converted", Storage(quantize))
    draft = copy.deepcopy(load(folder, mtp=True).mtp.state_dict())
    model = load(folder)
    torch.save(model, tmp_path / "model.pt")
    model.save_pretrained(folder)
    for name in ("first", "second"):
        torch.load(tmp_path / "model.pt", weights_only=False).save_pretrained(tmp_path / name)
        again = load(tmp_path / name, mtp=True)
        assert_close(again.mtp.state_dict(), draft, 0)
        assert read(tmp_path / name) == described(model, tiny.CHAT_TEMPLATE)
        shutil.rmtree(folder, ignore_errors=True)


@pytest.mark.parametrize("damage", ["overwrite", "truncate"])
def test_another_programs_change_to_mapped_weights_is_named(checkpoint, tmp_path, damage):
    for seed in range(2):
        convert(checkpoint("granitemoe", seed=seed), tmp_path / str(seed), Storage("int8"))
    model = load(tmp_path / "0")
    copied, expected = copy.deepcopy(model), described(model)
    path = tmp_path / "0/moezoo-layer-0001.safetensors"
    os.truncate(path, 100) if damage == "truncate" else shutil.copyfile(tmp_path / "1" / path.name, path)
    if not (child := os.fork()):  # reading the weights could end the process
        with suppress(BaseException), pytest.raises(moezoo.CheckpointError, match="layer-0001.safetensors was changed"):
            model.save_pretrained(tmp_path / "out")
        os._exit((tmp_path / "out").exists())
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(moezoo.CheckpointError, match="layer-0001.safetensors was changed"):
        model.check_files()
    copied.check_files()
    assert described(copied) == expected


def test_our_own_save_does_not_disturb_a_mapped_model(checkpoint, tmp_path):
    convert(checkpoint("granitemoe"), tmp_path / "model", Storage("int8"))
    model = load(tmp_path / "model")
    expected = described(model)
    load(checkpoint("granitemoe", seed=1), quantize="int8").save_pretrained(tmp_path / "model")
    model.check_files()
    assert described(model) == expected != described(load(tmp_path / "model"))


def test_a_draft_layer_in_a_file_that_the_index_omits_is_found(checkpoint, own_checkpoint, tmp_path, monkeypatch):
    folder = own_checkpoint("glm4_moe", mtp=True)
    tensors = tiny.read(folder)
    draft = {name: tensors.pop(name) for name in list(tensors) if ".layers.3." in name}
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model-1.safetensors")
    save_file(draft, folder / "mtp.safetensors")
    index = dict(weight_map=dict.fromkeys(tensors, "model-1.safetensors"))
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    expected = load(checkpoint("glm4_moe", mtp=True), mtp=True).mtp.state_dict()
    assert_close(load(folder, mtp=True).mtp.state_dict(), expected, 0)
    with hub.serving(folder, tmp_path / "cache", monkeypatch):
        assert_close(moezoo.from_pretrained("owner/model", mtp=True).mtp.state_dict(), expected, 0)
    load(folder).save_pretrained(folder)
    assert_close(load(folder, mtp=True).mtp.state_dict(), expected, 0)
    assert not (folder / "mtp.safetensors").exists()


@pytest.mark.parametrize("format", [[], "int9"], ids=str)
@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight"])
def test_a_layout_with_an_unknown_format_is_named(checkpoint, tmp_path, name, format):
    convert(checkpoint("granitemoe", num_hidden_layers=1), tmp_path / "out", Storage("int8"))
    path = tmp_path / "out/moezoo-outer.safetensors"
    with safe_open(path, "pt") as file:
        tensors, metadata = {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata()  # noqa: SIM118
    layouts = json.loads(metadata["moezoo.layouts"])
    layouts[name]["format"] = format
    save_file(tensors, path, metadata | {"moezoo.layouts": json.dumps(layouts)})
    with pytest.raises(moezoo.CheckpointError, match=f"{name} has the format"):
        load(tmp_path / "out")


def test_a_configs_path_stands_for_its_folder(checkpoint):
    path = checkpoint("granitemoe") / "config.json"
    assert read(path) == read(path.parent)
