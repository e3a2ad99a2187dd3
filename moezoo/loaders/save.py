"""`save_pretrained`: the publisher's layout for a model of floats, and the packed format for a quantised one."""

import copy
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.formats import FLOAT_FORMATS
from moezoo.layers.linear import Matrix
from moezoo.loaders import companions
from moezoo.loaders.config import parse_config
from moezoo.loaders.files import (
    DRAFT_FILES,
    ENTRY_POINTS,
    FORMAT_VERSION,
    INDEX,
    PACKED_INDEX,
    SINGLE_FILE,
    Entry,
    File,
    entry_point,
    read_shard,
    shard_names,
)
from moezoo.loaders.generation_fields import typed_fields
from moezoo.loaders.gguf.file_experts import FileExperts
from moezoo.loaders.names import Names, our_rows, stored_rows
from moezoo.loaders.origin import Origin
from moezoo.loaders.plan import Item, build, model_items
from moezoo.loaders.replacing import replacing
from moezoo.loaders.settings import check_unchanged, settings_of
from moezoo.loaders.write import Contents, Pending, json_file, unit_of
from moezoo.models.family import Source, find_family

CONFIG = Path("model.config")  # for errors
SHARD_BYTES = 5 << 30
Part = tuple[Source, Tensor, int]  # one of our tensors, and the axis along which it shares a stored tensor's rows


def save(model: Any, config: PreTrainedConfig, origin: Origin, folder: Path, shard_bytes: int) -> None:
    origin.check_files()
    family = find_family(origin.fields["model_type"])
    items = _checked_items(model, config, origin)
    held = [item.module for item in items if isinstance(item.module, Matrix)]
    formats = {matrix.format for matrix in held}
    fields = _with_changes(origin.fields, origin.settings, config.to_dict())
    shards = defaultdict[str, Contents](Contents)
    unloaded = origin.stored_draft() if model.mtp is None else {}
    formats |= {weight.format for weight in unloaded.values()}
    is_ours = getattr(config.get_text_config(), "split_kv_b", False) or any(matrix.is_widened for matrix in held)
    packed = not formats <= FLOAT_FORMATS.keys() or bool(fields.get("quantization_config")) or is_ours
    if packed:
        for item in items:
            shards[f"moezoo-{unit_of(item.name)}"].add_module_tensor(item.name, item.module, item.attribute)
        for name, weight in unloaded.items():
            shards["moezoo-mtp"].add_packed(name, weight)
        if origin.carried.tensors:
            shards["moezoo-carried"] = copy.copy(origin.carried)
    else:
        values = {
            item.name: _narrowed(getattr(item.module, item.attribute), origin.dtypes.get(item.name)) for item in items
        }
        # A draft layer that was left in a converted folder has our names, and needs the publisher's too.
        left = origin.carried.tensors if "mtp.enorm.weight" in origin.carried.tensors else {}
        draft = {name: entry.read() for name, entry in left.items() if name.startswith("mtp.")}
        if draft := draft | {name: weight.data for name, weight in unloaded.items()}:
            values |= draft
            items = model_items(build(family, config, CONFIG, draft=True))
        matrices = {item.name for item in items if item.is_matrix}
        carried = {name: entry for name, entry in origin.carried.tensors.items() if name not in values}
        size = 0
        for name, tensor in (_published(values, matrices, Names(family, config)) | carried).items():
            shards[f"model-{size // max(1, shard_bytes) + 1:05d}"].tensors[name] = tensor
            size += tensor.nbytes
        for level in (fields, fields.get("text_config") or {}):
            level.pop("torch_dtype", None)
            level["dtype"] = (
                "float32" if any(m.is_merged and m.format == "float32" for m in held) else model.lm_head.format
            )
    generation = model.generation_config.to_diff_dict()
    small = json_file("config.json", fields) | json_file("generation_config.json", generation)
    _check_readable(fields, generation)
    files = {f"{stem}.safetensors": contents for stem, contents in shards.items()}
    if packed or len(files) > 1:
        small |= json_file(PACKED_INDEX if packed else INDEX, _index(files, packed))
    else:
        files = {SINGLE_FILE: files.popitem()[1]}
    side_files = origin.side_files()
    metadata = {companions.TOKENIZER_KEY: companions.tokenizer_digest(side_files)}
    with replacing(folder) as change:
        change.stale = _weight_files(folder) | _adapter_files(folder, held)
        present = companions.side_files(folder) if companions.has_tokenizer(folder) else {}
        if not present or _has_other_tokenizer(folder, present, side_files, origin):
            change.stale |= companions.tokenizer_files(present).keys()
            small |= side_files
        elif not any(folder.glob(companions.PROCESSOR_FILES)):
            small |= {name: data for name, data in side_files.items() if Path(name).match(companions.PROCESSOR_FILES)}
        for name, contents in files.items():
            contents.metadata = metadata
            contents.write(change.new / name, with_checksum=packed)
        for name, data in small.items():
            (change.new / name).write_bytes(data)


def _check_readable(fields: dict[str, Any], generation: dict[str, Any]) -> None:
    """Or a model that loads would give way to one that does not."""
    try:
        parse_config(fields, CONFIG)
        GenerationConfig.from_dict(typed_fields(generation))
    except (CheckpointError, ValueError) as error:
        raise ValueError(f"cannot save settings that could not be loaded again: {error}") from error


def _index(files: dict[str, Contents], packed: bool) -> dict[str, Any]:
    weight_map = {name: file for file, contents in files.items() for name in contents.tensors}
    size = sum(tensor.nbytes for contents in files.values() for tensor in contents.tensors.values())
    details: dict[str, Any] = dict(format_version=FORMAT_VERSION) if packed else dict(metadata=dict(total_size=size))
    return dict(weight_map=weight_map) | details


def _weight_files(folder: Path) -> set[str]:
    names = {name for name in ENTRY_POINTS if (folder / name).exists()}
    for name in list(names):
        with suppress(CheckpointError):
            names |= {shard for shard in shard_names(folder / name) if shard.endswith(".safetensors")}
    return names | set(DRAFT_FILES if (folder / "config.json").exists() else ())


def _adapter_files(folder: Path, matrices: list[Matrix]) -> set[str]:
    """An adapter beside the new weights would be applied to them. Only a merged model may take its place."""
    if not (folder / companions.ADAPTER_CONFIG).exists():
        return set()
    if not any(matrix.is_merged for matrix in matrices):
        raise FileExistsError(f"{folder} holds an adapter, which would be applied to this model; save it elsewhere")
    return {companions.ADAPTER_CONFIG, companions.ADAPTER_WEIGHTS}


def _has_other_tokenizer(folder: Path, present: dict[str, bytes], own: dict[str, bytes], origin: Origin) -> bool:
    """Whether the folder's tokenizer belongs to the model that is being replaced, and not to this one.

    Users save a changed tokenizer beside a model, before or after the weights, and that one must stay.
    """
    entry = entry_point(folder)
    is_source = origin.path is not None and origin.path.resolve() == folder.resolve()
    if entry is None or own.keys().isdisjoint(companions.TOKENIZER_CORES):
        return False
    came_with = None
    with suppress(CheckpointError):
        read_shard(shard := File(folder / shard_names(entry)[0]))
        came_with = shard.metadata.get(companions.TOKENIZER_KEY)
    if came_with == companions.tokenizer_digest(own) or (is_source and came_with is None):
        return False
    return came_with == companions.tokenizer_digest(present) or not companions.extends_vocabulary(present, own)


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
    if any(isinstance(module, FileExperts) for module in model.modules()):
        raise ValueError("cannot save a model whose experts stay in their file; run `moezoo convert` on that file")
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
