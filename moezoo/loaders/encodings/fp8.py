"""FP8 (E4M3), with a scale for each block, row or matrix: the publishers', compressed-tensors' and modelopt's."""

from math import ceil

import torch

from moezoo.errors import CheckpointError
from moezoo.formats.weights import Codes
from moezoo.loaders.encodings.stored import FLOATS, Encoded, Shape, Stored, finite, held_as, is_size


def find(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    codes = stored.typed(name, torch.float8_e4m3fn)
    if not codes:
        return None
    codes.expect(shape, dtypes=(codes.dtype,))
    base = name.removesuffix(".weight")
    scales = stored.partner(codes, f"{name}_scale_inv", f"{name}_scale", f"{base}.scale")  # all multiply
    *stack, rows, cols = shape
    # The block size comes from the config: with a partial edge block, the ratio of the shapes would be wrong.
    sizes = [*stored.declared("weight_block_size"), *stored.declared("block_structure")] or [[128, 128]]
    if not all(isinstance(size, list) and len(size) == 2 and all(map(is_size, size)) for size in sizes):
        raise CheckpointError(f"config.json gives FP8 block sizes {sizes}; each must be two positive numbers")
    blocks: dict[Shape, tuple[int, int]] = {}
    for height, width in sizes:
        down, across = ceil(rows / height), ceil(cols / width)
        blocks |= {(*stack, *grid): (height, width) for grid in [(down, across), (down, 1, across, 1)]}
    if not stored.declared("weight_block_size"):  # a scale for each row, or one for the matrix
        blocks |= {(*stack, *grid): (rows, cols) for grid in [(), (1,), (1, 1)]}
        blocks |= {(*stack, *grid): (1, cols) for grid in [(rows,), (rows, 1)]}
    height, width = blocks[scales.expect(*blocks, dtypes=(*FLOATS, torch.float8_e8m0fnu)).shape]

    def read(index: int | None, span: slice) -> Codes:
        values = codes[index][span].read().view(torch.uint8)
        if values.max() == 0xFF or values.view(torch.int8).max() == 0x7F:
            raise CheckpointError(f"{name} holds a value that is not a number; the file is damaged")
        grid = finite(scales, index).float().view(ceil(rows / height), -1)
        own = grid[span.start // height : ceil(span.stop / height)]
        return Codes("fp8", values, own, (min(height, len(values)), min(width, cols)))

    return Encoded(held_as("fp8", width, cols), [codes, scales], read, height if height < rows else 1, by_rows=True)
