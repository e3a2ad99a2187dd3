"""From float values [out, in] to `Codes`, with a bfloat16 scale for each 32 inputs of a row."""

import torch
from einops import rearrange
from torch import Tensor

from moezoo.formats import native
from moezoo.formats.floats import FLOAT_FORMATS
from moezoo.formats.weights import FORMATS, GROUP, Codes, Quantizer, Weight, allocate, dtype_name, pad_to
from moezoo.kernels.isas import extension

QUANTIZERS = {  # the most accurate first
    format.name: format
    for format in sorted(FORMATS.values(), key=lambda format: -format.bits)
    if isinstance(format, Quantizer)
}
CHUNK_VALUES = 1 << 18  # worked on at a time, so that the temporaries stay in cache
BFLOAT16_INFINITY = 0x7F80


class NotFinite(ValueError):
    def __init__(self, message: str = "it holds a value that is infinite or not a number") -> None:
        super().__init__(message)


def quantize(values: Tensor, format: str) -> Codes:
    """Raises NotFinite if a value is not finite, since a code cannot say so."""
    rows, cols = values.shape
    chunks = []
    for chunk in values.split(max(1, CHUNK_VALUES // cols)):
        padded = pad_to(chunk.float(), 1, GROUP)  # zero is within every group's range
        groups = rearrange(padded, "out (group i) -> out group i", i=GROUP)
        chunks.append(QUANTIZERS[format].quantize_groups(groups))
    codes, scales, *zeros = map(torch.cat, zip(*chunks, strict=True))
    if not scales.isfinite().all():
        raise NotFinite
    return Codes(format, codes.view(rows, -1)[:, :cols], scales, zeros=zeros[0] if zeros else None)


def quantize_packed(values: Tensor, format: str, into: Weight | None = None) -> Weight:
    """`quantize(values, format).pack()`, in one pass where a kernel can. `into` is laid out like the result."""
    ops, source = native.packing_ops(), dtype_name(values.dtype)
    if not (ops and values.is_cpu and source in FLOAT_FORMATS and format in extension().QUANTIZERS):
        weight = quantize(values, format).pack()
        for name, part in into.parts.items() if into else ():
            part.copy_(weight.parts[name])
        return into or weight
    weight = into or _empty(format, tuple(values.shape))
    data, scales, *zeros = map(native.as_array, weight.parts.values())
    ops.quantize(native.as_array(values), source, format, data, scales, *zeros)
    if scales.max() >= BFLOAT16_INFINITY:
        raise NotFinite
    return weight


def _empty(format: str, shape: tuple[int, ...]) -> Weight:
    layouts = FORMATS[format].part_layouts(shape, (1, GROUP))
    data, scales = allocate(layouts["data"].shape, torch.uint8), allocate(layouts["scales"].shape, torch.bfloat16)
    zeros = allocate(layouts["zeros"].shape, torch.uint8) if extension().QUANTIZERS[format] else None
    return Weight(format, shape, data, scales, zeros)
