"""Leaves a GGUF model's routed experts in its file, when they do not fit in memory."""

import math
import sys
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from moezoo import ops
from moezoo.layers.base import Layer
from moezoo.layers.mlp import Experts
from moezoo.loaders.gguf.direct import DirectReader
from moezoo.loaders.gguf.expert_cache import ExpertCache, StoredStack
from moezoo.loaders.load import Storage
from moezoo.loaders.memory import available_memory, gibibytes
from moezoo.loaders.names import our_rows
from moezoo.loaders.plan import Item
from moezoo.models import Network
from moezoo.ops.activations import kernel_form
from moezoo.ops.dispatch import Op, array, needs_torch

SHARE = 0.7  # of the memory that the other weights leave. The rest is for the KV cache and the activations


class FileExperts(Layer):
    """It gives the bits that `Experts` would: the kernel still adds a token's experts in the order of their ids."""

    def __init__(self, experts: Experts, cache: ExpertCache, layer: int) -> None:
        super().__init__()
        self.count = experts.count
        self.activation = experts.activation
        self.cache = cache
        self.layer = layer  # among those of the cache
        # It has no weights to tell it from another model's, as a cache on disk must.
        self.source = tuple((own.stored.entry.file.identity, own.stored.entry.offset) for own in cache.layers[layer])

    @ops.replayable
    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """x [token, width], ids and weights [token, top_k] -> the weighted sum of each token's experts"""
        if needs_torch(x, weights):
            raise ValueError(
                "experts that stay in their file have no gradients; use torch.no_grad(), or convert the model"
            )
        return cached_experts(x, ids, weights, self)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("a model whose experts stay in their file cannot be copied or pickled; convert it first")


@Op
def cached_experts(x: Tensor, ids: Tensor, weights: Tensor, experts: FileExperts) -> Tensor:
    """It has no native form, so that a replay calls it at every step: what it must read depends on `ids`."""
    cache, chosen = experts.cache, ids.long().contiguous().numpy()
    assert experts.kernels
    *gate, up, down = cache.handles
    with cache.lock:
        places = cache.fetch(experts.layer, chosen)
        mlp = gate[0] if gate else None, up, down, kernel_form(experts.activation)
        return torch.from_numpy(experts.kernels.ops.experts(array(x), chosen, array(weights.float()), *mlp, places))


class StoredExperts:
    """The layers of a plan whose experts can stay in the file, by their paths."""

    def __init__(self, network: Network, items: list[Item], storage: Storage) -> None:
        self.network = network
        by_name = {item.name: item for item in items}
        self.layers: dict[str, list[Item]] = {}
        for path, module in network.named_modules():
            if type(module) is Experts and kernel_form(module.activation):
                own = [by_name[f"{path}.{name}.weight"] for name in module.projections()]
                if all(
                    item.pieces and item.pieces[0].in_file and storage.format_of(item) == item.format for item in own
                ):
                    self.layers[path] = own
        self.biases = {item.module: item for item in items if item.attribute == "bias"}
        left = {item.module for own in self.layers.values() for item in own}
        self.rest = [item for item in items if item.module not in left]
        self.files = list({entry.file: None for own in self.layers.values() for item in own for entry in item.entries})
        self._groups = defaultdict[tuple, list[str]](list)  # of layers that can share their memory
        for path, own in self.layers.items():
            self._groups[tuple((item.format, item.stored_bits, item.shape) for item in own)].append(path)
        sizes = {path: sum(storage.size(item, item.format) for item in own) for path, own in self.layers.items()}
        self._layer_bytes = {key: 1.04 * sizes[paths[0]] for key, paths in self._groups.items()}  # once it is repacked
        self.total = int(sum(self._layer_bytes[key] * len(paths) for key, paths in self._groups.items()))
        self.least = int(sum(self._layer_bytes.values()))  # a prompt needs a whole layer at once

    def leave_in_file(self, budget: int) -> None:
        """Replaces the layers' modules. `budget` is at least `least`."""
        reader = DirectReader(self.files)
        share = min(
            1, (budget - self.least) / max(1, self.total - self.least)
        )  # of the layers beyond each group's first
        for paths in self._groups.values():
            layers = [[self._stack(item) for item in self.layers[path]] for path in paths]
            cache = ExpertCache(layers, int(layers[0][0].shape[0] * (1 + share * (len(paths) - 1))), reader)
            for layer, path in enumerate(paths):
                experts: Any = self.network.get_submodule(path)
                self.network.set_submodule(path, FileExperts(experts, cache, layer))
        kept = f"{gibibytes(min(budget, self.total))} of the {gibibytes(self.total)} of experts"
        print(f"Memory holds {kept}. The others are read from {self.files[0].path.name} as needed.", file=sys.stderr)

    def _stack(self, item: Item) -> StoredStack:
        stored, rows = item.pieces[0].in_file, item.shape[1]
        assert stored
        start = int(our_rows(item.source, rows)[0]) if len(item.source.shares) > 1 else 0
        bias = self.biases[item.module].read_floats() if item.module in self.biases else None
        return StoredStack(stored, slice(start, start + rows), item.shape, bias)


def leave_experts_in_file(
    network: Network, items: list[Item], storage: Storage, gibibytes_asked: float | None, is_possible: bool
) -> StoredExperts | None:
    """If the caller has asked for that, or if the model would otherwise not fit. None if they are all to be loaded."""
    available = available_memory()
    if gibibytes_asked is None and (available is None or sum(map(storage.private_bytes, items)) <= available):
        return None
    stored = StoredExperts(network, items, storage)
    room = (available or math.inf) - sum(map(storage.private_bytes, stored.rest))
    if gibibytes_asked is None:
        if not (is_possible and stored.layers and stored.least <= room):
            return None
        budget = max(stored.least, int(SHARE * room))
    elif not (is_possible and stored.layers):
        raise ValueError(
            "expert_memory needs a GGUF file whose experts keep their format, on the CPU's kernels, "
            "with no adapter, ranks or gpu_experts"
        )
    elif (budget := int(gibibytes_asked * 2**30)) < stored.least:
        raise ValueError(f"expert_memory must be at least {math.ceil(stored.least / 2**30 * 1e4) / 1e4}, for one layer")
    elif min(budget, stored.total) > room:
        raise MemoryError(
            f"expert_memory is {gibibytes(budget)}, but the other weights leave {gibibytes(max(room, 0))}"
        )
    stored.leave_in_file(budget)
    return stored
