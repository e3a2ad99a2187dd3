"""From the formats that were chosen to the weights, a layer at a time."""

from collections import defaultdict
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor, nn

from moezoo.errors import CheckpointError
from moezoo.formats.feedback import TRIAL_RANGES, round_matrix, without_shrinkage
from moezoo.formats.quantize import NotFinite, quantize
from moezoo.formats.weights import Codes, Weight
from moezoo.kernels.threads import worker_pool
from moezoo.loaders.fitting.layers import LayerByLayer
from moezoo.loaders.fitting.statistics import Moments, Statistics
from moezoo.loaders.load import in_bands
from moezoo.loaders.plan import Item
from moezoo.loaders.write import unit_of

WORKERS = 32  # at most. Each holds a few copies of one matrix and of its moments
# Of a row's shrinkage. Unlike noise it adds up over the layers, and it moves a gate's activation. Undoing these shares
# lowers Granite's KL divergence at 2.7 bits.
RESTORED, GATE_RESTORED = 0.3, 1.0
Formats = dict[str, str]  # by name, of the matrices that do not stay as they are stored


def read_values(item: Item, index: int | None, rows: Tensor | None = None) -> Tensor:
    matrix = item.read_matrix(index, rows)
    return matrix.values() if isinstance(matrix, Codes) else matrix.float()


def rounded(item: Item, values: Tensor, format: str, moments: Moments | None) -> Codes:
    """With few tokens to go by, plain rounding is tried too, and stands if it is no worse."""
    try:
        if format not in TRIAL_RANGES:  # int8, which errs too little to be worth more
            return quantize(values, format)
        if moments is None:
            return round_matrix(values, format, None)
        ways = [round_matrix(values, format, own) for own in [None] * moments.is_seldom + [moments.feedback]]
    except NotFinite as error:
        raise CheckpointError(f"{item.stored_name(0)} cannot be quantised: {error}") from error
    return min(ways, key=lambda own: moments.feedback.loss(values - own.values())) if moments.is_seldom else ways[0]


class Rounder:
    """The text passes through the layers as they are stored, so no layer's rounding depends on another's."""

    def __init__(self, layers: LayerByLayer, formats: Formats, ids: list[Tensor] | None) -> None:
        self.layers = layers
        self.formats = formats
        self._passes = None if ids is None else layers.start(ids)
        self._layers_passed = 0
        self._ready: dict[str, Weight] = {}

    def take(self, item: Item) -> Weight:
        """The layers must come in their order, and the parts outside them last. Any may be left out."""
        if item.name not in self._ready:
            unit = unit_of(item.name)
            items = [own for own in self.layers.items if unit_of(own.name) == unit and own.name in self.formats]
            if self._passes is None or unit == "mtp":
                self._ready = self._round(items, Statistics(nn.Module()))
            else:
                self._calibrate(None if unit == "outer" else int(unit.removeprefix("layer-")), items)
        return self._ready.pop(item.name)

    def _calibrate(self, wanted: int | None, items: list[Item]) -> None:
        layers, passes = self.layers, self._passes
        assert passes is not None
        for layer in range(self._layers_passed, len(layers.decoder.layers) if wanted is None else wanted + 1):
            statistics = Statistics(layers.decoder.layers[layer])
            with layers.loaded(layer):
                with statistics.gathering():  # also in a layer that is left out, since hooks change how it rounds
                    layers.advance(layer, passes)
                if layer == wanted:
                    self._ready = self._round(items, statistics)
            self._layers_passed = layer + 1
        if wanted is None:
            statistics = Statistics(layers.network.lm_head)
            with layers.loaded(None):
                for x, _ in passes:
                    statistics.note(layers.network.lm_head, (layers.head_input(x),))
            self._ready = self._round(items, statistics)

    def _round(self, items: list[Item], statistics: Statistics) -> dict[str, Weight]:
        network = self.layers.network
        alike = defaultdict[nn.Module, list[Item]](list)
        for item in items:
            alike[statistics.inputs_of(network.lm_head if item.is_tied else item.module)].append(item)
        jobs: dict[tuple[nn.Module, int | None], Future[dict[nn.Module, Weight]]] = {}

        @torch.no_grad()
        def job(module: nn.Module, index: int | None) -> dict[nn.Module, Weight]:
            inputs = {statistics.inputs_of(own) for own in statistics.before(module)} & alike.keys()
            earlier = {own: weight for key in inputs for own, weight in jobs[key, index].result().items()}
            return self._matrices(alike[module], index, statistics.moments(module, index, earlier))

        with worker_pool(WORKERS) as pool:
            try:
                # A job starts after those that it waits for.
                for module in sorted(alike, key=lambda own: len(statistics.before(own))):
                    for index in _indices(alike[module][0]):
                        jobs[module, index] = pool.submit(job, module, index)
                for future in jobs.values():
                    future.result()
            finally:
                pool.shutdown(cancel_futures=True)
        weights = {}
        for module, own in alike.items():
            for item in own:
                matrices = [jobs[module, index].result().pop(item.module) for index in _indices(item)]
                weights[item.name] = Weight.stack(matrices, len(matrices)) if len(item.shape) == 3 else matrices[0]
        return weights

    def _matrices(self, items: list[Item], index: int | None, moments: Moments | None) -> dict[nn.Module, Weight]:
        """One of each item. They have the same inputs."""

        def band(item: Item, rows: Tensor | None) -> Weight:
            values = read_values(item, index, rows)
            if moments and moments.correction is not None:
                values = torch.addmm(values, values, moments.correction)
            matrix = rounded(item, values, self.formats[item.name], moments)
            return without_shrinkage(matrix, values, GATE_RESTORED if item.is_gate else RESTORED).pack()

        return {item.module: in_bands(item.shape[-2:], partial(band, item)) for item in items}


def _indices(item: Item) -> list[int | None]:
    return list(range(item.shape[0])) if len(item.shape) == 3 else [None]
