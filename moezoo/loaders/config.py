"""Reads config.json, and refuses sizes and values that no model has before anything is built from them."""

import copy
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from inspect import get_annotations
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.loaders.companions import companion_folder
from moezoo.loaders.files import read_json
from moezoo.loaders.generation_fields import typed_fields
from moezoo.models.family import FAMILIES, Family, find_family

MOST_LAYERS = 1024
MOST_EXPERTS = 1 << 14
# {fields: (least, most)}, to which a family adds its own. docs/loading.md states these.
LIMITS = {
    "num_hidden_layers": (1, MOST_LAYERS),
    "vocab_size": (1, 1 << 22),
    "hidden_size intermediate_size moe_intermediate_size": (1, 1 << 18),
    "n_routed_experts num_local_experts num_experts num_experts_per_tok n_group topk_group": (1, MOST_EXPERTS),
    "num_attention_heads num_key_value_heads index_n_heads": (1, 1 << 14),
    "q_lora_rank kv_lora_rank qk_nope_head_dim v_head_dim index_head_dim": (1, 1 << 14),
    "head_dim qk_rope_head_dim n_shared_experts first_k_dense_replace num_nextn_predict_layers": (0, 1 << 14),
    "sliding_window index_topk": (1, 1 << 24),
}
REAL_FIELDS = re.compile(
    r".*(_multiplier|_eps|_epsilon|_scaling_factor|_lower_bound|capping)|logits_scaling|swiglu_(limit|alpha)"
)
# These steer only transformers' own modules, and some would make it fetch code or allocate without bound.
IGNORED_FIELDS = re.compile(
    r"_.*|.*_implementation|num_labels|id2label|label2id|problem_type|per_layer_config|auto_map|self"
)


@contextmanager
def config_errors(path: Path, reader: str = "") -> Iterator[None]:
    """Configs are data from outside, and transformers reports their faults with errors of many types."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        reason = " ".join((f"{error} is missing" if isinstance(error, KeyError) else str(error)).split())
        raise CheckpointError(f"{path} is not usable{f' by {reader}' if reader else ''}: {reason}") from error


def read_config(folder: Path) -> tuple[Family, PreTrainedConfig, dict[str, Any]]:
    """Also returns the fields as they are to be saved."""
    return parse_config(read_fields(folder), folder / "config.json")


def read_fields(folder: Path) -> dict[str, Any]:
    if not (folder / "config.json").exists():
        raise CheckpointError(f"{folder} has no config.json: is it a model?")
    return read_json(folder / "config.json")


def parse_config(fields: dict[str, Any], path: Path) -> tuple[Family, PreTrainedConfig, dict[str, Any]]:
    with config_errors(path):
        if "model_type" not in fields:
            fields = next(filter(None, (family.translate_config(fields) for family in FAMILIES.values())), fields)
        family = find_family(fields.get("model_type"))
        known = CONFIG_MAPPING[family.model_type] if family.model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
        config_class = family.config_class or known
        config = config_class(**_usable(family.respell(copy.deepcopy(fields)), config_class, family))
        _check(vars(config.get_text_config()), family)  # again, with the defaults and the derived fields
        GenerationConfig.from_model_config(config)  # as the model will; it trips on fields that nothing else reads
    return family, config, fields


def _usable(fields: dict[str, Any], config_class: type, family: Family) -> dict[str, Any]:
    def is_setting(name: str) -> bool:
        member = getattr(config_class, name, None)
        settable = member.fset is not None if isinstance(member, property) else not callable(member)
        return settable and not IGNORED_FIELDS.fullmatch(name)

    fields = _with_one_rope(fields)
    types = {name: str(kind) for base in config_class.__mro__[::-1] for name, kind in get_annotations(base).items()}
    is_real = {name for name in fields if isinstance(getattr(config_class, name, None), float)}
    is_real |= {name for name, kind in types.items() if kind == "float | None"}
    fields = {name: _real(value) if name in is_real else _whole(value) for name, value in fields.items()}
    _check(fields, family)
    usable = {name: value for name, value in fields.items() if is_setting(name)}
    for name, value in usable.items():
        if name in ("text_config", "vision_config", "audio_config") and isinstance(value, dict):
            usable[name] = _usable(value, PreTrainedConfig, family) if name == "text_config" else _plain(value)
        elif REAL_FIELDS.fullmatch(name) or name.endswith(("_multipliers", "_coef", "_limit", "_range")):
            usable[name] = [_real(item) for item in value] if isinstance(value, list) else _real(value)
    return usable


def _with_one_rope(fields: dict[str, Any]) -> dict[str, Any]:
    """RoPE may be told in three places. transformers would let `rope_scaling` replace all of `rope_parameters`."""
    new, old = (fields.get(name) or {} for name in ("rope_parameters", "rope_scaling"))
    thetas = {place["rope_theta"] for place in (fields, new, old) if "rope_theta" in place} - {None}
    if len(thetas) > 1:
        raise ValueError(f"it gives rope_theta as both {' and '.join(map(str, sorted(thetas)))}")
    if not (new and old):
        return fields
    new, old = ({"rope_type" if name == "type" else name: place[name] for name in place} for place in (new, old))
    stated = [{name: value for name, value in place.items() if value not in (None, "default")} for place in (new, old)]
    if disputed := [name for name, value in stated[0].items() if stated[1].get(name, value) != value]:
        raise ValueError(f"rope_parameters and rope_scaling disagree on {disputed[0]}")
    rest = {name: value for name, value in fields.items() if name != "rope_scaling"}
    return rest | dict(rope_parameters=new | stated[1])


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not IGNORED_FIELDS.fullmatch(name)}


def _whole(value: Any) -> Any:
    """Some JSON writers turn 4 into 4.0."""
    if isinstance(value, list):
        return [_whole(item) for item in value]
    return int(value) if type(value) is float and value.is_integer() else value


def _real(value: Any) -> Any:
    return float(value) if type(value) is int else value  # some JSON writers turn 7.0 into 7


def _check(fields: dict[str, Any], family: Family) -> None:
    limits = {name: limit for names, limit in (*LIMITS.items(), *family.limits.items()) for name in names.split()}
    for name, (least, most) in limits.items():
        value = fields.get(name)
        if value is not None and not (type(value) is int and least <= value <= most):
            raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    for name, value in fields.items():
        unset = value is None and not name.endswith(("_multiplier", "logits_scaling"))
        if REAL_FIELDS.fullmatch(name) and not unset:
            if type(value) not in (int, float) or not math.isfinite(value):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
            if value < 0 and name.endswith(("_eps", "_epsilon", "_limit")):
                raise ValueError(f"{name} cannot be negative, but is {value}")
    if "hidden_act" in fields and fields["hidden_act"] not in family.hidden_acts:
        raise ValueError(f"hidden_act is {fields['hidden_act']!r}, but only {family.hidden_acts[0]} is supported")


def read_generation_config(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    path = companion_folder(folder) / "generation_config.json"
    if not path.exists():
        settings = GenerationConfig.from_model_config(config)
        with config_errors(folder / "config.json"):
            vars(settings).update(typed_fields(vars(settings)))
        return settings
    fields = read_json(path)
    fields.pop("cache_implementation", None)  # the model makes its own cache
    with config_errors(path):
        return GenerationConfig.from_dict(typed_fields(fields))
