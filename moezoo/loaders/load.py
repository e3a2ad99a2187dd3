"""Streams a plan's tensors into its model, quantising on the way. A worker holds one matrix beside the model."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from moezoo.errors import CheckpointError
from moezoo.formats import FORMATS
from moezoo.formats.floats import FLOAT_FORMATS, FLOATS
from moezoo.formats.panels import STRIP
from moezoo.formats.quantize import QUANTIZERS, NotFinite, quantize_packed
from moezoo.formats.weights import Codes, MixedLayouts, Weight, allocate_lasting
from moezoo.kernels.threads import worker_pool
from moezoo.layers.linear import Embedding, Head, Matrix
from moezoo.loaders.memory import release_free_heap
from moezoo.loaders.plan import Item
from moezoo.loaders.stacks import CommonForm

BAND_VALUES = 1 << 21  # of a large matrix, read at a time
QUANTIZING_WORKERS = 16  # at most


def is_quantization(quantize: str) -> bool:
    formats = quantize.split("+")
    return len(formats) <= 3 and all(name in QUANTIZERS or (i and name == "bfloat16") for i, name in enumerate(formats))


@dataclass(frozen=True)
class Storage:
    """The formats that the user asked for."""

    quantize: str | None = None  # up to three formats joined by "+": for feed-forwards, for mixers, and for the head
    dtype: str = "auto"
    widen: bool = False  # quantised weights become floats

    def format_for(self, item: Item, stored: str) -> str:
        if not item.is_quantizable:
            return "float32"
        if self.widen and stored not in FLOAT_FORMATS:
            return "bfloat16" if self.dtype == "auto" else self.dtype
        if self.quantize is None:
            return self.dtype if stored in FLOAT_FORMATS and self.dtype != "auto" else stored
        wanted = self.wanted_for(item, self.quantize.split("+"))
        is_kept = not FORMATS[stored].requantizable and FORMATS[stored].bits <= FORMATS[wanted].bits
        return stored if is_kept or item.is_widened else wanted

    @staticmethod
    def wanted_for(item: Item, formats: list[str]) -> str:
        if item.in_feed_forward:
            return formats[0]
        if len(formats) == 1 or (item.is_sensitive and formats[1] in QUANTIZERS):
            return QUANTIZERS[formats[0]].outside_feed_forward or formats[0]
        return formats[-1] if isinstance(item.module, Embedding | Head) else formats[1]

    def format_of(self, item: Item) -> str:
        return self.format_for(item, item.format)

    def maps(self, item: Item) -> bool:
        return item.is_matrix and self.format_of(item) == item.format and item.can_map

    def size(self, item: Item, stored: str) -> float:
        """In bytes."""
        format = self.format_for(item, stored)
        is_as_stored = format == stored and stored not in FLOAT_FORMATS
        return prod(item.shape) * ((is_as_stored and item.stored_bits) or FORMATS[format].bits) / 8

    def private_bytes(self, item: Item) -> int:
        return 0 if self.maps(item) else int(self.size(item, item.format))


def progress(items: list[Item], description: str, show: bool = True) -> Iterator[Item]:
    """Yields the items under a progress bar, unless transformers' bars are switched off."""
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


def counted(layers: int, description: str) -> Iterable[int]:
    """The same for the numbers of so many layers."""
    return tqdm(range(layers), description, unit=" layers", disable=not is_progress_bar_enabled())


def load_items(items: list[Item], storage: Storage, device: torch.device, show_progress: bool) -> None:
    def load(item: Item) -> None:
        load_item(item, storage, torch.device("cpu") if item.on_cpu else device)

    if not storage.quantize or device.type != "cpu":  # each worker would hold a whole stack on its way to a device
        for item in progress(items, "Loading", show_progress):
            load(item)
        return
    with worker_pool(QUANTIZING_WORKERS) as pool:
        try:
            loaded = pool.map(load, items)
            for _ in progress(items, "Loading", show_progress):
                next(loaded)
        finally:
            pool.shutdown(cancel_futures=True)


def load_item(item: Item, storage: Storage, device: torch.device) -> None:
    """Gives the item's module its tensor."""
    if isinstance(item.module, Matrix) and item.is_matrix:
        weight = read_weight(item, storage)
        item.module.store(weight.map(lambda part: part.to(device), weight.shape))
        item.module.is_widened = item.is_widened
        release_free_heap()
    else:
        values = item.read_floats().to(device)
        is_parameter = item.attribute in item.module._parameters
        setattr(item.module, item.attribute, nn.Parameter(values) if is_parameter else values)


def read_weight(item: Item, storage: Storage) -> Weight:
    format = storage.format_of(item)
    if storage.maps(item):
        return item.mapping
    piece = item.pieces[0] if len(item.pieces) == 1 and item.is_whole and len(item.source.shares) == 1 else None
    if piece and piece.read_packed and format == piece.format:
        return piece.read_packed()
    if len(item.shape) == 3:
        return _read_stack(item, format)
    if piece and piece.by_rows and format != piece.format:
        return in_bands(item.shape, lambda rows: encode(item, item.read_matrix(None, rows), format))
    return encode(item, item.read_matrix(None), format)


def _read_stack(item: Item, format: str) -> Weight:
    indices = range(item.shape[0])
    if format in QUANTIZERS and format not in (item.format, *(piece.format for piece in item.pieces)):
        stack = Weight.stack([encode(item, item.read_matrix(0), format)], len(indices))
        for index in indices[1:]:  # all come from our quantiser, so they have the first one's layout
            encode(item, item.read_matrix(index), format, index, into=stack[index])
        return stack
    with suppress(MixedLayouts):
        return Weight.stack((encode(item, item.read_matrix(index), format, index) for index in indices), len(indices))
    try:
        form = CommonForm.of(map(item.read_matrix, indices))
        return Weight.stack(
            (encode(item, form.fit(item.read_matrix(index)), format) for index in indices), len(indices)
        )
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


def in_bands(shape: tuple[int, ...], make: Callable[[Tensor | None], Weight]) -> Weight:
    """An embedding table can be larger than a whole layer, so it is made a band of rows at a time. None is all rows."""
    rows, cols = shape
    height = STRIP * max(1, BAND_VALUES // cols // STRIP)
    if rows <= height:
        return make(None)
    filled = 0  # of the first axis, which counts rows or panels of them
    for start in range(0, rows, height):
        band = make(torch.arange(start, min(start + height, rows)))
        if start == 0:
            layouts = FORMATS[band.format].part_layouts(shape, band.block)
            parts = {name: allocate_lasting(layouts[name].shape, part.dtype) for name, part in band.parts.items()}
            whole = Weight(band.format, shape, block=band.block, **parts)
        for name, part in band.parts.items():
            whole.parts[name][filled:][: len(part)] = part
        filled += len(band.data)
    return whole
