"""How publishers store a matrix. The encoding is decided for each tensor, since real files mix them.

Finding an encoding checks the headers; the bytes are read later. docs/loading.md lists the formats.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil
from typing import Any

import torch
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.weights import GROUP, Codes, dtype_name, quantized_format, split_pairs
from moezoo.loaders.files import Entry

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BYTES = (torch.uint8,)
WORDS = (torch.int32,)
INDICES = (torch.int32, torch.int64)
METHODS = ("fp8", "mxfp4", "gptq", "awq", "compressed-tensors")
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # output i of eight sits in this nibble
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Encoded:
    format: str
    entries: list[Entry]
    read: Callable[[int | None, slice], Tensor | Codes]  # (index in a stack, span of rows) -> [out, in]
    row_step: int = 1  # a span starts at a multiple of this
    has_order: bool = False  # each input's group is stored, so a group's inputs may be scattered


class Encodings:
    def __init__(self, entries: dict[str, Entry], settings: Any) -> None:
        """`settings` is the config's quantization_config."""
        self.entries = entries
        self.settings = settings or {}
        method = self.settings.get("quant_method") if isinstance(self.settings, dict) else self.settings
        described = json.dumps(self.settings).lower()
        if "nvfp4" in described:
            raise CheckpointError(
                "config.json describes NVFP4, which moezoo does not read; use the BF16 or FP8 release"
            )
        if self.settings and (not isinstance(self.settings, dict) or method not in METHODS):
            raise CheckpointError(f"config.json has quant_method {method!r}; moezoo reads {', '.join(METHODS)}")
        self.method = method
        for field in ("transform_config", "rotation", "sparsity_config"):
            value = self.settings.get(field)
            if value and not (isinstance(value, dict) and value.get("format") == "dense"):
                raise CheckpointError(f"config.json's quantization_config has a {field}, which moezoo does not apply")

    def find(self, name: str, shape: Shape, transposed: bool = False) -> Encoded | None:
        """The matrix, or stack, of this logical shape that is stored under `name`; None if there is none."""
        base = name.removesuffix(".weight")
        plain = self.entries.get(name)
        if plain and plain.dtype == torch.float8_e4m3fn and not transposed:
            return self.fp8(plain, shape)
        if plain and plain.dtype == torch.int8 and not transposed:
            return self.compressed(name, plain, shape)
        if plain:
            plain.expect((*shape[:-2], shape[-1], shape[-2]) if transposed else shape, dtypes=FLOATS)
            format = "float32" if plain.dtype == torch.float64 else dtype_name(plain.dtype)
            return Encoded(
                format, [plain], lambda i, span: plain[i].read().mT[span] if transposed else plain[i][span].read()
            )
        for joint in "_.":
            if blocks := self.entries.get(f"{name}{joint}blocks"):
                return mxfp4(blocks, self.partner(blocks, f"{name}{joint}scales"), shape)
        if packed := self.entries.get(f"{name}_packed"):
            return self.compressed(name, packed, shape)
        if (packed := self.entries.get(f"{base}.qweight")) and len(shape) == 2:
            return self.gptq_or_awq(base, packed, *shape)
        return None

    def likely_format(self, is_stack: bool) -> str | None:
        """Of a block's matrix, or a stack of experts, going by the config alone. None stands for floats."""
        if self.method is None:
            return None
        if self.method == "mxfp4":
            return "mxfp4" if is_stack else None
        return "int4" if self.method in ("gptq", "awq") or 4 in self.declared("num_bits") else "fp8"

    def partner(self, owner: Entry, *names: str) -> Entry:
        for name in names:
            if name in self.entries:
                return self.entries[name]
        raise CheckpointError(
            f"{owner.name} is quantised, but {' or '.join(names)} is missing; download the model again"
        )

    def declared(self, field: str) -> list[Any]:
        """The values that the config gives to a field of its weight schemes."""
        groups = self.settings.get("config_groups")
        schemes = [g.get("weights") for g in groups.values() if isinstance(g, dict)] if isinstance(groups, dict) else []
        return [s[field] for s in (self.settings, *schemes) if isinstance(s, dict) and s.get(field) is not None]

    def fp8(self, codes: Entry, shape: Shape) -> Encoded:
        codes.expect(shape, dtypes=(torch.float8_e4m3fn,))
        scales = self.partner(codes, f"{codes.name}_scale_inv", f"{codes.name}_scale")  # both multiply
        stack = shape[:-2]
        rows, cols = shape[-2:]
        # The block size comes from the config: with a partial edge block, the ratio of the shapes would be wrong.
        sizes = [*self.declared("weight_block_size"), *self.declared("block_structure")] or [[128, 128]]
        if not all(isinstance(size, list) and len(size) == 2 and all(map(_is_size, size)) for size in sizes):
            raise CheckpointError(f"config.json gives FP8 block sizes {sizes}; each must be two positive numbers")
        blocks = {(*stack, ceil(rows / height), ceil(cols / width)): (height, width) for height, width in sizes}
        if not self.declared("weight_block_size"):  # a scale for each row, or one for the matrix
            blocks |= {(*stack, *grid): (rows, cols) for grid in [(), (1,), (1, 1)]}
            blocks |= {(*stack, *grid): (1, cols) for grid in [(rows,), (rows, 1)]}
        height, width = blocks[scales.expect(*blocks, dtypes=FLOATS).shape]

        def read(index: int | None, span: slice) -> Codes:
            values = codes[index][span].read().view(torch.uint8)
            if values.max() == 0xFF or values.view(torch.int8).max() == 0x7F:
                raise CheckpointError(f"{codes.name} holds a value that is not a number; the file is damaged")
            grid = _finite(scales, index).float().view(ceil(rows / height), -1)
            own = grid[span.start // height : ceil(span.stop / height)]
            return Codes("fp8", values, own, (min(height, len(values)), min(width, cols)))

        return Encoded("fp8", [codes, scales], read, height if height < rows else 1)

    def group_size(self, scales: Entry, groups: int, cols: int) -> int:
        declared = [size for size in (*self.declared("group_size"), *self.declared("q_group_size")) if _is_size(size)]
        for size in (*declared, cols):
            if ceil(cols / size) == groups:
                return min(size, cols)
        if groups and cols % groups == 0 and (not declared or self.settings.get("dynamic")):
            return cols // groups
        raise CheckpointError(
            f"{scales.name} has {groups} groups for {cols} inputs, but config.json has group_size {declared}"
        )

    def compressed(self, name: str, codes: Entry, shape: Shape) -> Encoded:
        """compressed-tensors: signed bytes, or offset codes packed into words."""
        stack = shape[:-2]
        rows, cols = shape[-2:]
        packed = codes.dtype != torch.int8
        if self.method != "compressed-tensors" or ("float" in self.declared("type") and codes.dtype == torch.uint8):
            raise CheckpointError(
                f"{codes.name} is in a quantised format that config.json does not describe or moezoo lacks"
            )
        widths = [bits for bits in (4, 8) if bits in self.declared("num_bits")]
        if not widths:
            raise CheckpointError(f"config.json has num_bits {self.declared('num_bits')}; moezoo reads 4 and 8")
        grids = {(*stack, rows, ceil(cols * bits / 32)): bits for bits in widths} if packed else {shape: 8}
        bits = grids[codes.expect(*grids, dtypes=WORDS if packed else (torch.int8,)).shape]
        scales = self.partner(codes, f"{name}_scale")
        groups = scales.shape[-1] if len(scales.shape) == len(shape) else 1
        size = self.group_size(scales, groups, cols)
        scales.expect(*((*stack, *grid) for grid in [(rows, groups), (rows,), (1, 1), (1,), ()]), dtypes=FLOATS)
        zeros, group_ids, true_shape = (self.entries.get(f"{name}_{part}") for part in ("zero_point", "g_idx", "shape"))
        if self.declared("symmetric") and not any(self.declared("symmetric")):
            zeros = self.partner(codes, f"{name}_zero_point")
        if (
            self.declared("actorder")
            and all(order in ("group", "dynamic") for order in self.declared("actorder"))
            and groups > 1
        ):
            group_ids = self.partner(codes, f"{name}_g_idx")
        if zeros and zeros.dtype == torch.int32:
            zeros.expect((*stack, ceil(rows * bits / 32), groups), dtypes=WORDS)
        elif zeros:
            zeros.expect(scales.shape, dtypes=(torch.int8,))
        if group_ids:
            group_ids.expect((*stack, cols), dtypes=INDICES)

        def read(index: int | None, span: slice) -> Codes:
            stored = codes[index][span].read()
            values = _unpack(stored, bits)[:, :cols] if packed else _offset(stored, bits)
            grid = _finite(scales, index).view(-1, groups).expand(rows, -1)[span]
            points = None
            if zeros and zeros.dtype == torch.int32:
                points = _unpack(zeros[index].read().T, bits)[:, :rows].T[span]
            elif zeros:
                points = _offset(zeros[index].read(), bits).view(-1, groups).expand(rows, -1)[span]
            return _integers(bits, values, grid, size, points, group_ids[index] if group_ids else None)

        entries = [entry for entry in (codes, scales, zeros, group_ids, true_shape) if entry]
        return Encoded(f"int{bits}", entries, read, has_order=group_ids is not None)

    def gptq_or_awq(self, base: str, codes: Entry, rows: int, cols: int) -> Encoded:
        """Both store the matrix transposed. GPTQ packs along the inputs and AWQ along the outputs."""
        awq = self.method == "awq"
        bits = self.settings.get("bits", self.settings.get("w_bit", 4))
        variant = str(self.settings.get("checkpoint_format") or self.settings.get("format") or self.method).lower()
        if awq:
            variant = str(self.settings.get("version") or "gemm").lower()
        if type(bits) is not int or (self.method, variant, bits) not in [
            ("awq", "gemm", 4), *(("gptq", version, width) for version in ("gptq", "gptq_v2") for width in (4, 8))
        ]:  # fmt: skip
            raise CheckpointError(
                f"{codes.name} is packed, and config.json gives {self.method!r}, {variant!r}, {bits!r} bits; "
                "moezoo reads GPTQ (v1 and v2) in 4 or 8 bits and AWQ (gemm) in 4"
            )
        codes.expect((cols, ceil(rows / 8)) if awq else (ceil(cols * bits / 32), rows), dtypes=WORDS)
        scales = self.partner(codes, f"{base}.scales")
        zeros = self.partner(codes, f"{base}.qzeros")
        groups = scales.shape[0] if scales.shape else 0
        size = self.group_size(scales.expect((groups, rows), dtypes=FLOATS), groups, cols)
        zeros.expect((groups, ceil(rows * bits / 32)), dtypes=WORDS)
        reordered = self.settings.get("desc_act") and not self.settings.get("static_groups")
        group_ids = self.partner(codes, f"{base}.g_idx") if reordered else self.entries.get(f"{base}.g_idx")
        if group_ids:
            group_ids.expect((cols,), dtypes=INDICES)

        def along_outputs(entry: Entry) -> Tensor:
            values = _unpack(entry.read(), bits)
            return (values.unflatten(1, (-1, 8))[..., AWQ_PLACES].flatten(1) if awq else values)[:, :rows].T

        def read(index: int | None, span: slice) -> Codes:
            values = along_outputs(codes) if awq else _unpack(codes.read().T, bits)[:, :cols]
            points = along_outputs(zeros) + (variant == "gptq")  # version 1 stores each zero point less one
            return _integers(bits, values[span], _finite(scales).T[span], size, points[span], group_ids)

        entries = [entry for entry in (codes, scales, zeros, group_ids) if entry]
        return Encoded(f"int{bits}", entries, read, has_order=group_ids is not None)


def mxfp4(blocks: Entry, scales: Entry, shape: Shape) -> Encoded:
    grid = *shape[:-1], ceil(shape[-1] / GROUP)
    blocks.expect((*grid, GROUP // 2), dtypes=BYTES)
    scales.expect(grid, dtypes=(torch.uint8, torch.float8_e8m0fnu))

    def read(index: int | None, span: slice) -> Codes:
        exponents = scales[index][span].read().view(torch.uint8)
        if exponents.max() == 0xFF:
            raise CheckpointError(f"{scales.name} holds a scale that is not a number; the file is damaged")
        pairs = blocks[index][span].read().flatten(1)
        if shape[-1] % GROUP:
            return Codes("mxfp4", split_pairs(pairs)[:, : shape[-1]], exponents)
        return Codes("mxfp4", pairs, exponents, paired=True)

    return Encoded("mxfp4", [blocks, scales], read)


def _is_size(value: object) -> bool:
    return type(value) is int and value > 0


def _finite(scales: Entry, index: int | None = None) -> Tensor:
    values = scales[index].read()
    if not values.isfinite().all():
        raise CheckpointError(f"{scales.name} holds a scale that is infinite or not a number; the file is damaged")
    return values.float() if values.dtype == torch.float64 else values


def _unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> uint8 [rows, codes], counting from the low end of each word."""
    data = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else split_pairs(data)


def _offset(signed: Tensor, bits: int) -> Tensor:
    return signed.view(torch.uint8) + (1 << (bits - 1))


def _integers(
    bits: int, values: Tensor, scales: Tensor, size: int, zeros: Tensor | None, group_ids: Entry | None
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
