"""From a router's logits to each token's experts and their weights."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import softplus

from moezoo.ops.dispatch import Kernels, Op, array


class Rule(NamedTuple):
    """`layers.Router` explains these."""

    top_k: int
    sigmoid: bool
    normalize: bool
    scale: float
    groups: int
    top_groups: int
    sqrt_softplus: bool = False


@Op
def route(
    logits: Tensor, selection_bias: Tensor | None, rule: Rule, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """logits [token, expert] -> ids and weights [token, top_k]"""
    scores = _scores(logits, rule)
    ranks = scores if selection_bias is None else scores + selection_bias
    if rule.top_groups < rule.groups:  # a group is worth its two best experts
        grouped = rearrange(ranks, "token (group expert) -> token group expert", group=rule.groups)
        losers = _best_first(grouped.topk(2).values.sum(-1))[:, rule.top_groups :]
        ranks = grouped.scatter(1, losers[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
    ids = _best_first(ranks)[:, : rule.top_k]
    weights = _weights(scores, ids, rule)
    return ids, weights if expert_scales is None else weights * expert_scales[ids]


@route.native
def _(
    kernels: Kernels, logits: Tensor, selection_bias: Tensor | None, rule: Rule, expert_scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    ids, weights = kernels.ops.route(array(logits), array(selection_bias), *rule, array(expert_scales))
    return torch.from_numpy(ids), torch.from_numpy(weights)


@Op
def route_by_table(logits: Tensor, table: Tensor, token_ids: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    """The same, but each token's experts are the row of table [vocabulary, top_k] that token_ids [token] names."""
    ids = table[token_ids]
    if not torch.compiler.is_compiling() and ids.is_cpu and ((ids < 0) | (ids >= logits.shape[-1])).any():
        raise ValueError("the router chose an expert id that the layer does not have")
    return ids, _weights(_scores(logits, rule), ids, rule)


@route_by_table.native
def _(kernels: Kernels, logits: Tensor, table: Tensor, token_ids: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    ids, weights = kernels.ops.route(array(logits), None, *rule, None, array(table), array(token_ids.long()))
    return torch.from_numpy(ids), torch.from_numpy(weights)


def _scores(logits: Tensor, rule: Rule) -> Tensor:
    if rule.sqrt_softplus:
        return softplus(logits).sqrt()
    return logits.sigmoid() if rule.sigmoid else logits.softmax(-1)


def _weights(scores: Tensor, ids: Tensor, rule: Rule) -> Tensor:
    weights = scores.gather(-1, ids)
    if rule.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return weights * rule.scale


def _best_first(values: Tensor) -> Tensor:
    return values.argsort(dim=-1, descending=True, stable=True)  # ties go to the lower index, as in the kernel
