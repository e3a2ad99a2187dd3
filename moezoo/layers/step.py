from dataclasses import dataclass

import torch
from torch import Tensor

from moezoo.layers.rope import Rotation
from moezoo.ops.layout import Layout


@dataclass
class Step:
    """What the layers of one forward pass share.

    A row of the batch may hold padding, or several sequences. So a mixer looks at other tokens only through the ops
    that take the step, which read each sequence's own length from it.
    """

    sequences: Layout
    positions: Tensor  # [batch, token]
    rotation: Rotation | None = None  # of the decoder's RoPE, for the mixers that have none of their own
    cache_dtype: torch.dtype = torch.float32
    quantizes_cache: bool = False
    selection: Tensor | None = None  # the latest indexer's choice of keys, for the layers that share it
    token_ids: Tensor | None = None  # [batch, token], unless the caller gave embeddings
    residual: Tensor | None = None  # as the last block left it
    router_logits: list[Tensor] | None = None  # collected, if the caller asked for them
    attentions: list[list[Tensor]] | None = None  # collected likewise: for each layer, each sequence's map
    is_training: bool = False
    recomputes: bool = False  # a block keeps nothing for the backward pass, and runs again in it

    @property
    def attention_dtype(self) -> torch.dtype:
        """For keys and values, which may be held in 8 bits."""
        return torch.int8 if self.quantizes_cache else self.cache_dtype

    def layout(self, x: Tensor) -> Layout:
        """x [batch, token, ...]"""
        if self.sequences.shape != x.shape[:2]:
            raise ValueError(f"the pass has {list(self.sequences.shape)} tokens, but an op was given {list(x.shape)}")
        return self.sequences
