"""A projection whose groups of rows each read an input of their own. Its native form is that of the ops it calls."""

from einops import rearrange
from torch import Tensor

from moezoo.ops.linear import head_linear, linear
from moezoo.ops.marks import only_computes
from moezoo.ops.matrices import is_fusable
from moezoo.ops.mlp import Projection


def grouped_linear(x: Tensor, projection: Projection) -> Tensor:
    """x [..., group, in] -> [..., group, rows / groups]"""
    groups = x.shape[-2]
    rows = projection.shape[0] // groups
    is_adapted = only_computes(projection, "lora")
    base, updates = (projection.base_layer, projection.low_ranks()) if is_adapted else (projection, [])
    if not is_fusable(base) or base.bias is not None or updates is None:
        # A hook or a replacement expects a call, in which every input meets every row.
        products = rearrange(projection(x), "... given (group row) -> ... row given group", group=groups)
        return products.diagonal(0, -2, -1).mT.contiguous()
    out = head_linear(x, base, 0, rows)
    for a, b, gain in updates:
        out = out + head_linear(linear(x, a) * gain, b, 0, rows)
    return out
