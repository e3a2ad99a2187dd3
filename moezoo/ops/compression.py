"""The ops of compressed attention, which remembers each finished run of `rate` tokens as one vector, an entry.

Runs are counted from a sequence's first token. Entries are kept in a `TokenBuffer` that has that rate.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from moezoo.ops.attention import GATHER_VALUES, attention_weights, wants_maps, weighted_sum
from moezoo.ops.dispatch import Kernels, Op, array
from moezoo.ops.layout import Sequences, Span
from moezoo.ops.store import TokenBuffer, TokenRow, store


@Op
def compress(
    keys: Tensor,  # [batch, token, width]
    gates: Tensor,  # likewise
    bias: Tensor,  # [rate, width]: added to the gates, by a token's place in its run
    history: TokenBuffer,  # to which it adds the keys and gates. Its window is the tokens that one entry pools
    step: Sequences,
    overlap: bool,
) -> tuple[Tensor, Tensor]:
    """An entry is, in each channel, the mean of its run's keys under a softmax of their gates.

    With `overlap` it is half as wide, and pools the second half of its own run's channels with the first half of the
    run's before. Returns [batch, token, entry width], with zeros for a token that ends no run; and [batch, token], the
    position at which each token's run starts.
    """
    store(torch.stack([keys, gates], 2), history, step, torch.float32)
    layout = step.layout(keys)
    rate = len(bias)
    outputs = []
    starts = []
    for row, span in zip(history.rows, layout.spans, strict=True):
        entries = _new_entries(row, span, bias, overlap)
        out = entries.new_zeros(span.count, entries.shape[1])
        out[span.run_ends(rate)] = entries
        outputs.append(out)
        starts.append(torch.arange(span.past, span.end, device=keys.device) // rate * rate)
    return layout.join(outputs), layout.join(starts)


def _new_entries(row: TokenRow, span: Span, bias: Tensor, overlap: bool) -> Tensor:
    """Of the runs that end in this span -> [run, entry width]"""
    rate, width = bias.shape
    runs = span.in_runs(rate)
    first = (runs.past - overlap) * rate
    held = row.read(first, runs.end * rate)
    missing = 0, 0, max(0, -first), 0  # the run before the first has no weight
    shape = runs.count + overlap, rate, width
    keys = pad(held[0], missing).view(shape)
    gates = pad(held[1], missing, value=-torch.inf).view(shape) + bias
    if overlap:
        keys, gates = (torch.cat([x[:-1, :, : width // 2], x[1:, :, width // 2 :]], 1) for x in (keys, gates))
    return (keys * gates.softmax(1)).sum(1)


@compress.native
def _(
    kernels: Kernels, keys: Tensor, gates: Tensor, bias: Tensor, history: TokenBuffer, step: Sequences, overlap: bool
) -> tuple[Tensor, Tensor]:
    store(torch.cat([keys[:, :, None], gates[:, :, None]], 2), history, step, torch.float32)
    layout = step.layout(keys)
    entries, starts = kernels.ops.compress(kernels.batch(history, layout), array(bias), overlap)
    return layout.unpack(torch.from_numpy(entries)), layout.unpack(torch.from_numpy(starts))


@Op
def compressed_attention(
    q: Tensor,  # [batch, token, head, width]
    keys: TokenBuffer,  # of one head, with a window
    entries: TokenBuffer,  # of one head, with a rate
    step: Sequences,
    scale: float,
    sinks: Tensor | None,  # [head]
    selection: Tensor | None,  # [batch, token, place]: the numbers of the entries that each token sees, or -1
) -> Tensor:
    """One softmax over a token's window and the entries finished so far. Each is its own value. -> like q

    A step that collects attention maps gets the weights of the window.
    """
    keys.check_stored()
    entries.check_stored()
    layout = step.layout(q)
    if layout.hides_tokens:
        raise ValueError("compressed attention cannot hide tokens that its cache has already read")
    selections = [None] * len(layout.spans) if selection is None else layout.split(selection)
    outputs = []
    maps = []
    for index, (span, queries, selected) in enumerate(zip(layout.spans, layout.split(q), selections, strict=True)):
        own = torch.arange(span.past, span.end, device=q.device)[:, None]
        window = min(keys.window or span.end, span.end)
        positions = own - torch.arange(window, device=q.device)
        first = max(0, span.past + 1 - window)
        recent = keys.rows[index].read(first, span.end)[0]
        finished = entries.rows[index].read(0, span.end // entries.rate)[0]
        if selected is None or not len(finished):
            selected = torch.arange(len(finished), device=q.device).expand(span.count, -1)
        numbers = selected.long().where(selected < (own + 1) // entries.rate, -1)
        out, weights = _attend_listed(queries, recent, positions - first, finished, numbers, scale, sinks, step)
        outputs.append(out)
        if weights is not None:
            blank = weights.new_zeros(q.shape[2], span.count, span.end)
            maps.append(blank.scatter_add(2, positions.clamp(min=0).expand_as(weights), weights))
    if maps:
        step.attentions.append(maps)  # type: ignore[attr-defined]
    return layout.join(outputs)


def _attend_listed(
    q: Tensor,  # [token, head, width]
    recent: Tensor,  # [key, width]
    rows: Tensor,  # [token, window]: of `recent`, or negative
    entries: Tensor,  # [entry, width]
    numbers: Tensor,  # [token, place]: of `entries`, or negative
    scale: float,
    sinks: Tensor | None,
    step: Sequences,
) -> tuple[Tensor, Tensor | None]:
    """Each token becomes a sequence of its own. Also gives the weights [head, token, window], if they are wanted."""
    count = max(1, GATHER_VALUES // max(1, (rows.shape[1] + numbers.shape[1]) * q.shape[2]))
    outputs = []
    weights = []
    for queries, near, far in zip(q.split(count), rows.split(count), numbers.split(count), strict=True):
        k = torch.cat([recent[near.clamp(min=0)].float(), entries[far.clamp(min=0)].float()], 1)[:, None]
        probabilities = attention_weights(queries[:, None], k, torch.cat([near, far], 1)[:, None] >= 0, scale, sinks)
        outputs.append(weighted_sum(probabilities, k)[:, 0])
        if wants_maps(step):
            weights.append(probabilities[:, 0, :, 0, : rows.shape[1]])
    return torch.cat(outputs), torch.cat(weights).transpose(0, 1) if weights else None


@compressed_attention.native
def _(
    kernels: Kernels,
    q: Tensor,
    keys: TokenBuffer,
    entries: TokenBuffer,
    step: Sequences,
    scale: float,
    sinks: Tensor | None,
    selection: Tensor | None,
) -> object:
    layout = step.layout(q)
    if layout.hides_tokens or wants_maps(step) or not (keys.form.shape and entries.form.shape):
        return NotImplemented
    recent, finished = kernels.batch(keys, layout), kernels.batch(entries, layout)
    numbers = None if selection is None else array(layout.pack(selection).int())
    queries = array(layout.pack(q))
    out = kernels.ops.attention(
        recent, recent, queries, q.shape[3], scale, array(sinks), keys.window, numbers, finished
    )
    return layout.unpack(torch.from_numpy(out))
