"""int4: half a byte for each weight, and a scale and a zero point for each group of a row's inputs."""

import torch
from torch import Tensor

from moezoo.formats.panels import Integers
from moezoo.formats.weights import Quantizer, Weight, register

OVERHANG = 0.2  # of a step, at each end: the least squared error on Granite's weights


class Int4(Integers, Quantizer):
    name = "int4"
    bits = 4.75
    code_bits = 4
    zero_steps = 8  # zeros between the codes fit the data better
    requantizable = False
    outside_feed_forward = "int8"
    foreign_error = 0.3

    def quantize_groups(self, groups: Tensor) -> tuple[Tensor, ...]:
        """Sixteen levels across the group's range, drawn in a little: the two extremes lose less than the rest gain.

        There is no sum here, so every CPU and thread count gives the same codes.
        """
        low = groups.amin(-1).clamp(max=0)
        high = groups.amax(-1).clamp(min=0)
        scales = ((high - low) / (15 + 2 * OVERHANG)).clamp(min=1e-30).bfloat16()
        steps = self.zero_steps
        zeros = ((7.5 - (high + low) / 2 / scales.float()) * steps).round().clamp(0, 15 * steps)
        codes = (groups / scales.float()[..., None]).add_(zeros[..., None] / steps).round_().clamp_(0, 15)
        return codes.to(torch.uint8), scales, zeros.to(torch.uint8)

    def could_be_ours(self, weight: Weight) -> bool:
        """Only our quantiser puts zero points between the codes."""
        zeros = weight.zeros
        return super().could_be_ours(weight) and zeros is not None and bool((zeros % self.zero_steps).any())


register(Int4())
