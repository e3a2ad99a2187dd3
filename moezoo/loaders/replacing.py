"""Changes several files of a folder in one step, and reads a folder that may be changing.

The folder itself is never renamed: it may be a mount point or someone's working directory, and it may hold other files.
A save writes into a hidden work folder inside it:

    new/       the new files
    old/       hard links to the files that they replace
    current    a symbolic link to `old`, and then to `new`

Each name that will change first becomes a link to `current/NAME`, which alters nothing that a reader can see. One
rename of `current` then switches them all, and the links give way to the files. So wherever a save stops, any program
finds one whole model.

Some file systems have no links. There the switch is the rename of the config to `committed`, after which the files are
moved in, the new config last. In between other programs find no model, and our readers finish the moves themselves.
"""

import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from moezoo.errors import CheckpointError

WORK = ".moezoo-save-"  # and a random suffix, so that a slow reader can never move the files of a later save
CONFIGS = ("adapter_config.json", "config.json")  # a model's save writes one of these
UNLOCKED_READS = 2
MOST_READS = 100
T = TypeVar("T")


@dataclass
class Replacement:
    new: Path  # where the caller writes the new files
    stale: set[str] = field(default_factory=set)  # the folder's files that go, unless a new one takes the name


@contextmanager
def replacing(folder: Path) -> Iterator[Replacement]:
    """The folder changes as the block ends, and not at all if the block raises. Saves to one folder take turns."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, fcntl.LOCK_EX):
        _settle_all(folder)
        work = folder / f"{WORK}{secrets.token_hex(8)}"
        try:
            change = Replacement(work / "new")
            change.new.mkdir(parents=True)
            yield change
            _switch(work, {name for name in change.stale if "/" not in name and os.path.lexists(folder / name)})
        finally:
            _settle(work)
    sync(folder.resolve().parent)  # the folder may be new


def recover(folder: Path) -> None:
    """Removes the traces of a save that was killed."""
    with _locked(folder, fcntl.LOCK_EX):
        _settle_all(folder)


def read_whole(folder: Path, read: Callable[[], T]) -> T:
    """Calls `read` again if a save changed the folder meanwhile. It waits for saves only if they keep interfering."""
    if not folder.is_dir():
        return read()
    for attempt in range(MOST_READS):
        with nullcontext(False) if attempt < UNLOCKED_READS else _locked(folder, fcntl.LOCK_SH) as is_locked:
            for work in _committed(folder):
                try:
                    _move_in(work)
                except OSError as error:
                    raise CheckpointError(
                        f"a save to {folder} was interrupted, and cannot be finished ({error.strerror}); "
                        "open the folder once with the right to write to it"
                    ) from error
            before = _version(folder)
            try:
                result = read()
            except Exception:
                if is_locked or _is_at(folder, before):
                    raise
            else:
                if is_locked or _is_at(folder, before):
                    return result
    raise CheckpointError(f"{folder} keeps changing; wait until it has been written")


def is_present(path: Path) -> bool:
    """A broken link counts, unless a save made it for a file that only the other model has."""
    return path.exists() or (path.is_symlink() and not os.readlink(path).startswith(WORK))


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, would survive a power cut."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EACCES):  # not every folder can be flushed
            raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, kind)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


def _switch(work: Path, stale: set[str]) -> None:
    folder = work.parent
    new = set(os.listdir(work / "new"))
    names = sorted(new | stale)
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(
                errno.EISDIR, "A folder has the name of one of the model's files", f"{folder / name}"
            )
    for name in new:
        sync(work / "new" / name)
    sync(work / "new")
    try:
        _link_old(work, names)
    except OSError:
        _commit(work, next((name for name in CONFIGS if name in new), names[0]), stale - new)
        return
    for path in (work / "old", work, folder):
        sync(path)
    for name in names:
        _point(folder / name, f"{work.name}/current/{name}", work)
    sync(folder)
    _point(work / "current", "new", work)


def _link_old(work: Path, names: list[str]) -> None:
    (work / "old").mkdir()
    (work / "current").symlink_to("old")
    for name in names:
        if (work.parent / name).exists():
            os.link((work.parent / name).resolve(), work / "old" / name)


def _point(link: Path, target: str, work: Path) -> None:
    (work / "link").symlink_to(target)
    (work / "link").replace(link)


def _commit(work: Path, config: str, removed: set[str]) -> None:
    """The switch without links. An empty file in `removed` stands for each file that is to go."""
    (work / "removed").mkdir()
    for name in removed:
        (work / "removed" / name).touch()
    for path in (work / "removed", work, work.parent):
        sync(path)
    if os.path.lexists(work.parent / config):
        (work.parent / config).replace(work / "committed")
    else:
        (work / "committed").touch()


def _committed(folder: Path) -> list[Path]:
    return [work for work in folder.glob(f"{WORK}*") if os.path.lexists(work / "committed")]


def _move_in(work: Path) -> None:
    """Several processes may do this at once. Each step is a rename that fails once the work folder is gone."""
    folder = work.parent
    with suppress(FileNotFoundError):
        sync(work)
        sync(folder)
        moves = [(folder / name, work / "removed" / name) for name in os.listdir(work / "removed")]
        for name in sorted(os.listdir(work / "new"), key=lambda name: name in CONFIGS):
            moves.append((work / "new" / name, folder / name))
        for source, target in moves:
            with suppress(FileNotFoundError):
                source.replace(target)
        sync(folder)
        (work / "committed").unlink()


def _settle_all(folder: Path) -> None:
    for work in list(folder.glob(f"{WORK}*")):
        _settle(work)


def _settle(work: Path) -> None:
    """Leaves the model that readers see now, old or new, as plain files."""
    if os.path.lexists(work / "committed"):
        _move_in(work)
    _replace_links(work.name, work)
    # Where locks do not work, the folder's owner may still be running. The new name makes its next step fail.
    with suppress(FileNotFoundError):
        spent = work.replace(work.with_name(f"{work.name}x"))
        _replace_links(work.name, spent)
        shutil.rmtree(spent, ignore_errors=True)


def _replace_links(name: str, work: Path) -> None:
    """Those that lead into the work folder of that name, which is now at `work`."""
    folder = work.parent
    links = [path for path in folder.iterdir() if path.is_symlink() and os.readlink(path).startswith(f"{name}/")]
    if not links:
        return
    sync(work)  # `current` must be on disk before any file follows it
    for link in links:
        if (work / "current" / link.name).exists():
            (work / "current" / link.name).replace(link)
        elif not link.exists():
            link.unlink()
    sync(folder)


def _version(folder: Path) -> list[object]:
    """Differs after a switch, and after any name has passed to another file."""
    version: list[object] = []
    for path in sorted(folder.glob("[!.]*")):
        with suppress(OSError):
            version.append((path.name, path.lstat().st_ino))
            if path.name in CONFIGS:
                status = path.stat()
                version.append((status.st_ino, status.st_mtime_ns))
    return version


def _is_at(folder: Path, version: list[object]) -> bool:
    return not _committed(folder) and _version(folder) == version
