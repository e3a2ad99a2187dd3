"""New values for a weight, in its own format."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from moezoo.formats.floats import FLOATS
from moezoo.formats.panels import into_panels
from moezoo.formats.quantize import QUANTIZERS, NotFinite, quantize_packed
from moezoo.formats.weights import Weight, quantized_format

MERGE_ERROR = 0.25  # the most that rounding may move a merged weight, as a share of the update's norm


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


def with_update(weight: Weight, update_of: Callable[[int], Tensor]) -> Weight:
    """The weight plus an update, in a format fine enough to keep it. `update_of` gives one matrix of a stack at a time.

    A quantised weight lies on its format's grid, so rounding the sum to that format would give the old weight back.
    """
    narrow, wide = (weight.format, "float32") if weight.format in FLOATS else ("int8", "float16")
    new, error, size = _sum_in(narrow, weight, update_of)
    if size == 0:
        return weight
    if error > MERGE_ERROR**2 * size:
        del new
        new, _, _ = _sum_in(wide, weight, update_of)
    return new.map(lambda part: part.to(weight.data.device), new.shape)


def _sum_in(format: str, weight: Weight, update_of: Callable[[int], Tensor]) -> tuple[Weight, float, float]:
    """Also the squared norms of the rounding error and of the update."""
    errors, sizes = [], []

    def add(matrix: Weight, index: int) -> Weight:
        update = update_of(index).float().cpu()
        values = matrix.dequantize().detach().cpu() + update
        if not values.isfinite().all():
            raise NotFinite
        new = FLOATS[format].cast(values) if format in FLOATS else quantize_packed(values, format)
        errors.append(float((new.dequantize() - values).square().sum()))
        sizes.append(float(update.square().sum()))
        return new

    if len(weight.shape) == 2:
        new = add(weight, 0)
    else:
        new = Weight.stack((add(weight[index], index) for index in range(weight.shape[0])), weight.shape[0])
    return new, sum(errors), sum(sizes)


def take_matrices(stack: Weight, ids: list[int]) -> Weight:
    return stack.map(lambda part: part.detach()[torch.tensor(ids, device=part.device)], (len(ids), *stack.shape[1:]))
