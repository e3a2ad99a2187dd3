"""Rounding with error feedback, against GPTQ as its paper states it."""

import kernel_cases
import numpy as np
import pytest
import torch
from helpers import ROOT

from moezoo.formats import FORMATS, native
from moezoo.formats.feedback import TRIAL_RANGES, Feedback, round_matrix
from moezoo.formats.quantize import quantize
from moezoo.kernels import _native
from moezoo.loaders.fitting.sizes import ERRORS


def moments(cols):
    x = torch.randn(4 * cols, cols) @ (torch.randn(cols, cols) * torch.rand(cols, 1) ** 3) * (0.2 + torch.rand(cols))
    return x.T @ x / len(x) + 0.05 * torch.eye(cols)


def gptq(values, hessian, order, grids):
    """Each column takes its nearest value of grids [row, column, level], and the inverse Hessian spreads the error."""
    values, inverse = values.double()[:, order], torch.linalg.inv(hessian.double()[order][:, order])
    for k, column in enumerate(order):
        grid = grids[:, column].double()
        nearest = grid.gather(1, (grid - values[:, k, None]).abs().argmin(1, keepdim=True))[:, 0]
        values[:, k:] -= ((values[:, k] - nearest) / inverse[k, k])[:, None] * inverse[k, k:]
        inverse = inverse - inverse[:, k, None] * inverse[k] / inverse[k, k]
    return values[:, order.argsort()].float()


@pytest.mark.parametrize("isa", _native.usable_isas())
@pytest.mark.parametrize("format", TRIAL_RANGES)
def test_with_the_scales_that_it_chose_the_result_is_gptqs(monkeypatch, isa, format):
    monkeypatch.setattr(native, "packing_ops", lambda: _native.Ops(isa, True, lambda: 2))
    values, hessian = torch.randn(21, 75) * torch.rand(21, 1), moments(75)
    feedback = Feedback.of(hessian)
    codes = round_matrix(values, format, feedback)
    every = range(1 << FORMATS[format].code_bits)
    grids = torch.stack(
        [type(codes)(**vars(codes) | dict(codes=torch.full_like(codes.codes, i))).values() for i in every], -1
    )
    expected = gptq(values, hessian, feedback.order[feedback.order < 75], grids)
    assert torch.isclose(codes.values(), expected, atol=1e-5).all(1).sum() >= 20  # one row may meet a near tie
    assert torch.equal(codes.pack().dequantize(), codes.values())
    errors = values - codes.values()
    assert feedback.loss(errors) == pytest.approx(float((errors @ hessian * errors).sum()), rel=1e-3)
    assert feedback.loss(errors) < 0.6 * feedback.loss(values - round_matrix(values, format, None).values())


@pytest.mark.parametrize("format", ERRORS)
def test_normal_weights_err_as_the_fixed_rule_assumes(format):
    values = torch.randn(64, 512)
    codes = round_matrix(values, format, None) if format in TRIAL_RANGES else quantize(values, format)
    assert float((codes.values() - values).square().mean()) == pytest.approx(ERRORS[format], rel=0.1)


@pytest.mark.parametrize("format", TRIAL_RANGES)
def test_zeros_and_weights_of_any_size_survive(format):
    values = torch.randn(5, 64) * torch.tensor([0, 1e-20, 1e-4, 1, 1e12])[:, None]
    values[3, :32] = 0
    rounded = round_matrix(values, format, None).values().double()
    assert rounded[0].abs().max() < 1e-25 and rounded[3, :32].abs().max() < 1e-25
    assert ((rounded - values).norm(dim=1) < 0.4 * values.double().norm(dim=1))[1:].all()


def test_no_argument_can_crash_the_kernel():
    ops = native.packing_ops()
    group, square = np.ones((32, 16), np.float32), np.eye(32, dtype=np.float32)
    row = group[0].copy()
    good = [
        group,
        group,
        square,
        square[0],
        group.copy(),
        group.astype(np.uint8),
        row.copy(),
        np.int32([-2, -1, 0, 1]),
        row,
        row,
    ]
    ops.round_group(*good)
    refused = set()
    for place, argument in enumerate(good):
        for bad in kernel_cases.spoiled(argument):
            try:
                ops.round_group(*good[:place], bad, *good[place + 1 :])
            except (ValueError, TypeError):
                refused.add(place)
    assert len(refused) == len(good)


@pytest.mark.parametrize("format", ["nl4", "nl3", "nl2"])
def test_the_levels_are_those_that_stored_models_rely_on(format):
    levels = ", ".join(map(str, FORMATS[format].levels))
    assert f"| `{format}` | {levels} |" in (ROOT / "docs/format.md").read_text()
