"""Attention maps, from the sequences that the layers work on to the caller's rows."""

import torch
from torch import Tensor

from moezoo.engine.batch import Batch, Documents
from moezoo.layers.cache import PADDING


def placed_maps(maps: list[Tensor], batch: Batch) -> Tensor:
    """[head, token, key] for each sequence -> [batch, head, token, slot]. Padding sees nothing and is not seen."""
    rows, tokens = batch.layout.shape
    cache = batch.cache.cache if isinstance(batch.cache, Documents) else batch.cache
    past = cache.length
    device = maps[0].device
    held = torch.ones(rows, past + tokens, dtype=torch.bool, device=device)
    if past:
        held[:, :past] = cache.token_ids != PADDING
    if batch.mask is not None:
        held[:, past:] = batch.mask
    places = held.nonzero().split([span.end for span in batch.layout.spans])  # [key, (row, slot)] for each sequence
    out = maps[0].new_zeros(rows, past + tokens, tokens, len(maps[0]))
    for own, place, span in zip(maps, places, batch.layout.spans, strict=True):
        queries = place[span.past :, 1] - past
        out[place[:, :1], place[:, 1:], queries] = own[:, : span.count, : span.end].permute(2, 1, 0)
    return out.permute(0, 3, 2, 1)
