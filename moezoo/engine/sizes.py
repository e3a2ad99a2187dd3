"""The memory of a running sequence, for admission."""

import math
from bisect import bisect_right
from typing import Any

import torch

from moezoo.engine.drafting import MTP_DRAFTS, DraftLayerDrafter
from moezoo.engine.entry import SNAPSHOTS
from moezoo.engine.lookup import LOOKUP_DRAFTS
from moezoo.layers import Cache
from moezoo.ops.store import most_slots

ID_BYTES = 2 * 8  # a token's id, in the request and in its cache


@torch.no_grad()
def example_caches(model: Any, drafts: bool) -> list[Cache]:
    """The model's cache, and with `drafts` the draft layer's, once each state has read a few tokens."""
    caches = [model.new_cache(), *([model.mtp.new_cache()] if drafts else [])]
    ids = torch.zeros(1, 1 + LOOKUP_DRAFTS, dtype=torch.long, device=model.device)
    for start in (0, ids.shape[1]):
        out = model(ids, cache=caches[0], logits_to_keep=1, output_hidden_states=-1)
        if drafts:
            hidden = model.mtp.state_among(out.hidden_states)
            positions = start + 1 + torch.arange(ids.shape[1], device=ids.device)[None]
            DraftLayerDrafter(model, MTP_DRAFTS, cache=caches[1]).advance(hidden, ids, positions)
        for cache in caches:  # the second pass is like one that checks drafts, and must be able to go back
            cache.activate_past_recording()
    return caches


class Sizes:
    """The most that a sequence's states take, with the snapshots that it is sure of."""

    def __init__(self, model: Any, drafts: bool = False) -> None:
        caches = example_caches(model, drafts)
        states = [(state, cache.length) for cache in caches for state in cache.states()]
        footprints = [state.footprint(row, length) for state, length in states for row in state.rows]
        self.snapshot = sum(own.snapshot for own in footprints)
        self.fixed = sum(own.fixed for own in footprints) + SNAPSHOTS * self.snapshot
        self.per_slot = sum(own.per_slot for own in footprints)
        if model.ranks:
            self.snapshot = int(model.ranks.largest(self.snapshot))
            self.fixed = int(model.ranks.largest(self.fixed))
            self.per_slot = int(model.ranks.largest(self.per_slot))

    def of(self, tokens: int) -> int:
        return math.ceil(self.fixed + self.per_slot * most_slots(tokens + LOOKUP_DRAFTS) + ID_BYTES * tokens)

    def tokens_in(self, size: int) -> int:
        return bisect_right(range(1, size // ID_BYTES + 1), size, key=self.of)
