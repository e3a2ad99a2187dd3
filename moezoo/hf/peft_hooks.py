"""Makes PEFT's own calls save and load our adapters whole, and in transformers' layout.

PEFT offers a model no say in these, so three of its methods are wrapped when it first meets one of ours. For any other
model each wrapper only calls the original.
"""

import os
import shutil
import warnings
from contextlib import suppress
from functools import cache, wraps
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from peft import LoraConfig, LoraModel, PeftModel
from safetensors.torch import save_file

from moezoo.errors import CheckpointError
from moezoo.formats.unpacked import Unpacked
from moezoo.loaders.adapter_layout import Target, is_targeted, our_config, spell_out, targeting, targets_of
from moezoo.loaders.adapters import Adapter, read_adapter
from moezoo.loaders.adapting import finish_adapter, in_our_layout
from moezoo.loaders.companions import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from moezoo.loaders.hub import HubOptions, find
from moezoo.loaders.origin import Origin
from moezoo.loaders.replacing import read_whole, replacing

MODEL_CARD = "README.md"
PICKLED_WEIGHTS = "adapter_model.bin"
HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "subfolder", "force_download")
STARTS_THAT_EDIT = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")  # values of `init_lora_weights`

_inject_adapter = LoraModel.inject_adapter
_save_pretrained = PeftModel.save_pretrained
_load_adapter = PeftModel.load_adapter
SAVE_OPTIONS = list(signature(_save_pretrained).parameters)[2:]


@cache
def install() -> None:
    LoraModel.inject_adapter = inject_adapter  # type: ignore[method-assign,assignment]
    PeftModel.save_pretrained = save_pretrained  # type: ignore[method-assign]
    PeftModel.load_adapter = load_adapter  # type: ignore[method-assign]


def _is_ours(model: Any) -> bool:
    return isinstance(getattr(model, "origin", None), Origin)


@wraps(_inject_adapter)
def inject_adapter(self: LoraModel, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
    config = self.peft_config[adapter_name]
    if _is_ours(model) and type(config) is LoraConfig:
        targets = targets_of(model, model.tensor_names)
        if (ours := our_config(config, targets)) is not config:
            vars(ours)["is_translated"] = True
            config = self.peft_config[adapter_name] = ours
        spell_out(config, targets)
        _check_method(config, [target for target in targets if is_targeted(config, target.path)], model)
    _inject_adapter(self, model, adapter_name, *args, **kwargs)


def _check_method(config: LoraConfig, targets: list[Target], model: Any) -> None:
    start = str(config.init_lora_weights).lower()
    method = "DoRA" if config.use_dora else f"init_lora_weights={config.init_lora_weights!r}"
    if (config.use_dora or start.startswith((*STARTS_THAT_EDIT, "mica"))) and any(t.is_stack for t in targets):
        raise ValueError(
            f"routed experts take plain LoRA or rsLoRA, not {method}, which works on single matrices; "
            r'leave them out, as with exclude_modules=r".*\.experts\..*"'
        )
    for target in targets if start.startswith(STARTS_THAT_EDIT) else ():
        if isinstance(model.get_submodule(target.path).weight, Unpacked):
            raise ValueError(
                f"init_lora_weights={config.init_lora_weights!r} takes its start out of the weights, but {target.path} "
                "is quantised; load the model without quantize, or use the default start"
            )


@wraps(_save_pretrained)
def save_pretrained(self: PeftModel, save_directory: str | os.PathLike, *args: Any, **kwargs: Any) -> None:
    model: Any = self.get_base_model()
    if not _is_ours(model) or os.path.isfile(save_directory):
        _save_pretrained(self, save_directory, *args, **kwargs)  # type: ignore[arg-type]
        return
    options = dict(zip(SAVE_OPTIONS, args, strict=False)) | kwargs
    if not options.get("is_main_process", True):
        return
    options.setdefault("save_embedding_layers", False)  # or PEFT would ask the Hub whether the vocabulary has grown
    folder = Path(save_directory).expanduser()
    base = model.as_base()
    if base.is_edited:
        warnings.warn(
            "this adapter's base was changed in memory, so the adapter cannot be opened by its folder alone; "
            f"save that model too, and name it as base_model_name_or_path in {folder / ADAPTER_CONFIG}",
            stacklevel=2,
        )
    if (folder / "config.json").exists() and not (base.path and Path(base.path).resolve() == folder.resolve()):
        warnings.warn(f"{folder} holds a model, which will be taken for this adapter's base", stacklevel=2)
    with replacing(folder) as change:
        with suppress(FileNotFoundError):  # PEFT adds to the card that is there
            shutil.copyfile(folder / MODEL_CARD, change.new / MODEL_CARD)
        _save_pretrained(self, str(change.new), **options)
        for config in change.new.rglob(ADAPTER_CONFIG):
            finish_adapter(config.parent, model, model.tensor_names, base, model.name_or_path)
        if (change.new / ADAPTER_CONFIG).exists():
            change.stale = {ADAPTER_WEIGHTS, PICKLED_WEIGHTS}
        for staged in [path for path in change.new.iterdir() if path.is_dir()]:  # each further adapter has a folder
            with replacing(folder / staged.name) as further:
                further.stale = {ADAPTER_WEIGHTS, PICKLED_WEIGHTS}
                shutil.copytree(staged, further.new, dirs_exist_ok=True)
            shutil.rmtree(staged)


@wraps(_load_adapter)
def load_adapter(self: PeftModel, model_id: str | os.PathLike, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
    model: Any = self.get_base_model()
    adapter = _readable(model_id, kwargs) if _is_ours(model) else None
    if adapter is None:
        return _load_adapter(self, model_id, adapter_name, *args, **kwargs)
    config, tensors = in_our_layout(adapter, model, model.tensor_names)
    model.check_adapter(adapter)
    present: Any = self.peft_config.get(adapter_name)
    is_from_config = len(self.peft_config) == 1 and getattr(present, "is_translated", False)
    if is_from_config and _picks(present, model) != _picks(config, model):
        # `PeftModel.from_pretrained` added the layers before it saw the weights, which tell more than the config.
        vars(present).update({name: getattr(config, name) for name in targeting(config)})
        tuner: Any = self.base_model
        self.base_model = LoraModel(tuner.unload(), {adapter_name: present}, adapter_name)
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        save_file(
            {name: tensor.contiguous().clone() for name, tensor in tensors.items()}, Path(folder, ADAPTER_WEIGHTS)
        )
        others = {name: value for name, value in kwargs.items() if name not in HUB_OPTIONS}
        return _load_adapter(self, folder, adapter_name, *args, **others)


def _picks(config: LoraConfig, model: Any) -> tuple:
    """PEFT shortens a long `target_modules`, so it is compared by what it matches."""
    picked = [is_targeted(config, target.path) for target in targets_of(model, model.tensor_names)]
    return picked, targeting(config) | dict(target_modules=None)


def _readable(name: str | os.PathLike, options: dict[str, Any]) -> Adapter | None:
    """None for what PEFT alone can read or refuse: another method, or pickled weights."""
    hub = HubOptions(**{option: options[option] for option in HUB_OPTIONS if options.get(option) is not None})
    with suppress(CheckpointError):
        folder = find(name, hub).path
        return read_whole(folder, lambda: read_adapter(folder))
    return None
