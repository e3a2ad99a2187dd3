"""From a router's logits to each token's experts and their weights."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from moezoo.ops.dispatch import Kernels, Op, array


class Rule(NamedTuple):
    """`layers.Router` explains these."""

    top_k: int
    sigmoid: bool
    normalize: bool
    scale: float
    groups: int
    top_groups: int


@Op
def route(
    logits: Tensor, selection_bias: Tensor | None, rule: Rule, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """logits [token, expert] -> ids and weights [token, top_k]"""
    scores = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    ranks = scores if selection_bias is None else scores + selection_bias
    if rule.top_groups < rule.groups:  # a group is worth its two best experts
        grouped = rearrange(ranks, "token (group expert) -> token group expert", group=rule.groups)
        losers = _best_first(grouped.topk(2).values.sum(-1))[:, rule.top_groups :]
        ranks = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
    ids = _best_first(ranks)[:, : rule.top_k]
    weights = scores.gather(-1, ids)
    if rule.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    weights = weights * rule.scale
    return ids, weights if expert_scales is None else weights * expert_scales[ids]


@route.native
def _(
    kernels: Kernels, logits: Tensor, selection_bias: Tensor | None, rule: Rule, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    ids, weights = kernels.ops.route(array(logits), array(selection_bias), *rule, array(expert_scales))
    return torch.from_numpy(ids), torch.from_numpy(weights)


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)  # ties go to the lower index, as in the kernel
