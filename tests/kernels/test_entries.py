"""The guards of the kernels that read entries or a table of experts. kernel_cases.py has their values."""

import kernel_cases as cases
import numpy as np
import pytest

from moezoo.kernels import _native

SPANS = [(2, 7, 0)]


@pytest.fixture
def ops():
    return _native.Ops(_native.usable_isas()[-1], False, lambda: 2)


def state(heads=1, first=0, rate=1, spans=SPANS):
    return cases.bind(None, spans, [np.ones((heads, 9, 8), np.float32)], [first], rate)[0]


def good_calls():
    keys, x, heads = state(), np.ones((2, 8), np.float32), np.ones((2, 2, 8), np.float32)
    return {
        "compress": [state(heads=2), x, True],
        "attention": [keys, keys, heads, 8, 1.0, x[0, :2], 3, np.int32([[0, 4], [-1, 1]]), state(rate=4)],
        "select": [state(rate=2), heads, x[:, :2].copy(), 2, 1, False],
        "route": [x, x[0], 2, False, True, 1.0, 1, 1, True, x[0], np.array([[0, 7], [3, 2]]), np.array([1, 0])],
    }


@pytest.mark.parametrize("op", good_calls())
def test_no_argument_can_crash_the_process(ops, op):
    call, good, refused = getattr(ops, op), good_calls()[op], set()
    call(*good)
    for place, argument in enumerate(good):
        for bad in cases.spoiled(argument):
            try:
                call(*good[:place], bad, *good[place + 1 :])
            except (ValueError, TypeError, OverflowError):
                refused.add(place)
    assert refused >= {place for place, argument in enumerate(good) if not isinstance(argument, bool)}


def test_a_state_that_lacks_rows_is_refused(ops):
    keys, q, bias = state(), np.ones((2, 2, 8), np.float32), np.ones((4, 8), np.float32)
    sparse = state(rate=4)
    for call in [
        lambda: ops.attention(sparse, sparse, q, 8, 1.0),
        lambda: ops.attention(keys, keys, q, 8, 1.0, entries=state(first=1, rate=4)),
        lambda: ops.attention(keys, keys, q, 8, 1.0, entries=state(rate=4, spans=[(2, 3, 0)])),
        lambda: ops.compress(state(heads=2, first=1), bias, True),
        lambda: ops.compress(state(heads=2, rate=4), bias, False),
        lambda: ops.pool(state(heads=2, rate=4), bias),
        lambda: ops.convolution(sparse, np.ones((8, 1, 2), np.float32), None),
        lambda: ops.select(sparse, q, q[..., 0].copy(), 4, 2, True),
    ]:
        with pytest.raises(ValueError, match="state"):
            call()


def test_a_replay_checks_its_tokens_and_its_table(ops):
    *_, table, tokens = arguments = good_calls()["route"]
    ops.start_recording()
    ops.route(*arguments)
    recording = ops.take_recording()
    for table[0, 1] in (8, -1):
        with pytest.raises(ValueError, match="expert id"):
            recording.play()
    for tokens[0] in (2, -1):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            recording.play()


def test_attention_with_entries_is_exact_when_asked_and_the_same_on_any_number_of_threads():
    isa = _native.usable_isas()[-1]
    runs = [list(cases.compressed_attention_cases(_native.Ops(isa, True, lambda n=n: n), None, True)) for n in (1, 7)]
    cases.check(runs[0])
    assert all(np.array_equal(a[1], b[1]) for a, b in zip(*runs, strict=True))
