"""Which tokens of a pass belong to which sequence.

Layers see [batch, token, ...], and most ops treat each token alone. The ops that look back read the tokens in order,
row after row, and cut them into sequences as a `Layout` says. So one row may hold many sequences, of any lengths.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Span(NamedTuple):
    """One sequence's share of a pass."""

    count: int  # type: ignore[assignment]  # its new tokens
    past: int  # its tokens before those
    padding: int = 0  # a token's slot in a padded batch is its position plus this
    visible: Tensor | None = None  # bool [past + count], if a mask hides tokens that the sequence has read

    @property
    def end(self) -> int:
        return self.past + self.count

    def in_runs(self, rate: int) -> "Span":
        """The runs of `rate` tokens that end in it, and those before."""
        return self if rate == 1 else Span(self.end // rate - self.past // rate, self.past // rate)

    def run_ends(self, rate: int) -> slice:
        """Those of its new tokens that end a run."""
        return slice(rate - 1 - self.past % rate, None, rate)


@dataclass
class Layout:
    shape: tuple[int, int]  # batch and token
    spans: list[Span]
    places: Tensor | None = None  # of the sequences' tokens among all, if some are padding

    @staticmethod
    def of(shape: Sequence[int], past: int = 0, mask: Tensor | None = None) -> "Layout":
        """A sequence in each row, after `past` slots. mask [batch, past + token] is False at padding."""
        batch, tokens = shape[:2]
        if mask is None:
            return Layout((batch, tokens), [Span(tokens, past)] * batch)
        real = mask[:, past:]
        counts = real.sum(1).tolist()
        pasts = mask[:, :past].sum(1).tolist()
        starts = (past + real.int().argmax(1)).tolist()
        spans = [
            Span(count, before, start - before) for count, before, start in zip(counts, pasts, starts, strict=True)
        ]
        return Layout((batch, tokens), spans, None if real.all() else real.flatten().nonzero()[:, 0])

    def layout(self, x: Tensor) -> "Layout":
        return self

    @property
    def tokens(self) -> int:
        return self.shape[0] * self.shape[1] if self.places is None else len(self.places)

    @property
    def longest(self) -> int:
        return max([span.count + span.past for span in self.spans])

    @property
    def hides_tokens(self) -> bool:
        return any([span.visible is not None for span in self.spans])  # noqa: C419  (a generator is a call for each)

    def pack(self, x: Tensor) -> Tensor:
        """[batch, token, ...] -> [the sequences' tokens, ...]"""
        return x.flatten(0, 1) if self.places is None else x.flatten(0, 1)[self.places]

    def unpack(self, x: Tensor, fill: int = 0) -> Tensor:
        if self.places is not None:
            x = x.new_full((self.shape[0] * self.shape[1], *x.shape[1:]), fill).index_copy(0, self.places, x)
        return x.unflatten(0, self.shape)

    def split(self, x: Tensor) -> Sequence[Tensor]:
        """[batch, token, ...] -> [count, ...] for each sequence"""
        return self.pack(x).split([span.count for span in self.spans])

    def join(self, parts: list[Tensor], fill: int = 0) -> Tensor:
        return self.unpack(torch.cat(parts), fill)

    def pieces(self, size: int) -> Iterator[tuple[slice, "Layout"]]:
        """The packed tokens, `size` at a time, each piece as a pass of its own."""
        for start in range(0, self.tokens, size):
            stop = min(start + size, self.tokens)
            spans = []
            offset = 0
            for span in self.spans:
                before, until = (min(max(edge - offset, 0), span.count) for edge in (start, stop))
                spans.append(span._replace(count=until - before, past=span.past + before))
                offset += span.count
            yield slice(start, stop), Layout((1, stop - start), spans)


class Sequences(Protocol):
    """A `layers.step.Step`, or a layout itself."""

    def layout(self, x: Tensor) -> Layout: ...
