"""fp8: E4M3 codes in plain rows, as they are published, with a float32 scale for each block of rows and inputs."""

from math import ceil

import torch
from torch import Tensor

from moezoo.formats.weights import Blocks, Codes, PartLayout, Quantized, Weight, check_block, pad_to, register


class Fp8(Quantized):
    name = "fp8"
    bits = 8
    foreign_error = 0.045

    def part_layouts(self, shape: tuple[int, ...], block: tuple[int, int]) -> dict[str, PartLayout]:
        check_block(block)
        *stack, rows, cols = shape
        grid = (*stack, ceil(rows / block[0]), ceil(cols / block[1]))
        return {"data": PartLayout(shape, (torch.uint8,)), "scales": PartLayout(grid, (torch.float32,))}

    def decode(self, blocks: Blocks) -> Tensor:
        return blocks.codes.view(torch.float8_e4m3fn).to(blocks.scales.dtype) * blocks.scales

    def encode(self, values: Tensor, block: tuple[int, int]) -> Codes:
        rows, cols = values.shape
        height, width = min(block[0], rows), min(block[1], cols)
        blocks = pad_to(pad_to(values, 0, height), 1, width).unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = (blocks.abs().amax((1, 3)) / 448).clamp(min=1e-30)
        codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn).view(torch.uint8)
        return Codes(self.name, codes.flatten(2).flatten(0, 1)[:rows, :cols], scales, block)

    def pack(self, matrix: Codes) -> Weight:
        scales = matrix.scales.float().contiguous()
        return Weight(self.name, tuple(matrix.codes.shape), matrix.codes.contiguous(), scales, block=matrix.block)

    def unpack(self, weight: Weight, rows: Tensor | None) -> Codes:
        assert weight.scales is not None
        if rows is None:
            return Codes(self.name, weight.data, weight.scales, weight.block)
        height, width = weight.block
        return Codes(self.name, weight.data[rows], weight.scales[rows // height], (1, width))

    def row_parts(self, weight: Weight, span: slice) -> dict[str, Tensor] | None:
        assert weight.scales is not None
        height = weight.block[0]
        scales = weight.scales[..., span.start // height : ceil(span.stop / height), :]
        return None if span.start % height else {"data": weight.data[..., span, :], "scales": scales}

    def take_rows(self, weight: Weight, rows: Tensor | None) -> Codes:
        """Rows that share a scale go on sharing it."""
        whole = self.unpack(weight, None)
        return whole if rows is None else whole.take_rows(rows)


register(Fp8())
