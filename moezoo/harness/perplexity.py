"""A model's perplexity on a text, and how far its predictions are from another's."""

import math
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

BAND = 256  # tokens whose logits are held at a time


@torch.no_grad()
def perplexity(model: Any, ids: Tensor, context: int, reference: Any = None) -> dict[str, float]:
    """Each window of `context` tokens starts afresh, and every token but the text's first is predicted once."""
    models = [model] if reference is None else [model, reference]
    totals = torch.zeros(4, dtype=torch.float64)  # the two losses, the divergence, and the agreements
    count = len(ids) - 1
    for start in tqdm(range(0, count, context), desc="Scoring", unit=" windows", disable=not is_progress_bar_enabled()):
        window = ids[start : start + context + 1]
        states = [own.model(window[None, :-1], use_cache=False).last_hidden_state[0].split(BAND) for own in models]
        for targets, *hidden in zip(window[1:].split(BAND), *states, strict=True):
            scores = [own.lm_head(x).log_softmax(-1).cpu() for own, x in zip(models, hidden, strict=True)]
            ours, theirs = scores[0], scores[-1]
            losses = [-own.gather(1, targets[:, None]).sum() for own in (ours, theirs)]
            divergence = (theirs.exp() * (theirs - ours)).sum()
            totals += torch.stack([*losses, divergence, (ours.argmax(-1) == theirs.argmax(-1)).sum()])
    loss, reference_loss, mean_kl, agreement = (totals / count).tolist()
    facts = dict(tokens=count, context=context, perplexity=math.exp(loss))
    if reference is None:
        return facts
    compared = dict(
        reference_perplexity=math.exp(reference_loss), mean_kl=max(mean_kl, 0), top_token_agreement=agreement
    )
    return facts | compared
