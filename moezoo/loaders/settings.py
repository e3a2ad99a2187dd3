"""The modules' plain attributes, such as a router's `top_k`. A saved folder has them only from its config."""

import torch
from torch import Tensor, nn

NOT_SAVED = {"training", "cache_key", "cache_dtype", "gradient_checkpointing", "is_edited", "is_merged", "is_widened"}
Settings = dict[str, object]


def settings_of(network: nn.Module) -> Settings:
    return {
        f"{path}.{name}": value.tolist() if isinstance(value, Tensor) else value
        for path, module in network.named_modules()
        if path
        for name, value in vars(module).items()
        if not name.startswith("_") and name not in NOT_SAVED
        if value is None or isinstance(value, int | float | str | tuple | torch.Tensor)
    }


def check_unchanged(present: Settings, loaded: Settings, rebuilt: Settings) -> None:
    """Each must be as it was loaded, or as the config would now make it."""
    for name in present.keys() & rebuilt.keys():
        if present[name] not in (rebuilt[name], loaded.get(name, rebuilt[name])):
            raise ValueError(
                f"cannot save: {name} is {present[name]!r:.60}, but the config gives {rebuilt[name]!r:.60}; "
                "change model.config to match, or undo the change"
            )
