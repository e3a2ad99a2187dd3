"""A model at a glance, for a terminal or a notebook."""

from collections import Counter
from html import escape
from math import prod
from typing import Any

from moezoo.layers.linear import Matrix
from moezoo.loaders.memory import gibibytes
from moezoo.loaders.summary import describe_block


def facts(model: Any) -> dict[str, str]:
    weights = Counter[str]()
    for module in model.modules():
        if isinstance(module, Matrix) and module.quantizable and not (model.tied and module is model.lm_head):
            weights[module.format] += prod(module.shape)
    kernels = model.model.kernels
    blocks = Counter(map(describe_block, model.model.layers))
    backend = "torch" if kernels is None else f"native ({kernels.isa}{', exact' if kernels.exact else ''})"
    return {
        "model": f"{model.name_or_path} ({model.origin.fields['model_type']})",
        "layers": "; ".join(f"{count} x {kind}" for kind, count in blocks.items()),
        "weights": ", ".join(f"{count / 1e6:,.1f} M in {format}" for format, count in weights.most_common()),
        "memory": gibibytes(model.get_memory_footprint()),
        "backend": f"{backend} on {model.device}",
    }


def summary_text(model: Any) -> str:
    return "\n".join(f"{name:8} {value}" for name, value in facts(model).items())


def summary_html(model: Any) -> str:
    return html_table(list(facts(model).items()))


def html_table(rows: list[Any], header: tuple[str, ...] = ()) -> str:
    """Every cell is escaped: names and tokens come from checkpoints and prompts."""

    def line(tag: str, cells: Any) -> str:
        return (
            "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(str(cell))}</{tag}>' for cell in cells) + "</tr>"
        )

    return f"<table>{line('th', header) if header else ''}{''.join(line('td', row) for row in rows)}</table>"
