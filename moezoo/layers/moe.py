"""A mixture of experts: a router, the experts that it chooses, and perhaps shared ones that always run."""

import torch
from einops import rearrange
from torch import Tensor, nn
from torch.nn.functional import linear

from moezoo.layers.linear import Matrix


class Router(Matrix):
    """Always float32: the scores of rival experts are often closer than bfloat16 can tell."""

    selection_bias: Tensor | None

    def __init__(
        self,
        width: int,
        experts: int,
        top_k: int,
        *,
        sigmoid: bool = False,  # otherwise a softmax
        bias: bool = False,
        selection_bias: bool = False,  # moves the choice of experts, but not their weights
        groups: int = 1,
        top_groups: int = 1,
        normalize: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__(experts, width, bias=bias, quantizable=False)
        if experts % groups or top_groups > groups or (top_groups < groups and experts < 2 * groups):
            raise ValueError(f"a router cannot keep {top_groups} of {groups} groups of {experts} experts")
        if top_k > experts // groups * top_groups:
            raise ValueError(f"a router cannot choose {top_k} of {experts // groups * top_groups} experts")
        self.register_buffer("selection_bias", torch.zeros(experts, dtype=torch.float32) if selection_bias else None)
        self.top_k, self.sigmoid, self.normalize, self.scale = top_k, sigmoid, normalize, scale
        self.groups, self.top_groups = groups, top_groups

    @property
    def rule(self) -> tuple:
        return self.top_k, self.sigmoid, self.normalize, self.scale, self.groups, self.top_groups

    def logits(self, x: Tensor) -> Tensor:
        """x [token, width] -> [token, expert]"""
        if kernels := self.native(x):
            return kernels.linear(x, self.handle())
        return linear(x, self.weight, self.bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x [token, width] -> ids and weights [token, top_k]"""
        if kernels := self.native(x):
            return kernels.route(x, self.handle(), self.selection_bias, self.rule)
        logits = self.logits(x)
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        ranks = scores if self.selection_bias is None else scores + self.selection_bias
        if self.top_groups < self.groups:  # a group is worth its two best experts
            grouped = rearrange(ranks, "token (group expert) -> token group expert", group=self.groups)
            losers = _best_first(grouped.topk(2).values.sum(-1))[:, self.top_groups :]
            ranks = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
        ids = _best_first(ranks)[:, : self.top_k]
        weights = scores.gather(-1, ids)
        if self.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return ids, weights * self.scale

    def extra_repr(self) -> str:
        return f"top {self.top_k} of {self.shape[0]}, {'sigmoid' if self.sigmoid else 'softmax'}"


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)  # ties go to the lower index, as in the kernel


class MoE(nn.Module):
    only_connects = True

    def __init__(self, router: nn.Module, experts: nn.Module, shared_experts: nn.Module | None = None) -> None:
        super().__init__()
        self.router, self.experts, self.shared_experts = router, experts, shared_experts

    def forward(self, x: Tensor) -> Tensor:
        """x [..., width] -> the same"""
        tokens = x.reshape(-1, x.shape[-1])
        out = self.experts(tokens, *self.router(tokens)).reshape(x.shape)
        return out if self.shared_experts is None else out + self.shared_experts(x)
