"""Writes a checkpoint again in each published quantised format, beside a float32 twin with the same values."""

import json
import re
import shutil

import pytest
import tiny
import torch
from torch.nn.functional import pad

PROJECTION = re.compile(r"\.(self_attn|mlp|feed_forward|mamba)\..*(?<!weights)_proj(_with_mqa)?\.weight$")


def fp8(weight, block, scale_name, scale_shape=None):
    rows, cols = weight.shape
    height, width = (block[0] or len(weight), block[1] or weight.shape[1])
    blocks = pad(weight, (0, -cols % width, 0, -rows % height)).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scale = blocks.abs().amax((1, 3)) / 448
    scale *= 1 + 2 * torch.rand(scale.shape)  # equal scales would hide a misplaced one
    full = scale.repeat_interleave(height, 0).repeat_interleave(width, 1)[:rows, :cols]
    codes = (weight / full).to(torch.float8_e4m3fn)
    return {
        "weight": codes,
        scale_name: scale if scale_shape is None else scale.reshape(scale_shape),
    }, codes.float() * full


def integers(weight, bits, size, symmetric, reorder, scale_dtype=torch.float16):
    """Unsigned codes, scales and zeros [out, group], each input's group, and the values."""
    rows, cols = weight.shape
    groups = torch.arange(cols) // (size if size > 0 else cols)
    groups = groups[torch.randperm(cols)] if reorder else groups
    grid = (rows, int(groups.max()) + 1)
    middle = 2 ** (bits - 1)
    scales = (weight.abs().max() / (middle - 3) * (1 + torch.rand(grid) / 2)).to(scale_dtype)
    zeros = torch.full(grid, middle) if symmetric else middle + torch.randint(-2, 2, grid)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2 * middle - 1).long()
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups].float()


def words(codes, bits, order=None):
    """Along the last axis, from the low end of each 32-bit word."""
    count = 32 // bits
    parts = pad(codes, (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))[..., order or list(range(count))]
    return (parts << bits * torch.arange(count)).sum(-1).int()


def gptq(weight, bits=4, size=32, symmetric=False, reorder=False, version=1):
    codes, scales, zeros, groups, values = integers(weight, bits, size, symmetric, reorder)
    stored = dict(
        qweight=words(codes, bits).T,
        qzeros=words(zeros.T, bits) - (version == 1) * words(torch.ones_like(zeros.T), bits),
        scales=scales.T,
        g_idx=groups.int(),
    )
    return stored, values


def awq(weight):
    codes, scales, zeros, _, values = integers(weight, 4, 32, False, False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return dict(qweight=words(codes.T, 4, order), qzeros=words(zeros.T, 4, order), scales=scales.T), values


def compressed(weight, bits, size, symmetric, reorder=False, packed=True):
    """Packed and dequantised by the format's own package."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    codes, scales, zeros, groups, values = integers(weight, bits, size, symmetric, reorder, torch.bfloat16)
    codes, zeros = ((x - 2 ** (bits - 1)).to(torch.int8) for x in (codes, zeros))
    if not reorder and (size < 0 or weight.shape[1] % size == 0):
        grouping = dict(strategy="group", group_size=size) if size > 0 else dict(strategy="channel")
        arguments = QuantizationArgs(num_bits=bits, symmetric=symmetric, **grouping)
        assert torch.equal(dequantize(codes, scales.float(), zeros, arguments), values)
    stored = (
        dict(weight_packed=pack_to_int32(codes, bits), weight_shape=torch.tensor(weight.shape))
        if packed
        else dict(weight=codes)
    )
    stored |= dict(weight_scale=scales) | (dict(weight_g_idx=groups.int()) if reorder else {})
    return stored | (
        {} if symmetric else dict(weight_zero_point=pack_to_int32(zeros, bits, 0) if packed else zeros)
    ), values


def scheme(**weights):
    return dict(
        quant_method="compressed-tensors", config_groups=dict(group_0=dict(targets=["Linear"], weights=weights))
    )


def integer_scheme(bits, size, symmetric, **options):
    settings = scheme(type="int", num_bits=bits, group_size=size if size > 0 else None, symmetric=symmetric)
    return lambda weight: compressed(weight, bits, size, symmetric, **options), settings


def block_fp8(*block):
    return lambda weight: fp8(weight, block, "weight_scale_inv"), dict(quant_method="fp8", weight_block_size=block)


GPTQ = dict(quant_method="gptq", bits=4, group_size=32)
# name: (matrix -> its stored tensors and their values, quantization_config)
SOURCES = {
    "fp8-128": block_fp8(128, 128),
    "fp8-ragged": block_fp8(20, 32),
    "fp8-fine": block_fp8(16, 16),
    "fp8-channel": (lambda w: fp8(w, (1, 0), "weight_scale"), scheme(type="float", num_bits=8, strategy="channel")),
    "fp8-channel-flat": (lambda w: fp8(w, (1, 0), "weight_scale", [-1]), scheme(type="float", num_bits=8)),
    "fp8-tensor": (lambda w: fp8(w, (0, 0), "weight_scale", []), dict(quant_method="fp8")),
    "gptq": (gptq, GPTQ),
    "gptq-v2": (lambda w: gptq(w, version=2, size=64), GPTQ | dict(checkpoint_format="gptq_v2", group_size=64)),
    "gptq-ordered": (lambda w: gptq(w, symmetric=True, reorder=True), GPTQ | dict(desc_act=True, sym=True)),
    "gptq-int8": (lambda w: gptq(w, bits=8, size=-1), GPTQ | dict(bits=8, group_size=-1)),
    "awq": (awq, dict(quant_method="awq", bits=4, group_size=32, version="GEMM", zero_point=True)),
    "compressed-int4": integer_scheme(4, 32, True),
    "compressed-int4-zeros-ordered": integer_scheme(4, 32, False, reorder=True),
    "compressed-int8-zeros": integer_scheme(8, 32, False),
    "compressed-int8-plain": integer_scheme(8, -1, True, packed=False),
    "compressed-int8-plain-zeros": integer_scheme(8, -1, False, packed=False),
}


def quantized_pair(source, folder, target, only=PROJECTION):
    """Returns the quantised folder and its twin."""
    encode, settings = SOURCES[source]
    stored = tiny.read(folder)
    values = tiny.read(folder)
    for name in [name for name in values if only.search(name) and "visual" not in name]:
        parts, values[name] = encode(stored.pop(name))
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    quantised = tiny.store(shutil.copytree(folder, target / "quantised"), stored, json.loads(json.dumps(settings)))
    return quantised, tiny.store(shutil.copytree(folder, target / "twin"), values)
