"""The server's jobs, stepped by hand."""

import pytest
import torch

from moezoo.engine.sizes import Sizes
from moezoo.server.jobs import Jobs
from moezoo.server.spec import Listener, SequenceSpec


class Heard(Listener):
    def __init__(self, ids):
        self.ids = ids
        self.tokens = []
        self.logprobs = []
        self.cached = None
        self.ends = []

    def begin(self, cached_tokens, prompt):
        self.cached = cached_tokens

    def put(self, token, scored):
        self.tokens.append(token)
        self.logprobs.append(scored.logprob)

    def end(self, error):
        self.ends.append(error)


class Driver:
    def __init__(self, model, cache_bytes=1 << 30, running=4, files=None):
        self.sizes = Sizes(model, model.mtp is not None)
        self.jobs = Jobs(model, None, cache_bytes, running, files=files)
        self.heard = []

    def ask(self, ids, count, branch_points=(), **fields):
        self.heard.append(Heard(ids))
        order = SequenceSpec(ids, count, [], 0, logprobs=0, branch_points=list(branch_points), **fields)
        self.jobs.submit(len(self.heard) - 1, order, self.heard[-1])
        return self.heard[-1]

    def finish(self, chunk=2048):
        while self.jobs.by_number:
            self.jobs.take_step(chunk)


@torch.no_grad()
def assert_as_cold(model, heard):
    """The scores show a stale state even where it changes no token."""
    assert heard.ends == [None]
    if heard.tokens:
        logits = model(torch.tensor([heard.ids + heard.tokens[:-1]])).logits[0, len(heard.ids) - 1 :]
        best = logits.log_softmax(-1).max(-1)
        assert heard.tokens == best.indices.tolist()
        assert heard.logprobs == pytest.approx(best.values.tolist(), abs=2e-4)
