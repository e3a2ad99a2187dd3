"""mxfp4: E2M1 codes, with a power of two (E8M0) for each 32 inputs of a row."""

import torch
from torch import Tensor

from moezoo.formats.panels import Panels
from moezoo.formats.weights import GROUP, Blocks, Codes, pad_to, register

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

    def encode(self, values: Tensor, block: tuple[int, int]) -> Codes:
        groups = pad_to(values, 1, GROUP).unflatten(1, (-1, GROUP))
        exponents = (groups.abs().amax(-1) / 6).log2().ceil().clamp(-125, 127)
        levels = torch.tensor(FP4_VALUES[:8])
        codes = torch.bucketize(groups.abs() / exponents.exp2()[..., None], (levels[1:] + levels[:-1]) / 2)
        signed = (codes + 8 * (groups < 0)).to(torch.uint8).flatten(1)[:, : values.shape[1]]
        return Codes(self.name, signed, (exponents + 127).to(torch.uint8))


register(Mxfp4())
