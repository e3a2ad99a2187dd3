"""Chooses the next token with transformers' distribution, but without sorting the vocabulary."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

BLOCK = 128  # tokens summarised by one maximum or one sum
SMALL_VOCABULARY = 4096  # up to here transformers' way is cheap, and a seed then gives the same text in both
WARPERS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)  # in transformers' order


class Sampler:
    def __init__(self, processors: Any, sample: bool, keep_scores: bool) -> None:
        self.processors, self.sample, self.keep_scores = list(processors), sample, keep_scores
        self.warpers: dict[type, Any] = {}  # those that end the list
        for kind in reversed(WARPERS if sample else ()):
            last = self.processors[-1] if self.processors else None
            settings = getattr(last, "min_tokens_to_keep", 1), getattr(last, "filter_value", -torch.inf)
            if type(last) is kind and settings == (1, -torch.inf):
                self.warpers = {kind: self.processors.pop()} | self.warpers

    def __call__(self, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """scores [batch, vocabulary] -> tokens [batch], and the processed scores if they are kept"""
        for processor in self.processors:
            scores = processor(ids, scores)
        if not self.sample:
            return _argmax(scores), scores
        if scores.shape[1] <= SMALL_VOCABULARY:
            scores = self.warp(scores)
            return torch.multinomial(scores.softmax(-1), 1)[:, 0], scores
        pick = self.among_top_k if TopKLogitsWarper in self.warpers else self.by_rejection
        tokens = torch.tensor([pick(_in_blocks(row)) for row in scores], device=scores.device)
        return tokens, self.warp(scores) if self.keep_scores else None

    def warp(self, scores: Tensor) -> Tensor:
        for warper in self.warpers.values():
            scores = warper(None, scores)
        return scores

    def among_top_k(self, blocks: Tensor) -> int:
        """The k best tokens lie in the k blocks with the best maxima."""
        maxima, k = blocks.amax(1), self.warpers[TopKLogitsWarper].top_k
        _refuse_nan(maxima.max())
        bound = maxima.topk(k).values[-1] if k <= len(maxima) else -torch.inf
        chosen = (maxima >= bound).nonzero()[:, 0]
        scores = blocks[chosen].flatten()
        places = (scores >= bound).nonzero()[:, 0]
        block, offset = divmod(int(places[_draw(self.warp(scores[places][None])[0].softmax(-1))]), BLOCK)
        return int(chosen[block]) * BLOCK + offset

    def by_rejection(self, blocks: Tensor) -> int:
        """Draws from all tokens, then tests the draw: it is in the nucleus if the likelier tokens sum to under top_p.

        If it is not, neither is any token as unlikely, so the next draw is among the likelier ones.
        """
        if warper := self.warpers.get(TemperatureLogitsWarper):
            blocks = blocks / warper.temperature
        weights = (blocks - _refuse_nan(blocks.amax())).exp_()  # the best token has weight 1
        sums = weights.sum(1)
        nucleus = sums.sum() * (self.warpers[TopPLogitsWarper].top_p if TopPLogitsWarper in self.warpers else torch.inf)
        least = self.warpers[MinPLogitsWarper].min_p if MinPLogitsWarper in self.warpers else 0.0
        while True:
            block = _draw(sums)
            offset = _draw(weights[block])
            weight = float(weights[block, offset])
            if weight == 1 or (nucleus == torch.inf and weight >= least):
                return block * BLOCK + offset
            sums = threshold(weights, weight, 0.0, inplace=True).sum(1)
            if sums.sum() < nucleus and weight >= least:
                return block * BLOCK + offset


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32:  # NumPy's is vectorised, and ten times as fast
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def _in_blocks(scores: Tensor) -> Tensor:
    return (pad(scores, (0, missing), value=-torch.inf) if (missing := -len(scores) % BLOCK) else scores).view(
        -1, BLOCK
    )


def _draw(weights: Tensor) -> int:
    return int(torch.multinomial(weights, 1))


def _refuse_nan(largest: Tensor) -> Tensor:
    if not largest.isfinite():
        raise ValueError(
            f"cannot sample: the best score is {float(largest)}, so no token is allowed or the model overflowed"
        )
    return largest
