"""Opens whichever kind of checkpoint a place holds."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from moezoo.errors import CheckpointError
from moezoo.loaders.adapters import Adapter, Base, check_base, has_adapter, read_adapter
from moezoo.loaders.companions import ADAPTER_CONFIG, has_tokenizer, read_tokenizer, side_files, tokenizer_files
from moezoo.loaders.config import read_config
from moezoo.loaders.files import DRAFT_FILES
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


def find_model(name: str | os.PathLike, hub: HubOptions = DEFAULT_HUB, *, side_files: bool = False) -> Location:
    """As `find`, but a config's file stands for its folder."""
    if isinstance(name, str | os.PathLike):
        path = Path(os.path.expanduser(name))
        if path.name in ("config.json", ADAPTER_CONFIG) and path.is_file():
            name = path.parent
    return find(name, hub, side_files=side_files)


def with_draft_files(location: Location) -> Location:
    """On the Hub, a draft layer's file may be missing from the index, and so from the files to fetch."""
    if location.repository is None or location.is_gguf:
        return location
    paths = [location.path / name for name in location.repository.files(location.path) if name in DRAFT_FILES]
    return replace(location, weights=list(dict.fromkeys([*location.weights, *paths])))


def find_adapter(location: Location) -> Adapter | None:
    folder = location.path
    return read_whole(folder, lambda: read_adapter(folder) if has_adapter(folder) else None)


def find_base(location: Location, adapter: Adapter | None, hub: HubOptions, side_files: bool = False) -> Location:
    """The model that an adapter names, unless the adapter's own folder holds one."""
    if adapter is None or (location.path / "config.json").exists():
        return location
    path, base = adapter.folder / ADAPTER_CONFIG, adapter.base
    name = adapter.fields.get("base_model_name_or_path")
    if not isinstance(name, str) or not name.strip():
        raise CheckpointError(f"{path} names no base model; use peft.PeftModel.from_pretrained")
    if name != base.name:  # another program saved it, or the user has named another copy of the base
        base = Base()
    if base.is_edited:
        raise CheckpointError(
            f"the adapter was trained on a changed copy of {name}; save that, and name it as base_model_name_or_path "
            f"in {path}, or use peft.PeftModel.from_pretrained"
        )
    options = replace(hub, revision=adapter.fields.get("revision"), subfolder=base.subfolder, gguf_file=None)
    return find_model(base.path if base.path and os.path.exists(base.path) else name, options, side_files=side_files)


@dataclass(frozen=True)
class Opened:
    """All of a model's files, as they were at one moment. The weights' files are open, and not yet read."""

    checkpoint: BaseCheckpoint
    generation_config: GenerationConfig
    side_files: dict[str, bytes]  # none of a GGUF file, which makes them when asked
    adapter: Adapter | None
    location: Location  # of the checkpoint


def open_model(
    named: Location,
    hub: HubOptions = DEFAULT_HUB,
    overrides: Overrides = NO_OVERRIDES,
    *,
    fetch: Callable[[Location, Adapter | None], Path] = lambda location, adapter: location.fetch(),
    with_side_files: bool = False,
) -> Opened:
    """A checkpoint, or an adapter and its base. `fetch` may refuse the weights before they are downloaded."""

    def read_base(path: Path, adapter: Adapter | None, location: Location) -> Opened:
        checkpoint = open_checkpoint(path, overrides_for(adapter, overrides))
        if adapter:
            check_base(adapter, checkpoint.entries)
        files = checkpoint.side_files() if path.is_dir() else {}
        if adapter and has_tokenizer(adapter.folder):
            files = {name: files[name] for name in files.keys() - tokenizer_files(files)} | side_files(adapter.folder)
        return Opened(checkpoint, checkpoint.generation_config(), files, adapter, location)

    def read() -> Opened:
        adapter = find_adapter(named)
        location = find_base(named, adapter, hub, with_side_files)
        path = fetch(location, adapter)
        return read_whole(path, lambda: read_base(path, adapter, location))

    return read() if named.repository else read_whole(named.path, read)


def overrides_for(adapter: Adapter | None, overrides: Overrides) -> Overrides:
    """The changes to the config with which the adapter was trained, under the caller's own."""
    return overrides if adapter is None else replace(overrides, remembered=adapter.base.config)


def refuse_adapter(place: Path) -> None:
    if has_adapter(place):
        raise CheckpointError(
            f"{place / ADAPTER_CONFIG} describes an adapter, which this command would leave out; "
            f"merge it first, with `moezoo convert {place} OUT`"
        )


def open_tokenizer(name: str | os.PathLike, hub: HubOptions = DEFAULT_HUB) -> Any:
    named = find_model(name, hub, side_files=True)

    def read_from(location: Location) -> Any:
        if has_tokenizer(named.path) or not location.is_gguf:
            config = open_checkpoint(location).config if location.is_gguf else read_config(location.path)[1]
            return read_tokenizer(named.path if has_tokenizer(named.path) else location.path, config)
        try:
            return open_checkpoint(location).tokenizer()
        except Unreachable:
            return open_checkpoint(location.fetch()).tokenizer()

    def read() -> Any:
        adapter = None if (named.path / "config.json").exists() else find_adapter(named)
        location = find_base(named, adapter, hub, side_files=True)
        return read_whole(location.path, lambda: read_from(location))

    return read_whole(named.path, read)
