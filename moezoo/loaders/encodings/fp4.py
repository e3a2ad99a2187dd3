"""E2M1 codes, two in a byte with the first in its low half: MXFP4 and NVFP4."""

from math import ceil

import torch

from moezoo.errors import CheckpointError
from moezoo.formats.weights import GROUP, Codes, pad_to, split_pairs
from moezoo.loaders.encodings.stored import BYTES, FLOATS, Encoded, Shape, Stored, finite
from moezoo.loaders.files import Entry

EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


def find_mxfp4(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    """OpenAI's blocks, compressed-tensors' bytes, MLX's words, or DeepSeek's signed bytes."""
    groups = ceil(shape[-1] / GROUP)
    base = name.removesuffix(".weight")
    for joint in "_.":
        if codes := stored.entries.get(f"{name}{joint}blocks"):
            codes.expect((*shape[:-1], groups, GROUP // 2), dtypes=BYTES)
            return mxfp4(codes, stored.partner(codes, f"{name}{joint}scales"), shape)
    for codes, scales in (
        (stored.typed(f"{name}_packed", torch.uint8), stored.typed(f"{name}_scale", *EXPONENTS)),
        (stored.typed(name, torch.uint32), stored.typed(f"{base}.scales", *EXPONENTS)),
        (stored.typed(name, torch.int8), stored.typed(f"{base}.scale", *EXPONENTS)),
    ):
        if codes and scales:
            codes.expect((*shape[:-1], groups * GROUP // 2 // codes.dtype.itemsize), dtypes=(codes.dtype,))
            return mxfp4(codes, scales, shape)
    return None


def mxfp4(codes: Entry, scales: Entry, shape: Shape) -> Encoded:
    scales.expect((*shape[:-1], ceil(shape[-1] / GROUP)), dtypes=EXPONENTS)

    def read(index: int | None, span: slice) -> Codes:
        exponents = scales[index][span].read().view(torch.uint8)
        if exponents.max() == 0xFF:
            raise CheckpointError(f"{scales.name} holds a scale that is not a number; the file is damaged")
        pairs = codes[index][span].read().view(torch.uint8).flatten(1)
        if shape[-1] % GROUP:
            return Codes("mxfp4", split_pairs(pairs)[:, : shape[-1]], exponents)
        return Codes("mxfp4", pairs, exponents, paired=True)

    return Encoded("mxfp4", [codes, scales], read, by_rows=True)


def find_nvfp4(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    """The matrix's own scale multiplies in modelopt's files, and divides in compressed-tensors'."""
    codes = stored.typed(name, torch.uint8) or stored.typed(f"{name}_packed", torch.uint8)
    subscales = stored.typed(f"{name}_scale", torch.float8_e4m3fn)
    if not (codes and subscales):
        return None
    *stack, rows, cols = shape
    codes.expect((*stack, rows, ceil(cols / 2)), dtypes=BYTES)
    subscales.expect((*stack, rows, ceil(cols / 16)), dtypes=(subscales.dtype,))
    overall = stored.partner(codes, f"{name}_scale_2", f"{name}_global_scale")
    overall.expect((*stack,), (*stack, 1), (*stack, 1, 1), dtypes=FLOATS)

    def read(index: int | None, span: slice) -> Codes:
        scale = finite(overall, index).float().view(1, 1) ** (1 if overall.name.endswith("_2") else -1)
        if not scale.isfinite():
            raise CheckpointError(f"{overall.name} is zero; the file is damaged")
        own = pad_to(finite(subscales[index][span]).view(torch.uint8), 1, 2)
        pairs = codes[index][span].read()
        scales = scale.expand(len(own), 1)
        if cols % 2:
            return Codes("nvfp4", split_pairs(pairs)[:, :cols], scales, (1, cols), subscales=own)
        return Codes("nvfp4", pairs, scales, (1, cols), paired=True, subscales=own)

    return Encoded("nvfp4", [codes, subscales, overall], read, by_rows=True)
