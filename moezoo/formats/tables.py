"""nl4, nl3 and nl2: a code picks a level from a table. A row has a scale, which each group multiplies by a signed byte.

The levels were fitted to normally distributed weights. They are not symmetric, so a subscale's sign chooses between two
grids. They span only five bits, or in nl4 six, which lets a CPU without VNNI add their products in 16 bits.
"""

import torch
from torch import Tensor

from moezoo.formats.panels import Panels
from moezoo.formats.weights import GROUP, Blocks, register


class Table(Panels):
    scale_dtypes = (torch.bfloat16,)
    subscale_bytes = 1
    requantizable = False

    def __init__(self, levels: tuple[int, ...], foreign_error: float) -> None:
        self.levels = levels  # as in csrc/formats.h
        self.code_bits = len(levels).bit_length() - 1
        self.name = f"nl{self.code_bits}"
        self.bits = self.code_bits + 0.25
        self.foreign_error = foreign_error

    def decode(self, blocks: Blocks) -> Tensor:
        scales = blocks.scales * blocks.subscales.view(torch.int8).repeat_interleave(GROUP, -1)
        return scales.new_tensor(self.levels)[blocks.codes.int()] * scales


register(Table((-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 9, 12, 16, 21, 27), foreign_error=0.3))
register(Table((-15, -9, -5, -2, 1, 4, 8, 13), foreign_error=0.45))
register(Table((-16, -6, 2, 11), foreign_error=0.75))
