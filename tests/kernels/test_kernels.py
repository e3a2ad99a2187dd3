"""The kernels on every instruction set that this CPU has. test_emulated_cpus.py runs the others."""

import itertools
import random
import threading
import time
from types import SimpleNamespace

import kernel_cases as cases
import numpy as np
import pytest
import torch
from helpers import python, quick_for
from kernel_cases import spoiled

from moezoo.errors import CacheOverflow
from moezoo.formats.quantize import quantize
from moezoo.formats.weights import Weight
from moezoo.kernels import _native
from moezoo.kernels.isas import ISAS
from moezoo.ops.matrices import handle
from moezoo.ops.sample import SamplingRule, sample


@pytest.fixture(params=ISAS)
def make_ops(request):
    if request.param not in _native.usable_isas():
        pytest.skip(f"this CPU lacks {request.param}; see test_emulated_cpus.py")
    return lambda exact=True, threads=2: _native.Ops(request.param, exact, lambda: threads)


@pytest.mark.parametrize("format", cases.FORMATS)
def test_products_at_tile_edges(make_ops, format):
    for exact in (True, False):
        cases.check(list(cases.format_cases(make_ops(exact), handle, format, exact)))


@pytest.mark.parametrize("case", cases.OTHER_CASES)
def test_other_ops(make_ops, case):
    cases.check(list(case(make_ops(exact=False), handle)))


@pytest.mark.parametrize("format", quick_for("bfloat16", "int4", among=cases.FORMATS))
@pytest.mark.extended
def test_odd_widths_give_the_same_bits_on_any_number_of_threads(make_ops, format):
    shapes = [(0, 96, 360), (1, 2880, 96), (33, 96, 1408), (33, 360, 96), (1, 96, 2880)]
    runs = [list(cases.expert_cases(make_ops(False, threads), handle, format, False, shapes)) for threads in (1, 3, 8)]
    cases.check(runs[0])
    cases.check(list(cases.expert_cases(make_ops(), handle, format, True, [*shapes, (2050, 64, 48)])))  # two passes
    for one, *others in zip(*runs, strict=True):
        assert all(np.array_equal(one[1], other[1]) for other in others)


@pytest.mark.parametrize("case", [cases.attention_cases, cases.sparse_attention_cases, cases.indexer_cases])
def test_attention_gives_the_same_bits_on_any_number_of_threads(make_ops, case):
    runs = [case(make_ops(threads=threads), handle) for threads in (1, 64)]
    assert all(np.array_equal(a[1], b[1]) for a, b in zip(*runs, strict=True))


@pytest.mark.parametrize("format", ["float32", "bfloat16", "int8", "int5", "mxfp4", "Q4_K", "Q2_K", "IQ2_XXS", "IQ3_S"])
@pytest.mark.parametrize("precise", [False, True])
def test_a_product_gives_a_token_the_same_bits_beside_any_others(make_ops, request, format, precise):
    isa, ops, rng = request.node.callspec.params["make_ops"], make_ops(exact=False), np.random.default_rng(0)
    matrix, x = handle(cases.random_matrix(rng, format, 70, 546, variant=3)[0]), cases.floats(rng, 200, 546)
    most = 2 if isa == "amx" else 16 if format == "bfloat16" and isa != "avx512_bf16" else 200
    alone = np.concatenate([ops.linear(row[None], matrix, 0, precise) for row in x[:most]])
    for count in (count for count in (2, 3, 4, 5, 7, 16, 17, 49, 97, 200) if count <= most):
        assert np.array_equal(ops.linear(x[:count], matrix, 0, precise), alone[:count]), count


def test_sampling_without_the_kernels_draws_the_same_tokens():
    ops = SimpleNamespace(
        sample=lambda scores, *rule: np.array([sample(None, scores, SamplingRule(*rule[:4]), rule[4])])
    )
    cases.check(list(cases.sampling_cases(ops, None)))


def test_random_shapes(make_ops):
    rng = random.Random(0)
    for format, exact in itertools.product(cases.FORMATS, (True, False)):
        shapes = [(rng.randint(0, 45), rng.randint(1, 140), rng.randint(1, 300)) for _ in range(6)]
        cases.check(list(cases.linear_cases(make_ops(exact), handle, format, exact, shapes)))


def test_a_recording_joins_projections_of_one_input_and_changes_no_bit(make_ops):
    ops, rng = make_ops(exact=False), np.random.default_rng(0)
    x = cases.floats(rng, 2, 3, 70)
    formats = ["int8", "int8", "int8", "bfloat16", "bfloat16", "int4", "fp8"]
    handles = [handle(cases.random_matrix(rng, format, 24 * (1 + i % 3), 70)[0]) for i, format in enumerate(formats)]
    ops.start_recording()
    outputs = [ops.linear(x, matrix) for matrix in handles]
    recording = ops.take_recording()
    x[...] = cases.floats(rng, 2, 3, 70)
    recording.play()
    assert all(np.array_equal(out, ops.linear(x, matrix)) for out, matrix in zip(outputs, handles, strict=True))


def test_a_replay_checks_its_expert_ids():
    ops, x, ids = _native.Ops("portable", True, lambda: 1), np.ones((1, 8), np.float32), np.array([[1]])
    ops.start_recording()
    ops.experts(x, ids, x[:, :1], *[handle(Weight.of(torch.randn(2, 8, 8)))] * 3, (1, 1, 7, 0))
    recording = ops.take_recording()
    for ids[0, 0] in (2, -1):
        with pytest.raises(ValueError, match="expert id"):
            recording.play()


def test_a_batch_binds_only_states_that_fit():
    def bind(span, state, shape=(1, 8), **memory):
        row = SimpleNamespace(memory=_native.Memory(state, **memory))
        return _native.Batch(2, shape, "lengths" in memory).bind([span], [row])

    rows, pair = np.zeros((1, 4, 8), np.float32), np.zeros((2, 1, 8), np.float32)
    assert [bind((2, past, 0), rows, first=3) for past in (2, 3, 5, 6)] == [False, True, True, False]
    assert [bind((2, past, 0), pair, lengths=np.array([4, 6])) for past in (4, 5, 6)] == [True, False, True]
    for span, shape, message in [
        ((3, 0, 0), (1, 8), "3 new"),
        ((2, -1, 0), (1, 8), "-1"),
        ((2, 0, 0), (2, 8), "shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            bind(span, rows, shape)


def test_the_cache_write_rounds_to_float16_as_numpy_does_and_refuses_an_overflow(make_ops):
    rng = np.random.default_rng(0)
    values = np.float32([0, -0.0, 1e-8, 3e-8, 6e-5, 1 + 2**-11, 1 + 3 * 2**-11, 65519, np.inf, np.nan])
    values = np.concatenate([values, cases.floats(rng, 999) * 10 ** rng.uniform(-9, 4, 999).astype(np.float32)])
    batch, (cache,) = cases.bind(None, [(1, 1, 0)], [np.zeros((1, 3, len(values)), np.float16)], [0])
    make_ops().store(batch, values.reshape(1, 1, -1))
    np.testing.assert_array_equal(cache[0], np.float16([np.zeros_like(values), values, np.zeros_like(values)]))
    for place, value in [(20, 65520), (-1, -1e9)]:
        with pytest.raises(CacheOverflow):
            make_ops().store(batch, np.where(values == values[place], np.float32(value), values).reshape(1, 1, -1))


@pytest.mark.parametrize("format", ["int8", "int4", "bfloat16"])
def test_a_nan_input_reaches_its_own_token_only(make_ops, format):
    rng = np.random.default_rng(0)
    x = cases.floats(rng, 40, 64)
    x[1, 40], x[2] = np.nan, 0
    out = make_ops(exact=False).linear(x, handle(cases.random_matrix(rng, format, 8, 64)[0]))
    assert np.isnan(out[1]).all() and not out[2].any() and np.isfinite(np.delete(out, 1, 0)).all()


@pytest.mark.parametrize("format", cases.FORMATS[3:])
def test_packing_keeps_every_value(format):
    rng = np.random.default_rng(0)
    for variant in range(12):
        rows, cols = rng.integers(1, [200, 600]).tolist()
        cols += -cols % 32 if format in cases.TYPES else 0
        weight, values = cases.random_matrix(rng, format, rows, cols, variant)
        floor = 0 if weight.mins is None else 2e-7 * np.abs(values).max()
        ids, span = torch.from_numpy(rng.integers(0, rows, (2, 3))), slice(cols // 64 * 32, cols)
        for ours, expected in [
            (weight.dequantize(), values),
            (weight.rows(ids), values[ids]),
            (weight.unpack().take_rows(torch.arange(rows)[::2]).pack().dequantize(), values[::2]),
            (weight.unpack().take_columns(span).pack().dequantize(), values[:, span]),
        ]:
            np.testing.assert_allclose(ours, expected, rtol=2e-7, atol=floor)
        if format != "fp8":
            view, place = weight.around_columns(span := slice(span.start, min(cols, span.start + 32)))
            np.testing.assert_allclose(
                view.unpack().take_columns(place).pack().dequantize(), values[:, span], rtol=2e-7, atol=floor
            )


@pytest.mark.parametrize("bits", [8, 6, 5, 4, 3])
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_quantisers_stay_within_a_step_and_the_narrow_ones_beat_plain_rounding(bits, size):
    values = torch.randn(64, 96) * size
    values[0], values[1], values[2] = 0, values[1].abs(), -size
    weight = quantize(values, f"int{bits}").pack()
    groups, errors = (x.double().view(64, 3, 32) for x in (values, weight.dequantize() - values))
    assert sum(part.nbytes for part in weight.parts.values()) * 8 == (bits + (0.5 if bits == 8 else 0.75)) * 64 * 96
    if bits == 8:
        assert (errors.abs() <= 1.01 * groups.abs().amax(-1, keepdim=True) / 254 + 1e-29).all()
        return
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    step = (groups.amax(-1, keepdim=True).clamp(min=0) - low) / (2**bits - 1)
    assert (errors.abs() <= step + 1e-29).all()
    plain = (((groups - low) / step).round() * step + low - groups)[3:]
    assert errors[3:].square().sum() < 0.95 * plain.square().sum()


def good_calls():
    rng = np.random.default_rng(0)
    stack, square = (handle(Weight.of(torch.randn(shape))) for shape in [(3, 8, 8), (8, 8)])
    x, heads, angles = cases.floats(rng, 2, 8), cases.floats(rng, 2, 2, 8), cases.floats(rng, 2, 3)
    one, two = (cases.bind(None, [(2, 3, 0)], [cases.floats(rng, n, 5, 8)], [0])[0] for n in (1, 2))

    def recurrent(states, *inputs):
        return [cases.bind(None, [(2, 3, 0)], states[:1])[0], *(x[0] for x in inputs)]

    return {
        "linear": [x, stack, 1],
        "linear_gradient": [x, square],
        "head_linear": [heads, square, 0, 4, False],
        "experts": [x, np.array([[0, 2], [1, 2]]), x[:, :2].copy(), stack, stack, stack, (1, 1, 7, 0)],
        "routed": [x[:, None], np.array([[0, 2], [1, 2]]), stack, False],
        "mlp": [x, square, square, square, (1, 1, 7, 0)],
        "lookup": [np.array([0, 7]), square],
        "angles": [np.array([0, 7]), x[0], 1.5],
        "norm": [x, x[0], x[1], 0.1, True],
        "rope": [heads, angles, angles, False],
        "route": [x, x[0], 2, True, True, 1.0, 2, 1],
        "sinkhorn": [heads[..., :2].copy(), 3, 0.1],
        "mix": [heads, heads],
        "attention": [one, one, heads, 8, 1.0, x[0, :2], None, np.int32([[0, 4], [-1, 2]])],
        "attention_gradient": [heads, *(cases.floats(rng, 1, rows, 32) for rows in (2, 2, 8)), heads, 1.0],
        "select": [one, heads, x[:, :2].copy(), 2, 1, True],
        "pool": [two, x],
        "sample": [x[0], 1.0, 3, 0.9, 0.1, 0.5],
        "store": [two, heads],
        "combine": [heads, x[0], x, "silu", -1.0, 1.0, heads.copy()],
        "convolution": [one, cases.floats(rng, 8, 1, 4), x[0]],
        "mamba": recurrent(*cases.mamba_inputs(rng, 2, 4, 4)),
        "delta": recurrent(*cases.delta_inputs(rng, 2, 4, 4)),
    }


@pytest.mark.parametrize("op", good_calls())
def test_no_argument_can_crash_the_process(op):
    call, good, refused = getattr(_native.Ops(_native.usable_isas()[-1], False, lambda: 2), op), good_calls()[op], set()
    call(*good)
    for place, argument in enumerate(good):
        for bad in spoiled(argument):
            try:
                call(*good[:place], bad, *good[place + 1 :])
            except (ValueError, TypeError, OverflowError):
                refused.add(place)
    assert refused >= {place for place, argument in enumerate(good) if not isinstance(argument, bool)}


def test_errors_name_the_argument():
    ops, (x, ids, *rest) = _native.Ops("portable", True, lambda: 1), good_calls()["experts"]
    for arguments, message in [
        ((x, ids + 1), "expert id 3 is outside 0 to 2"),
        ((x, -ids), "expert id -2"),
        ((x.astype(np.float64), ids), "x must be aligned float32, not float64"),
        ((np.asfortranarray(x), ids), "x must be contiguous"),
        ((x[:1], ids), r"ids has shape \(2, 2\), expected \(1, 2\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            ops.experts(*arguments, *rest)


def test_a_matrix_checks_its_parts():
    weight = cases.random_matrix(np.random.default_rng(0), "int4", 40, 70, variant=1)[0]
    parts = [
        None if part is None else part[None].view(torch.uint16 if part.itemsize == 2 else torch.uint8).numpy()
        for part in (weight.data, None, weight.scales, weight.zeros)
    ]
    good = ["int4", 1, 40, 70, *parts[:3], "float16", parts[3], 1, 64]
    _native.Matrix(*good)
    for place, bad in [
        (0, "int8"),
        (0, "int3"),
        (1, 2),
        (2, 65),
        (2, 0),
        (3, 97),
        (4, parts[0][:, 1:]),
        (5, np.ones(3, np.float32)),
        (6, None),
        (7, "float32"),
        (8, parts[3][..., 1:]),
        (10, 32),
        (10, 48),
        (10, 0),
    ]:
        with pytest.raises(ValueError):
            _native.Matrix(*good[:place], bad, *good[place + 1 :])


def test_the_gil_is_released():
    ops, matrix = _native.Ops("portable", True, lambda: 1), handle(Weight.of(torch.randn(1024, 1024)))
    worker, turns = threading.Thread(target=ops.linear, args=(np.ones((2000, 1024), np.float32), matrix)), 0
    worker.start()
    while worker.is_alive():
        turns += 1
        time.sleep(0.001)
    assert turns > 10


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_an_op_that_would_take_hours(threads):
    program = f"""
import os, signal, threading, types, numpy as np
from moezoo.kernels import _native
memory = _native.Memory(np.zeros((1, 1 << 20, 64), np.float32))
keys = _native.Batch(1 << 20, (1, 64), False)
keys.bind([(1 << 20, 0, 0)], [types.SimpleNamespace(memory=memory)])
threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
_native.Ops("portable", True, lambda: {threads}).attention(keys, keys, np.zeros((1 << 20, 1, 64), np.float32), 64, 1.0)
"""
    assert python("-c", program).stderr.strip().endswith("KeyboardInterrupt")


@pytest.mark.parametrize("format", cases.FORMATS)
def test_an_index_picks_every_part_of_one_matrix_of_a_stack(format):
    rng = np.random.default_rng(0)
    weights, values = zip(*(cases.random_matrix(rng, format, 33, 70, variant=1) for _ in range(3)), strict=True)
    x, ops = cases.floats(rng, 2, 70), _native.Ops(_native.usable_isas()[-1], True, lambda: 1)
    np.testing.assert_allclose(ops.linear(x, handle(Weight.stack(weights, 3)), 2), x @ values[2].T, atol=1e-4)
