"""Random blocks of every GGUF type, with the values that the `gguf` package reads from them."""

import gguf
import numpy as np

from moezoo.formats.repack import INVERTED
from moezoo.loaders.gguf.blocks import BLOCK_TYPES

TYPES = {blocks.name: blocks for blocks in BLOCK_TYPES.values()}


def dequantized(name, data):
    """uint8 [..., block, byte] -> float32 [..., input]"""
    return gguf.quants.dequantize(data.reshape(*data.shape[:-2], -1), gguf.GGMLQuantizationType[name])


def random_blocks(rng, name, *shape, kept=None):
    """Any bits at all, but for the floats, which give the first `kept` inputs of a row a norm near 1.

    uint8 [..., block, byte]"""
    blocks = TYPES[name]
    grid = (*shape[:-1], shape[-1] // blocks.inputs)
    bits = rng.integers(0, 2, (*grid, 8 * blocks.size), dtype=np.uint8)
    parts = blocks.repacking.parts
    if name in ("Q4_K", "Q5_K"):  # as a quantiser leaves them, a group's minimum is about half of its range
        places = parts["subscales"].places
        bits[..., places[1::2, 3:6]] = bits[..., places[0::2, 3:6]]
    half_range = (2 ** int(name[1]) - 1) / 2 * (-1 if name.endswith("_1") else 1) if "mins" in parts else 0
    scales = rng.uniform(0.5, 1.5, grid) * rng.choice([-1, 1], grid)
    floats = dict(scales=scales, mins=scales * half_range * rng.uniform(0.8, 1.2, grid))

    def times(factor):
        for kind in parts.keys() & floats.keys():
            values = floats[kind] * factor
            stored = (np.log2(np.abs(values)) + 127).astype(np.uint8) if name == "MXFP4" else values.astype("<f2")
            places = parts[kind].places[0] % INVERTED
            bits[..., places] = np.unpackbits(stored[..., None].view(np.uint8), -1, bitorder="little")
        return np.packbits(bits, -1, bitorder="little")

    norms = np.linalg.norm(dequantized(name, times(1))[..., :kept], axis=-1, keepdims=True)
    return times(1 / np.maximum(norms, max(0.1, norms.mean() / 20)))
