"""Which blocks of a model may be replayed, and whether the model is still as it was when they were recorded."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType, ModuleType

from torch import Tensor, nn

from moezoo import ops
from moezoo.kernels.isas import extension
from moezoo.layers.base import TORCHS_OWN, Layer
from moezoo.layers.changes import Changes
from moezoo.layers.rope import Rotation
from moezoo.layers.step import Step
from moezoo.ops.marks import GLOBAL_HOOKS, is_replayable

PASSIVE = nn.ModuleList, nn.ModuleDict, nn.ParameterDict, nn.Identity, nn.Dropout  # torch's own, and as good as marked


class Guards:
    """A block runs in Python at every step if anything in it has a hook, or a `forward` that is not marked."""

    def __init__(self, blocks: nn.ModuleList, outer: Sequence[nn.Module]) -> None:
        """`outer` has the decoder around the blocks, and the head."""
        self.blocks = blocks
        self.outer = tuple(outer)
        inner = list(blocks.modules())
        around = {module for root in outer for module in root.modules()}.difference(inner)
        self._modules = [*inner, *around]
        marked = {kind: _is_marked(kind) for kind in set(map(type, self._modules))}
        replayable = {module: marked[type(module)] and _calls_only_marked(module) for module in self._modules}
        self.outer_is_replayable = all(replayable[module] for module in around)
        self.in_python = {block for block in blocks if not all(replayable[module] for module in block.modules())}
        self._recorded = {module for block in blocks if block not in self.in_python for module in block.modules()}
        self._recorded |= {module for module in around if replayable[module]}
        members = (value for module in self._modules if module in self._recorded for value in _members(module))
        self._tensors = [value for value in members if isinstance(value, Tensor)]
        self._is_watching = False

    @property
    def is_untouched(self) -> bool:
        return self.outer_is_replayable and not self.in_python

    def runs_only_in_python(self) -> bool:
        return self.in_python.issuperset(self.blocks._modules.values())

    def watch(self) -> None:
        """From now on, `holds` can say yes."""
        held = [value for module in self._recorded for value in vars(module).values() if callable(value)]
        kinds = {*map(type, self._modules), *map(type, held), Rotation, Step}
        bases = {base for kind in kinds for base in kind.__mro__ if base not in (object, tuple, FunctionType)}
        # A Layer reports each change to its members, so those are compared only after some layer has reported one.
        layers = [module for module in self._modules if isinstance(module, Layer)]
        self._others = [module for module in self._modules if not isinstance(module, Layer)]
        for layer in layers:
            layer.report_changes()
        self._change = Changes.latest
        self._layers = extension().Snapshot([own for layer in layers for own in self._tables(layer)], [])
        self._kinds = list(map(type, self._modules))
        self._other_kinds = list(map(type, self._others))
        dictionaries = [*GLOBAL_HOOKS, vars(ops), *bases]
        dictionaries += [own for module in self._others for own in self._tables(module)]
        for module in self._modules:
            dictionaries += [module._forward_hooks, module._forward_pre_hooks]
        settings = _containers([vars(module) for module in self._recorded])
        dictionaries += [own for own in settings if isinstance(own, dict)]
        self._lists = [own for own in settings if isinstance(own, list)]
        self._items = [*chain(*self._lists)], list(map(len, self._lists))
        self._snapshot = extension().Snapshot(dictionaries, self._tensors)
        # `weight.data = view` can keep the address and change the rest. Buffers are parts of packed weights.
        buffers = {id(buffer) for module in self._modules for buffer in module._buffers.values()}
        self._weights = [tensor for tensor in self._tensors if id(tensor) not in buffers]
        self._forms = _forms(self._weights)
        self._replaced = [vars(module) for module in self._modules if "forward" in vars(module)]
        methods = [method for base in bases if base is not nn.Module for method in _methods(base).values()]
        self._functions = _with_helpers([*methods, *{own for own in held if isinstance(own, FunctionType)}])
        self._codes = list(map(attrgetter("__code__"), self._functions))
        self._scopes = [f.__globals__ for f in self._functions for _ in _global_names(f)]
        self._names = [name for f in self._functions for name in _global_names(f)]
        self._globals = list(map(dict.get, self._scopes, self._names))
        self._is_watching = True

    def holds(self) -> bool:
        """This runs before every replay, so it makes no Python call for each module."""
        if not (self._is_watching and self._snapshot.holds()):
            return False
        if (change := Changes.latest) is not self._change:
            if not self._layers.holds() or list(map(type, self._modules)) != self._kinds:
                return False
            if False in ["forward" in members for members in self._replaced]:
                return False
            self._change = change
        return (
            _forms(self._weights) == self._forms
            and list(map(len, self._lists)) == self._items[1]
            and False not in map(is_, chain(*self._lists), self._items[0])
            and list(map(type, self._others)) == self._other_kinds
            and list(map(attrgetter("__code__"), self._functions)) == self._codes
            and all(map(is_, map(dict.get, self._scopes, self._names), self._globals))
        )

    def _tables(self, module: nn.Module) -> list[dict]:
        """One that runs in Python may change its own attributes at every step."""
        own = [vars(module), module._parameters, module._buffers] if module in self._recorded else []
        return [module._modules, *own]

    def requires_grad(self) -> bool:
        return any(map(attrgetter("requires_grad"), self._tensors))


def _is_marked(kind: type[nn.Module]) -> bool:
    """A mark on `forward` vouches for the methods that it calls as they then were, not for an override or a patch."""
    if kind in PASSIVE:
        return True
    if not is_replayable(kind.forward):
        return False
    bases = kind.__mro__[: kind.__mro__.index(nn.Module)]
    subclasses = bases[: ["forward" in vars(base) for base in bases].index(True)]
    called = ["forward", "__call__", "routed"]  # the last is what an op calls on a stack of experts
    for name in called:  # which grows
        for base in bases:
            if method := _methods(base).get(name):
                is_patched = (
                    "defined_code" in vars(base) and vars(base)["defined_code"].get(name) is not method.__code__
                )
                if (base in subclasses or is_patched) and not is_replayable(method):
                    return False
                called += [other for other in method.__code__.co_names if other not in called]
    return True


def _calls_only_marked(module: nn.Module) -> bool:
    """A hook, or a callable that it holds, such as an activation, may do what a record would miss."""
    held = [value for name, value in vars(module).items() if name != "_gradient_checkpointing_func"]  # transformers'
    called = [*filter(callable, held), *module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    is_marked = all(is_replayable(own) or is_replayable(type(own).__call__) for own in called)
    return is_marked and "forward" not in vars(module) and not any(GLOBAL_HOOKS)


def _methods(kind: type) -> dict[str, FunctionType]:
    return {name: member for name, member in vars(kind).items() if isinstance(member, FunctionType)}


def _with_helpers(methods: list[FunctionType]) -> list[FunctionType]:
    """The marked ones, and the methods of their own classes and the functions of their own files that those name."""
    found = [method for method in methods if is_replayable(method)]
    for function in found:  # which grows
        names = function.__code__.co_names
        named = [*(own for own in methods if own.__name__ in names), *map(function.__globals__.get, names)]
        helpers = [own for own in named if isinstance(own, FunctionType) and own.__globals__ is function.__globals__]
        found += [own for own in dict.fromkeys(helpers) if own not in found]
    return found


def _global_names(function: FunctionType) -> list[str]:
    return [name for name in function.__code__.co_names if name in function.__globals__]


def _containers(attributes: list[dict]) -> list[dict | list]:
    """The lists and dictionaries among some modules' attributes, at any depth, and the fields of any config."""
    values = [value for own in attributes for name, value in own.items() if name not in TORCHS_OWN]
    found: dict[int, dict | list] = {}
    for value in values:  # which grows
        has_settings = hasattr(value, "__dict__") and not (callable(value) or isinstance(value, Tensor | ModuleType))
        container = vars(value) if has_settings else value
        if isinstance(container, dict | list) and id(container) not in found:
            found[id(container)] = container
            values += container.values() if isinstance(container, dict) else container
    return list(found.values())


def _forms(tensors: list[Tensor]) -> list[object]:
    return [*map(Tensor.numel, tensors), *map(Tensor.is_contiguous, tensors), *map(attrgetter("dtype"), tensors)]


def _members(module: nn.Module) -> Iterator[object]:
    for members in (vars(module), module._parameters, module._buffers):
        yield from members.values()
