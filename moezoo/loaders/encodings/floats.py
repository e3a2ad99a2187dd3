"""Plain floats."""

import torch

from moezoo.errors import CheckpointError
from moezoo.formats.weights import dtype_name
from moezoo.loaders.encodings.stored import FLOATS, Encoded, Shape, Stored


def find(stored: Stored, name: str, shape: Shape, transposed: bool) -> Encoded | None:
    values = stored.entries.get(name)
    if not values:
        return None
    if values.dtype not in FLOATS:
        raise CheckpointError(f"{name} has type {values.dtype}, in no encoding that moezoo reads{stored.hint()}")
    values.expect((*shape[:-2], shape[-1], shape[-2]) if transposed else shape, dtypes=FLOATS)
    format = "float32" if values.dtype == torch.float64 else dtype_name(values.dtype)
    if transposed:
        return Encoded(format, [values], lambda index, span: values[index].read().mT[span])
    return Encoded(format, [values], lambda index, span: values[index][span].read(), by_rows=True)
