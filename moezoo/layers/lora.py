"""PEFT's LoRA layer around one of our matrices: also for a stack of experts, quantised weights and replayed decode.

A stack tells PEFT that it has `count` times its inputs and outputs. So A is [rank, expert x in] and B is
[expert x out, rank], and each expert has its own share of both.
"""

from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from moezoo import ops
from moezoo.formats import Weight
from moezoo.layers.base import Layer, scaled
from moezoo.layers.linear import Linear, Matrix
from moezoo.ops.latent_attention import LowRank


def adopt(module: nn.Module) -> None:
    """PEFT has no register of layers beyond each config's own, so its layer becomes ours as it joins a model."""
    base = getattr(module, "base_layer", None)
    if type(module) is lora.Linear and isinstance(base, Linear):
        module.__class__ = Adapted
        assert isinstance(module, Adapted)
        for name in list(module.lora_A):
            module.take_factors(name)
    elif isinstance(base, Matrix) and len(base.shape) == 3:
        raise ValueError("of PEFT's methods only LoRA adapts routed experts, and through target_modules")


class Adapted(lora.Linear, Layer):
    base_layer: Linear
    lora_A: Any  # {adapter: Linear}
    lora_B: Any
    is_adapter = True

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base_layer.shape

    def update_layer(self, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        super().update_layer(adapter_name, *args, **kwargs)
        self.take_factors(adapter_name)

    def take_factors(self, name: str) -> None:
        """As our own layers, with the same parameters, they run on the kernels."""
        if len(self.shape) == 3 and name in self.lora_variant:
            raise ValueError(
                "routed experts take plain LoRA, not DoRA or another variant; leave them out of target_modules"
            )
        for factors in (self.lora_A, self.lora_B):
            theirs = factors[name]
            with torch.device("meta"):
                factors[name] = Linear(theirs.in_features, theirs.out_features, quantizable=False)
            factors[name].store(Weight.of(theirs.weight))
            factors[name].bias = theirs.bias
        a = self.lora_A[name].weight
        # PEFT's default start is bounded by the inputs of all the experts together.
        if len(self.shape) == 3 and not a.is_meta and a.abs().max() <= 1.001 * a.shape[1] ** -0.5:
            a.detach().mul_(self.shape[0] ** 0.5)

    def in_use(self) -> Iterator[str]:
        if self.disable_adapters and self.merged:
            self.unmerge()
        if not (self.disable_adapters or self.merged):
            yield from (name for name in self.active_adapters if name in self.lora_A)

    def scale_of(self, name: str) -> float:
        return self.scaling[name] * getattr(self.base_layer, "scale", 1)  # the head scales its input

    def stacks(self, name: str) -> tuple[Tensor, Tensor, Tensor | None]:
        """A [expert, rank, in], B [expert, out, rank], and B's bias [expert, out]"""
        count = self.shape[0]
        a, b = self.lora_A[name], self.lora_B[name]
        bias = None if b.bias is None else b.bias.view(count, -1)
        return a.weight.unflatten(1, (count, -1)).transpose(0, 1), b.weight.unflatten(0, (count, -1)), bias

    def forward(self, x: Tensor, index: int | None = None, **others: Any) -> Tensor:
        """x [..., in] -> [..., out]. `index` picks the matrix of a stack."""
        if index is None and (others or self.lora_variant):
            return super().forward(x, **others)
        if others:
            raise ValueError(f"adapted experts cannot take {', '.join(others)}")
        names = list(self.in_use())
        out = self.base_layer(x) if index is None else self.base_layer(x, index)
        for name in names:
            given = self.lora_dropout[name](x)
            if index is None:
                update = self.lora_B[name](self.lora_A[name](given))
            else:
                a, b, bias = self.stacks(name)
                update = given @ a[index].T @ b[index].T + (0 if bias is None else bias[index])
            out = out + scaled(update, self.scale_of(name))
        return out

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        """As `Linear.routed`."""
        names = list(self.in_use())
        out = self.base_layer.routed(x, ids)
        for name in names:
            a, b, bias = self.stacks(name)
            low = scaled(ops.routed_linear(self.lora_dropout[name](x), ids, Weight.of(a)), self.scaling[name])
            out = out + ops.routed_linear(low, ids, Weight.of(b), bias if bias is None else bias * self.scaling[name])
        return out

    def low_ranks(self) -> list[LowRank] | None:
        """What it adds to the base matrix; None if it does more than that."""
        names = list(self.in_use())
        if self.training or self.lora_variant or any(self.lora_bias[name] for name in names):
            return None
        return [LowRank(self.lora_A[name], self.lora_B[name], self.scaling[name]) for name in names]

    def get_delta_weight(self, adapter: str) -> Tensor:
        if len(self.shape) == 2:
            return super().get_delta_weight(adapter)
        a, b, _ = self.stacks(adapter)
        return b @ a * self.scaling[adapter]

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        if self.lora_variant:
            super().merge(safe_merge, adapter_names)
        elif names := check_adapters_to_merge(self, adapter_names):
            self.add_to_base([name for name in names if name in self.lora_A], 1)
        self.merged_adapters = list(self.merged_adapters)  # a new list, which a capture notices

    def unmerge(self) -> None:
        if self.lora_variant:
            super().unmerge()
        else:
            self.add_to_base(self.merged_adapters, -1)
        self.merged_adapters = []

    def add_to_base(self, names: list[str], sign: int) -> None:
        base = self.base_layer
        if not names:
            return
        if base.bias is None and any(self.lora_bias[name] for name in names):
            raise ValueError("an adapter with lora_bias cannot be merged into a layer that has no bias")
        with torch.no_grad():
            values = base.dequantize() + sign * sum(map(self.get_delta_weight, names))
        if not values.isfinite().all():
            raise ValueError(f"merging {', '.join(names)} would give a weight that is not finite")
        base.assign(values)
        for name in names:
            if base.bias is not None and self.lora_bias[name]:
                update = self.lora_B[name].bias.detach().view_as(base.bias)
                base.bias.detach().add_(update, alpha=sign * self.scaling[name])
        self.merged_adapters = [*self.merged_adapters, *names]
