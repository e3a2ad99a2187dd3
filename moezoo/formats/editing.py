"""New values for a weight, in its own format."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from moezoo.formats.floats import FLOATS
from moezoo.formats.panels import into_panels
from moezoo.formats.quantize import QUANTIZERS, NotFinite, quantize_packed
from moezoo.formats.weights import Weight, quantized_format


def with_values(weight: Weight, values: Tensor) -> Weight:
    """Where the layout stays the same, a row that is unchanged keeps its codes, so it is not rounded twice."""
    if weight.format in FLOATS:
        return FLOATS[weight.format].cast(values)
    if not values.isfinite().all():
        raise NotFinite
    if len(weight.shape) == 2:
        new = _matrix_with(weight, values)
    else:
        new = Weight.stack((_matrix_with(weight[index], matrix) for index, matrix in enumerate(values)), len(values))
    if new.format != weight.format:
        warnings.warn(
            f"moezoo cannot quantise to this {weight.format} layout, so the matrix is now {new.format}", stacklevel=3
        )
    return new.map(lambda part: part.to(weight.data.device), new.shape)


def _matrix_with(old: Weight, values: Tensor) -> Weight:
    old, values = old.map(Tensor.cpu, old.shape), values.cpu()
    codes = quantized_format(old.format).encode(values, old.block)
    new = codes.pack() if codes else quantize_packed(values, old.format if old.format in QUANTIZERS else "int8")
    if new.layout != old.layout and not codes:  # every row is rounded again, so as finely as can be
        return quantize_packed(values, "int8")
    if new.layout != old.layout or old.data.ndim != 3:
        return new
    is_same = into_panels((values == old.dequantize()).all(1, keepdim=True))  # [panel, 1, row]
    parts = {}
    for name, part in new.parts.items():
        same = is_same.repeat_interleave(part.shape[2] // is_same.shape[2], 2)
        parts[name] = old.parts[name].where(same, part)
    return replace(new, **parts)  # type: ignore[arg-type]


def take_matrices(stack: Weight, ids: list[int]) -> Weight:
    return stack.map(lambda part: part.detach()[torch.tensor(ids, device=part.device)], (len(ids), *stack.shape[1:]))
