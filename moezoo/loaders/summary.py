"""What `moezoo inspect` reports, and whether a download is worth starting, from the config and the headers alone."""

from collections import Counter
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig

from moezoo.formats import FLOAT_FORMATS
from moezoo.formats.quantize import QUANTIZERS
from moezoo.layers import Embedding, Head
from moezoo.loaders.adapters import Adapter
from moezoo.loaders.config import read_fields
from moezoo.loaders.encodings import Stored
from moezoo.loaders.files import PACKED_INDEX
from moezoo.loaders.fitting.sizes import fitting_size, least_weight_bytes
from moezoo.loaders.hub import DEFAULT_HUB, Location, find
from moezoo.loaders.load import Storage
from moezoo.loaders.memory import available_memory, check_fits
from moezoo.loaders.names import feed_forwards
from moezoo.loaders.opening import find_adapter, find_base, open_checkpoint, overrides_for
from moezoo.loaders.overrides import NO_OVERRIDES, Overrides
from moezoo.loaders.plan import Item, build, model_items
from moezoo.loaders.remote import Unreachable
from moezoo.models import Network
from moezoo.models.family import Family

CACHE_BYTES = 2  # a cached value, on the native backend without `exact`


class ModelInfo(NamedTuple):
    family: Family
    config: PreTrainedConfig
    network: Network
    tensors: list[tuple[Item, str]]  # with the format of each
    from_headers: bool

    def size(self, storage: Storage) -> int:
        return int(sum(storage.size(item, format) for item, format in self.tensors))

    @property
    def least_size(self) -> int:
        """That `convert --size` can reach, or a little less."""
        return least_weight_bytes(self.tensors)


def read_model_info(location: Location, overrides: Overrides = NO_OVERRIDES) -> ModelInfo:
    """Where no header can be read, as in a folder without weights, the config alone speaks."""
    folder = location.path
    if location.is_gguf or location.weights or any(folder.glob("*.safetensors")):
        try:
            checkpoint = open_checkpoint(location, overrides)
            network, items, _ = checkpoint.plan()
            return ModelInfo(
                checkpoint.family, checkpoint.config, network, [(item, item.format) for item in items], True
            )
        except Unreachable:
            if location.is_gguf:
                raise
    family, config, fields = overrides.parse(read_fields(folder), folder / "config.json")
    settings = (getattr(level, "quantization_config", None) for level in (config, config.get_text_config()))
    stored = Stored({}, next(filter(None, settings), fields.get("quantization_config")))
    network = build(family, config, folder / "config.json")
    items = [item for item in model_items(network) if not (network.tied and item.module is network.lm_head)]
    return ModelInfo(family, config, network, [(item, _likely_format(item, config, stored)) for item in items], False)


def check_download(
    location: Location, storage: Storage | None = None, overrides: Overrides = NO_OVERRIDES, name: str = "MODEL"
) -> None:
    """Refuses weights that could not be loaded, or that in this storage would not fit."""
    with suppress(Unreachable):
        found = read_model_info(location, overrides)
        if storage and not (location.path / PACKED_INDEX).exists():
            # A GGUF file's experts may stay in it. The load itself says if they cannot.
            stays = [item for item, _ in found.tensors if location.is_gguf and len(item.shape) == 3]
            needed = found.size(storage) - sum(
                storage.size(item, item.format) for item in stays if storage.format_of(item) == item.format
            )
            smaller = {format: found.size(Storage(format)) for format in QUANTIZERS}
            check_fits(int(needed), smaller, fitting_size(found.least_size), name)


def summarize(place: Path | Location) -> dict[str, Any]:
    named = find(place) if isinstance(place, Path) else place
    adapter = find_adapter(named)
    found = read_model_info(find_base(named, adapter, DEFAULT_HUB), overrides_for(adapter, NO_OVERRIDES))
    family, config, network, tensors, has_weights = found
    stored = Counter[str]()
    for item, format in tensors:
        stored[format] += prod(item.shape)
    storages = {"as stored": Storage()} | {name: Storage(name) for name in QUANTIZERS}
    if stored.keys() <= FLOAT_FORMATS.keys():
        storages |= {dtype: Storage(dtype=dtype) for dtype in ("bfloat16", "float32")}
    if adapter:
        storages = {"as trained": adapter.base.storage} | storages
    memory = {label: found.size(storage) for label, storage in storages.items()}
    total = sum(prod(item.shape) for item, _ in tensors if item.attribute in item.module._parameters)
    available = available_memory()
    text = config.get_text_config()
    return dict(
        adapter=adapter and _describe_adapter(adapter),
        model_type=family.model_type,
        layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        layer_kinds=dict(Counter(map(describe_block, network.model.layers))),
        total_parameters=total,
        active_parameters=total - _total(network, "idle_parameters"),
        headers_checked=has_weights,
        stored_formats=dict(stored.most_common()),
        memory_bytes=memory,
        cache_bytes_per_token=CACHE_BYTES * _total(network, "cached_per_token"),
        available_bytes=available,
        fitting_size=fitting_size(found.least_size)
        if available is not None and memory["as stored"] > available
        else None,
        fits={label: None if available is None else size <= available for label, size in memory.items()},
    )


def _describe_adapter(adapter: Adapter) -> dict[str, Any]:
    return dict(
        path=str(adapter.folder),
        base=adapter.fields.get("base_model_name_or_path"),
        revision=adapter.fields.get("revision"),
        quantize=adapter.base.quantize,
        rank=adapter.fields.get("r"),
    )


def _likely_format(item: Item, config: PreTrainedConfig, stored: Stored) -> str:
    """Publishers leave the embeddings and the head in floats."""
    is_projection = item.is_quantizable and not isinstance(item.module, Embedding | Head)
    if is_projection and (format := stored.likely_format(is_stack=len(item.shape) == 3)):
        return format
    return "float32" if config.get_text_config().dtype == torch.float32 else "bfloat16"


def describe_block(block: nn.Module) -> str:
    def describe(layer: Any) -> str:
        return layer.describe() if hasattr(layer, "describe") else type(layer).__name__

    mixers = [child for child in block.children() if hasattr(child, "new_cache")]
    parts = [" + ".join(map(describe, layers)) for layers in (mixers, feed_forwards(block).values()) if layers]
    return ", ".join(parts) or describe(block)


def _total(network: Network, method: str) -> int:
    """Over the layers that have this method."""
    return sum(getattr(module, method)() for module in network.modules() if hasattr(module, method))
