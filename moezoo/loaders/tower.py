"""Finds a checkpoint's vision tower from the headers alone. Its weights are read only when an image comes."""

import json
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from moezoo.errors import CheckpointError
from moezoo.formats import FLOAT_FORMATS
from moezoo.formats.weights import dtype_name
from moezoo.loaders.adapters import Adapter
from moezoo.loaders.config import config_errors, parse_config
from moezoo.loaders.encodings import FLOATS, Encoded, Stored, find_encoded
from moezoo.loaders.files import File
from moezoo.loaders.gguf.checkpoint import GgufCheckpoint
from moezoo.loaders.gguf.mmproj import MmprojFile, find_mmproj
from moezoo.loaders.hub import Location
from moezoo.loaders.load import Storage, load_item, read_weight
from moezoo.loaders.memory import check_fits
from moezoo.loaders.plan import BaseCheckpoint, Item, model_items
from moezoo.loaders.safetensors import Checkpoint
from moezoo.loaders.write import Pending, json_file
from moezoo.models.gguf_keys import Fields
from moezoo.models.vision import PatchProjection, Tower, Vision

PROCESSOR_FILE = "preprocessor_config.json"
JOINT_PROCESSOR_FILE = "processor_config.json"  # newer saves have the same settings under "image_processor" here
ADAPTED = "its adapter also changes the vision tower, which moezoo does not apply; merge the adapter in transformers"


@dataclass
class StoredTower:
    build: Callable[[], Tower]  # on the meta device
    pieces: dict[str, Encoded]  # by the names of its tensors
    processor_fields: Fields
    # From an mmproj file: what a saved folder must gain in order to see
    tensors: dict[str, Pending] = field(default_factory=dict)
    side_files: dict[str, bytes] = field(default_factory=dict)
    files: list[File] = field(default_factory=list)

    def load(self) -> Tower:
        """On the CPU, as it is stored."""
        tower = self.build()
        items = [replace(item, pieces=[self.pieces[item.name]]) for item in model_items(tower)]
        check_fits(sum(map(Storage().private_bytes, items)), {})
        for item in items:
            load_item(item, Storage(), torch.device("cpu"))
        return tower.requires_grad_(False).eval()


def find_tower(checkpoint: BaseCheckpoint, location: Location, mmproj: Path | None = None) -> StoredTower | str:
    """Or why there is none to use, which does not concern text. But an `mmproj` that the user names must be good.

    A GGUF checkpoint's config gains the fields that its mmproj file holds.
    """
    vision = checkpoint.family.vision
    takes_mmproj = isinstance(checkpoint, GgufCheckpoint) and vision and vision.mmproj
    if mmproj and not takes_mmproj:
        raise ValueError(f"mmproj needs the GGUF file of a model that sees images, which {checkpoint.path} is not")
    try:
        if vision and isinstance(checkpoint, Checkpoint):
            return _in_folder(checkpoint, vision)
        if vision and isinstance(checkpoint, GgufCheckpoint) and takes_mmproj:
            return _in_mmproj(checkpoint, vision, location, mmproj)
    except CheckpointError as fault:
        if mmproj:
            raise
        return str(fault)
    return "moezoo runs only the text model of this family"


def leaves_tower(adapter: Adapter, vision: Vision | None) -> bool:
    """Whether it leaves the tower as it is. Training on text alone does, since each B factor then stays at zero."""
    names = [name for name in adapter.entries if vision and f".{vision.prefix}" in name and ".lora_A." not in name]
    is_changed = any(adapter.entries[name].read().any() for name in names)
    if is_changed:
        warnings.warn(
            f"the adapter in {adapter.folder} also changes the vision tower, which moezoo does not apply: "
            "the adapted model refuses images, and a merged copy has the base's tower",
            stacklevel=3,
        )
    return not is_changed


def _in_folder(checkpoint: Checkpoint, vision: Vision) -> StoredTower:
    entries = {name: entry for name, entry in checkpoint.entries.items() if name.startswith(vision.prefix)}
    if not entries:
        raise CheckpointError(f"{checkpoint.path} has no vision tower: no tensor's name starts with {vision.prefix}")
    stored = Stored(entries, checkpoint.stored.settings)

    def find(item: Item) -> Encoded:
        name = vision.prefix + item.name
        if not (piece := _piece(stored, name, item)):
            raise CheckpointError(f"{name} is missing from {checkpoint.path}; check that the config fits the weights")
        return piece

    build = partial(_build, vision, checkpoint.config, checkpoint.config_path)
    pieces = _pieces(build(), find, {name for name in entries if not name.endswith(".inv_freq")}, checkpoint.path)
    return StoredTower(build, pieces, _processor_fields(checkpoint, vision, _stored_processor(checkpoint)))


def _piece(stored: Stored, name: str, item: Item) -> Encoded | None:
    shape = _stored_shape(item)
    if item.is_matrix and shape == item.shape:
        return find_encoded(stored, name, shape)
    if name not in stored.entries:
        return None
    entry = replace(stored.entries[name].expect(shape, dtypes=FLOATS), shape=item.shape)
    return Encoded(dtype_name(entry.dtype).replace("64", "32"), [entry], lambda _, span: entry.read()[span])


def _in_mmproj(checkpoint: GgufCheckpoint, vision: Vision, location: Location, path: Path | None) -> StoredTower:
    assert vision.mmproj
    wanted = vision.mmproj, checkpoint.text.hidden_size
    mmproj = MmprojFile(File(path), *wanted) if path else find_mmproj(location, *wanted)
    path = mmproj.file.path
    fields, settings = mmproj.fields(checkpoint.keys)
    config = parse_config(checkpoint.fields | fields, path)[1]
    if not all(token < checkpoint.text.vocab_size for token in vision.tokens(config)):
        raise CheckpointError(f"the vocabulary of {checkpoint.path.name} lacks the tokens that stand for an image")
    build = partial(_build, vision, config, path)
    tower = build()
    pieces = _pieces(tower, mmproj.find, set(mmproj.tensors), path)
    checkpoint.fields |= fields
    for name in fields:
        setattr(checkpoint.config, name, getattr(config, name))
    settings = _processor_fields(checkpoint, vision, settings)
    kind = IMAGE_PROCESSOR_MAPPING_NAMES[checkpoint.family.model_type]["pil"].removesuffix("Pil")
    side_files = json_file(PROCESSOR_FILE, settings | dict(image_processor_type=kind))
    items = [replace(item, pieces=[pieces[item.name]]) for item in model_items(tower)]
    tensors = {vision.prefix + item.name: _as_published(item) for item in items}
    return StoredTower(build, pieces, settings, tensors, side_files, [mmproj.file])


def _build(vision: Vision, config: PreTrainedConfig, config_path: Path) -> Tower:
    with config_errors(config_path, "the vision tower"), torch.device("meta"):
        return vision.build(config)


def _pieces(tower: Tower, find: Callable[[Item], Encoded], names: set[str], where: Path) -> dict[str, Encoded]:
    pieces = {item.name: find(item) for item in model_items(tower)}
    if strays := names - {entry.name for piece in pieces.values() for entry in piece.entries}:
        raise CheckpointError(f"{min(strays)} in {where} belongs to no part of the vision tower")
    return pieces


def _stored_shape(item: Item) -> tuple[int, ...]:
    return (
        (item.shape[0], *item.module.kernel)
        if isinstance(item.module, PatchProjection) and item.is_matrix
        else item.shape
    )


def _as_published(item: Item) -> Pending:
    """A quantised matrix becomes float32, which holds its values exactly."""
    dtype, shape = FLOAT_FORMATS.get(item.format, torch.float32), _stored_shape(item)

    def read() -> Tensor:
        values = read_weight(item, Storage()).dequantize() if item.is_matrix else item.read_floats()
        return values.to(dtype).reshape(shape)

    return Pending(dtype, shape, read)


def _stored_processor(checkpoint: Checkpoint) -> Fields:
    """Without a file, the processor has its class's defaults."""
    for name in (JOINT_PROCESSOR_FILE, PROCESSOR_FILE):
        if (path := checkpoint.path / name).is_file():
            with config_errors(path):
                fields = json.loads(path.read_bytes())
                if name == PROCESSOR_FILE or "image_processor" in fields:
                    return {**fields.get("image_processor", fields)}
    return {}


def _processor_fields(checkpoint: BaseCheckpoint, vision: Vision, stored: Fields) -> Fields:
    fixed = vision.processor_fields(checkpoint.config)
    for name, value in fixed.items():
        if stored.get(name, value) != value:
            raise CheckpointError(
                f"the image processor of {checkpoint.path} has {name} {stored[name]!r:.40}, but the tower has {value}"
            )
    return stored | fixed
