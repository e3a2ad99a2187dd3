"""From another tool's blocks to one of our packed formats. Both hold the same bits, so it only moves them.

A *place* is a bit's number within a block. A layout is told by arrays of places, which rearrange as the bits would.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from moezoo.formats import native
from moezoo.formats.panels import into_panels, planes
from moezoo.formats.weights import FORMATS, Weight, allocate_lasting, pad_to

WORDS = 64  # as MZ_BLOCK_WORDS in csrc/kernels.h; the last is all ones
INVERTED = 1 << 16  # added to a place whose bit is to be flipped
ZERO = INVERTED - 1  # the place of a bit that is always 0


def code_places(codes: np.ndarray) -> np.ndarray:
    """[input, bit] -> [word, 32], as `Panels.to_words` arranges them"""
    pattern = "(group line turn byte) bit -> group line (byte turn bit)"
    lines = [
        rearrange(codes[:, start : start + width], pattern, line=width, turn=8 // width, byte=4)
        for start, width in planes(codes.shape[1])
    ]
    return np.concatenate(lines, 1).reshape(-1, 32)


@dataclass(frozen=True)
class Part:
    """What one block gives to one part of a `Weight`."""

    places: np.ndarray  # [item, 8, 16 or 32 bits], the lowest bit first

    @cached_property
    def first_byte(self) -> int:
        return int((self.places % INVERTED).min()) // 8

    @cached_property
    def moves(self) -> np.ndarray:
        """int32 [move, 4]: item ^= (word, rotated left) & mask. Words count from `first_byte`."""
        masks = defaultdict[tuple[int, int, int], int](int)
        for (item, bit), marked in np.ndenumerate(self.places):
            is_inverted, place = divmod(int(marked), INVERTED)
            if place != ZERO:
                word, source_bit = divmod(place - 8 * self.first_byte, 32)
                masks[word, (bit - source_bit) % 32, item] |= 1 << bit
            if is_inverted:
                masks[WORDS - 1, 0, item] |= 1 << bit
        moves = [(item, word, rotation, mask) for (word, rotation, item), mask in sorted(masks.items())]
        return np.array(moves, np.uint32).view(np.int32)

    def fill(self, blocks: np.ndarray, data: np.ndarray) -> None:
        """uint8 [matrix, row, block, byte] -> the part of a stack, as uint8 [matrix, panel, item, byte]"""
        items, bits = self.places.shape
        if ops := native.packing_ops():
            ops.repack(blocks, self.first_byte, self.moves, items, data)
            return
        for matrix, target in zip(torch.from_numpy(blocks), torch.from_numpy(data), strict=True):
            words = pad_to(matrix.flatten(0, 1)[:, self.first_byte :], 1, 4 * WORDS).view(torch.uint32).long()
            words[:, WORDS - 1] = 0xFFFFFFFF
            found = words.new_zeros(len(words), items)
            for item, word, rotation, mask in self.moves.view(np.uint32).tolist():
                found[:, item] ^= (words[:, word] << rotation | words[:, word] >> 32 - rotation) & mask
            narrowed = found.to({8: torch.uint8, 16: torch.int16, 32: torch.int32}[bits])
            target.copy_(into_panels(narrowed.view(len(matrix), -1)).view(torch.uint8))


class Repacking:
    def __init__(self, format: str, inputs: int, **places: np.ndarray) -> None:
        """A block of `inputs` weights has one scale. The keywords are the format's parts."""
        self.format = format
        self.block = 1, inputs
        self.parts = {name: Part(part) for name, part in places.items()}

    def empty(self, shape: tuple[int, ...]) -> Weight:
        layouts = FORMATS[self.format].part_layouts(shape, self.block)
        parts = {}
        for name, part in self.parts.items():
            is_half = part.places.shape[1] == 16
            parts[name] = allocate_lasting(layouts[name].shape, torch.float16 if is_half else torch.uint8)
        return Weight(self.format, shape, block=self.block, **parts)

    def fill(self, blocks: Tensor, into: Weight) -> None:
        """`blocks` is uint8 [*stack, row, block, byte]."""
        for part, data in self.targets(into):
            part.fill(blocks.numpy().reshape(-1, *blocks.shape[-3:]), data)

    def targets(self, weight: Weight) -> list[tuple[Part, np.ndarray]]:
        """Each part, with the weight's memory as its `fill` takes it."""
        stacks = {name: part.view(torch.uint8).numpy() for name, part in weight.parts.items()}
        return [(part, stacks[name].reshape(-1, *stacks[name].shape[-3:])) for name, part in self.parts.items()]
