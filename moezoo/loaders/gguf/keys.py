"""The keys of a GGUF file's architecture, each checked as it is read."""

import math
from typing import Any

import numpy as np

from moezoo.loaders.config import MOST_LAYERS
from moezoo.loaders.gguf.header import StoredTensor, Value, shortest

REQUIRED = object()
# A key that is in none of these sets must be a positive number.
WORDS = {"rope.scaling.type"}
FLAGS = {
    "expert_weights_norm",
    "rope.scaling.yarn_truncate",
    "attention.indexer.types",
    "attention.indexer.kpool_select_tail",
}
MAY_BE_ZERO = {
    "nextn_predict_layers",
    "expert_shared_count",
    "expert_gating_func",
    "expert_group_count",
    "expert_group_used_count",
    "attention.head_count_kv",
    "rope.dimension_count",
    "rope.scaling.yarn_log_multiplier",
}
NEGATIVE = {"kda.gate_lower_bound"}
# Keys that would change the result and that none of our families has, with the value at which they do nothing.
UNSUPPORTED = {
    "attention.temperature_scale": 0,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.scaling.attn_factor": 1,
}


class Keys:
    """Those of the file's architecture, without its name."""

    def __init__(self, keys: dict[str, Value], tensors: dict[str, StoredTensor]) -> None:
        self.all = keys
        self.tensors = tensors
        self.prefix = f"{keys['general.architecture']}."
        count = self("block_count") - self("nextn_predict_layers", 0)
        if not 0 < count <= MOST_LAYERS:
            raise ValueError(f"it has {count} layers, and a model may have 1 to {MOST_LAYERS:,}")
        self.layers = range(count)
        for name, neutral in UNSUPPORTED.items():
            if not np.array_equal(np.asarray(keys.get(self.prefix + name, neutral)), neutral):
                raise ValueError(f"it sets {self.prefix}{name}, which moezoo's layers do not have")

    def __call__(self, name: str, default: Any = REQUIRED) -> Any:
        if default is not REQUIRED and self.prefix + name not in self.all:
            return default
        value: Any = self.all[self.prefix + name]
        if isinstance(value, np.ndarray):
            first = value[: 2 * MOST_LAYERS].tolist()
            value = list(map(shortest, first)) if value.dtype == np.float32 else first
        for item in value if isinstance(value, list) else [value]:
            if requirement := _unmet_requirement(name, item):
                raise ValueError(f"{self.prefix}{name} must be {requirement}, not {item!r:.60}")
        return value

    def same_for_all(self, name: str, default: Any = REQUIRED) -> Any:
        """A key that may be an array, with a value for each layer."""
        value = self(name, default)
        if isinstance(value, list) and len(set(value)) != 1:
            raise ValueError(f"{self.prefix}{name} differs between layers")
        return value[0] if isinstance(value, list) else value

    def has(self, tensor: str, layer: int = 0) -> bool:
        return f"blk.{layer}.{tensor}" in self.tensors


def _unmet_requirement(name: str, value: Any) -> str | None:
    if name in WORDS:
        return None if isinstance(value, str) else "a string"
    if name in FLAGS:
        return None if value in (False, True) else "true or false"
    if type(value) not in (int, float) or not math.isfinite(value):
        return "a finite number"
    if name in NEGATIVE:
        return None if value < 0 else "negative"
    if name in MAY_BE_ZERO:
        return None if value >= 0 else "0 or more"
    return None if value > 0 else "positive"
