"""The reference's weights, in float32, under the names of our modules."""

import torch
from torch import Tensor

from moezoo.formats import FLOAT_FORMATS, FORMATS, Codes, Weight
from moezoo.formats.quantize import QUANTIZERS, quantize_packed
from moezoo.harness.report import Check
from moezoo.harness.subject import Subject
from moezoo.layers.mixers.latent_attention import joined_halves
from moezoo.loaders.plan import BaseCheckpoint

SCALE_ERROR = 0.035  # rounding is nearly unbiased, so a matrix that is larger or smaller overall has a wrong scale


def halves_of(name: str) -> list[str]:
    """The names of a `KeysAndValues`' two matrices, from that of the one which they stand for."""
    return [f"{name.removesuffix('weight')}{half}_b.weight" for half in "kv"]


class Weights:
    """The reference checkpoint's own weights."""

    def __init__(self, checkpoint: BaseCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.network, items, _ = checkpoint.plan()
        self.items = {item.name: item for item in items}
        # The decoder's modules with weights that run between the last block and the final norm, as `leave` may have.
        children = dict.fromkeys(name.split(".")[1] for name in self.items if name.startswith("model."))
        self.exits = [name for name in children if name not in ("embed_tokens", "layers", "norm")]

    def get(self, name: str, expert: int | None = None, rows: Tensor | None = None) -> Tensor:
        if self.is_split(name):
            return joined_halves(*map(self.get, halves_of(name)))
        item = self.items[self.stored_name(name)]
        if not item.is_matrix:
            return item.read_floats() if expert is None else item.read_floats()[expert]
        matrix = item.read_matrix(expert, rows)
        return matrix.values() if isinstance(matrix, Codes) else matrix.float()

    def is_split(self, name: str) -> bool:
        return halves_of(name)[0] in self.items

    def stored_name(self, name: str) -> str:
        return "model.embed_tokens.weight" if name == "lm_head.weight" and self.network.tied else name


class SubjectWeights(Weights):
    """Where the model holds a matrix with fewer bits than the reference, the model's own, if it is a fair copy.

    Faults then stand out from the loss of quantising. A matrix that is no fair copy goes into `checks`.
    """

    def __init__(self, checkpoint: BaseCheckpoint, subject: Subject) -> None:
        super().__init__(checkpoint)
        self.subject = subject
        self.substituted = False
        self.checks = list[Check]()

    def get(self, name: str, expert: int | None = None, rows: Tensor | None = None) -> Tensor:
        values = super().get(name, expert, rows)
        if self.is_split(name):
            return values
        k_b, v_b = (self.subject.weight(half, None) for half in halves_of(name))
        if k_b and v_b:
            fair = joined_halves(k_b.dequantize(), v_b.dequantize()).cpu()
            self.note(name, *_judge_foreign(fair, values, min(k_b, v_b, key=lambda half: FORMATS[half.format].bits)))
            self.substituted = True
            return fair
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
    if held.format in QUANTIZERS and QUANTIZERS[held.format].could_be_ours(held):
        return _error(copy, original), 1.1 * _error(
            quantize_packed(original, held.format).dequantize(), original
        ) + 1e-6
    return _judge_foreign(copy, original, held)


def _judge_foreign(copy: Tensor, original: Tensor, held: Weight) -> tuple[float, float]:
    error = _error(copy, original)
    tolerance = getattr(FORMATS[held.format], "foreign_error", 0.01)
    scale_error = abs(float(((copy - original) * original).sum())) / (float(original.norm()) or 1.0) ** 2
    # A least-squares fit shrinks a matrix by the square of its error, which counts below four bits.
    allowed = SCALE_ERROR + (min(error, tolerance) ** 2 if FORMATS[held.format].bits < 4 else 0)
    return (scale_error, allowed) if scale_error > allowed else (error, tolerance)


def _error(copy: Tensor, original: Tensor) -> float:
    return float((copy - original).norm()) / (float(original.norm()) or 1.0)
