from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from moezoo.layers.rope import Rotation
from moezoo.ops.layout import Layout


@dataclass
class Step:
    """What the layers of one forward pass share.

    Our mixers hand the step to ops, which read each sequence's own length from `layout`. `past` and `mask` describe
    the same pass as a padded batch, for mixers that work on one.
    """

    past: int = 0  # slots already in the cache; -1 if the pass is no such batch
    mask: Tensor | None = None  # bool [batch, past + token], False at padding; None if there is none
    rotation: Rotation | None = None
    cache_dtype: torch.dtype = torch.float32
    selection: Tensor | None = None  # the latest indexer's choice of keys, for the layers that share it
    router_logits: list[Tensor] | None = None  # collected, if the caller asked for them
    sequences: Layout | None = None  # by default they follow from `past` and `mask`
    quantizes_cache: bool = False
    attentions: list[list[Tensor]] | None = None  # collected likewise: for each layer, each sequence's map
    is_training: bool = False
    recomputes: bool = False  # a block keeps nothing for the backward pass, and runs again in it

    @property
    def attention_dtype(self) -> torch.dtype:
        """For what only `ops.attention` reads, which may be in 8 bits."""
        return torch.int8 if self.quantizes_cache else self.cache_dtype

    def layout(self, x: Tensor) -> Layout:
        """x [batch, token, ...]"""
        if self.sequences is not None and self.sequences.shape == x.shape[:2]:
            return self.sequences
        return Layout.of(x.shape, self.past, self.mask)

    @cached_property
    def padding(self) -> Tensor | None:
        """[batch]: the slots before each row's first token. For mixers that count slots, which a gap would mislead."""
        if self.mask is None:
            return None
        runs = self.mask[:, 0].int() + (self.mask[:, 1:] & ~self.mask[:, :-1]).sum(1)
        if (runs > 1).any():
            raise ValueError("a mixer of this model cannot skip padding between tokens; pad on the left")
        return self.mask.int().argmax(1)

    def zero_padding(self, x: Tensor) -> Tensor:
        """x [batch, token, channel] with zeros for the padding tokens."""
        return x if self.padding is None or self.mask is None else x * self.mask[:, self.past :, None]

    def last_mask(self, slots: int) -> Tensor | None:
        """The mask of a sliding mixer, which keeps only the last slots."""
        return None if self.padding is None or self.mask is None else self.mask[:, -slots:]
