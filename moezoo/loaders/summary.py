"""What `moezoo inspect` reports, from the config and the headers alone."""

from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig

from moezoo.formats import FLOAT_FORMATS
from moezoo.formats.quantize import QUANTIZERS
from moezoo.layers import Attention, Embedding, Experts, Head, Indexer, LatentAttention, Router
from moezoo.loaders.config import read_config
from moezoo.loaders.encodings import Encodings
from moezoo.loaders.files import entry_point, shard_names
from moezoo.loaders.load import Storage
from moezoo.loaders.memory import available_memory
from moezoo.loaders.plan import Checkpoint, Item, build, model_items
from moezoo.models import Network

CACHE_BYTES = 2  # a cached value, on the native backend without `exact`


def summarize(folder: Path) -> dict[str, Any]:
    """If no weights are in the folder, as for a Hub model that is not downloaded, the config alone speaks."""
    entry = entry_point(folder)
    shards = [folder / name for name in shard_names(entry)] if entry else list(folder.glob("*.safetensors"))
    in_hub_cache = "snapshots" in folder.parts  # where a download may be under way
    has_weights = bool(shards) and (all if in_hub_cache else any)(path.exists() for path in shards)
    if has_weights:
        checkpoint = Checkpoint(folder)
        family = checkpoint.family
        config = checkpoint.config
        network, items, _ = checkpoint.plan()
        tensors = [(item, item.format) for item in items]
    else:
        family, config, fields = read_config(folder)
        encodings = Encodings({}, fields.get("quantization_config"))  # refuses a format that could not be loaded
        network = build(family, config, folder)
        tensors = [
            (item, _likely_format(item, config, encodings))
            for item in model_items(network)
            if not (network.tied and item.module is network.lm_head)
        ]
    stored = Counter[str]()
    for item, format in tensors:
        stored[format] += prod(item.shape)
    storages = {"as stored": Storage()} | {name: Storage(name) for name in QUANTIZERS}
    if stored.keys() <= FLOAT_FORMATS.keys():
        storages |= {dtype: Storage(dtype=dtype) for dtype in ("bfloat16", "float32")}
    memory = {
        label: int(sum(storage.size(item, format) for item, format in tensors)) for label, storage in storages.items()
    }
    total = sum(prod(item.shape) for item, _ in tensors if item.attribute in item.module._parameters)
    available = available_memory()
    text = config.get_text_config()
    return dict(
        model_type=family.model_type,
        layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        vocab_size=text.vocab_size,
        layer_kinds=dict(Counter(map(describe_block, network.model.layers))),
        total_parameters=total,
        active_parameters=total - _idle_parameters(network),
        headers_checked=has_weights,
        stored_formats=dict(stored.most_common()),
        memory_bytes=memory,
        cache_bytes_per_token=CACHE_BYTES * sum(map(_cached_values, network.modules())),
        available_bytes=available,
        fits={label: None if available is None else size <= available for label, size in memory.items()},
    )


def _likely_format(item: Item, config: PreTrainedConfig, encodings: Encodings) -> str:
    """Publishers leave the embeddings and the head in floats."""
    is_projection = item.is_quantizable and not isinstance(item.module, Embedding | Head)
    if is_projection and (format := encodings.likely_format(is_stack=len(item.shape) == 3)):
        return format
    return "float32" if config.get_text_config().dtype == torch.float32 else "bfloat16"


def describe_block(block: Any) -> str:
    mixers = [module for module in (block.self_attn, getattr(block, "mamba", None)) if module is not None]
    kind = (
        "sliding "
        if getattr(block.self_attn, "window", None)
        else "sparse "
        if getattr(block.self_attn, "sparse", 0)
        else ""
    )
    router = getattr(block.mlp, "router", None)
    mlp = f"{router.top_k} of {router.shape[0]} experts" if isinstance(router, Router) else "dense MLP"
    return f"{kind}{' + '.join(type(mixer).__name__ for mixer in mixers)}, {mlp}"


def _idle_parameters(network: Network) -> int:
    """Those of the experts that a token does not use."""
    idle = 0
    for module in network.modules():
        router = getattr(module, "router", None)
        experts = getattr(module, "experts", None)
        if isinstance(router, Router) and isinstance(experts, Experts):
            idle += sum(p.numel() for p in experts.parameters()) // experts.count * (experts.count - router.top_k)
    return idle


def _cached_values(module: nn.Module) -> int:
    """What one more token adds. Sliding and recurrent states have a fixed size."""
    if isinstance(module, Attention) and module.window is None:
        return 2 * module.k_proj.shape[0]
    if isinstance(module, LatentAttention):
        return module.kv_a_proj_with_mqa.shape[0]
    return module.wk.shape[0] if isinstance(module, Indexer) else 0
