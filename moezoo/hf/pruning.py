"""Removes experts from a loaded model."""

from collections.abc import Mapping, Sequence
from operator import index
from typing import Any

import torch
from torch import Tensor

from moezoo.layers import Experts, HashMoE, Linear, MoE, Router
from moezoo.loaders.plan import moe_layers

COUNT_FIELDS = "n_routed_experts", "num_experts", "num_local_experts"


def prune_experts(model: Any, keep: Mapping[int, Sequence[int]] | int, routing: Any = None) -> None:
    """Keeps only some experts of each layer, in place. They are numbered again, in their old order.

    Args:
        keep: {layer: ids}, which leaves other layers whole; or how many to keep in each layer, of those that added the
            most to its output in `routing`.
        routing: what `record_routing` recorded.
    """
    if isinstance(keep, Mapping) == (routing is not None):
        raise ValueError("pass keep={layer: ids}, or a number as keep with routing=, a record of record_routing")
    layers = moe_layers(model)
    chosen = {}
    for layer, ids in (keep if isinstance(keep, Mapping) else _strongest(layers, keep, routing.contribution())).items():
        if layer not in layers:
            raise ValueError(f"keep names layer {layer!r}, but the layers with experts are {list(layers)}")
        chosen[layer] = _checked(layers[layer], layer, ids)
    if model.ranks:
        raise ValueError("a model that is split among ranks cannot be pruned; prune it in one process and save it")
    for layer, ids in chosen.items():
        layers[layer].keep_experts(ids)
    if layers:
        _record_counts(model, {layer: mlp.experts.count for layer, mlp in layers.items()})
    model.replayer = None  # or its captures would keep the old weights


def _strongest(layers: Mapping[int, Any], count: int, contribution: Mapping[int, Tensor]) -> dict[int, list[int]]:
    """A router that chooses among groups keeps as many of each."""
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"keep must be {{layer: ids}} or a whole number, not {count!r}")
    counts = {layer: getattr(mlp.experts, "count", None) for layer, mlp in layers.items()}
    kept = {}
    for layer, added in contribution.items():
        if counts.get(layer) != len(added):
            raise ValueError(f"routing has {len(added)} experts in layer {layer}, unlike this model; record it again")
        if isinstance(layers[layer], HashMoE):  # it stays whole
            continue
        router = layers[layer].router
        groups = router.groups if isinstance(router, Router) and router.top_groups < router.groups else 1
        if count % groups:
            raise ValueError(f"layer {layer} routes in {groups} groups, so keep must be a multiple of {groups}")
        by_group = added.view(groups, -1)
        best = by_group.argsort(descending=True, stable=True)[:, : count // groups]
        kept[layer] = (best + by_group.shape[1] * torch.arange(groups)[:, None]).flatten().tolist()
    return kept


def _checked(mlp: Any, layer: int, given: Sequence[int]) -> list[int]:
    router, experts = mlp.router, mlp.experts
    if isinstance(mlp, HashMoE):
        raise ValueError(f"layer {layer} chooses its experts by token id, and needs them all; leave it out of keep")
    is_prunable = isinstance(mlp, MoE) and isinstance(router, Router) and type(experts) is Experts
    if not is_prunable or any(type(matrix) is not Linear for matrix in experts.projections().values()):
        raise ValueError(f"layer {layer}'s experts have been replaced, placed or adapted; prune before that")
    try:
        ids = sorted(map(index, given))
    except TypeError:
        raise ValueError(f"keep must give layer {layer} a list of expert ids, not {given!r}") from None
    if len(set(ids)) < len(ids) or not all(0 <= expert < experts.count for expert in ids):
        raise ValueError(f"keep must name distinct experts from 0 to {experts.count - 1}, not {ids} for layer {layer}")
    sizes = {sum(expert * router.groups // experts.count == group for expert in ids) for group in range(router.groups)}
    has_losers = router.top_groups < router.groups
    if len(ids) % router.groups or (has_losers and (len(sizes) > 1 or min(sizes) < 2)):
        raise ValueError(f"layer {layer} routes in {router.groups} groups; keep as many of each, and at least two")
    if len(ids) // router.groups * router.top_groups < router.top_k:
        raise ValueError(f"layer {layer} chooses {router.top_k} experts for a token, so {len(ids)} are too few")
    return ids


def _record_counts(model: Any, counts: dict[int, int]) -> None:
    """The usual field has the largest layer's count, and `experts_per_layer` any that differ from it."""
    config = model.config.get_text_config()
    field = next((name for name in COUNT_FIELDS if hasattr(config, name)), None)
    if field is None:
        config.experts_per_layer = {str(layer): count for layer, count in counts.items()}
        return
    draft = config.num_hidden_layers
    exceptions = getattr(config, "experts_per_layer", None) or {}
    if model.origin.has_draft and draft not in counts:  # it is not loaded, and will be saved as it is
        counts[draft] = exceptions.get(str(draft), getattr(config, field))
    most = max(count for layer, count in counts.items() if layer < draft)
    setattr(config, field, most)
    if exceptions or any(count != most for count in counts.values()):
        config.experts_per_layer = {str(layer): count for layer, count in counts.items() if count != most}
