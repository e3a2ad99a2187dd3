"""int8: a byte for each weight, and a scale for each group of a row's inputs. Our own quantiser is symmetric."""

import torch
from torch import Tensor

from moezoo.formats.panels import Integers
from moezoo.formats.weights import Quantizer, Weight, register


class Int8(Integers, Quantizer):
    name = "int8"
    bits = 8.5
    code_bits = 8
    foreign_error = 0.03

    def quantize_groups(self, groups: Tensor) -> tuple[Tensor, ...]:
        # bfloat16 has float32's range. Its rounding moves the largest code by under 0.5, so nothing is clipped.
        scales = (groups.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16()
        codes = (groups / scales.float()[..., None]).round_().add_(128)
        return codes.to(torch.uint8), scales

    def could_be_ours(self, weight: Weight) -> bool:
        return super().could_be_ours(weight) and weight.zeros is None


register(Int8())
