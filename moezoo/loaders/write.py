"""Writes safetensors and JSON so that a file either has its whole content or does not exist."""

import json
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn

from moezoo.formats.weights import OPTIONAL_PARTS, Weight
from moezoo.layers.linear import Matrix
from moezoo.loaders import checksums
from moezoo.loaders.files import DTYPES, FORMAT_VERSION, Entry, bytes_of
from moezoo.loaders.names import part_name
from moezoo.loaders.safetensors import LAYOUTS_KEY, shard_layouts

DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
ALIGNMENT = 64  # a cache line: mapped weights are used where they lie


@dataclass(frozen=True)
class Pending:
    """A tensor that is made only when its turn comes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @staticmethod
    def of(tensor: Tensor) -> "Pending":
        return Pending(tensor.dtype, tuple(tensor.shape), partial(Tensor.detach, tensor))


class Contents:
    """The tensors of one file, and the layouts of those in our own format."""

    def __init__(self, metadata: dict[str, str] | None = None) -> None:
        self.tensors: dict[str, Pending | Entry] = {}
        self.layouts: dict[str, Any] = {}
        self.metadata = metadata or {}

    def add_packed(self, name: str, weight: Weight, is_widened: bool = False) -> None:
        optional = {part: True for part in OPTIONAL_PARTS if part in weight.parts}
        optional |= dict(widened=True) if is_widened else {}
        self.layouts[name] = dict(format=weight.format, shape=weight.shape, block=weight.block, **optional)
        for part, tensor in weight.parts.items():
            self.tensors[part_name(name, part)] = Pending.of(tensor)

    def add_module_tensor(self, name: str, module: nn.Module, attribute: str) -> None:
        if isinstance(module, Matrix) and attribute == "weight":
            self.add_packed(name, module.stored, module.is_widened)
        else:
            self.add_packed(name, Weight.of(getattr(module, attribute)))

    def carry(self, entries: dict[str, Entry]) -> None:
        """Tensors that go from file to file unchanged."""
        self.tensors |= entries
        for shard in {entry.file for entry in entries.values()}:
            self.layouts |= {name: layout for name, layout in shard_layouts(shard).items() if name in entries}

    def in_memory(self) -> "Contents":
        contents = Contents()
        contents.tensors = {name: Pending.of(tensor.read()) for name, tensor in self.tensors.items()}
        contents.layouts = self.layouts
        return contents

    def write(self, path: Path, with_checksum: bool = True) -> None:
        """safetensors' own writer needs every tensor in memory at once, and aligns none to a cache line."""
        # The format allows no gaps, so the tensors whose sizes keep the alignment go first.
        order = sorted(self.tensors.items(), key=lambda pair: (-_alignment(pair[1].nbytes), pair[0]))
        metadata = {"format": "pt"} | self.metadata
        if with_checksum:
            metadata[checksums.KEY] = checksums.BLANK
        if self.layouts:
            metadata |= {
                "moezoo.format_version": str(FORMAT_VERSION),
                LAYOUTS_KEY: json.dumps(self.layouts, sort_keys=True),
            }
        header: dict[str, Any] = {"__metadata__": metadata}
        end = 0
        for name, tensor in order:
            header[name] = dict(
                dtype=DTYPE_CODES[tensor.dtype], shape=tensor.shape, data_offsets=[end, end + tensor.nbytes]
            )
            end += tensor.nbytes
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        start = len(text).to_bytes(8, "little") + text
        with whole_file(path) as file:
            file.write(start)
            checksum = zlib.crc32(start)
            for _, tensor in order:
                if tensor.nbytes:
                    data = bytes_of(tensor.read().cpu().contiguous())
                    file.write(data)
                    checksum = zlib.crc32(data, checksum) if with_checksum else 0
            if with_checksum:
                file.seek(checksums.digits_at(start))
                file.write(f"{checksum:08x}".encode())


def _alignment(size: int) -> int:
    return min(size & -size, ALIGNMENT)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Replaces `path` in one step, so a model that is mapped from the old file keeps its bytes."""
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        if unfinished.exists():
            unfinished.unlink()


def json_file(name: str, fields: dict[str, Any]) -> dict[str, bytes]:
    try:
        return {name: (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()}
    except TypeError as error:
        culprit = next((key for key, value in fields.items() if not _is_json(value)), "a field")
        raise TypeError(f"cannot save {culprit} in {name}: {error}") from None


def _is_json(value: object) -> bool:
    try:
        return bool(json.dumps(value, sort_keys=True))
    except TypeError:
        return False


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_files(json_file(path.name, fields), path.parent)


def write_files(files: dict[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        with whole_file(folder / name) as file:
            file.write(data)


def unit_of(name: str) -> str:
    """The packed format has a file for each layer, and one for each of the parts outside the layers."""
    parts = name.split(".")
    return f"layer-{int(parts[2]):04d}" if parts[:2] == ["model", "layers"] else "mtp" if parts[0] == "mtp" else "outer"
