"""Marks on a `forward` that say what may run in its place: a replay of its ops, or a fused kernel."""

from collections.abc import Callable
from typing import Literal, TypeVar

from torch import nn
from torch.nn.modules import module as torch_module

GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)

Function = TypeVar("Function", bound=Callable[..., object])
# What a function computes, for code that does the same work without calling it.
Role = Literal["product", "lora", "activation", "experts", "head", "model"]


def replayable(function: Function) -> Function:
    """Declares that a `forward` is a straight line of modules, `moezoo.ops` and torch operations, with no side effects.

    In decode it is then run once, and the calls that it made are replayed. A helper method needs the mark only where it
    overrides one that an inherited `forward` calls.
    """
    # With the code, since `functools.wraps` would hand a bare flag on to a wrapper that does something else.
    vars(function)["replayable_code"] = function.__code__
    return function


def computes(role: Role) -> Callable[[Function], Function]:
    def mark(function: Function) -> Function:
        vars(function)["role"] = role
        return replayable(function)

    return mark


def is_replayable(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and getattr(function, "replayable_code", None) is code


def role_of(function: object) -> Role | None:
    return getattr(function, "role", None) if is_replayable(function) else None


def only_computes(module: nn.Module, role: Role) -> bool:
    """Whether a call of the module would do that and nothing else: its `forward` is unchanged, and it has no hook."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return role_of(type(module).forward) == role and "forward" not in vars(module) and not any((*hooks, *GLOBAL_HOOKS))
