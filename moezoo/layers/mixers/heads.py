"""How a mixer is split among ranks. Each rank runs the same `forward` on some heads, and a sum completes the output.

A mixer that can be split sets `splits_among_ranks = True` in its own class, and has two methods:

    head_layout() -> HeadLayout
    keep_heads(own: HeadSlice) -> Rows    changes the sizes that `forward` reads, and names the rows that a rank loads

Whatever `Rows` does not name stays whole on every rank.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from moezoo.layers.norm import RMSNorm

Rows = dict[str, slice | Tensor]  # of the first axis, by the name of a submodule or of the mixer's own tensor


class HeadLayout(NamedTuple):
    total: int
    groups: int  # of consecutive heads that share keys and values, or Mamba's B and C
    output: str = "o_proj"  # the projection that reads the heads. A rank loads its columns


class HeadSlice(NamedTuple):
    """One rank's part of a mixer."""

    heads: slice
    groups: slice
    splits_groups: bool  # there are more ranks than groups, so a group may lie on several
    gathered_norm: Callable[[RMSNorm, slice], RMSNorm]  # makes a norm over all ranks' channels, for these channels


def channels(heads: slice, width: int) -> slice:
    """The rows of some heads, of which each has `width`."""
    return slice(heads.start * width, heads.stop * width)


def length(span: slice) -> int:
    return span.stop - span.start
