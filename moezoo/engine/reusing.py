"""A request for one sequence that starts from a kept prefix, and leaves its own state for later ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StoppingCriteriaList

from moezoo.engine.drafting import MTP_DRAFTS, DraftLayerDrafter
from moezoo.engine.prefix import NEAR, Prefixes
from moezoo.engine.prompt import Prompt
from moezoo.engine.request import Feed, Request
from moezoo.engine.sampling import Sampler, refuse_nan
from moezoo.ops.dispatch import run_with

SNAPSHOT_INTERVAL = 2048  # tokens of a prompt
SCORED_CHUNK = 256  # tokens whose logits are held at once: 200 MiB at GPT-OSS's vocabulary

Score = Callable[[Tensor, Tensor], None]  # gets the prompt's logits, and the ids that they predict


class ReusingRequest(Request):
    def __init__(
        self,
        prefixes: Prefixes,
        ids: Sequence[int],
        sampler: Sampler,
        stopping: StoppingCriteriaList,
        *,
        streamer: Any = None,
        forks: Sequence[int] = (),  # the lengths that later prompts are likely to share with this one
        boundaries: Sequence[int] = (),  # the lengths at which its messages begin or end
        owner: int = 0,  # it shares prefixes only with requests of the same owner
        score: Score | None = None,
    ) -> None:
        model = prefixes.model
        model.check_files()
        self.prefixes = prefixes
        self.score = score
        self.entry = prefixes.open(ids, [*boundaries, *forks], owner, reuses=score is None)
        self.cached_tokens = self.entry.length
        self.draft_layer = None
        if prefixes.drafts:
            self.draft_layer = DraftLayerDrafter(model, MTP_DRAFTS, "heuristic", self.entry.caches[1])
        super().__init__(
            model,
            Prompt(torch.tensor([ids], device=model.device), len(ids)),
            self.entry.caches[0],
            sampler,
            stopping,
            streamer=streamer,
            drafter=self.draft_layer,
            options=dict(output_hidden_states=-1) if prefixes.drafts else None,
        )
        self._pauses = _pauses(self.cached_tokens, len(ids), forks, self.entry.needs_snapshots)
        self._start = self.cached_tokens  # of the last feed

    def next_feed(self, most: int) -> Feed:
        assert self.cache
        self._start = self.cache.length
        most = min([most, *(pause - self._start for pause in self._pauses if pause > self._start)])
        if not self._is_scoring:
            return super().next_feed(most)
        feed = super().next_feed(min(most, SCORED_CHUNK))
        feed.arguments["logits_to_keep"] = feed.count
        return feed

    def advance(self, out: Any) -> None:
        assert self.cache
        start = self._start
        stop = self.cache.length
        if self.score and self._is_scoring:
            following = self.ids[0, start + 1 : stop + 1]
            self.score(out.logits[0, : len(following)], following)
            out.logits = out.logits[:, -1:]
        if stop >= self.slots:
            super().advance(out)
        else:
            refuse_nan(out.logits)  # now, before another request can go on from this state
        # The draft layer keeps up with the model, so that both can go on from the same lengths.
        stop = min(stop, self.slots - 1)
        if self.draft_layer and self.draft_layer.cache.length == start < stop:
            hidden = out.hidden_states[-1][:, : stop - start]
            positions = self.prompt.positions_of(start + 1, stop + 1)
            self.draft_layer.advance(hidden, self.ids[:, start + 1 : stop + 1], positions)
        if stop in self._pauses:
            run_with(self.kernels, self.entry.take_snapshot)

    def close(self) -> None:
        if self.cache is None:
            return
        super().close()
        is_whole = self.error is None and len({cache.length for cache in self.entry.caches}) == 1
        run_with(self.kernels, self.prefixes.close, self.entry, self.ids[0].tolist() if is_whole else None)

    @property
    def _is_scoring(self) -> bool:
        return self.score is not None and self._start < self.prompt.slots


def _pauses(start: int, length: int, forks: Sequence[int], needs_snapshots: bool) -> list[int]:
    """Where a prompt's passes end, for a snapshot. Each is a token early, for the draft layer and for the logits.

    The last token always has a pass of its own. It has one when the same prompt comes again, and a pass of another
    size would round otherwise, and could give another reply.
    """
    pauses = [start]
    for fork in sorted({*forks, *range(SNAPSHOT_INTERVAL, length, SNAPSHOT_INTERVAL)}) if needs_snapshots else ():
        if pauses[-1] + NEAR < fork < length:
            pauses.append(fork - 1)
    return [*pauses[1:], length - 1]
