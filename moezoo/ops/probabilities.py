"""The one pass of sampling that reads the whole vocabulary. It is in NumPy, like the sampler, and is never captured."""

import numpy as np

from moezoo.ops.dispatch import Kernels


def probabilities(
    kernels: Kernels | None, scores: np.ndarray, block: int, best: float, sharpness: float, floor: float
) -> np.ndarray:
    """For each block of scores, the sum of the unnormalised probabilities of those above `floor`."""
    if kernels:
        return kernels.ops.probabilities(scores, block, best, sharpness, floor)
    with np.errstate(over="ignore"):  # towards a probability of zero
        weights = np.exp((scores - best) * sharpness) * (scores > floor)
    return np.add.reduceat(weights, np.arange(0, len(scores), block))
