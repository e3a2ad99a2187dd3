"""A state of fixed size that every token changes, and the op that takes it through a pass."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_structure, tree_unflatten

from moezoo.kernels.isas import extension
from moezoo.ops.dispatch import Kernels, Op
from moezoo.ops.layout import Layout, Sequences, Span
from moezoo.ops.state import Footprint, Row, State

Scan = Callable[..., tuple[Tensor, Tensor]]  # (state or None, *inputs [batch, token, ...]) -> (outputs, new state)
NativeScan = Callable[..., np.ndarray]  # (kernels, the RecurrentState, layout, *packed inputs) -> packed outputs
NATIVE_SCANS: dict[Scan, NativeScan] = {}


class History(NamedTuple):
    """A recurrence cannot run backwards. To go back, it runs again from an older state."""

    start: int
    state: Tensor | None  # after `start` tokens
    inputs: tuple[Tensor, ...]  # [token, ...], of the tokens since


class RecurrentRow(Row):
    """The states before and after the last pass, by the number of tokens that each has read."""

    def __init__(self) -> None:
        self.states: dict[int, Tensor] = {}
        self.memory: object = None  # the kernels' own pair. While there is one, `states` does not count
        self.history: History | None = None

    def held(self) -> dict[int, Tensor]:
        if self.memory is None:
            return self.states
        return dict(zip(self.memory.lengths.tolist(), torch.from_numpy(self.memory.data), strict=True))  # type: ignore[attr-defined]

    def at(self, length: int) -> Tensor | None:
        return self.held()[length] if length else None

    def replace(self, states: dict[int, Tensor]) -> None:
        self.states, self.memory = states, None  # at once, so that no interrupt parts them

    def tensors(self) -> list[Tensor]:
        older = () if self.history is None else (self.history.state, *self.history.inputs)
        return [tensor for tensor in tree_leaves([*self.held().values(), *older]) if tensor is not None]

    def copy(self, shares_past: bool) -> Self:
        return copy.copy(self)

    def __getstate__(self) -> dict[str, object]:
        """The kernels overwrite their pair, so a copy gets its own states. Other tensors are never changed."""
        states = self.states if self.memory is None else {n: state.clone() for n, state in self.held().items() if n > 0}
        return vars(self) | {"states": states, "memory": None}


class RecurrentState(State[RecurrentRow]):
    is_recurrent = True

    def __init__(self, scan: Scan) -> None:
        super().__init__()
        self.scan = scan

    def scan_together(self, rows: list[RecurrentRow], spans: list[Span], inputs: Sequence[Tensor]) -> Tensor:
        """For sequences that bring as many tokens each, and have either all read some or all read none."""
        before = [self.state_at(row, span.past) for row, span in zip(rows, spans, strict=True)]
        out, after = self.scan(tree_map(lambda *parts: torch.stack(parts), *before) if spans[0].past else None, *inputs)
        for index, (row, span, old) in enumerate(zip(rows, spans, before, strict=True)):
            new = tree_map(lambda part, index=index: part[index], after)
            row.replace({span.end: new} | ({} if old is None else {span.past: old}))
        return out

    def scan_from(self, state: Tensor | None, start: int, inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        """One sequence's inputs [token, ...] -> its outputs, and its new state. No row changes."""
        count = len(inputs[0])
        alone = RecurrentState(self.scan).with_rows([RecurrentRow()])
        alone.rows[0].replace({} if state is None else {start: state})
        out = scan(alone, Layout.of((1, count), start), *(x[None] for x in inputs))
        return out[0], tree_map(torch.clone, alone.rows[0].at(start + count))

    def new_row(self) -> RecurrentRow:
        return RecurrentRow()

    @property
    def requires_grad(self) -> bool:
        return any(state.requires_grad for row in self.rows for state in tree_leaves(list(row.states.values())))

    def state_at(self, row: RecurrentRow, length: int) -> Tensor | None:
        if length == 0 or length in row.held():
            return row.at(length)
        if row.history is None or length < row.history.start:
            raise ValueError(f"the recurrent state cannot go back to {length} tokens")
        start, state, inputs = row.history
        if length > start:
            _, state = self.scan_from(state, start, [x[: length - start] for x in inputs])
        assert state is not None
        row.replace({length: state})
        return state

    def reserve(self, layout: Layout) -> None:
        for row, span in zip(self.rows_for(layout), layout.spans, strict=True):
            state = self.state_at(row, span.past)
            if row.memory is None or span.past not in row.held():
                pair = np.zeros((2, *self.form.shape), np.float32)
                if state is not None:
                    pair[0] = state.numpy(force=True)
                row.memory = extension().Memory(pair, lengths=np.array([span.past, -1]))
                row.states = {}

    def remember(self, layout: Layout, inputs: tuple[Tensor, ...]) -> None:
        if not self.recording:
            return
        by_sequence = zip(*(x.split([span.count for span in layout.spans]) for x in inputs), strict=True)
        for row, span, new in zip(self.rows, layout.spans, by_sequence, strict=True):
            history = row.history
            if history is None or span.past < history.start:
                state = row.at(span.past)
                history = History(
                    span.past, None if state is None else tree_map(torch.clone, state), tuple(x[:0] for x in new)
                )
            pairs = zip(history.inputs, new, strict=True)
            row.history = history._replace(
                inputs=tuple(torch.cat([a[: span.past - history.start], b]) for a, b in pairs)
            )

    def reaches(self, row: RecurrentRow, length: int) -> bool:
        return length == 0 or length in row.held() or (row.history is not None and row.history.start <= length)

    def row_at(self, row: RecurrentRow, length: int) -> RecurrentRow:
        twin = RecurrentRow()
        twin.replace({length: tree_map(torch.clone, self.state_at(row, length))})
        return twin

    def export(self, row: RecurrentRow, start: int, stop: int) -> list[Tensor]:
        return tree_leaves(row.at(stop))

    def restore(self, like: RecurrentRow, exported: list[Tensor], length: int) -> RecurrentRow:
        example = like.at(max(like.held()))
        leaves = [leaf.to(own.device, copy=True) for leaf, own in zip(exported, tree_leaves(example), strict=True)]
        row = RecurrentRow()
        row.replace({length: tree_unflatten(leaves, tree_structure(example))})
        return row

    def footprint(self, row: RecurrentRow, length: int) -> Footprint:
        return Footprint(row.nbytes, snapshot=self.row_at(row, length).nbytes)

    def settle(self, row: RecurrentRow, length: int) -> None:
        self.state_at(row, length)
        row.history = None
        if len(row.states) > 2 and not row.checkpoints:
            row.replace({length: row.states[length]} if length else {})


@Op
def scan(state: RecurrentState, step: Sequences, *inputs: Tensor) -> Tensor:
    """Takes each sequence's state through its share of the inputs [batch, token, ...], with `state.scan`."""
    layout = step.layout(inputs[0])
    rows = state.rows_for(layout)
    if _has_checkpoints(state):
        return _scan_by_checkpoints(state, layout, inputs)
    shares = list(zip(*map(layout.split, inputs), strict=True))
    alike: dict[tuple[int, bool], list[int]] = {}  # sequences that can go through as one batch
    for index, span in enumerate(layout.spans):
        alike.setdefault((span.count, span.past > 0), []).append(index)
    outputs: dict[int, Tensor] = {}
    for (count, _), indices in alike.items():
        if not count:
            continue
        batch = [torch.stack([shares[i][k] for i in indices]) for k in range(len(inputs))]
        out = state.scan_together([rows[i] for i in indices], [layout.spans[i] for i in indices], batch)
        outputs.update(zip(indices, out.unbind(), strict=True))
    state.remember(layout, tuple(map(layout.pack, inputs)))
    if not outputs:  # all is padding, which leaves no trace
        return state.scan(None, *inputs)[0]
    return layout.join([outputs[i] for i in range(len(rows)) if i in outputs])


@scan.native
def _(kernels: Kernels, state: RecurrentState, step: Sequences, *inputs: Tensor) -> object:
    if state.scan not in NATIVE_SCANS:
        return NotImplemented
    layout = step.layout(inputs[0])
    if _has_checkpoints(state):
        return _scan_by_checkpoints(state, layout, inputs)
    packed = tuple(map(layout.pack, inputs))
    out = NATIVE_SCANS[state.scan](kernels, state, layout, *packed)
    kernels.remember(state, layout, packed)
    return layout.unpack(torch.from_numpy(out))


def _has_checkpoints(state: RecurrentState) -> bool:
    return True in [bool(row.checkpoints) for row in state.rows]


def _scan_by_checkpoints(state: RecurrentState, layout: Layout, inputs: tuple[Tensor, ...]) -> Tensor:
    """Only the scan is cut there. The rest of the pass stays whole, so the experts are still read once."""
    outputs = []
    for row, span, *share in zip(state.rows, layout.spans, *map(layout.split, inputs), strict=True):
        states = {span.past: tree_map(torch.clone, state.state_at(row, span.past))} if span.past else {}
        for start, stop in pairwise([span.past, *row.checkpoints, span.end]):
            piece = [x[start - span.past : stop - span.past] for x in share]
            out, states[stop] = state.scan_from(states.get(start), start, piece)
            outputs.append(out)
        row.replace(states)
    state.remember(layout, tuple(map(layout.pack, inputs)))
    return layout.join(outputs)
