"""Steady decode: every request feeds just the token that it last chose, so a step is one replay and little else.

A call of the model would check the same arguments, build the same layout and find the same capture as a step before,
and on cold caches that takes a millisecond. Whenever anything has changed, the engine makes that call after all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from moezoo.engine.batch import Joined
from moezoo.engine.capture import FEW_TOKENS, Capture, key_of
from moezoo.engine.request import Request
from moezoo.layers import Cache
from moezoo.ops.layout import Layout, Span
from moezoo.ops.plain import is_plain
from moezoo.ops.state import Row

STEPS = 1024  # that a lane has room for


class Lane:
    """One request's ids and its cache's, in arrays with room to grow."""

    def __init__(self, request: Request, cache: Cache) -> None:
        self.request = request
        self.cache = cache
        self.past = cache.length
        self.ids = request.ids  # as this lane left them
        self.cached_ids = cache.token_ids
        self.buffer = np.pad(self.ids.numpy(), ((0, 0), (0, STEPS)))
        self.cached_buffer = np.pad(self.cached_ids.numpy(), ((0, 0), (0, STEPS)))
        self.token = int(self.buffer[0, self.past])

    def holds(self) -> bool:
        untouched = self.request.ids is self.ids and self.cache.token_ids is self.cached_ids
        return untouched and self.past < self.cached_buffer.shape[1] and not (self.request.done or self.cache.recording)

    def advance(self, scores: np.ndarray) -> None:
        """Commits the pass, and chooses the next token."""
        length = self.past + 1
        self.cached_buffer[0, self.past] = self.token
        cached_ids = torch.from_numpy(self.cached_buffer[:, :length])
        self.cache.token_ids, self.cache.lengths = cached_ids, [length]  # at once, for an interrupt
        token = self.request.sampler.one(self.ids, scores)
        if self.request.ranks:
            token = int(self.request.agreed(torch.tensor([token])))
        self.buffer[0, length] = token
        ids = torch.from_numpy(self.buffer[:, : length + 1])
        self.request.extend(ids, [token])
        self.past, self.token, self.ids, self.cached_ids = length, token, ids, cached_ids


class Steady:
    def __init__(self, model: Any, requests: list[Request], caches: list[Cache], together: Cache) -> None:
        self.model = model
        self.replayer = model.replayer
        self.requests = requests
        self.lanes = [Lane(request, cache) for request, cache in zip(requests, caches, strict=True)]
        self.layers = together.layers
        ids = torch.empty(1, len(requests), dtype=torch.long)
        logits_to_keep = 1 if len(requests) == 1 else 0  # as the engine asks for them
        self.key = key_of((logits_to_keep, False), model.model.kernels, [ids, ids], is_decode=True)
        self.taken: Capture | None = None
        self.capture: Capture | None = None  # whose states `rows` lists
        self.rows: list[list[Row]] = []

    @classmethod
    def of(cls, model: Any, requests: list[Request], joined: Joined | None) -> Self | None:
        """None unless the next step would be such a one."""
        if not 0 < len(requests) <= FEW_TOKENS or not model.model.kernels:
            return None
        if not (model.replayer and model.replayer.survey.is_untouched and model.replayer.idle):
            return None
        caches = [request.cache for request in requests if request.cache and _feeds_one_token(request, request.cache)]
        if len(caches) == len(requests) == 1:
            return cls(model, requests, caches, caches[0])
        if len(caches) == len(requests) and joined and joined.parts == caches:
            return cls(model, requests, caches, joined)
        return None

    def forward(self, requests: list[Request]) -> dict[Request, Callable[[], None]]:
        """Makes the pass, and gives what ends it for each request; or nothing, if it cannot take the step.

        Those read the capture's own outputs, so it stays out of the replayer until `release`.
        """
        if requests != self.requests or False in [lane.holds() for lane in self.lanes]:
            return {}
        if not is_plain(self.model) or self.model.current_replayer() is not self.replayer:
            return {}
        pasts = [lane.past for lane in self.lanes]
        capture = self.taken = self.replayer.take(self.key, max(pasts) + 1)
        if capture is None or not self._play(capture, pasts):
            self.release()
            return {}
        rows = zip(self.lanes, capture.outputs[0][0], strict=True)
        return {lane.request: partial(lane.advance, scores) for lane, scores in rows}

    def release(self) -> None:
        capture, self.taken = self.taken, None
        if capture:
            self.replayer.keep(capture)

    def _play(self, capture: Capture, pasts: list[int]) -> bool:
        if not capture.is_native:
            return False
        if capture is not self.capture:
            self.rows, self.capture = [state.rows for state in capture.states(self.layers)], capture
        spans = [Span(1, past) for past in pasts]
        if not capture.bind(spans, self.rows):
            return False
        ids, positions = capture.inputs
        ids[0] = [lane.token for lane in self.lanes]
        positions[0] = pasts
        capture.play(Layout((1, len(spans)), spans), self.layers)
        return True


def _feeds_one_token(request: Request, cache: Cache) -> bool:
    prompt = request.prompt
    if request.drafter or request.outputs or any(request.options.values()):
        return False
    if prompt.embeds is not None or prompt.mask is not None or prompt.positions is not None:
        return False
    ids = request.ids
    is_plain_row = ids.is_cpu and ids.dtype == torch.long and ids.shape == (1, request.slots)
    return is_plain_row and cache.token_ids.is_cpu and cache.length == request.slots - 1 == sum(cache.lengths)
