"""The pass of a decode step, made without calling the model, while every request feeds just its last token.

A call of the model would check the same arguments, build the same layout and find the same capture as a step before,
and on cold caches that takes a millisecond. Whenever anything has changed, the engine makes that call after all.
"""

from typing import Any, Self

import torch

from moezoo.engine.batch import Joined
from moezoo.engine.images import LARGEST_KEY
from moezoo.engine.replay.capture import FEW_TOKENS, Capture, key_of
from moezoo.engine.request import Output, Request
from moezoo.layers import Cache
from moezoo.ops.layout import Layout, Span
from moezoo.ops.marks import only_computes
from moezoo.ops.state import Row


class DecodeReplay:
    def __init__(self, model: Any, requests: list[Request], caches: list[Cache], together: Cache) -> None:
        self.model = model
        self.replayer = model.replayer
        self.requests = requests
        self.caches = caches
        self.committed = [cache.token_ids for cache in caches]  # as this left them
        self.has_images = any((ids <= LARGEST_KEY).any() for ids in self.committed)
        self.layers = together.layers
        ids = torch.empty(1, len(requests), dtype=torch.long)
        logits_to_keep = 1 if len(requests) == 1 else 0  # as the engine asks for them
        self.key = key_of((logits_to_keep, False), model.model.kernels, [ids, ids], is_decode=True)
        self.taken: Capture | None = None
        self.capture: Capture | None = None  # to which the next two belong
        self.rows: list[list[Row]] = []
        self.outputs: list[Output] = []

    @classmethod
    def of(cls, model: Any, requests: list[Request], joined: Joined | None) -> Self | None:
        """None unless the next step would be such a one."""
        if not 0 < len(requests) <= FEW_TOKENS or not (model.model.kernels and model.model.replays):
            return None
        if not (model.replayer and model.replayer.guards.is_untouched and model.replayer.idle):
            return None
        caches = [request.cache for request in requests if request.cache and _feeds_one_token(request, request.cache)]
        if len(caches) == len(requests) == 1:
            return cls(model, requests, caches, caches[0])
        if len(caches) == len(requests) and joined and joined.parts == caches:
            return cls(model, requests, caches, joined)
        return None

    def forward(self, requests: list[Request]) -> list[Output] | None:
        """Makes and commits the pass, and gives each request's output; or None, if the model must be called.

        The outputs are the capture's own memory, so it stays out of the replayer until `release`.
        """
        if requests != self.requests or not only_computes(self.model, "model"):
            return None
        pasts = [cache.lengths[0] for cache in self.caches]
        for request, cache, committed, past in zip(requests, self.caches, self.committed, pasts, strict=True):
            if cache.token_ids is not committed or cache.recording or request.ids.shape[1] != past + 1:
                return None
        if self.model.current_replayer() is not self.replayer:
            return None
        capture = self.taken = self.replayer.take(self.key, max(pasts) + 1)
        if capture is None or not self._play(capture, pasts):
            self.release()
            return None
        self.committed = [request.ids for request in requests]
        if self.has_images:  # whose keys only the caches hold
            pairs = zip(self.caches, self.committed, strict=True)
            self.committed = [torch.cat([cache.token_ids, ids[:, -1:]], 1) for cache, ids in pairs]
        for cache, ids, past in zip(self.caches, self.committed, pasts, strict=True):
            cache.move_to(ids, [past + 1])
        return self.outputs

    def release(self) -> None:
        capture, self.taken = self.taken, None
        if capture:
            self.replayer.keep(capture)

    def _play(self, capture: Capture, pasts: list[int]) -> bool:
        if capture is not self.capture:
            self.rows = [state.rows for state in capture.states(self.layers)]
            self.outputs = [Output(logits[None, None]) for logits in capture.outputs[0][0]]
            self.capture = capture
        spans = [Span(1, past) for past in pasts]
        if not capture.bind(spans, self.rows):
            return False
        ids, positions = capture.inputs
        ids[0] = [request.last_tokens[0] for request in self.requests]
        positions[0] = pasts
        capture.play(Layout((1, len(spans)), spans), self.layers)
        return True


def _feeds_one_token(request: Request, cache: Cache) -> bool:
    prompt = request.prompt
    if request.drafts or request.outputs or any(request.options.values()) or not request.last_tokens:
        return False
    if prompt.embeds is not None or prompt.mask is not None or prompt.positions is not None:
        return False
    ids = request.ids
    is_one_row = ids.is_cpu and ids.dtype == torch.long and ids.shape == (1, request.slots)
    return is_one_row and cache.token_ids.is_cpu and cache.length == request.slots - 1 == sum(cache.lengths)
