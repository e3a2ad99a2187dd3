"""Streams a checkpoint into the packed format (docs/format.md), a layer at a time."""

import fcntl
import json
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from moezoo import __version__
from moezoo.errors import CheckpointError
from moezoo.formats.weights import Weight
from moezoo.loaders.adapters import Adapter, need_peft
from moezoo.loaders.companions import TOKENIZER_KEY, has_tokenizer, tokenizer_digest
from moezoo.loaders.files import FORMAT_VERSION, PACKED_INDEX, Entry, File, read_shard
from moezoo.loaders.hub import Location
from moezoo.loaders.load import Storage, progress, read_weight
from moezoo.loaders.opening import find_model, open_model, with_draft_files
from moezoo.loaders.plan import BaseCheckpoint, Item
from moezoo.loaders.replacing import recover, replacing, sync
from moezoo.loaders.summary import check_download
from moezoo.loaders.tower import StoredTower, find_tower, leaves_tower
from moezoo.loaders.write import Contents, unit_of, write_files, write_json
from moezoo.models import Network

INNER = ".moezoo-partial"  # the work folder, in an output folder that already exists
JOB_FILE = "unfinished-conversion.json"


def unused_folder(out: Path) -> Path:
    out = out.expanduser().resolve()
    if (out / INNER).exists():
        recover(out)
    if out.exists() and (not out.is_dir() or {path.name for path in out.iterdir()} - {INNER, "lost+found"}):
        raise FileExistsError(f"{out} already exists; remove it or choose another name")
    return out


def convert(source: str | Path, out: Path, storage: Storage, mmproj: Path | None = None) -> None:
    """Merges an adapter into its base. A second call keeps the files that an interrupted one finished."""
    out = unused_folder(out)
    opened = open_model(find_model(source, side_files=True), fetch=_fetch, with_side_files=True)
    checkpoint, adapter = opened.checkpoint, opened.adapter
    is_given = checkpoint.carries or (adapter and has_tokenizer(adapter.folder))
    side_files = opened.side_files if is_given else checkpoint.side_files()
    tower = find_tower(checkpoint, opened.location, mmproj)
    network, items, skipped = _plan(checkpoint)
    carried = Contents()
    carried.carry(skipped)
    sources = [*checkpoint.files, *([adapter.file] if adapter else [])]
    if isinstance(tower, StoredTower):
        carried.tensors |= tower.tensors
        side_files = side_files | tower.side_files
        sources += tower.files
    elif checkpoint.family.vision and not checkpoint.carries:
        warnings.warn(f"the converted model will not see images: {tower}", stacklevel=2)
    fields = checkpoint.fields
    if adapter:
        from moezoo.loaders.merging import Merge

        leaves_tower(adapter, checkpoint.family.vision)  # or it warns
        merge = Merge(checkpoint, network, items, adapter, storage)
        items, fields = merge.items, merge.fields
    units = defaultdict[str, list[Item]](list)
    for item in items:
        units[unit_of(item.name)].append(item)
    stamps = {file.path.name: file.stamp for file in sources}
    job = dict(
        moezoo=__version__, source=str(checkpoint.path.resolve()), files=stamps, config=fields, **asdict(storage)
    )
    job |= dict(adapter=adapter.fields) if adapter else {}

    # An existing folder may be a mount point or a working directory, so it is filled and not replaced.
    beside = out.with_name(f"{out.name}.partial")
    work = out / INNER if out.exists() and not (beside / JOB_FILE).exists() else beside
    with _workplace(work, json.dumps(job, sort_keys=True)) as folder:
        written = [*units, *(["carried"] if carried.tensors else [])]
        paths = {unit: folder / f"moezoo-{unit}.safetensors" for unit in written}
        remaining = [item for unit in units if not paths[unit].exists() for item in units[unit]]
        metadata = {TOKENIZER_KEY: tokenizer_digest(side_files)}
        contents = Contents(metadata)
        for item in progress(remaining, "Converting"):
            if adapter:
                contents.add_packed(item.name, *merge.read(item))
            elif item.is_matrix:
                contents.add_packed(item.name, read_weight(item, storage), item.is_widened)
            else:
                contents.add_packed(item.name, Weight.of(item.read_floats()))
            if item is units[unit_of(item.name)][-1]:
                contents.write(paths[unit_of(item.name)])
                contents = Contents(metadata)
        if carried.tensors:
            carried.metadata = metadata
            carried.write(paths["carried"])
        write_files(side_files, folder)
        write_json(folder / "generation_config.json", opened.generation_config.to_diff_dict())
        files = {name: path.name for path in paths.values() for name in read_shard(File(path))}
        write_json(folder / PACKED_INDEX, dict(format_version=FORMAT_VERSION, weight_map=files))
        write_json(folder / "config.json", fields)  # last: without it the folder is no checkpoint
        _publish(folder, out)


def _fetch(location: Location, adapter: Adapter | None) -> Path:
    if adapter:
        need_peft(adapter)
    location = with_draft_files(location)
    if not location.is_here:
        check_download(location)
    return location.fetch()


def _publish(folder: Path, out: Path) -> None:
    if folder.parent == out:
        with replacing(out) as change:
            for path in folder.glob("[!.]*"):
                if path.name != JOB_FILE:
                    path.replace(change.new / path.name)
        shutil.rmtree(folder, ignore_errors=True)  # NFS keeps the open job file until it is closed
    else:
        sync(folder)
        folder.replace(out)
        (out / JOB_FILE).unlink()
        sync(out.parent)


def _plan(checkpoint: BaseCheckpoint) -> tuple[Network, list[Item], dict[str, Entry]]:
    """With the draft layer, unless it is stored in a way that we cannot read."""
    plan = checkpoint.plan()
    if checkpoint.has_draft:
        try:
            plan = checkpoint.plan(draft=True)
        except CheckpointError as error:
            fate = "carried unchanged" if checkpoint.carries else "left out"
            warnings.warn(f"the draft layer is {fate}, and mtp=True will not work: {error}", stacklevel=3)
    return plan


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
        except OSError:  # some network file systems have no locks
            pass
        record.seek(0)
        if record.read() != job:
            if any(folder.glob("*.safetensors")):
                raise FileExistsError(
                    f"{folder} was begun with another source or other options; remove it to start again"
                )
            record.truncate(0)
            record.write(job)
            record.flush()
            sync(folder / JOB_FILE)
        yield folder
