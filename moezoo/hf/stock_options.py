"""The options of transformers' `from_pretrained`, as model cards pass them, in terms of ours."""

import os
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from moezoo.hf.options import flag, warn_once
from moezoo.loaders.config import read_config
from moezoo.loaders.hub import HubOptions, find

Options = dict[str, Any]
# These choose among ways to the same result.
WITHOUT_EFFECT = ("attn_implementation", "experts_implementation", "low_cpu_mem_usage", "use_kernels", "weights_only")
OURS_INSTEAD = {
    "max_memory": "gpu_experts",
    "offload_folder": "`moezoo convert`, whose output is mapped from disk",
    "offload_state_dict": "`moezoo convert`, whose output is mapped from disk",
    "tp_plan": "expert_parallel=True",
    "distributed_config": "expert_parallel=True",
    "state_dict": "model.load_state_dict",
    "variant": "subfolder or gguf_file",
    "ignore_mismatched_sizes": "from_config",
    "output_loading_info": "a plain call, which fails on any tensor that is missing or unused",
}
QUANTIZE = 'quantize="int8" or "int4"'


def translate(stock: Options, ours: Options) -> Options:
    """Takes the options that it knows out of `stock`, and returns `ours` with their effect."""
    ours = dict(ours, widen=False)
    for name in WITHOUT_EFFECT:
        stock.pop(name, None)
    for name, instead in OURS_INSTEAD.items():
        if stock.pop(name, None) not in (None, False):
            raise ValueError(f"moezoo has no option {name}; use {instead}")
    if stock.pop("trust_remote_code", False):
        warn_once("trust_remote_code is ignored: moezoo never runs code from a checkpoint")
    if stock.pop("use_safetensors", None) is False:
        raise ValueError("use_safetensors=False asks for pickled weights, which moezoo never opens; leave it out")
    ours["dtype"] = stock.pop("torch_dtype", ours["dtype"])
    if (device := _device(stock.pop("device_map", None))) is not None:
        if ours["device"] not in (None, "cpu", device):
            raise ValueError("device and device_map disagree; pass one")
        ours["device"] = device
    settings = {name: True for name in ("load_in_8bit", "load_in_4bit") if flag(name, stock.pop(name, None))}
    if settings := stock.pop("quantization_config", None) or settings:
        if ours["quantize"]:
            raise ValueError("pass quantize or quantization_config, not both")
        ours |= _quantization(settings if isinstance(settings, Mapping) else getattr(settings, "__dict__", {}))
    return ours


def _device(device_map: Any) -> Any:
    """A map that leaves the choice to us leaves the model where `device` says: on the CPU, where the kernels are."""
    if isinstance(device_map, Mapping):
        if len(set(device_map.values())) != 1:
            raise ValueError("moezoo cannot split a model by a device_map; use device with gpu_experts")
        device_map = next(iter(device_map.values()))
    return None if device_map in ("auto", "balanced", "balanced_low_0", "sequential") else device_map


def _quantization(settings: Mapping[str, Any]) -> Options:
    given = {name.removeprefix("_"): getattr(value, "value", value) for name, value in settings.items()}
    method = given.get("quant_method")
    if given.get("dequantize"):
        return dict(widen=True)
    if method == "mxfp4":  # as published
        return {}
    if given.get("llm_int8_skip_modules") or given.get("modules_to_not_convert"):
        raise ValueError(f"quantization_config cannot skip modules; use {QUANTIZE}, and for attention 'int4+int8'")
    bits = 8 if given.get("load_in_8bit") else 4 if given.get("load_in_4bit") else None
    if method == "quanto":
        bits = {"int8": 8, "int4": 4}.get(given.get("weights", ""))
    if bits is None:
        raise ValueError(
            f"quantization_config with the method {method!r} has no equivalent; use {QUANTIZE}. "
            "A checkpoint that is already quantised needs neither"
        )
    return dict(quantize=f"int{bits}")


def config_fields(config: Any, hub: HubOptions) -> Options | None:
    if config is None or isinstance(config, PreTrainedConfig):
        return None if config is None else config.to_dict()
    if not isinstance(config, str | os.PathLike):
        raise ValueError(f"config must be a transformers config, a folder or a Hub name, not {config!r}")
    return read_config(find(os.path.dirname(config) if os.path.isfile(config) else config, hub).path)[2]
