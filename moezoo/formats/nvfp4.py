"""nvfp4: E2M1 codes, with an FP8 (E4M3) subscale for each 16 inputs, and a float32 scale for the row."""

import torch
from torch import Tensor

from moezoo.formats.mxfp4 import FP4_VALUES
from moezoo.formats.panels import Panels
from moezoo.formats.weights import Blocks, register


class Nvfp4(Panels):
    name = "nvfp4"
    bits = 4.5
    code_bits = 4
    scale_dtypes = (torch.float32,)
    subscale_bytes = 2
    requantizable = False
    foreign_error = 0.3

    def decode(self, blocks: Blocks) -> Tensor:
        scales = blocks.scales * blocks.subscales.view(torch.float8_e4m3fn).to(blocks.scales.dtype)
        return scales.new_tensor(FP4_VALUES)[blocks.codes.int()] * scales.repeat_interleave(16, -1)


register(Nvfp4())
