"""The bytes that each format would take, and the choice of formats that loses least within a size."""

import heapq
import re
from decimal import Decimal
from math import ceil, prod

import torch

from moezoo.formats.tables import Table
from moezoo.formats.weights import FORMATS, GROUP, PARTS, round_up
from moezoo.layers.linear import Embedding
from moezoo.loaders.load import encode
from moezoo.loaders.memory import available_memory
from moezoo.loaders.plan import Item
from moezoo.loaders.write import unit_of

Costs = dict[str, dict[str, float]]  # the KL divergence that each format would add, for each matrix by its name
# The formats on offer, each with the squared error that it leaves in normal weights of variance 1.
ERRORS = dict(nl2=0.095, nl3=0.023, nl4=0.0054, int5=0.0016, int6=0.0004, int8=0.00003)
STORED = ""  # in place of a format: the matrix stays as it is
# The fixed rule: what an error in one weight costs, beside a routed expert's. A factor of four is worth one more bit.
DENSE_WEIGHT, SENSITIVE_WEIGHT = 16, 128
LEAST_SHARE = 1 / 32  # of the rule's cost, below which a measured one is not believed: short windows miss some uses
MEMORY_SHARE = 0.8  # for the weights. The rest is for the KV cache and the activations
HEADER_BYTES = 256  # at most, for a file's own fields, and for a tensor's beside its name
UNITS = dict(B=1, KB=10**3, MB=10**6, GB=10**9, TB=10**12, KIB=2**10, MIB=2**20, GIB=2**30, TIB=2**40)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15})\s*([a-zA-Z]+)\s*", text)
    if not found or found[2].upper() not in UNITS:
        raise ValueError(f"--size must be a number and a unit, such as 60GB, 750MB or 56GiB, not {text!r}")
    return int(Decimal(found[1]) * UNITS[found[2].upper()])


def written_size(size: int) -> str:
    """As --size takes it, rounded up to three digits."""
    step = 10 ** max(0, len(str(size)) - 3)
    size = ceil(size / step) * step
    unit = next((name for name in ("TB", "GB", "MB", "KB") if size >= UNITS[name]), "B")
    return f"{size / UNITS[unit]:g}{unit}"


def fitting_size(least: int) -> str | None:
    """A --size with which the model would fit this machine's free memory, if there is one."""
    size = int(MEMORY_SHARE * (available_memory() or 0))
    return written_size(size) if size >= 1.02 * least else None


def formats_below(item: Item, stored: str | None = None) -> list[str]:
    """Those that would make the matrix smaller than it is stored."""
    if not item.is_quantizable or item.is_widened:
        return []
    return [name for name in ERRORS if _bits(name) < FORMATS[stored or item.format].bits]


def least_weight_bytes(tensors: list[tuple[Item, str]]) -> int:
    """From each tensor's stored format alone, so no file need be here. The true figure is a little larger."""
    bits = (
        min(map(_bits, formats_below(item, own)), default=FORMATS[own].bits) if item.is_quantizable else 32
        for item, own in tensors
    )
    return int(sum(own * prod(item.shape) for own, (item, _) in zip(bits, tensors, strict=True)) / 8)


class Sizes:
    """Of the files that `convert` would write. No figure is too small."""

    def __init__(self, items: list[Item], carried: dict[str, int]) -> None:
        """`carried` has the bytes of each tensor that goes from file to file unchanged."""
        self.items = items
        self.options = {
            item.name: {name: _size_in(item, name) for name in (*formats_below(item), STORED)} for item in items
        }
        files = len({unit_of(item.name) for item in items}) + 1
        self.fixed = 2 * HEADER_BYTES * files + sum(
            size + 2 * (len(name) + HEADER_BYTES) for name, size in carried.items()
        )
        self.least = self.fixed + sum(min(own.values()) for own in self.options.values())

    def choose(self, size: int, measured: Costs) -> dict[str, str]:
        """From the smallest formats, it makes the change that gains most for its bytes, for as long as any fits."""
        costs = self._costs(measured)
        chosen = {name: min(own, key=own.__getitem__) for name, own in self.options.items()}
        room = size - self.least
        changes: list[tuple[float, int, str, str, str]] = []

        def offer(place: int, name: str) -> None:
            now, sizes = chosen[name], self.options[name]
            for format in sizes:
                if sizes[format] > sizes[now] and costs[name][format] < costs[name][now]:
                    slope = (costs[name][format] - costs[name][now]) / (sizes[format] - sizes[now])
                    heapq.heappush(changes, (slope, place, name, now, format))

        for place, name in enumerate(chosen):
            offer(place, name)
        while changes:
            _, place, name, before, format = heapq.heappop(changes)
            more = self.options[name][format] - self.options[name][before]
            if chosen[name] == before and more <= room:
                chosen[name], room = format, room - more
                offer(place, name)
        return {name: format for name, format in chosen.items() if format != STORED}

    def _costs(self, measured: Costs) -> Costs:
        """The rule stands in for what was not measured, on the scale of what was."""
        ruled = {item.name: {name: _ruled_cost(item, name) for name in formats_below(item)} for item in self.items}
        pairs = [(cost, ruled[name][format]) for name, own in measured.items() for format, cost in own.items()]
        scale = sum(cost for cost, _ in pairs) / sum(rule for _, rule in pairs) if pairs else 1.0
        costs = {
            name: {format: scale * rule for format, rule in own.items()} | {STORED: 0.0} for name, own in ruled.items()
        }
        for name, own in measured.items():
            costs[name] |= {format: max(cost, LEAST_SHARE * costs[name][format]) for format, cost in own.items()}
        return costs


def _bits(format: str) -> float:
    """We write the integer formats with no zero points."""
    return FORMATS[format].bits if isinstance(FORMATS[format], Table) else int(FORMATS[format].bits) + 0.5


def _ruled_cost(item: Item, format: str) -> float:
    weight = 1 if len(item.shape) == 3 else DENSE_WEIGHT
    if item.is_sensitive or item.in_indexer:
        weight = SENSITIVE_WEIGHT
    if isinstance(item.module, Embedding) and not item.is_tied:
        weight = 1
    return weight * prod(item.shape) * ERRORS[format]


def _size_in(item: Item, format: str) -> int:
    if not item.is_matrix:
        itemsize = max(4, getattr(item.module, item.attribute).itemsize)  # floats are widened, and ids are int64
        return itemsize * prod(item.shape) + 2 * len(item.name) + HEADER_BYTES
    if format == STORED:
        format = item.format if item.is_quantizable else "float32"
        first = 0 if len(item.shape) == 3 else None
        sample = encode(item, item.read_matrix(first, torch.arange(1)), format)
        block, itemsizes = sample.block, {name: part.itemsize for name, part in sample.parts.items()}
        item.unmap()
    elif isinstance(FORMATS[format], Table):
        block, itemsizes = (1, round_up(item.shape[-1], GROUP)), dict(data=1, scales=2, subscales=1)
    else:
        block, itemsizes = (1, GROUP), dict(data=1, scales=2)
    layouts = FORMATS[format].part_layouts(item.shape, block)
    parts = [itemsizes[name] * prod(layouts[name].shape) for name in PARTS if name in itemsizes]
    return sum(parts) + (len(parts) + 1) * (len(item.name) + HEADER_BYTES // 2)
