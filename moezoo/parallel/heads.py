"""Chooses each rank's heads, and rewrites the plan to load only those. layers/mixers/heads.py has the mixers' side."""

from functools import partial
from math import gcd
from typing import Any

from torch import Tensor, nn

from moezoo import ops
from moezoo.formats import GROUP
from moezoo.layers import RMSNorm
from moezoo.layers.base import splits_among_ranks
from moezoo.layers.mixers.heads import HeadSlice, channels, length
from moezoo.loaders.plan import Item
from moezoo.parallel.ranks import Ranks, sum_over_ranks
from moezoo.parallel.slices import ItemSlice, rank_slice


def rank_heads(groups: int, heads: int, width: int, rank: int, ranks: int) -> tuple[slice, slice] | None:
    """A rank's heads, and their groups. None unless every rank can have some.

    They are whole groups; or, with more ranks than groups, a part of one.
    """
    size = heads // groups

    def of(rank: int) -> tuple[slice, slice]:
        if groups >= ranks:
            own = rank_slice(groups, rank, ranks, GROUP // gcd(GROUP, size * width))
            return channels(own, size), own
        group = rank * groups // ranks
        fellows = [other for other in range(ranks) if other * groups // ranks == group]
        own = rank_slice(size, fellows.index(rank), len(fellows), GROUP // gcd(GROUP, width))
        return slice(group * size + own.start, group * size + own.stop), slice(group, group + 1)

    spans = [of(other)[0] for other in range(ranks)]
    return of(rank) if all(length(span) and span.start * width % GROUP == 0 for span in spans) else None


class GatheredNorm(RMSNorm):
    """A norm over channels of which other ranks hold some."""

    def __init__(self, whole: RMSNorm, own: slice, ranks: Ranks) -> None:
        super().__init__(len(whole.weight), whole.eps, whole.groups)
        self.own = own
        self.ranks = ranks

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(sum_over_ranks(x, self.ranks, self.own.start, len(self.weight)))[..., self.own]


def split_mixers(network: nn.Module, items: list[Item], ranks: Ranks) -> tuple[list[Item], list[str]]:
    """Returns the new plan, and the names of the mixers that were split."""
    plan = {item.name: item for item in items}
    slices: dict[str, Item] = {}
    split = []
    mixers: dict[str, Any] = {path: own for path, own in network.named_modules() if splits_among_ranks(own)}
    for path, mixer in mixers.items():
        if not hasattr(mixer, "new_cache"):  # a feed-forward
            continue
        heads = mixer.head_layout()
        output = plan.get(f"{path}.{heads.output}.weight")
        if output is None or not output.is_matrix or output.shape[1] % heads.total or heads.total % heads.groups:
            raise ValueError(f"{path} has {heads}, but needs equal groups, and an output Linear that reads every head")
        width = output.shape[1] // heads.total
        own = rank_heads(heads.groups, heads.total, width, ranks.rank, ranks.size)
        if own is None or output.has_order:  # an activation order mixes the heads within each group of scales
            continue
        part = HeadSlice(*own, heads.groups < ranks.size, partial(GatheredNorm, ranks=ranks))
        kept = mixer.keep_heads(part) | {heads.output: channels(part.heads, width)}
        for name in [name for name in plan if name.startswith(f"{path}.")]:
            owner, _, attribute = name.removeprefix(f"{path}.").rpartition(".")
            plan[name].module = mixer.get_submodule(owner)
            if (inner := kept.get(owner or attribute)) is not None:
                slices[name] = _sliced(plan[name], inner, reads_inner=owner == heads.output)
        split.append(path)
    return [slices.get(item.name, item) for item in items], split


def _sliced(item: Item, inner: slice | Tensor, reads_inner: bool) -> ItemSlice:
    size = length(inner) if isinstance(inner, slice) else len(inner)
    shape = (item.shape[0], size)[: len(item.shape)] if reads_inner else (size, *item.shape[1:])
    return ItemSlice.of(item, item.module, shape, inner=inner, reads_inner=reads_inner)
