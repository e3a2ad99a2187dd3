"""What GPTQ, AWQ and compressed-tensors share: (code - zero) * scale, perhaps with the inputs in another order."""

from dataclasses import replace

import torch
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.weights import Codes, quantized_format
from moezoo.loaders.files import Entry

INDICES = (torch.int32, torch.int64)


def integer_codes(
    bits: int, values: Tensor, scales: Tensor, size: int, zeros: Tensor | None, group_ids: Entry | None = None
) -> Codes:
    format = f"int{bits}"
    points = None if zeros is None else zeros * quantized_format(format).zero_steps
    codes = Codes(format, values, scales, (1, size), points)
    if group_ids is None:
        return codes
    # With activation order a group's inputs are scattered. Sorting the columns gathers them again.
    ids = group_ids.read().long()
    adjacent = torch.arange(values.shape[1]) // size
    order = ids.argsort(stable=True)
    if not torch.equal(ids[order], adjacent):
        raise CheckpointError(f"{group_ids.name} does not put {size} inputs in each group; the file is damaged")
    return codes if torch.equal(ids, adjacent) else replace(codes, codes=values[:, order], order=order.int())
