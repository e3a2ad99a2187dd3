"""The second moments of each matrix's inputs, gathered by hooks while a layer runs."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moezoo.errors import CheckpointError
from moezoo.formats.feedback import Feedback
from moezoo.formats.weights import Weight
from moezoo.layers.linear import Linear
from moezoo.layers.mlp import Experts

# Of a typical input's second moment, added to each input's, since other texts have other inputs. On a text of another
# kind, Granite's experts then err 3 to 20% less than with 0.05.
DAMPING = 0.5
LEAST_DAMPING = 0.02  # of the mean one
PRIOR_TOKENS = 0.5  # for each input of an expert: how many tokens its layer's statistics count as, beside its own


class Moments(NamedTuple):
    feedback: Feedback
    energy: float  # the trace
    is_seldom: bool  # whether the matrix got fewer tokens than it has inputs
    correction: Tensor | None = None  # C, if the inputs will err: on those, W + W C gives most nearly what W should


class Statistics:
    """An expert's moments would take more memory than its weights, so its layer's inputs are kept instead."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.owners = {own: mlp for mlp in root.modules() if isinstance(mlp, Experts) for own in mlp.children()}
        self._sums: dict[nn.Module, Tensor] = {}  # of x'x
        self._tokens = defaultdict[nn.Module, int](int)
        self._routed = defaultdict[nn.Module, list[tuple[Tensor, Tensor, Tensor]]](list)  # x, ids and weights
        self._last = torch.empty(0), torch.empty(0)  # an input and its x'x, which several matrices may share

    @contextmanager
    def gathering(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self.root.modules():
                is_dense = isinstance(module, Linear) and module.quantizable and len(module.shape) == 2
                if is_dense or isinstance(module, Experts):
                    hooks.enter_context(module.register_forward_pre_hook(self.note))
            yield

    def note(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        x = arguments[0]
        if x is not self._last[0]:
            rows = x.reshape(-1, x.shape[-1])
            self._last = x, rows.T @ rows
        self._sums[module] = self._sums.get(module, 0) + self._last[1]
        self._tokens[module] += x.numel() // x.shape[-1]
        if isinstance(module, Experts):
            self._routed[module].append(arguments)

    def busiest(self, matrix: nn.Module) -> int:
        """The expert of a stack that got the most tokens."""
        routed = self._routed.get(self.owners.get(matrix, matrix))
        return int(torch.cat([ids for _, ids, _ in routed]).flatten().bincount().argmax()) if routed else 0

    def inputs_of(self, matrix: nn.Module) -> nn.Module:
        """The same for matrices that have the same inputs."""
        experts = self.owners.get(matrix)
        return experts.up_proj if experts and matrix is experts.gate_proj else matrix

    def before(self, matrix: nn.Module) -> list[nn.Module]:
        """For an expert's down projection, the matrices that make its inputs."""
        experts = self.owners.get(matrix)
        if not experts or matrix is not experts.down_proj:
            return []
        return [own for own in (experts.gate_proj, experts.up_proj) if own]

    def moments(
        self, matrix: nn.Module, expert: int | None, rounded: Mapping[nn.Module, Weight] = {}
    ) -> Moments | None:
        """Per token, or None if the text never reached it or its layer. `rounded` replaces matrices `before` it."""
        experts = self.owners.get(matrix)
        source = experts or matrix
        if not self._tokens.get(source):
            return None
        mean, tokens = self._sums[source] / self._tokens[source], self._tokens[source]
        misses = None
        if experts and expert is not None:
            x, weights = self._tokens_of(experts, expert)
            shares = (weights.abs() / weights.abs().mean().clamp(min=1e-30)).sqrt()[:, None]
            right = None  # the inputs as they would be with no rounding
            if before := self.before(matrix):
                if not len(x):
                    return None
                halves = {own: own(x, expert) for own in before}
                inner = experts.activation(*halves.values())
                if rounded and len(x) >= inner.shape[1]:
                    halves |= {own: _product(own, weight, x, expert) for own, weight in rounded.items()}
                    right, inner = inner, experts.activation(*halves.values())
                # These inputs are the expert's own, so its layer says only how large they are.
                x, mean = inner, torch.eye(inner.shape[1]) * inner.square().mean()
            x = x * shares
            tokens, prior = len(x), PRIOR_TOKENS * len(mean)
            mean = torch.addmm(mean, x.T, x, beta=prior) / (tokens + prior)
            misses = None if right is None else x.T @ (right * shares - x) / (tokens + prior)
        energy = float(mean.trace())
        if not energy < torch.inf:
            raise CheckpointError("the model overflows on the calibration text; `moezoo verify` finds the layer")
        if not energy:
            return None
        # A few inputs may be thousands of times the rest. The second term keeps the factorisation stable beside them.
        mean.diagonal().add_(DAMPING * mean.diagonal().median() + LEAST_DAMPING * energy / len(mean))
        correction = None if misses is None else torch.cholesky_solve(misses, torch.linalg.cholesky(mean)).T
        return Moments(Feedback.of(mean), float(mean.trace()), tokens < len(mean), correction)

    def _tokens_of(self, experts: Experts, expert: int) -> tuple[Tensor, Tensor]:
        """Those that were routed to it, and the weights that its outputs had."""
        chosen = [(x[(ids == expert).nonzero()[:, 0]], own[ids == expert]) for x, ids, own in self._routed[experts]]
        return torch.cat([x for x, _ in chosen]), torch.cat([weights for _, weights in chosen])


def _product(matrix: Any, weight: Weight, x: Tensor, expert: int) -> Tensor:
    """What one matrix of a stack would give with another weight."""
    return nn.functional.linear(x, weight.dequantize(), None if matrix.bias is None else matrix.bias[expert].float())
