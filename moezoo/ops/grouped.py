"""Products of sorted rows with their experts' matrices, on a device."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from moezoo.ops.matrices import Matrix

ALIGNMENT = 16  # bytes of a row, which torch's grouped product needs


class Groups:
    def __init__(self, experts: Tensor, count: int, device: torch.device) -> None:
        """experts [row] is sorted. If it is on the CPU, nothing here waits for the device."""
        self.experts = experts.to(device)
        self._ends = torch.searchsorted(experts, torch.arange(count, device=experts.device), right=True)
        self.ends = self._ends.to(device, torch.int32)

    @cached_property
    def spans(self) -> dict[int, slice]:
        ends = self._ends.tolist()
        return {expert: slice(a, b) for expert, (a, b) in enumerate(zip([0, *ends], ends, strict=False)) if a < b}

    def multiply(self, rows: Tensor, matrix: Matrix) -> Tensor:
        """rows [row, in] -> [row, out], in their type. A packed stack is decoded one chosen matrix at a time."""
        stack = matrix.stored
        if stack.data.dtype == rows.dtype and not any(size * rows.itemsize % ALIGNMENT for size in stack.shape[1:]):
            out = functional.grouped_mm(rows, stack.data.mT, offs=self.ends)
        else:
            out = torch.cat([rows[span] @ stack[index].dequantize(rows.dtype).T for index, span in self.spans.items()])
        return out if matrix.bias is None else out + matrix.bias.to(out.dtype)[self.experts]
