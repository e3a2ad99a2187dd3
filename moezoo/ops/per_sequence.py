"""For a new kind of mixer: write it in PyTorch for one sequence, and these run it on each sequence of a pass."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from moezoo.ops.dispatch import Op
from moezoo.ops.layout import Sequences, Span
from moezoo.ops.recurrence import Scan
from moezoo.ops.store import TokenBuffer


@Op
def for_each_sequence(function: Callable[..., Tensor], step: Sequences, *arguments: Tensor | TokenBuffer) -> Tensor:
    """Calls `function` with each sequence's share of the arguments, and joins the results [token, ...] again.

    A tensor [batch, token, ...] arrives as [token, ...]. A buffer arrives as float32 [head, key, width], and ends with
    the pass's own tokens, which `ops.store` must have added. One with a window holds the keys that the first token
    sees, and those after them. One with a rate holds the runs that have ended.
    """
    layout = step.layout(next(argument for argument in arguments if isinstance(argument, Tensor)))
    for argument in arguments:
        if isinstance(argument, TokenBuffer):
            argument.check_stored()
    if layout.hides_tokens:
        raise ValueError("a mixer that uses for_each_sequence cannot hide tokens that its cache has already read")

    if not layout.tokens:  # all is padding, and only the shape of the result counts
        return layout.join([function(*map(_one_blank_token, arguments))[:0]])
    tensors = [layout.split(argument) if isinstance(argument, Tensor) else () for argument in arguments]

    def share(place: int, sequence: int, span: Span) -> Tensor:
        buffer = arguments[place]
        if isinstance(buffer, Tensor):
            return tensors[place][sequence]
        first = 0 if buffer.window is None else span.past - buffer.window + 1
        held = buffer.rows[sequence].read(first, span.end // buffer.rate)
        return held.to(torch.float32, copy=torch.is_grad_enabled())  # later passes write to the cache in place

    spans = [(sequence, span) for sequence, span in enumerate(layout.spans) if span.count]
    return layout.join([function(*(share(place, *own) for place in range(len(arguments)))) for own in spans])


def _one_blank_token(argument: Tensor | TokenBuffer) -> Tensor:
    if isinstance(argument, Tensor):
        return argument.new_zeros(1, *argument.shape[2:])
    heads, width = argument.form.shape
    return torch.zeros(heads, 1, width, device=next((own.device for own in argument.tensors()), None))


def token_by_token(update: Callable[..., tuple[Tensor, Tensor]]) -> Scan:
    """A scan for a `RecurrentState`, from `update(state, *inputs) -> (output, new state)` for one token of a sequence.

    The state is None at a sequence's first token. `update` must not change it in place.
    """
    return partial(_scan_by_token, update)


def _scan_by_token(update: Callable[..., tuple[Tensor, Tensor]], states: Tensor | None, *inputs: Tensor) -> tuple:
    outputs = []
    finals = []
    for index, sequence in enumerate(zip(*inputs, strict=True)):
        state = None if states is None else tree_map(lambda part, index=index: part[index], states)
        own = []
        for token in zip(*sequence, strict=True):
            out, state = update(state, *token)
            own.append(out)
        outputs.append(torch.stack(own))
        finals.append(state)
    return torch.stack(outputs), tree_map(lambda *parts: torch.stack(parts), *finals)
