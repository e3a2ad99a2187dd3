"""Decode without Python: a pass over a few tokens is recorded once, and replayed in one native call.

Streaming the weights evicts everything else from the CPU's caches, so in decode even a few calls from Python for each
layer take a fifth of the time. Lengths and states are data, so one capture serves every position and every cache.
A replay gives the bits that the plain call would.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor, nn

from moezoo.engine.replay.guards import Guards
from moezoo.engine.replay.recorder import Notes, PythonCall, Recorder
from moezoo.kernels.isas import extension
from moezoo.layers.cache import LayerCache
from moezoo.layers.rope import Rotation
from moezoo.layers.step import Step
from moezoo.ops.dispatch import Kernels, active_kernels
from moezoo.ops.layout import Layout, Span
from moezoo.ops.state import Row, State

FEW_TOKENS = 16  # up to here the cost of calling PyTorch matters
DECODE_TOKENS = 4  # of one sequence in a decode step: its last token and a few drafts
# A capture holds its tokens' activations in every layer. Those of decode are all kept, since a busy engine goes through
# every batch size again and again. Of the others, such as short prompts', the latest are kept up to so many tokens.
KEPT_TOKENS = 64
RETURN_PASSES = 16  # in Python, before a capture that was dropped is recorded again. Together they cost about as much

Pass = Callable[..., Sequence[Tensor]]  # (what runs the blocks, *input tensors) -> output tensors


class Capture:
    def __init__(self, key: Hashable, layout: Layout, notes: Notes, inputs: list[Tensor], outputs: Sequence[Tensor]):
        self.key = key
        self.tokens = layout.tokens
        self.is_decode = _is_decode(layout)
        self.notes = notes
        self.inputs = [tensor.numpy() for tensor in inputs]  # on cold caches NumPy copies faster than torch
        self.outputs = [tensor.numpy() for tensor in outputs]
        self.batches = [batch for _, batch in notes.states.values()]
        self._native = extension()
        self.is_native = not any(isinstance(call, PythonCall) for call in notes.calls)

    def fits(self, key: Hashable, longest: int) -> bool:
        return key == self.key and False not in [(longest <= most) == was for most, was in self.notes.assumptions]

    def states(self, caches: list[LayerCache]) -> list[State]:
        return [caches[layer][name] for layer, name in self.notes.states]

    def replay(self, inputs: list[Tensor], layout: Layout, caches: list[LayerCache]) -> list[Tensor] | None:
        """None if a state carries gradients, which the kernels would drop."""
        states = self.states(caches)
        is_bound = self.bind(layout.spans, [state.rows for state in states])
        if not (is_bound and self.is_native) and _carry_gradients(caches):
            return None
        if not is_bound:
            for state, (form, batch) in zip(states, self.notes.states.values(), strict=True):
                state.form = form
                state.reserve(layout)
                batch.bind(layout.spans, state.rows)
        for own, given in zip(self.inputs, inputs, strict=True):
            own[...] = given.numpy(force=True)
        self.play(layout, caches)
        if self.notes.recurrences and True in [state.recording for state in states]:
            for (layer, name), scanned in self.notes.recurrences:
                caches[layer][name].remember(layout, scanned)
        return [torch.from_numpy(out.copy()) for out in self.outputs]

    def bind(self, spans: list[Span], rows: list[list[Row]]) -> bool:
        """Points the kernels at the rows of each of `states`. False if one has no room for the pass."""
        return self._native.bind_all(self.batches, spans, rows)

    def play(self, layout: Layout, caches: list[LayerCache]) -> None:
        """From `inputs` to `outputs`."""

        def widen(address: int) -> None:
            for (layer, name), (_, batch) in self.notes.states.items():
                if batch.address == address:
                    caches[layer][name].widen(layout)
                    batch.bind(layout.spans, caches[layer][name].rows)

        for call in self.notes.calls:
            if isinstance(call, PythonCall):
                with torch.no_grad():
                    call(layout, caches)
            else:
                call.play(widen)
        self._native.release_all(self.batches)


def _carry_gradients(caches: list[LayerCache]) -> bool:
    return torch.is_grad_enabled() and any(state.requires_grad for cache in caches for state in cache.values())


def _is_decode(layout: Layout) -> bool:
    return max([span.count for span in layout.spans]) <= DECODE_TOKENS


def key_of(variant: Hashable, kernels: Kernels, inputs: list[Tensor], is_decode: bool) -> Hashable:
    return variant, kernels, is_decode, torch.is_inference_mode_enabled(), *[(x.shape, x.dtype) for x in inputs]


class Replayer:
    """The captures of a model as it now is. Its owner drops it when `guards.holds()` no longer does.

    A pass takes its capture out while it runs, so threads never share one.
    """

    def __init__(self, blocks: nn.ModuleList, outer: Sequence[nn.Module] = ()) -> None:
        self.guards = Guards(blocks, outer)
        self.waits: dict[Hashable, int] = {}  # the passes of each kind that are still to run before one is recorded
        self.idle: list[Capture] = []  # the latest last

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of a model records afresh

    def whole(
        self, run: Pass, variant: Hashable, inputs: list[Tensor], layout: Layout, caches: list[LayerCache]
    ) -> Sequence[Tensor] | None:
        """A pass from ids to logits, if nothing in the model has to run in Python. None if the caller should run it."""
        if not self.guards.is_untouched:
            return None
        return self._run(run, variant, inputs, layout, caches)

    def blocks(self, blocks: nn.ModuleList, x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor | None:
        """What `Decoder.forward` takes as `replay`: the blocks alone.

        One with a hook or a user's layer runs in Python, and may change anything. So each run of blocks between such
        ones has its own capture, and the model is checked again before it.
        """
        if blocks is not self.guards.blocks or self.guards.runs_only_in_python() or len(blocks) != len(caches):
            return None
        if step.sequences.tokens > FEW_TOKENS:
            return None
        for _, group in groupby(range(len(blocks)), lambda index: blocks[index] in self.guards.in_python):
            indices = list(group)
            replayed = self.run_of_blocks(indices, x, step, caches)
            if replayed is not None:
                x = replayed
                continue
            for index in indices:
                x = blocks[index](x, step, caches[index])
        return x

    def run_of_blocks(self, indices: list[int], x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor | None:
        """None if the caller should run them."""
        if (
            self.guards.blocks[indices[0]] in self.guards.in_python
            or step.router_logits is not None
            or step.attentions is not None
        ):
            return None
        if x.dtype != torch.float32 or type(step.rotation) not in (Rotation, type(None)) or not self.guards.holds():
            return None
        # A selection passes from block to block on the step.
        given = dict(x=x, positions=step.positions, token_ids=step.token_ids, selection=step.selection)
        if step.rotation:
            given |= dict(cos=step.rotation.cos, sin=step.rotation.sin)
        inputs = {name: tensor for name, tensor in given.items() if tensor is not None}

        def run(run_blocks: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
            own = dict(zip(inputs, tensors, strict=True))
            rotation = step.rotation and step.rotation._replace(cos=own["cos"], sin=own["sin"])
            own_step = replace(step, positions=own["positions"], rotation=rotation, selection=own.get("selection"))
            own_step.token_ids = own.get("token_ids")
            out = run_blocks([self.guards.blocks[i] for i in indices], own["x"], own_step, [caches[i] for i in indices])
            return [out] if own_step.selection is None else [out, own_step.selection]

        pairing = step.rotation and (step.rotation.interleaved, step.rotation.trailing)
        variant = *indices, *inputs, pairing, step.cache_dtype, step.quantizes_cache
        outputs = self._run(run, variant, list(inputs.values()), step.sequences, caches)
        if outputs is None:
            return None
        step.selection = outputs[1] if len(outputs) > 1 else None
        return outputs[0]

    def _run(
        self,
        run: Pass,
        variant: Hashable,  # whatever else decides what `run` does
        inputs: list[Tensor],
        layout: Layout,
        caches: list[LayerCache],
    ) -> Sequence[Tensor] | None:
        kernels = active_kernels()
        if kernels is None or not inputs[0].is_cpu or self._may_need_gradients(inputs):
            return None
        if layout.tokens > FEW_TOKENS or layout.places is not None or layout.hides_tokens:
            return None
        key = key_of(variant, kernels, inputs, _is_decode(layout))
        if capture := self.take(key, layout.longest):
            replayed = capture.replay(inputs, layout, caches)
            if replayed is not None:
                self.keep(capture)
            return replayed
        if wait := self.waits.get(key, 1):  # recording costs several steps, and many shapes come only once
            self.waits[key] = wait - 1
            return None
        if _carry_gradients(caches):
            return None
        recorder = Recorder(kernels, layout, caches)
        own = [given.detach().clone(memory_format=torch.contiguous_format) for given in inputs]
        outputs = recorder.record(run, own)
        results = [out.clone() for out in outputs]
        self.guards.in_python.update(recorder.unrepeatable_blocks)
        self.guards.outer_is_replayable &= not recorder.unrepeatable
        if not (recorder.unrepeatable or recorder.unrepeatable_blocks):
            self.keep(Capture(key, layout, recorder.notes, own, outputs))
        return results

    def _may_need_gradients(self, inputs: list[Tensor]) -> bool:
        """A hook may bring one in."""
        if not torch.is_grad_enabled():
            return False
        return bool(self.guards.in_python) or any(x.requires_grad for x in inputs) or self.guards.requires_grad()

    def take(self, key: Hashable, longest: int) -> Capture | None:
        for capture in self.idle[::-1]:
            if capture.fits(key, longest):
                try:
                    self.idle.remove(capture)
                except ValueError:  # another thread was first
                    continue
                return capture
        return None

    def keep(self, capture: Capture) -> None:
        self.idle.append(capture)
        if capture.is_decode:
            return
        others = [kept for kept in self.idle if not kept.is_decode]
        while sum([kept.tokens for kept in others]) > KEPT_TOKENS:
            self.waits[others[0].key] = RETURN_PASSES
            with suppress(ValueError):  # another thread has taken it
                self.idle.remove(others.pop(0))
