"""Which modules a capture may record, and whether a model is still as it was when it was recorded."""

import sys
from collections.abc import Sequence
from operator import attrgetter
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from moezoo import ops
from moezoo.kernels.isas import extension
from moezoo.layers import SwiGLU
from moezoo.layers.base import Layer
from moezoo.ops.plain import GLOBAL_HOOKS, OpHook, has_our_forward, is_ours

PASSIVE = (
    nn.ModuleDict,
    nn.ParameterDict,
    nn.Identity,
    nn.Dropout,
)  # what PEFT keeps in an adapter beside its matrices


class Survey:
    """A block runs in Python at every step if anything in it has a hook or is not as we ship it."""

    def __init__(self, blocks: nn.ModuleList, outer: Sequence[nn.Module]) -> None:
        """`outer` has the decoder around the blocks, and the head."""
        self.blocks = blocks
        self.outer = tuple(outer)
        inner = list(blocks.modules())
        around = {module for root in outer for module in root.modules()}.difference(inner)
        modules = [*inner, *around]
        shipped = {kind: _is_shipped(kind) for kind in set(map(type, modules))}
        ours = {module: shipped[type(module)] and _holds_only_ours(module) for module in modules}
        self._adapters = [module for module in modules if getattr(module, "is_adapter", False)]
        ours |= {part: True for adapter in self._adapters for part in adapter.modules() if type(part) in PASSIVE}
        recordable = {module: ours[module] and not _has_hooks(module) for module in modules}
        # Anyone else's mixer may expect a padded batch, so it cannot be given many sequences in a row.
        self.takes_any_layout = all(ours[module] for module in modules if _takes_step(module))
        self.outer_is_recordable = all(recordable[module] for module in around)
        self.in_python = {block for block in blocks if not all(recordable[module] for module in block.modules())}

        recorded = {module for block in blocks if block not in self.in_python for module in block.modules()}
        recorded |= {module for module in around if recordable[module]}
        self._modules = modules
        self._kinds = list(map(type, modules))
        self._replaced = [vars(module) for module in modules if "forward" in vars(module)]
        self._recorded = [module for module in modules if module in recorded]
        self._tensors = [value for module in self._recorded for value in _members(module) if isinstance(value, Tensor)]
        self._functions = [f for kind in shipped for f in _methods(kind)]
        self._facts = self._current_facts()
        self._snapshot: Any = None
        self._image: Any = None

    @property
    def is_untouched(self) -> bool:
        return self.outer_is_recordable and not self.in_python

    def runs_only_in_python(self) -> bool:
        return self.in_python.issuperset(self.blocks._modules.values())

    def watch(self) -> None:
        """From now on, `holds` can say yes."""
        kinds = {base for kind in set(self._kinds) for base in kind.__mro__ if base is not object}
        sources = [vars(sys.modules[kind.__module__]) for kind in kinds if _is_in_package(kind)]
        # The classes that those files use beside modules, such as `Rotation` and `SwiGLU`.
        kinds |= {value for source in sources for value in source.values() if _is_in_package(value)}
        owners = [*GLOBAL_HOOKS, vars(ops), *kinds, *sources]
        for module in self._modules:
            owners += [module._forward_hooks, module._forward_pre_hooks, module._modules]
        for module in self._recorded:
            owners += [vars(module), module._parameters, module._buffers]
        owners += [table for adapter in self._adapters for table in (adapter.scaling, adapter.lora_variant)]
        self._snapshot = extension().Snapshot(owners)
        self._image = self._current_image()

    def holds(self) -> bool:
        """This runs before every replay, so it makes no Python call for each module."""
        if self._snapshot is None or not self._snapshot.holds():
            return False
        if False in ["forward" in members for members in self._replaced]:
            return False
        if self._image.matches():
            return True
        if self._facts != self._current_facts():
            return False
        if self._image.is_usable:
            self._image = self._current_image()
        return True

    def requires_grad(self) -> bool:
        return any(map(attrgetter("requires_grad"), self._tensors))

    def _current_facts(self) -> list[list]:
        """What can change while every dictionary stays the same, such as `weight.data`."""
        return [
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(attrgetter("shape", "dtype"), self._tensors)),
            list(map(Tensor.stride, self._tensors)),
            list(map(type, self._modules)),
            list(map(attrgetter("__code__"), self._functions)),
        ]

    def _current_image(self) -> Any:
        """The memory that holds those facts, less the reference counts. To compare it is ten times as quick."""
        regions = [(id(module) + 8, 1, id(type(module))) for module in self._modules]
        regions += [(id(function) + 16, 5, id(function.__code__)) for function in self._functions]
        for tensor in self._tensors:  # its object, its TensorImpl and its StorageImpl
            storage = tensor.untyped_storage()
            regions.append((id(tensor) + 16, 2, tensor._cdata))
            regions.append((tensor._cdata + 16, 20, storage._cdata))
            regions.append((storage._cdata + 16, 2, storage.data_ptr()))
        return extension().Image(regions)


def _is_in_package(value: object) -> bool:
    return isinstance(value, type) and value.__module__.startswith("moezoo.")


def _takes_step(module: nn.Module) -> bool:
    return hasattr(type(module), "new_cache")


def _has_hooks(module: nn.Module) -> bool:
    foreign = any(not isinstance(hook, OpHook) for hook in module._forward_hooks.values())
    return foreign or bool(module._forward_pre_hooks) or any(GLOBAL_HOOKS)


def _methods(kind: type) -> list[FunctionType]:
    bases = [base for base in kind.__mro__ if issubclass(base, Layer)]
    return [member for base in bases for member in vars(base).values() if isinstance(member, FunctionType)]


def _is_shipped(kind: type) -> bool:
    return issubclass(kind, Layer) and all(map(is_ours, _methods(kind)))


def _holds_only_ours(module: nn.Module) -> bool:
    """Any other callable, such as an activation, may do what a record would miss."""
    held = [value for name, value in vars(module).items() if name != "_gradient_checkpointing_func"]  # transformers'
    return has_our_forward(module) and all(type(value) is SwiGLU for value in held if callable(value))


def _members(module: nn.Module) -> list[object]:
    return [*vars(module).values(), *module._parameters.values(), *module._buffers.values()]
