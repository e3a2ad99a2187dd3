"""A folder of safetensors: a publisher's, a quantiser's, or one in our packed format."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from moezoo.errors import CheckpointError
from moezoo.formats.weights import FORMATS, OPTIONAL_PARTS, PartLayout, dtype_name
from moezoo.loaders import companions
from moezoo.loaders.config import config_errors, read_fields, read_generation_config
from moezoo.loaders.encodings import FLOATS, Encoded, Stored, find_encoded, mlx
from moezoo.loaders.files import DRAFT_FILES, Entry, File, Opener, read_entries, read_shard
from moezoo.loaders.names import DRAFT_RULE, Names, model_tensors, part_name, stored_rows
from moezoo.loaders.overrides import NO_OVERRIDES, Overrides
from moezoo.loaders.plan import BaseCheckpoint, Item, Packed
from moezoo.loaders.tables import ID_TYPES, is_table
from moezoo.models import Network

LAYOUTS_KEY = "moezoo.layouts"  # in the metadata of a packed shard
EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")
SUFFIXES = re.compile(
    r"[._](blocks|scales?|scale_inv|scale_2|global_scale|biases|packed|shape|zero_point|g_idx|qweight|qzeros|zeros"
    r"|order|mins|subscales)$"
)


class Checkpoint(BaseCheckpoint):
    def __init__(
        self,
        folder: Path,
        opener: Opener = File,
        shards: Sequence[Path] = (),  # the weights' files, where the folder may not have them yet
        overrides: Overrides = NO_OVERRIDES,
    ) -> None:
        self.path = folder
        self.config_path = folder / "config.json"
        self.family, self.config, self.fields = overrides.parse(read_fields(folder), self.config_path)
        text = self.config.get_text_config()
        self.stored = Stored({}, self.fields.get("quantization_config") or getattr(text, "quantization_config", None))
        self.entries = self.stored.entries = read_entries(folder, opener, shards)
        with config_errors(self.config_path):
            self.names = Names(self.family, self.config)
        if self.family.draft and DRAFT_RULE not in self.names.skipped(self.entries).values():
            for path in (folder / name for name in DRAFT_FILES):
                if path.exists() or path in shards:
                    self.entries |= read_shard(opener(path)) | self.entries
        if halves := mlx.by_head(self.entries):
            self.entries |= halves
            text.split_kv_b = self.fields.get("text_config", self.fields)["split_kv_b"] = True
        self.skippable = self.names.skipped(self.entries)

    @property
    def is_as_transformers_names_it(self) -> bool:
        is_pruned = bool(getattr(self.config.get_text_config(), "experts_per_layer", None))
        return not is_pruned and read_fields(self.path).get("model_type") == self.family.model_type

    def generation_config(self) -> GenerationConfig:
        return read_generation_config(self.path, self.config)

    def tokenizer(self) -> Any:
        return companions.read_tokenizer(self.path, self.config)

    def side_files(self) -> dict[str, bytes]:
        return companions.side_files(self.path)

    @cached_property
    def layouts(self) -> dict[str, Any]:
        return {name: layout for file in self.files for name, layout in shard_layouts(file).items()}

    def missing(self, item: Item, network: Network) -> CheckpointError:
        stored = self.names.sources(item.name)[0].theirs.replace("{expert}", "0")
        strays = sorted(self.entries.keys() - self.skippable.keys() - self.all_names(network))
        also = f", and {strays[0]} belongs to no part of the model" if strays else ""
        return CheckpointError(
            f"{stored} is missing from {self.path}{also}; check that the config fits the weights{self.stored.hint()}"
        )

    def is_needless(self, name: str) -> bool:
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
            item.is_widened = self.layouts[item.name].get("widened") is True
            item.stored_bits = 8 * sum(entry.nbytes for entry in item.entries) / prod(item.shape)
            return True
        for source in self.names.sources(item.name):
            by_expert = "{expert}" in source.theirs
            shape = list(item.shape[by_expert:])
            axis = -2 if item.is_matrix else source.axis
            shape[axis] = stored_rows(source, shape[axis])
            names = [source.theirs.replace("{expert}", str(i)) for i in range(item.shape[0] if by_expert else 1)]
            found = [self.find_piece(item, name, tuple(shape), source.transposed) for name in names]
            if any(found):
                if None in found:
                    raise CheckpointError(f"{names[found.index(None)]} is missing from {self.path}; download it again")
                item.source = source
                item.pieces = [piece for piece in found if piece]
                item.stored_bits = 8 * sum(entry.nbytes for entry in item.entries) / prod(shape) / len(names)
                return True
        return False

    def find_piece(self, item: Item, name: str, shape: tuple[int, ...], transposed: bool) -> Encoded | None:
        if item.is_matrix:
            return find_encoded(self.stored, name, shape, transposed)
        if entry := self.entries.get(name):
            dtypes = ID_TYPES if is_table(item.module, item.attribute) else FLOATS
            return Encoded(dtype_name(entry.dtype), [entry.expect(shape, dtypes=dtypes)], lambda *_: entry.read())
        return None


def shard_layouts(shard: File) -> dict[str, Any]:
    with config_errors(shard.path):
        return {**json.loads(shard.metadata.get(LAYOUTS_KEY, "{}"))}


def packed_parts(item: Item, layout: Any, entries: dict[str, Entry]) -> Packed:
    """Checks a tensor of our own format against its declared layout."""
    try:
        format = layout["format"]
        holds_ids = not item.is_matrix and is_table(item.module, item.attribute)
        if not isinstance(format, str) or format not in (["int64"] if holds_ids else FORMATS):
            raise CheckpointError(f"{item.name} has the format {format!r}, which this moezoo does not know")
        height, width = layout["block"]
        if tuple(layout["shape"]) != item.shape:
            raise CheckpointError(
                f"{item.name} has shape {layout['shape']}, but config.json implies {list(item.shape)}"
            )
        if item.is_matrix:
            expected = FORMATS[format].part_layouts(item.shape, (height, width))
        else:
            expected = {"data": PartLayout(item.shape, (torch.int64,) if holds_ids else FLOATS)}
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
