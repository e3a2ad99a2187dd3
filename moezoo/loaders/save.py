"""`save_pretrained`: the publisher's layout for a model of floats, and the packed format for a quantised one."""

import copy
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from moezoo.formats import FLOAT_FORMATS, Weight
from moezoo.layers.linear import Matrix
from moezoo.loaders.companions import has_tokenizer, side_files
from moezoo.loaders.files import Entry
from moezoo.loaders.load import Storage, read_weight
from moezoo.loaders.names import Names, our_rows, stored_rows
from moezoo.loaders.plan import BaseCheckpoint, Item, build, model_items
from moezoo.loaders.replacing import replace_weights, sole_writer
from moezoo.loaders.settings import Settings, check_unchanged, settings_of
from moezoo.loaders.write import Contents, Pending, unit_of, write_files, write_json
from moezoo.models.family import Source, find_family

CONFIG = Path("model.config")  # for errors
SHARD_BYTES = 5 << 30
Part = tuple[Source, Tensor, int]  # one of our tensors, and the axis along which it shares a stored tensor's rows


@dataclass
class Origin:
    """What a loaded model remembers of its checkpoint, in order to write all of it again."""

    path: Path | None  # a folder, or a GGUF file
    fields: dict[str, Any]  # of config.json
    settings: dict[str, Any]  # of the config object as it was loaded, to tell what the user has changed since
    carried: dict[str, Entry]  # the tensors that the load skipped
    dtypes: dict[str, torch.dtype]  # as stored, of the tensors that were widened to float32
    modules: Settings  # as they were loaded
    has_draft: bool = False
    gguf: BaseCheckpoint | None = None  # its tokenizer and its draft layer cannot be copied as they are

    def unloaded_draft(self, model: Any) -> dict[str, Weight]:
        if not (self.gguf and self.gguf.has_draft and model.mtp is None):
            return {}
        network = build(self.gguf.family, self.gguf.config, self.gguf.path, draft=True)
        items = [item for item in model_items(network) if item.name.startswith("mtp.") and self.gguf.find(item)]
        return {i.name: read_weight(i, Storage()) if i.is_matrix else Weight.of(i.read_floats()) for i in items}


def save(model: Any, config: PreTrainedConfig, origin: Origin, folder: Path, shard_bytes: int) -> None:
    family = find_family(origin.fields["model_type"])
    items = _checked_items(model, config, origin)
    formats = {item.module.format for item in items if isinstance(item.module, Matrix)}
    fields = _with_changes(origin.fields, origin.settings, config.to_dict())
    shards = defaultdict[str, Contents](Contents)
    unloaded = origin.unloaded_draft(model)
    formats |= {weight.format for weight in unloaded.values()}
    is_split = getattr(config.get_text_config(), "split_kv_b", False)
    packed = not formats <= FLOAT_FORMATS.keys() or bool(fields.get("quantization_config")) or is_split
    if packed:
        for item in items:
            shards[f"moezoo-{unit_of(item.name)}"].add_module_tensor(item.name, item.module, item.attribute)
        for name, weight in unloaded.items():
            shards["moezoo-mtp"].add_packed(name, weight)
        if origin.carried:
            shards["moezoo-carried"].carry(origin.carried)
    else:
        values = {
            item.name: _narrowed(getattr(item.module, item.attribute), origin.dtypes.get(item.name)) for item in items
        }
        # A draft layer that was left in a converted folder has our names, and needs the publisher's too.
        draft = {name: entry.map() for name, entry in origin.carried.items() if name.startswith("mtp.")}
        if draft := draft | {name: weight.data for name, weight in unloaded.items()}:
            values |= draft
            items = model_items(build(family, config, CONFIG, draft=True))
        matrices = {item.name for item in items if item.is_matrix}
        carried = {name: entry for name, entry in origin.carried.items() if name not in values}
        size = 0
        for name, tensor in (_published(values, matrices, Names(family, config)) | carried).items():
            shards[f"model-{size // max(1, shard_bytes) + 1:05d}"].tensors[name] = tensor
            size += tensor.nbytes
        for level in (fields, fields.get("text_config") or {}):
            level.pop("torch_dtype", None)
            level["dtype"] = model.lm_head.format
    with sole_writer(folder):
        replace_weights(folder, shards, packed)
        if origin.path and not has_tokenizer(folder):  # the user may have saved a changed one there
            write_files(origin.gguf.side_files() if origin.gguf else side_files(origin.path), folder)
        write_json(folder / "generation_config.json", model.generation_config.to_diff_dict())
        write_json(folder / "config.json", fields)


def _with_changes(fields: dict[str, Any], before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    fields = copy.deepcopy(fields)
    for name, value in after.items():
        if name == "text_config" and isinstance(fields.get(name), dict):
            fields[name] = _with_changes(fields[name], before[name], value)
        elif not name.startswith("_") and (name not in before or value != before[name]):
            fields[name] = value
    return fields


def _checked_items(model: Any, config: PreTrainedConfig, origin: Origin) -> list[Item]:
    """Refuses to write what could not be loaded again."""
    network = build(find_family(origin.fields["model_type"]), config, CONFIG, draft=model.mtp is not None)
    if any(getattr(module, "is_adapter", False) for module in model.modules()):
        raise ValueError("cannot save a model that has adapters; save them through PEFT, or call its merge_and_unload")
    items = model_items(model)
    expected = {(item.name, item.shape) for item in model_items(network)}
    if differences := sorted({(item.name, item.shape) for item in items} ^ expected):
        raise ValueError(f"cannot save: {differences[0][0]} differs from the config, as a layer was replaced or split")
    check_unchanged(settings_of(model), origin.modules, settings_of(network))
    is_tied = model.tied and model.lm_head.raw.data_ptr() == model.model.embed_tokens.raw.data_ptr()
    return [item for item in items if not (is_tied and item.module is model.lm_head)]


def _narrowed(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Back in its stored type, unless training has given it more digits than that holds."""
    narrow = tensor.detach().to(dtype or tensor.dtype)
    return narrow if narrow.dtype == tensor.dtype or torch.equal(narrow.to(tensor.dtype), tensor) else tensor.detach()


def _published(values: dict[str, Tensor], matrices: set[str], names: Names) -> dict[str, Pending | Entry]:
    parts = defaultdict[str, list[Part]](list)
    for name, tensor in values.items():
        source = next(source for source in names.sources(name) if source.saved)
        axis = -2 if name in matrices else source.axis
        for expert, piece in enumerate(tensor if "{expert}" in source.theirs else [tensor]):
            parts[source.theirs.replace("{expert}", str(expert))].append((source, piece, axis))
    published: dict[str, Pending | Entry] = {}
    for name, sharers in parts.items():
        source, tensor, axis = sharers[0]
        shape = list(tensor.shape)
        shape[axis] = stored_rows(source, shape[axis])
        dtype = tensor.dtype if all(other.dtype == tensor.dtype for _, other, _ in sharers) else torch.float32
        stored_shape = (*shape[:-2], shape[-1], shape[-2]) if source.transposed else tuple(shape)
        published[name] = Pending(dtype, stored_shape, partial(_joined, sharers, shape, dtype))
    return published


def _joined(sharers: list[Part], shape: list[int], dtype: torch.dtype) -> Tensor:
    source, joined, _ = sharers[0]
    if len(sharers) > 1:
        joined = torch.empty(shape, dtype=dtype)
        for source, tensor, axis in sharers:
            joined.index_copy_(axis, our_rows(source, tensor.shape[axis]), tensor.to("cpu", dtype))
    return joined.mT if source.transposed else joined
