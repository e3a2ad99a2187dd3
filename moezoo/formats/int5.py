"""int5: int4's lines for each group, then a line of fifth bits, where a byte has those of inputs i, i + 4, i + 8..."""

import torch
from einops import rearrange
from torch import Tensor

from moezoo.formats.panels import Narrow, join_nibbles, split_nibbles
from moezoo.formats.weights import GROUP, register

QUADS = GROUP // 4
LOWEST_BITS = 0x01010101  # of a word's four bytes


class Int5(Narrow):
    name = "int5"
    bits = 5.75
    code_bits = 5
    zero_steps = 4
    foreign_error = 0.15

    def to_words(self, codes: Tensor) -> Tensor:
        nibbles = rearrange(join_nibbles(codes & 15), "row (group line) -> row group line", line=4)
        fifths = rearrange((codes >> 4).view(torch.int32), "row (group quad) -> row group quad", quad=QUADS)
        joined = (fifths << _shifts(codes)).sum(-1, keepdim=True).int()
        return torch.cat([nibbles, joined], -1).flatten(1)

    def from_words(self, words: Tensor) -> Tensor:
        nibbles, joined = rearrange(words, "row (group line) -> row group line", line=5).split([4, 1], -1)
        fifths = (joined >> _shifts(words) & LOWEST_BITS).flatten(1).view(torch.uint8)
        return split_nibbles(nibbles.flatten(1)) | fifths << 4


def _shifts(beside: Tensor) -> Tensor:
    return torch.arange(QUADS, dtype=torch.int32, device=beside.device)


register(Int5())
