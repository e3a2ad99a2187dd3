"""PEFT's LoRA layer around one of our matrices: also for a stack of experts, quantised weights and replayed decode.

A stack tells PEFT that it has `count` times its inputs and outputs. So A is [rank, expert x in] and B is
[expert x out, rank], and each expert has its own share of both.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from moezoo import ops
from moezoo.formats import FLOAT_FORMATS, Weight
from moezoo.formats.editing import with_update
from moezoo.formats.quantize import NotFinite
from moezoo.layers.base import Layer, scaled
from moezoo.layers.linear import Linear, Matrix
from moezoo.ops.latent_attention import LowRank
from moezoo.ops.marks import computes


def adopt(module: nn.Module) -> None:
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
    unmerged: tuple[Weight, bool] | None = None  # the base's weight and `is_widened`, where a merge widened it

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

    @computes("lora")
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

    def update_of(self, names: list[str], index: int) -> Tensor:
        """What these adapters add to one matrix: [out, in]"""
        if len(self.shape) == 2:
            return torch.stack([self.get_delta_weight(name) for name in names]).sum(0)
        stacks = {name: self.stacks(name) for name in names}
        return torch.stack([b[index] @ a[index] * self.scaling[name] for name, (a, b, _) in stacks.items()]).sum(0)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base = self.base_layer
        names = [name for name in check_adapters_to_merge(self, adapter_names) if name in self.lora_A]
        if not names:
            return
        if base.bias is None and any(self.lora_bias[name] for name in names):
            raise ValueError("an adapter with lora_bias cannot be merged into a layer that has no bias")
        old, earlier = base.stored, list(self.merged_adapters)
        if self.lora_variant:
            self.add_to_base(self.by_peft(lambda: lora.Linear.merge(self, safe_merge, names)))
        else:
            self.add_to_base(lambda index: self.update_of(names, index))
            self.add_biases(names, 1)
        if self.unmerged is None and (old.format not in FLOAT_FORMATS or base.format != old.format):
            self.unmerged = None if earlier else (old, base.is_widened)
        base.is_widened |= old.format not in FLOAT_FORMATS and base.raw is not old.data
        base.is_edited |= base.is_merged and not earlier  # by an adapter that has been unloaded
        base.is_merged = True
        self.merged_adapters = [*earlier, *names]  # a new list, which a capture notices

    def unmerge(self) -> None:
        names = list(self.merged_adapters)
        if not names:
            return
        if self.lora_variant:
            update_of = self.by_peft(lambda: lora.Linear.unmerge(self))
        else:
            update_of = lambda index: -self.update_of(names, index)  # noqa: E731
            self.add_biases(names, -1)
        if self.unmerged:
            self.replace_base(self.unmerged[0])
            self.base_layer.is_widened = self.unmerged[1]
        else:
            self.add_to_base(update_of)
        self.base_layer.is_merged = False
        self.unmerged = None
        self.merged_adapters = []

    def by_peft(self, change: Callable[[], None]) -> Callable[[int], Tensor]:
        """The update that PEFT's own code makes for a variant such as DoRA. It works on a float32 copy."""
        old, before = self.base_layer.stored, self.base_layer.dequantize()
        self.replace_base(Weight.of(before.clone()))
        try:
            with torch.no_grad():
                change()
            update = self.base_layer.dequantize() - before
        finally:
            self.replace_base(old)
        return lambda _: update

    def add_to_base(self, update_of: Callable[[int], Tensor]) -> None:
        """The sum is a new tensor, so embeddings that were tied to an adapted head keep their values."""
        try:
            with torch.no_grad():
                self.replace_base(with_update(self.base_layer.stored, update_of))
        except (NotFinite, OverflowError) as error:
            raise ValueError(f"a merged weight cannot be stored: {error}") from None

    def replace_base(self, weight: Weight) -> None:
        is_trained = self.base_layer.raw.requires_grad
        self.base_layer.store(weight)
        if weight.format in FLOAT_FORMATS:
            self.base_layer.raw.requires_grad_(is_trained)

    def add_biases(self, names: list[str], sign: int) -> None:
        bias = self.base_layer.bias
        for name in names:
            if bias is not None and self.lora_bias[name]:
                bias.detach().add_(self.lora_B[name].bias.detach().view_as(bias), alpha=sign * self.scaling[name])
