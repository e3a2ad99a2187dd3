"""A cache's vectors in 8 bits: each 32 signed bytes, or the last few, follow the bfloat16 scale that they share."""

from math import ceil

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from moezoo.formats import GROUP

SCALE_BYTES = 2
BLOCK_BYTES = SCALE_BYTES + GROUP


def row_bytes(width: int) -> int:
    return width + SCALE_BYTES * ceil(width / GROUP)


def to_blocks(x: Tensor) -> Tensor:
    """float32 [..., width] -> int8 [..., row_bytes(width)]"""
    groups = rearrange(pad(x, (0, -x.shape[-1] % GROUP)), "... (group i) -> ... group i", i=GROUP)
    scales = (groups.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30).bfloat16()
    codes = (groups / scales).round().to(torch.int8)
    return torch.cat([scales.view(torch.int8), codes], -1).flatten(-2)[..., : row_bytes(x.shape[-1])]


def from_blocks(rows: Tensor) -> Tensor:
    blocks = rearrange(pad(rows, (0, -rows.shape[-1] % BLOCK_BYTES)), "... (group i) -> ... group i", i=BLOCK_BYTES)
    scales, codes = blocks.split([SCALE_BYTES, GROUP], -1)
    values = codes * scales.clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()
    return values.flatten(-2)[..., : rows.shape[-1] - SCALE_BYTES * blocks.shape[-2]]
