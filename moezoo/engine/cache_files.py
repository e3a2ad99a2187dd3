"""The folder of a disk cache: private files that are written atomically, checked when read, and evicted by age.

Other servers may use the folder at the same time, so any file may vanish at any moment.
"""

import json
import os
import re
import stat
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from moezoo.formats.weights import allocate
from moezoo.loaders.files import DTYPES, bytes_of

# Nothing else in the folder is ever read or deleted. A file that is still being written has a suffix.
NAME = re.compile(r"(?:tokens|snapshot)-(\d{1,9})-[0-9a-f]{64}\.moezoo(\.\w+\.tmp)?")
MOST_FILES = 20_000  # each request lists them
ABANDONED_SECONDS = 3600  # after which an unfinished file's writer must have been killed
CHECKSUM_BYTES = 4


class CacheFiles:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder = folder
        self.most_bytes = most_bytes
        self._local = threading.local()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"cannot use {folder} as the cache folder: {error.strerror}; see --cache-dir") from None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise OSError(f"cannot use {folder} as the cache folder: it is not writable; see --cache-dir")

    def lengths(self) -> dict[str, int]:
        """For each whole file, the number of tokens in its name."""
        return {found[0]: int(found[1]) for found in self._listed() if not found[2]}

    def read(self, name: str) -> dict[str, Tensor] | None:
        """None if it is gone, damaged, or not this user's. Such a file is deleted, so that it is written again.

        The tensors last until the same thread reads again.
        """
        with suppress(OSError), open(self.folder / name, "rb", opener=_open_without_waiting) as file:
            status = os.fstat(file.fileno())
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and 0 < status.st_size <= self.most_bytes:
                data = self._buffer(status.st_size)
                is_whole = file.readinto(bytes_of(data)) == status.st_size > CHECKSUM_BYTES
                stored, checksum = bytes_of(data)[:-CHECKSUM_BYTES], bytes_of(data)[-CHECKSUM_BYTES:]
                if is_whole and checksum == _checksum(name, stored):
                    return _tensors_in(data)
        self._delete(name)
        return None

    def write(self, name: str, tensors: dict[str, Tensor]) -> None:
        """There is no fsync: after a power cut, the checksum shows what was lost."""
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        data = safetensors.torch.save({key: tensor.cpu().contiguous() for key, tensor in tensors.items()})
        descriptor, unfinished = tempfile.mkstemp(".tmp", f"{name}.", self.folder)  # which only its owner can read
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                file.write(_checksum(name, data))
            os.replace(unfinished, self.folder / name)
        finally:
            Path(unfinished).unlink(missing_ok=True)

    def mark_used(self, names: list[str]) -> None:
        """The first counts as the latest, and so is the last to be evicted."""
        now = time.time_ns()
        for place, name in enumerate(names):
            with suppress(OSError):
                os.utime(self.folder / name, ns=(now, now - 1000 * place), follow_symlinks=False)

    def make_room(self, size: int) -> None:
        """Evicts the least recently used files until so many more bytes fit."""
        files = []
        for found in self._listed():
            with suppress(OSError):
                status = (self.folder / found[0]).lstat()
                if found[2] and time.time() - status.st_mtime > ABANDONED_SECONDS:
                    self._delete(found[0])
                else:
                    files.append((status.st_mtime_ns, status.st_size, found[0]))
        for count, (_, own_size, name) in enumerate(sorted(files, reverse=True), 1):
            size += own_size
            if size > self.most_bytes or count > MOST_FILES:
                self._delete(name)

    def _buffer(self, size: int) -> Tensor:
        """Each thread has one, since the first touch of new memory costs more than reading into it."""
        if len(getattr(self._local, "buffer", ())) < size:
            self._local.buffer = allocate((size,), torch.uint8)
        return self._local.buffer[:size]

    def _listed(self) -> list[re.Match[str]]:
        with suppress(OSError):  # the user may delete the folder
            return [found for name in os.listdir(self.folder) if (found := NAME.fullmatch(name))]
        return []

    def _delete(self, name: str) -> None:
        with suppress(OSError):
            (self.folder / name).unlink()


def _open_without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # a pipe would hang


def _tensors_in(data: Tensor) -> dict[str, Tensor]:
    """Views of a safetensors file. Its own reader would copy them, which takes longer than all the rest."""
    start = 8 + int.from_bytes(bytes_of(data[:8]), "little")
    header = json.loads(bytes(bytes_of(data[8:start])))
    return {
        name: data[start:][slice(*fields["data_offsets"])].view(DTYPES[fields["dtype"]]).view(fields["shape"])
        for name, fields in header.items()
    }


def _checksum(name: str, data: bytes | memoryview) -> bytes:
    """With the name, so that a file cannot pass for another."""
    return zlib.crc32(data, zlib.crc32(name.encode())).to_bytes(CHECKSUM_BYTES, "little")
