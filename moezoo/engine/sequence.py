"""A request for one sequence. The scheduler gives it a cache, from a kept prefix if there is one."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList

from moezoo.engine.drafting import MTP_DRAFTS, DraftLayerDrafter, prompt_lookup
from moezoo.engine.images import Image, PlacedImage, with_keys
from moezoo.engine.prefix import NEAR, Entry, Prefixes
from moezoo.engine.prompt import Prompt
from moezoo.engine.request import Feed, Request
from moezoo.engine.sampling import Sampler, refuse_nan
from moezoo.ops.dispatch import run_with

SNAPSHOT_INTERVAL = 2048  # tokens of a prompt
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
        lookup_tokens: int | None = None,  # to draft from its own text
        branch_points: Sequence[int] = (),  # the lengths that later prompts are likely to share with this one
        boundaries: Sequence[int] = (),  # the lengths at which its messages begin or end
        owner: int = 0,  # it shares prefixes only with requests of the same owner
        score: Score | None = None,
    ) -> None:
        longest = len(ids) + max_new_tokens
        stopping = StoppingCriteriaList([MaxLengthCriteria(longest)])
        stopping += [EosTokenCriteria(end_tokens)] if end_tokens else []
        super().__init__(
            model,
            Prompt(torch.tensor([ids], device=model.device), len(ids), images=images),
            None,
            sampler,
            stopping,
            streamer=streamer,
            drafter=prompt_lookup(lookup_tokens, longest, None) if lookup_tokens else None,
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
        self._pauses: list[int] = []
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
            self._pauses = _pauses(entry.length, self.slots, self.branch_points, entry.needs_snapshots)
        if not self.last_tokens:
            self.cached_tokens = entry.length
        if self.use_mtp:
            self.drafter = self.draft_layer = DraftLayerDrafter(self.model, MTP_DRAFTS, "heuristic", entry.caches[1])
        self._has_images_ahead = bool(self.prompt.images)
        self.cache = entry.caches[0]

    def next_feed(self, most: int) -> Feed:
        assert self.cache
        self._start = self.cache.length
        most = min([most, *(pause - self._start for pause in self._pauses if pause > self._start)])
        most = int(min(most, self._next_image()[1]))
        if not self._must_score:
            return super().next_feed(most)
        feed = super().next_feed(min(most, SCORED_CHUNK))
        feed.arguments["logits_to_keep"] = feed.count
        return feed

    def advance(self, out: Any) -> None:
        if self._has_images_ahead:
            self._forget_passed_images()
        if not (self._pauses or self.use_mtp or self.score):
            return super().advance(out)
        assert self.cache
        start = self._start
        stop = self.cache.length
        if self.score and self._must_score:
            following = self.ids[0, start + 1 : stop + 1]
            self.score(start + 1, out.logits[0, : len(following)], following)
            out.logits = out.logits[:, -1:]
        if stop >= self.slots:
            self._pauses = []
            super().advance(out)
        else:
            refuse_nan(out.logits)  # now, before another request can go on from this state
        # The draft layer keeps up with the model, so that both can go on from the same lengths.
        stop = min(stop, self.slots - 1)
        if self.draft_layer and self.draft_layer.cache.length == start < stop:
            hidden = self.model.mtp.state_among(out.hidden_states)[:, : stop - start]
            positions = self.prompt.positions_of(start + 1, stop + 1)
            self.draft_layer.advance(hidden, self.ids[:, start + 1 : stop + 1], positions)
        if stop in self._pauses:
            run_with(self.kernels, self.entry.take_snapshot)

    def close(self) -> None:
        if self.cache is None:
            return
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


def _pauses(start: int, length: int, branch_points: Sequence[int], needs_snapshots: bool) -> list[int]:
    """Where a prompt's passes end, for a snapshot. Each is a token early, for the draft layer and for the logits.

    The last token always has a pass of its own. It has one when the same prompt comes again, and a pass of another
    size would round otherwise, and could give another reply.
    """
    pauses = [start]
    for point in (
        sorted({*branch_points, *range(SNAPSHOT_INTERVAL, length, SNAPSHOT_INTERVAL)}) if needs_snapshots else ()
    ):
        if pauses[-1] + NEAR < point < length:
            pauses.append(point - 1)
    return [*pauses[1:], length - 1]
