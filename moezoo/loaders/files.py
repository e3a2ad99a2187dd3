"""The files of a checkpoint: JSON, safetensors headers, and the bytes of single tensors."""

import json
import mmap
import os
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, NoReturn, TypeVar
from weakref import WeakSet

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.native import read_on_threads
from moezoo.formats.weights import allocate
from moezoo.loaders.companions import ADAPTER_WEIGHTS
from moezoo.loaders.replacing import is_present

PACKED_INDEX = "moezoo.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ENTRY_POINTS = (PACKED_INDEX, SINGLE_FILE, INDEX)  # in order of precedence
DRAFT_FILES = ("mtp.safetensors", "model-mtp.safetensors", "model_mtp.safetensors")  # which an index may omit
FORMAT_VERSION = 1  # of the packed format: docs/format.md
LARGEST_JSON = 100 << 20
THREADED_READ = 1 << 18  # bytes
DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "U32": torch.uint32,
    "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip
PICKLES = ("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl")
T = TypeVar("T")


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


class File:
    """A file of tensors. It stays open, so that it can still be read after it is replaced or deleted.

    Past a share of the process's limit on open files, each further one is opened for each read instead.
    """

    descriptor = -1
    held: ClassVar[WeakSet["File"]] = WeakSet()

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        read_start(path, 64)
        with self.opened() as descriptor:
            self.status = os.fstat(descriptor)
            self.stamp = _stamp(self.status)
            if len(File.held) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 31) // 4:
                self.descriptor = os.dup(descriptor)
                File.held.add(self)
        self.size = self.stamp[0]

    @contextmanager
    def opened(self) -> Iterator[int]:
        try:
            if self.descriptor >= 0:
                yield self.descriptor
            else:
                with self.path.open("rb", buffering=0) as file:
                    yield file.fileno()
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from error

    def read(self, offset: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.read_into(memoryview(buffer), offset)
        return bytes(buffer)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.opened() as descriptor:
            while buffer.nbytes:
                part = buffer[: 1 << 30]
                is_read = part.nbytes >= THREADED_READ and read_on_threads(descriptor, offset, part)
                count = part.nbytes if is_read else os.preadv(descriptor, [part], offset)
                if count == 0 or not self.is_as_opened(os.fstat(descriptor)):
                    raise self.changed()
                buffer = buffer[count:]
                offset = offset + count

    @property
    def identity(self) -> tuple[int, ...]:
        """The same in another process only if the file has been neither replaced nor written to."""
        return self.status.st_ino, self.status.st_ctime_ns, *self.stamp

    def is_as_opened(self, status: os.stat_result) -> bool:
        return _stamp(status) == self.stamp and (self.descriptor >= 0 or os.path.samestat(status, self.status))

    def changed(self) -> CheckpointError:
        return CheckpointError(f"{self.path} was changed after it was opened; load the checkpoint again")

    def check(self) -> None:
        """Raises if the file was written to. It is no fault if its name was deleted, or now leads to another file."""
        with suppress(FileNotFoundError):
            status = os.fstat(self.descriptor) if self.descriptor >= 0 else self.path.stat()
            if os.path.samestat(status, self.status) and _stamp(status) != self.stamp:
                raise self.changed()

    @cached_property
    def mapping(self) -> mmap.mmap:
        with self.opened() as descriptor:
            if not self.is_as_opened(os.fstat(descriptor)):
                raise self.changed()
            return mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)  # a write to a weight never reaches the file

    def __del__(self, close: Any = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)

    def __deepcopy__(self, memo: dict) -> "File":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self.path} is an open file, and cannot be pickled")


Opener = Callable[[Path], File]


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def open_all(paths: list[Path], read: Callable[[Path], T]) -> list[T]:
    """Files that are not here yet are on the Hub, where each takes a round trip."""
    if all(path.exists() for path in paths):
        return list(map(read, paths))
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(read, paths))


def read_shard(file: File) -> dict[str, "Entry"]:
    """The tensors of a safetensors file."""
    try:
        if file.path.exists():
            with safe_open(file.path, "np", backend="pread"):  # checks the header, and that the tensors fill the file
                pass
        size = int.from_bytes(file.read(0, min(8, file.size)), "little")
        if 8 + size > min(file.size, LARGEST_JSON):
            raise ValueError("its header runs past its end")
        header = json.loads(file.read(8, size))
        file.metadata = header.pop("__metadata__", None) or {}
        for name, fields in header.items():
            if fields["dtype"] not in DTYPES:
                raise CheckpointError(f"{name} in {file.path} has a type that moezoo cannot read: {fields}")
        return {
            name: Entry(
                name, DTYPES[fields["dtype"]], tuple(fields["shape"]), file, 8 + size + fields["data_offsets"][0]
            )
            for name, fields in header.items()
        }
    except (SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{file.path} is truncated or is not safetensors ({error}); download it again") from error


@dataclass(frozen=True)
class Entry:
    """One stored tensor, not yet read."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    file: File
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
        return Entry(self.name, self.dtype, shape, self.file, self.offset + start * row_bytes)

    def read(self) -> Tensor:
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype)
        tensor = allocate(self.shape, self.dtype)
        self.file.read_into(bytes_of(tensor), self.offset)
        return tensor

    def map(self) -> Tensor:
        """The tensor in place: the OS reads its pages when they are used, and may drop them again."""
        if self.offset % self.dtype.itemsize or not self.nbytes:
            return self.read()
        flat = torch.frombuffer(self.file.mapping, dtype=self.dtype, count=prod(self.shape), offset=self.offset)
        return flat.view(self.shape)

    def expect(self, *shapes: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> "Entry":
        if self.shape not in shapes:
            raise self.wrong_shape(*shapes)
        if self.dtype not in dtypes:
            raise CheckpointError(
                f"{self.name} has type {self.dtype}; moezoo reads it as {', '.join(map(str, dtypes))}"
            )
        return self

    def wrong_shape(self, *shapes: tuple[int, ...]) -> CheckpointError:
        wanted = " or ".join(str(list(shape)) for shape in dict.fromkeys(shapes))
        return CheckpointError(
            f"{self.name} in {self.file.path.name} has shape {list(self.shape)}, but config.json implies {wanted}; "
            "check that the config belongs to these weights"
        )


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
    return next((folder / name for name in ENTRY_POINTS if is_present(folder / name)), None)


def shard_names(entry: Path) -> list[str]:
    return [SINGLE_FILE] if entry.name == SINGLE_FILE else sorted(set(read_index(entry)["weight_map"].values()))


def read_entries(folder: Path, opener: Opener = File, paths: Sequence[Path] = ()) -> dict[str, Entry]:
    """Every tensor of the checkpoint. Subfolders are not searched: GPT-OSS keeps a second copy in one."""
    entry = folder / SINGLE_FILE if list(paths[:1]) == [folder / SINGLE_FILE] else entry_point(folder)
    listed = read_index(entry)["weight_map"] if entry and entry.name != SINGLE_FILE else {}
    loose = paths or filter(is_present, folder.glob("[!.]*.safetensors"))
    found = [folder / name for name in shard_names(entry)] if entry else sorted(set(loose) - {folder / ADAPTER_WEIGHTS})
    if not found:
        if pickles := [path.name for pattern in PICKLES for path in folder.glob(pattern)]:
            raise CheckpointError(
                f"{folder} holds pickled weights ({pickles[0]}), which can run code and are never opened; "
                "use the safetensors release"
            )
        raise CheckpointError(f"{folder} has no {SINGLE_FILE} and no {INDEX}; download the safetensors weights")
    entries: dict[str, Entry] = {}
    for shard in open_all(found, lambda path: read_shard(opener(path))):
        for name, tensor in shard.items():
            if entries.setdefault(name, tensor) is not tensor:
                raise CheckpointError(
                    f"{name} is in both {entries[name].file.path} and {tensor.file.path}; remove the stale file"
                )
    for name, file in listed.items():
        if name not in entries:
            raise CheckpointError(f"{name} is missing from {folder / file}, where the index puts it; fetch it again")
    return entries
