"""matplotlib, which is an extra, for the harness's figures."""

import base64
import io
from collections.abc import Callable
from typing import Any


def new_figure(width: float, height: float) -> tuple[Any, Any]:
    """A figure and its axes. pyplot is not involved, so nothing is shown twice or kept alive."""
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install matplotlib") from error
    figure = Figure((width, height), layout="constrained")
    figure._repr_png_ = lambda: _png(figure)  # type: ignore[attr-defined]
    axes = figure.subplots()
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def figure_html(plot: Callable[[], Any]) -> str:
    try:
        return f'<img alt="plot" src="data:image/png;base64,{base64.b64encode(_png(plot())).decode()}">'
    except ImportError:
        return "<p>Install matplotlib to see a plot here.</p>"


def plain_text(token: str) -> str:
    """White space and control characters made visible."""
    return token.strip() if token.strip() and token.isprintable() else repr(token)[1:-1].replace(" ", "_")


def _png(figure: Any) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
