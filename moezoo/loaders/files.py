"""The files of a checkpoint folder: JSON, safetensors headers, and the bytes of single tensors."""

import json
import mmap
import os
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.native import read_on_threads
from moezoo.formats.weights import allocate

PACKED_INDEX = "moezoo.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ENTRY_POINTS = (PACKED_INDEX, SINGLE_FILE, INDEX)  # in order of precedence
FORMAT_VERSION = 1  # of the packed format: docs/format.md
LARGEST_JSON = 100 << 20
THREADED_READ = 1 << 18  # bytes
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
OTHER_FORMATS = {
    "GGUF, which moezoo does not read": ("*.gguf",),
    "pickled weights, which can run code and are never opened": ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl"),
}


def read_start(path: Path, size: int) -> bytes:
    if not path.is_file():  # a pipe would hang
        raise CheckpointError(f"{path} is missing; download or copy the checkpoint again")
    try:
        with path.open("rb") as file:
            start = file.read(min(size, path.stat().st_size))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder")
    return start


def read_json(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(read_start(path, LARGEST_JSON), object_hook=_special_float)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); repair it or download it again") from error
    if not isinstance(fields, dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(fields).__name__}")
    return fields


def _special_float(fields: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


class Shard:
    """One safetensors file. It stays open, so its tensors can still be read after it is replaced or deleted."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.descriptor = -1
        header_size = int.from_bytes(read_start(path, 64)[:8], "little")
        try:
            with safe_open(path, "np", backend="pread"):  # checks the header, and that the tensors fill the file
                self.descriptor = os.open(path, os.O_RDONLY)
            header = json.loads(os.pread(self.descriptor, header_size, 8))
        except (SafetensorError, OSError, ValueError) as error:
            raise CheckpointError(f"{path} is truncated or is not safetensors ({error}); download it again") from error
        self.stamp = self._stamp()
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        self.header = header
        self.data_start = 8 + header_size

    def entries(self) -> dict[str, "Entry"]:
        entries = {}
        for name, fields in self.header.items():
            if not isinstance(fields, dict) or str(fields["dtype"]) not in DTYPES:
                raise CheckpointError(f"{name} in {self.path} has a type that moezoo cannot read: {fields}")
            offset = self.data_start + fields["data_offsets"][0]
            entries[name] = Entry(name, DTYPES[fields["dtype"]], tuple(fields["shape"]), self, offset)
        return entries

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer.nbytes:
            part = buffer[: 1 << 30]
            try:
                is_read = part.nbytes >= THREADED_READ and read_on_threads(self.descriptor, offset, part)
                count = part.nbytes if is_read else os.preadv(self.descriptor, [part], offset)
            except OSError as error:
                raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from error
            if count == 0 or self._stamp() != self.stamp:
                raise CheckpointError(f"{self.path} was changed after it was opened; load the checkpoint again")
            buffer = buffer[count:]
            offset = offset + count

    @cached_property
    def mapping(self) -> mmap.mmap:
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY)  # a write to a weight never reaches the file

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def __deepcopy__(self, memo: dict) -> "Shard":
        return self

    def __reduce__(self) -> tuple:
        return Shard, (self.path,)


@dataclass(frozen=True)
class Entry:
    """One stored tensor, not yet read."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    shard: Shard
    offset: int

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, index: int | slice | None) -> "Entry":
        """Narrows the first axis. None leaves the tensor whole."""
        if index is None:
            return self
        rows = range(self.shape[0])[index]
        row_bytes = prod(self.shape[1:]) * self.dtype.itemsize
        start, shape = (rows, self.shape[1:]) if isinstance(rows, int) else (rows.start, (len(rows), *self.shape[1:]))
        return Entry(self.name, self.dtype, shape, self.shard, self.offset + start * row_bytes)

    def read(self) -> Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        tensor = allocate(self.shape, self.dtype)
        self.shard.read_into(bytes_of(tensor), self.offset)
        return tensor

    def map(self) -> Tensor:
        """The tensor in place: the OS reads its pages when they are used, and may drop them again."""
        if self.offset % self.dtype.itemsize or not self.nbytes:
            return self.read()
        flat = torch.frombuffer(self.shard.mapping, dtype=self.dtype, count=prod(self.shape), offset=self.offset)
        return flat.view(self.shape)

    def expect(self, *shapes: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> "Entry":
        if self.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
            raise CheckpointError(
                f"{self.name} in {self.shard.path.name} has shape {list(self.shape)}, "
                f"but config.json implies {wanted}; "
                "check that the config belongs to these weights"
            )
        if self.dtype not in dtypes:
            raise CheckpointError(
                f"{self.name} has type {self.dtype}; moezoo reads it as {', '.join(map(str, dtypes))}"
            )
        return self


def bytes_of(tensor: Tensor) -> memoryview:
    return tensor.detach().reshape(-1).view(torch.uint8).numpy().data


def read_index(path: Path) -> dict[str, Any]:
    index = read_json(path)
    files = index.get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise CheckpointError(f"{path} has no weight_map from tensor names to file names; download it again")
    for name in set(files.values()):
        if (
            name.startswith("/")
            or ".." in PurePosixPath(name).parts
            or "\\" in name
            or not name.isprintable()
            or len(name) > 200
        ):
            raise CheckpointError(f"{path} points outside its folder, to {name!r}; put shards beside it")
    if path.name == PACKED_INDEX and (version := index.get("format_version")) != FORMAT_VERSION:
        raise CheckpointError(f"{path} has format version {version!r}, and moezoo reads {FORMAT_VERSION}; upgrade it")
    return index


def entry_point(folder: Path) -> Path | None:
    return next((folder / name for name in ENTRY_POINTS if os.path.lexists(folder / name)), None)


def shard_names(entry: Path) -> list[str]:
    return [SINGLE_FILE] if entry.name == SINGLE_FILE else sorted(set(read_index(entry)["weight_map"].values()))


def read_entries(folder: Path) -> dict[str, Entry]:
    """Every tensor of the checkpoint. Subfolders are not searched: GPT-OSS keeps a second copy in one."""
    entry = entry_point(folder)
    listed = read_index(entry)["weight_map"] if entry and entry.name != SINGLE_FILE else {}
    paths = [folder / name for name in shard_names(entry)] if entry else sorted(folder.glob("[!.]*.safetensors"))
    if not paths:
        for kind, patterns in OTHER_FORMATS.items():
            if found := [path.name for pattern in patterns for path in folder.glob(pattern)]:
                raise CheckpointError(f"{folder} holds {kind} ({found[0]}); use the safetensors release")
        raise CheckpointError(f"{folder} has no {SINGLE_FILE} and no {INDEX}; download the safetensors weights")
    entries: dict[str, Entry] = {}
    for path in paths:
        for name, tensor in Shard(path).entries().items():
            if entries.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"{name} is in both {entries[name].shard.path} and {path}; remove the stale file")
    for name, file in listed.items():
        if name not in entries:
            raise CheckpointError(f"{name} is missing from {folder / file}, where the index puts it; fetch it again")
    return entries
