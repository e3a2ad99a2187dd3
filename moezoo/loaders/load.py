"""Streams a plan's tensors into its model, quantising on the way. At most one matrix is held beside the model."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from moezoo.errors import CheckpointError
from moezoo.formats import FORMATS
from moezoo.formats.floats import FLOAT_FORMATS, FLOATS
from moezoo.formats.panels import STRIP
from moezoo.formats.quantize import QUANTIZERS, NotFinite, quantize_packed
from moezoo.formats.weights import Codes, MixedLayouts, Weight, allocate_lasting
from moezoo.layers.linear import Matrix
from moezoo.loaders.memory import release_free_heap
from moezoo.loaders.plan import Item

BAND_VALUES = 1 << 21  # of a large matrix, read at a time


@dataclass(frozen=True)
class Storage:
    """The formats that the user asked for."""

    quantize: str | None = None  # a format, or two joined by "+": for the feed-forwards, and for the rest
    dtype: str = "auto"

    def format_for(self, item: Item, stored: str) -> str:
        if not item.is_quantizable:
            return "float32"
        if self.quantize is None:
            return self.dtype if stored in FLOAT_FORMATS and self.dtype != "auto" else stored
        inside, _, outside = self.quantize.partition("+")
        wanted = inside if item.in_feed_forward else outside or QUANTIZERS[inside].outside_feed_forward or inside
        is_kept = not FORMATS[stored].requantizable and FORMATS[stored].bits <= FORMATS[wanted].bits
        return stored if is_kept else wanted

    def format_of(self, item: Item) -> str:
        return self.format_for(item, item.format)

    def maps(self, item: Item) -> bool:
        return item.packed is not None and item.is_whole and item.is_matrix and self.format_of(item) == item.format

    def size(self, item: Item, stored: str) -> float:
        """In bytes."""
        return prod(item.shape) * FORMATS[self.format_for(item, stored)].bits / 8

    def private_bytes(self, item: Item) -> int:
        return 0 if self.maps(item) else int(self.size(item, item.format))


def progress(items: list[Item], description: str, show: bool = True) -> Iterator[Item]:
    """Yields the items under a progress bar, unless transformers' bars are switched off."""
    from transformers.utils.logging import is_progress_bar_enabled

    sizes = [prod(item.shape) for item in items]
    with tqdm(
        total=sum(sizes),
        desc=description,
        unit=" weights",
        unit_scale=True,
        disable=not (show and is_progress_bar_enabled()),
    ) as bar:
        for item, size in zip(items, sizes, strict=True):
            yield item
            bar.update(size)


def load_item(item: Item, storage: Storage, device: torch.device) -> None:
    """Gives the item's module its tensor."""
    if isinstance(item.module, Matrix) and item.is_matrix:
        weight = read_weight(item, storage)
        item.module.store(weight.map(lambda part: part.to(device), weight.shape))
        release_free_heap()
    else:
        values = item.read_floats().to(device)
        is_parameter = item.attribute in item.module._parameters
        setattr(item.module, item.attribute, nn.Parameter(values) if is_parameter else values)


def read_weight(item: Item, storage: Storage) -> Weight:
    format = storage.format_of(item)
    if storage.maps(item):
        return item.mapping
    if len(item.shape) == 3:
        return _read_stack(item, format)
    plain_rows = not item.packed and item.format in FLOAT_FORMATS and not item.source.transposed
    if plain_rows and item.is_whole and len(item.source.shares) == 1:
        return _read_in_bands(item, format)
    return encode(item, item.read_matrix(None), format)


def _read_stack(item: Item, format: str) -> Weight:
    indices = range(item.shape[0])
    if format in QUANTIZERS and format not in (item.format, *(piece.format for piece in item.pieces)):
        stack = Weight.stack([encode(item, item.read_matrix(0), format)], len(indices))
        for index in indices[1:]:  # all come from our quantiser, so they have the first one's layout
            encode(item, item.read_matrix(index), format, index, into=stack[index])
        return stack
    try:
        return Weight.stack((encode(item, item.read_matrix(index), format, index) for index in indices), len(indices))
    except MixedLayouts:
        warnings.warn(f"the experts of {item.name} differ in format, so they are held in float32", stacklevel=2)
        return Weight.stack((encode(item, item.read_matrix(index), "float32") for index in indices), len(indices))


def encode(item: Item, matrix: Tensor | Codes, format: str, index: int = 0, into: Weight | None = None) -> Weight:
    """`into` is for a matrix that will be quantised."""
    if isinstance(matrix, Codes) and matrix.format == format:
        return matrix.pack()
    values = matrix.values() if isinstance(matrix, Codes) else matrix
    if format in FLOATS:
        try:
            return FLOATS[format].cast(values)
        except OverflowError as error:
            raise ValueError(f"{item.stored_name(index)} has {error}") from None
    try:
        return quantize_packed(values, format, into)
    except NotFinite as error:
        raise CheckpointError(f"{item.stored_name(index)} cannot be quantised: {error}") from error


def _read_in_bands(item: Item, format: str) -> Weight:
    """An embedding table can be larger than a whole layer, so it is converted a band of rows at a time."""
    entry = item.entries[0]
    rows, cols = item.shape
    if entry.dtype == FLOAT_FORMATS.get(format):
        return Weight.of(entry.read())
    height = STRIP * max(1, BAND_VALUES // cols // STRIP)
    filled = 0  # of the first axis, which counts rows or panels of them
    for start in range(0, rows, height):
        band = encode(item, entry[start : start + height].read(), format)
        if start == 0:
            layouts = FORMATS[format].part_layouts(item.shape, band.block)
            parts = {name: allocate_lasting(layouts[name].shape, part.dtype) for name, part in band.parts.items()}
            whole = Weight(format, item.shape, block=band.block, **parts)
        for name, part in band.parts.items():
            whole.parts[name][filled:][: len(part)] = part
        filled += len(band.data)
    return whole
