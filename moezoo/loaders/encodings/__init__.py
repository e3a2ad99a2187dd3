"""How publishers store a matrix in safetensors. Each encoding has a reader, which knows it by the tensors present.

A reader checks the headers; the bytes are read later. docs/loading.md lists the encodings.
"""

from moezoo.loaders.encodings import awq, compressed, floats, fp4, fp8, gptq, mlx
from moezoo.loaders.encodings.stored import FLOATS, Encoded, Shape, Stored

__all__ = ["FLOATS", "Encoded", "Stored", "find_encoded"]

READERS = (fp8.find, fp4.find_nvfp4, fp4.find_mxfp4, mlx.find, compressed.find, awq.find, gptq.find)


def find_encoded(stored: Stored, name: str, shape: Shape, transposed: bool = False) -> Encoded | None:
    """The matrix, or stack, of this logical shape that is stored under `name`; None if there is none."""
    if not (transposed and name in stored.entries):  # only floats are stored [in, out]
        for find in READERS:
            if encoded := find(stored, name, shape):
                return encoded
    return floats.find(stored, name, shape, transposed)
