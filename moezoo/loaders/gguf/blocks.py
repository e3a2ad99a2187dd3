"""GGUF's tensor types: where each keeps its bits, and which of our formats holds the same ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from einops import rearrange, repeat

from moezoo.formats.repack import INVERTED, ZERO, Repacking, code_places

Places = np.ndarray  # of bits within a block, each field's lowest first
Parts = dict[str, Places]


def cut(size: int, *fields: int) -> list[Places]:
    """The places of a block's consecutive fields, whose sizes are in bytes."""
    assert sum(fields) == size
    return np.split(np.arange(8 * size), 8 * np.cumsum(fields[:-1]))


def join(*fields: Places) -> Places:
    return np.concatenate(fields, -1)


def spread(field: Places, bits: int, apart: int = 1) -> Places:
    """-> [number, bit], where one byte holds numbers that lie `apart`"""
    return rearrange(field, "(run i turn bit) -> (run turn i) bit", i=apart, turn=8 // bits, bit=bits)


def padded(numbers: Places, bits: int) -> Places:
    return np.pad(numbers, ((0, 0), (0, bits - numbers.shape[1])), constant_values=ZERO)


def less_middle(numbers: Places) -> Places:
    """Unsigned numbers, less the middle one, as signed bytes."""
    return join(numbers[:, :-1], repeat(numbers[:, -1] + INVERTED, "n -> n bit", bit=9 - numbers.shape[1]))


def negated(half: Places) -> Places:
    return join(half[:15], half[15:] + INVERTED)[None]


def q8_0() -> Parts:
    d, codes = cut(34, 2, 32)
    return dict(data=code_places(less_middle(spread(codes, 8))), scales=d[None])


def q4_0() -> Parts:
    d, low = cut(18, 2, 16)
    return dict(data=code_places(spread(low, 4, 16)), scales=d[None])


def q4_1() -> Parts:
    d, m, low = cut(20, 2, 2, 16)
    return dict(data=code_places(spread(low, 4, 16)), scales=d[None], mins=negated(m))


def q5_0() -> Parts:
    d, high, low = cut(22, 2, 4, 16)
    return dict(data=code_places(join(spread(low, 4, 16), spread(high, 1))), scales=d[None])


def q5_1() -> Parts:
    d, m, high, low = cut(24, 2, 2, 4, 16)
    return dict(data=code_places(join(spread(low, 4, 16), spread(high, 1))), scales=d[None], mins=negated(m))


def mxfp4() -> Parts:
    exponent, low = cut(17, 1, 16)
    return dict(data=code_places(spread(low, 4, 16)), scales=exponent[None])


def iq4_xs() -> Parts:
    d, s_high, s_low, low = cut(136, 2, 2, 4, 128)
    subscales = less_middle(join(spread(s_low, 4), spread(s_high, 2)))
    return dict(data=code_places(spread(low, 4, 16)), scales=d[None], subscales=subscales)


def q2_k() -> Parts:
    pairs, codes, d, dmin = cut(84, 16, 64, 2, 2)
    return dict(data=code_places(spread(codes, 2, 32)), scales=d[None], mins=dmin[None], subscales=spread(pairs, 8))


def q3_k() -> Parts:
    high, low, s_low, s_high, d = cut(110, 32, 64, 8, 4, 2)
    subscales = less_middle(join(spread(s_low, 4, 8), spread(s_high, 2, 4)))
    return dict(data=code_places(join(spread(low, 2, 32), spread(high, 1, 32))), scales=d[None], subscales=subscales)


def six_bit_pairs(field: Places) -> Places:
    """Eight groups' s and n in 12 bytes. The first four have a byte for each; the others fill the gaps."""
    whole = rearrange(field[:64], "(kind group bit) -> group kind bit", kind=2, bit=8)
    low = rearrange(field[64:], "(group kind bit) -> group kind bit", kind=2, bit=4)
    return padded(np.concatenate([whole[..., :6], join(low, whole[..., 6:])]).reshape(16, 6), 8)


def q4_k() -> Parts:
    d, dmin, pairs, low = cut(144, 2, 2, 12, 128)
    return dict(data=code_places(spread(low, 4, 32)), scales=d[None], mins=dmin[None], subscales=six_bit_pairs(pairs))


def q5_k() -> Parts:
    d, dmin, pairs, high, low = cut(176, 2, 2, 12, 32, 128)
    codes = join(spread(low, 4, 32), spread(high, 1, 32))
    return dict(data=code_places(codes), scales=d[None], mins=dmin[None], subscales=six_bit_pairs(pairs))


def q6_k() -> Parts:
    low, high, s, d = cut(210, 128, 64, 16, 2)
    return dict(data=code_places(join(spread(low, 4, 64), spread(high, 2, 32))), scales=d[None], subscales=spread(s, 8))


def codebook(d: Places, indices: Places, subscales: Places, signs: Places) -> Parts:
    """Each field is [number, bit]. Signs come as 8 or 7 bits for eight weights, or in IQ1 as single bits."""

    def by_group(field: Places) -> Places:
        return field.reshape(8, field.size // 8)

    run = join(by_group(subscales), by_group(indices[:, 8:]))
    lines = by_group(indices[:, :8])
    if signs.shape[1] == 7:
        signs = join(signs, run[:, :4].reshape(32, 1))
        run = run[:, 4:]
    if signs.shape[1] == 8:
        lines = join(lines, rearrange(signs, "(group eight) (half i) -> group (i half eight)", eight=4, half=2))
    else:
        run = join(run, by_group(signs))
    parts = dict(data=lines.reshape(-1, 32), scales=d[None])
    if run.size:
        parts["subscales"] = padded(run, run.shape[1] + -run.shape[1] % 8).reshape(-1, 8)
    return parts


def iq3_s() -> Parts:
    d, low, high, signs, s = cut(110, 2, 64, 8, 32, 4)
    return codebook(d, join(spread(low, 8), spread(high, 1)), spread(s, 4), spread(signs, 8))


def iq3_xxs() -> Parts:
    d, indices, rest = cut(98, 2, 64, 32)
    signs, s = np.split(rest.reshape(8, 32), [28], 1)
    return codebook(d, spread(indices, 8), s, signs.reshape(32, 7))


def iq2_s() -> Parts:
    d, low, signs, high, s = cut(82, 2, 32, 32, 8, 8)
    return codebook(d, join(spread(low, 8), spread(high, 2)), spread(s, 4), spread(signs, 8))


def iq2_xs() -> Parts:
    d, eights, s = cut(74, 2, 64, 8)
    indices, signs = np.split(eights.reshape(32, 16), [9], 1)
    return codebook(d, indices, spread(s, 4), signs)


def iq2_xxs() -> Parts:
    d, groups = cut(66, 2, 64)
    indices, signs, s = np.split(groups.reshape(8, 64), [32, 60], 1)
    return codebook(d, indices.reshape(32, 8), s, signs.reshape(32, 7))


def iq1_m() -> Parts:
    low, nibbles, rest = cut(56, 32, 16, 8)
    high, signs = np.split(spread(nibbles, 4), [3], 1)
    s, d = np.split(rest.reshape(4, 16), [12], 1)
    return codebook(d.flatten(), join(spread(low, 8), high), s.reshape(16, 3), signs)


def iq1_s() -> Parts:
    d, low, groups = cut(50, 2, 32, 16)
    high, s, signs = np.split(groups.reshape(8, 16), [12, 15], 1)
    return codebook(d, join(spread(low, 8), high.reshape(32, 3)), s, signs)


@dataclass(frozen=True)
class BlockType:
    name: str
    inputs: int  # in a block
    size: int  # of a block, in bytes
    format: str
    parts: Callable[[], Parts]

    @cached_property
    def repacking(self) -> Repacking:
        return Repacking(self.format, self.inputs, **self.parts())


FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 30: torch.bfloat16}
BLOCK_TYPES = {
    8: BlockType("Q8_0", 32, 34, "int8", q8_0),
    2: BlockType("Q4_0", 32, 18, "int4", q4_0),
    3: BlockType("Q4_1", 32, 20, "affine4", q4_1),
    6: BlockType("Q5_0", 32, 22, "int5", q5_0),
    7: BlockType("Q5_1", 32, 24, "affine5", q5_1),
    39: BlockType("MXFP4", 32, 17, "mxfp4", mxfp4),
    20: BlockType("IQ4_NL", 32, 18, "iq4_nl", q4_0),
    23: BlockType("IQ4_XS", 256, 136, "iq4_xs", iq4_xs),
    10: BlockType("Q2_K", 256, 84, "q2_k", q2_k),
    11: BlockType("Q3_K", 256, 110, "q3_k", q3_k),
    12: BlockType("Q4_K", 256, 144, "q4_k", q4_k),
    13: BlockType("Q5_K", 256, 176, "q5_k", q5_k),
    14: BlockType("Q6_K", 256, 210, "q6_k", q6_k),
    21: BlockType("IQ3_S", 256, 110, "iq3_s", iq3_s),
    18: BlockType("IQ3_XXS", 256, 98, "iq3_xxs", iq3_xxs),
    22: BlockType("IQ2_S", 256, 82, "iq2_s", iq2_s),
    17: BlockType("IQ2_XS", 256, 74, "iq2_xs", iq2_xs),
    16: BlockType("IQ2_XXS", 256, 66, "iq2_xxs", iq2_xxs),
    29: BlockType("IQ1_M", 256, 56, "iq1_m", iq1_m),
    19: BlockType("IQ1_S", 256, 50, "iq1_s", iq1_s),
}


def type_name(number: int) -> str:
    """Of a type that we do not read."""
    from gguf import GGMLQuantizationType

    if number in list(GGMLQuantizationType):
        return GGMLQuantizationType(number).name
    return f"{number}, one of ik_llama.cpp's own" if 96 < number < 400 else str(number)
