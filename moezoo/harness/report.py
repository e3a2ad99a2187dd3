"""What `verify` found, as data, text, JSON and a notebook display."""

import math
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from html import escape
from typing import Any

from torch import Tensor

from moezoo.harness.kinds import KINDS
from moezoo.harness.plots import figure_html, new_figure
from moezoo.hf.display import html_table

LAYER = re.compile(r"(?<=^model\.layers\.)\d+")


@dataclass
class Check:
    part: str  # a module's name
    kind: str  # such as "exact", "choice" or "replayed": see kinds.py
    error: float
    tolerance: float
    near_ties: int = 0  # tokens whose choice differed where the reference's was nearly tied

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance  # false for NaN

    @property
    def severity(self) -> float:
        return self.error / (self.tolerance or 1) if self.ok else math.inf


@dataclass
class Quality:
    """How one set of predictions departs from another, over a text."""

    mean_kl: float
    top_token_agreement: float
    perplexity: float
    reference_perplexity: float

    @staticmethod
    def of(logits: Tensor, reference: Tensor, ids: Tensor) -> "Quality":
        """logits and reference [token, vocabulary], ids [token]"""
        ours = logits.log_softmax(-1)
        theirs = reference.log_softmax(-1)
        kl = (theirs.exp() * (theirs - ours)).sum(-1).mean()
        agreement = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
        perplexities = (float((-x[:-1].gather(1, ids[1:, None]).double().mean()).exp()) for x in (ours, theirs))
        return Quality(max(float(kl), 0.0), float(agreement), *perplexities)

    def __str__(self) -> str:
        return (
            f"KL {self.mean_kl:.2g}, same top token {self.top_token_agreement:.1%}, "
            f"perplexity {self.perplexity:.4g} against {self.reference_perplexity:.4g}"
        )


@dataclass(repr=False)
class Report:
    model: str
    reference: str  # what computed the right answers
    tokens: int
    checks: list[Check]  # in the order in which the parts run
    quality: Quality  # the whole model as it runs, against the reference with its own weights
    quantization_loss: Quality | None  # the reference with the model's weights, against the same
    notes: list[str] = field(default_factory=list)
    against_itself: bool = False  # the reference's weights are the model's own quantised ones

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    @property
    def first_divergence(self) -> str | None:
        return next((check.part for check in self.checks if not check.ok), None)

    @property
    def near_ties(self) -> int:
        return sum(check.near_ties for check in self.checks)

    @property
    def verdict(self) -> str:
        """One sentence on what was compared and whether it is sound, and then what to do about it."""
        subject = f"{self.model} was compared with {self.reference}"
        caveat = ""
        if self.against_itself:
            subject = f"{self.model} was compared only with its own quantised weights, run by {self.reference}"
            caveat = " To check the weights too, pass --reference (reference=) with the unquantised model."
        failed = next((check for check in self.checks if not check.ok), None)
        if failed is None:
            return f"{subject}, and is sound: all {len(self.checks):,} checks passed.{caveat}"
        times = f", {failed.error / failed.tolerance:,.3g} times" if failed.tolerance else " against"
        size = f"an error of {failed.error:.2g}{times} its tolerance of {failed.tolerance:.2g}"
        failure = f"{failed.part} is the first part that FAILED, in the '{failed.kind}' check, with {size}"
        return f"{subject}, and is not sound: {failure}. {KINDS[failed.kind].advice}{caveat}"

    def to_dict(self) -> dict[str, Any]:
        """Valid JSON once dumped: a number that is not finite becomes None."""
        fields: dict[str, Any] = asdict(
            self, dict_factory=lambda pairs: {k: None if _not_finite(v) else v for k, v in pairs}
        )
        fields["checks"] = [row | {"ok": check.ok} for row, check in zip(fields["checks"], self.checks, strict=True)]
        return (
            dict(ok=self.ok, verdict=self.verdict, first_divergence=self.first_divergence, near_ties=self.near_ties)
            | fields
        )

    def plot(self) -> Any:
        """A matplotlib figure of each kind of part's error, layer by layer."""
        figure, axes = new_figure(8.5, 4)
        lines = defaultdict[tuple[str, str], list[tuple[int, float]]](list)
        for check in self.checks:
            if (layer := LAYER.search(check.part)) and check.kind in ("exact", "rounding"):
                name = check.part[layer.end() + 1 :] or "block"
                if (check.error != 0 and "layernorm" not in name) or not check.ok:
                    lines[name, check.kind].append(
                        (int(layer.group()), min(1e3, check.error) if check.error > 0 else 1e3)
                    )
        colours = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(name for name, _ in lines))}
        for (name, kind), points in lines.items():
            style = "o-" if kind == "exact" else "s--"
            axes.plot(*zip(*points, strict=True), style, color=colours[name], markersize=3, label=f"{name}, {kind}")
        for kind, tolerance in {c.kind: c.tolerance for c in self.checks if c.kind in ("exact", "rounding")}.items():
            axes.axhline(
                tolerance,
                color="black",
                linestyle=":" if kind == "exact" else "-.",
                linewidth=1,
                label=f"{kind} tolerance",
            )
        axes.set(xlabel="layer", ylabel="relative error", yscale="log", title="Error by layer")
        figure.legend(loc="outside right center", fontsize=8, frameon=False)
        return figure

    def _summary(self) -> list[tuple[str, str]]:
        rows = [("tokens", str(self.tokens))]
        rows.append(("near ties", f"{self.near_ties} (choices that flipped on a near tie; not faults)"))
        rows.append(("end to end", str(self.quality)))
        rows += [("quantising", str(self.quantization_loss))] if self.quantization_loss else []
        return [*rows, *(("note", note) for note in self.notes)]

    def _terms(self) -> list[tuple[str, str]]:
        error = "error", "relative: the size of the difference over that of the reference; * is the worst of the layers"
        kinds = [(kind, KINDS[kind].meaning) for kind in dict.fromkeys(check.kind for check in self.checks)]
        return [error, *kinds, ("KL", "the mean divergence of the next token's distribution; 0 is identical")]

    def _table(self) -> list[tuple[str, ...]]:
        """One row for each kind of part and check: its first failure, or else its worst layer."""
        groups = defaultdict[tuple[str, str], list[Check]](list)
        for check in self.checks:
            groups[
                "the first layers' tensors" if check.kind == "loader" else LAYER.sub("*", check.part), check.kind
            ].append(check)
        rows: list[tuple[str, ...]] = [("part", "check", "error", "tolerance", "result")]
        for (part, kind), checks in groups.items():
            failed = [check for check in checks if not check.ok]
            shown = failed[0] if failed else max(checks, key=lambda check: check.error)
            result = f"FAILED in {len(failed)} of {len(checks)}" if failed else "ok"
            rows.append((shown.part if failed else part, kind, f"{shown.error:.1e}", f"{shown.tolerance:.0e}", result))
        return rows

    def __repr__(self) -> str:
        rows = self._table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
        summary, terms = ([f"{name:11} {value}" for name, value in own] for own in (self._summary(), self._terms()))
        return "\n".join([self.verdict, "", *table, "", *summary, "", *terms])

    def _repr_html_(self) -> str:
        header, *rows = self._table()
        tables = html_table(rows, header) + html_table(self._summary()) + html_table(self._terms())
        return f"<p>{escape(self.verdict)}</p>{tables}{figure_html(self.plot)}"


def _not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)
