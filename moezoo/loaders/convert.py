"""Streams a checkpoint into the packed format (docs/format.md), a layer at a time."""

import fcntl
import json
import shutil
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from moezoo import __version__
from moezoo.errors import CheckpointError
from moezoo.formats.weights import Weight
from moezoo.loaders.adapters import Adapter, need_peft
from moezoo.loaders.companions import TOKENIZER_KEY, has_tokenizer, tokenizer_digest
from moezoo.loaders.files import FORMAT_VERSION, PACKED_INDEX, Entry, File, read_shard
from moezoo.loaders.fitting.fit import FORMATS_FILE, Fit, Goal, Outcome, refuse_size
from moezoo.loaders.fitting.sizes import Sizes
from moezoo.loaders.fitting.text import windows_of
from moezoo.loaders.hub import Location
from moezoo.loaders.load import Storage, progress, read_weight
from moezoo.loaders.opening import find_model, open_model, with_draft_files
from moezoo.loaders.plan import BaseCheckpoint, Item
from moezoo.loaders.remote import Unreachable
from moezoo.loaders.replacing import recover, replacing, sync
from moezoo.loaders.summary import check_download, read_model_info
from moezoo.loaders.tower import StoredTower, find_tower, leaves_tower
from moezoo.loaders.write import Contents, unit_of, write_files, write_json
from moezoo.models import Network

INNER = ".moezoo-partial"  # the work folder, in an output folder that already exists
USUAL_FORMATS = "int4+int5"  # whose size a calibrated conversion takes, if it is given none
JOB_FILE = "unfinished-conversion.json"


def unused_folder(out: Path) -> Path:
    out = out.expanduser().resolve()
    if (out / INNER).exists():
        recover(out)
    if out.exists() and (not out.is_dir() or {path.name for path in out.iterdir()} - {INNER, "lost+found"}):
        raise FileExistsError(f"{out} already exists; remove it or choose another name")
    return out


def convert(
    source: str | Path, out: Path, storage: Storage, mmproj: Path | None = None, goal: Goal | None = None
) -> Outcome | None:
    """Merges an adapter into its base. A second call keeps the files that an interrupted one finished.

    With a `goal`, each matrix gets a format of its own, and `storage` gives only the size, if the goal has none.
    """
    out = unused_folder(out)
    opened = open_model(find_model(source, side_files=True), fetch=partial(_fetch, goal), with_side_files=True)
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
    fit = goal and _fit(goal, storage, checkpoint, network, items, carried)
    if fit:  # the head is rounded last, once the text has passed through all the layers
        items = sorted(items, key=lambda item: unit_of(item.name) == "outer")
    units = defaultdict[str, list[Item]](list)
    for item in items:
        units[unit_of(item.name)].append(item)
    stamps = {file.path.name: file.stamp for file in sources}
    job = dict(
        moezoo=__version__, source=str(checkpoint.path.resolve()), files=stamps, config=fields, **asdict(storage)
    )
    job |= dict(adapter=adapter.fields) if adapter else {}
    job |= dict(size=fit.size, text=fit.windows and fit.windows.digest) if fit else {}

    # An existing folder may be a mount point or a working directory, so it is filled and not replaced.
    beside = out.with_name(f"{out.name}.partial")
    work = out / INNER if out.exists() and not (beside / JOB_FILE).exists() else beside
    with _workplace(work, json.dumps(job, sort_keys=True)) as folder:
        if fit:
            fit.choose_formats(folder)
        written = [*units, *(["carried"] if carried.tensors else [])]
        paths = {unit: folder / f"moezoo-{unit}.safetensors" for unit in written}
        remaining = [item for unit in units if not paths[unit].exists() for item in units[unit]]
        metadata = {TOKENIZER_KEY: tokenizer_digest(side_files)}
        contents = Contents(metadata)
        for item in progress(remaining, "Converting"):
            if adapter:
                contents.add_packed(item.name, *merge.read(item))
            elif fit and item.name in fit.formats:
                contents.add_packed(item.name, fit.take(item))
            elif item.is_matrix:
                contents.add_packed(item.name, read_weight(item, Storage() if fit else storage), item.is_widened)
            else:
                contents.add_packed(item.name, Weight.of(item.read_floats()))
            if item is units[unit_of(item.name)][-1]:
                contents.write(paths[unit_of(item.name)])
                contents = Contents(metadata)
                for written_item in units[unit_of(item.name)]:
                    written_item.unmap()
        if carried.tensors:
            carried.metadata = metadata
            carried.write(paths["carried"])
        write_files(side_files, folder)
        write_json(folder / "generation_config.json", opened.generation_config.to_diff_dict())
        files = {name: path.name for path in paths.values() for name in read_shard(File(path))}
        write_json(folder / PACKED_INDEX, dict(format_version=FORMAT_VERSION, weight_map=files))
        write_json(folder / "config.json", fields)  # last: without it the folder is no checkpoint
        outcome = fit.finish(folder) if fit else None
        _publish(folder, out)
    return outcome


def _fit(
    goal: Goal, storage: Storage, checkpoint: BaseCheckpoint, network: Network, items: list[Item], carried: Contents
) -> Fit:
    sizes = Sizes(items, {name: tensor.nbytes for name, tensor in carried.tensors.items()})
    if goal.size is None:
        storage = storage if storage.quantize else Storage(USUAL_FORMATS)
        size = max(sizes.least, sizes.fixed + int(sum(storage.size(item, item.format) for item in items)))
    else:
        refuse_size(size := goal.size, sizes.least)
    windows = None if goal.text is None else windows_of(goal.text, checkpoint.tokenizer(), network.lm_head.shape[0])
    return Fit(network, sizes, size, windows)


def _fetch(goal: Goal | None, location: Location, adapter: Adapter | None) -> Path:
    if adapter and goal:
        raise ValueError("--size and --calibration take no adapter; merge it with a plain `moezoo convert` first")
    if adapter:
        need_peft(adapter)
    location = with_draft_files(location)
    if not location.is_here:
        check_download(location)
        if goal and goal.size is not None:
            with suppress(Unreachable):
                refuse_size(goal.size, read_model_info(location).least_size)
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
            (folder / FORMATS_FILE).unlink(missing_ok=True)
            record.truncate(0)
            record.write(job)
            record.flush()
            sync(folder / JOB_FILE)
        yield folder
