"""Checks one block of the model against its trace through the reference.

Each part's output is compared with the reference's and then replaced by it, so every part gets the reference's input
and an error stays where it was made.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from moezoo.engine.replay.capture import Replayer
from moezoo.harness.reference import CHOOSERS, Trace
from moezoo.harness.report import Check
from moezoo.layers import Cache
from moezoo.layers.step import Step
from moezoo.models import ReferenceModel
from moezoo.ops.dispatch import Kernels, run_with
from moezoo.ops.layout import Layout

R = TypeVar("R")

EXACT_TOLERANCE = 3e-4  # float32 sums in another order differ by about 1e-6
ROUNDING_TOLERANCE = 0.06  # inputs rounded to 8 bits leave about 0.01
FEED_FORWARDS = ("mlp.experts", "mlp.shared_experts", "mlp")
PADDING = 3
DECODED = 4  # the last tokens are also fed one at a time


def relative_error(ours: Tensor, theirs: Tensor, exact: bool = True) -> float:
    """An exact check takes the worst token, so that a fault in a rarely used expert is not averaged away."""
    if not isinstance(ours, Tensor) or ours.numel() != theirs.numel():
        return torch.inf
    theirs = theirs.reshape(-1, theirs.shape[-1]).double()
    errors = (ours.cpu().reshape(theirs.shape) - theirs).norm(dim=1)
    sizes = theirs.norm(dim=1)
    if not exact:
        return float(errors.norm() / sizes.norm().clamp(min=1e-30))
    return float((errors / sizes.clamp(min=0.1 * float(sizes.median()) + 1e-30)).max())


def exactly(kernels: Kernels | None, function: Callable[..., R], *args: Any) -> R:
    """On the same instruction set, without rounding."""
    return run_with(kernels and Kernels(True, kernels.isa), function, *args)


def selection_rate(block: nn.Module) -> int:
    """The tokens that one of the things which its indexer selects stands for. At 1 those are slots; else entries."""
    indexers = [module for _, module in _parts(block, ("self_attn.indexer",))]
    return getattr(indexers[0], "rate", 1) if indexers else 1


class BlockChecker:
    """Checks the blocks in order. A sparse layer may use an earlier one's selection, which is kept between calls."""

    def __init__(self, decoder: Any, declared: ReferenceModel, ids: Tensor) -> None:
        """ids [1, token], on the decoder's device"""
        self.decoder = decoder
        self.declared = declared
        self.ids = ids
        self.tokens = ids.shape[1]
        self.device = ids.device
        self.selection: Tensor | None = None
        self.rate = 1  # of that selection
        self.rounds = decoder.kernels is not None and not decoder.kernels.exact

    def plain_step(self, start: int, stop: int) -> Step:
        positions = torch.arange(start, stop, device=self.device)[None]
        step = self.decoder.new_step(positions, Layout.of(positions.shape, start))
        step.token_ids = self.ids[:, start:stop]
        return step

    def step(self, start: int, stop: int, exact: bool = True) -> Step:
        step = self.plain_step(start, stop)
        step.selection = None if self.selection is None else self.selection[:, start:stop]
        return _unrounded(step) if exact else step

    def check(self, block: Any, name: str, trace: Trace) -> list[Check]:
        if (chosen := trace.outputs.get("self_attn.indexer")) is not None:
            self.rate = selection_rate(block)
            self.selection = _causal(chosen, self.rate).to(self.device)
        checks = exactly(self.decoder.kernels, self.exact_checks, block, name, trace)
        if self.rounds:
            checks += self.forced_pass(block, name, trace, exact=False)[0]
        return checks

    def exact_checks(self, block: Any, name: str, trace: Trace) -> list[Check]:
        checks, inputs = self.forced_pass(block, name, trace, exact=True)
        for part, module in _parts(block, self.declared.mixers):
            for kind, error in self.other_ways(block, module, inputs[part][0]):
                checks.append(Check(f"{name}.{part}", kind, error, EXACT_TOLERANCE))
        for part, module in _parts(block, FEED_FORWARDS + self.declared.other_mlps):
            if part in inputs and not hasattr(module, "router"):  # one token takes other kernels than many
                last = [x[..., -1:, :].contiguous() for x in inputs[part]]
                error = relative_error(module(*last), module(*inputs[part])[..., -1:, :].cpu())
                checks.append(Check(f"{name}.{part}", "cached", error, EXACT_TOLERANCE))
        return checks

    def decode(self, block: nn.Module, x: Tensor, replaying: bool) -> Tensor | None:
        """The block's output for its last token, fed singly as the few before. None if that step was no replay."""
        replayer = Replayer(nn.ModuleList([block]))
        replayer.guards.watch()
        cache = block.new_cache()  # type: ignore[operator]
        for start, stop in pairwise(sorted({0, *range(max(0, self.tokens - DECODED), self.tokens + 1)})):
            piece = x[:, start:stop].clone()
            step = self.plain_step(start, stop)
            replayed = replayer.run_of_blocks([0], piece, step, [cache]) if replaying else None
            out = block(piece, step, cache) if replayed is None else replayed
        return replayed if replaying else out

    def forced_pass(self, block: Any, name: str, trace: Trace, exact: bool) -> tuple[list[Check], dict[str, tuple]]:
        checks = []
        inputs = {}
        kind, tolerance = ("exact", EXACT_TOLERANCE) if exact else ("rounding", ROUNDING_TOLERANCE)

        def hook(part: str) -> Any:
            def compare_and_replace(module: nn.Module, arguments: tuple, output: Any) -> Any:
                inputs[part] = arguments
                theirs = trace.outputs[part]
                if self.declared.reads_residual(part):  # a fault in the residual belongs to the block
                    output = module.forward(trace.inputs[part][0].to(self.device))
                if part not in CHOOSERS:
                    pairs = zip(output, theirs, strict=True) if isinstance(theirs, tuple) else [(output, theirs)]
                    if exact or not self.declared.reads_residual(part):
                        error = _worst([relative_error(*pair, exact) for pair in pairs])
                        checks.append(Check(f"{name}.{part}", kind, error, tolerance))
                    if isinstance(theirs, tuple):
                        return type(output)(*(x.to(self.device) for x in theirs))
                    return theirs.to(self.device).reshape(arguments[0].shape).clone()
                if exact:
                    checks.extend(_choice_checks(f"{name}.{part}", output, theirs, trace.fragile[part], self.rate))
                return tuple(x.to(self.device) for x in theirs) if part == "mlp.router" else self.selection

            return compare_and_replace

        with ExitStack() as hooks:
            for part, module in _parts(block, tuple(trace.outputs)):
                hooks.enter_context(module.register_forward_hook(hook(part)))
            out = block(trace.block_input.to(self.device).clone(), self.step(0, self.tokens, exact), block.new_cache())
        if exact:  # what is left is the block's own: residuals, multipliers, hyper-connections
            checks.append(Check(name, kind, relative_error(out, trace.block_output), tolerance))
        return checks, inputs

    def other_ways(self, block: Any, mixer: nn.Module, x: Tensor) -> Iterator[tuple[str, float]]:
        """The mixer against itself in one pass: on a warm cache, token by token, and in a padded batch."""

        def keeping_selection(step: Step, x: Tensor, cache: Any) -> Tensor:
            indexer = getattr(mixer, "indexer", None)
            selection = step.selection
            with ExitStack() as hooks:
                if indexer is not None and selection is not None:  # a near tie may fall the other way in another shape
                    hooks.enter_context(indexer.register_forward_hook(lambda *_: selection))
                return mixer(x, step, cache)

        whole = keeping_selection(self.step(0, self.tokens), x, block.new_cache()).cpu()
        cuts = sorted({0, self.tokens // 3, *range(max(0, self.tokens - DECODED), self.tokens + 1)})
        cache = Cache([block.new_cache()])
        errors = {"split": [0.0], "cached": [0.0]}
        for start, stop in pairwise(cuts):
            single = stop - start == 1
            out = keeping_selection(self.step(start, stop), x[:, start:stop].contiguous(), cache.layers[0])
            cache.commit(torch.zeros(1, stop - start, dtype=torch.long), self.step(start, stop).layout(out))
            errors["cached" if single else "split"].append(relative_error(out, whole[:, start:stop]))
        yield from ((kind, _worst(values)) for kind, values in errors.items())

        # Row 0 is padded on the left and row 1 on the right.
        slots = torch.arange(self.tokens + PADDING, device=self.device)
        mask = torch.stack([slots >= PADDING, slots < self.tokens])
        step = _unrounded(self.decoder.new_step((mask.cumsum(1) - 1).clamp(min=0), Layout.of(mask.shape, 0, mask)))
        if (kept := self.selection) is not None:
            shift = PADDING if self.rate == 1 else 0  # entries are numbered within their sequence
            moved = pad(torch.where(kept >= 0, kept + shift, -1), (0, 0, PADDING, 0), value=-1)
            step.selection = torch.cat([moved, pad(kept, (0, 0, 0, PADDING), value=-1)])
        batch = torch.cat([pad(x, (0, 0, PADDING, 0), value=1.0), pad(x, (0, 0, 0, PADDING), value=1.0)])
        out = keeping_selection(step, batch, block.new_cache())
        yield "padded", relative_error(out[mask], whole.repeat(2, 1, 1))


def _unrounded(step: Step) -> Step:
    return replace(step, cache_dtype=torch.float32, quantizes_cache=False)


def _parts(block: nn.Module, names: tuple[str, ...]) -> list[tuple[str, nn.Module]]:
    return [(name, module) for name, module in block.named_modules() if name in names]


def _worst(errors: list[float]) -> float:
    return float(torch.tensor(errors, dtype=torch.float64).max())  # unlike Python's max, it keeps a NaN


def _causal(selection: Tensor, rate: int) -> Tensor:
    finished = (torch.arange(selection.shape[1])[:, None] + 1) // rate
    return selection.int().masked_fill((selection >= finished) | (selection < 0), -1)


def _choice_checks(name: str, ours: Any, theirs: Any, fragile: Tensor, rate: int) -> list[Check]:
    """The error of a choice is the share of tokens that chose otherwise without the excuse of a near tie."""
    is_router = isinstance(theirs, tuple)
    tokens = len(fragile)
    if is_router:
        ids = [side[0].cpu().long() for side in (ours, theirs)]
    else:
        everything = torch.arange(tokens).expand(1, tokens, tokens)
        ids = [_causal(everything if side is None else side.cpu(), rate)[0].long() for side in (ours, theirs)]
    blank = torch.zeros(tokens, max(int(side.max()) for side in ids) + 2)  # column 0 takes the unused places
    chosen = [blank.scatter(1, side + 1, 1.0)[:, 1:] for side in ids]
    differs = (chosen[0] != chosen[1]).any(1)
    checks = [Check(name, "choice", float((differs & ~fragile).float().mean()), 0.0, int((differs & fragile).sum()))]
    if is_router and not differs.all():
        weights = [blank.scatter(1, i, side[1].cpu().float()) for i, side in zip(ids, (ours, theirs), strict=True)]
        checks.append(Check(name, "exact", relative_error(weights[0][~differs], weights[1][~differs]), EXACT_TOLERANCE))
    return checks
