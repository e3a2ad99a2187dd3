"""iq4_nl and iq4_xs: a code picks one of 16 levels, which lie closer together near zero."""

import torch
from torch import Tensor

from moezoo.formats.panels import Panels
from moezoo.formats.weights import GROUP, Blocks, register

LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class Nonlinear(Panels):
    name = "iq4_nl"
    bits = 4.5
    code_bits = 4
    scale_dtypes = (torch.float16,)
    requantizable = False
    foreign_error = 0.3

    def decode(self, blocks: Blocks) -> Tensor:
        return blocks.scales.new_tensor(LEVELS)[blocks.codes.int()] * blocks.scales


class NonlinearInBlocks(Nonlinear):
    """Each group has a signed subscale."""

    name = "iq4_xs"
    bits = 4.3125
    subscale_bytes = 1

    def decode(self, blocks: Blocks) -> Tensor:
        return super().decode(blocks) * blocks.subscales.view(torch.int8).repeat_interleave(GROUP, -1)


register(Nonlinear())
register(NonlinearInBlocks())
