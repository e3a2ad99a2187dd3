"""What the readers share: a checkpoint's tensors with the config's word on them, and the form of a reader's answer."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.repack import Repacking
from moezoo.formats.weights import GROUP, Codes, Weight, split_pairs
from moezoo.loaders.files import Entry

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
BYTES = (torch.uint8,)
WORDS = (torch.int32,)
Shape = tuple[int, ...]


class InFile(NamedTuple):
    """Matrices whose rows lie in a file in their order, so that any one can be read and used with no other work."""

    entry: Entry
    repacking: Repacking | None  # of its blocks; None for floats


@dataclass(frozen=True)
class Encoded:
    format: str
    entries: list[Entry]
    read: Callable[[int | None, slice], Tensor | Codes]  # (index in a stack, span of rows) -> [out, in]
    row_step: int = 1  # a span starts at a multiple of this
    has_order: bool = False  # each input's group is stored, so a group's inputs may be scattered
    by_rows: bool = False  # a span of rows is read without the others
    read_packed: Callable[[], Weight] | None = None  # all of it at once, where that is faster
    in_file: InFile | None = None


class Stored:
    def __init__(self, entries: dict[str, Entry], settings: Any) -> None:
        """`settings` is the config's quantization_config."""
        self.entries = entries
        self.settings = settings or {}
        if not isinstance(self.settings, dict):
            raise CheckpointError(f"config.json's quantization_config must be an object, not {settings!r}")
        for field in ("transform_config", "rotation", "rotation_config", "sparsity_config"):
            value = self.settings.get(field)
            if value and not (isinstance(value, dict) and value.get("format") == "dense"):
                raise CheckpointError(f"config.json's quantization_config has a {field}, which moezoo does not apply")

    def word(self, *fields: str) -> str:
        """The first of these settings that is given, in lower case."""
        return next((str(self.settings[field]).lower() for field in fields if self.settings.get(field)), "")

    def declared(self, field: str) -> list[Any]:
        """The values that the config gives to a field, for all weights or for some."""
        schemes = [self.settings]
        for table in ("config_groups", "dynamic", "extra_config"):
            rules = self.settings.get(table)
            for rule in rules.values() if isinstance(rules, dict) else ():
                schemes.append(rule.get("weights", rule) if isinstance(rule, dict) else None)
        return [scheme[field] for scheme in schemes if isinstance(scheme, dict) and scheme.get(field) is not None]

    def likely_format(self, is_stack: bool) -> str | None:
        """Of a block's matrix, or a stack of experts, going by the config alone. None stands for floats."""
        if self.word("quant_method") == "mxfp4":
            return "mxfp4" if is_stack else None
        if is_stack and self.word("expert_dtype") == "fp4":
            return "mxfp4"
        if "nvfp4" in self.word("quant_algo", "format"):
            return "nvfp4"
        widths = [bits for field in ("bits", "w_bit", "num_bits") for bits in self.declared(field)]
        if is_stack and 4 in widths:  # of several widths, the experts have the narrowest
            return "nvfp4" if "float" in self.declared("type") else "int4"
        return None if not self.settings else "int4" if widths[:1] == [4] else "fp8"

    def hint(self) -> str:
        """For an error about a tensor that no reader knew."""
        method = self.word("quant_method")
        return f" (config.json has quant_method {method!r}; docs/loading.md lists what moezoo reads)" if method else ""

    def typed(self, name: str, *dtypes: torch.dtype) -> Entry | None:
        entry = self.entries.get(name)
        return entry if entry and entry.dtype in dtypes else None

    def partner(self, owner: Entry, *names: str) -> Entry:
        for name in names:
            if name in self.entries:
                return self.entries[name]
        raise CheckpointError(f"{owner.name} is quantised, but {' or '.join(names)} is missing{self.hint()}")

    def group_size(self, scales: Entry, groups: int, cols: int) -> int:
        """The shapes cannot tell it alone where the last group is partial."""
        declared = [size for size in (*self.declared("group_size"), *self.declared("q_group_size")) if is_size(size)]
        for size in (*declared, cols):
            if ceil(cols / size) == groups:
                return min(size, cols)
        if groups and cols % groups == 0 and not declared:
            return cols // groups
        raise CheckpointError(
            f"{scales.name} has {groups} groups for {cols} inputs, but config.json has group_size {declared}"
        )


def is_size(value: object) -> bool:
    return type(value) is int and value > 0


def held_as(format: str, width: int, cols: int) -> str:
    """No kernel has a scale for less than a group."""
    return format if width % GROUP == 0 or width >= cols else "float32"


def code_bits(codes: Entry, shapes: Callable[[int], Shape]) -> int:
    """Of codes that are packed into words. `shapes` gives the tensor's shape for a width."""
    for bits in (4, 8):
        if codes.shape == shapes(bits):
            return bits
    for bits in (1, 2, 3, 5, 6, 7):
        if codes.shape == shapes(bits):
            raise CheckpointError(f"{codes.name} has codes of {bits} bits; in this encoding moezoo reads 4 and 8")
    raise codes.wrong_shape(shapes(4), shapes(8))


def finite(scales: Entry, index: int | None = None) -> Tensor:
    values = scales[index].read()
    if not values.float().isfinite().all():
        raise CheckpointError(f"{scales.name} holds a scale that is infinite or not a number; the file is damaged")
    return values.float() if values.dtype == torch.float64 else values


def unpack(words: Tensor, bits: int) -> Tensor:
    """[rows, words] -> uint8 [rows, codes], counting from the low end of each word."""
    data = words.reshape(-1).view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else split_pairs(data)
