"""A request for one sequence. The scheduler gives it a cache, from a kept prefix if there is one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from moezoo.engine.drafting import MTP_DRAFTS, DraftLayerDrafter
from moezoo.engine.entry import NEAR, SNAPSHOT_INTERVAL, Entry
from moezoo.engine.images import Image, PlacedImage, with_keys
from moezoo.engine.lookup import Lookup
from moezoo.engine.prefix import Prefixes
from moezoo.engine.prompt import Prompt
from moezoo.engine.replay.capture import FEW_TOKENS
from moezoo.engine.request import Feed, Request
from moezoo.engine.sampling import Sampler, refuse_nan
from moezoo.ops.dispatch import run_with

SCORED_CHUNK = 256  # tokens whose logits are held at once: 200 MiB at GPT-OSS's vocabulary

Score = Callable[[int, Tensor, Tensor], None]  # gets a place in the prompt, logits, and the ids from there on


class SequenceRequest(Request):
    entry: Entry  # while it has a cache

    def __init__(
        self,
        model: Any,
        ids: Sequence[int],
        sampler: Sampler,
        max_new_tokens: int,
        end_tokens: list[int],
        *,
        images: Sequence[PlacedImage] = (),
        streamer: Any = None,
        use_mtp: bool = False,
        lookup_tokens: int | None = None,  # the most to draft from its own text
        branch_points: Sequence[int] = (),  # the lengths that later prompts are likely to share with this one
        boundaries: Sequence[int] = (),  # the lengths at which its messages begin or end
        owner: int = 0,  # it shares prefixes only with requests of the same owner
        score: Score | None = None,
    ) -> None:
        longest = len(ids) + max_new_tokens
        stopping = StoppingCriteriaList([MaxLengthCriteria(longest)])
        stopping += [EosTokenCriteria(end_tokens)] if end_tokens else []
        self.lookup = Lookup(lookup_tokens) if lookup_tokens else None
        super().__init__(
            model,
            Prompt(torch.tensor([ids], device=model.device), len(ids), images=images),
            None,
            sampler,
            stopping,
            streamer=streamer,
            drafter=self.lookup,
            options=dict(output_hidden_states=-1) if use_mtp else None,
        )
        self.model = model
        self.use_mtp = use_mtp
        # Later prompts may have another image here, or ask something else about this one.
        self.branch_points = [*branch_points, *(end for own in images for end in (own.start, own.stop + 1))]
        self.boundaries = [*boundaries, *self.branch_points, len(ids)]
        self.owner = owner
        self.score = score
        self.cached_tokens = 0  # of its prompt, which it did not have to read
        self.prefixes: Prefixes | None = None
        self.draft_layer: DraftLayerDrafter | None = None
        self._snapshot_points: list[int] = []  # ahead, in the prompt
        self._reply_snapshot = 0  # the length at which one is next due in the reply, if the model needs them
        self._checkpoints: list[int] = []  # the snapshot points inside the last feed
        self._start = 0  # of the last feed
        self._has_images_ahead = False

    @property
    def is_waiting(self) -> bool:
        return self.cache is None and not self.done

    @property
    def awaited_image(self) -> Image | None:
        image, distance = self._next_image()
        return None if distance > 0 else image

    def gain_by_waiting(self, prefixes: Prefixes) -> int:
        return 0 if self._must_score else prefixes.gain_by_waiting(self._new_entry())

    def start(self, prefixes: Prefixes | None) -> None:
        """Also after it has had to give up its cache. Its prompt is then all the tokens that it has."""
        self.prefixes = prefixes
        self.entry = entry = self._new_entry()
        if prefixes:
            prefixes.open(entry, reuses=not self._must_score)
            self._snapshot_points = _snapshot_points(entry, self.branch_points)
            self._reply_snapshot = self.slots + SNAPSHOT_INTERVAL // 2 if entry.needs_snapshots else 0
        if not self.last_tokens:
            self.cached_tokens = entry.length
        if self.use_mtp:
            self.draft_layer = DraftLayerDrafter(self.model, MTP_DRAFTS, "heuristic", entry.caches[1], self.lookup)
            self.drafter = self.draft_layer
        self._has_images_ahead = bool(self.prompt.images)
        self.cache = entry.caches[0]

    def next_feed(self, most: int) -> Feed:
        assert self.cache
        self._start = self.cache.length
        most = int(min(most, self._next_image()[1], SCORED_CHUNK if self._must_score else most))
        feed = super().next_feed(self._plan_snapshots(most) if self._snapshot_points else most)
        if self._must_score:
            feed.arguments["logits_to_keep"] = feed.count
        return feed

    def advance(self, out: Any) -> None:
        if self._has_images_ahead:
            self._forget_passed_images()
        if self._snapshot_points or self.use_mtp or self.score:
            self._advance_with_prompt_work(out)
        else:
            super().advance(out)
        if self._reply_snapshot and self.slots > self._reply_snapshot and not self.done:
            self._reply_snapshot = self.slots + SNAPSHOT_INTERVAL // 2
            run_with(self.kernels, self._take_snapshots, [self.slots - 1])

    def _advance_with_prompt_work(self, out: Any) -> None:
        """Scores, the draft layer and snapshots."""
        assert self.cache
        start = self._start
        stop = self.cache.length
        if self.score and self._must_score:
            following = self.ids[0, start + 1 : stop + 1]
            self.score(start + 1, out.logits[0, : len(following)], following)
            out.logits = out.logits[:, -1:]
        if stop >= self.slots:
            self._snapshot_points = []
            super().advance(out)
        else:
            refuse_nan(out.logits)  # now, before another request can go on from this state
        # The draft layer keeps up with the model, so that both can go on from the same lengths.
        stop = min(stop, self.slots - 1)
        if self.draft_layer and self.draft_layer.cache.length == start < stop:
            hidden = self.model.mtp.state_among(out.hidden_states)[:, : stop - start]
            positions = self.prompt.positions_of(start + 1, stop + 1)
            self.draft_layer.advance(hidden, self.ids[:, start + 1 : stop + 1], positions)
        if points := [point for point in self._snapshot_points if start < point <= stop]:
            run_with(self.kernels, self._take_snapshots, points)

    def _plan_snapshots(self, most: int) -> int:
        """-> how many tokens to feed. A pass that may be replayed ends at the next point. Longer ones cross it."""
        ahead = [point for point in self._snapshot_points if point > self._start]
        stop = min([self._start + most, *ahead[-1:]])
        if stop - self._start <= FEW_TOKENS:
            stop = min([stop, *ahead])
        self._set_checkpoints([point for point in ahead if point < stop])
        return stop - self._start

    def _set_checkpoints(self, lengths: list[int]) -> None:
        if lengths or self._checkpoints:
            self._checkpoints = lengths or self._checkpoints  # until all the caches have them, for an interrupt
            for cache in self.entry.caches:
                cache.set_checkpoints(lengths)
            self._checkpoints = lengths

    def _take_snapshots(self, lengths: list[int]) -> None:
        assert self.prefixes
        self._set_checkpoints([])
        self.entry.take_snapshots(lengths)
        for cache in self.entry.caches:
            cache.crop(0)  # which lets go of what it held for them
        self.prefixes.evict()

    def close(self) -> None:
        if self.cache is None:
            return
        self._set_checkpoints([])
        super().close()
        for placed in self.prompt.images:
            placed.image.forget()
        entry = self.entry
        del self.entry
        self.draft_layer = None
        self.drafter = None if self.use_mtp else self.drafter
        if self.prefixes:
            is_whole = self.error is None and len({cache.length for cache in entry.caches}) == 1
            run_with(self.kernels, self.prefixes.close, entry, self._keyed_ids() if is_whole else None)

    @property
    def _must_score(self) -> bool:
        return self.score is not None and not self.last_tokens

    def _new_entry(self) -> Entry:
        caches = [self.model.new_cache(), *([self.model.mtp.new_cache()] if self.use_mtp else [])]
        return Entry(caches, self._keyed_ids(), self.boundaries, self.owner)

    def _keyed_ids(self) -> np.ndarray:
        return with_keys(self.ids, self.prompt.images)[0].numpy(force=True)

    def _next_image(self) -> tuple[Image | None, float]:
        """The next that is still to be encoded, and how many tokens to read before that, as far as its snapshot."""
        length = self.cache.length if self.cache else 0
        for placed in self.prompt.images:
            if placed.stop > length and placed.image.embeddings is None:
                return placed.image, placed.start - 1 - length
        return None, math.inf

    def _forget_passed_images(self) -> None:
        assert self.cache
        for placed in self.prompt.images:
            if placed.stop <= self.cache.length:
                placed.image.forget()
        self._has_images_ahead = self.prompt.images[-1].stop > self.cache.length


def _snapshot_points(entry: Entry, branch_points: Sequence[int]) -> list[int]:
    """The lengths of a prompt at which to take a snapshot. Each is a token early, for the draft layer and the logits.

    The last token always has a pass of its own. It has one when the same prompt comes again, and a pass of another
    size would round otherwise, and could give another reply.
    """
    start, last = entry.length, len(entry.ids) - 1
    if not entry.needs_snapshots:
        return [last]
    entry.forks |= {point - 1 for point in branch_points if point > NEAR}
    points = set(range(SNAPSHOT_INTERVAL - 1, last, SNAPSHOT_INTERVAL))
    points |= {point for point in entry.forks if start + NEAR <= point < last}
    return [*sorted(point for point in points if point > start), last]
