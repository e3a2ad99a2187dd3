"""Chooses the next token with transformers' distribution, but without sorting the vocabulary."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from moezoo.engine.inputs import checked_number, checked_whole
from moezoo.errors import CheckpointError
from moezoo.ops.dispatch import Kernels
from moezoo.ops.sample import SamplingRule, sample

SMALL_VOCABULARY = 4096  # up to here transformers' way is cheap, and a seed then gives the same text in both
WARPERS = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper  # in transformers' order
NAN_LOGITS = "the model's logits are nan for this prompt; `moezoo verify` finds the layer at which that starts"


class Sampler:
    def __init__(
        self,
        processors: Any,
        sample: bool,
        keep_scores: bool,
        kernels: Kernels | None = None,
        generator: torch.Generator | None = None,  # by default torch's own, so that its seed decides
    ) -> None:
        self.processors = list(processors)
        self.sample = sample
        self.keep_scores = keep_scores
        self.kernels = kernels
        self.generator = generator
        self._last_draw = -1, torch.empty(0)  # the length of the ids, and the generator's state before it
        self.warpers: dict[type, Any] = {}  # those that end the list
        for kind in reversed(WARPERS if sample else ()):
            last = self.processors[-1] if self.processors else None
            settings = getattr(last, "min_tokens_to_keep", 1), getattr(last, "filter_value", -torch.inf)
            if type(last) is kind and settings == (1, -torch.inf):
                self.warpers = {kind: self.processors.pop()} | self.warpers
        temperature = getattr(self.warpers.get(TemperatureLogitsWarper), "temperature", 1)
        self.rule = SamplingRule(
            sharpness=min(max(1 / temperature, 1e-30), 1e30),
            top_k=min(getattr(self.warpers.get(TopKLogitsWarper), "top_k", 0), 1 << 31),
            top_p=getattr(self.warpers.get(TopPLogitsWarper), "top_p", 1),
            min_p=getattr(self.warpers.get(MinPLogitsWarper), "min_p", 0),
        )

    def __call__(self, ids: Tensor, logits: Tensor | np.ndarray) -> tuple[list[int], Tensor | None]:
        """logits [batch, vocabulary] -> a token for each row, and the processed scores if they are kept"""
        is_small = self.sample and logits.shape[1] <= SMALL_VOCABULARY
        scores = None
        if self.processors or self.keep_scores or is_small:
            scores = torch.as_tensor(logits).clone()  # a processor may change or keep them
            for processor in self.processors:
                scores = processor(ids, scores)
            logits = scores
        if not self.sample:
            return _argmax(logits), scores
        self._prepare_draw(ids)
        if scores is not None and is_small:
            for best in scores.amax(-1).tolist():
                _refuse_unless_finite(best)
            scores = self.warp(scores)
            weights = scores.softmax(-1).to(self.generator.device if self.generator else scores.device)
            return torch.multinomial(weights, 1, generator=self.generator)[:, 0].tolist(), scores
        rows = logits.float().contiguous().numpy(force=True) if isinstance(logits, Tensor) else logits
        return [self.pick(row) for row in rows], self.warp(scores) if scores is not None and self.keep_scores else None

    def _prepare_draw(self, ids: Tensor) -> None:
        """If the draw for this very place was interrupted, it is made again from the same random numbers."""
        generator = self.generator or torch.default_generator
        length, state = self._last_draw
        if length == ids.shape[1]:
            generator.set_state(state)
        else:
            self._last_draw = ids.shape[1], generator.get_state()

    def warp(self, scores: Tensor) -> Tensor:
        for warper in self.warpers.values():
            scores = warper(None, scores)
        return scores

    def pick(self, scores: np.ndarray) -> int:
        uniform = torch.rand((), dtype=torch.float64, device="cpu", generator=self.generator).item()
        token = sample(self.kernels, scores, self.rule, uniform)
        if token < 0:
            _refuse_unless_finite(scores.max())
        return token


def make_warpers(
    temperature: float | None = None, top_k: int | None = None, top_p: float | None = None, min_p: float | None = None
) -> list[Any]:
    """A `top_k` of 0 or -1 is none."""
    settings = {
        TemperatureLogitsWarper: max(checked_number("temperature", temperature, math.inf) or 0, 1e-30),
        TopKLogitsWarper: max(checked_whole("top_k", top_k, least=-1) or 0, 0) or None,
        TopPLogitsWarper: checked_number("top_p", top_p, most=1),
        MinPLogitsWarper: checked_number("min_p", min_p, most=1),
    }
    return [kind(value) for kind, value in settings.items() if value is not None] if temperature else []


def make_sampler(kernels: Kernels | None, seed: int | None, repetition_penalty: float = 1, **settings: Any) -> Sampler:
    """`settings` are `make_warpers`' arguments. Without a seed it uses torch's own generator."""
    processors = [] if repetition_penalty == 1 else [RepetitionPenaltyLogitsProcessor(float(repetition_penalty))]
    warpers = make_warpers(**settings)
    seed = checked_whole("seed", seed, least=0, most=2**64 - 1)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return Sampler(processors + warpers, bool(warpers), False, kernels, generator)


def checkpoint_sampling(config: GenerationConfig) -> dict[str, Any]:
    """The settings that a model's publisher gives. They have a temperature if the model is meant to be sampled."""
    names = "temperature", "top_k", "top_p", "min_p"
    given = {name: value for name in names if (value := getattr(config, name, None)) is not None}
    if config.do_sample is False:
        given = dict(temperature=0.0)
    elif given or config.do_sample:
        given.setdefault("temperature", 1.0)
    try:
        make_warpers(*map(given.get, names))
        penalty = checked_number("repetition_penalty", config.repetition_penalty, math.inf)
    except ValueError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    return given | (dict(repetition_penalty=penalty) if penalty else {})


def refuse_nan(scores: Tensor) -> None:
    if scores.isnan().any():
        raise ValueError(NAN_LOGITS)


def _refuse_unless_finite(best: float) -> None:
    if math.isnan(best):
        raise ValueError(NAN_LOGITS)
    if math.isinf(best):
        raise ValueError(f"cannot sample: the best score is {best}, so no token is allowed or the model overflowed")


def _argmax(scores: Tensor | np.ndarray) -> list[int]:
    """Both kinds of argmax give the place of a NaN, if there is one. NumPy's is vectorised, and ten times as fast."""
    if isinstance(scores, Tensor) and scores.is_cpu and scores.dtype == torch.float32:
        scores = scores.numpy()
    tokens = scores.argmax(-1).tolist()
    for row, token in enumerate(tokens):
        if math.isnan(scores[row, token]):
            raise ValueError(NAN_LOGITS)
    return tokens
