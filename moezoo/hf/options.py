"""Checks `from_pretrained`'s options where they enter. None always means the default."""

import math
import os
import warnings
from collections.abc import Mapping
from functools import cache
from operator import index
from pathlib import Path
from typing import Any

import torch

from moezoo.engine.inputs import checked_whole
from moezoo.formats import FLOAT_FORMATS, dtype_name
from moezoo.formats.quantize import QUANTIZERS
from moezoo.kernels.isas import KernelsMissing
from moezoo.loaders.hub import HubOptions
from moezoo.loaders.load import Storage, is_quantization
from moezoo.ops.dispatch import Kernels
from moezoo.parallel.placement import GpuExperts, Placement
from moezoo.parallel.streaming import stream_budget


def one_of(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """The first choice is the default."""
    if value is None:
        return choices[0]
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}")
    return value


def flag(name: str, value: Any) -> bool:
    return one_of(name, value, (False, True))


def path(name: str, value: Any) -> Path | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a file's path, not {type(value).__name__}")
    return None if value is None else Path(value).expanduser()


def storage_options(quantize: Any, dtype: Any) -> Storage:
    dtype = dtype_name(dtype) if isinstance(dtype, torch.dtype) else dtype
    if not (isinstance(quantize, str) and is_quantization(quantize)):
        try:
            one_of("quantize", quantize, (None, *QUANTIZERS))
        except ValueError as error:
            raise ValueError(f"{error}. Up to three formats may be joined, as in 'int4+int5'") from None
    return Storage(quantize, one_of("dtype", dtype, ("auto", *FLOAT_FORMATS)))


def cache_type(value: Any) -> torch.dtype | None:
    name = dtype_name(value) if isinstance(value, torch.dtype) else value
    name = one_of("cache_dtype", name, ("auto", "float16", "float32", "int8"))
    return None if name == "auto" else getattr(torch, name)


def hub_options(
    revision: Any,
    cache_dir: Any,
    token: Any,
    local_files_only: Any,
    subfolder: Any,
    gguf_file: Any,
    force_download: Any,
) -> HubOptions:
    for name, value, kinds in (
        ("revision", revision, str),
        ("cache_dir", cache_dir, str | os.PathLike),
        ("token", token, str | bool),
        ("subfolder", subfolder, str | os.PathLike),
        ("gguf_file", gguf_file, str),
    ):
        if value is not None and not isinstance(value, kinds):
            raise ValueError(f"{name} must be a string, not {type(value).__name__}")
    return HubOptions(
        revision,
        cache_dir,
        token,
        flag("local_files_only", local_files_only),
        os.fspath(subfolder or ""),
        gguf_file,
        flag("force_download", force_download),
    )


def usable_device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device="cpu" if device is None else device).device
    except Exception as error:  # torch has a different kind for each missing backend
        raise ValueError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from error


def expert_choice(value: Any) -> GpuExperts | None:
    try:
        if isinstance(value, Mapping):  # JSON turns the layers' numbers into strings
            return {
                int(layer) if isinstance(layer, str) else index(layer): list(map(index, ids))
                for layer, ids in value.items()
            }
        if value is None or (not isinstance(value, bool) and index(value) >= 0):
            return None if value is None else index(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f"gpu_experts must be None, a number from 0 up, or {{layer: expert ids}}, not {value!r}")


def placement(gpu_experts: Any, threshold: Any, dynamic: Any) -> Placement:
    """A threshold alone leaves every expert on the CPU."""
    experts = expert_choice(gpu_experts)
    threshold = checked_whole("gpu_prefill_threshold", threshold, least=1)
    if flag("dynamic_experts", dynamic) and not experts:
        raise ValueError("dynamic_experts needs gpu_experts, to say how many experts the device holds")
    if threshold:
        stream_budget()
    return Placement(0 if threshold and experts is None else experts, threshold, bool(dynamic))


def epsilon(name: str, value: Any) -> float | None:
    if value is not None and (
        isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf
    ):
        raise ValueError(f"{name} must be a positive number or None, not {value!r}")
    return value


def choose_kernels(backend: Any, exact: bool, uses_cpu: bool) -> Kernels | None:
    backend = one_of("backend", backend, ("auto", "native", "torch"))
    if backend == "native" and not uses_cpu:
        raise ValueError("backend='native' runs on the CPU; with another device, use 'auto' or pass gpu_experts")
    if backend == "torch":
        return None
    try:
        return Kernels(exact)
    except KernelsMissing as error:
        if backend == "native":
            raise
        warn_once(f"{error}. Running in plain PyTorch, which is much slower.")
        return None


@cache
def warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=4)
