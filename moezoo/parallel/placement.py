"""Rewrites a plan so that a process loads only its part of the feed-forward layers, and puts each in its place.

Ranks split every MLP and every expert along its inner width, so all are busy whichever experts a token picks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.formats import FLOAT_FORMATS, GROUP, Codes
from moezoo.layers import Experts, GatedMLP, MoE
from moezoo.layers.mlp import Gated
from moezoo.loaders.load import Storage
from moezoo.loaders.names import children_called
from moezoo.loaders.plan import Item, blocks_of
from moezoo.models import Network
from moezoo.parallel.split_experts import NoShare, SplitExperts, SplitMoE

GpuExperts = int | Mapping[int, Sequence[int]]


@dataclass
class Portion(Item):
    """Some experts of a gate, up or down tensor, or some of their inner channels."""

    whole: Any = None  # the Item that this is a portion of
    experts: Sequence[int] | None = None
    inner: slice | None = None
    reads_inner: bool = False  # the inner channels are its inputs, as for down, and not its outputs
    ordered_by: Item | None = None  # a down matrix whose activation order decides which channels belong together

    @property
    def is_whole(self) -> bool:
        return False

    def stored_name(self, index: int) -> str:
        return self.whole.stored_name(index if self.experts is None else self.experts[index])

    def channels(self, expert: int | None) -> Tensor:
        assert self.inner
        down = self.ordered_by and self.ordered_by.read_matrix(expert)
        order = down.order if isinstance(down, Codes) else None
        return torch.arange(self.inner.start, self.inner.stop) if order is None else order[self.inner].long()

    def read_matrix(self, index: int | None, rows: Tensor | None = None) -> Tensor | Codes:
        expert = index if self.experts is None or index is None else self.experts[index]
        if self.inner is None or not self.reads_inner:
            return self.whole.read_matrix(expert, self.channels(expert) if self.inner else None)
        if self.whole.packed and self.format not in FLOAT_FORMATS and self.whole.mapping.order is None:
            weight = self.whole.mapping if expert is None else self.whole.mapping[expert]
            view, span = weight.around_columns(self.inner)
            return view.unpack().take_columns(span)
        matrix = self.whole.read_matrix(expert)  # a row is shorter than a few pages, so its parts cannot be read apart
        if not isinstance(matrix, Codes):
            return matrix[:, self.inner]
        return (
            matrix.take_columns(self.inner)
            if matrix.order is None or self.ordered_by
            else matrix.values()[:, self.inner]
        )

    def read_floats(self) -> Tensor:
        bias = self.whole.read_floats()
        if self.inner and self.reads_inner:
            bias = bias * (self.inner.start == 0)  # the ranks' results are summed, so only one adds it
        elif self.inner and bias.ndim == 1:
            bias = bias[self.channels(None)]
        elif self.inner:
            bias = torch.stack([row[self.channels(expert)] for expert, row in enumerate(bias)])
        return bias if self.experts is None else bias[list(self.experts)]


def inner_share(width: int, rank: int, ranks: int) -> slice:
    """Whole groups, so that a rank quantises its weights and inputs exactly as one process would."""
    groups = ceil(width / GROUP)
    start, stop = (min(width, GROUP * ceil(groups * r / ranks)) for r in (rank, rank + 1))
    return slice(start, stop)


def device_experts(network: Network, wanted: GpuExperts) -> dict[nn.Module, list[int]]:
    """Checks the `gpu_experts` argument against the model."""
    blocks = blocks_of(network)
    layers: dict[int, Any] = {i: block.mlp.experts for i, block in enumerate(blocks) if isinstance(block.mlp, MoE)}
    if not layers and wanted:
        raise ValueError("gpu_experts was given, but this model has no experts; pass device alone")
    chosen = dict.fromkeys(layers, range(wanted)) if isinstance(wanted, int) else wanted
    for layer, ids in chosen.items():
        if layer not in layers:
            raise ValueError(f"gpu_experts names layer {layer!r}, but the layers with experts are {list(layers)}")
        count = layers[layer].count
        if len(ids) > count or len(set(ids)) < len(ids) or not all(0 <= i < count for i in ids):
            raise ValueError(
                f"gpu_experts must name distinct experts from 0 to {count - 1}, not {ids} for layer {layer}"
            )
    return {experts: list(chosen.get(layer, ())) for layer, experts in layers.items()}


def shared_feed_forwards(network: Network) -> dict[str, nn.Module]:
    """Those that ranks split: a sum over the ranks completes each one's output. A user's own kinds stay whole."""

    def is_ours(mlp: nn.Module) -> bool:
        if type(mlp) is MoE:
            return type(mlp.experts) is Experts and (mlp.shared_experts is None or is_ours(mlp.shared_experts))
        return type(mlp) is GatedMLP

    return {path: mlp for path, mlp in children_called(network, "mlp").items() if is_ours(mlp)}


def place(
    network: Network, items: list[Item], storage: Storage, gpu_experts: GpuExperts | None, rank: int, ranks: int
) -> list[Item]:
    """Replaces the network's feed-forward modules with this process's portions, and returns the new plan."""
    on_device = {} if gpu_experts is None else device_experts(network, gpu_experts)
    split = {part for mlp in shared_feed_forwards(network).values() for part in mlp.modules()} if ranks > 1 else set()
    plan = {item.name: item for item in items}
    for path, module in list(network.named_modules()):
        if not isinstance(module, Gated) or not (module in split or module in on_device):
            continue
        names = (f"{path}.{matrix}_proj.{tensor}" for matrix in ("gate", "up", "down") for tensor in ("weight", "bias"))
        parts = {name.removeprefix(f"{path}."): plan.pop(name) for name in names if name in plan}
        inner = inner_share(module.gate_proj.shape[-2], rank, ranks) if module in split else None
        replacement, portions = _replacement(module, parts, storage, inner, on_device.get(module))
        network.set_submodule(path, replacement)
        plan |= {f"{path}.{index}": portion for index, portion in enumerate(portions)}
    for path, moe in list(network.named_modules()):
        if type(moe) is MoE and isinstance(moe.experts, SplitExperts):
            network.set_submodule(path, SplitMoE(moe.router, moe.experts, moe.shared_experts))
    return list(plan.values())


def _replacement(
    module: Gated, parts: dict[str, Item], storage: Storage, inner: slice | None, device_ids: list[int] | None
) -> tuple[nn.Module, list[Item]]:
    if inner and inner.start == inner.stop:
        return NoShare(), []
    everyone = list(range(module.count)) if isinstance(module, Experts) else None
    if device_ids is None or everyone is None:
        return _portion(module, parts, storage, inner, everyone)
    device_part, device_items = _portion(module, parts, storage, inner, device_ids) if device_ids else (None, [])
    if len(device_ids) == len(everyone):
        return SplitExperts(device_part, device_ids, None, []), device_items
    # A mapped stack stays whole: the pages of the device's experts are simply never read.
    mapped = inner is None and all(storage.maps(item) for item in parts.values() if item.is_matrix)
    cpu_ids = everyone if mapped else [expert for expert in everyone if expert not in device_ids]
    cpu_part, cpu_items = _portion(module, parts, storage, inner, cpu_ids)
    return SplitExperts(device_part, device_ids, cpu_part, cpu_ids), [
        *device_items,
        *(replace(i, on_cpu=True) for i in cpu_items),
    ]


def _portion(
    module: Any, parts: dict[str, Item], storage: Storage, inner: slice | None, experts: list[int] | None
) -> tuple[Any, list[Item]]:
    *count, full_width, width = module.gate_proj.shape
    if inner is None and experts == list(range(count[0])):
        return module, list(parts.values())
    sizes = width, inner.stop - inner.start if inner else full_width
    options: Any = dict(bias=module.gate_proj.bias is not None, activation=module.activation)
    with torch.device("meta"):
        smaller = (
            GatedMLP(*sizes, scale=module.scale, **options)
            if experts is None
            else Experts(len(experts), *sizes, **options)
        )
    down = parts["down_proj.weight"]
    ordered_by = down if down.has_order and storage.format_of(down) == down.format else None
    portions: list[Item] = []
    for name, item in parts.items():
        matrix = smaller.get_submodule(name.partition(".")[0])
        own: Any = vars(item) | dict(module=matrix, shape=tuple(getattr(matrix, item.attribute).shape))
        reads_inner = item.module is down.module
        portions.append(
            Portion(**own, whole=item, experts=experts, inner=inner, reads_inner=reads_inner, ordered_by=ordered_by)
        )
    return smaller, portions
