"""Rewrites a plan so that a process loads only its part of the feed-forward layers, and puts each in its place.

Ranks split every MLP and every expert along its inner width, so all are busy whichever experts a token picks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import nn

from moezoo.layers import Experts, MoE
from moezoo.layers.base import splits_among_ranks
from moezoo.layers.mlp import FeedForward
from moezoo.loaders.load import Storage
from moezoo.loaders.names import feed_forwards
from moezoo.loaders.plan import Item, moe_layers
from moezoo.models import Network
from moezoo.parallel.slices import ItemSlice, rank_slice
from moezoo.parallel.split_experts import NoShare, SplitExperts, SplitMoE
from moezoo.parallel.streaming import Streamer, stream_budget

GpuExperts = int | Mapping[int, Sequence[int]]


def device_experts(network: Network, wanted: GpuExperts) -> dict[nn.Module, list[int]]:
    """Checks the `gpu_experts` argument against the model."""
    layers: dict[int, Any] = {i: mlp.experts for i, mlp in moe_layers(network).items() if isinstance(mlp, MoE)}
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


@dataclass(frozen=True)
class Placement:
    """`from_pretrained`'s options about experts beside a device."""

    experts: GpuExperts | None
    threshold: int | None
    is_dynamic: bool

    def loaded_there(self, network: Network) -> dict[nn.Module, list[int]]:
        """Experts that may be swapped are loaded on the CPU, and copied from there."""
        chosen = {} if self.experts is None else device_experts(network, self.experts)
        return {
            experts: [] if self.is_dynamic and len(ids) < cast(Experts, experts).count else ids
            for experts, ids in chosen.items()
        }

    def start(self, network: Network, device: torch.device) -> None:
        """Once the weights are loaded."""
        streamer = Streamer(self.threshold, stream_budget()) if self.threshold else None
        for layer, mlp in moe_layers(network).items():
            split = getattr(mlp, "experts", None)
            if not isinstance(split, SplitExperts) or self.experts is None:
                continue
            ids = range(self.experts) if isinstance(self.experts, int) else self.experts.get(layer, ())
            if self.is_dynamic and ids and split.on_device is None:
                split.follow_routing(list(ids), device)
            if streamer and layer < len(network.model.layers):  # the draft layer does not follow in the same pass
                split.stream_through(streamer)


def shared_feed_forwards(network: Network) -> dict[str, nn.Module]:
    """Those that ranks split: a sum over the ranks completes each one's output."""

    def splits(mlp: Any) -> bool:
        if isinstance(mlp, MoE) and splits_among_ranks(mlp):
            return splits(mlp.experts) and (mlp.shared_experts is None or splits(mlp.shared_experts))
        return isinstance(mlp, FeedForward) and splits_among_ranks(mlp)

    return {path: mlp for path, mlp in feed_forwards(network).items() if splits(mlp)}


def place(
    network: Network,
    items: list[Item],
    storage: Storage,
    on_device: dict[nn.Module, list[int]],  # from `device_experts`
    rank: int,
    ranks: int,
) -> list[Item]:
    """Replaces the network's feed-forward modules with this process's slices, and returns the new plan."""
    split = {part for mlp in shared_feed_forwards(network).values() for part in mlp.modules()} if ranks > 1 else set()
    plan = {item.name: item for item in items}
    for path, module in list(network.named_modules()):
        if not isinstance(module, FeedForward) or not (module in split or module in on_device):
            continue
        names = (f"{path}.{matrix}.{tensor}" for matrix in module.projections() for tensor in ("weight", "bias"))
        parts = {name.removeprefix(f"{path}."): plan.pop(name) for name in names if name in plan}
        inner = rank_slice(module.up_proj.shape[-2], rank, ranks) if module in split else None
        replacement, slices = _replacement(module, parts, storage, inner, on_device.get(module))
        network.set_submodule(path, replacement)
        plan |= {f"{path}.{index}": item for index, item in enumerate(slices)}
    for path, moe in list(network.named_modules()):
        if type(moe) is MoE and isinstance(moe.experts, SplitExperts):
            network.set_submodule(path, SplitMoE(moe.router, moe.experts, moe.shared_experts, moe.shared_expert_gate))
    return list(plan.values())


def _replacement(
    module: FeedForward, parts: dict[str, Item], storage: Storage, inner: slice | None, device_ids: list[int] | None
) -> tuple[nn.Module, list[Item]]:
    if inner and inner.start == inner.stop:
        return NoShare(), []
    everyone = list(range(module.count)) if isinstance(module, Experts) else None
    if device_ids is None or everyone is None:
        return _sliced(module, parts, storage, inner, everyone)
    device_part, device_items = _sliced(module, parts, storage, inner, device_ids) if device_ids else (None, [])
    if len(device_ids) == len(everyone):
        return SplitExperts(device_part, device_ids, None, []), device_items
    # A mapped stack stays whole: the pages of the device's experts are simply never read.
    mapped = inner is None and all(storage.maps(item) for item in parts.values() if item.is_matrix)
    cpu_ids = everyone if mapped else [expert for expert in everyone if expert not in device_ids]
    cpu_part, cpu_items = _sliced(module, parts, storage, inner, cpu_ids)
    return SplitExperts(device_part, device_ids, cpu_part, cpu_ids), [
        *device_items,
        *(replace(i, on_cpu=True) for i in cpu_items),
    ]


def _sliced(
    module: Any, parts: dict[str, Item], storage: Storage, inner: slice | None, experts: list[int] | None
) -> tuple[Any, list[Item]]:
    *count, full_width, _ = module.up_proj.shape
    if inner is None and experts == list(range(count[0])):
        return module, list(parts.values())
    size = inner.stop - inner.start if inner else full_width
    with torch.device("meta"):
        smaller = module.resized(size) if experts is None else module.resized(size, len(experts))
    down = parts["down_proj.weight"]
    ordered_by = down if down.has_order and storage.format_of(down) == down.format else None
    slices: list[Item] = []
    for name, item in parts.items():
        matrix = smaller.get_submodule(name.partition(".")[0])
        choice = dict(experts=experts, inner=inner, reads_inner=item.module is down.module, ordered_by=ordered_by)
        slices.append(ItemSlice.of(item, matrix, getattr(matrix, item.attribute).shape, **choice))
    return smaller, slices
