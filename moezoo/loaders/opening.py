"""Opens whichever kind of checkpoint a place holds."""

import os
from pathlib import Path
from typing import Any

from moezoo.loaders.companions import read_tokenizer
from moezoo.loaders.config import read_config
from moezoo.loaders.gguf.checkpoint import GgufCheckpoint
from moezoo.loaders.hub import DEFAULT_HUB, HubOptions, Location, find
from moezoo.loaders.plan import BaseCheckpoint
from moezoo.loaders.remote import Unreachable
from moezoo.loaders.safetensors import Checkpoint


def open_checkpoint(place: Path | Location) -> BaseCheckpoint:
    """Of a location on the Hub, only headers are read."""
    if isinstance(place, Path):
        return Checkpoint(place) if place.is_dir() else GgufCheckpoint(place)
    if place.is_gguf:
        return GgufCheckpoint(place.path, place.open)
    return Checkpoint(place.path, place.open, place.weights)


def open_tokenizer(name: str | os.PathLike, hub: HubOptions = DEFAULT_HUB) -> Any:
    location = find(name, hub, side_files=True)
    if not location.is_gguf:
        return read_tokenizer(location.path, read_config(location.path)[1])
    try:
        return open_checkpoint(location).tokenizer()
    except Unreachable:
        return open_checkpoint(location.fetch()).tokenizer()
