"""The next-token loss, the router's auxiliary loss, and the hint for a model that has nothing to train."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad


def next_token_loss(logits: Tensor, labels: Tensor, count: Tensor | int | None) -> Tensor:
    if labels.shape != logits.shape[:2]:
        raise ValueError(f"labels must have the logits' shape {list(logits.shape[:2])}, not {list(labels.shape)}")
    targets = pad(labels[:, 1:].to(logits.device, torch.long), (0, 1), value=-100).flatten()  # spares copying logits
    total = cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
    return total / ((targets != -100).sum() if count is None else count)


def balancing_loss(router_logits: tuple[Tensor, ...], top_k: int, mask: Tensor | None) -> Tensor | None:
    """experts * the sum over experts of (share of tokens that chose it) * (its mean probability), layers pooled.

    None where the layers differ in their number of experts.
    """
    if len({layer.shape[1] for layer in router_logits}) != 1:
        return None
    logits = torch.stack(router_logits)  # [layer, token, expert]
    if mask is not None:
        logits = logits[:, mask[:, -(logits.shape[1] // len(mask)) :].flatten().to(logits.device, torch.bool)]
    probabilities = logits.flatten(0, 1).softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter(1, probabilities.topk(top_k).indices, 1.0)
    return probabilities.shape[1] * (chosen.mean(0) * probabilities.mean(0)).sum()


class Frozen(Tensor):
    """A result that no parameter has a gradient through. So is anything that is computed from it alone."""

    def backward(self, *args: Any, **kwargs: Any) -> None:
        if not self.requires_grad:
            raise RuntimeError(
                "no parameter of this model is trained, since the native backend freezes them. Add adapters with "
                'peft.get_peft_model, call model.requires_grad_(), or load with backend="torch"'
            )
        super().backward(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))

    def __format__(self, spec: str) -> str:
        return format(self.as_subclass(Tensor), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.as_subclass(Tensor).clone()
