"""Rounding a matrix so that its outputs change least, given the second moments H of its inputs.

A row's loss is e H e', where e is its error. With H = (I + U) D (I + U)' and U strictly upper triangular, column k is
rounded after the earlier columns' errors have been added to it through U. What is then left of the loss is each
column's own miss, squared and weighted by D. This is GPTQ's result, in the form that needs no inverse.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moezoo.formats import native
from moezoo.formats.quantize import NotFinite
from moezoo.formats.tables import Table
from moezoo.formats.weights import FORMATS, GROUP, Codes, pad_to, round_up
from moezoo.kernels.isas import KernelsMissing

# For each format, the least and the greatest scale to try, times the largest level over the group's largest weight.
TRIAL_RANGES = dict(nl2=(0.58, 1.02), nl3=(0.8, 1.15), nl4=(0.9, 1.22), int5=(0.95, 1.15), int6=(0.98, 1.16))
TRIALS = 12  # of each sign
LANES = 16  # the kernel takes a multiple of so many rows


@dataclass(frozen=True)
class Feedback:
    """H, as rounding uses it. The inputs are padded to whole groups."""

    order: Tensor  # in which the inputs are rounded: the strongest first, so that the most others can make up for them
    upper: Tensor  # U, in that order
    importances: Tensor  # D, likewise

    @staticmethod
    def of(moments: Tensor) -> "Feedback":
        """H [in, in] must be positive definite."""
        cols = len(moments)
        strengths = pad_to(moments.diagonal()[None], 1, GROUP).view(-1, GROUP)
        groups = strengths.amax(1).argsort(descending=True, stable=True)
        order = (GROUP * groups[:, None] + strengths[groups].argsort(dim=1, descending=True, stable=True)).flatten()
        padded = pad_to(pad_to(moments, 0, GROUP), 1, GROUP)
        padded.diagonal()[cols:] = moments.diagonal().min()
        backwards = order.flip(0)
        root = torch.linalg.cholesky(padded[backwards][:, backwards]).flip(0, 1)  # upper, and H = root root'
        return Feedback(order, (root / root.diagonal()).triu_(1), root.diagonal().square())

    def loss(self, errors: Tensor) -> float:
        """errors [out, in] -> the sum of the rows' losses"""
        ordered = pad_to(errors, 1, GROUP)[:, self.order]
        return float(torch.addmm(ordered, ordered, self.upper).square_().sum(0) @ self.importances)


def round_matrix(values: Tensor, format: str, feedback: Feedback | None) -> Codes:
    """values float32 [out, in], in a format of TRIAL_RANGES. With no feedback, every input counts alike."""
    if not (ops := native.packing_ops()):
        raise KernelsMissing("fitting a model to a size needs the compiled kernels; reinstall moezoo with a C compiler")
    rows, cols = values.shape
    columns = pad_to(pad_to(values, 0, LANES), 1, GROUP).T  # a vector lane is a row
    columns = columns[feedback.order].contiguous() if feedback else columns.contiguous()
    largest = columns.abs().amax(0)
    if not largest.isfinite().all():
        raise NotFinite
    table = FORMATS[format]
    middle = 0 if isinstance(table, Table) else 1 << int(table.bits) - 1
    levels = torch.tensor(table.levels if isinstance(table, Table) else range(-middle, middle), dtype=torch.int32)
    sizes = torch.linspace(*TRIAL_RANGES[format], TRIALS) / -levels[0]
    units = (largest * sizes[-1] / 127).clamp(min=1e-30).bfloat16().float() if isinstance(table, Table) else None
    settings = levels.numpy(), torch.cat([sizes, -sizes]).numpy(), None if units is None else units.numpy()
    errors, codes = torch.empty_like(columns), torch.empty(columns.shape, dtype=torch.uint8)
    scales = columns.new_empty(len(columns) // GROUP, columns.shape[1])
    upper, importances = torch.zeros(GROUP, GROUP), torch.ones(GROUP)
    for group, start in enumerate(range(0, len(columns), GROUP)):
        own = slice(start, start + GROUP)
        targets = columns[own]
        if feedback:
            targets = torch.addmm(targets, feedback.upper[:start, own].T, errors[:start])
            upper, importances = feedback.upper[own, own].contiguous(), feedback.importances[own]
        arrays = columns[own], targets, upper, importances, errors[own], codes[own], scales[group]
        ops.round_group(*(array.numpy() for array in arrays), *settings)
    if feedback:
        codes, scales = codes[feedback.order.argsort()], scales[(feedback.order[::GROUP] // GROUP).argsort()]
    codes = codes[:cols, :rows].T.contiguous()
    if units is None:
        return Codes(format, codes, scales.T[:rows].bfloat16())
    subscales = (scales / units).round().T[:rows].to(torch.int8).contiguous().view(torch.uint8)
    return Codes(format, codes, units[:rows, None].bfloat16(), (1, round_up(cols, GROUP)), subscales=subscales)


def without_shrinkage(matrix: Codes, values: Tensor, share: float) -> Codes:
    """The least squared error makes a row smaller, by a tenth at 2 bits. This undoes a share of that."""
    if not isinstance(FORMATS[matrix.format], Table):  # the wider formats lose too little
        return matrix
    ratios = (values.square().sum(1) / (matrix.values() * values).sum(1)).nan_to_num(1).clamp(1, 1.5)
    return replace(matrix, scales=(matrix.scales.float() * ratios[:, None] ** share).bfloat16())
