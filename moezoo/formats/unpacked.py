"""A quantised weight as other code expects it: a float32 tensor in its logical shape, which cannot be edited."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from moezoo.formats.weights import Weight

FACTS = [
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "requires_grad",
    "grad",
    "grad_fn",
    "is_leaf",
    "is_cpu",
    "is_cuda",
    "is_meta",
    "is_sparse",
    "_version",
    "size",
    "dim",
    "numel",
    "element_size",
    "is_floating_point",
    "is_complex",
    "__len__",
    "__hash__",
]
REFUSAL = "a quantised weight cannot be edited in place or trained; change layer.dequantize() and layer.assign() that"


class Unpacked(Tensor):
    """Each use dequantises it, or the rows or matrices that were picked from it."""

    read: Callable[[], Tensor]
    weight: Weight | None

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], device: torch.device, read: Callable[[], Tensor]) -> "Unpacked":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32, device=device)
        tensor.read = read
        tensor.weight = None
        return tensor

    @staticmethod
    def of(weight: Weight) -> "Unpacked":
        tensor = Unpacked(weight.shape, weight.data.device, weight.dequantize)
        tensor.weight = weight
        return tensor

    def data_ptr(self) -> int:
        """PEFT tells by this whether the head is tied."""
        return 0 if self.weight is None else self.weight.data.data_ptr()

    def pick(self, index: object) -> "Unpacked | None":
        weight = self.weight
        if weight is None or type(index) not in (int, slice):
            return None
        if len(weight.shape) == 3:
            return Unpacked.of(weight[index]) if isinstance(index, int) else None
        rows = torch.arange(weight.shape[0], device=self.device)[index]  # type: ignore[index]
        return Unpacked((*rows.shape, weight.shape[1]), self.device, lambda: weight.rows(rows))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        if name in FACTS or (name == "requires_grad_" and args[1:] == (False,)):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if name == "__getitem__" and isinstance(args[0], cls) and (picked := args[0].pick(args[1])) is not None:
            return picked
        if name == "__set__":
            raise ValueError(REFUSAL)
        return _on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        return _on_values(function, args, kwargs or {})


def _on_values(function: Any, args: tuple, kwargs: dict) -> Any:
    """A write to the values would be lost, so it is refused; and so is one to a view of them."""
    read: list[Tensor] = []

    def values(tensor: Unpacked) -> Tensor:
        with torch.inference_mode(False):  # so that it counts its writes
            read.append(tensor.read().clone())
        return read[-1]

    def guarded(tensor: Tensor) -> Tensor:
        is_view = any(tensor.untyped_storage().data_ptr() == own.untyped_storage().data_ptr() for own in read)
        return Unpacked(tensor.shape, tensor.device, lambda: tensor) if is_view else tensor

    plain_args, plain_kwargs = tree_map_only(Unpacked, values, (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    if any(own._version or own.requires_grad for own in read):
        raise ValueError(REFUSAL)
    has_tensors = any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
    return tree_map_only(Tensor, guarded, result) if has_tensors else result
