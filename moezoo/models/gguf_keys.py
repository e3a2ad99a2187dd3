"""The keys of a GGUF file, each checked as it is read, and the config fields that many families take from them."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

Fields = dict[str, Any]  # of config.json
Requirement = Literal["positive", "0 or more", "negative", "true or false", "a string"]
REQUIRED = object()
LONGEST_ARRAY = 2048  # twice the most layers that a model may have


@dataclass
class GgufKeys:
    """Keys are named without the architecture: "block_count", not "llama.block_count"."""

    values: Mapping[str, Any]
    tensors: Collection[str]
    quantized: Collection[str]  # those of the tensors that are not floats
    read_tensor: Callable[[str], Tensor]  # as float32
    used: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.prefix = f"{self.values['general.architecture']}."
        self.layers = range(self("block_count") - self("nextn_predict_layers", 0, "0 or more"))

    def __call__(self, name: str, default: Any = REQUIRED, must_be: Requirement = "positive") -> Any:
        """The one value that the key has for all layers."""
        value = self._checked(name, default, must_be)
        if isinstance(value, list) and len(set(value)) != 1:
            raise ValueError(f"{self.prefix}{name} differs between layers")
        return value[0] if isinstance(value, list) else value

    def per_layer(self, name: str, default: Any = REQUIRED, must_be: Requirement = "positive") -> list[Any]:
        """A value for each layer. The file has an array, or one value for all."""
        value = self._checked(name, default, must_be)
        if isinstance(value, list) and len(value) < len(self.layers):
            raise ValueError(f"{self.prefix}{name} has {len(value)} values for {len(self.layers)} layers")
        return value[: len(self.layers)] if isinstance(value, list) else [value] * len(self.layers)

    def has(self, tensor: str, layer: int = 0) -> bool:
        return f"blk.{layer}.{tensor}" in self.tensors

    def _checked(self, name: str, default: Any, must_be: Requirement) -> Any:
        self.used.add(name)
        if default is not REQUIRED and self.prefix + name not in self.values:
            return default
        value = self.values[self.prefix + name]
        if isinstance(value, np.ndarray):
            first = value[:LONGEST_ARRAY]
            value = [float(str(item)) for item in first] if value.dtype == np.float32 else first.tolist()  # as written
        for item in value if isinstance(value, list) else [value]:
            if unmet := _unmet(must_be, item):
                raise ValueError(f"{self.prefix}{name} must be {unmet}, not {item!r:.60}")
        return value


def _unmet(requirement: Requirement, value: Any) -> str | None:
    if requirement == "a string":
        return None if isinstance(value, str) else requirement
    if requirement == "true or false":
        return None if value in (False, True) else requirement
    if type(value) not in (int, float) or not math.isfinite(value):
        return "a finite number"
    return None if {"positive": value > 0, "0 or more": value >= 0, "negative": value < 0}[requirement] else requirement


def rope_parameters(key: GgufKeys, **yarn_defaults: Any) -> Fields:
    kind = key("rope.scaling.type", None, "a string") or ("linear" if key("rope.scaling.factor", 1) != 1 else "none")
    fields = dict(rope_type="default" if kind == "none" else kind, rope_theta=key("rope.freq_base", 10000.0))
    if kind != "none":
        fields["factor"] = key("rope.scaling.factor")
    if kind == "yarn":
        strength = key("rope.scaling.yarn_log_multiplier", 0, "0 or more") * 10
        given = dict(
            original_max_position_embeddings=key("rope.scaling.original_context_length"),
            beta_fast=key("rope.scaling.yarn_beta_fast", None),
            beta_slow=key("rope.scaling.yarn_beta_slow", None),
            truncate=key("rope.scaling.yarn_truncate", None, "true or false"),
            attention_factor=key("rope.scaling.yarn_attn_factor", None),
            mscale=strength or None,
            mscale_all_dim=strength or None,
        )
        fields |= yarn_defaults | {name: value for name, value in given.items() if value is not None}
    return fields


def attention_fields(key: GgufKeys) -> Fields:
    """Of a model with the same grouped-query attention in every layer."""
    heads = key("attention.head_count")
    return dict(
        num_key_value_heads=key("attention.head_count_kv", heads),
        head_dim=key("attention.key_length", key("embedding_length") // heads),
        attention_bias=key.has("attn_q.bias"),
        rope_parameters=rope_parameters(key),
    )
