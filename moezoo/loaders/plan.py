"""Matches every tensor of a model with a checkpoint's, from the headers alone, so that faults show before reading."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.formats.weights import FORMATS, Codes, Weight
from moezoo.layers.linear import Matrix
from moezoo.loaders.config import MOST_EXPERTS, config_errors
from moezoo.loaders.encodings import Encoded
from moezoo.loaders.files import Entry, File
from moezoo.loaders.names import DRAFT_RULE, feed_forwards, listed_in, model_tensors, our_rows
from moezoo.loaders.stacks import in_bytes
from moezoo.loaders.tables import as_held
from moezoo.models import Network
from moezoo.models.family import Family, Source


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
    in_feed_forward: bool = False
    in_indexer: bool = False
    is_sensitive: bool = False
    is_tied: bool = False  # an embedding table that is also the head
    source: Source = field(default_factory=lambda: Source("", ""))
    pieces: list[Encoded] = field(default_factory=list)  # one, or one for each expert
    packed: Packed | None = None
    stored_bits: float | None = None  # for each weight, with its share of the scales
    is_widened: bool = False  # see `Matrix`
    on_cpu: bool = False  # whatever the model's device

    @property
    def is_matrix(self) -> bool:
        return isinstance(self.module, Matrix) and self.attribute == "weight"

    @property
    def is_quantizable(self) -> bool:
        return self.is_matrix and bool(self.module.quantizable)

    @property
    def is_gate(self) -> bool:
        """Of an MLP or of experts."""
        return self.in_feed_forward and self.name.endswith(".gate_proj.weight")

    @property
    def is_whole(self) -> bool:
        return True

    @property
    def can_map(self) -> bool:
        return self.packed is not None

    @property
    def entries(self) -> list[Entry]:
        return list(self.packed.parts.values()) if self.packed else [e for piece in self.pieces for e in piece.entries]

    @property
    def format(self) -> str:
        """As stored. Experts that differ among themselves are widened: integers to int8, and others to float32."""
        formats = {self.packed.format} if self.packed else {piece.format for piece in self.pieces}
        return formats.pop() if len(formats) == 1 else "int8" if formats == {"int4", "int8"} else "float32"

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

    def unmap(self) -> None:
        """Lets go of a mapped file's pages, once no module holds them."""
        vars(self).pop("mapping", None)
        for entry in self.entries:
            vars(entry.file).pop("mapping", None)

    def stored_name(self, index: int) -> str:
        return self.name if self.packed else self.source.theirs.replace("{expert}", str(index))

    def read_matrix(self, index: int | None, rows: Tensor | None = None) -> Tensor | Codes:
        """The matrix, or the index-th of the stack; and of that, all rows or some."""
        if self.packed:
            weight = self.mapping if index is None else self.mapping[index]
            return FORMATS[weight.format].take_rows(weight, rows)
        piece, index = (self.pieces[index or 0], None) if "{expert}" in self.source.theirs else (self.pieces[0], index)
        matrix = self.read_piece(piece, index, rows)
        if isinstance(matrix, Codes) and matrix.format == "int4" and self.format == "int8":
            return in_bytes(matrix)
        return matrix

    def read_piece(self, piece: Encoded, index: int | None, rows: Tensor | None) -> Tensor | Codes:
        if len(self.source.shares) > 1:
            rows = our_rows(self.source, self.shape[-2])[slice(None) if rows is None else rows]
        if rows is None:
            return piece.read(index, slice(0, self.shape[-2]))
        start = int(rows.min()) // piece.row_step * piece.row_step
        stop = int(rows.max()) + 1
        span = piece.read(index, slice(start, stop))
        return span if torch.equal(rows, torch.arange(start, stop)) else _take(span, rows - start)

    def read_floats(self) -> Tensor:
        """A tensor that is no matrix. A table of ids stays whole numbers."""
        owner = self.module, self.attribute, self.stored_name(0)
        if self.packed:
            return as_held(self.packed.parts["data"].read(), *owner)
        values = [as_held(cast(Tensor, piece.read(None, slice(None))), *owner) for piece in self.pieces]
        stacked = torch.stack(values) if "{expert}" in self.source.theirs else values[0]
        if len(self.source.shares) == 1:
            return stacked
        return stacked.index_select(self.source.axis, our_rows(self.source, self.shape[self.source.axis]))


def _take(matrix: Tensor | Codes, rows: Tensor) -> Tensor | Codes:
    return matrix.take_rows(rows) if isinstance(matrix, Codes) else matrix[rows]


def build(
    family: Family, config: PreTrainedConfig, config_path: Path, draft: bool = False, device: str = "meta"
) -> Network:
    """On the meta device it has shapes, but no memory."""
    with config_errors(config_path, f"the `build` of {family.model_type}"), torch.device(device):
        network = family.build(config)
        network.mtp = family.draft(config) if draft and family.draft else None
        for layer, count in (getattr(config.get_text_config(), "experts_per_layer", None) or {}).items():
            if int(layer) < len(blocks_of(network)):  # the draft layer may not have been built
                _resize(moe_layers(network).get(int(layer)), count)
    return network


def blocks_of(network: Any) -> list[Any]:
    """The draft layer has the number after the last layer's."""
    return [*network.model.layers, *([network.mtp.block] if network.mtp else [])]


def moe_layers(network: Any) -> dict[int, Any]:
    """The feed-forwards that have a router, by their layer's number."""
    found = ((layer, mlp) for layer, block in enumerate(blocks_of(network)) for mlp in feed_forwards(block).values())
    return {layer: mlp for layer, mlp in found if hasattr(mlp, "router")}


def _resize(mlp: Any, count: int) -> None:
    """A layer that has been pruned to another number of experts than the rest."""
    if mlp is None:
        raise ValueError("experts_per_layer names a layer that has no experts")
    router = mlp.router
    if type(count) is not int or not router.top_k <= count // router.groups * router.top_groups or count > MOST_EXPERTS:
        raise ValueError(f"experts_per_layer cannot give a layer {count!r} experts")
    mlp.keep_experts([expert % mlp.experts.count for expert in range(count)])  # only the shapes matter yet


def model_items(network: nn.Module) -> list[Item]:
    """An item for each of the model's tensors, with no source yet."""
    roots = dict(
        in_feed_forward=feed_forwards(network),
        in_indexer=listed_in(network, "indexers"),
        is_sensitive=listed_in(network, "sensitive"),
    )
    members = {flag: {part for root in own.values() for part in root.modules()} for flag, own in roots.items()}
    items = []
    for name, module, attribute in model_tensors(network):
        is_matrix = isinstance(module, Matrix) and attribute == "weight"
        shape: Any = module.shape if is_matrix else tuple(getattr(module, attribute).shape)
        flags: Any = {flag: module in own for flag, own in members.items()}
        items.append(Item(name, module, attribute, shape, **flags))
    return items


class BaseCheckpoint(ABC):
    """A model's config and the table of its stored tensors."""

    path: Path  # a folder, or a GGUF file
    config_path: Path
    family: Family
    config: PreTrainedConfig
    fields: dict[str, Any]  # of config.json, as they are to be saved
    entries: dict[str, Entry]
    skippable: dict[str, str]  # the tensors that a load may leave alone, each with the rule that says so
    carries = True  # whether those can go into a safetensors file as they are

    @abstractmethod
    def find(self, item: Item) -> bool:
        """Gives the item its source, if the checkpoint has one."""

    @abstractmethod
    def missing(self, item: Item, network: Network) -> CheckpointError: ...

    @abstractmethod
    def generation_config(self) -> GenerationConfig: ...

    @abstractmethod
    def tokenizer(self) -> Any: ...

    @abstractmethod
    def side_files(self) -> dict[str, bytes]:
        """The tokenizer, chat template and licence, as a folder holds them."""

    def is_needless(self, name: str) -> bool:
        return False

    @property
    def files(self) -> list[File]:
        return list(dict.fromkeys(entry.file for entry in self.entries.values()))

    @property
    def has_draft(self) -> bool:
        return DRAFT_RULE in self.skippable.values()

    def plan(self, draft: bool = False) -> tuple[Network, list[Item], dict[str, Entry]]:
        """An empty model, the source of each of its tensors, and the stored tensors to carry into a saved copy."""
        network = build(self.family, self.config, self.config_path, draft)
        items = []
        for item in model_items(network):
            if self.find(item):
                items.append(item)
                network.tied &= item.module is not network.lm_head  # a stored head is used, whatever the config says
            elif not (network.tied and item.module is network.lm_head):
                raise self.missing(item, network)
        for item in items:
            item.is_tied = network.tied and item.module is network.model.embed_tokens
        used = {entry.name for item in items for entry in item.entries}
        if strays := sorted(filterfalse(self.is_needless, self.entries.keys() - used - self.skippable.keys())):
            more = f" (and {len(strays) - 1} more)" if len(strays) > 1 else ""
            raise CheckpointError(
                f"{strays[0]}{more} in {self.path} belongs to no part of the model; "
                "check that the config fits the weights"
            )
        unused = {name: entry for name, entry in self.entries.items() if name not in used}
        return network, items, unused if self.carries else {}
