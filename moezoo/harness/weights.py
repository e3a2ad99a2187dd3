"""The reference's weights, in float32, under the names of our modules."""

import torch
from torch import Tensor

from moezoo.formats import FLOAT_FORMATS, Codes, Weight
from moezoo.formats.quantize import QUANTIZERS, quantize
from moezoo.formats.weights import quantized_format
from moezoo.harness.report import Check
from moezoo.harness.subject import Subject
from moezoo.loaders.plan import Checkpoint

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
        self.subject = subject
        self.substituted = False
        self.checks = list[Check]()

    def get(self, name: str, expert: int | None = None, rows: Tensor | None = None) -> Tensor:
        values = super().get(name, expert, rows)
        item = self.items[self.stored_name(name)]
        held = self.subject.weight(name, expert) if item.is_matrix else None
        if item.in_indexer and (own := self.subject.floats(name)) is not None and own.shape == values.shape:
            # An indexer shows only its choices, which a small fault, or a short input, leaves as they are.
            fair = values.to(own.dtype).float()
            self.note(name, float((own.cpu() - fair).norm() / fair.norm().clamp(min=1e-30)), 1e-6)
        if held is None or held.shape != item.shape[-2:] or held.format == "float32":
            return values
        if held.format in FLOAT_FORMATS:
            fair = values.to(FLOAT_FORMATS[held.format]).float()
        elif held.format == item.format:
            return values
        else:
            fair = (held.dequantize() if rows is None else held.rows(rows.to(held.data.device))).cpu()
            self.note(name, *_judge(fair, values, held))
        self.substituted = self.substituted or not torch.equal(fair, values)
        return fair

    def note(self, name: str, error: float, tolerance: float) -> None:
        self.checks.append(Check(name, "weights", error, tolerance))


def _judge(copy: Tensor, original: Tensor, held: Weight) -> tuple[float, float]:
    """The copy's relative error, and the most that a sound quantiser would leave."""
    size = float(original.norm()) or 1.0
    error = float((copy - original).norm()) / size
    if held.format in QUANTIZERS and QUANTIZERS[held.format].could_be_ours(held):
        ours = float((quantize(original, held.format).values() - original).norm()) / size
        return error, 1.1 * ours + 1e-6
    scale_error = abs(float(((copy - original) * original).sum())) / size**2
    if scale_error > SCALE_ERROR:
        return scale_error, SCALE_ERROR
    return error, quantized_format(held.format).foreign_error
