"""Chooses the next token with transformers' distribution, but without sorting the vocabulary."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from moezoo.ops.native import Kernels

BLOCK, TOP_K_GROUP = 512, 64  # tokens summarised by one sum, and by one maximum
SMALL_VOCABULARY = 4096  # up to here transformers' way is cheap, and a seed then gives the same text in both
WARPERS: dict[type, tuple[str, Any]] = {  # in transformers' order, with the name of the setting and its neutral value
    TemperatureLogitsWarper: ("temperature", 1),
    TopKLogitsWarper: ("top_k", 0),
    TopPLogitsWarper: ("top_p", 1),
    MinPLogitsWarper: ("min_p", 0),
}


class Sampler:
    def __init__(self, processors: Any, sample: bool, keep_scores: bool, kernels: Kernels | None = None) -> None:
        self.chances = kernels.ops.chances if kernels else chances
        self.processors, self.sample, self.keep_scores = list(processors), sample, keep_scores
        self.warpers: dict[type, Any] = {}  # those that end the list
        for kind in reversed(WARPERS if sample else ()):
            last = self.processors[-1] if self.processors else None
            settings = getattr(last, "min_tokens_to_keep", 1), getattr(last, "filter_value", -torch.inf)
            if type(last) is kind and settings == (1, -torch.inf):
                self.warpers = {kind: self.processors.pop()} | self.warpers
        self.temperature, self.top_k, self.top_p, self.min_p = (
            getattr(self.warpers.get(kind), name, neutral) for kind, (name, neutral) in WARPERS.items()
        )

    def __call__(self, ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """scores [batch, vocabulary] -> tokens [batch], and the processed scores if they are kept"""
        for processor in self.processors:
            scores = processor(ids, scores)
        if not self.sample:
            return _argmax(scores), scores
        if scores.shape[1] <= SMALL_VOCABULARY:
            scores = self.warp(scores)
            return torch.multinomial(scores.softmax(-1), 1)[:, 0], scores
        tokens = torch.tensor(
            [self.pick(row) for row in scores.float().contiguous().numpy(force=True)], device=scores.device
        )
        return tokens, self.warp(scores) if self.keep_scores else None

    def warp(self, scores: Tensor) -> Tensor:
        for warper in self.warpers.values():
            scores = warper(None, scores)
        return scores

    def pick(self, scores: np.ndarray) -> int:
        """Draws a token, then tests the draw: it is in the nucleus if the likelier tokens sum to under top_p.

        If it is not, neither is any token as unlikely, so the next draw is among the likelier ones.
        This is in NumPy, whose calls cost less than torch's when a step has just emptied the CPU's caches.
        """
        if not np.isfinite(best := scores.max()):
            raise ValueError(f"cannot sample: the best score is {best}, so no token is allowed or the model overflowed")
        tokens = _top_k(scores, self.top_k) if self.top_k else None
        sharpness = min(1 / self.temperature, 1e30)  # finite in float32
        scores, rule, floor = scores if tokens is None else scores[tokens], (best, sharpness), -np.inf
        sums = self.chances(scores, BLOCK, *rule, floor)
        nucleus = self.top_p * sums.sum()
        while True:
            start = BLOCK * _draw(sums)
            weights = self.chances(scores[start : start + BLOCK], 1, *rule, floor)  # the best token's is 1
            place = start + (offset := _draw(weights))
            floor, likely = scores[place], weights[offset] >= self.min_p
            if floor == best or (likely and self.top_p == 1):
                break
            sums = self.chances(scores, BLOCK, *rule, floor)
            if likely and sums.sum() < nucleus:
                break
        return place if tokens is None else int(tokens[place])


def chances(scores: np.ndarray, block: int, best: float, sharpness: float, floor: float) -> np.ndarray:
    """For each block of scores, the sum of the unnormalised chances of those above `floor`."""
    with np.errstate(over="ignore"):  # towards a chance of zero
        weights = np.exp((scores - best) * sharpness) * (scores > floor)
    return np.add.reduceat(weights, np.arange(0, len(scores), block))


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cpu and scores.dtype == torch.float32:  # NumPy's is vectorised, and ten times as fast
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def _top_k(scores: np.ndarray, k: int) -> np.ndarray:
    """The places of the k best, and of any that tie with the last. The k-th best of some groups' maxima bounds them."""
    maxima = scores[: len(scores) // TOP_K_GROUP * TOP_K_GROUP].reshape(TOP_K_GROUP, -1).max(0)
    places = np.flatnonzero(scores >= (np.partition(maxima, -k)[-k] if k <= len(maxima) else -np.inf))
    kept, k = scores[places], min(k, len(places))
    return places[kept >= np.partition(kept, -k)[-k]]


def _draw(weights: np.ndarray) -> int:
    """A place, with a chance in proportion to its weight. The random number is torch's, so its seed decides."""
    sums = weights.cumsum(dtype=np.float64)
    return int(sums.searchsorted(torch.rand((), dtype=torch.float64, device="cpu").item() * sums[-1], "right"))
