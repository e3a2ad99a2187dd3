"""The logits processors of a spec: log-probabilities, penalties and biases, and the grammar's mask."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from moezoo.engine.sampling import Sampler, make_warpers, refuse_nan
from moezoo.ops.dispatch import Kernels
from moezoo.server.matchers import Matchers
from moezoo.server.spec import Scored, SequenceSpec
from moezoo.text.budget import ThinkingBudget
from moezoo.text.template import Template

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class LogitsProcessors:
    """Its `sampler` chooses a token, and then `chosen` must be told of it."""

    def __init__(
        self, spec: SequenceSpec, matchers: Matchers, kernels: Kernels | None, template: Template | None
    ) -> None:
        self.spec = spec
        self.counts = Counter[int]()  # of the new tokens
        self.matcher = matchers.compiled(spec.grammar).deep_copy() if spec.grammar else None
        self._logits = torch.empty(0, 0)
        steps = [
            (spec.logprobs is not None, self._note),  # first: the scores are the model's own
            (spec.repetition_penalty != 1, RepetitionPenaltyLogitsProcessor(float(spec.repetition_penalty))),
            (bool(spec.presence_penalty or spec.frequency_penalty), self._penalise),
            (bool(spec.logit_bias), self._bias),
            (self.matcher is not None, self._mask),
        ]
        warpers = make_warpers(spec.temperature, spec.top_k, spec.top_p, spec.min_p)
        processors = [step for is_used, step in steps if is_used]
        processors += [ThinkingBudget(template, spec.thinking)] if template and spec.thinking else []
        self.sampler = Sampler(
            processors + warpers, spec.temperature > 0, False, kernels, torch.Generator().manual_seed(spec.seed)
        )

    def chosen(self, token: int) -> Scored | None:
        self.counts[token] += 1
        if self.matcher and not self.matcher.consume_token(token):
            raise self._grammar_error()
        if self.spec.logprobs is None:
            return None
        return scored(self._logits, torch.tensor([token]), self.spec.logprobs)[0]

    def _note(self, _: Tensor, scores: Tensor) -> Tensor:
        self._logits = scores  # no later step changes them in place
        return scores

    def _penalise(self, _: Tensor, scores: Tensor) -> Tensor:
        spec = self.spec
        penalties = [spec.presence_penalty + spec.frequency_penalty * count for count in self.counts.values()]
        return _added(scores, list(self.counts), [-penalty for penalty in penalties])

    def _bias(self, _: Tensor, scores: Tensor) -> Tensor:
        tokens, biases = zip(*self.spec.logit_bias, strict=True)
        return _added(scores, list(tokens), list(biases))

    def _mask(self, _: Tensor, scores: Tensor) -> Tensor:
        assert self.matcher
        allowed = np.frombuffer(self.matcher.compute_logit_bias(), np.uint8)[: scores.shape[1]]
        if self.matcher.is_error():
            raise self._grammar_error()
        return torch.from_numpy(np.where(allowed, scores.numpy(force=True), -np.inf)).to(scores.device)

    def _grammar_error(self) -> ValueError:
        assert self.matcher
        return ValueError(f"the schema could not be followed: {self.matcher.get_error().splitlines()[0][:300]}")


def scored(logits: Tensor, tokens: Tensor, top: int) -> list[Scored]:
    """logits [token, vocabulary]; tokens [token]"""
    logprobs = logits.float().log_softmax(-1).clamp(min=LEAST_LOGPROB)
    refuse_nan(logprobs)
    own = logprobs.gather(1, tokens[:, None].to(logits.device))[:, 0]
    best = logprobs.topk(min(top, logprobs.shape[1]))
    rows = zip(tokens.tolist(), own.tolist(), best.indices.tolist(), best.values.tolist(), strict=True)
    return [Scored(token, logprob, list(zip(ids, values, strict=True))) for token, logprob, ids, values in rows]


def _added(scores: Tensor, tokens: list[int], amounts: list[float]) -> Tensor:
    return scores.index_add(1, scores.new_tensor(tokens, dtype=torch.long), scores.new_tensor([amounts]))
