"""Reads a GGUF tensor as one of ours, and undoes what the converter did to it."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd, prod

import torch
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats import FLOAT_FORMATS, GROUP
from moezoo.formats.panels import PANEL, STRIP
from moezoo.formats.weights import Codes, Weight, allocate, dtype_name, round_up
from moezoo.loaders.encodings import Encoded
from moezoo.loaders.encodings.stored import InFile
from moezoo.loaders.files import Entry, bytes_of
from moezoo.loaders.gguf.blocks import BlockType
from moezoo.loaders.gguf.header import StoredTensor

BAND_BYTES = 4 << 20  # read at a time, so that repacking finds them in cache
Transform = Callable[[Tensor], Tensor]


def shaped(tensor: StoredTensor, shape: tuple[int, ...], *others: tuple[int, ...]) -> StoredTensor:
    """In our shape. The file has that or one of the others, give or take axes of size 1."""

    def essence(sizes: tuple[int, ...]) -> list[int]:
        return [size for size in sizes if size != 1]

    if essence(tensor.shape) not in map(essence, (shape, *others)) or (tensor.blocks and tensor.shape[-1] != shape[-1]):
        raise CheckpointError(
            f"{tensor.entry.name} in {tensor.entry.file.path.name} has shape {list(tensor.shape)}, "
            f"but the file's keys imply {list(shape)}"
        )
    stored_shape = (*shape[:-1], *tensor.entry.shape[-2:]) if tensor.blocks else shape
    return StoredTensor(shape, replace(tensor.entry, shape=stored_shape), tensor.blocks)


def matrix(tensor: StoredTensor, reorder: Transform | None = None) -> Encoded:
    entry, blocks = tensor.entry, tensor.blocks
    if entry.dtype == torch.int32:
        raise CheckpointError(f"{entry.name} in {entry.file.path.name} has type I32, which no matrix of weights has")

    def read_rows(index: int | None, span: slice) -> Tensor:
        return reorder(entry[index].read())[span].contiguous() if reorder else entry[index][span].read()

    in_file = None if reorder else InFile(entry, blocks.repacking if blocks else None)
    if blocks is None:
        return Encoded(dtype_name(entry.dtype), [entry], read_rows, by_rows=not reorder, in_file=in_file)

    def read(index: int | None, span: slice) -> Codes:
        return _repacked(entry, blocks, read_rows(index, span)).unpack()

    def read_packed() -> Weight:
        return _repacked(entry, blocks, read_rows(None, slice(None))) if reorder else _in_bands(tensor, blocks)

    return Encoded(blocks.format, [entry], read, by_rows=not reorder, read_packed=read_packed, in_file=in_file)


def with_columns(stored: Encoded, columns: Tensor) -> Encoded:
    """Input i of the result is the stored column columns[i]. Runs of whole groups stay quantised."""
    run = gcd(len(columns), *(columns[:-1][columns.diff() != 1] + 1).tolist())
    is_kept = stored.format in FLOAT_FORMATS or run % GROUP == 0

    def read(index: int | None, span: slice) -> Tensor | Codes:
        matrix = stored.read(index, span)
        if not isinstance(matrix, Codes):
            return matrix[:, columns]
        return matrix.take_runs(columns[::run] // run) if is_kept else matrix.values()[:, columns]

    return Encoded(stored.format if is_kept else "float32", stored.entries, read, by_rows=stored.by_rows)


def floats(tensor: StoredTensor, transform: Transform | None) -> Encoded:
    """A tensor that is no matrix. A table of ids stays whole numbers."""
    if tensor.entry.dtype == torch.int32:
        return Encoded("int32", [tensor.entry], lambda *_: tensor.entry.read())

    def read(*_: object) -> Tensor:
        stored = values(tensor)
        try:
            return transform(stored) if transform else stored
        except ValueError as fault:
            raise CheckpointError(f"{tensor.entry.name} {fault}; the file is damaged") from fault

    return Encoded("float32", [tensor.entry], read)


def values(tensor: StoredTensor) -> Tensor:
    """float32"""
    if tensor.blocks is None:
        return tensor.entry.read().float()
    rows = tensor.entry.read().view(-1, *tensor.entry.shape[-2:])
    return _repacked(tensor.entry, tensor.blocks, rows).dequantize().view(tensor.shape)


def joined_keys_and_values(k_b: StoredTensor, v_b: StoredTensor) -> Encoded:
    """kv_b_proj from floats [head, latent, key] and [head, value, latent]"""
    dtype = k_b.entry.dtype if k_b.entry.dtype == v_b.entry.dtype else torch.float32

    def read(index: int | None, span: slice) -> Tensor:
        return torch.cat([k_b.entry.read().mT.to(dtype), v_b.entry.read().to(dtype)], 1).flatten(0, 1)[span]

    return Encoded(dtype_name(dtype), [k_b.entry, v_b.entry], read)


def _repacked(entry: Entry, blocks: BlockType, rows: Tensor) -> Weight:
    weight = blocks.repacking.empty((len(rows), rows.shape[1] * blocks.inputs))
    blocks.repacking.fill(rows, weight)
    return check_scales(weight, entry)


def _in_bands(tensor: StoredTensor, blocks: BlockType) -> Weight:
    """Some experts of a stack at a time, or some strips of a matrix."""
    entry = tensor.entry
    weight = blocks.repacking.empty(tensor.shape)
    is_stack = len(tensor.shape) == 3
    step = round_up(max(1, BAND_BYTES // prod(entry.shape[1:])), 1 if is_stack else STRIP)
    buffer = allocate(entry[:step].shape, torch.uint8)
    for start in range(0, entry.shape[0], step):
        band = entry[start : start + step]
        data = buffer[: band.shape[0]]
        entry.file.read_into(bytes_of(data), band.offset)
        span = slice(start, start + step) if is_stack else slice(start // PANEL, (start + step) // PANEL)
        blocks.repacking.fill(data, weight.map(lambda part, span=span: part[span], weight.shape))  # type: ignore[misc]
    return check_scales(weight, entry)


def check_scales(weight: Weight, entry: Entry) -> Weight:
    for part in (weight.scales, weight.mins):
        if part is None:
            continue
        low, high = part.aminmax()  # a NaN reaches both
        if high == 0xFF if part.dtype == torch.uint8 else not (low.isfinite() and high.isfinite()):
            raise CheckpointError(f"{entry.name} holds a scale that is infinite or not a number; the file is damaged")
    return weight
