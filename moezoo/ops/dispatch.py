"""The one place that chooses between an op's PyTorch definition, its native form and its form for a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import cache, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from moezoo.formats import Weight
from moezoo.kernels.isas import choose_isa, extension
from moezoo.kernels.threads import thread_counter
from moezoo.ops.layout import Layout, Sequences
from moezoo.ops.state import State

P = ParamSpec("P")
R = TypeVar("R")
Form = TypeVar("Form", bound=Callable[..., object])


class Op(Generic[P, R]):
    """Decorates a definition, which is differentiable, runs on any device, and is the kernel's oracle."""

    def __init__(self, definition: Callable[P, R]) -> None:
        update_wrapper(self, definition)
        self.definition = definition
        self.native_form: Callable[..., Any] | None = None
        self.gradient_form: Callable[..., Any] | None = None
        self.device_form: Callable[..., Any] | None = None

    def native(self, form: Form) -> Form:
        """`form` takes the kernels, then the op's arguments. It returns NotImplemented for what it cannot do."""
        self.native_form = form
        return form

    def with_gradients(self, form: Form) -> Form:
        """The same, for the native backend when a gradient is wanted."""
        self.gradient_form = form
        return form

    def on_device(self, form: Form) -> Form:
        """The same, for any other device when no gradient is wanted. `form` takes the type for products first."""
        self.device_form = form
        return form

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        kernels = active_kernels()
        if kernels is None:
            return self.definition(*args, **kwargs)
        if not needs_torch(*args, *kwargs.values()):
            return kernels.run(self, args, kwargs)
        result = NotImplemented
        if self.gradient_form and _are_on_cpu(args) and not torch._C._are_functorch_transforms_active():
            result = self.gradient_form(kernels, *args, **kwargs)
        elif self.device_form and not _needs_gradients((*args, *kwargs.values())):
            result = self.device_form(kernels.device_dtype, *args, **kwargs)
        return self.definition(*args, **kwargs) if result is NotImplemented else result


class Kernels:
    """The native backend on one instruction set. Without `exact`, a product may round its input to 8 or 16 bits.

    Native forms reach the extension only through here, so that `engine.replay.recorder` can stand in and take notes.
    """

    def __init__(self, exact: bool = False, isa: str | None = None) -> None:
        self.exact = exact
        self.isa = isa or choose_isa()
        self.device_dtype = torch.float32 if exact else torch.bfloat16
        self.threads = thread_counter()
        self.ops = extension().Ops(self.isa, exact, self.threads)

    def __reduce__(self) -> tuple:
        return Kernels, (self.exact,)  # a copy may wake on another CPU

    def run(self, op: Op[..., R], args: tuple, kwargs: dict[str, object]) -> R:
        result = op.native_form(self, *args, **kwargs) if op.native_form else NotImplemented
        return self.run_definition(op, args, kwargs) if result is NotImplemented else result

    def run_definition(self, op: Op[..., R], args: tuple, kwargs: dict[str, object]) -> R:
        return op.definition(*args, **kwargs)

    def batch(self, state: State, layout: Layout) -> Any:
        """Each sequence's row of the state, as the kernels take it, with room for the pass."""
        batch = extension().Batch(layout.tokens, state.form.shape, state.is_recurrent, state.rate)
        if not batch.bind(layout.spans, state.rows):
            state.reserve(layout)
            batch.bind(layout.spans, state.rows)
        return batch

    def remember(self, state: State, layout: Layout, inputs: tuple[Tensor, ...]) -> None:
        state.remember(layout, inputs)

    def preparing(self) -> AbstractContextManager:
        """Surrounds work that is done once, and is no part of a pass."""
        return nullcontext()

    def all_within(self, x: Tensor, step: Sequences, limit: int) -> bool:
        return step.layout(x).longest <= limit


_ACTIVE = ContextVar[Kernels | None]("kernels")  # None is the torch backend


def active_kernels() -> Kernels | None:
    return None if torch.compiler.is_compiling() else _ACTIVE.get(None)


def has_backend() -> bool:
    return torch.compiler.is_compiling() or _ACTIVE.get(False) is not False


def run_with(kernels: Kernels | None, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Calls the function with these kernels, or none, for its ops. No interrupt can leave them in force."""
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    context = copy_context()
    context.run(_ACTIVE.set, kernels)
    with _without_autocast("cpu"), _without_autocast(_accelerator()):  # activations are float32
        return context.run(function, *args, **kwargs)


@cache
def _accelerator() -> str:
    device = torch.accelerator.current_accelerator()
    return device.type if device and torch.amp.is_autocast_available(device.type) else "cpu"


def _without_autocast(device: str) -> AbstractContextManager:
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def needs_torch(*arguments: object) -> bool:
    """A native form runs on the CPU and has no gradients."""
    return not _are_on_cpu(arguments) or _needs_gradients(arguments)


def _needs_gradients(arguments: tuple) -> bool:
    return torch.is_grad_enabled() and any(map(_requires_grad, arguments))


def _are_on_cpu(arguments: tuple) -> bool:
    return False not in [argument.is_cpu for argument in arguments if isinstance(argument, Tensor)]


def _requires_grad(argument: object) -> bool:
    if isinstance(argument, nn.Module):
        return any(parameter.requires_grad for parameter in argument.parameters())
    if isinstance(argument, Weight):
        return argument.data.requires_grad
    return isinstance(argument, Tensor | State) and argument.requires_grad


def array(tensor: Tensor | None) -> np.ndarray | None:
    """As the kernels take it."""
    return None if tensor is None else tensor.contiguous().numpy(force=True)
