"""MLX's affine quantisation: code * scale + bias, with the codes packed along the inputs."""

from dataclasses import replace

import torch

from moezoo.errors import CheckpointError
from moezoo.formats.weights import Codes
from moezoo.loaders.encodings.stored import FLOATS, Encoded, Shape, Stored, code_bits, finite, held_as
from moezoo.loaders.files import Entry


def find(stored: Stored, name: str, shape: Shape) -> Encoded | None:
    codes = stored.typed(name, torch.uint32)
    base = name.removesuffix(".weight")
    if not codes or f"{base}.biases" not in stored.entries:
        return None
    cols = shape[-1]
    bits = code_bits(codes, lambda bits: (*shape[:-1], -(-cols * bits // 32)))
    scales = stored.partner(codes, f"{base}.scales")
    groups = scales.shape[-1] if scales.shape else 0
    if not groups or cols % groups or cols % 8:
        raise CheckpointError(f"{scales.name} has {groups} groups, which do not divide {cols} inputs")
    scales.expect((*shape[:-1], groups), dtypes=FLOATS)
    biases = stored.entries[f"{base}.biases"].expect(scales.shape, dtypes=(scales.dtype,))
    format = f"affine{bits}"

    def read(index: int | None, span: slice) -> Codes:
        data = codes[index][span].read().view(torch.uint8)
        mins = -finite(biases[index][span])
        return Codes(format, data, finite(scales[index][span]), (1, cols // groups), paired=bits == 4, mins=mins)

    return Encoded(held_as(format, cols // groups, cols), [codes, scales, biases], read, by_rows=True)


def by_head(entries: dict[str, Entry]) -> dict[str, Entry]:
    """MLX splits latent attention's kv_b_proj into two stacks with a matrix for each head. We hold each as one."""
    return {
        name: replace(entry, shape=(entry.shape[0] * entry.shape[1], entry.shape[2]))
        for name, entry in entries.items()
        if (".embed_q." in name or ".unembed_out." in name) and len(entry.shape) == 3
    }
