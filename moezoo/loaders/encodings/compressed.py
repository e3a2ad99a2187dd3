"""compressed-tensors' integers: signed bytes, or offset codes packed into words along the inputs."""

from math import ceil

import torch
from torch import Tensor

from moezoo.formats.weights import Codes
from moezoo.loaders.encodings.integers import INDICES, integer_codes
from moezoo.loaders.encodings.stored import FLOATS, Encoded, Shape, Stored, code_bits, finite, held_as, unpack


def find(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    codes = stored.typed(f"{name}_packed", torch.int32) or stored.typed(name, torch.int8)
    if not codes:
        return None
    *stack, rows, cols = shape
    is_packed = codes.dtype == torch.int32
    bits = code_bits(codes, lambda bits: (*stack, rows, ceil(cols * bits / 32))) if is_packed else 8
    if not is_packed:
        codes.expect(shape, dtypes=(torch.int8,))
    scales = stored.partner(codes, f"{name}_scale")
    groups = scales.shape[-1] if len(scales.shape) == len(shape) else 1
    size = stored.group_size(scales, groups, cols)
    scales.expect(*((*stack, *grid) for grid in [(rows, groups), (rows,), (), (1,), (1, 1)]), dtypes=FLOATS)
    zeros, group_ids, true_shape = (stored.entries.get(f"{name}_{part}") for part in ("zero_point", "g_idx", "shape"))
    if stored.declared("symmetric") and not any(stored.declared("symmetric")):
        zeros = stored.partner(codes, f"{name}_zero_point")
    orders = stored.declared("actorder")
    if orders and all(order in ("group", "dynamic") for order in orders) and groups > 1:
        group_ids = stored.partner(codes, f"{name}_g_idx")
    if zeros and zeros.dtype == torch.int32:
        zeros.expect((*stack, ceil(rows * bits / 32), groups), dtypes=(torch.int32,))
    elif zeros:
        zeros.expect(scales.shape, dtypes=(torch.int8,))
    if group_ids:
        group_ids.expect((*stack, cols), dtypes=INDICES)

    def offset(signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << (bits - 1))

    def read(index: int | None, span: slice) -> Codes:
        data = codes[index][span].read()
        values = unpack(data, bits)[:, :cols] if is_packed else offset(data)
        grid = finite(scales, index).view(-1, groups).expand(rows, -1)[span]
        points = None
        if zeros and zeros.dtype == torch.int32:
            points = unpack(zeros[index].read().T, bits)[:, :rows].T[span]
        elif zeros:
            points = offset(zeros[index].read()).view(-1, groups).expand(rows, -1)[span]
        return integer_codes(bits, values, grid, size, points, group_ids[index] if group_ids else None)

    entries = [entry for entry in (codes, scales, zeros, group_ids, true_shape) if entry]
    return Encoded(held_as(f"int{bits}", size, cols), entries, read, has_order=group_ids is not None)
