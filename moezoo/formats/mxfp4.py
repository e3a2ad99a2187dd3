"""mxfp4: E2M1 codes, with a power of two (E8M0) for each 32 inputs of a row."""

import torch
from torch import Tensor

from moezoo.formats.panels import Panels
from moezoo.formats.weights import Blocks, register

FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


class Mxfp4(Panels):
    name = "mxfp4"
    bits = 4.25
    code_bits = 4
    scale_dtypes = (torch.uint8,)
    requantizable = False
    foreign_error = 0.3

    def decode(self, blocks: Blocks) -> Tensor:
        return blocks.scales.new_tensor(FP4_VALUES)[blocks.codes.int()] * torch.exp2(blocks.scales - 127)


register(Mxfp4())
