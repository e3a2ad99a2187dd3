"""Decode without Python: a pass over a few tokens is recorded once, and replayed in one native call.

Streaming the weights evicts everything else from the CPU's caches, so in decode even a few calls from Python for each
layer take a fifth of the time. Lengths and states are data, so one capture serves every position and every cache.
A replay gives the bits that the plain call would.
"""

from contextlib import suppress

import torch
from torch import Tensor, nn

from moezoo.engine.recorder import Notes, PythonCall, Recorder
from moezoo.engine.survey import Survey
from moezoo.kernels.isas import extension
from moezoo.layers.cache import LayerCache
from moezoo.layers.rope import Rotation
from moezoo.layers.step import Step
from moezoo.ops.dispatch import Kernels, active_kernels
from moezoo.ops.layout import Layout

FEW_TOKENS = 16  # up to here the cost of calling PyTorch matters
KEPT_TOKENS = 64  # over all of a model's captures, each of which holds its tokens' activations in every layer


class Capture:
    def __init__(self, key: tuple, notes: Notes, inputs: list[Tensor], out: Tensor) -> None:
        self.key = key
        self.notes = notes
        self.inputs = inputs
        self.out = out
        self.tokens = out.shape[0] * out.shape[1]
        self.batches = [batch for _, batch in notes.states.values()]

    def fits(self, key: tuple, layout: Layout) -> bool:
        return key == self.key and all((layout.longest <= limit) == answer for limit, answer in self.notes.assumptions)

    def replay(self, inputs: list[Tensor], step: Step, layout: Layout, caches: list[LayerCache]) -> Tensor | None:
        """None if a state carries gradients, which the kernels would drop."""
        states = [caches[layer][name] for layer, name in self.notes.states]  # type: ignore[index]
        if not extension().bind_all(self.batches, layout.spans, [state.rows for state in states]):
            if torch.is_grad_enabled() and any(state.requires_grad for state in states):
                return None
            for state, (form, batch) in zip(states, self.notes.states.values(), strict=True):
                state.form = form
                state.reserve(layout)
                batch.bind(layout.spans, state.rows)
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        for call in self.notes.calls:
            if isinstance(call, PythonCall):
                call(step, caches)
            else:
                call.play()
        extension().release_all(self.batches)
        if True in [state.recording for state in states]:
            for place, scanned in self.notes.recurrences:
                place.find(step, caches).remember(layout, scanned)
        return self.out.clone()


class Captures:
    """Those of one state of one model. A pass takes its capture out while it runs, so threads never share one."""

    def __init__(self, blocks: nn.ModuleList) -> None:
        self.survey = Survey(blocks)
        self.seen: set[tuple] = set()
        self.idle: list[Capture] = []  # the latest last

    def take(self, key: tuple, layout: Layout) -> Capture | None:
        for capture in self.idle[::-1]:
            if capture.fits(key, layout):
                with suppress(ValueError):  # another thread was first
                    self.idle.remove(capture)
                    return capture
        return None

    def keep(self, capture: Capture) -> None:
        self.idle.append(capture)
        while sum([kept.tokens for kept in self.idle]) > KEPT_TOKENS:
            del self.idle[:1]


class Replayer:
    """What `Decoder.forward` takes as `replay`. It returns None for a pass that the decoder should make itself."""

    def __init__(self) -> None:
        self.captures: Captures | None = None

    def __reduce__(self) -> tuple:
        return Replayer, ()

    def clear(self) -> None:
        self.captures = None

    def current(self, blocks: nn.ModuleList, kernels: Kernels | None) -> Captures:
        """Drops every capture if a weight, hook or module has changed."""
        captures = self.captures
        if captures is None or not captures.survey.holds(blocks):
            captures = self.captures = Captures(blocks)
            if kernels:
                captures.survey.watch()
        return captures

    def __call__(self, blocks: nn.ModuleList, x: Tensor, step: Step, caches: list[LayerCache]) -> Tensor | None:
        kernels = active_kernels()
        if kernels is None or not x.is_cpu:
            return None
        captures = self.current(blocks, kernels)
        layout = step.sequences
        if layout is None or not _is_replayable(x, step, layout, captures.survey):
            return None
        inputs = [x] if step.rotation is None else [x, step.rotation.cos, step.rotation.sin]
        interleaved = step.rotation and step.rotation.interleaved
        key = x.shape, inputs[-1].shape, interleaved, step.cache_dtype, kernels, torch.is_inference_mode_enabled()
        if capture := captures.take(key, layout):
            out = capture.replay(inputs, step, layout, caches)
            if out is not None:
                captures.keep(capture)
            return out
        if key not in captures.seen:  # recording costs several steps, and many shapes come only once
            captures.seen.add(key)
            return None
        if torch.is_grad_enabled() and any(state.requires_grad for cache in caches for state in cache.values()):
            return None
        return _record(captures, key, inputs, Recorder(kernels, step, caches))


def _is_replayable(x: Tensor, step: Step, layout: Layout, survey: Survey) -> bool:
    if x.dtype != torch.float32 or layout.tokens > FEW_TOKENS or layout.places is not None or layout.hides_tokens:
        return False
    if step.router_logits is not None or step.selection is not None or survey.runs_only_in_python():
        return False
    if step.rotation is not None and (type(step.rotation) is not Rotation or step.rotation.cos.requires_grad):
        return False
    # A hook may bring a gradient in.
    return not (torch.is_grad_enabled() and (x.requires_grad or survey.in_python or survey.requires_grad()))


def _record(captures: Captures, key: tuple, inputs: list[Tensor], recorder: Recorder) -> Tensor:
    survey = captures.survey
    own = [given.clone(memory_format=torch.contiguous_format) for given in inputs]
    rotation = recorder.step.rotation and recorder.step.rotation._replace(cos=own[1], sin=own[2])
    out, unrepeatable = recorder.record(survey.blocks, survey.in_python, own[0], rotation)
    result = out.clone()
    for block in unrepeatable:
        survey.leave_to_python(block)
    if not unrepeatable:
        captures.keep(Capture(key, recorder.notes, own, out))
    return result
