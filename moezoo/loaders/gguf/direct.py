"""Reads that go past the page cache, which would hold a second copy of each expert and take time to fill."""

import mmap
import os
import threading
import weakref

import numpy as np

from moezoo.errors import CheckpointError
from moezoo.loaders.files import Entry, File

BLOCK = 4096  # to which a direct read's offset, length and memory are aligned


class DirectReader:
    def __init__(self, files: list[File]) -> None:
        self.bytes_read = 0
        self._descriptors = {file: _open(file) for file in files}
        self._local = threading.local()
        self._counting = threading.Lock()
        for descriptor in self._descriptors.values():
            weakref.finalize(self, os.close, descriptor)

    def read(self, entry: Entry) -> np.ndarray:
        """Its bytes, which last until the same thread reads again."""
        skipped = entry.offset % BLOCK
        end = skipped + entry.nbytes
        size = end + -end % BLOCK
        if len(getattr(self._local, "buffer", ())) < size:
            self._local.buffer = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        buffer, descriptor = self._local.buffer, self._descriptors[entry.file]
        try:
            count = os.preadv(descriptor, [memoryview(buffer)[:size]], entry.offset - skipped)
        except OSError as error:
            raise CheckpointError(f"cannot read {entry.file.path}: {error.strerror}") from error
        if count < end or not entry.file.is_as_opened(os.fstat(descriptor)):
            raise entry.file.changed()
        with self._counting:
            self.bytes_read += entry.nbytes
        return np.frombuffer(buffer, np.uint8, entry.nbytes, skipped)


def _open(file: File) -> int:
    try:
        descriptor = os.open(file.path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError:  # not every file system has direct reads
        descriptor = os.open(file.path, os.O_RDONLY)
    if not os.path.samestat(os.fstat(descriptor), file.status):
        os.close(descriptor)
        raise file.changed()
    return descriptor
