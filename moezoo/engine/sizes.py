"""The memory of a running sequence, for admission."""

import math
from bisect import bisect_right
from typing import Any

import torch

from moezoo.engine.drafting import MTP_DRAFTS, DraftLayerDrafter
from moezoo.engine.prefix import SNAPSHOTS
from moezoo.ops.store import most_slots

ID_BYTES = 2 * 8  # a token's id, in the request and in its cache


class Sizes:
    """The most that a sequence's states and snapshots take. Each state says so, once it has read a few tokens."""

    @torch.no_grad()
    def __init__(self, model: Any, drafts: bool = False) -> None:
        caches = [model.new_cache(), *([model.mtp.new_cache()] if drafts else [])]
        ids = torch.zeros(1, 1 + MTP_DRAFTS, dtype=torch.long, device=model.device)
        for start in (0, ids.shape[1]):
            out = model(ids, cache=caches[0], logits_to_keep=1, output_hidden_states=-1)
            if drafts:
                hidden = model.mtp.state_among(out.hidden_states)
                positions = start + 1 + torch.arange(ids.shape[1], device=ids.device)[None]
                DraftLayerDrafter(model, MTP_DRAFTS, cache=caches[1]).advance(hidden, ids, positions)
                for cache in caches:  # the second pass is like one that checks drafts, and must be able to go back
                    cache.activate_past_recording()
        states = [(state, cache.length) for cache in caches for state in cache.states()]
        footprints = [state.footprint(row, length) for state, length in states for row in state.rows]
        self.fixed = sum(own.fixed + SNAPSHOTS * own.snapshot for own in footprints)
        self.per_slot = sum(own.per_slot for own in footprints)
        self.drafts = MTP_DRAFTS if drafts else 0
        if model.ranks:
            self.fixed = int(model.ranks.largest(self.fixed))
            self.per_slot = int(model.ranks.largest(self.per_slot))

    def of(self, tokens: int) -> int:
        return math.ceil(self.fixed + self.per_slot * most_slots(tokens + self.drafts) + ID_BYTES * tokens)

    def tokens_in(self, size: int) -> int:
        return bisect_right(range(1, size // ID_BYTES + 1), size, key=self.of)
