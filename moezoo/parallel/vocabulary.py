"""Splits the embedding table and the head among ranks by their tokens. Both still give whole results."""

import torch
from torch import Tensor

from moezoo import ops
from moezoo.formats import GROUP
from moezoo.layers import Embedding, Head
from moezoo.layers.base import scaled
from moezoo.loaders.plan import Item
from moezoo.models import Network
from moezoo.parallel.ranks import Ranks, sum_over_ranks
from moezoo.parallel.slices import ItemSlice, rank_slice


class EmbeddingShare(Embedding):
    def __init__(self, whole: Embedding, own: slice, ranks: Ranks) -> None:
        super().__init__(own.stop - own.start, whole.shape[1], whole.scale)
        self.vocabulary = whole.shape[0]
        self.first = own.start
        self.ranks = ranks

    @ops.replayable
    def forward(self, ids: Tensor) -> Tensor:
        return scaled(sum_over_ranks(ops.embedding(ids, self, self.first), self.ranks), self.scale)


class HeadShare(Head):
    """Every rank gets the same logits, so rounding on unlike CPUs cannot part the ranks."""

    def __init__(self, whole: Head, own: slice, ranks: Ranks) -> None:
        super().__init__(whole.shape[1], own.stop - own.start, whole.scale, whole.cap)
        self.vocabulary = whole.shape[0]
        self.first = own.start
        self.ranks = ranks

    @ops.replayable
    def forward(self, x: Tensor, index: int | None = None) -> Tensor:
        return sum_over_ranks(super().forward(x), self.ranks, self.first, self.vocabulary)


def split_vocabulary(network: Network, items: list[Item], ranks: Ranks) -> list[Item]:
    table, head = network.model.embed_tokens, network.lm_head
    size = table.shape[0]
    if type(table) is not Embedding or type(head) is not Head or size < GROUP * ranks.size:
        return items
    own = rank_slice(size, ranks.rank, ranks.size)
    with torch.device("meta"):
        network.model.embed_tokens = EmbeddingShare(table, own, ranks)
        network.lm_head = HeadShare(head, own, ranks)
    slices: dict[object, Embedding | Head] = {table: network.model.embed_tokens, head: network.lm_head}
    return [
        item if (part := slices.get(item.module)) is None else ItemSlice.of(item, part, part.shape, inner=own)
        for item in items
    ]
