"""GPTQ, which AutoRound also writes: the matrix transposed, with its codes packed along the inputs."""

from math import ceil

from moezoo.errors import CheckpointError
from moezoo.formats.weights import Codes
from moezoo.loaders.encodings.integers import INDICES, integer_codes
from moezoo.loaders.encodings.stored import FLOATS, WORDS, Encoded, Shape, Stored, code_bits, finite, held_as, unpack

ONES = {4: 0x11111111, 8: 0x01010101}  # a 1 in each code of a word


def find(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    base = name.removesuffix(".weight")
    codes = stored.entries.get(f"{base}.qweight")
    if not codes or len(shape) != 2:
        return None
    rows, cols = shape
    lowers_zeros = is_version_1(stored, codes.name)
    bits = code_bits(codes, lambda bits: (ceil(cols * bits / 32), rows))
    codes.expect(codes.shape, dtypes=WORDS)
    scales = stored.partner(codes, f"{base}.scales")
    groups = scales.shape[0] if scales.shape else 0
    size = stored.group_size(scales.expect((groups, rows), dtypes=FLOATS), groups, cols)
    zeros = stored.partner(codes, f"{base}.qzeros").expect((groups, ceil(rows * bits / 32)), dtypes=WORDS)
    group_ids = stored.entries.get(f"{base}.g_idx")
    if stored.settings.get("desc_act") and not stored.settings.get("static_groups"):
        group_ids = stored.partner(codes, f"{base}.g_idx")
    if group_ids:
        group_ids.expect((cols,), dtypes=INDICES)

    def read(index: int | None, span: slice) -> Codes:
        values = unpack(codes.read().T, bits)[:, :cols]
        # Writers subtract from the whole word, so a zero point of 0 borrows from its neighbour.
        points = unpack(zeros.read() + ONES[bits] * lowers_zeros, bits)[:, :rows].T
        return integer_codes(bits, values[span], finite(scales).T[span], size, points[span], group_ids)

    entries = [entry for entry in (codes, scales, zeros, group_ids) if entry]
    return Encoded(held_as(f"int{bits}", size, cols), entries, read, has_order=group_ids is not None)


def is_version_1(stored: Stored, name: str) -> bool:
    """It stores each zero point less one. Only the config tells."""
    if stored.word("quant_method").replace("_", "-").endswith("auto-round"):
        packing = stored.word("packing_format", "backend")
        return "gptq" in packing and "gptqmodel" not in packing
    variant = stored.word("checkpoint_format", "format") or "gptq"
    if variant not in ("gptq", "gptq_v2"):
        raise CheckpointError(f"{name} is in GPTQ's {variant!r} layout; moezoo reads 'gptq' and 'gptq_v2'")
    return variant == "gptq"
