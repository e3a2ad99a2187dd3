"""Quantisers: float values [out, in] to `Codes`, with a bfloat16 scale for each 32 inputs of a row."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import pad

from moezoo.formats.weights import GROUP, ZERO_STEPS, Codes

INT4_OVERHANG = 0.2  # of a step, at each end: the least squared error on Granite's weights
CHUNK_VALUES = 1 << 18  # worked on at a time, so that the temporaries stay in cache


def quantize(values: Tensor, format: str) -> Codes:
    """Raises ValueError if a value is not finite, since a code cannot say so."""
    rows, cols = values.shape
    chunks = []
    for chunk in values.split(max(1, CHUNK_VALUES // cols)):
        if cols % GROUP:  # repeating the last value leaves the group's range as it is
            chunk = pad(chunk.float(), (0, -cols % GROUP), mode="replicate")
        chunks.append(QUANTIZERS[format](rearrange(chunk.float(), "out (group i) -> out group i", i=GROUP)))
    codes, scales, *zeros = map(torch.cat, zip(*chunks, strict=True))
    if not scales.isfinite().all():
        raise ValueError("it holds a value that is infinite or not a number")
    return Codes(format, codes.view(rows, -1)[:, :cols], scales, zeros=zeros[0] if zeros else None)


def _int8(groups: Tensor) -> tuple[Tensor, ...]:
    # bfloat16 has float32's range. Its rounding moves the largest code by under 0.5, so nothing is clipped.
    scales = (groups.abs().amax(-1) / 127).clamp(min=1e-30).bfloat16()
    codes = (groups / scales.float()[..., None]).round_().add_(128)
    return codes.to(torch.uint8), scales


def _int4(groups: Tensor) -> tuple[Tensor, ...]:
    """Sixteen levels across the group's range, drawn in a little: the two extremes lose less than the rest gain.

    There is no sum here, so every CPU and thread count gives the same codes.
    """
    low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
    scales = ((high - low) / (15 + 2 * INT4_OVERHANG)).clamp(min=1e-30).bfloat16()
    steps = ZERO_STEPS["int4"]
    zeros = ((7.5 - (high + low) / 2 / scales.float()) * steps).round().clamp(0, 15 * steps)
    codes = (groups / scales.float()[..., None]).add_(zeros[..., None] / steps).round_().clamp_(0, 15)
    return codes.to(torch.uint8), scales, zeros.to(torch.uint8)


QUANTIZERS = {"int8": _int8, "int4": _int4}
