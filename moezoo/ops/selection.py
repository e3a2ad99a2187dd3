"""The indexer's ops, which choose the keys that sparse attention may see.

A selection is int32 [batch, token, place]: slots (positions, unless the batch is padded), or -1 in an unused place.
"""

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import pad

from moezoo.ops.dispatch import Kernels, Op, active_kernels, array
from moezoo.ops.layout import Sequences, Span
from moezoo.ops.store import TokenBuffer, store

TOKEN_CHUNK, KEY_CHUNK = 32, 2048  # scored at a time: the scores of all heads then stay in cache


def all_within(x: Tensor, step: Sequences, limit: int) -> bool:
    """Whether every sequence has at most `limit` tokens. A capture holds only while the answer does."""
    kernels = active_kernels()
    return kernels.all_within(x, step, limit) if kernels else step.layout(x).longest <= limit


@Op
def select_keys(
    q: Tensor,  # [batch, token, head, width]
    weights: Tensor,  # [batch, token, head]
    keys: TokenBuffer,
    step: Sequences,
    top_k: int,
    pool: int = 1,
    with_tail: bool = False,
) -> Tensor:
    """A key's score is the sum over heads of weight * relu(q . key). Each token keeps the best `top_k` up to itself.

    With `pool`, whole runs of that many tokens are scored, by the key of their last. `with_tail` adds the token's
    own unfinished run. Of keys that have a rate, it scores the runs that have ended, and gives their numbers.
    """
    if keys.rate > 1 and pool > 1:
        raise ValueError("keys that have a rate cannot be pooled again")
    layout = step.layout(q)
    selections = []
    for row, span, queries, shares in zip(keys.rows, layout.spans, layout.split(q), layout.split(weights), strict=True):
        held = row.read(0, span.end // keys.rate)[0, pool - 1 :: pool]
        runs = _best_runs(queries, shares, held, span, top_k // pool, pool * keys.rate)[..., None]
        members = torch.arange(pool, device=q.device)
        positions = (runs * pool + members).masked_fill(runs < 0, -1).flatten(1)
        if with_tail:
            own = torch.arange(span.past, span.end, device=q.device)[:, None]
            tail = (own + 1) // pool * pool + members[:-1]
            positions = torch.cat([positions, tail.masked_fill(tail > own, -1)], 1)
        padding = span.padding if keys.rate == 1 else 0
        selections.append(torch.where(positions < 0, -1, positions + padding).int())
    return layout.join(selections, fill=-1)


def _best_runs(queries: Tensor, weights: Tensor, keys: Tensor, span: Span, count: int, pool: int) -> Tensor:
    """queries [token, head, width], weights [token, head], keys [run, width] -> [token, count]"""
    best = torch.full((span.count, count), -1, device=keys.device)
    for start in range(0, span.count, TOKEN_CHUNK):
        chunk = slice(start, start + TOKEN_CHUNK)
        own = torch.arange(span.past, span.end, device=keys.device)[chunk, None]
        ends = slice(pool - 1, span.past + start + len(own), pool)  # no later run is finished
        finished = keys[: ends.stop // pool]
        if not len(finished):
            continue
        products = ((queries[chunk] @ block.float().T).relu_() for block in finished.split(KEY_CHUNK))
        scores = torch.cat([einsum(block, weights[chunk], "t head key, t head -> t key") for block in products], 1)
        hidden = torch.arange(span.end, device=keys.device)[ends] > own
        if span.visible is not None:
            hidden = hidden | ~span.visible[ends]
        ids = scores.masked_fill(hidden, -torch.inf).topk(min(count, scores.shape[1]), sorted=False).indices
        best[chunk, : ids.shape[1]] = ids.masked_fill(hidden.gather(1, ids), -1)
    return best


@select_keys.native
def _(
    kernels: Kernels,
    q: Tensor,
    weights: Tensor,
    keys: TokenBuffer,
    step: Sequences,
    top_k: int,
    pool: int = 1,
    with_tail: bool = False,
) -> object:
    layout = step.layout(q)
    if layout.hides_tokens or top_k < pool:
        return NotImplemented
    inputs = array(layout.pack(q)), array(layout.pack(weights))
    out = kernels.ops.select(kernels.batch(keys, layout), *inputs, top_k, pool, with_tail)
    return layout.unpack(torch.from_numpy(out), fill=-1)


@Op
def pool_keys(keys: Tensor, gates: Tensor, bias: Tensor, history: TokenBuffer, step: Sequences) -> Tensor:
    """The key of the run that would end at each token: in each channel, its members' mean under a softmax of gates.

    keys and gates [batch, token, width], bias [member, width] -> like keys. It adds keys and gates to the history.
    """
    store(torch.stack([keys, gates], 2), history, step, torch.float32)
    layout = step.layout(keys)
    outputs = []
    for row, span in zip(history.rows, layout.spans, strict=True):
        held = row.read(span.past - len(bias) + 1, span.end)
        missing = 0, 0, span.count + len(bias) - 1 - held.shape[1], 0  # members before the first token have no weight
        padded = torch.stack([pad(held[0], missing), pad(held[1], missing, value=-torch.inf)])
        members = [padded[:, member : member + span.count] for member in range(len(bias))]
        own_keys, own_gates = rearrange(members, "member two token width -> two token member width")
        outputs.append((own_keys * (own_gates + bias).softmax(1)).sum(1))
    return layout.join(outputs)


@pool_keys.native
def _(kernels: Kernels, keys: Tensor, gates: Tensor, bias: Tensor, history: TokenBuffer, step: Sequences) -> Tensor:
    store(torch.cat([keys[:, :, None], gates[:, :, None]], 2), history, step, torch.float32)
    layout = step.layout(keys)
    return layout.unpack(torch.from_numpy(kernels.ops.pool(kernels.batch(history, layout), array(bias))))
