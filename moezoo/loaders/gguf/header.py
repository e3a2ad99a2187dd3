"""The GGUF container: a file's keys and its table of tensors, checked against its size before anything is built."""

import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path

import numpy as np
import torch

from moezoo.errors import CheckpointError
from moezoo.loaders.files import Entry, File, Opener, open_all
from moezoo.loaders.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, BlockType, type_name

MAGIC = b"GGUF"
SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# docs/gguf.md states these.
MOST_KEYS = 1 << 12
MOST_TENSORS = 1 << 16
MOST_ITEMS = 1 << 23  # in all of a file's arrays
MOST_SPLITS = 1 << 12
LARGEST_HEADER = 128 << 20
PLAIN_TYPES = FLOAT_TYPES | {26: torch.int32}  # the last is for tables of ids
NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by type
STRING, ARRAY = 8, 9
LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array that is decoded only for the tokenizer."""

    file: File
    start: int
    stop: int

    def read(self) -> list[str]:
        data = self.file.read(self.start, self.stop - self.start)
        found = []
        end = 0
        while end < len(data):
            start = end + 8
            end = start + LENGTH.unpack_from(data, end)[0]
            found.append(data[start:end].decode())
        return found


Value = int | float | str | np.ndarray | Strings


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    entry: Entry  # floats in that shape, or uint8 [..., block, byte]
    blocks: BlockType | None


class Cursor:
    """Reads a header from the front, and fetches more of the file as it goes."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.data = bytearray()
        self.place = 0
        self.items = 0

    def fault(self, reason: str) -> CheckpointError:
        return CheckpointError(f"{self.file.path} {reason}; download it again")

    def reach(self, end: int) -> None:
        if end <= len(self.data):
            return
        if end > self.file.size:
            raise self.fault("is truncated or damaged: its header runs past its end")
        if end > LARGEST_HEADER:
            raise self.fault(f"has a header of over {LARGEST_HEADER >> 20} MiB")
        stop = min(max(end, 2 * len(self.data), 1 << 18), self.file.size, LARGEST_HEADER)
        self.data += self.file.read(len(self.data), stop - len(self.data))

    def take(self, size: int) -> bytearray:
        self.reach(self.place + size)
        self.place += size
        return self.data[self.place - size : self.place]

    def number(self, code: str) -> int:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def count(self, code: str, most: int, what: str) -> int:
        count = self.number(code)
        if count > most:
            raise self.fault(f"is damaged: it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def value(self) -> Value:
        kind = self.number("I")
        if kind == STRING:
            return self.string()
        if kind == ARRAY:
            return self.array(self.number("I"), self.count("Q", MOST_ITEMS - self.items, "items in an array"))
        return self.number(self.code_of(kind)) if kind != 6 else shortest(self.number("f"))

    def code_of(self, kind: int) -> str:
        if kind not in NUMBERS:
            raise self.fault(f"is damaged: a key has the unknown type {kind}")
        return NUMBERS[kind]

    def array(self, kind: int, count: int) -> np.ndarray | Strings:
        self.items += count
        if kind != STRING:
            dtype = np.dtype(f"<{self.code_of(kind)}")
            return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        start = place = self.place
        for _ in range(count):
            if place + 8 > len(self.data):
                self.reach(place + 8)
            place += 8 + LENGTH.unpack_from(self.data, place)[0]
        self.reach(place)
        self.place = place
        return Strings(self.file, start, place)


def shortest(single: float) -> float:
    """The decimal that was rounded to this float32: 1e-05, and not 9.99999975e-06."""
    return float(str(np.float32(single)))


def read_file(file: File) -> tuple[dict[str, Value], dict[str, StoredTensor]]:
    cursor = Cursor(file)
    if file.size < 4 or cursor.take(4) != MAGIC:
        raise cursor.fault("is not a GGUF file")
    if (version := cursor.number("I")) not in (2, 3):
        raise CheckpointError(f"{file.path} has GGUF version {version}; moezoo reads 2 and 3, little-endian")
    tensor_count = cursor.count("Q", MOST_TENSORS, "tensors")
    keys: dict[str, Value] = {}
    for _ in range(cursor.count("Q", MOST_KEYS, "keys")):
        if (name := cursor.string()) in keys:
            raise cursor.fault(f"has the key {name[:80]!r} twice")
        keys[name] = cursor.value()
    table = []
    for _ in range(tensor_count):
        name = cursor.string()
        if len(name) > 200 or not name.isprintable():
            raise cursor.fault("is damaged: a tensor's name is not text")
        sizes = [cursor.number("Q") for _ in range(cursor.count("I", 4, "axes in a tensor"))]
        table.append((name, tuple(reversed(sizes)), cursor.number("I"), cursor.number("Q")))
    alignment = keys.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise cursor.fault("is damaged: general.alignment is no power of two")
    start = cursor.place + -cursor.place % alignment
    tensors = {name: _tensor(file, name, shape, kind, start + offset) for name, shape, kind, offset in table}
    if len(tensors) < len(table):
        raise cursor.fault("has two tensors of one name")
    _check_places(cursor, [tensor.entry for tensor in tensors.values()], start, alignment)
    return keys, tensors


def _tensor(file: File, name: str, shape: tuple[int, ...], kind: int, offset: int) -> StoredTensor:
    if kind not in PLAIN_TYPES and kind not in BLOCK_TYPES:
        raise CheckpointError(
            f"{name} in {file.path.name} has type {type_name(kind)}, which moezoo does not read; "
            "choose another file, such as a Q4_K_M"
        )
    blocks = BLOCK_TYPES.get(kind)
    if not shape or not prod(shape) or (blocks and shape[-1] % blocks.inputs):
        raise CheckpointError(f"{name} in {file.path} has the impossible shape {list(shape)}; download it again")
    if blocks is None:
        return StoredTensor(shape, Entry(name, PLAIN_TYPES[kind], shape, file, offset), None)
    stored_shape = (*shape[:-1], shape[-1] // blocks.inputs, blocks.size)
    return StoredTensor(shape, Entry(name, torch.uint8, stored_shape, file, offset), blocks)


def _check_places(cursor: Cursor, entries: list[Entry], start: int, alignment: int) -> None:
    """Tensors follow each other with only padding between, so a wrong type or offset shows as a gap or an overlap."""
    entries.sort(key=lambda entry: entry.offset)
    ends = [start, *(entry.offset + entry.nbytes for entry in entries)]
    for entry, (before, end) in zip(entries, pairwise(ends), strict=True):
        if entry.offset != before + -before % alignment:
            raise cursor.fault(f"is damaged: {entry.name} does not start where the tensor before it ends")
        if end > cursor.file.size:
            raise cursor.fault(f"is truncated: {entry.name} ends at byte {end:,} of {cursor.file.size:,}")
    if entries and cursor.file.size - ends[-1] >= alignment:
        raise cursor.fault(f"is damaged: {entries[-1].name} ends at byte {ends[-1]:,} of {cursor.file.size:,}")


def split_names(name: str) -> list[str]:
    """The files of the set that this one belongs to, in order."""
    match = SPLIT.fullmatch(name)
    if not match:
        return [name]
    stem, _, count, suffix = match.groups()
    if not 0 < int(count) <= MOST_SPLITS:
        raise CheckpointError(f"{name} claims to be one of {int(count):,} files, and the limit is {MOST_SPLITS:,}")
    return [f"{stem}-{number:05d}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def read_set(first: Path, opener: Opener = File) -> tuple[dict[str, Value], dict[str, StoredTensor]]:
    """The first file's keys, and the tensors of all."""
    paths = [first.with_name(name) for name in split_names(first.name)]
    headers = open_all(paths, lambda path: read_file(opener(path)))
    keys = headers[0][0]
    tensors: dict[str, StoredTensor] = {}
    for number, (path, (own_keys, own)) in enumerate(zip(paths, headers, strict=True)):
        place = [own_keys.get(f"split.{name}", 0) for name in ("no", "count")]
        if not all(type(value) is int for value in place) or (place[0], place[1] or 1) != (number, len(paths)):
            raise CheckpointError(
                f"{path} is not the part of a split set that its name says; "
                "keep all the files together, under their own names (NAME-00001-of-00003.gguf and so on)"
            )
        if twice := tensors.keys() & own.keys():
            raise CheckpointError(f"{min(twice)} is in {path} and in an earlier file; download the set again")
        tensors |= own
    expected = keys.get("split.tensors.count")
    if len(paths) > 1 and type(expected) is int and expected != len(tensors):
        raise CheckpointError(f"{paths[0]} and its splits have {len(tensors)} of {expected} tensors; fetch them again")
    return keys, tensors
