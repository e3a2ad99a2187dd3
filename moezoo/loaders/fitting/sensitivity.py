"""How much KL divergence each format would add, for each matrix, from one pass forward and one back.

With labels drawn from the model itself, an error E in a matrix adds about half the mean of (g'Ex)^2, where x is a
token's input and g the loss's gradient at the output. If the entries of E are independent, that is a sum over the rows,
of their error's variance times g^2 |x|^2. The variance is measured by rounding a sample of the rows in each format.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from moezoo.layers.linear import Embedding, Head, Linear
from moezoo.loaders.fitting.layers import LayerByLayer
from moezoo.loaders.fitting.rounding import read_values, rounded
from moezoo.loaders.fitting.sizes import Costs, formats_below
from moezoo.loaders.fitting.statistics import Moments, Statistics
from moezoo.loaders.load import counted
from moezoo.loaders.plan import Item

SAMPLE_ROWS = 32


def measure_costs(layers: LayerByLayer, windows: list[Tensor], scratch: Path) -> Costs:
    """Each layer's input waits on the disk for the pass back. A matrix that no gradient reaches is left out."""
    errors: dict[nn.Module, dict[str, float]] = {}
    gains = defaultdict[nn.Module, float](float)
    count = len(layers.decoder.layers)
    passes = layers.start(windows)
    with ExitStack() as stack:
        saved = []
        for layer in counted(count, "Measuring inputs"):
            file = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            torch.save([(x, step.selection) for x, step in passes], file)
            saved.append(file)
            statistics = Statistics(layers.decoder.layers[layer])
            with layers.loaded(layer) as items:
                with statistics.gathering():
                    layers.advance(layer, passes)
                errors |= {item.module: _errors(item, item.module, statistics) for item in items if item.is_quantizable}
        gradients = _from_the_head(layers, [x for x, _ in passes], errors, gains)
        steps = [step for _, step in passes]
        for layer in (count - 1 - done for done in counted(count, "Measuring gradients")):
            saved[layer].seek(0)
            with layers.loaded(layer), _gains_of(layers.decoder.layers[layer], gains), saved[layer] as file:
                for index, (x, selection) in enumerate(torch.load(file)):
                    steps[index].selection = selection
                    with torch.enable_grad():
                        layers.run(layer, x.requires_grad_(), steps[index])[0].backward(gradients[index])
                    gradients[index] = x.grad
    embedding, network = layers.decoder.embed_tokens, layers.network
    with layers.loaded(None):
        for ids, gradient in zip(windows, gradients, strict=True):
            gains[embedding] += _embedding_gain(layers, ids, gradient)
    costs: Costs = {}
    for item in layers.items:
        users = [item.module, network.lm_head] if item.is_tied else [item.module]
        if item.is_quantizable and 0 < gains[item.module] < torch.inf:
            by_format = {name: sum(gains[own] * errors[own][name] for own in users) for name in formats_below(item)}
            costs[item.name] = {name: cost / (2 * sum(map(Tensor.numel, windows))) for name, cost in by_format.items()}
    return costs


def _from_the_head(
    layers: LayerByLayer,
    outputs: list[Tensor],
    errors: dict[nn.Module, dict[str, float]],
    gains: dict[nn.Module, float],
) -> list[Tensor]:
    """The gradients at the last layer's outputs. It also fills in the tables for the parts outside the layers."""
    head, generator = layers.network.lm_head, torch.Generator().manual_seed(0)
    statistics = Statistics(head)
    gradients = []
    with layers.loaded(None) as items, _gains_of(head, gains):
        for windows in outputs:
            own = []
            for x in windows.split(1):
                statistics.note(head, (layers.head_input(x),))
                with torch.enable_grad():
                    scores = head(layers.head_input(x := x.clone().requires_grad_())).flatten(0, 1).log_softmax(-1)
                    if scores.isnan().any():
                        raise ValueError("the model's logits are nan for the calibration text; see `moezoo verify`")
                    scores.gather(1, torch.multinomial(scores.detach().exp(), 1, generator=generator)).sum().backward()
                own.append(x.grad)
            gradients.append(torch.cat(own))
        for item in (item for item in items if item.is_quantizable):
            errors[item.module] = _errors(item, item.module, statistics)
            if item.is_tied:
                errors[head] = _errors(item, head, statistics)
    return gradients


def _embedding_gain(layers: LayerByLayer, ids: Tensor, gradient: Tensor) -> float:
    """An embedding's input picks one row."""
    table: Embedding = layers.decoder.embed_tokens
    rows = table(ids).requires_grad_()
    with torch.enable_grad(), table.register_forward_hook(lambda *_: rows):
        layers.embed(ids)[0].backward(gradient)
    assert rows.grad is not None
    return float((rows.grad.square().sum(-1) * rows.detach().square().mean(-1)).sum())


def _errors(item: Item, module: nn.Module, statistics: Statistics) -> dict[str, float]:
    """For each format, the variance of an independent error that would lose as much, over that of the weights."""
    index = statistics.busiest(module) if len(item.shape) == 3 else None
    moments: Moments | None = statistics.moments(module, index)
    rows = item.shape[-2]
    values = read_values(item, index)[torch.arange(min(rows, SAMPLE_ROWS)) * rows // min(rows, SAMPLE_ROWS)]
    size = float(values.square().sum()) or 1.0
    found = {}
    for format in formats_below(item):
        error = values - rounded(item, values, format, moments).values()
        loss = moments.feedback.loss(error) * values.shape[1] / moments.energy if moments else error.square().sum()
        found[format] = float(loss) / size
    return found


@contextmanager
def _gains_of(root: nn.Module, gains: dict[nn.Module, float]) -> Iterator[None]:
    """Adds up g^2 |x|^2 for each matrix, with each row weighted by the variance of its weights."""

    @cache
    def variances(matrix: Linear, index: int | None) -> Tensor:
        stored = matrix.stored if index is None else matrix.stored[index]
        bands = torch.arange(stored.shape[0]).split(4096)
        return torch.cat([stored.rows(rows).square().mean(1) for rows in bands])

    def hook(matrix: Linear, arguments: tuple[Any, ...], out: Tensor) -> None:
        x, index, *_ = *arguments, None
        energies = x.detach().square().sum(-1).flatten() * (matrix.scale**2 if isinstance(matrix, Head) else 1)

        def add(gradient: Tensor) -> None:
            gains[matrix] += float(energies @ gradient.reshape(len(energies), -1).square() @ variances(matrix, index))

        if out.requires_grad and len(energies):
            out.register_hook(add)

    with ExitStack() as hooks:
        for module in root.modules():
            if isinstance(module, Linear) and module.quantizable:
                hooks.enter_context(module.register_forward_hook(hook))
        yield
