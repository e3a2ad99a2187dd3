"""AWQ's GEMM layout: the matrix transposed, with its codes packed along the outputs."""

from math import ceil

from torch import Tensor

from moezoo.errors import CheckpointError
from moezoo.formats.weights import Codes
from moezoo.loaders.encodings.integers import integer_codes
from moezoo.loaders.encodings.stored import FLOATS, WORDS, Encoded, Shape, Stored, finite, held_as, unpack
from moezoo.loaders.files import Entry

PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # output i of eight sits in this nibble


def find(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    base = name.removesuffix(".weight")
    codes = stored.entries.get(f"{base}.qweight")
    if not codes or len(shape) != 2:
        return None
    rows, cols = shape
    version = stored.word("version")
    if "awq" in stored.word("quant_method") and version.startswith("gemv"):  # a square matrix has the same shape
        raise CheckpointError(f"{codes.name} is in AWQ's {version!r} layout; moezoo reads 'gemm'")
    if codes.shape != (cols, ceil(rows / 8)):
        return None
    codes.expect(codes.shape, dtypes=WORDS)
    scales = stored.partner(codes, f"{base}.scales")
    groups = scales.shape[0] if scales.shape else 0
    size = stored.group_size(scales.expect((groups, rows), dtypes=FLOATS), groups, cols)
    zeros = stored.partner(codes, f"{base}.qzeros").expect((groups, ceil(rows / 8)), dtypes=WORDS)

    def by_output(entry: Entry) -> Tensor:
        return unpack(entry.read(), 4).unflatten(1, (-1, 8))[..., PLACES].flatten(1)[:, :rows].T

    def read(index: int | None, span: slice) -> Codes:
        return integer_codes(4, by_output(codes)[span], finite(scales).T[span], size, by_output(zeros)[span])

    return Encoded(held_as("int4", size, cols), [codes, scales, zeros], read)
