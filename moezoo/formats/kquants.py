"""q6_k to q2_k: a block has a float16 scale, which each 16 or 32 of its inputs multiply by a small integer."""

import torch
from torch import Tensor

from moezoo.formats.panels import Panels
from moezoo.formats.weights import Blocks, register


class KQuant(Panels):
    scale_dtypes = (torch.float16,)
    subscale_bytes = 2
    requantizable = False

    def __init__(self, code_bits: int, foreign_error: float) -> None:
        self.name = f"q{code_bits}_k"
        self.bits = code_bits + (0.625 if self.has_mins else 0.5625)
        self.code_bits = code_bits
        self.foreign_error = foreign_error


class Symmetric(KQuant):
    """A signed byte for each 16 inputs, whose zero is the middle code."""

    def decode(self, blocks: Blocks) -> Tensor:
        scales = blocks.scales * blocks.subscales.view(torch.int8)
        return (blocks.codes.to(scales.dtype) - (1 << (self.code_bits - 1))) * scales.repeat_interleave(16, -1)


class WithMinimums(KQuant):
    """A multiple of the scale and one of the minimum: bytes for each 32 inputs, or in q2_k nibbles for each 16."""

    has_mins = True

    def decode(self, blocks: Blocks) -> Tensor:
        pairs = blocks.subscales
        scales, mins = (pairs & 15, pairs >> 4) if self.code_bits == 2 else (pairs[..., 0::2], pairs[..., 1::2])
        spans = blocks.codes.unflatten(-1, (scales.shape[-1], -1))
        return (spans * (blocks.scales * scales)[..., None] - (blocks.mins * mins)[..., None]).flatten(-2)


register(Symmetric(6, foreign_error=0.08))
register(WithMinimums(5, foreign_error=0.15))
register(WithMinimums(4, foreign_error=0.3))
register(Symmetric(3, foreign_error=0.45))
register(WithMinimums(2, foreign_error=0.6))
