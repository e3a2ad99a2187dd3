"""Runs the real `forward` once, and takes notes from which the pass can be made again.

Our ops note their kernel calls. Torch operations between them are seen through a dispatch mode, and become kernel
calls too where they can. Anything else is noted as a call back into Python. All work on the tensors of this one pass.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from moezoo.engine import aten
from moezoo.kernels.isas import extension
from moezoo.layers.cache import LayerCache
from moezoo.layers.step import Step
from moezoo.ops.dispatch import Kernels, Op, run_with
from moezoo.ops.layout import Layout, Sequences
from moezoo.ops.state import Form, State


class Place(NamedTuple):
    """Stands for a layer's cache, or one of its states, or with neither for the step. So notes hold no cache."""

    layer: int | None = None
    name: str | None = None

    def find(self, step: Sequences, caches: list[LayerCache]) -> Any:
        if self.layer is None:
            return step
        return caches[self.layer] if self.name is None else caches[self.layer][self.name]


@dataclass
class PythonCall:
    function: Callable[..., Any]
    args: tuple
    kwargs: dict[str, Any]
    outputs: list[Tensor]  # what the later calls read

    def __call__(self, step: Sequences, caches: list[LayerCache]) -> None:
        args = [value.find(step, caches) if isinstance(value, Place) else value for value in self.args]
        results = [leaf for leaf in tree_leaves(self.function(*args, **self.kwargs)) if leaf is not None]
        for output, result in zip(self.outputs, results, strict=True):
            output.copy_(result)


@dataclass
class Isolated:
    """A module that gets copies of its tensors, since a hook may keep them and the next replay overwrites them."""

    module: nn.Module

    def __call__(self, *args: Any) -> Any:
        copies = [value.clone() if isinstance(value, Tensor) else value for value in args]
        out = self.module(*copies)
        for value, copy in zip(args, copies, strict=True):
            if isinstance(value, Tensor) and value.is_contiguous():  # it may have changed them in place
                value.copy_(copy)
        return out


class Notes:
    def __init__(self) -> None:
        self.calls: list[Any] = []  # each a `PythonCall`, or a `Recording` of kernel calls
        self.states: dict[Place, tuple[Form, Any]] = {}  # with the `Batch` through which the kernels reach each
        self.recurrences: list[tuple[Place, tuple[Tensor, ...]]] = []  # with their inputs
        self.assumptions: set[tuple[int, bool]] = set()  # (limit, whether every sequence was within it)


class Recorder(Kernels):
    def __init__(
        self, kernels: Kernels, in_python: set[nn.Module], step: Sequences, layout: Layout, caches: list[LayerCache]
    ) -> None:
        vars(self).update(vars(kernels))
        self.ops = extension().Ops(kernels.isa, kernels.exact, kernels.threads)
        self.ops.start_recording()
        self.kernels = kernels
        self.in_python = in_python
        self.step = step  # for what runs in Python
        self.layout = layout
        self.caches = caches
        self.notes = Notes()
        self.places = {id(cache): Place(layer) for layer, cache in enumerate(caches)}
        self.places |= {id(state): Place(i, name) for i, cache in enumerate(caches) for name, state in cache.items()}
        self.listening = False
        self.op_depth = 0
        self.unrepeatable = False  # something has happened that notes cannot express
        self.step_has_changed = False  # by a hook, which a replay of the later blocks would not notice
        self.unrepeatable_blocks: list[nn.Module] = []  # where it was inside a block

    def record(self, run: Callable[..., Sequence[Tensor]], inputs: list[Tensor]) -> Sequence[Tensor]:
        modes = _TorchOperations(self), _ReadsIntoPython(self)
        try:
            for mode in modes:
                mode.__enter__()
            self.listening = True
            outputs = run_with(self, run, self.run_blocks, *inputs)
            self.flush()
            self.stop(modes)
        except BaseException:  # not `finally`, whose own lines an interrupt could skip
            self.stop(modes)
            raise
        return outputs

    def run_blocks(self, blocks: nn.ModuleList, x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor:
        watched = _WatchedStep(**{field.name: getattr(step, field.name) for field in fields(Step)})
        watched.recorder = self
        outside = self.unrepeatable
        for block, cache in zip(blocks, caches, strict=True):
            self.unrepeatable = self.step_has_changed
            x = self.stand_in(block)(x, watched, cache)
            if self.unrepeatable and block not in self.in_python:
                self.unrepeatable_blocks.append(block)
        self.unrepeatable = outside
        return x

    def stop(self, modes: tuple["_TorchOperations", "_ReadsIntoPython"]) -> None:
        self.listening = False
        extension().release_all([batch for _, batch in self.notes.states.values()])
        if torch.overrides._get_current_function_mode() is modes[1]:
            modes[1].__exit__(None, None, None)
        if torch.utils._python_dispatch._get_current_dispatch_mode() is modes[0]:
            modes[0].__exit__(None, None, None)

    def stand_in(self, module: nn.Module) -> Any:
        """The module itself or, if a child runs in Python, a shallow copy whose calls of that child come here."""
        if module in self.in_python:
            return lambda *args: self.call_python(Isolated(module), args, {})
        if self.in_python.isdisjoint(module.children()):
            return module
        twin = object.__new__(type(module))
        vars(twin).update(vars(module))
        vars(twin).update({name: self.stand_in(child) for name, child in module._modules.items() if child is not None})
        return twin

    def call_python(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        with self.preparing():
            places = tuple(Place() if isinstance(x, Step) else self.places.get(id(x), x) for x in args)
            actual = [x.find(self.step, self.caches) if isinstance(x, Place) else x for x in places]
            before = dict(vars(self.step))
            out = run_with(self.kernels, function, *actual, **kwargs)
            for given in args:
                if isinstance(given, Step) and isinstance(self.step, Step):
                    self.follow_changes(given, before)
            out = tree_map_only(Tensor, Tensor.clone, out)  # the caller may have kept its own
            self.unrepeatable |= any(isinstance(x, State | Layout) for x in places)
            self.note_call(function, places, kwargs, out)
        return out

    def follow_changes(self, watched: Step, before: dict[str, object]) -> None:
        for name in (field.name for field in fields(Step) if field.name != "selection"):
            if (value := getattr(self.step, name)) is not before[name]:
                setattr(watched, name, value)
                self.unrepeatable = self.step_has_changed = True

    def note_call(self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], out: Any) -> None:
        outputs = [leaf for leaf in tree_leaves(out) if leaf is not None]
        self.unrepeatable |= not all(isinstance(leaf, Tensor) for leaf in outputs)
        self.flush()
        self.notes.calls.append(PythonCall(function, args, kwargs, outputs))

    def note_torch(self, operation: Any, args: tuple, kwargs: dict[str, Any], out: Any) -> None:
        if operation is aten.aten.lift_fresh.default:  # a tensor made from Python's values, or an op's own output
            self.unrepeatable |= not self.op_depth
        elif aten.depends_on_values(operation, args):
            self.unrepeatable = True
        elif not aten.is_view(operation) and not aten.repeat_natively(self.ops.combine, operation, out, args, kwargs):
            self.note_call(operation, args, kwargs, out)

    def flush(self) -> None:
        if recording := self.ops.take_recording():
            self.notes.calls.append(recording)

    def run(self, op: Op[..., Any], args: tuple, kwargs: dict[str, object]) -> Any:
        self.op_depth += 1
        out = super().run(op, args, kwargs)
        self.op_depth -= 1
        return out

    def run_definition(self, op: Op[..., Any], args: tuple, kwargs: dict[str, object]) -> Any:
        return self.call_python(op.definition, args, kwargs)

    def batch(self, state: State, layout: Layout) -> object:
        place = self.places.get(id(state))
        self.unrepeatable |= place is None or layout is not self.layout
        if place in self.notes.states and not self.unrepeatable:
            return self.notes.states[place][1]
        with self.preparing():
            batch = super().batch(state, layout)
        self.notes.states[place or Place()] = state.form, batch
        return batch

    def remember(self, state: State, layout: Layout, inputs: tuple[Tensor, ...]) -> None:
        with self.preparing():
            state.remember(layout, inputs)
        self.notes.recurrences.append((self.places.get(id(state), Place()), inputs))

    @contextmanager
    def preparing(self) -> Iterator[None]:
        listening, self.listening = self.listening, False
        yield
        self.listening = listening

    def assume_within(self, limit: int, answer: bool) -> None:
        self.notes.assumptions.add((limit, answer))

    def read_into_python(self) -> None:
        self.unrepeatable |= self.listening and not self.op_depth


class _WatchedStep(Step):
    recorder: Recorder | None = None

    def __getattribute__(self, name: str) -> Any:
        if name in ("past", "mask") and self.recorder:
            self.recorder.read_into_python()
        return super().__getattribute__(name)


class _TorchOperations(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it, for a second

    # The inherited pair also saves and restores flags that all threads share.
    def __enter__(self) -> None:
        torch.utils._python_dispatch._push_mode(self)

    def __exit__(self, *_: object) -> None:
        torch.utils._python_dispatch._pop_mode()

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if not self.recorder.listening:
            return operation(*args, **kwargs)
        if operation._can_decompose():  # in inference mode `reshape` comes whole, and may or may not copy
            with self:
                return operation.decompose(*args, **kwargs)
        out = operation(*args, **kwargs)
        with self.recorder.preparing():
            self.recorder.note_torch(operation, args, kwargs, out)
        return out


class _ReadsIntoPython(TorchFunctionMode):
    """These two pass by the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self.recorder.read_into_python()
        return function(*args, **(kwargs or {}))
