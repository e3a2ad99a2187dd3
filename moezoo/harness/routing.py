"""Records which experts a model's routers choose."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from moezoo.harness.plots import figure_html, new_figure, plain_text
from moezoo.hf.display import html_table
from moezoo.layers import Experts
from moezoo.ops.marks import only_computes

BAND = 512  # tokens whose experts' outputs are held at a time


class Routing:
    """Tokens are in the order in which they were fed: call by call, and row by row within a call.

    Padding is left out.
    """

    def __init__(self, expert_counts: dict[int, int]) -> None:
        self._counts = expert_counts
        self._tokens = list[Tensor]()
        self._choices = defaultdict[int, list[tuple[Tensor, Tensor]]](list)
        self._contributions: dict[int, Tensor] = {}

    @property
    def tokens(self) -> Tensor:
        return torch.cat(self._tokens) if self._tokens else torch.empty(0, dtype=torch.long)

    @property
    def ids(self) -> dict[int, Tensor]:
        """{layer: [token, top_k]}"""
        return {layer: torch.cat([ids for ids, _ in calls]) for layer, calls in self._choices.items()}

    @property
    def weights(self) -> dict[int, Tensor]:
        return {layer: torch.cat([weights for _, weights in calls]) for layer, calls in self._choices.items()}

    def load(self) -> dict[int, Tensor]:
        """{layer: how many tokens chose each expert}"""
        if not self._choices:
            raise ValueError("nothing was recorded; run the model inside the `with` block")
        return {layer: ids.flatten().bincount(minlength=self._counts[layer]) for layer, ids in self.ids.items()}

    def contribution(self) -> dict[int, Tensor]:
        """{layer: the squared norm of what each expert added to the layer's output, summed over the tokens}

        Squares give a rare, very large output its due. On Granite they prune better than the norms' sum or mean.
        """
        if unmeasured := self.load().keys() - self._contributions.keys():
            raise ValueError(
                f"layer {min(unmeasured)}'s experts were hooked, replaced, placed or adapted, so what they add was not "
                "measured; record a model without those changes, or go by load with routing.most_used(count)"
            )
        return dict(self._contributions)

    def most_used(self, count: int) -> dict[int, list[int]]:
        """{layer: ids}, the busiest first: a value for `from_pretrained(gpu_experts=...)`."""
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"count must be a whole number from 0 up, not {count!r}")
        return {
            layer: load.argsort(descending=True, stable=True)[:count].tolist() for layer, load in self.load().items()
        }

    def plot_load(self) -> Any:
        """A matplotlib figure of each expert's share of its layer's tokens."""
        load = self.load()
        ids = self.ids
        figure, axes = new_figure(8, 1.6 + min(6, 0.14 * len(load)))
        shares = pad_sequence([100 * counts / len(ids[layer]) for layer, counts in load.items()], batch_first=True)
        figure.colorbar(
            axes.imshow(shares, aspect="auto", cmap="Blues", vmin=0, interpolation="nearest"), label="% of tokens"
        )
        ticks = range(0, len(load), 1 + len(load) // 13)
        axes.set_yticks(ticks, [list(load)[row] for row in ticks])
        axes.set(xlabel="expert", ylabel="layer", title="Expert load")
        return figure

    def plot_tokens(self, layer: int | None = None, tokenizer: Any = None, limit: int = 64) -> Any:
        """A matplotlib figure of the experts that the first `limit` tokens chose; by default in the middle layer."""
        layers = list(self.load())
        layer = layers[len(layers) // 2] if layer is None else layer
        if layer not in layers:
            raise ValueError(f"layer {layer} has no router; these have: {layers}")
        ids = self.ids[layer][:limit]
        grid = torch.zeros(len(ids), self._counts[layer]).scatter(1, ids, self.weights[layer][:limit])
        darkest = float(grid.amax(1).median())  # the first token often has one weight that would wash out the rest
        figure, axes = new_figure(2.5 + 0.16 * len(ids), 4.5)
        figure.colorbar(
            axes.imshow(grid.T, aspect="auto", cmap="Blues", vmin=0, vmax=darkest, interpolation="nearest"),
            label="weight",
            extend="max",
        )
        if len(self.tokens) == len(self.ids[layer]):  # not so after inputs_embeds
            texts = [
                str(token) if tokenizer is None else tokenizer.decode([token], clean_up_tokenization_spaces=False)
                for token in self.tokens[:limit].tolist()
            ]
            axes.set_xticks(range(len(ids)), map(plain_text, texts), rotation=90, fontsize=8, parse_math=False)
        axes.set(xlabel="token", ylabel="expert", title=f"Experts chosen in layer {layer}")
        return figure

    def __repr__(self) -> str:
        return f"Routing({len(self._choices)} layers, {max(map(len, self.ids.values()), default=0)} tokens)"

    def _repr_html_(self) -> str:
        return html_table([[repr(self)]]) + (figure_html(self.plot_load) if self._choices else "")


@contextmanager
def record_routing(model: Any) -> Iterator[Routing]:
    """Inside the block, every choice of the model's routers goes into the record. A user's own routers count too."""
    layers = {index: block.mlp for index, block in enumerate(model.model.layers) if hasattr(block.mlp, "router")}
    if not layers:
        raise ValueError("this model has no routers to record")
    config = model.config.get_text_config()
    record = Routing(
        {index: getattr(mlp.experts, "count", None) or config.num_local_experts for index, mlp in layers.items()}
    )

    real: list[Tensor | None] = [None]  # bool [batch * token], of the call that is running

    def kept(values: Tensor) -> Tensor:
        values = values.detach().to("cpu", copy=True)
        return values[real[0]] if real[0] is not None and len(real[0]) == len(values) else values

    def keep_choice(layer: int) -> Any:
        def hook(_: Any, inputs: tuple, out: tuple[Tensor, Tensor]) -> None:
            ids = kept(out[0]).long()
            record._choices[layer].append((ids, kept(out[1])))
            experts = layers[layer].experts
            if inputs and _can_run_unseen(experts) and not getattr(model, "ranks", None):
                squares = kept(_squared_norms(experts, inputs[0], *out)).double()
                added = ids.flatten().bincount(squares.flatten(), minlength=experts.count)
                record._contributions[layer] = added + record._contributions.get(layer, 0)

        return hook

    def keep_tokens(_: Any, inputs: tuple, options: dict) -> None:
        given = dict(zip(("input_ids", "attention_mask"), inputs, strict=False)) | options
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        fed = given.get("inputs_embeds") if ids is None else ids
        fits = isinstance(mask, Tensor) and isinstance(fed, Tensor) and mask.ndim == 2 <= fed.ndim
        real[0] = mask[:, -fed.shape[1] :].flatten().to("cpu", torch.bool) if fits else None  # type: ignore[index, union-attr]
        if isinstance(ids, Tensor):
            record._tokens.append(kept(ids.flatten()))

    with ExitStack() as hooks:
        hooks.enter_context(model.register_forward_pre_hook(keep_tokens, with_kwargs=True))
        for index, mlp in layers.items():
            hooks.enter_context(mlp.router.register_forward_hook(keep_choice(index)))
        yield record


def _can_run_unseen(experts: nn.Module) -> bool:
    """Running them a second time must fire no hook of the user's, and draw no dropout."""
    matrices_are_plain = all(only_computes(matrix, "product") for matrix in experts.children())
    return type(experts) is Experts and matrices_are_plain


@torch.no_grad()
def _squared_norms(experts: Experts, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """x [token, width], ids and weights [token, top_k] -> those of each choice's weighted output, [token, top_k]"""
    bands = []
    for rows, chosen, scales in zip(x.split(BAND), ids.split(BAND), weights.split(BAND), strict=True):
        rows = rows.repeat_interleave(ids.shape[1], 0)  # a row for each choice, so that nothing is summed
        outputs = Experts.forward(experts, rows, chosen.reshape(-1, 1), scales.reshape(-1, 1))
        bands.append(outputs.square().sum(-1).view(chosen.shape))
    return torch.cat(bands)
