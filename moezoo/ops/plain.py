"""Whether a module is as moezoo ships it. Only then may a fused kernel or a replay stand in for calling it."""

from pathlib import Path

from torch import nn
from torch.nn.modules import module as torch_module

PACKAGE = f"{Path(__file__).parents[1]}/"
GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)


class OpHook:
    """The base of forward hooks that only call ops. A capture records them like any other line of a `forward`."""


def is_ours(function: object) -> bool:
    """By its code, since `functools.wraps` gives a replacement our names."""
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename.startswith(PACKAGE)


def has_our_forward(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__module__.startswith("moezoo.") and is_ours(kind.forward) and "forward" not in vars(module)


def is_plain(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return has_our_forward(module) and not any(hooks) and not any(GLOBAL_HOOKS)
