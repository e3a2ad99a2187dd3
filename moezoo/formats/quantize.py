"""From float values [out, in] to `Codes`, with a bfloat16 scale for each 32 inputs of a row."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from moezoo.formats.weights import FORMATS, GROUP, Codes, Quantizer

QUANTIZERS = {  # the most accurate first
    format.name: format
    for format in sorted(FORMATS.values(), key=lambda format: -format.bits)
    if isinstance(format, Quantizer)
}
CHUNK_VALUES = 1 << 18  # worked on at a time, so that the temporaries stay in cache


def quantize(values: Tensor, format: str) -> Codes:
    """Raises ValueError if a value is not finite, since a code cannot say so."""
    rows, cols = values.shape
    chunks = []
    for chunk in values.split(max(1, CHUNK_VALUES // cols)):
        if cols % GROUP:  # repeating the last value leaves the group's range as it is
            chunk = pad(chunk.float(), (0, -cols % GROUP), mode="replicate")
        groups = rearrange(chunk.float(), "out (group i) -> out group i", i=GROUP)
        chunks.append(QUANTIZERS[format].quantize_groups(groups))
    codes, scales, *zeros = map(torch.cat, zip(*chunks, strict=True))
    if not scales.isfinite().all():
        raise ValueError("it holds a value that is infinite or not a number")
    return Codes(format, codes.view(rows, -1)[:, :cols], scales, zeros=zeros[0] if zeros else None)
