"""Kernel calls with their right answers, worked out in float64 NumPy. Real and emulated CPUs run the same ones.

A case is a function of (ops, handle) that makes its calls and yields (name, result, expected, allowed error).
An emulator fills the results in later, so nothing here may read them.
"""

import itertools
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import transformers
from blocks import TYPES, dequantized
from blocks import random_blocks as random_gguf

from moezoo.formats import native
from moezoo.formats.native import as_array
from moezoo.formats.quantize import quantize
from moezoo.formats.repack import INVERTED
from moezoo.formats.weights import Codes, Weight, quantized_format, split_pairs
from moezoo.kernels import _native
from moezoo.ops.matrices import handle

FIRST_FORMATS = ["float32", "bfloat16", "float16", "fp8", "int8", "int5", "int4", "mxfp4"]
# GGUF's types go by their own names, and hold what its package says that they do.
FORMATS = [
    *FIRST_FORMATS,
    "int6",
    "int3",
    "affine8",
    "affine4",
    "nvfp4",
    "nl4",
    "nl3",
    "nl2",
    *(name for name in TYPES if name != "MXFP4"),
]
TILE_EDGES = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 33]  # tokens
ACTIVATIONS = [(1, 1, math.inf, 0), (1.3, 1, 0.8, 0), (1, 1.702, 0.9, 1)]  # SwiGLU, clamped, GPT-OSS's
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def floats(rng, *shape, scale=1.0):
    return (scale * rng.standard_normal(shape)).astype(np.float32)


def fp8_values(codes):
    exponent, fraction = (codes >> 3 & 15).astype(int), codes & 7
    return np.where(codes & 128, -1, 1) * np.where(
        exponent > 0, (8 + fraction) * 2.0 ** (exponent - 10), fraction * 2.0**-9
    )


def random_matrix(rng, format, rows, cols, variant=0):
    """A Weight and its values. The codes span their whole range; `variant` varies groups, zeros and scale types."""
    if "float" in format:
        values = torch.from_numpy(floats(rng, rows, cols, scale=cols**-0.5)).to(getattr(torch, format))
        return Weight.of(values), values.double().numpy()
    if format in TYPES:
        return gguf_matrix(rng, format, rows, cols)
    if format == "nvfp4":
        return nvfp4_matrix(rng, rows, cols)
    if format.startswith("nl"):
        return table_matrix(rng, format, rows, cols)
    bits = int(format[-1])
    height, width = (
        (1, 32)
        if format == "mxfp4"
        else ([8, 1, 128][variant % 3] if format == "fp8" else 1, [32, 64, 128][variant % 3])
    )
    grid = -(-rows // height), -(-cols // width)
    codes = rng.integers(0, 1 << bits, (rows, cols), dtype=np.uint8)
    zeros = mins = None
    if format == "mxfp4":
        scales = torch.from_numpy(rng.integers(120, 125, grid, dtype=np.uint8))
        factors = 2.0 ** (scales.double().numpy() - 127)
    else:
        size = (100 if format == "fp8" else 0.29 * 2**bits) * cols**0.5
        dtype = torch.float32 if format == "fp8" else [torch.bfloat16, torch.float16, torch.float32][variant % 3]
        scales = torch.from_numpy(rng.uniform(0.5, 1.5, grid) / size).to(dtype)
        factors = scales.double().numpy()

    def spread(blocks):
        return blocks.repeat(height, 0).repeat(width, 1)[:rows, :cols]

    if format == "fp8":
        codes[codes & 127 == 127] = 1  # the two NaNs
        levels = fp8_values(codes)
    elif format == "mxfp4":
        levels = FP4[codes]
    elif "affine" in format:
        mins = torch.from_numpy(factors * 2**bits * rng.uniform(0.3, 0.7, grid)).to(dtype)
        levels = codes - spread(mins.double().numpy() / factors)
    elif variant % 2:
        zeros = torch.from_numpy(rng.integers(100 if format == "int8" else 40, 150, grid, dtype=np.uint8))
        levels = codes - spread(zeros.double().numpy()) / max(1, 128 >> bits)
    else:
        levels = codes - 2.0 ** (bits - 1)
    return Codes(format, torch.from_numpy(codes), scales, (height, width), zeros, mins=mins).pack(), levels * spread(
        factors
    )


def gguf_matrix(rng, name, rows, cols):
    """Whole blocks, of which the first `cols` inputs are kept."""
    blocks = TYPES[name]
    data = random_gguf(rng, name, rows, cols + -cols % blocks.inputs, kept=cols)
    values = dequantized(name, data)
    whole = blocks.repacking.empty(values.shape)
    blocks.repacking.fill(torch.from_numpy(data), whole)
    layouts = quantized_format(whole.format).part_layouts((rows, cols + -cols % 32), whole.block)
    parts = {name: part[:, : layouts[name].shape[1]].contiguous() for name, part in whole.parts.items()}
    return replace(whole, shape=(rows, cols), **parts), values[:, :cols].astype(float)


def nvfp4_matrix(rng, rows, cols):
    codes = rng.integers(0, 16, (rows, cols), dtype=np.uint8)
    subscales = rng.integers(48, 64, (rows, 2 * -(-cols // 32)), dtype=np.uint8)
    scales = (rng.uniform(0.2, 0.5, (rows, 1)) * cols**-0.5).astype(np.float32)
    parts = map(torch.from_numpy, (codes, scales))
    weight = Codes("nvfp4", *parts, (1, cols), subscales=torch.from_numpy(subscales)).pack()
    return weight, FP4[codes] * fp8_values(subscales).repeat(16, 1)[:, :cols] * scales


def table_matrix(rng, format, rows, cols):
    levels = np.array(quantized_format(format).levels)
    codes = rng.integers(0, len(levels), (rows, cols), dtype=np.uint8)
    subscales = rng.integers(-127, 128, (rows, -(-cols // 32)), dtype=np.int8)
    scales = torch.from_numpy(rng.uniform(0.5, 1.5, (rows, 1)) / 70 / levels.std() * cols**-0.5).bfloat16()
    matrix = Codes(
        format, torch.from_numpy(codes), scales, (1, cols), subscales=torch.from_numpy(subscales.view(np.uint8))
    )
    return matrix.pack(), levels[codes] * subscales.repeat(32, 1)[:, :cols] * scales.double().numpy()


def product_bound(x, values, format, exact):
    """float32 sums, and in a rounding path half a step of each input: 1/254 of twice its group's largest."""
    bound = 2e-6 * (np.abs(x) @ np.abs(values).T) + 1e-7
    if exact or format in ("float32", "float16"):
        return bound
    if format in ("bfloat16", "fp8"):
        return bound + 2.0**-8 * (np.abs(x) @ np.abs(values).T)
    largest = np.maximum.reduceat(np.abs(x), range(0, x.shape[-1], 32), -1).repeat(32, -1)[..., : x.shape[-1]]
    # Independent rounding errors add in squares; six standard deviations of their sum.
    return 10 * bound + 6 * np.sqrt((2 * largest / 127) ** 2 / 12 @ (values**2).T)


def gradient_bound(x, values, format, exact):
    """`values` is a transposed matrix, whose rows may be rounded as the inputs are."""
    return product_bound(x, values, format, exact) + (0 if exact else product_bound(values, x, format, exact).T)


def gradient_cases(ops, handle, format, exact):
    rng = np.random.default_rng(22)
    for variant, (tokens, rows, cols) in enumerate([(3, 33, 70), (24, 290, 33), (41, 31, 64), (193, 32, 5)]):
        (weight, values), x = random_matrix(rng, format, rows, cols, variant), floats(rng, tokens, rows)
        bound = gradient_bound(x, values.T, format, exact)
        yield f"gradient {tokens} x {rows} x {cols}", ops.linear_gradient(x, handle(weight)), x @ values, bound


def linear_cases(ops, handle, format, exact, shapes):
    rng = np.random.default_rng(1)
    for variant, (tokens, rows, cols) in enumerate(shapes):
        weight, values = random_matrix(rng, format, rows, cols, variant)
        x, bias = floats(rng, tokens, cols), floats(rng, rows) if variant % 4 else None
        out = ops.linear(x, handle(weight, None if bias is None else torch.from_numpy(bias)))
        yield (
            f"linear {tokens} x {rows} x {cols}",
            out,
            x @ values.T + (0 if bias is None else bias),
            product_bound(x, values, format, exact) + 3e-7,
        )


def precise_cases(ops, handle, format):
    rng = np.random.default_rng(7)
    for tokens in (1, 8, 9, 96, 97):
        (weight, values), x = random_matrix(rng, format, 33, 70, tokens), floats(rng, tokens, 70)
        bound = product_bound(x, values, format, True) + product_bound(x, values, format, False) / 100
        yield f"precise {tokens}", ops.linear(x, handle(weight), 0, True), x @ values.T, bound


def head_cases(ops, handle, format, exact):
    rng = np.random.default_rng(2)
    for variant, (tokens, heads, step, start, stop, cols) in enumerate(
        [(1, 3, 44, 0, 24, 40), (13, 3, 44, 24, 44, 70), (2, 2, 320, 32, 320, 33), (1, 3, 80, 16, 64, 290)]
    ):
        weight, values = random_matrix(rng, format, heads * step, cols, variant)
        parts = values.reshape(heads, step, cols)[:, start:stop]
        x, back = floats(rng, tokens, heads, cols), floats(rng, tokens, heads, stop - start)
        bound = np.stack([product_bound(x[:, h], parts[h], format, exact) for h in range(heads)], 1)
        yield (
            "per head",
            ops.head_linear(x, handle(weight), start, stop, False),
            np.einsum("thc,hrc->thr", x, parts),
            bound,
        )
        yield (
            "transposed",
            ops.head_linear(back, handle(weight), start, stop, True),
            np.einsum("thr,hrc->thc", back, parts),
            1e-5,
        )


def lookup_cases(ops, handle, format):
    rng = np.random.default_rng(14)
    for variant, cols in enumerate((1, 32, 77)):
        (weight, values), ids = random_matrix(rng, format, 70, cols, variant), np.array([69, 0, 33, 33, 17])
        floor = 0 if weight.mins is None else np.abs(values).max()  # a minimum may all but cancel the product
        yield "lookup", ops.lookup(ids, handle(weight)), values[ids], 2e-7 * (np.abs(values[ids]) + floor)
    share = values[[69, 0, 0, 0]] * np.array([[1], [1], [0], [0]])  # other ranks hold the last two
    ids = np.array([169, 100, 99, 170])
    yield "a rank's lookup", ops.lookup(ids, handle(weight), 100), share, 2e-7 * (np.abs(share) + floor)


def gelu(x):
    """x / 2 * (1 + tanh(y)), in a form that does not cancel for negative x."""
    y = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return x * np.exp(-np.logaddexp(0, -2 * y))


def activated(gate, up, activation):
    if isinstance(activation, str):
        return gelu(gate) * up if activation == "geglu" else np.maximum(up, 0) ** 2
    gate_scale, alpha, limit, offset = activation
    gate = np.minimum(gate * gate_scale, limit)
    return gate / (1 + np.exp(-alpha * gate)) * (np.clip(up, -limit, limit) + offset)


def expert_cases(ops, handle, format, exact, shapes, activations=ACTIVATIONS):
    """Expert 1 gets no token and expert 0 most of them. A token may name an expert twice."""
    rng = np.random.default_rng(3)
    for variant, (tokens, width, inner) in enumerate(shapes):
        count, activation, parts = 4, activations[variant % len(activations)], []
        for rows, cols in ((inner, width), (inner, width), (width, inner)):
            weights, values = zip(*(random_matrix(rng, format, rows, cols, variant) for _ in range(count)), strict=True)
            bias = floats(rng, count, rows, scale=0.3) if variant % 2 == 0 else None
            stack = handle(Weight.stack(weights, count), None if bias is None else torch.from_numpy(bias))
            parts.append((stack, values, np.zeros((count, rows)) if bias is None else bias))
        x, shares = floats(rng, tokens, width), floats(rng, tokens, 3)
        ids = rng.choice([0, 0, 0, 2, 3], (tokens, 3))
        expected, size = np.zeros((tokens, width)), np.zeros((tokens, 1))
        for expert in range(count):
            gate, up = (x @ values[expert].T + bias[expert] for _, values, bias in parts[:2])
            result = activated(gate, up, activation) @ parts[2][1][expert].T + parts[2][2][expert]
            expected += (shares * (ids == expert)).sum(1, keepdims=True) * result
            size += (np.abs(shares) * (ids == expert)).sum(1, keepdims=True) * np.abs(result).max(1, keepdims=True)
        gate, up, down = (stack for stack, _, _ in parts)
        out = ops.experts(x, ids, shares, None if activation == "relu2" else gate, up, down, activation)
        rounds = not exact and format not in ("float32", "float16")
        yield f"{activation} experts {tokens} x {width} x {inner}", out, expected, size * (0.05 if rounds else 5e-6)


def routed_cases(ops, handle, format, exact, shapes):
    """In both directions, from one input for a token or one for each of its choices."""
    rng = np.random.default_rng(21)
    for variant, (tokens, rows, cols, inputs) in enumerate(shapes):
        weights, values = zip(*(random_matrix(rng, format, rows, cols, variant) for _ in range(3)), strict=True)
        stack, ids = handle(Weight.stack(weights, 3)), rng.choice([0, 0, 2], (tokens, 3))
        for transposed in (False, True):
            matrices = [own.T if transposed else own for own in values]
            x = floats(rng, tokens, inputs, matrices[0].shape[1])
            flat, find_bound = x.reshape(-1, x.shape[-1]), gradient_bound if transposed else product_bound
            expected, bound = (
                np.where(ids[..., None] == 0, *pair)
                for pair in (
                    [x @ own.T for own in matrices[::2]],
                    [find_bound(flat, own, format, exact).reshape(tokens, inputs, len(own)) for own in matrices[::2]],
                )
            )
            yield (
                f"routed {tokens} x {rows} x {cols}, {transposed}",
                ops.routed(x, ids, stack, transposed),
                expected,
                bound,
            )
            if inputs > 1:
                out = ops.routed(x, ids, stack, transposed, True)
                yield (
                    f"summed {tokens} x {rows} x {cols}",
                    out,
                    *(own.sum(1, keepdims=True) for own in (expected, bound)),
                )


def saturation_cases(ops, handle):
    """The largest codes against the largest inputs: a sum that saturated or wrapped in 16 bits would be far off."""
    for (format, code, value), sign in itertools.product(
        [("int8", 255, 127), ("int8", 0, -128), ("int6", 63, 31), ("int5", 31, 15), ("int4", 15, 7), ("mxfp4", 7, 6)],
        (1, -1),
    ):
        scales = torch.full((32, 2), 127, dtype=torch.uint8) if format == "mxfp4" else torch.ones(32, 2)
        weight = Codes(format, torch.full((32, 64), code, dtype=torch.uint8), scales).pack()
        yield (
            f"{format} extremes",
            ops.linear(np.full((3, 64), sign, np.float32), handle(weight)),
            np.full((3, 32), sign * 64.0 * value),
            0.6 * abs(value),
        )
    for name, tokens in itertools.product(TYPES, (3, 48)):  # all ones but for the floats, which are 1 or 2
        data = np.full((32, 1, TYPES[name].size), 255, np.uint8)
        bits = np.unpackbits(data, -1, bitorder="little")
        for part in (TYPES[name].repacking.parts.get(kind) for kind in ("scales", "mins")):
            if part:
                bits[..., part.places[0] % INVERTED] = np.arange(part.places.shape[1]) == part.places.shape[1] - 2
        data = np.packbits(bits, -1, bitorder="little")
        values = dequantized(name, data).astype(float)
        TYPES[name].repacking.fill(torch.from_numpy(data), weight := TYPES[name].repacking.empty(values.shape))
        x = np.ones((tokens, values.shape[1]), np.float32)
        yield f"{name} extremes", ops.linear(x, handle(weight)), x @ values.T, 0.01 * np.abs(values[0]).sum()


def silu_cases(ops, handle):
    gates = np.concatenate([np.linspace(-20, 20, 321), [-100, 100, -1e30, 1e30]]).astype(np.float32)
    x = np.stack([gates, np.ones_like(gates)], 1)
    matrices = [handle(Weight.of(torch.tensor([rows]))) for rows in ([[1.0, 0]], [[0, 1.0]], [[1.0], [0]])]
    out = ops.experts(x, np.zeros((len(x), 1), np.int64), np.ones((len(x), 1), np.float32), *matrices, ACTIVATIONS[0])
    silu = gates * np.exp(-np.logaddexp(0, -gates.astype(float)))
    yield "silu", out[:, 0], silu, 1e-5 * np.abs(silu) + 1e-37


def turned(x, angles, interleaved):
    pairs, out = angles.shape[-1], x.astype(float)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    z = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles.astype(float))[:, :, None]
    out[..., first], out[..., second] = z.real, z.imag
    return out


def bind(ops, spans, states, firsts=None, rate=1):
    """A batch of these sequences, and the arrays that will hold their states afterwards.

    A span is (count, past, padding). With `firsts` a state is [head, capacity, width]; without, it is recurrent.
    """
    if hasattr(ops, "bind"):
        return ops.bind(spans, states, firsts, rate)
    if firsts is None:  # the state to read is in each of the two places in turn
        order = [slice(None, None, 1 - 2 * (index % 2)) for index in range(len(spans))]
        pairs = [np.stack([state, state * np.nan][turn]) for state, turn in zip(states, order, strict=True)]
        lengths = [np.array([span[1], -1][turn]) for span, turn in zip(spans, order, strict=True)]
        memories = [_native.Memory(pair, lengths=read) for pair, read in zip(pairs, lengths, strict=True)]
        after = [pair[turn][1] for pair, turn in zip(pairs, order, strict=True)]
    else:
        after = [state.copy() for state in states]
        memories = [_native.Memory(state, first) for state, first in zip(after, firsts, strict=True)]
    shape = states[0].shape if firsts is None else (len(states[0]), held_width(states[0]))
    batch = _native.Batch(sum(span[0] for span in spans), shape, firsts is None, rate)
    assert batch.bind(list(spans), [SimpleNamespace(memory=memory) for memory in memories])
    return batch, after


def held_width(state):
    return state.shape[-1] - (2 * -(-state.shape[-1] // 34) if state.dtype == np.int8 else 0)


def random_blocks(rng, heads, tokens, width):
    """Values that 8-bit blocks hold exactly, and those blocks. Each has a code of 127, so its scale is plain."""
    values, parts = [], []
    for start in range(0, width, 32):
        codes = rng.integers(-127, 128, (heads, tokens, min(32, width - start)), dtype=np.int8)
        codes[..., -1] = rng.choice([-127, 127], (heads, tokens))
        scales = (rng.integers(64, 256, (heads, tokens, 1)) / 2**14).astype(np.float32)
        values.append(codes * scales)
        parts += [scales.view(np.int8)[..., 2:], codes]
    return np.concatenate(values, -1), np.concatenate(parts, -1)


def block_cases(ops, handle, exact=False):
    rng = np.random.default_rng(16)
    for count, past, heads, width, value_width in [(1, 300, 2, 64, 64), (3, 40, 6, 96, 64), (30, 9, 2, 75, 37)]:
        spans = [(count, past, 0)]
        (k, held_keys), (v, held_values) = (random_blocks(rng, 2, past + count, w) for w in (width, value_width))
        for values, held in ((k, held_keys), (v, held_values)):
            batch, (after,) = bind(ops, spans, [held * (np.arange(past + count) < past)[:, None]], [0])
            noise = rng.uniform(-1e-3, 1e-3, values.shape) * (np.arange(values.shape[-1]) % 32 == 0)
            ops.store(batch, np.ascontiguousarray((values + noise)[:, past:].swapaxes(0, 1), np.float32))
            yield "store blocks", after, held, 0
        q = floats(rng, count, heads, width)
        inputs = [(q[t], k[:, : past + t + 1], v[:, : past + t + 1], 0.1, None) for t in range(count)]
        allowed = 1e-5 if exact else np.array([rounded_attention_bound(*own, 2**-8) for own in inputs])
        batches = (bind(ops, spans, [held], [0])[0] for held in (held_keys, held_values))
        out = ops.attention(*batches, q, value_width, 0.1, None, None)
        yield "attention on blocks", out, np.array([attended(*own) for own in inputs]), allowed


def random_rows(rng, spans, firsts, heads, width, dtype=np.float32):
    """Each sequence's vectors by position, and the states that hold them from `first` on, with NaNs to spare."""
    whole = [floats(rng, heads, past + count, width).astype(dtype) for count, past, _ in spans]
    spare = np.full((heads, 2, width), np.nan, dtype)
    return whole, [np.concatenate([rows[:, first:], spare], 1) for rows, first in zip(whole, firsts, strict=True)]


def each_token(spans):
    """(sequence, position) for the tokens of a pass"""
    return [(index, past + t) for index, (count, past, _) in enumerate(spans) for t in range(count)]


def attended(q, k, v, scale, sinks):
    """One token: q [head, width], and the k and v [kv_head, key, width] that it sees."""
    k, v = (x.astype(float).repeat(len(q) // len(x), 0) for x in (k, v))
    weights = np.exp(np.einsum("hw,hkw->hk", q, k) * scale)
    total = weights.sum(1) + (1e-300 if sinks is None else np.exp(sinks))
    return np.einsum("hk,hkw->hw", weights, v) / total[:, None]


def attention_cases(ops, handle):
    rng = np.random.default_rng(4)
    for variant, (spans, heads, kv_heads, width, value_width, window) in enumerate(
        [
            ([(1, 0, 0)], 4, 2, 24, 24, None),
            ([(1, 599, 0), (0, 5, 0), (1, 3, 0), (2, 300, 0)], 4, 2, 16, 20, None),
            ([(50, 90, 0), (4, 0, 0)], 4, 2, 33, 7, 8),
            ([(3, 697, 0)], 7, 1, 40, 32, 300),
            ([(9, 120, 0), (20, 1, 0)], 2, 2, 64, 65, None),
            ([(5, 0, 0)], 13, 1, 8, 8, 1),
        ]
    ):
        dtype = np.float16 if variant % 2 else np.float32
        key_firsts = [max(0, past - window) if window else 0 for _, past, _ in spans]
        value_firsts = [first // 2 for first in key_firsts]
        k, held_keys = random_rows(rng, spans, key_firsts, kv_heads, width, dtype)
        v, held_values = random_rows(rng, spans, value_firsts, kv_heads, value_width + 2, dtype)
        q = floats(rng, len(each_token(spans)), heads, width)
        sinks = floats(rng, heads) if variant % 3 != 1 else None
        expected = []
        for query, (i, position) in zip(q, each_token(spans), strict=True):
            seen = slice(max(0, position + 1 - (window or 9999)), position + 1)
            expected.append(attended(query, k[i][:, seen], v[i][:, seen, :value_width], 0.3, sinks))
        batches = bind(ops, spans, held_keys, key_firsts)[0], bind(ops, spans, held_values, value_firsts)[0]
        out = ops.attention(*batches, q, value_width, 0.3, sinks, window)
        yield f"attention {variant}", out, np.array(expected), 1e-5


def attention_gradient_cases(ops, handle):
    """Against autograd through torch's own attention, in float64."""
    rng = np.random.default_rng(23)
    for tokens, heads, kv_heads, width, value_width in [(1, 1, 1, 5, 3), (32, 2, 2, 32, 32), (75, 4, 2, 41, 70)]:
        q, given = floats(rng, tokens, heads, width), floats(rng, tokens, heads, value_width)
        k, v = floats(rng, kv_heads, tokens, width), floats(rng, kv_heads, tokens, value_width)
        by_head = q.swapaxes(0, 1), *(x.repeat(heads // kv_heads, 0) for x in (k, v))
        leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in by_head]
        with torch.enable_grad():
            out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=True, scale=0.3)
            expected = [
                x.numpy() for x in torch.autograd.grad(out, leaves, torch.tensor(given).swapaxes(0, 1).double())
            ]
        padded = [np.pad(x, [(0, 0), (0, 0), (0, -x.shape[2] % 32)]).copy() for x in (k, v, k.swapaxes(1, 2))]
        results = ops.attention_gradient(q, *padded, given, 0.3)
        for result, right in zip(results, [expected[0].swapaxes(1, 2), *expected[1:]], strict=True):
            yield f"attention's gradient, {tokens} tokens", result[..., : right.shape[2]], right, 2e-5


def rounded_attention_bound(q, k, v, scale, sinks, input_error):
    """For `attended` in bfloat16, which moves a weight by 2^-8 of itself, and q, k and v by `input_error`."""
    out = attended(q, k, v, scale, sinks)
    k, v = (x.astype(float).repeat(len(q) // len(x), 0) for x in (k, v))
    weights = np.exp(np.einsum("hw,hkw->hk", q, k) * scale)
    weights /= weights.sum(1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None])
    score_errors = np.einsum("hw,hkw->hk", np.abs(q), np.abs(k)) * scale * ((1 + input_error) ** 2 - 1)
    errors = weights * (np.exp(score_errors) * (1 + 2**-8) * (1 + 6e-5) - 1)  # the last is the exponential's
    moved = np.einsum("hk,hkw->hw", errors, np.abs(v - out[:, None]))
    moved += np.einsum("hk,hkw->hw", weights + errors, np.abs(v)) * input_error
    return moved / (1 - errors.sum(1, keepdims=True)) + 1e-5


def wide_attention_cases(ops, handle, exact=False):
    """Heads that are wide enough to be read in place, or rounded to bfloat16.

    With `coarse` inputs, which bfloat16 holds, only the weights are rounded, and one wrong key breaks the bound.
    """
    rng = np.random.default_rng(13)
    scale = math.log(2) / 8  # the kernel counts scores in powers of two
    shapes = [
        ([(1, 530, 0), (2, 7, 0), (3, 0, 0)], 4, 2, 64, 64, None, 0),
        ([(1, 290, 0)], 20, 1, 96, 64, None, 0),
        ([(27, 120, 0)], 8, 1, 64, 128, 21, 0),
        ([(29, 110, 0)], 1, 1, 75, 70, None, 0),
        ([(2, 200, 0)], 7, 1, 64, 40, None, 45),
    ]
    for (spans, heads, kv_heads, width, value_width, window, places), coarse in itertools.product(shapes, (0, 1)):
        firsts, tokens = [0] * len(spans), each_token(spans)
        k, held_keys = random_rows(rng, spans, firsts, kv_heads, width, np.float16)
        shared = width > value_width == 64 or places
        v, held_values = (k, held_keys) if shared else random_rows(rng, spans, firsts, kv_heads, value_width, "f2")
        q, sinks = floats(rng, len(tokens), heads, width), floats(rng, heads) if window else None
        for x in [q, *k, *v, *held_keys, *held_values] * coarse:
            x[...] = (x * 16).round() / 16
        selection = rng.integers(-1, 220, (len(tokens), places), dtype=np.int32) if places else None
        expected, allowed = [], []
        for token, (i, position) in enumerate(tokens):
            seen = np.arange(position + 1)[-(window or 9999) :]
            if places:
                seen = [p for p in selection[token] if 0 <= p < k[i].shape[1]]
            inputs = q[token], k[i][:, seen], v[i][:, seen, :value_width], scale, sinks
            expected.append(attended(*inputs))
            allowed.append(1e-5 if exact else rounded_attention_bound(*inputs, 0 if coarse else 2**-8))
        keys = bind(ops, spans, held_keys, firsts)[0]
        values = keys if shared else bind(ops, spans, held_values, firsts)[0]
        out = ops.attention(keys, values, q, value_width, scale, sinks, window, selection)
        yield f"wide attention {spans} {coarse}", out, np.array(expected), 1e-5 if exact else np.array(allowed)


def sparse_attention_cases(ops, handle):
    """Some places are unused or name no token, and the first token has selected nothing."""
    rng = np.random.default_rng(10)
    spans = [(2, 400, 7), (3, 5, 0)]
    for places, width, dtype in [(5, 37, np.float16), (300, 16, np.float32)]:
        latents, held = random_rows(rng, spans, [0, 0], 1, width, dtype)
        q = floats(rng, 5, 3, width)
        selection = rng.integers(-1, [[420], [420], [12], [12], [12]], (5, places), dtype=np.int32)
        selection[0] = -1
        expected = []
        for query, slots, (i, _) in zip(q, selection, each_token(spans), strict=True):
            keys = latents[i][:, [p for p in slots - spans[i][2] if 0 <= p < latents[i].shape[1]]]
            expected.append(attended(query, keys, keys[..., :11], 0.3, None))
        batch = bind(ops, spans, held, [0, 0])[0]
        yield "sparse", ops.attention(batch, batch, q, 11, 0.3, None, None, selection), np.array(expected), 1e-5


def indexer_cases(ops, handle):
    """The values are small whole numbers, so the scores are exact and often tie."""
    rng = np.random.default_rng(11)
    for spans, heads, width, top_k, pool, with_tail, dtype in [
        ([(1, 1100, 3), (70, 0, 0), (2, 7, 0)], 3, 9, 8, 1, False, np.float16),
        ([(6, 50, 2), (13, 0, 0)], 5, 33, 9, 4, True, np.float32),
        ([(3, 40, 0)], 1, 16, 6, 3, False, np.float16),
    ]:
        keys, held = random_rows(rng, spans, [0] * len(spans), 1, width, dtype)
        tokens = each_token(spans)
        q, weights = floats(rng, len(tokens), heads, width).round(), floats(rng, len(tokens), heads, scale=2).round()
        expected = np.full((len(tokens), top_k // pool * pool + (pool - 1) * with_tail), -1)
        for row, query, weight, (i, position) in zip(expected, q, weights, tokens, strict=True):
            scores = weight @ np.maximum(query @ keys[i][0, pool - 1 : position + 1 : pool].round().T, 0)
            runs = np.sort(np.argsort(-scores, kind="stable")[: top_k // pool])
            row[: len(runs) * pool] = (runs[:, None] * pool + np.arange(pool)).ravel() + spans[i][2]
            tail = np.arange(len(scores) * pool, position + 1)[: pool * with_tail]
            row[top_k // pool * pool :][: len(tail)] = tail + spans[i][2]
        batch = bind(ops, spans, [rows.round() for rows in held], [0] * len(spans))[0]
        yield "select", ops.select(batch, q, weights, top_k, pool, with_tail), expected, 0
    spans, firsts = [(5, 0, 0), (2, 9, 0)], [0, 6]
    for pool, width in [(4, 19), (1, 16)]:
        inputs, held = random_rows(rng, spans, firsts, 2, width)
        bias, expected = floats(rng, pool, width), []
        for i, position in each_token(spans):
            keys, gates = inputs[i][:, : position + 1][:, -pool:].astype(float)
            weights = np.exp(gates + bias[-len(gates) :])
            expected.append((weights * keys).sum(0) / weights.sum(0))
        yield "pool", ops.pool(bind(ops, spans, held, firsts)[0], bias), np.array(expected), 1e-5


def store_cases(ops, handle):
    rng = np.random.default_rng(12)
    spans, firsts = [(3, 4, 0), (1, 0, 0)], [2, 0]
    for width, dtype in itertools.product((5, 16, 37), (np.float16, np.float32)):
        x = floats(rng, 4, 2, width)
        expected = [floats(rng, 2, 6, width).astype(dtype) for _ in spans]
        batch, after = bind(ops, spans, expected, firsts)
        ops.store(batch, x)
        for new, (i, position) in zip(x, each_token(spans), strict=True):
            expected[i][:, position - firsts[i]] = new
        yield from (("store", *pair, 0) for pair in zip(after, expected, strict=True))


def random_entries(rng, spans, rate, width, dtype):
    """As `random_rows`, for one head, with a row for each finished run."""
    return random_rows(
        rng, [(0, (past + count) // rate, 0) for count, past, _ in spans], [0] * len(spans), 1, width, dtype
    )


def compression_cases(ops, handle):
    """Making entries, storing them, and selecting among them."""
    rng = np.random.default_rng(14)
    spans = [(11, 0, 2), (0, 3, 0), (1, 15, 0), (2, 0, 0), (9, 22, 5)]
    tokens, zeros = each_token(spans), [0] * len(spans)
    for rate, width, overlap in [(4, 19, True), (4, 16, False), (3, 33, False), (2, 32, True)]:
        firsts = [max(0, past + 1 - rate * (1 + overlap)) for _, past, _ in spans]
        inputs, held = random_rows(rng, spans, firsts, 2, width * (1 + overlap))
        bias = floats(rng, rate, width * (1 + overlap))
        expected = np.zeros((len(tokens), width))
        for row, (i, position) in zip(expected, tokens, strict=True):
            if position % rate == rate - 1:
                members = [(p, slice(-width, None)) for p in range(position + 1 - rate, position + 1)]
                members += [(p - rate, slice(width)) for p, _ in members if overlap and p >= rate]
                weights = np.exp([inputs[i][1, p, own].astype(float) + bias[p % rate, own] for p, own in members])
                row[:] = (weights * [inputs[i][0, p, own] for p, own in members]).sum(0) / weights.sum(0)
        entries, starts = ops.compress(bind(ops, spans, held, firsts)[0], bias, overlap)
        yield "compress", entries, expected, 1e-5
        yield "starts", starts, np.array([position // rate * rate for _, position in tokens]), 0

        x, stored = floats(rng, len(tokens), 1, width), [floats(rng, 1, 17, width).astype(np.float16) for _ in spans]
        batch, after = bind(ops, spans, stored, zeros, rate)
        ops.store(batch, x)
        for new, (i, position) in zip(x, tokens, strict=True):
            if position % rate == rate - 1:
                stored[i][:, position // rate] = new
        yield from (("store entries", *pair, 0) for pair in zip(after, stored, strict=True))

        keys, held = random_entries(rng, spans, rate, width, np.float16)
        q, weights = floats(rng, len(tokens), 3, width).round(), floats(rng, len(tokens), 3, scale=2).round()
        best = np.full((len(tokens), 3), -1)
        for row, query, weight, (i, position) in zip(best, q, weights, tokens, strict=True):
            scores = weight @ np.maximum(query @ keys[i][0, : (position + 1) // rate].round().T, 0)
            row[: len(scores)] = np.sort(np.argsort(-scores, kind="stable")[:3])
        batch = bind(ops, spans, [rows.round() for rows in held], zeros, rate)[0]
        yield "select entries", ops.select(batch, q, weights, 3, 1, False), best, 0


def compressed_attention_cases(ops, handle, exact=False):
    """The two states may differ in type. Some places of a selection are unused, or name no finished entry."""
    rng = np.random.default_rng(15)
    for spans, heads, width, window, rate, places, types in [
        ([(10, 0, 3), (0, 2, 0), (2, 0, 0), (3, 41, 0)], 3, 37, 8, 4, 0, ("f4", "f2")),
        ([(9, 2, 3), (2, 90, 0)], 4, 16, 5, 4, 6, ("f2", "f4")),
        ([(1, 1300, 0), (2, 7, 0)], 2, 24, 130, 3, 0, ("f2", "f2")),
        ([(2, 700, 0)], 30, 64, 128, 2, 300, ("f2", "f2")),
        ([(17, 30, 0)], 6, 64, 9, 8, 0, ("f2", "f2")),
        ([(2, 30, 0)], 6, 64, 9, 8, 0, ("f2", "f4")),
    ]:
        tokens, firsts = each_token(spans), [max(0, past - window - 1) for _, past, _ in spans]
        keys, held_keys = random_rows(rng, spans, firsts, 1, width, types[0])
        entries, held_entries = random_entries(rng, spans, rate, width, types[1])
        q, sinks = floats(rng, len(tokens), heads, width), floats(rng, heads)
        selection = rng.integers(
            -1, [[position // rate + 3] for _, position in tokens], (len(tokens), places), np.int32
        )
        expected, allowed = [], []
        for query, numbers, (i, position) in zip(q, selection, tokens, strict=True):
            finished = range((position + 1) // rate)
            seen = [number for number in numbers if number in finished] if places else list(finished)
            k = np.concatenate([keys[i][:, : position + 1][:, -window:], entries[i][:, seen]], 1)
            expected.append(attended(query, k, k, 0.1, sinks))
            allowed.append(rounded_attention_bound(query, k, k, 0.1, sinks, 2**-8))
        recent, older = (
            bind(ops, spans, held_keys, firsts)[0],
            bind(ops, spans, held_entries, [0] * len(spans), rate)[0],
        )
        out = ops.attention(recent, recent, q, width, 0.1, sinks, window, selection if places else None, older)
        may_round = not exact and width >= 64 and "f4" not in types
        yield f"attention with entries {spans}", out, np.array(expected), np.array(allowed) if may_round else 1e-5


def stream_cases(ops, handle):
    rng = np.random.default_rng(13)
    for size, rounds, width in [(4, 20, 37), (3, 1, 16), (1, 2, 1)]:
        logits = floats(rng, 3, size, size, scale=2)
        matrix = np.exp(logits.astype(float))
        matrix = matrix / matrix.sum(2, keepdims=True) + 0.01
        for turn in range(2 * rounds - 1):
            matrix /= matrix.sum(1 + turn % 2, keepdims=True) + 0.01
        yield "sinkhorn", ops.sinkhorn(logits, rounds, 0.01), matrix, 1e-6
        weights, streams = floats(rng, 3, size, 2), floats(rng, 3, size, width)
        yield "mix", ops.mix(weights, streams), weights.astype(float).swapaxes(1, 2) @ streams, 1e-5


def routed(logits, bias, top_k, sigmoid, normalize, scale, groups, top_groups):
    scores = (
        1 / (1 + np.exp(-logits.astype(float))) if sigmoid else np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    )
    ids = []
    for ranks in scores + (0 if bias is None else bias):
        members = np.arange(len(ranks)).reshape(groups, -1)
        kept = sorted(members, key=lambda group: -np.sort(ranks[group])[-2:].sum())[:top_groups]
        ids.append(sorted(np.concatenate(kept), key=lambda expert: -ranks[expert])[:top_k])
    weights = np.take_along_axis(scores, np.array(ids), 1)
    return np.array(ids), scale * weights / (weights.sum(1, keepdims=True) if normalize else 1)


def small_op_cases(ops, handle):
    rng = np.random.default_rng(5)
    for width in (1, 7, 16, 33, 130):
        x, gain, bias = floats(rng, 3, width) + 1, floats(rng, width), floats(rng, width)
        unit = x / np.sqrt((x.astype(float) ** 2).mean(1, keepdims=True) + 0.01)
        yield "norm", ops.norm(x, gain, None, 0.01, False), unit * gain, 1e-5
        yield "bare norm", ops.norm(x, None, None, 0.01, False), unit, 1e-5
        standard = (x - x.mean(1, float, keepdims=True)) / np.sqrt(x.var(1, float, keepdims=True) + 0.01)
        yield "layer norm", ops.norm(x, gain, bias, 0.01, True), standard * gain + bias, 1e-5
    positions, frequencies = np.array([0, 1, -3, 22, 4097, 131071, 10**7]), np.float32(0.6) ** np.arange(19, dtype="f")
    radians = (positions[:, None].astype(np.float32) * frequencies).astype(float)
    for result, function in zip(ops.angles(positions, frequencies, 1.3), (np.cos, np.sin), strict=True):
        yield "angles", result, 1.3 * function(radians), 1e-6
    for (width, pairs), interleaved in itertools.product([(2, 1), (24, 6), (64, 32), (75, 19)], (False, True)):
        x, angles = floats(rng, 2, 3, 2, width), floats(rng, 2, 3, pairs, scale=3)
        yield "rope", ops.rope(x, np.cos(angles), np.sin(angles), interleaved), turned(x, angles, interleaved), 1e-5
        last = np.roll(turned(np.roll(x, 2 * pairs, -1), angles, interleaved), -2 * pairs, -1)
        yield "trailing rope", ops.rope(x, np.cos(angles), np.sin(angles), interleaved, True), last, 1e-5
    for experts, *rule in [
        (8, 3, True, True, 1.8, 4, 2),
        (33, 8, False, True, 1, 1, 1),
        (20, 4, True, False, 2.5, 5, 1),
        (1, 1, False, False, 1, 1, 1),
    ]:
        logits, bias = floats(rng, 9, experts), floats(rng, experts, scale=0.5) - 1 if rule[1] else None
        ids, weights = routed(logits, bias, *rule)
        scales = floats(rng, experts) if experts == 33 else None
        weights = weights if scales is None else weights * scales[ids]
        for result, expected in zip(
            ops.route(logits, bias, *rule, False, expert_scales=scales), (ids, weights), strict=True
        ):
            yield "route", result, expected, 1e-6
    logits, bias, rule = floats(rng, 9, 21, scale=8), floats(rng, 21), (4, False, True, 1.5, 1, 1, True)
    scores, table, tokens = (
        np.logaddexp(logits.astype(float), 0) ** 0.5,
        rng.integers(0, 21, (6, 4)),
        rng.integers(0, 6, 9),
    )
    for results, ids in [
        (ops.route(logits, bias, *rule), np.argsort(-scores - bias)[:, :4]),
        (ops.route(logits, None, *rule, table=table, token_ids=tokens), table[tokens]),
    ]:
        weights = np.take_along_axis(scores, ids, 1)
        yield "sqrt-softplus ids", results[0], ids, 0
        yield "sqrt-softplus weights", results[1], 1.5 * weights / weights.sum(1, keepdims=True), 1e-6
    spans, firsts = [(5, 0, 0), (2, 9, 0), (1, 1, 0)], [0, 6, 0]
    for channels, size, biased in [(5, 1, True), (300, 4, False), (33, 3, True)]:
        inputs, held = random_rows(rng, spans, firsts, 1, channels)
        weight, bias = floats(rng, channels, 1, size), floats(rng, channels) * biased
        recent = [inputs[i][0, : position + 1][-size:].astype(float) for i, position in each_token(spans)]
        sums = np.array([(x * weight[:, 0, -len(x) :].T).sum(0) + bias for x in recent])
        out = ops.convolution(bind(ops, spans, held, firsts)[0], weight, bias if biased else None)
        yield "convolution", out, sums / (1 + np.exp(-sums)), 1e-5


def combine_cases(ops, handle):
    rng = np.random.default_rng(8)
    functions = dict(identity=lambda x: x, silu=lambda x: x / (1 + np.exp(-x)), softplus=lambda x: np.logaddexp(x, 0))
    functions |= dict(sigmoid=lambda x: 1 / (1 + np.exp(-x)), exp=np.exp)
    for (name, function), width in itertools.product(functions.items(), (1, 16, 37)):
        x = floats(rng, 2, 2, 3, 2, width + 3, scale=9)[..., 2 : 2 + width]
        gain, offset = floats(rng, 3, 2, 1), floats(rng, width) * (name == "identity")
        scaled = function(x.astype(float)).clip(-4, 11) * gain
        yield name, ops.combine(x, gain, offset, name, -4, 11), scaled + offset, 1e-6 * (abs(scaled) + abs(offset))
    x = np.concatenate([floats(rng, 37, scale=3), np.float32([0, -1e4, 1e4, -1e30, 1e30])]).reshape(1, 1, 1, 1, -1)
    expected = gelu(x.astype(float))
    out = ops.combine(x, np.float32([1]), np.float32([0]), "gelu", -1e38, 1e38)
    yield "gelu", out, expected, 1e-6 * abs(expected) + 1e-7


def sampling_cases(ops, handle):
    """transformers' warpers give the probabilities. Each draw is aimed at the middle of one token's share."""
    rng = np.random.default_rng(9)
    rules = [(1, 0, 1, 0), (0.7, 7, 1, 0), (1.5, 0, 0.8, 0), (1, 0, 1, 0.05), (2, 300, 0.9, 0.01), (1, 9999, 0, 0)]
    for count, (temperature, top_k, top_p, min_p) in zip(itertools.cycle([1300, 1, 513, 1024, 37]), rules * 2):
        scores = floats(rng, count, scale=3) - 20
        scores[7:8] = -np.inf
        warpers = [transformers.TopKLogitsWarper(top_k or count), transformers.TopPLogitsWarper(top_p)]
        warped = torch.from_numpy(scores).double()[None] / temperature
        for warper in (*warpers, transformers.MinPLogitsWarper(min_p)):
            warped = warper(None, warped)
        shares = warped[0].softmax(-1).numpy()
        likely = np.flatnonzero(shares > 1e-4)
        for token in (likely[0], likely[-1], likely[shares[likely].argmin()]):
            uniform = float(shares[:token].sum() + shares[token] / 2)
            yield "sample", ops.sample(scores, 1 / temperature, top_k, top_p, min_p, uniform), np.array([token]), 0
    for bad in (np.nan, np.inf):
        yield "no sample", ops.sample(np.float32([0, bad, 1]), 1.0, 0, 1, 0, 0.5), np.array([-1]), 0


def hard_values(rng, rows, cols, dtype):
    """Rows of every size that the type has. Some have one sign or none, and some lie on the ties between codes."""
    most = 4 if dtype == torch.float16 else 37
    values = floats(rng, rows, cols) * 10 ** rng.uniform(-most - 5, most, (rows, 1))
    values[1::8], values[2::8], values[3::32] = np.abs(values[1::8]), -np.abs(values[2::8]), -0.0
    for first, low, high in [(4, -127, 127), (5, -7.7, 7.7)]:
        halves = rng.integers(int(2 * low), int(2 * high), values[first::8].shape) / 2
        halves[:, ::32], halves[:, 1::32] = low, high
        values[first::8] = halves * rng.integers(128, 256, (len(halves), 1)) / 256
    return torch.from_numpy(values).to(dtype)


def packing_cases(ops, handle):
    """Here the answers are those of the PyTorch forms, to the bit."""
    rng = np.random.default_rng(15)
    shapes = itertools.cycle([(33, 70), (1, 1), (32, 64), (17, 161)])
    for format, source in itertools.product(("int8", "int6", "int5", "int4", "int3"), FORMATS[:3]):
        values = hard_values(rng, *next(shapes), getattr(torch, source))
        matrix = quantize(values, format)
        weight = replace(matrix.pack(), data=quantized_format(format).pack_codes(matrix.codes))
        expected = [as_array(part) for part in weight.parts.values()]
        parts = [np.full_like(part, 0xAA) for part in expected]
        ops.quantize(as_array(values), source, format, *parts)
        yield from ((f"{source} to {format}", *pair, 0) for pair in zip(parts, expected, strict=True))
    for (bits, paired), _ in itertools.product([(8, False), (4, False), (4, True)], range(4)):
        codes = torch.from_numpy(rng.integers(0, 256 if paired else 1 << bits, next(shapes), dtype=np.uint8))
        expected = quantized_format(f"int{bits}").pack_codes(split_pairs(codes) if paired else codes).numpy()
        ops.pack(codes.numpy(), bits, paired, data := np.full_like(expected, 0xAA))
        yield f"pack {bits} bits", data, expected, 0
    for name in ("Q8_0", "MXFP4", "Q6_K"):  # items of every size, and the longest block
        repacking, data = TYPES[name].repacking, random_gguf(rng, name, 2, 35, 256)
        with mock.patch.object(native, "packing_ops", lambda: None):
            repacking.fill(torch.from_numpy(data), weight := repacking.empty((2, 35, 256)))
        for kind, part in repacking.parts.items():
            expected = weight.parts[kind].view(torch.uint8).numpy()
            ops.repack(data, part.first_byte, part.moves, len(part.places), out := np.full_like(expected, 0xAA))
            yield f"repack {name} {kind}", out, expected, 0


def mamba_by_token(state, x, log_decay, B, C):
    state, out = state.astype(float), np.zeros(x.shape)
    for b, t, g, h in np.ndindex(log_decay.shape):
        state[b, g, h] = np.exp(log_decay[b, t, g, h]) * state[b, g, h] + np.outer(x[b, t, g, h], B[b, t, g])
        out[b, t, g, h] = state[b, g, h] @ C[b, t, g]
    return out, state


def delta_by_token(state, q, k, v, decay, beta):
    state, out = state.astype(float), np.zeros(v.shape)
    q, k = (x.repeat(v.shape[2] // x.shape[2], 2) for x in (q, k))
    for b, t, h in np.ndindex(beta.shape):
        faded = decay[b, t, h, :, None] * state[b, h]
        state[b, h] = faded + np.outer(k[b, t, h], beta[b, t, h] * (v[b, t, h] - k[b, t, h] @ faded))
        out[b, t, h] = q[b, t, h] @ state[b, h]
    return out, state


def mamba_inputs(rng, tokens, width, size):
    shapes = (
        (2, 2, 3, width, size),
        (2, tokens, 2, 3, width),
        (2, tokens, 2, 3),
        (2, tokens, 2, size),
        (2, tokens, 2, size),
    )
    state, x, log_decay, B, C = (floats(rng, *shape, scale=0.5) for shape in shapes)
    return state, x, -(log_decay**2), B, C


def delta_inputs(rng, tokens, keys, values):
    q, k, decay = (floats(rng, 2, tokens, 3, keys, scale=keys**-0.5) for _ in range(3))
    beta = rng.uniform(0, 1, (2, tokens, 3)).astype(np.float32)
    return floats(rng, 2, 3, keys, values), q, k, floats(rng, 2, tokens, 3, values), np.exp(-np.abs(4 * decay)), beta


def grouped_delta_inputs(rng, tokens, keys, values):
    """Six value heads on three key heads, with one decay each."""
    _, q, k, *_ = delta_inputs(rng, tokens, keys, values)
    decay, beta = (rng.uniform(0.3, 1, (2, tokens, 6)).astype(np.float32) for _ in range(2))
    return floats(rng, 2, 6, keys, values), q, k, floats(rng, 2, tokens, 6, values), decay[..., None], beta


def recurrent_cases(ops, handle):
    rng = np.random.default_rng(6)
    for tokens, *sizes in [(1, 8, 16), (5, 7, 19), (2, 16, 83), (17, 70, 19), (24, 16, 32), (19, 5, 3)]:
        spans = [(tokens, 3, 0), (1, 0, 0)]  # the second sequence takes only its first token
        for name, make, oracle in (
            ("mamba", mamba_inputs, mamba_by_token),
            ("delta", delta_inputs, delta_by_token),
            ("delta", grouped_delta_inputs, delta_by_token),
        ):
            states, *inputs = make(rng, tokens, *sizes)
            alone = [oracle(states[i, None], *(x[i, None, : spans[i][0]] for x in inputs)) for i in range(2)]
            batch, after = bind(ops, spans, states)
            out = getattr(ops, name)(batch, *(np.concatenate([x[0], x[1, :1]]) for x in inputs))
            yield name, out, np.concatenate([outputs[0] for outputs, _ in alone]), 1e-5
            yield from ((name, new, state[0], 1e-5) for new, (_, state) in zip(after, alone, strict=True))


def format_cases(ops, handle, format, exact):
    sizes = itertools.cycle([(33, 70), (1, 1), (32, 128), (17, 31), (70, 161), (31, 32), (16, 546)])
    yield from linear_cases(
        ops, handle, format, exact, [(tokens, *next(sizes)) for tokens in [*TILE_EDGES, 32, 35, 40, 41, 193]]
    )
    yield from linear_cases(ops, handle, format, exact, [(1, 33, 546), (48, 70, 161), (2, 70, 1001), (13, 33, 96)])
    yield from linear_cases(ops, handle, format, exact, [(1, 1, 2100), (48, 1, 2100)])  # widened in two pieces
    yield from precise_cases(ops, handle, format)
    yield from gradient_cases(ops, handle, format, exact)
    yield from lookup_cases(ops, handle, format)
    yield from head_cases(ops, handle, format, exact)
    yield from routed_cases(
        ops, handle, format, exact, [(1, 33, 70, 1), (110, 4, 33, 3), (7, 70, 31, 1), (0, 4, 32, 3)]
    )
    yield from expert_cases(
        ops, handle, format, exact, [(1, 64, 48), (7, 33, 31), (22, 40, 65), (110, 32, 32), (0, 32, 32)]
    )
    shapes = [(2, 33, 31), (43, 32, 32), (3, 32, 33)]  # with no gate, few choices and many take other paths
    yield from expert_cases(ops, handle, format, exact, shapes, ["relu2", "relu2", "geglu"])


def brief_format_cases(ops, handle, format, exact):
    """For an emulator: every tile that is the format's own, and its widening."""
    shapes = [(1, 33, 290), (2, 17, 70), (48, 1, 290)] + [(tokens, 1, 290) for tokens in (3, 4, 5, 6)] * (not exact)
    yield from linear_cases(ops, handle, format, exact, shapes[:1] if exact else shapes)


OTHER_CASES = [
    saturation_cases,
    silu_cases,
    attention_cases,
    wide_attention_cases,
    attention_gradient_cases,
    sparse_attention_cases,
    indexer_cases,
    store_cases,
    compression_cases,
    compressed_attention_cases,
    block_cases,
    stream_cases,
    small_op_cases,
    combine_cases,
    sampling_cases,
    packing_cases,
    recurrent_cases,
]


def check(cases):
    assert cases
    for name, result, expected, allowed in cases:
        assert result.shape == expected.shape, name
        assert np.all(np.abs(result - expected) <= allowed), f"{name}: off by {np.abs(result - expected).max()}"


def spoiled(value):
    yield from (None, "text", -1, 0, 9, 1 << 40, (), (None,) * 3, handle(Weight.of(torch.randn(2, 5, 3))))
    if isinstance(value, _native.Batch):
        state = np.zeros((value.shape[0], 2, value.shape[-1]), np.float16)
        yield from (bind(None, [span], [state], [span[1]])[0] for span in [(2, 0, 0), (2, 900, 0), (1, 0, 0)])
        yield from (_native.Batch(2, value.shape, recurrent) for recurrent in {True, len(value.shape) > 2})
    if isinstance(value, np.ndarray):
        yield from (value.astype(np.float64), value.astype(np.uint8), value[None], value[0], value[::-1], value.T)
        yield from (np.array(value.flat[0]), value + 100, -value - 1 if value.dtype != bool else value)
        yield np.frombuffer(bytes(value.nbytes + 1), value.dtype, offset=1).reshape(value.shape)
        for axis in range(value.ndim):
            yield from (value.take(range(size), axis, mode="wrap") for size in (0, 1, value.shape[axis] + 1))
