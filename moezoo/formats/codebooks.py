"""iq3_s to iq1_s: an index into a codebook stands for 8 weights, or in iq3 for 4.

value = scale * unit * (2 * subscale + 1) * level. A level is a codebook's magnitude with a sign; in iq1 it is eight
times the codebook's -1, 0 or 1, plus or minus one.

A group's lines hold its indices' low bytes, and then, except in iq1, its signs. They are no codes of single weights,
but pass for such until they are decoded. Its subscale bytes are a run of bits: the subscales, the indices' high bits,
and iq1's signs. Where each eighth sign is the parity of seven, those four places hold the run's first bits instead.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from moezoo.formats.panels import Panels
from moezoo.formats.weights import GROUP, Blocks, PartLayout, register

MIDDLE_CODE = 128


@dataclass(eq=False)
class Codebook(Panels):
    name: str
    code_bits: int
    index_bits: int
    spans: int  # subscales in a group
    unit: float
    subscale_bytes: int = 0
    offsets: int = 0  # iq1's signs in a group

    scale_dtypes = (torch.float16,)
    requantizable = False

    def __post_init__(self) -> None:
        self.bits = self.code_bits + self.subscale_bytes / 4 + 1 / 16
        self.foreign_error = {3: 0.45, 2: 0.65, 1: 0.85}[self.code_bits]
        self.indices = 8 if self.code_bits == 3 else 4  # in a group
        self.subscale_bits = 3 if self.offsets else 4
        self.has_parity = not self.offsets and self.subscale_bytes < 2

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        if shape[-1] % GROUP:
            raise ValueError(f"{self.name} needs whole groups of inputs")
        return super().part_layouts(shape, block)

    def decode(self, blocks: Blocks) -> Tensor:
        groups = self.to_words(blocks.codes.reshape(-1, GROUP)).view(torch.uint8).int()  # [group, byte]
        run = _bits(blocks.subscales.reshape(len(groups), -1).int()) if self.subscale_bytes else groups[:, :0]
        signs = groups[:, :0]
        if not self.offsets:
            signs = rearrange(_bits(groups[:, -4:]), "group (i half eight) -> group eight (half i)", i=4, half=2)
        if self.has_parity:
            run = torch.cat([signs[..., 7], run], -1)
            signs = torch.cat([signs[..., :7], signs[..., :7].sum(-1, keepdim=True) % 2], -1)
        sizes = [self.spans * self.subscale_bits, self.indices * (self.index_bits - 8), self.offsets]
        subscales, highs, offsets = run[:, : sum(sizes)].split(sizes, -1)
        indices = groups[:, : self.indices] + 256 * _numbers(highs, self.indices)
        levels = torch.tensor(entries(self.name), device=groups.device)[indices].flatten(1)
        if self.offsets:
            levels = 8 * levels + (1 - 2 * offsets).repeat_interleave(GROUP // self.offsets, -1)
        else:
            levels = levels * (1 - 2 * signs.flatten(1))
        odd = (2 * _numbers(subscales, self.spans) + 1).repeat_interleave(GROUP // self.spans, -1)
        return (levels * odd * self.unit).view(blocks.codes.shape) * blocks.scales

    def kernel_table(self) -> np.ndarray:
        """As csrc/codebooks.h takes it."""
        return _kernel_table(self.name, bool(self.offsets))


def _bits(data: Tensor) -> Tensor:
    """[group, byte] -> [group, bit], the lowest first"""
    return (data[..., None] >> torch.arange(8, dtype=data.dtype, device=data.device) & 1).flatten(1)


def _numbers(bits: Tensor, count: int) -> Tensor:
    """[group, bit] -> [group, count]"""
    width = bits.shape[1] // count
    return (bits.unflatten(1, (count, width)) << torch.arange(width, device=bits.device)).sum(-1)


@cache
def entries(name: str) -> np.ndarray:
    """float32 [index, weight]"""
    from gguf import quants

    source = getattr(quants, name.upper())
    source.init_grid()
    return source.grid.reshape(source.grid_shape)


@cache
def _kernel_table(name: str, has_offsets: bool) -> np.ndarray:
    magnitudes, ranks = np.unique(entries(name), return_inverse=True)
    eight = np.resize(magnitudes, 8)
    levels = np.concatenate([8 * eight + 1, 8 * eight - 1] if has_offsets else [eight, -eight]) + MIDDLE_CODE
    quads = ranks.reshape(len(entries(name)), -1, 4)
    nibbles = quads[:, 0] if quads.shape[1] == 1 else quads[:, 0] | quads[:, 1] << 2
    pairs = nibbles[:, :2] | nibbles[:, 2:] << 4
    return np.concatenate([levels, pairs.ravel()]).astype(np.uint8).view(np.int32)


register(Codebook("iq3_s", code_bits=3, index_bits=9, spans=1, subscale_bytes=2, unit=1))
register(Codebook("iq3_xxs", code_bits=3, index_bits=8, spans=1, subscale_bytes=0, unit=1 / 4))
register(Codebook("iq2_s", code_bits=2, index_bits=10, spans=2, subscale_bytes=2, unit=1 / 8))
register(Codebook("iq2_xs", code_bits=2, index_bits=9, spans=2, subscale_bytes=1, unit=1 / 8))
register(Codebook("iq2_xxs", code_bits=2, index_bits=8, spans=1, subscale_bytes=0, unit=1 / 8))
register(Codebook("iq1_m", code_bits=1, index_bits=11, spans=2, subscale_bytes=3, unit=1 / 8, offsets=4))
register(Codebook("iq1_s", code_bits=1, index_bits=11, spans=1, subscale_bytes=2, unit=1 / 8, offsets=1))
