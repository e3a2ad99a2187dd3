"""Readable PyTorch mixture-of-experts models with fast CPU kernels. docs/api.md lists the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moezoo.errors import CheckpointError

if TYPE_CHECKING:
    from moezoo.engine.loop import Engine
    from moezoo.harness.routing import record_routing
    from moezoo.harness.verification import verify
    from moezoo.hf.auto import AutoModelForCausalLM, AutoTokenizer, pipeline
    from moezoo.hf.plugin import register_experts
    from moezoo.hf.pretrained import from_config, from_pretrained, load_tokenizer
    from moezoo.hf.pruning import prune_experts
    from moezoo.text.replies import ReplyParser, parse_reply

__version__ = "0.1.0"
__all__ = [
    "AutoModelForCausalLM",
    "AutoTokenizer",
    "CheckpointError",
    "Engine",
    "ReplyParser",
    "from_config",
    "from_pretrained",
    "load_tokenizer",
    "parse_reply",
    "pipeline",
    "prune_experts",
    "record_routing",
    "register_experts",
    "verify",
]

# Imported on first use: torch and transformers take seconds.
_HOMES = {
    "Engine": "engine.loop",
    "AutoModelForCausalLM": "hf.auto",
    "AutoTokenizer": "hf.auto",
    "pipeline": "hf.auto",
    "prune_experts": "hf.pruning",
    "from_config": "hf.pretrained",
    "from_pretrained": "hf.pretrained",
    "load_tokenizer": "hf.pretrained",
    "ReplyParser": "text.replies",
    "parse_reply": "text.replies",
    "register_experts": "hf.plugin",
    "record_routing": "harness.routing",
    "verify": "harness.verification",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moezoo' has no attribute {name!r}")
    return getattr(import_module(f"moezoo.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
