"""affine8, affine5 and affine4: code * scale - minimum, with two floats for each block. MLX, Q5_1 and Q4_1 are such."""

from torch import Tensor

from moezoo.formats.floats import FLOAT_FORMATS
from moezoo.formats.panels import Panels
from moezoo.formats.weights import Blocks, register


class Affine(Panels):
    scale_dtypes = tuple(FLOAT_FORMATS.values())
    has_mins = True

    def __init__(self, code_bits: int, foreign_error: float) -> None:
        self.name = f"affine{code_bits}"
        self.bits = code_bits + 1
        self.code_bits = code_bits
        self.requantizable = code_bits == 8
        self.foreign_error = foreign_error

    def decode(self, blocks: Blocks) -> Tensor:
        return blocks.codes * blocks.scales - blocks.mins


register(Affine(8, foreign_error=0.03))
register(Affine(5, foreign_error=0.15))
register(Affine(4, foreign_error=0.3))
