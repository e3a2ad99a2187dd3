"""Opens whichever kind of checkpoint a place holds."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from moezoo.errors import CheckpointError
from moezoo.loaders.adapters import base_of, has_adapter
from moezoo.loaders.companions import ADAPTER_CONFIG, has_tokenizer, read_tokenizer
from moezoo.loaders.config import read_config
from moezoo.loaders.gguf.checkpoint import GgufCheckpoint
from moezoo.loaders.hub import DEFAULT_HUB, HubOptions, Location, find
from moezoo.loaders.overrides import NO_OVERRIDES, Overrides
from moezoo.loaders.plan import BaseCheckpoint
from moezoo.loaders.remote import Unreachable
from moezoo.loaders.replacing import read_whole
from moezoo.loaders.safetensors import Checkpoint


def open_checkpoint(place: Path | Location, overrides: Overrides = NO_OVERRIDES) -> BaseCheckpoint:
    """Of a location on the Hub, only headers are read. An adapter beside the weights is the caller's business."""
    location = Location(place, is_gguf=not place.is_dir()) if isinstance(place, Path) else place
    if location.is_gguf:
        return GgufCheckpoint(location.path, location.open, overrides)
    return read_whole(location.path, lambda: Checkpoint(location.path, location.open, location.weights, overrides))


@dataclass(frozen=True)
class Opened:
    """All of a model's files, as they were at one moment. The weights' files are open, and not yet read."""

    checkpoint: BaseCheckpoint
    generation_config: GenerationConfig
    side_files: dict[str, bytes]  # none of a GGUF file, which makes them when asked


def open_model(path: Path, overrides: Overrides = NO_OVERRIDES) -> Opened:
    def read() -> Opened:
        checkpoint = open_checkpoint(path, overrides)
        return Opened(checkpoint, checkpoint.generation_config(), checkpoint.side_files() if path.is_dir() else {})

    return read_whole(path, read)


def refuse_adapter(place: Path) -> None:
    if has_adapter(place):
        raise CheckpointError(
            f"{place / ADAPTER_CONFIG} describes an adapter, which this command would leave out; merge it and save"
        )


def find_base(location: Location, hub: HubOptions, side_files: bool = False) -> Location:
    """The model that an adapter's folder names; any other location itself."""
    base = base_of(location.path)
    if base is None:
        return location
    return find(base, replace(hub, revision=None, subfolder="", gguf_file=None), side_files=side_files)


def open_tokenizer(name: str | os.PathLike, hub: HubOptions = DEFAULT_HUB) -> Any:
    location = find(name, hub, side_files=True)
    own = location.path
    location = find_base(location, hub, side_files=True)
    if not location.is_gguf:
        return read_tokenizer(own if has_tokenizer(own) else location.path, read_config(location.path)[1])
    try:
        return open_checkpoint(location).tokenizer()
    except Unreachable:
        return open_checkpoint(location.fetch()).tokenizer()
