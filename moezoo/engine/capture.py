"""Decode without Python: a pass over a few tokens is recorded once, and replayed in one native call.

Streaming the weights evicts everything else from the CPU's caches, so in decode even a few calls from Python for each
layer take a fifth of the time. Lengths and states are data, so one capture serves every position and every cache.
A replay gives the bits that the plain call would.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from moezoo.engine.recorder import Notes, PythonCall, Recorder
from moezoo.engine.survey import Survey
from moezoo.kernels.isas import extension
from moezoo.layers.cache import LayerCache
from moezoo.layers.rope import Rotation
from moezoo.layers.step import Step
from moezoo.models.decoder import Replay
from moezoo.ops.dispatch import Kernels, active_kernels
from moezoo.ops.layout import Layout, Sequences, Span
from moezoo.ops.state import Row, State

FEW_TOKENS = 16  # up to here the cost of calling PyTorch matters
KEPT_TOKENS = 64  # over all of a model's captures, each of which holds its tokens' activations in every layer

Pass = Callable[..., Sequence[Tensor]]  # (what runs the blocks, *input tensors) -> output tensors


class Capture:
    def __init__(self, key: Hashable, tokens: int, notes: Notes, inputs: list[Tensor], outputs: Sequence[Tensor]):
        self.key = key
        self.tokens = tokens
        self.notes = notes
        self.inputs = [tensor.numpy() for tensor in inputs]  # on cold caches NumPy copies faster than torch
        self.outputs = [tensor.numpy() for tensor in outputs]
        self.batches = [batch for _, batch in notes.states.values()]
        self._native = extension()
        self.is_native = not any(isinstance(call, PythonCall) for call in notes.calls)

    def fits(self, key: Hashable, longest: int) -> bool:
        return key == self.key and False not in [(longest <= most) == was for most, was in self.notes.assumptions]

    def states(self, caches: list[LayerCache]) -> list[State]:
        return [caches[layer][name] for layer, name in self.notes.states]  # type: ignore[index]

    def replay(
        self, inputs: list[Tensor], step: Sequences, layout: Layout, caches: list[LayerCache]
    ) -> list[Tensor] | None:
        """None if a state carries gradients, which the kernels would drop."""
        states = self.states(caches)
        if not self.bind(layout.spans, [state.rows for state in states]):
            if torch.is_grad_enabled() and any(state.requires_grad for state in states):
                return None
            for state, (form, batch) in zip(states, self.notes.states.values(), strict=True):
                state.form = form
                state.reserve(layout)
                batch.bind(layout.spans, state.rows)
        for own, given in zip(self.inputs, inputs, strict=True):
            own[...] = given.numpy(force=True)
        self.play(step, caches)
        if self.notes.recurrences and True in [state.recording for state in states]:
            for place, scanned in self.notes.recurrences:
                place.find(step, caches).remember(layout, scanned)
        return [torch.from_numpy(out.copy()) for out in self.outputs]

    def bind(self, spans: list[Span], rows: list[list[Row]]) -> bool:
        """Points the kernels at the rows of each of `states`. False if one has no room for the pass."""
        return self._native.bind_all(self.batches, spans, rows)

    def play(self, step: Sequences, caches: list[LayerCache]) -> None:
        """From `inputs` to `outputs`."""
        for call in self.notes.calls:
            if isinstance(call, PythonCall):
                call(step, caches)
            else:
                call.play()
        self._native.release_all(self.batches)


def key_of(variant: Hashable, kernels: Kernels, inputs: list[Tensor]) -> Hashable:
    return variant, kernels, torch.is_inference_mode_enabled(), *[(x.shape, x.dtype) for x in inputs]


class Replayer:
    """The captures of a model as it now is. Its owner drops it when `survey.holds()` no longer does.

    A pass takes its capture out while it runs, so threads never share one.
    """

    def __init__(self, blocks: nn.ModuleList, outer: Sequence[nn.Module] = ()) -> None:
        self.survey = Survey(blocks, outer)
        self.seen: set[Hashable] = set()
        self.idle: list[Capture] = []  # the latest last

    def __reduce__(self) -> tuple:
        return type(None), ()  # a copy of a model records afresh

    def whole(
        self, run: Pass, variant: Hashable, inputs: list[Tensor], layout: Layout, caches: list[LayerCache]
    ) -> Sequence[Tensor] | None:
        """A pass from ids to logits, if nothing in the model has to run in Python. None if the caller should run it."""
        if not self.survey.is_untouched:
            return None
        return self._run(run, variant, inputs, layout, layout, caches)

    def blocks(self, blocks: nn.ModuleList, x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor | None:
        """What `Decoder.forward` takes as `replay`: the blocks alone, with calls into Python where they need them."""
        if step.sequences is None or step.router_logits is not None or step.selection is not None:
            return None
        if step.attentions is not None:
            return None
        if x.dtype != torch.float32 or type(step.rotation) not in (Rotation, type(None)):
            return None
        # A hook on the decoder may have changed the blocks just now.
        if blocks is not self.survey.blocks or self.survey.runs_only_in_python() or not self.survey.holds():
            return None

        def run(run_blocks: Replay, x: Tensor, *angles: Tensor) -> list:
            rotation = step.rotation and step.rotation._replace(cos=angles[0], sin=angles[1])
            return [run_blocks(blocks, x, replace(step, rotation=rotation), caches)]

        inputs = [x] if step.rotation is None else [x, step.rotation.cos, step.rotation.sin]
        variant = step.rotation and step.rotation.interleaved, step.cache_dtype, step.quantizes_cache
        outputs = self._run(run, variant, inputs, step, step.sequences, caches)
        return None if outputs is None else outputs[0]

    def _run(
        self,
        run: Pass,
        variant: Hashable,  # whatever else decides what `run` does
        inputs: list[Tensor],
        step: Sequences,
        layout: Layout,
        caches: list[LayerCache],
    ) -> Sequence[Tensor] | None:
        kernels = active_kernels()
        if kernels is None or not inputs[0].is_cpu or self._may_need_gradients(inputs):
            return None
        if layout.tokens > FEW_TOKENS or layout.places is not None or layout.hides_tokens:
            return None
        key = key_of(variant, kernels, inputs)
        if capture := self.take(key, layout.longest):
            replayed = capture.replay(inputs, step, layout, caches)
            if replayed is not None:
                self.keep(capture)
            return replayed
        if key not in self.seen:  # recording costs several steps, and many shapes come only once
            self.seen.add(key)
            return None
        if torch.is_grad_enabled() and any(state.requires_grad for cache in caches for state in cache.values()):
            return None
        recorder = Recorder(kernels, self.survey.in_python, step, layout, caches)
        own = [given.detach().clone(memory_format=torch.contiguous_format) for given in inputs]
        outputs = recorder.record(run, own)
        results = [out.clone() for out in outputs]
        for block in recorder.unrepeatable_blocks:
            self.survey.leave_to_python(block)
        self.survey.outer_is_recordable &= not recorder.unrepeatable
        if not (recorder.unrepeatable or recorder.unrepeatable_blocks):
            self.keep(Capture(key, layout.tokens, recorder.notes, own, outputs))
        return results

    def _may_need_gradients(self, inputs: list[Tensor]) -> bool:
        """A hook may bring one in."""
        if not torch.is_grad_enabled():
            return False
        return bool(self.survey.in_python) or any(x.requires_grad for x in inputs) or self.survey.requires_grad()

    def take(self, key: Hashable, longest: int) -> Capture | None:
        for capture in self.idle[::-1]:
            if capture.fits(key, longest):
                with suppress(ValueError):  # another thread was first
                    self.idle.remove(capture)
                    return capture
        return None

    def keep(self, capture: Capture) -> None:
        self.idle.append(capture)
        while sum([kept.tokens for kept in self.idle]) > KEPT_TOKENS:
            del self.idle[:1]
