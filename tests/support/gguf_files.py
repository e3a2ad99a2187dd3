"""GGUF files made with the `gguf` package's own reader, writer and quantisers."""

import gguf
import numpy as np
from blocks import TYPES, dequantized, random_blocks
from gguf import GGMLQuantizationType as Type


def read(path):
    """{key: (value, its types)}, and {name: float32 values}"""
    reader = gguf.GGUFReader(path)
    keys = {name: (field.contents(), field.types) for name, field in reader.fields.items() if name[:5] != "GGUF."}
    return keys, {
        t.name: np.array(t.data if t.tensor_type == Type.I32 else gguf.quants.dequantize(t.data, t.tensor_type))
        for t in reader.tensors
    }


def write(path, keys, tensors, **options):
    """A tensor is float32 values, or (data, type)."""
    keys = dict(keys)
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture")[0], **options)
    for name, (value, types) in keys.items():
        writer.add_key_value(name, value, *types)
    if "general.alignment" in keys:
        writer.data_alignment = keys["general.alignment"][0]
    for name, tensor in tensors.items():
        data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def rewrite(source, path, type_of, twin=None, **options):
    """With its matrices in other types. Where the package has no quantiser, they get random blocks.

    `twin` is where to write the same values in float32.
    """
    keys, values = read(source)
    rng = np.random.default_rng(0)
    tensors = dict(values)
    for name, matrix in values.items():
        type = type_of(name)
        if matrix.ndim < 2 or name.endswith(".bias") or matrix.shape[-1] % gguf.GGML_QUANT_SIZES[Type[type]][0]:
            continue
        if matrix.dtype == np.int32:  # a table of ids
            continue
        if type == "I8":
            tensors[name] = matrix.astype(np.int8), Type.I8
        elif type in TYPES and (type.startswith("IQ") or type.endswith("_K")):
            data = random_blocks(rng, type, *matrix.shape)
            tensors[name], values[name] = (data.reshape(*matrix.shape[:-1], -1), Type[type]), dequantized(type, data)
        else:
            data = gguf.quants.quantize(matrix, Type[type])
            tensors[name], values[name] = (data, Type[type]), gguf.quants.dequantize(data, Type[type])
    if twin:
        write(twin, keys, values)
    return write(path, keys, tensors, **options)


TEXT = (
    "It's 1234567 o'clock,  WE'LL see:\r\n\tdef fooBar(x):  return x/2  # 42%\n\nÉté 日本語 привет 🙂👩‍🔬 ١٢٣ हिन्दी  9"
)
