"""Runs a checkpoint on a text one layer at a time, with only that layer's weights in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from moezoo.formats.weights import Weight
from moezoo.layers.base import scaled, use_kernels
from moezoo.layers.linear import Matrix
from moezoo.layers.step import Step
from moezoo.loaders.load import Storage, load_item
from moezoo.loaders.memory import release_free_heap
from moezoo.loaders.plan import Item
from moezoo.loaders.write import unit_of
from moezoo.models import Network
from moezoo.models.decoder import Decoder
from moezoo.ops.dispatch import Kernels, run_with


class LayerByLayer:
    """`network` is on the meta device, and its matrices return there. Its kernels round as they do by default."""

    def __init__(self, network: Network, items: list[Item]) -> None:
        if type(network.model).forward is not Decoder.forward:
            raise ValueError("this model's decoder has a `forward` of its own, so it cannot run one layer at a time")
        self.network = network
        self.decoder: Any = network.model
        self.items = items
        self.kernels = Kernels()
        use_kernels(network, self.kernels)

    def items_of(self, layer: int | None) -> list[Item]:
        """None stands for the parts outside the layers."""
        return [
            item for item in self.items if unit_of(item.name) == ("outer" if layer is None else f"layer-{layer:04d}")
        ]

    @contextmanager
    def loaded(self, layer: int | None) -> Iterator[list[Item]]:
        items = self.items_of(layer)
        for item in items:
            load_item(item, Storage(), torch.device("cpu"))
            item.module.requires_grad_(False)
        self.network.tie()
        yield items
        for item in items:
            if isinstance(item.module, Matrix) and item.is_matrix:
                item.module.store(Weight.of(torch.empty(item.shape, device="meta")))
            item.unmap()
        self.network.tie()
        release_free_heap()

    def embed(self, ids: Tensor) -> tuple[Tensor, Step]:
        """ids [window, token] -> the first layer's input, and the step that the layers share"""
        decoder = self.decoder
        step = run_with(self.kernels, decoder.new_step, torch.arange(ids.shape[1]).expand(ids.shape))
        step.token_ids = ids
        return run_with(self.kernels, decoder.enter, scaled(decoder.embed_tokens(ids), decoder.input_scale)), step

    def start(self, passes: Sequence[Tensor]) -> list[tuple[Tensor, Step]]:
        """The same for each pass."""
        with self.loaded(None):
            return [self.embed(ids) for ids in passes]

    def run(self, layer: int, x: Tensor, step: Step) -> tuple[Tensor, Step]:
        block, step = self.decoder.layers[layer], replace(step)
        return block(x, step, block.new_cache()), step

    def advance(self, layer: int, passes: list[tuple[Tensor, Step]]) -> None:
        """Through a layer that is loaded."""
        for index, (x, step) in enumerate(passes):
            passes[index] = self.run(layer, x, step)

    def head_input(self, x: Tensor) -> Tensor:
        return self.decoder.norm(run_with(self.kernels, self.decoder.leave, x))
