"""Streams a checkpoint into the packed format (docs/format.md), a layer at a time."""

import fcntl
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from moezoo import __version__
from moezoo.errors import CheckpointError
from moezoo.formats.weights import Weight
from moezoo.loaders.files import FORMAT_VERSION, PACKED_INDEX, Entry, File, read_shard
from moezoo.loaders.load import Storage, progress, read_weight
from moezoo.loaders.opening import open_checkpoint, refuse_adapter
from moezoo.loaders.plan import BaseCheckpoint, Item
from moezoo.loaders.write import Contents, unit_of, write_files, write_json

JOB_FILE = "unfinished-conversion.json"


def unused_folder(out: Path) -> Path:
    out = out.expanduser().resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FileExistsError(f"{out} already exists; remove it or choose another name")
    if out.is_mount():  # the finished folder could not be renamed onto it
        raise FileExistsError(f"{out} is a mount point; name a folder inside it, such as {out / 'model'}")
    return out


def convert(source: Path, out: Path, storage: Storage) -> None:
    """Works in `out`.partial and renames it at the end. A second call keeps the files that the first finished."""
    out = unused_folder(out)
    refuse_adapter(source)
    checkpoint = open_checkpoint(source)
    generation = checkpoint.generation_config()
    side_files = checkpoint.side_files()
    items, carried = _plan(checkpoint)
    units = defaultdict[str, list[Item]](list)
    for item in items:
        units[unit_of(item.name)].append(item)
    stamps = {file.path.name: file.stamp for file in checkpoint.files}
    job = dict(
        moezoo=__version__, source=str(source.resolve()), files=stamps, config=checkpoint.fields, **asdict(storage)
    )

    with _workplace(out.with_name(f"{out.name}.partial"), json.dumps(job, sort_keys=True)) as folder:
        paths = {unit: folder / f"moezoo-{unit}.safetensors" for unit in (*units, *(["carried"] if carried else []))}
        remaining = [item for unit in units if not paths[unit].exists() for item in units[unit]]
        contents = Contents()
        for item in progress(remaining, "Converting"):
            contents.add_packed(
                item.name, read_weight(item, storage) if item.is_matrix else Weight.of(item.read_floats())
            )
            if item is units[unit_of(item.name)][-1]:
                contents.write(paths[unit_of(item.name)])
                contents = Contents()
        if carried:
            contents.carry(carried)
            contents.write(paths["carried"])
        write_files(side_files, folder)
        write_json(folder / "generation_config.json", generation.to_diff_dict())
        files = {name: path.name for path in paths.values() for name in read_shard(File(path))}
        write_json(folder / PACKED_INDEX, dict(format_version=FORMAT_VERSION, weight_map=files))
        write_json(folder / "config.json", checkpoint.fields)  # last: without it the folder is no checkpoint
        folder.replace(out)
        (out / JOB_FILE).unlink()


def _plan(checkpoint: BaseCheckpoint) -> tuple[list[Item], dict[str, Entry]]:
    """With the draft layer, unless it is stored in a way that we cannot read."""
    _, items, carried = checkpoint.plan()
    if checkpoint.has_draft:
        try:
            _, items, carried = checkpoint.plan(draft=True)
        except CheckpointError as error:
            fate = "carried unchanged" if checkpoint.carries else "left out"
            warnings.warn(f"the draft layer is {fate}, and mtp=True will not work: {error}", stacklevel=3)
    return items, carried


@contextmanager
def _workplace(folder: Path, job: str) -> Iterator[Path]:
    """A folder that holds only this job's files, and that no other conversion is using."""
    if folder.exists() and any(folder.iterdir()) and not (folder / JOB_FILE).exists():
        raise FileExistsError(f"{folder} exists and is not an unfinished conversion; move it or choose another name")
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / JOB_FILE).open("a+") as record:
        try:
            fcntl.flock(record, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(f"another conversion is writing {folder}; wait for it to end") from None
        record.seek(0)
        if record.read() != job:
            if any(folder.glob("*.safetensors")):
                raise FileExistsError(
                    f"{folder} was begun with another source or other options; remove it to start again"
                )
            record.truncate(0)
            record.write(job)
            record.flush()
        yield folder
