"""One conversion that is fitted to a size, a text or both."""

import json
from collections import Counter
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

import torch

from moezoo.formats.weights import Weight
from moezoo.loaders.fitting.layers import LayerByLayer
from moezoo.loaders.fitting.rounding import Formats, Rounder
from moezoo.loaders.fitting.sensitivity import measure_costs
from moezoo.loaders.fitting.sizes import Sizes, written_size
from moezoo.loaders.fitting.text import PASS_WINDOWS, Windows
from moezoo.loaders.load import counted
from moezoo.loaders.plan import Item
from moezoo.loaders.safetensors import Checkpoint
from moezoo.loaders.write import write_json
from moezoo.models import Network

FORMATS_FILE = ".formats.json"  # in the work folder, so that a conversion that resumes need not measure again


@dataclass(frozen=True)
class Goal:
    size: int | None = None  # of the weight files. By default what the `Storage` would take
    text: str | None = None


class Outcome(NamedTuple):
    size: int
    mix: dict[tuple[str, str], int]  # the number of weights, by their role and format
    mean_kl: float | None  # from the source, on the text that was held out
    held_out_tokens: int


def refuse_size(size: int, least: int) -> None:
    if size < least:
        raise ValueError(
            f"this model cannot be made as small as {written_size(size)}; the least is --size {written_size(least)}"
        )


class Fit:
    def __init__(self, network: Network, sizes: Sizes, size: int, windows: Windows | None) -> None:
        self.sizes = sizes
        self.size = size
        self.windows = windows
        self.layers = LayerByLayer(network, sizes.items)
        self.formats: Formats = {}
        self._rounder: Rounder | None = None

    @torch.no_grad()
    def choose_formats(self, folder: Path) -> None:
        path = folder / FORMATS_FILE
        if not path.exists():
            costs = measure_costs(self.layers, self.windows.for_measuring, folder) if self.windows else {}
            write_json(path, self.sizes.choose(self.size, costs))
        self.formats = json.loads(path.read_text())

    @torch.no_grad()
    def take(self, item: Item) -> Weight:
        """For an item in `formats`. `Rounder.take` gives the order."""
        if self._rounder is None:
            self._rounder = Rounder(self.layers, self.formats, self.windows.for_rounding if self.windows else None)
        return self._rounder.take(item)

    @torch.no_grad()
    def finish(self, folder: Path) -> Outcome:
        """Once the folder holds the whole model."""
        self._rounder = None
        mix = Counter[tuple[str, str]]()
        for item in self.layers.items:
            if item.is_quantizable:
                mix[_role(item), self.formats.get(item.name, item.format)] += prod(item.shape)
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        held_out = self.windows and self.windows.held_out
        mean_kl = (
            None if held_out is None else _mean_kl(self.layers, LayerByLayer(*Checkpoint(folder).plan()[:2]), held_out)
        )
        (folder / FORMATS_FILE).unlink()
        return Outcome(size, dict(sorted(mix.items())), mean_kl, 0 if held_out is None else held_out.numel())


def _role(item: Item) -> str:
    if len(item.shape) == 3:
        return "routed experts"
    if not item.name.startswith(("model.layers.", "mtp.")):
        return "embeddings and head"
    return "other MLPs" if item.in_feed_forward else "mixers"


def _mean_kl(source: LayerByLayer, result: LayerByLayer, windows: torch.Tensor) -> float:
    models = [(own, own.start(windows.split(PASS_WINDOWS))) for own in (source, result)]
    for layer in counted(len(source.decoder.layers), "Scoring"):
        for model, passes in models:
            with model.loaded(layer):
                model.advance(layer, passes)
    total = 0.0
    with source.loaded(None), result.loaded(None):
        for pair in zip(*(torch.cat([x for x, _ in passes]).split(1) for _, passes in models), strict=True):
            right, ours = (
                own.network.lm_head(own.head_input(x)).log_softmax(-1)
                for own, x in zip((source, result), pair, strict=True)
            )
            total += float((right.exp() * (right - ours)).sum())
    return max(total / windows.numel(), 0)
