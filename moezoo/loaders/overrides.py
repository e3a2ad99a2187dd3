"""The user's changes to a checkpoint's config."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from moezoo.errors import CheckpointError
from moezoo.loaders.config import parse_config
from moezoo.loaders.plan import build
from moezoo.models.family import Family

Fields = dict[str, Any]
ROPE_FIELDS = ("rope_theta", "rope_scaling", "rope_parameters")
STORAGE_FIELDS = ("quantization_config", "split_kv_b")  # these describe the files, whatever config is used


@dataclass(frozen=True)
class Overrides:
    config: Fields | None = None  # in place of the checkpoint's
    fields: Fields = field(default_factory=dict)
    remembered: Fields = field(default_factory=dict)  # by an adapter; the two above win over these

    def parse(self, stored: Fields, path: Path) -> tuple[Family, PreTrainedConfig, Fields]:
        parsed = parse_config(stored, path)
        if self.remembered:
            parsed = parse_config(_with_fields(parsed[2], self.remembered), path)
        if self.config is None and not self.fields:
            return parsed
        try:
            if self.config is not None:
                parsed = parse_config(_with_storage(self.config, parsed[2]), Path("config"))
            changed = Path("the config with your options")
            parsed = parse_config(self.applied(*parsed[1:]), changed)
            build(*parsed[:2], changed)  # or the file would get the blame
            return parsed
        except CheckpointError as error:
            raise ValueError(str(error)) from error

    def applied(self, config: PreTrainedConfig, fields: Fields) -> Fields:
        fields = copy.deepcopy(fields)
        text = config.get_text_config()
        text_fields = fields if text is config else fields.setdefault("text_config", {})
        if not self.fields.keys().isdisjoint(ROPE_FIELDS):  # one place for all, so that the user's win
            for name in ROPE_FIELDS:
                text_fields.pop(name, None)
            text_fields["rope_parameters"] = dict(getattr(text, "rope_parameters", None) or {})
        for name, value in self.fields.items():
            if name in ROPE_FIELDS:
                given = {name: value} if name == "rope_theta" else dict(value or dict(rope_type="default"))
                kinds = [key for key, own in text_fields["rope_parameters"].items() if isinstance(own, dict)]
                if kinds and not given.keys() <= set(kinds):
                    raise ValueError(
                        f"this model has a RoPE for each of {', '.join(kinds)}; give rope_parameters by those"
                    )
                text_fields["rope_parameters"] |= {"rope_type" if key == "type" else key: given[key] for key in given}
                continue
            owners = [own for own, of in ((fields, config), (text_fields, text)) if _is_setting(of, name)]
            if not owners:
                raise ValueError(f"from_pretrained has no option {name}; help(moezoo.from_pretrained) lists them")
            if name.endswith("_dropout") and value:
                raise ValueError(f"moezoo's layers have no {name}; LoRA has lora_dropout")
            for own in owners:
                own[config.attribute_map.get(name, name)] = value
        return fields


def _with_fields(fields: Fields, changes: Fields) -> Fields:
    fields = {
        name: value for name, value in fields.items() if name not in ROPE_FIELDS or "rope_parameters" not in changes
    }
    if isinstance(fields.get("text_config"), dict) and isinstance(changes.get("text_config"), dict):
        changes = changes | dict(text_config=_with_fields(fields["text_config"], changes["text_config"]))
    return fields | changes


def changed_fields(before: Fields, after: Fields) -> Fields:
    """Between two `config.to_dict()`."""
    changes: Fields = {}
    for name, value in after.items():
        if name == "text_config" and isinstance(before.get(name), dict):
            changes |= {name: inner} if (inner := changed_fields(before[name], value)) else {}
        elif not name.startswith("_") and (name not in before or value != before[name]):
            changes[name] = value
    return changes


def _is_setting(config: PreTrainedConfig, name: str) -> bool:
    return not name.startswith("_") and hasattr(config, name) and not callable(getattr(config, name))


def _with_storage(given: Fields, stored: Fields) -> Fields:
    fields = given | {name: stored[name] for name in STORAGE_FIELDS if name in stored}
    if isinstance(given.get("text_config"), dict) and isinstance(stored.get("text_config"), dict):
        fields["text_config"] = _with_storage(given["text_config"], stored["text_config"])
    return fields


NO_OVERRIDES = Overrides()
