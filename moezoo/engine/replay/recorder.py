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

from moezoo.engine.replay import aten
from moezoo.kernels.isas import extension
from moezoo.layers.cache import LayerCache
from moezoo.layers.step import Step
from moezoo.ops.dispatch import Kernels, Op, run_with
from moezoo.ops.layout import Layout, Sequences
from moezoo.ops.state import Form, State
from moezoo.ops.store import store


class Place(NamedTuple):
    """Stands for one of a layer's states, so that notes hold no cache."""

    layer: int
    name: str


@dataclass
class PythonCall:
    function: Callable[..., Any]
    args: tuple  # with a `Place` for a state, and the class `Layout` for the step
    kwargs: dict[str, Any]
    outputs: list[Tensor]  # what the later calls read

    def __call__(self, layout: Layout, caches: list[LayerCache]) -> None:
        args = [caches[x.layer][x.name] if isinstance(x, Place) else layout if x is Layout else x for x in self.args]
        results = [leaf for leaf in tree_leaves(self.function(*args, **self.kwargs)) if leaf is not None]
        for output, result in zip(self.outputs, results, strict=True):
            output.copy_(result)


class Notes:
    def __init__(self) -> None:
        self.calls: list[Any] = []  # each a `PythonCall`, or a `Recording` of kernel calls
        self.states: dict[Place, tuple[Form, Any]] = {}  # with the `Batch` through which the kernels reach each
        self.recurrences: list[tuple[Place, tuple[Tensor, ...]]] = []  # with their inputs
        self.assumptions: set[tuple[int, bool]] = set()  # (limit, whether every sequence was within it)


class Recorder(Kernels):
    def __init__(self, kernels: Kernels, layout: Layout, caches: list[LayerCache]) -> None:
        vars(self).update(vars(kernels))
        self.ops = extension().Ops(kernels.isa, kernels.exact, kernels.threads)
        self.ops.start_recording()
        self.kernels = kernels
        self.layout = layout
        self.notes = Notes()
        self.places = {id(state): Place(i, name) for i, cache in enumerate(caches) for name, state in cache.items()}
        self.listening = False
        self.op_depth = 0
        self.unrepeatable = False  # something has happened that notes cannot express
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

    def run_blocks(self, blocks: Sequence[nn.Module], x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor:
        watched = _WatchedStep(**{field.name: getattr(step, field.name) for field in fields(Step)})
        watched.recorder = self
        for block, cache in zip(blocks, caches, strict=True):
            before, self.unrepeatable = self.unrepeatable, False
            x = block(x, watched, cache)
            if self.unrepeatable:
                self.unrepeatable_blocks.append(block)
            self.unrepeatable = before
        step.selection = watched.selection
        return x

    def stop(self, modes: tuple["_TorchOperations", "_ReadsIntoPython"]) -> None:
        self.listening = False
        extension().release_all([batch for _, batch in self.notes.states.values()])
        if torch.overrides._get_current_function_mode() is modes[1]:
            modes[1].__exit__(None, None, None)
        if torch.utils._python_dispatch._get_current_dispatch_mode() is modes[0]:
            modes[0].__exit__(None, None, None)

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
        with self.preparing():
            out = run_with(self.kernels, op.definition, *args, **kwargs)
            out = tree_map_only(Tensor, Tensor.clone, out)  # it may be a view of an argument
            places = tuple(Layout if isinstance(x, Step) else self.places.get(id(x), x) for x in args)
            # A store may move a buffer to which the kernels of this capture are bound.
            self.unrepeatable |= op is store or any(isinstance(x, State | Layout) for x in (*places, *kwargs.values()))
            self.note_call(op.definition, places, kwargs, out)
        return out

    def batch(self, state: State, layout: Layout) -> Any:
        place = self.places.get(id(state))
        self.unrepeatable |= place is None or layout is not self.layout
        if place in self.notes.states and not self.unrepeatable:
            return self.notes.states[place][1]
        with self.preparing():
            batch = super().batch(state, layout)
        self.notes.states[place or Place(-1, "")] = state.form, batch
        return batch

    def remember(self, state: State, layout: Layout, inputs: tuple[Tensor, ...]) -> None:
        with self.preparing():
            state.remember(layout, inputs)
        self.notes.recurrences.append((self.places.get(id(state), Place(-1, "")), inputs))

    @contextmanager
    def preparing(self) -> Iterator[None]:
        listening, self.listening = self.listening, False
        yield
        self.listening = listening

    def all_within(self, x: Tensor, step: Sequences, limit: int) -> bool:
        answer = self.layout.longest <= limit
        self.notes.assumptions.add((limit, answer))
        return answer

    def read_into_python(self) -> None:
        self.unrepeatable |= self.listening and not self.op_depth


class _WatchedStep(Step):
    """Outside an op, a length that is read would be recorded as a constant."""

    recorder: Recorder | None = None

    def __getattribute__(self, name: str) -> Any:
        if name == "sequences" and self.recorder:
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
