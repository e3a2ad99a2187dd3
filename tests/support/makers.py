"""Quantises a checkpoint with each encoding's makers' own code: python makers.py MAKER SOURCE OUT.

It is a program because importing those packages changes transformers. Each folder that it writes under OUT has
`expected.pt`: the values that the makers' own reader gives for each matrix, or their own model's logits.
"""

import shutil
import sys
from pathlib import Path

import tiny
import torch
from quantized import PROJECTION


def write(source, out, encode, settings):
    tensors, values = tiny.read(source), tiny.read(source)
    for name in filter(PROJECTION.search, values):
        parts, values[name] = encode(name, tensors.pop(name))
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    tiny.store(shutil.copytree(source, out), tensors, settings)
    torch.save(values, out / "expected.pt")


def auto_round(source, out):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def grid(weight, bits):
        linear = torch.nn.Linear(*reversed(weight.shape), bias=False)
        linear.weight.data = weight
        shape = len(weight), weight.shape[1] // 32
        scales = 2.0 ** torch.randint(-bits - 1, -bits + 1, shape)  # powers of two, so that float16 rounds nothing
        return linear, scales, 2.0 ** (bits - 1) + torch.randint(-2, 3, shape)

    def gptq(module):
        def encode(name, weight):
            bits = 4 if ".experts." in name else 8
            packed = module.QuantLinear(bits, 32, weight.shape[1], len(weight), False)
            packed.device = "cpu"
            packed.pack(*grid(weight, bits), device="cpu")
            parts = {part: getattr(packed, part) for part in ("qweight", "qzeros", "scales")}
            return parts, packed(torch.eye(weight.shape[1])).T.float()

        return encode

    def awq(name, weight):
        linear, scales, zeros = grid(weight, 4)
        packed = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.T, zeros=zeros.T, device="cpu")
        parts = {part: getattr(packed, part) for part in ("qweight", "qzeros", "scales")}
        return parts, dequantize_gemm(*parts.values(), 4, 32).T.float()

    sizes = dict(bits=4, group_size=32, sym=False)
    for name, encode, settings in [
        ("gptq", gptq(qlinear_torch_zp), dict(quant_method="gptq", dynamic={"+:.*attn.*": dict(bits=8)})),
        ("as-gptq", gptq(qlinear_torch_zp), dict(quant_method="auto-round", packing_format="auto_round:auto_gptq")),
        ("own", gptq(qlinear_torch), dict(quant_method="auto-round", packing_format="auto_round")),
        ("as-awq", awq, dict(quant_method="auto-round", packing_format="auto_round:auto_awq")),
    ]:
        write(source, out / name, encode, sizes | settings)


def modelopt(source, out):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def fp8(name, weight):
        packed, scale = FP8QTensor.quantize(weight)
        parts = dict(weight=packed._quantized_data, weight_scale=scale.reshape(()), input_scale=torch.tensor(0.1))
        return parts, packed.dequantize(scale=scale)

    def nvfp4(name, weight):
        packed, scale, overall = NVFP4QTensor.quantize(weight * (1 + 3 * torch.rand(len(weight), 1)) / 2.5, 16)
        parts = dict(weight=packed._quantized_data, weight_scale=scale, weight_scale_2=overall)
        return parts, packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})

    write(source, out / "fp8", fp8, dict(quant_method="modelopt", quant_algo="FP8"))
    write(source, out / "nvfp4", nvfp4, None)  # its older exports describe themselves only in hf_quant_config.json


def compressed_tensors(source, out):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    for format, preset in [("nvfp4-pack-quantized", "NVFP4A16"), ("mxfp4-pack-quantized", "MXFP4A16")]:
        scheme = preset_name_to_scheme(preset, ["Linear"])
        compressor = BaseCompressor.get_value_from_registry(format)

        def encode(name, weight, scheme=scheme, compressor=compressor, is_nvfp4=preset == "NVFP4A16"):
            overall = generate_gparam(*weight.aminmax()) if is_nvfp4 else None
            ranges = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=-1)
            scale, _ = calculate_qparams(*ranges, scheme.weights, overall)
            given = dict(weight=weight, weight_scale=scale) | (dict(weight_global_scale=overall) if is_nvfp4 else {})
            parts = compressor.compress(given, scheme)
            return parts, compressor.decompress(parts, scheme)["weight"].float()

        write(source, out / preset, encode, dict(quant_method="compressed-tensors", format=format))


def mlx(source, out):
    import mlx.core as mx
    from helpers import prompt
    from mlx_lm import convert, load

    for folder in source.iterdir():
        for mode, bits, size in [("affine", 4, 32), ("affine", 8, 64), ("mxfp4", 4, 32)]:
            target = out / f"{folder.name}-{mode}{bits}"
            convert(str(folder), str(target), quantize=True, q_group_size=size, q_bits=bits, q_mode=mode)
            logits = load(str(target))[0](mx.array(prompt().tolist()))
            torch.save(torch.tensor(logits.tolist()), target / "expected.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
