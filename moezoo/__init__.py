"""Readable PyTorch mixture-of-experts models with fast CPU kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moezoo.errors import CheckpointError

if TYPE_CHECKING:
    from moezoo.generation.pretrained import AutoModelForCausalLM, from_pretrained

__version__ = "0.1.0"
__all__ = ["AutoModelForCausalLM", "CheckpointError", "from_pretrained"]

# Imported on first use: torch and transformers take seconds.
_HOMES = {"AutoModelForCausalLM": "generation.pretrained", "from_pretrained": "generation.pretrained"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moezoo' has no attribute {name!r}")
    return getattr(import_module(f"moezoo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
