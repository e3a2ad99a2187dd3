"""A folder in which PEFT has saved a LoRA adapter."""

from importlib.util import find_spec
from pathlib import Path

from torch import nn

from moezoo.errors import CheckpointError
from moezoo.loaders.companions import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from moezoo.loaders.config import config_errors
from moezoo.loaders.files import File, read_json, read_shard


def has_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists()


def base_of(folder: Path) -> str | None:
    """The model that it adapts, unless that is in the same folder."""
    if not has_adapter(folder) or (folder / "config.json").exists():
        return None
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path")
    if not isinstance(base, str) or not base.strip():
        raise CheckpointError(f"{folder / ADAPTER_CONFIG} names no base model; use peft.PeftModel.from_pretrained")
    return base


def check_adapter(folder: Path) -> None:
    """All that can be known before the model is loaded."""
    path = folder / ADAPTER_CONFIG
    fields = read_json(path)
    if not find_spec("peft"):
        raise ValueError(f"{path} describes an adapter, which needs PEFT; run pip install 'moezoo[train]'")
    if fields.get("peft_type") != "LORA":
        raise CheckpointError(f"{path} is not of a LoRA adapter; use peft.PeftModel.from_pretrained")
    # The first would import a module that the file names.
    if unknown := [name for name in ("megatron_config", "layer_replication") if fields.get(name)]:
        raise CheckpointError(f"{path} has {unknown[0]}, which moezoo cannot apply; merge it in transformers")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise CheckpointError(f"{path} has no {ADAPTER_WEIGHTS} beside it; pickled weights are never opened")


def apply_adapter(model: nn.Module, folder: Path) -> None:
    import peft

    stored = read_shard(File(folder / ADAPTER_WEIGHTS))
    entries = {name.replace(".language_model.", "."): entry for name, entry in stored.items()}  # of a multimodal model
    with config_errors(folder / ADAPTER_CONFIG):
        config = peft.LoraConfig.from_pretrained(str(folder))
        config.inference_mode = True
        config.base_model_name_or_path = None
        adapted = peft.PeftModel(model, config)
    expected = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    # PEFT also saves the matrix under an adapted head, and only warns of tensors that do not fit.
    for name in sorted(expected.keys() ^ {name for name in entries if ".base_layer." not in name or name in expected}):
        problem = "is missing from" if name in expected else "adapts no part of this model, but is in"
        raise CheckpointError(f"{name} {problem} {folder / ADAPTER_WEIGHTS}")
    with config_errors(folder / ADAPTER_WEIGHTS):
        peft.set_peft_model_state_dict(adapted, {name: entries[name].read() for name in expected})
