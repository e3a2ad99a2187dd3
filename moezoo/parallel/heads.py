"""Splits mixers among ranks by their heads. A rank runs the same `forward` on its own, and a sum completes the output.

What all heads read stays whole on every rank: latent attention's two narrow projections, and an indexer.
"""

from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moezoo import ops
from moezoo.formats import GROUP
from moezoo.layers import Attention, DeltaAttention, Mamba2, RMSNorm
from moezoo.layers.mixers.latent_attention import KeysAndValues, LatentAttention
from moezoo.loaders.plan import Item
from moezoo.parallel.portion import Portion, share_of
from moezoo.parallel.ranks import Ranks, sum_over_ranks

Rows = dict[str, slice | Tensor]  # by the name of a module or a parameter


class Share(NamedTuple):
    groups: slice  # of heads that share keys and values, or Mamba's B and C
    heads: slice


def head_share(groups: int, heads: int, width: int, rank: int, ranks: int) -> Share | None:
    """Whole groups; or, with more ranks than groups, a part of one. None unless every rank can have a share."""
    size = heads // groups

    def of(rank: int) -> Share:
        if groups >= ranks:
            own = share_of(groups, rank, ranks, GROUP // gcd(GROUP, size * width))
            return Share(own, channels(own, size))
        group = rank * groups // ranks
        fellows = [other for other in range(ranks) if other * groups // ranks == group]
        own = share_of(size, fellows.index(rank), len(fellows), GROUP // gcd(GROUP, width))
        return Share(slice(group, group + 1), slice(group * size + own.start, group * size + own.stop))

    spans = [of(other).heads for other in range(ranks)]
    return of(rank) if all(_length(span) and span.start * width % GROUP == 0 for span in spans) else None


def channels(heads: slice, width: int) -> slice:
    return slice(heads.start * width, heads.stop * width)


class GatheredNorm(RMSNorm):
    """A norm over channels of which other ranks hold some."""

    def __init__(self, whole: RMSNorm, own: slice, ranks: Ranks) -> None:
        super().__init__(len(whole.weight), whole.eps, whole.groups)
        self.own = own
        self.ranks = ranks

    @ops.replayable
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(sum_over_ranks(x, self.ranks, self.own.start, len(self.weight)))[..., self.own]


def _attention(mixer: Attention, share: Share, ranks: Ranks) -> Rows:
    keys = channels(share.groups, mixer.head_dim)
    return dict(q_proj=channels(share.heads, mixer.head_dim), k_proj=keys, v_proj=keys, sinks=share.heads)


def _latent_attention(mixer: LatentAttention, share: Share, ranks: Ranks) -> Rows:
    heads = _latent_heads(mixer)
    names = ["q_b_proj", *(["kv_b_proj.k_b", "kv_b_proj.v_b"] if hasattr(mixer.kv_b_proj, "k_b") else ["kv_b_proj"])]
    matrices: dict[str, Any] = {name: mixer.get_submodule(name) for name in names}
    if isinstance(halves := mixer.kv_b_proj, KeysAndValues):
        halves.heads = _length(share.heads)
        halves.shape = halves.shape[0] // heads * halves.heads, halves.shape[1]
    return {name: channels(share.heads, matrix.shape[0] // heads) for name, matrix in matrices.items()}


def _latent_heads(mixer: LatentAttention) -> int:
    return mixer.q_b_proj.shape[0] // sum(mixer.q_sizes)


def _delta_attention(mixer: DeltaAttention, share: Share, ranks: Ranks) -> Rows:
    width = mixer.head_shape[1]
    mixer.head_shape = _length(share.heads), width
    names = [*(f"{x}_{part}" for x in "qkv" for part in ("proj", "conv1d")), "f_b_proj", "g_b_proj", "dt_bias"]
    rows: Rows = dict.fromkeys(names, channels(share.heads, width))
    rows.update(A_log=share.heads, b_proj=share.heads)
    return rows


def _mamba(mixer: Mamba2, share: Share, ranks: Ranks) -> Rows:
    inner, states, _ = mixer.xBC_sizes
    groups = mixer.head_shape[0]
    heads = mixer.projected_sizes[2]
    x = channels(share.heads, inner // heads)
    state = channels(share.groups, states // groups)
    xBC = torch.cat([_indices(x), _indices(state) + inner, _indices(state) + inner + states])
    projected = torch.cat([_indices(x), xBC + inner, _indices(share.heads) + 2 * (inner + states)])
    rows: Rows = dict(in_proj=projected, conv1d=xBC, dt_bias=share.heads, A_log=share.heads, D=share.heads)
    mixer.multipliers = mixer.multipliers[projected]
    mixer.xBC_sizes = _length(x), _length(state), _length(state)
    mixer.projected_sizes = _length(x), len(xBC), _length(share.heads)
    mixer.head_shape = _length(share.groups), _length(share.heads) // _length(share.groups)
    if mixer.norm and groups < ranks.size:
        mixer.norm = GatheredNorm(mixer.norm, x, ranks)
    elif mixer.norm:
        mixer.norm.groups = _length(share.groups)
        rows["norm"] = x
    return rows


class Kind(NamedTuple):
    output: str  # the projection that reads the heads
    counts: Callable[[Any], tuple[int, int]]  # groups and heads
    narrow: Callable[[Any, Share, Ranks], Rows]  # changes the mixer's sizes, and returns the rows that it keeps


KINDS: dict[type, Kind] = {
    Attention: Kind("o_proj", lambda m: (m.k_proj.shape[0] // m.head_dim, m.q_proj.shape[0] // m.head_dim), _attention),
    LatentAttention: Kind("o_proj", lambda m: (_latent_heads(m), _latent_heads(m)), _latent_attention),
    DeltaAttention: Kind("o_proj", lambda m: (m.head_shape[0], m.head_shape[0]), _delta_attention),
    Mamba2: Kind("out_proj", lambda m: (m.head_shape[0], m.projected_sizes[2]), _mamba),
}


def split_mixers(network: nn.Module, items: list[Item], ranks: Ranks) -> tuple[list[Item], list[str]]:
    """Returns the new plan, and the names of the mixers that were split. A user's own kinds stay whole."""
    plan = {item.name: item for item in items}
    portions: dict[str, Item] = {}
    split = []
    for path, mixer in list(network.named_modules()):
        if not (kind := KINDS.get(type(mixer))):
            continue
        output = plan[f"{path}.{kind.output}.weight"]
        groups, heads = kind.counts(mixer)
        width = output.shape[1] // heads
        share = head_share(groups, heads, width, ranks.rank, ranks.size)
        if share is None or output.has_order:  # an activation order mixes the heads within each group of scales
            continue
        kept = kind.narrow(mixer, share, ranks) | {kind.output: channels(share.heads, width)}
        for name, _ in mixer.named_parameters(path):
            owner, _, attribute = name.removeprefix(f"{path}.").rpartition(".")
            plan[name].module = mixer.get_submodule(owner)
            if (inner := kept.get(owner or attribute)) is not None:
                portions[name] = _portion(plan[name], inner, reads_inner=owner == kind.output)
        split.append(path)
    return [portions.get(item.name, item) for item in items], split


def _portion(item: Item, inner: slice | Tensor, reads_inner: bool) -> Portion:
    size = _length(inner) if isinstance(inner, slice) else len(inner)
    shape = (item.shape[0], size)[: len(item.shape)] if reads_inner else (size, *item.shape[1:])
    return Portion.of(item, item.module, shape, inner=inner, reads_inner=reads_inner)


def _length(span: slice) -> int:
    return span.stop - span.start


def _indices(span: slice) -> Tensor:
    return torch.arange(span.start, span.stop, device="cpu")
