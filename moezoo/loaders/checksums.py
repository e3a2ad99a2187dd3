"""A packed shard's CRC-32. It covers the whole file, with its own eight digits read as zeros."""

import zlib

from moezoo.errors import CheckpointError
from moezoo.loaders.files import File

KEY = "moezoo.crc32"  # in the shard's metadata
BLANK = "0" * 8
CHUNK = 1 << 24


def digits_at(header: bytes) -> int:
    field = f'"{KEY}":"'.encode()
    return header.find(field) + len(field)


def check(file: File) -> None:
    """A shard without a checksum passes."""
    if KEY not in file.metadata:
        return
    found = 0
    for start in range(0, file.size, CHUNK):
        data = file.read(start, min(CHUNK, file.size - start))
        if start == 0:
            place = digits_at(data)
            data = data[:place] + BLANK.encode() + data[place + len(BLANK) :]
        found = zlib.crc32(data, found)
    if f"{found:08x}" != file.metadata[KEY]:
        raise CheckpointError(f"{file.path} has changed since it was written: its checksum is wrong; convert it again")
