"""A folder that holds a LoRA adapter, and what the adapter remembers of the model that it was trained on."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from moezoo.errors import CheckpointError
from moezoo.formats.floats import FLOAT_FORMATS
from moezoo.loaders.companions import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from moezoo.loaders.config import config_errors
from moezoo.loaders.files import Entry, File, read_json, read_shard
from moezoo.loaders.load import Storage, is_quantization

BASE_KEY = "moezoo.base"  # in the metadata of the weights, since PEFT warns of any field that its config lacks
JOINED_KEY = "moezoo.joined_from"  # likewise: see `adapter_layout.to_transformers`
SAMPLED_BYTES = 1024


@dataclass(frozen=True)
class Base:
    """How a model was loaded. An adapter keeps this, so that it is opened on the same weights."""

    name: str = ""  # as the user gave it
    path: str | None = None  # absolute, of a local folder or file
    revision: str | None = None  # the commit, of a model on the Hub
    fingerprint: str | None = None  # which stands for a local model's revision
    subfolder: str = ""
    quantize: str | None = None
    dtype: str = "auto"
    widen: bool = False
    config: dict[str, Any] = field(default_factory=dict)  # the fields that the user changed
    is_edited: bool = False  # the weights were changed in memory, so no files hold them

    @property
    def storage(self) -> Storage:
        return Storage(self.quantize, self.dtype, self.widen)

    @staticmethod
    def parse(text: str) -> "Base":
        base = Base(**json.loads(text))
        for name, value in vars(base).items():
            if not isinstance(value, dict if name == "config" else Base.__annotations__[name]):
                raise ValueError(f"its base's {name} cannot be {value!r}")
        if base.dtype not in ("auto", *FLOAT_FORMATS) or not (base.quantize is None or is_quantization(base.quantize)):
            raise ValueError(f"its base has an unknown format, {base.quantize or base.dtype}; upgrade moezoo")
        return base


@dataclass(frozen=True)
class Adapter:
    folder: Path
    fields: dict[str, Any]  # of its config
    file: File
    entries: dict[str, Entry]
    base: Base  # all defaults, for an adapter that another program saved


def fingerprint(entries: dict[str, Entry]) -> str:
    """Of a few bytes from the middle of each tensor, with one expert for all of a layer's."""
    digest = hashlib.sha256()
    for entry in {re.sub(r"experts\.\d+", "", name): entries[name] for name in sorted(entries)}.values():
        digest.update(entry.file.read(entry.offset + entry.nbytes // 2, min(SAMPLED_BYTES, entry.nbytes // 2)))
    return digest.hexdigest()


def check_base(adapter: Adapter, entries: dict[str, Entry]) -> None:
    """After a merged model has been saved over its base, for one, the update would be added twice."""
    base = adapter.base
    is_the_same_name = adapter.fields.get("base_model_name_or_path") == base.name
    if base.fingerprint and is_the_same_name and fingerprint(entries) != base.fingerprint:
        raise CheckpointError(
            f"{base.name} has changed since the adapter was trained on it; name a copy of the earlier model as "
            f"base_model_name_or_path in {adapter.folder / ADAPTER_CONFIG}, or use peft.PeftModel.from_pretrained"
        )


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def read_adapter(folder: Path) -> Adapter:
    """Checks all that can be known before the model is loaded."""
    path = folder / ADAPTER_CONFIG
    fields = read_json(path)
    if fields.get("peft_type") != "LORA":
        raise CheckpointError(f"{path} is not of a LoRA adapter; use peft.PeftModel.from_pretrained")
    # The first would import a module that the file names.
    if unknown := [name for name in ("megatron_config", "layer_replication") if fields.get(name)]:
        raise CheckpointError(f"{path} has {unknown[0]}, which moezoo cannot apply; merge it in transformers")
    if not isinstance(fields.get("revision"), str | None):
        raise CheckpointError(f"{path} has the revision {fields['revision']!r}, which is not a string")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise CheckpointError(f"{path} has no {ADAPTER_WEIGHTS} beside it; pickled weights are never opened")
    file = File(folder / ADAPTER_WEIGHTS)
    entries = read_shard(file)
    with config_errors(file.path):
        return Adapter(folder, fields, file, entries, Base.parse(file.metadata.get(BASE_KEY, "{}")))


def need_peft(adapter: Adapter) -> None:
    if not find_spec("peft"):
        raise ValueError(f"{adapter.folder} holds an adapter, which needs PEFT; run pip install 'moezoo[train]'")
