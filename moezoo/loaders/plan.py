"""Matches every tensor of a model with a checkpoint's, from the headers alone, so that faults show before reading."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.formats.weights import FORMATS, OPTIONAL_PARTS, Codes, PartLayout, Weight, dtype_name
from moezoo.layers.linear import Matrix
from moezoo.loaders.config import config_errors, read_config
from moezoo.loaders.encodings import FLOATS, Encoded, Encodings
from moezoo.loaders.files import Entry, Shard, read_entries
from moezoo.loaders.names import DRAFT_RULE, Names, children_called, model_tensors, our_rows, part_name, stored_rows
from moezoo.models import Network
from moezoo.models.family import Family, Source

LAYOUTS_KEY = "moezoo.layouts"  # in the metadata of a packed shard
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
SUFFIXES = re.compile(r"[._](blocks|scales?|scale_inv|packed|shape|zero_point|g_idx|qweight|qzeros|zeros|order)$")


class Packed(NamedTuple):
    """A tensor that is stored in our own layout."""

    format: str
    block: tuple[int, int]
    parts: dict[str, Entry]


@dataclass
class Item:
    """One tensor of the model, and where it is stored."""

    name: str
    module: nn.Module
    attribute: str
    shape: tuple[int, ...]
    in_feed_forward: bool = False  # anywhere under a block's `mlp`
    in_indexer: bool = False
    source: Source = field(default_factory=lambda: Source("", ""))
    pieces: list[Encoded] = field(default_factory=list)  # one, or one for each expert
    packed: Packed | None = None
    on_cpu: bool = False  # whatever the model's device

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.module, Matrix) and self.attribute == "weight"

    @property
    def is_quantizable(self) -> bool:
        return self.is_matrix and bool(self.module.quantizable)

    @property
    def is_whole(self) -> bool:
        return True

    @property
    def entries(self) -> list[Entry]:
        return list(self.packed.parts.values()) if self.packed else [e for piece in self.pieces for e in piece.entries]

    @property
    def format(self) -> str:
        """As stored. Experts that differ among themselves are widened to float32."""
        formats = {self.packed.format} if self.packed else {piece.format for piece in self.pieces}
        return formats.pop() if len(formats) == 1 else "float32"

    @property
    def has_order(self) -> bool:
        """Whether an order of the inputs is stored with it."""
        return "order" in self.packed.parts if self.packed else any(piece.has_order for piece in self.pieces)

    @cached_property
    def mapping(self) -> Weight:
        assert self.packed
        format, block, entries = self.packed
        weight = Weight(format, self.shape, block=block, **{part: entry.map() for part, entry in entries.items()})
        if weight.order is not None and not (weight.order.sort().values == torch.arange(self.shape[-1])).all():
            raise CheckpointError(f"{entries['order'].name} is not an order of the inputs; the file is damaged")
        return weight

    def stored_name(self, index: int) -> str:
        return self.name if self.packed else self.source.theirs.replace("{expert}", str(index))

    def read_matrix(self, index: int | None, rows: Tensor | None = None) -> Tensor | Codes:
        """The matrix, or the index-th of the stack; and of that, all rows or some."""
        if self.packed:
            weight = self.mapping if index is None else self.mapping[index]
            return FORMATS[weight.format].take_rows(weight, rows)
        piece, index = (self.pieces[index or 0], None) if "{expert}" in self.source.theirs else (self.pieces[0], index)
        if len(self.source.shares) > 1:
            rows = our_rows(self.source, self.shape[-2])[slice(None) if rows is None else rows]
        if rows is None:
            return piece.read(index, slice(0, self.shape[-2]))
        start = int(rows.min()) // piece.row_step * piece.row_step
        stop = int(rows.max()) + 1
        span = piece.read(index, slice(start, stop))
        return span if torch.equal(rows, torch.arange(start, stop)) else _take(span, rows - start)

    def read_floats(self) -> Tensor:
        """A tensor that is no matrix."""
        values = [entry.read().float() for entry in self.entries]
        stacked = torch.stack(values) if "{expert}" in self.source.theirs else values[0]
        return stacked if len(self.source.shares) == 1 else stacked[..., our_rows(self.source, self.shape[-1])]


def _take(matrix: Tensor | Codes, rows: Tensor) -> Tensor | Codes:
    return matrix.take_rows(rows) if isinstance(matrix, Codes) else matrix[rows]


def build(family: Family, config: PreTrainedConfig, folder: Path, draft: bool = False) -> Network:
    """The model on the meta device: shapes, but no memory."""
    with config_errors(folder / "config.json"), torch.device("meta"):
        network = family.build(config)
        network.mtp = family.draft(config) if draft and family.draft else None
    return network


def model_items(network: nn.Module) -> list[Item]:
    """An item for each of the model's tensors, with no source yet."""
    feed_forward = {part for mlp in children_called(network, "mlp").values() for part in mlp.modules()}
    indexing = {part for indexer in children_called(network, "indexer").values() for part in indexer.modules()}
    items = []
    for name, module, attribute in model_tensors(network):
        shape = tuple(getattr(module, attribute).shape)
        if isinstance(module, Matrix) and attribute == "weight":  # whose tensor may be packed
            shape = module.shape
        items.append(Item(name, module, attribute, shape, module in feed_forward, module in indexing))
    return items


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.family, self.config, self.fields = read_config(folder)
        settings = self.fields.get("quantization_config") or getattr(
            self.config.get_text_config(), "quantization_config", None
        )
        self.encodings = Encodings({}, settings)  # an unknown format is reported ahead of its unknown tensors
        self.entries = self.encodings.entries = read_entries(folder)
        with config_errors(folder / "config.json"):
            self.names = Names(self.family, self.config)
        self.skippable = self.names.skipped(self.entries)

    @property
    def has_draft(self) -> bool:
        return DRAFT_RULE in self.skippable.values()

    @cached_property
    def layouts(self) -> dict[str, Any]:
        shards = {entry.shard.path: entry.shard for entry in self.entries.values()}
        return {name: layout for shard in shards.values() for name, layout in shard_layouts(shard).items()}

    def plan(self, draft: bool = False) -> tuple[Network, list[Item], dict[str, Entry]]:
        """An empty model, the source of each of its tensors, and the stored tensors that it leaves alone."""
        network = build(self.family, self.config, self.folder, draft)
        items = []
        for item in model_items(network):
            if self.find(item):
                items.append(item)
                network.tied &= item.module is not network.lm_head  # a stored head is used, whatever the config says
            elif not (network.tied and item.module is network.lm_head):
                stored = self.names.sources(item.name)[0].theirs.replace("{expert}", "0")
                strays = sorted(self.entries.keys() - self.skippable.keys() - self.all_names(network))
                also = f", and {strays[0]} belongs to no part of the model" if strays else ""
                raise CheckpointError(
                    f"{stored} is missing from {self.folder}{also}; check that the config fits the weights"
                )
        used = {entry.name for item in items for entry in item.entries}
        if strays := sorted(filterfalse(self.is_empty_bias, self.entries.keys() - used - self.skippable.keys())):
            more = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
            raise CheckpointError(
                f"{strays[0]}{more} in {self.folder} belongs to no part of the model; "
                "check that the config fits the weights"
            )
        return network, items, {name: entry for name, entry in self.entries.items() if name not in used}

    def is_empty_bias(self, name: str) -> bool:
        """Older GPTQ writers give every matrix a bias, of zeros if the model has none."""
        beside_gptq = name.endswith(".bias") and f"{name.removesuffix('bias')}qweight" in self.entries
        return beside_gptq and self.entries[name].dtype in FLOATS and not self.entries[name].read().any()

    def all_names(self, network: Network) -> set[str]:
        """The stored names that resemble one of the model's, for pointing at a renamed tensor."""
        stems = {source.theirs for name, *_ in model_tensors(network) for source in self.names.sources(name)}
        stems |= {name for name, *_ in model_tensors(network)}

        def resembles(name: str) -> bool:
            name = EXPERT_NUMBER.sub("{expert}", name)
            return any(
                candidate in stems for candidate in (name, *(SUFFIXES.sub(end, name) for end in ("", ".weight")))
            )

        return set(filter(resembles, self.entries))

    def find(self, item: Item) -> bool:
        if item.name in self.layouts:
            item.packed = packed_parts(item, self.layouts[item.name], self.entries)
            return True
        for source in self.names.sources(item.name):
            by_expert = "{expert}" in source.theirs
            shape = list(item.shape[by_expert:])
            axis = -2 if item.is_matrix else -1
            shape[axis] = stored_rows(source, shape[axis])
            names = [source.theirs.replace("{expert}", str(i)) for i in range(item.shape[0] if by_expert else 1)]
            found = [self.find_piece(item, name, tuple(shape), source.transposed) for name in names]
            if any(found):
                if None in found:
                    raise CheckpointError(
                        f"{names[found.index(None)]} is missing from {self.folder}; download it again"
                    )
                item.source = source
                item.pieces = [piece for piece in found if piece]
                return True
        return False

    def find_piece(self, item: Item, name: str, shape: tuple[int, ...], transposed: bool) -> Encoded | None:
        if item.is_matrix:
            return self.encodings.find(name, shape, transposed)
        if entry := self.entries.get(name):
            return Encoded(dtype_name(entry.dtype), [entry.expect(shape, dtypes=FLOATS)], lambda *_: entry.read())
        return None


def shard_layouts(shard: Shard) -> dict[str, Any]:
    with config_errors(shard.path):
        return {**json.loads(shard.metadata.get(LAYOUTS_KEY, "{}"))}


def packed_parts(item: Item, layout: Any, entries: dict[str, Entry]) -> Packed:
    """Checks a tensor of our own format against its declared layout."""
    try:
        format = layout["format"]
        height, width = layout["block"]
        if tuple(layout["shape"]) != item.shape:
            raise CheckpointError(
                f"{item.name} has shape {layout['shape']}, but config.json implies {list(item.shape)}"
            )
        if item.is_matrix:
            expected = FORMATS[format].part_layouts(item.shape, (height, width))
        else:
            expected = {"data": PartLayout(item.shape, FLOATS)}
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{item.name} has a layout that this moezoo cannot read: {layout}") from error
    parts = {}
    for part, (shape, dtypes) in expected.items():
        name = part_name(item.name, part)
        if part not in OPTIONAL_PARTS or layout.get(part):
            if name not in entries:
                raise CheckpointError(f"{name} is missing; convert the model again")
            parts[part] = entries[name].expect(shape, dtypes=dtypes)
    return Packed(format, (height, width), parts)
