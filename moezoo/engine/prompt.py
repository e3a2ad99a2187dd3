"""What to feed a model for any run of slots: first the prompt, and then the tokens that follow it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from moezoo.engine.images import PlacedImage, within

PREFILL_CHUNK = 2048  # prompt tokens in a pass: enough to keep 256 experts busy, with activations of a few hundred MiB
STREAMED_CHUNK = 4096  # likewise, where each pass copies every expert to a device


def prefill_chunk(model: Any) -> int:
    threshold = model.gpu_prefill_threshold
    return PREFILL_CHUNK if threshold is None else max(STREAMED_CHUNK, threshold)


@dataclass
class Prompt:
    ids: Tensor  # [batch, token]. It may leave out tokens that a cache holds, or that `embeds` stands for
    slots: int  # its whole length
    embeds: Tensor | None = None
    mask: Tensor | None = None  # [batch, slots]
    positions: Tensor | None = None  # of its last tokens; None if they are the slots
    images: Sequence[PlacedImage] = ()

    def slots_with(self, ids: Tensor) -> int:
        return self.slots + ids.shape[1] - self.ids.shape[1]

    def inputs(self, ids: Tensor, start: int, stop: int) -> dict[str, Any]:
        """The model's arguments for those slots. `ids` starts as the prompt's own do, and may go on."""
        inputs: dict[str, Any] = {}
        if self.embeds is not None and start < self.slots:
            inputs["inputs_embeds"] = self._cut(self.embeds, self.embeds.shape[1], start, stop)
        else:
            inputs["input_ids"] = self._cut(ids, self.ids.shape[1], start, stop)
        if self.mask is not None:
            inputs["attention_mask"] = self.mask_until(stop)
        if self.positions is not None:
            inputs["position_ids"] = self.positions_of(start, stop)
        if self.images and start < self.slots:
            inputs["placed_images"] = within(self.images, start, stop)
        return inputs

    def mask_until(self, stop: int) -> Tensor | None:
        return None if self.mask is None else pad(self.mask, (0, stop - self.slots), value=1)

    def positions_of(self, start: int, stop: int) -> Tensor:
        if self.positions is None:
            return torch.arange(start, stop, device=self.ids.device)[None]
        later = torch.arange(max(start, self.slots), max(stop, self.slots), device=self.positions.device)
        own = self._cut(self.positions, self.positions.shape[1], start, stop)
        return torch.cat([own, self.positions[:, -1:] + later - self.slots + 1], 1)

    def _cut(self, x: Tensor, prompt_length: int, start: int, stop: int) -> Tensor:
        first = self.slots - prompt_length
        if start < first:
            raise ValueError(f"the input leaves out {first} tokens, but the cache can go on only from {start}")
        return x[:, start - first : stop - first]


def joined_outputs(passes: list[Any]) -> Any:
    """The output of a chunked prefill, as if it had been one pass."""
    out = passes[-1]
    if len(passes) > 1 and out.hidden_states:
        out.hidden_states = tuple(torch.cat(layer, 1) for layer in zip(*(p.hidden_states for p in passes), strict=True))
    if len(passes) > 1 and out.router_logits:
        layers = zip(*(p.router_logits for p in passes), strict=True)
        out.router_logits = tuple(
            torch.cat([x.unflatten(0, (len(out.logits), -1)) for x in layer], 1).flatten(0, 1) for layer in layers
        )
    if len(passes) > 1 and out.attentions:
        slots = out.attentions[0].shape[-1]
        layers = zip(*(p.attentions for p in passes), strict=True)
        out.attentions = tuple(torch.cat([pad(x, (0, slots - x.shape[-1])) for x in layer], 2) for layer in layers)
    return out
