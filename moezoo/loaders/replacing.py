"""Puts new weights into a folder so that it holds one whole model, whatever else is saving and however a save ends."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from moezoo.errors import CheckpointError
from moezoo.loaders.files import ENTRY_POINTS, FORMAT_VERSION, INDEX, PACKED_INDEX, SINGLE_FILE, read_json, shard_names
from moezoo.loaders.write import Contents, unfinished_name, write_json

JOURNAL = ".moezoo-saving.json"  # the shards that a save is writing or replacing; one that is killed leaves it behind


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Waits for any other save to the folder, by a thread or a process."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def replace_weights(folder: Path, shards: dict[str, Contents], packed: bool) -> None:
    """The old weights stay whole until the new ones are: shards get unused names, and one rename switches over."""
    _remove_leftovers(folder)
    old = _in_use(folder)
    is_single = not packed and len(shards) == 1
    suffix = f"-{secrets.token_hex(4)}" if any((folder / f"{stem}.safetensors").exists() for stem in shards) else ""
    files = {SINGLE_FILE if is_single else f"{stem}{suffix}.safetensors": contents for stem, contents in shards.items()}
    entry = SINGLE_FILE if is_single else PACKED_INDEX if packed else INDEX
    write_json(folder / JOURNAL, dict(files=sorted({*old, *files, entry})))
    try:
        for name, contents in files.items():
            contents.write(folder / name, with_checksum=packed)
        if not is_single:
            write_json(folder / entry, _index(files, packed))
        for name in ENTRY_POINTS:
            if name != entry:
                (folder / name).unlink(missing_ok=True)
    finally:
        _remove_leftovers(folder)


def _index(files: dict[str, Contents], packed: bool) -> dict[str, Any]:
    weight_map = {name: file for file, contents in files.items() for name in contents.tensors}
    size = sum(tensor.nbytes for contents in files.values() for tensor in contents.tensors.values())
    details: dict[str, Any] = dict(format_version=FORMAT_VERSION) if packed else dict(metadata=dict(total_size=size))
    return dict(weight_map=weight_map) | details


def _in_use(folder: Path) -> set[str]:
    names = {name for name in ENTRY_POINTS if (folder / name).exists()}
    for name in list(names):
        with suppress(CheckpointError):
            names |= {shard for shard in shard_names(folder / name) if shard.endswith(".safetensors")}
    return names


def _remove_leftovers(folder: Path) -> None:
    """The journal's files that no index names."""
    if not (folder / JOURNAL).exists():
        return
    listed: Iterable[str] = read_json(folder / JOURNAL).get("files", ())
    in_use = _in_use(folder)
    for name in map(str, listed):
        if (folder / name).parent.resolve().is_relative_to(folder.resolve()):
            unfinished_name(folder / name).unlink(missing_ok=True)
            if name.endswith(".safetensors") and name not in in_use:
                (folder / name).unlink(missing_ok=True)
    (folder / JOURNAL).unlink()
