"""The reference's weights, in float32, under the names of our modules."""

import torch
from torch import Tensor

from moezoo.harness.report import Check
from moezoo.harness.subject import Subject
from moezoo.kernels.quantize import QUANTIZERS, quantize
from moezoo.kernels.weights import FLOAT_FORMATS, GROUP, Codes, Weight
from moezoo.loaders.plan import Checkpoint

# The most relative error that another tool's quantiser may leave in a matrix. A transposed one has 1.4.
FOREIGN_ERROR = {"fp8": 0.045, "int8": 0.03, "int4": 0.3, "mxfp4": 0.3}
SCALE_ERROR = 0.035  # rounding is nearly unbiased, so a matrix that is larger or smaller overall has a wrong scale


class Weights:
    """The reference checkpoint's own weights."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.network, items, _ = checkpoint.plan()
        self.items = {item.name: item for item in items}

    def get(self, name: str, expert: int | None = None, rows: Tensor | None = None) -> Tensor:
        item = self.items[self.stored_name(name)]
        if not item.is_matrix:
            return item.read_floats() if expert is None else item.read_floats()[expert]
        matrix = item.read_matrix(expert, rows)
        return matrix.values() if isinstance(matrix, Codes) else matrix.float()

    def stored_name(self, name: str) -> str:
        return "model.embed_tokens.weight" if name == "lm_head.weight" and self.network.tied else name


class SubjectWeights(Weights):
    """Where the model holds a matrix with fewer bits than the reference, the model's own, if it is a fair copy.

    Faults then stand out from the loss of quantising. A matrix that is no fair copy goes into `checks`.
    """

    def __init__(self, checkpoint: Checkpoint, subject: Subject) -> None:
        super().__init__(checkpoint)
        self.subject, self.substituted, self.checks = subject, False, dict[str, Check]()

    def get(self, name: str, expert: int | None = None, rows: Tensor | None = None) -> Tensor:
        values, item = super().get(name, expert, rows), self.items[self.stored_name(name)]
        held = self.subject.weight(name, expert) if item.is_matrix else None
        if held is None or held.shape != item.shape[-2:] or held.format == "float32":
            return values
        if held.format in FLOAT_FORMATS:
            fair = values.to(FLOAT_FORMATS[held.format]).float()
        elif held.format == item.format:
            return values
        else:
            fair = (held.dequantize() if rows is None else held.rows(rows.to(held.data.device))).cpu()
            error, tolerance = _judge(fair, values, held)
            check = Check(name.removesuffix(".weight"), "weights", error, tolerance)
            if (
                name not in self.checks
                or not error / tolerance <= self.checks[name].error / self.checks[name].tolerance
            ):
                self.checks[name] = check
        self.substituted = self.substituted or not torch.equal(fair, values)
        return fair


def _judge(copy: Tensor, original: Tensor, held: Weight) -> tuple[float, float]:
    """The copy's relative error, and the most that a sound quantiser would leave."""
    size = float(original.norm()) or 1.0
    error = float((copy - original).norm()) / size
    assert held.scales is not None
    own_zeros = held.zeros is None if held.format == "int8" else held.zeros is not None and bool((held.zeros % 8).any())
    if held.format in QUANTIZERS and held.block == (1, GROUP) and held.scales.dtype == torch.bfloat16 and own_zeros:
        return error, 1.1 * float(
            (quantize(original, held.format).values() - original).norm()
        ) / size + 1e-6  # as ours would
    scale_error = abs(float(((copy - original) * original).sum())) / size**2
    return (scale_error, SCALE_ERROR) if scale_error > SCALE_ERROR else (error, FOREIGN_ERROR[held.format])
