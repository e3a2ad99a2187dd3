"""A second torch device, "standin". It computes on the CPU, but like a GPU it refuses to mix devices."""

from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("standin")
DEVICE = torch.device("standin:0")
aten = torch.ops.aten
CROSSINGS = aten._to_copy, aten.copy_, aten._copy_from, aten.to, aten._has_compatible_shallow_copy_type
INDEXERS = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_  # their indices may be on the CPU
watchers = []


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, local):
        layout = dict(strides=local.stride(), storage_offset=local.storage_offset(), dtype=local.dtype)
        with torch.inference_mode(local.is_inference()):
            tensor = cls._make_wrapper_subclass(cls, local.shape, **layout, device=DEVICE)
        tensor.local = local
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **(kwargs or {}))

    def tolist(self):
        return self.local.tolist()

    def __repr__(self):
        return f"Remote({self.local})"


def run(operation, *args, **kwargs):
    kind = operation.overloadpacket
    if kind not in CROSSINGS and operation._can_decompose():  # in inference mode these come whole
        return operation.decompose(*args, **kwargs)
    operands = (args[0], *args[2:]) if kind in INDEXERS else (args, kwargs)
    strays = [x for x in tree_leaves(operands) if isinstance(x, torch.Tensor) and x.is_cpu and x.ndim]
    if strays and kind not in CROSSINGS:
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")
    if kind is aten.to:
        return operation.decompose(*args, **kwargs)
    if kind is aten._copy_from:
        return run(aten.copy_.default, args[1], args[0])
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    given = {id(local(x)): x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
    out = operation(*tree_map(local, args), **tree_map(local, kwargs))
    for watcher in watchers:
        watcher(operation, out)
    if not stays:
        return out
    return tree_map(lambda x: (given[id(x)] if id(x) in given else Remote(x)) if torch.is_tensor(x) else x, out)


def local(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.local if isinstance(value, Remote) else value


@contextmanager
def watching():
    """Gives a list of (operation, dtype, shape) for each tensor that the device makes."""
    made = []

    def note(operation, out):
        for x in filter(torch.is_tensor, tree_leaves(out)):
            made.append((operation, x.dtype, x.shape))

    watchers.append(note)
    yield made
    watchers.remove(note)


library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default):
    library.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default):
    library.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
