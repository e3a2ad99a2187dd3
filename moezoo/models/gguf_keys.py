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
ABSENT = object()  # as a field's value: the family has no such field, though most do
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

    def in_some_layers(self, name: str) -> Any:
        """The one value that the key has in the layers where it is not 0."""
        values = set(self.per_layer(name, must_be="0 or more")) - {0}
        if len(values) != 1:
            raise ValueError(f"{self.prefix}{name} {'differs between layers' if values else 'must be positive'}")
        return values.pop()

    def has(self, tensor: str, layer: int = 0) -> bool:
        return f"blk.{layer}.{tensor}" in self.tensors

    def any_has(self, tensor: str) -> bool:
        return any(self.has(tensor, layer) for layer in self.layers)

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
    """Of a model with the same grouped-query attention in every layer that has attention."""
    heads = key("attention.head_count")
    is_grouped = key.prefix + "attention.head_count_kv" in key.values
    return dict(
        num_key_value_heads=key.in_some_layers("attention.head_count_kv") if is_grouped else heads,
        head_dim=key("attention.key_length", key("embedding_length") // heads),
        attention_bias=key.any_has("attn_q.bias"),
        rope_parameters=rope_parameters(key),
    )


def mamba_fields(key: GgufKeys) -> Fields:
    return dict(
        mamba_n_heads=key("ssm.time_step_rank"),
        mamba_d_head=key("ssm.inner_size") // key("ssm.time_step_rank"),
        mamba_n_groups=key("ssm.group_count"),
        mamba_d_state=key("ssm.state_size"),
        mamba_d_conv=key("ssm.conv_kernel"),
        mamba_proj_bias=key.any_has("ssm_in.bias"),
        mamba_conv_bias=key.any_has("ssm_conv1d.bias"),
    )
