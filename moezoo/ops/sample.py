"""Draws a token from a model's scores. It is in NumPy, like the sampler, and is never captured."""

from typing import NamedTuple

import numpy as np

from moezoo.ops.dispatch import Kernels


class SamplingRule(NamedTuple):
    sharpness: float = 1  # one over the temperature; finite in float32
    top_k: int = 0  # for no limit
    top_p: float = 1
    min_p: float = 0


def sample(kernels: Kernels | None, scores: np.ndarray, rule: SamplingRule, uniform: float) -> int:
    """scores [vocabulary] -> the token at which the probabilities, added in order, pass `uniform`.

    Tokens that tie at a cut-off are all kept. It gives -1 if a score is NaN, or the best one is infinite.
    """
    if kernels:
        return kernels.ops.sample(scores, *rule, uniform).item()
    best = scores.max()
    if not np.isfinite(best):
        return -1
    weights = np.exp((scores.astype(np.float64) - best) * rule.sharpness)  # the best token's is 1
    if 0 < rule.top_k < len(scores):
        weights[scores < np.partition(scores, -rule.top_k)[-rule.top_k]] = 0
    if rule.top_p < 1:
        left = np.flatnonzero(weights)
        order = left[np.argsort(-scores[left])]
        sums = weights[order].cumsum()
        weights[scores < scores[order[sums.searchsorted(rule.top_p * sums[-1])]]] = 0
    weights[weights < rule.min_p] = 0
    sums = weights.cumsum()
    return int(sums.searchsorted(uniform * sums[-1], "right"))
