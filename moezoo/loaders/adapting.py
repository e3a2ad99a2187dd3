"""Puts a stored adapter on a network, and stores the one that a network has. This needs PEFT."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import load_file
from torch import nn

from moezoo.errors import CheckpointError
from moezoo.loaders.adapter_layout import PREFIX, Tensors, from_transformers, targeting, to_transformers
from moezoo.loaders.adapters import BASE_KEY, JOINED_KEY, Adapter, Base
from moezoo.loaders.companions import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from moezoo.loaders.config import config_errors
from moezoo.loaders.files import read_json
from moezoo.loaders.names import Names
from moezoo.loaders.write import Contents, Pending, write_json


def _lora_config(fields: dict[str, Any]) -> peft.LoraConfig:
    return peft.LoraConfig.from_peft_type(**fields)


def in_our_layout(adapter: Adapter, network: nn.Module, names: Names) -> tuple[peft.LoraConfig, Tensors]:
    tensors = {name: entry.read() for name, entry in adapter.entries.items()}
    with config_errors(adapter.folder / ADAPTER_CONFIG):
        joined_from = json.loads(adapter.file.metadata.get(JOINED_KEY, "null"))
        return from_transformers(_lora_config(adapter.fields), tensors, network, names, joined_from)


def apply_adapter(network: Any, adapter: Adapter, names: Names) -> peft.PeftModel:
    """The network is changed in place."""
    has_draft = any(name.startswith(f"{PREFIX}mtp.") for name in adapter.entries)
    with _draft_hidden(network, not has_draft):
        config, tensors = in_our_layout(adapter, network, names)
        config.inference_mode = True
        with config_errors(adapter.folder / ADAPTER_CONFIG):
            adapted = peft.PeftModel(network, config)
    if network.mtp is None:
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{PREFIX}mtp.")}
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # PEFT also saves the matrix under an adapted head, and only warns of tensors that do not fit.
    found = {name for name in tensors if name in expected or not re.search(r"\.base_layer\.(weight|bias)$", name)}
    for name in sorted(expected.keys() ^ found):
        problem = "is missing from" if name in expected else "adapts no part of this model, but is in"
        raise CheckpointError(f"{name} {problem} {adapter.file.path}")
    with config_errors(adapter.file.path):
        peft.set_peft_model_state_dict(adapted, {name: tensors[name] for name in expected})
    return adapted


@contextmanager
def _draft_hidden(network: Any, is_hidden: bool) -> Iterator[None]:
    """An adapter that was trained without the draft layer has no factors for it."""
    draft = network.mtp
    if is_hidden:
        network.mtp = None
    try:
        yield
    finally:
        network.mtp = draft


def finish_adapter(folder: Path, network: nn.Module, names: Names, base: Base, own_name: str) -> None:
    """Rewrites what PEFT has just saved: in transformers' layout, and with its base's revision and format.

    `own_name` is what PEFT takes for the base's name. For a model that was opened from an adapter, it is not.
    """
    fields = read_json(folder / ADAPTER_CONFIG)
    if fields.get("base_model_name_or_path") in (None, own_name, base.name) and base.name:
        fields |= dict(base_model_name_or_path=base.name, revision=base.revision or fields.get("revision"))
    else:  # the user has named the base, as before publishing the adapter
        base = replace(base, is_edited=False)
    if fields["peft_type"] == "LORA" and (folder / ADAPTER_WEIGHTS).exists():
        tensors = load_file(folder / ADAPTER_WEIGHTS)
        config, tensors, joined_from = to_transformers(_lora_config(fields), tensors, network, names)
        fields |= targeting(config)
        contents = Contents({BASE_KEY: json.dumps(asdict(base)), JOINED_KEY: json.dumps(joined_from)})
        contents.tensors |= {name: Pending.of(tensor) for name, tensor in tensors.items()}
        contents.write(folder / ADAPTER_WEIGHTS, with_checksum=False)
    write_json(folder / ADAPTER_CONFIG, fields)
