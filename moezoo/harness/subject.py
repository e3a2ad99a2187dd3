"""The model under test: one in memory, or a folder of which only the part being checked is loaded."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.formats.weights import Weight, allocate
from moezoo.layers import Experts
from moezoo.layers.base import use_kernels
from moezoo.layers.linear import Matrix
from moezoo.loaders.load import Storage, encode, load_item
from moezoo.loaders.plan import BaseCheckpoint, Item
from moezoo.ops.dispatch import Kernels
from moezoo.parallel.split_experts import SplitExperts

CPU = torch.device("cpu")


class Subject:
    def __init__(self, network: Any) -> None:
        self.network = network

    @contextmanager
    def holding(self, prefix: str) -> Iterator[None]:
        """While inside, the module of this name has its weights."""
        yield

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """While inside, the subject has no hook of its own on the model, so a capture can record all of it."""
        yield

    def floats(self, name: str) -> Tensor | None:
        try:
            return self.network.get_parameter(name)
        except AttributeError:  # it is quantised, or its layer was replaced
            return None

    def weight(self, name: str, expert: int | None) -> Weight | None:
        """The matrix that the model runs as the checkpoint's `name`; None if a user's layer has replaced it."""
        owner, _, part = name.removesuffix(".weight").rpartition(".")
        try:
            module: Any = self.network.get_submodule(owner)
        except AttributeError:
            return None
        if isinstance(module, SplitExperts) and expert is not None:
            places = module.places
            module = module.on_device if module.is_on_device[expert] else module.on_cpu
            expert = int(places[expert])
        matrix = getattr(module, part, None)
        if not isinstance(matrix, Matrix) or len(matrix.shape) != (2 if expert is None else 3):
            return None
        return matrix.stored if expert is None else matrix.stored[expert]


class FolderSubject(Subject):
    def __init__(self, checkpoint: BaseCheckpoint, storage: Storage, kernels: Kernels | None) -> None:
        network, self.items, _ = checkpoint.plan()
        super().__init__(network)
        self.storage = storage
        self.stacks: dict[str, LazyStack] = {}
        use_kernels(network, kernels)
        self.watch()

    def watch(self) -> None:
        self.hooks = [
            module.register_forward_pre_hook(lambda _, inputs, path=path: self.need_experts(path, inputs[1]))
            for path, module in self.network.named_modules()
            if isinstance(module, Experts)
        ]

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """No further expert is loaded, so it serves only inputs that have been run before."""
        for hook in self.hooks:
            hook.remove()
        try:
            yield
        finally:
            self.watch()

    @contextmanager
    def holding(self, prefix: str) -> Iterator[None]:
        tied = self.network.tied and prefix == "lm_head"
        items = [item for item in self.items if item.name.startswith("model.embed_tokens." if tied else f"{prefix}.")]
        for item in items:
            if len(item.shape) == 3 and item.is_matrix and not self.storage.maps(item):
                self.stacks[item.name] = LazyStack(item, self.storage.format_of(item))
            else:
                load_item(item, self.storage, CPU)
        if tied:
            self.network.tie()
        try:
            yield
        finally:
            self.stacks.clear()
            for item in items:
                if item.is_matrix:
                    _empty(item.module)
            if tied:
                _empty(self.network.lm_head)

    def need_experts(self, path: str, ids: Tensor) -> None:
        for name, stack in self.stacks.items():
            for expert in ids.unique().tolist() if name.startswith(f"{path}.") else ():
                stack.need(expert)

    def weight(self, name: str, expert: int | None) -> Weight | None:
        if name in self.stacks and expert is not None:
            self.stacks[name].need(expert)
        return super().weight(name, expert)


class LazyStack:
    """A stack of experts that is filled as they are chosen. Pages that are never written take no memory."""

    def __init__(self, item: Item, format: str) -> None:
        self.item = item
        self.loaded = set[int]()
        self.start(format)

    def start(self, format: str) -> None:
        first = encode(self.item, self.item.read_matrix(0), format)
        self.format = format
        self.stack = first.map(lambda part: allocate((self.item.shape[0], *part.shape), part.dtype), self.item.shape)
        self.item.module.store(self.stack)  # type: ignore[operator]
        earlier = self.loaded
        self.loaded = set()
        for expert in earlier:
            self.need(expert)

    def need(self, expert: int) -> None:
        if expert in self.loaded:
            return
        self.loaded.add(expert)
        weight = encode(self.item, self.item.read_matrix(expert), self.format)
        if weight.layout != self.stack[expert].layout:  # as in a load, experts that differ in format are widened
            self.start("float32")
            return
        for name, part in weight.parts.items():
            self.stack.parts[name][expert] = part


def _empty(matrix: nn.Module) -> None:
    assert isinstance(matrix, Matrix)
    matrix.store(Weight.of(torch.empty(matrix.shape, device="meta")))
