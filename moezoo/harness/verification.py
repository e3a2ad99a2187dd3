"""`verify`: is this model right, and if not, where does it first go wrong? docs/verify.md explains the method."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.utils.logging import is_progress_bar_enabled

from moezoo.engine.inputs import checked_ids
from moezoo.errors import CheckpointError
from moezoo.formats import FLOAT_FORMATS
from moezoo.harness.compare import (
    EXACT_TOLERANCE,
    ROUNDING_TOLERANCE,
    BlockChecker,
    exactly,
    relative_error,
    selection_rate,
)
from moezoo.harness.reading import Unreadable, loader_checks
from moezoo.harness.reference import StockReference, Trace, make_reference
from moezoo.harness.report import Check, Quality, Report
from moezoo.harness.subject import FolderSubject, Subject
from moezoo.harness.weights import SubjectWeights, Weights
from moezoo.hf import options
from moezoo.hf.model import CausalLM
from moezoo.layers.base import scaled
from moezoo.loaders import checksums
from moezoo.loaders.hub import locate
from moezoo.loaders.opening import open_checkpoint, refuse_adapter
from moezoo.loaders.plan import BaseCheckpoint
from moezoo.loaders.summary import check_download
from moezoo.ops.dispatch import run_with

DEFAULT_TOKENS = 160  # more than GPT-OSS's window
DEFAULT_TEXT = (
    "The harbour town had two clocks, one on the customs house and one on the church, and for as long as anyone could "
    "remember they had disagreed by four minutes. Fishermen kept to the first, because the tide tables were posted "
    "beneath it, while the baker and the school kept to the second. When a railway was finally built along the coast, "
    "the company sent an engineer to settle the matter. She spent a week measuring the sun at noon from the end of the "
    "pier, and then announced that both clocks were wrong. The council thanked her, paid her bill, and voted to change "
    "nothing. Visitors still miss their trains, and the cafe opposite the station has done very well out of it. Its "
    "owner says that a town needs something harmless to argue about, or else people will start on things that matter. "
    "Last spring she bought a third clock, hung it above the counter, and refused to tell anybody how she had set it."
)


def verify(
    model_or_folder: Any,
    reference: str | os.PathLike | None = None,
    *,
    text: str | None = None,
    input_ids: Tensor | None = None,
    tokens: int | None = None,
    quantize: str | None = None,
    backend: str | None = None,
) -> Report:
    """Compares a model with its reference, part by part.

    Args:
        model_or_folder: a loaded model, or a folder or Hub name, of which one layer is loaded at a time.
        reference: the checkpoint that holds the right weights. By default the model's own.
        text, input_ids: what to run. By default a paragraph of English, or random ids if there is no tokenizer.
        tokens: how many tokens to use. A short text is repeated.
        quantize, backend: as in `from_pretrained`, for a folder.
    """
    subject, config, path = _subject(model_or_folder, quantize, backend)
    if reference is not None:
        checkpoint = _open(reference)
    elif path is None:
        raise ValueError("this model was not loaded from files; save it, or pass a reference")
    else:
        checkpoint = open_checkpoint(path)
    if checkpoint.family.model_type != config.model_type and config.model_type:
        raise ValueError(f"the model is {config.model_type}, but the reference is {checkpoint.family.model_type}")
    gguf = checkpoint.family.gguf
    if gguf and gguf.folded and bool(path and path.is_file()) != checkpoint.path.is_file():
        raise ValueError(f"{gguf.folded} are folded into a GGUF file's weights, so compare it with another such")
    if hasattr(config.get_text_config(), "latent_norm_eps"):
        checkpoint.config.get_text_config().latent_norm_eps = config.get_text_config().latent_norm_eps
    weights = SubjectWeights(checkpoint, subject)
    shapes = [(len(net.model.layers), net.lm_head.shape) for net in (subject.network, weights.network)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"the model has (layers, head shape) {shapes[0]}, but the reference has {shapes[1]}")
    ids, notes = _input(checkpoint, weights.network.lm_head.shape[0], text, input_ids, tokens)
    top_k = getattr(config.get_text_config(), "index_topk", None)
    if top_k and ids.shape[1] <= (reach := top_k * max(map(selection_rate, weights.network.model.layers))):
        notes.append(f"the indexer selects every key up to {reach} tokens; to test its choices, pass more tokens")
    is_own = path is not None and checkpoint.path.resolve() == path.resolve()
    is_quantized = any(item.is_matrix and item.format not in FLOAT_FORMATS for item in weights.items.values())
    if is_quantized and not is_own:
        notes.append("the reference's files are quantised; moezoo dequantised them for it")
    with torch.no_grad():
        plain = make_reference(Weights(checkpoint), checkpoint.config)
        try:
            if not isinstance(plain, StockReference):
                raise Unreadable("transformers cannot run this model")
            readings = loader_checks(plain)
        except Unreadable as reason:
            readings = []
            notes.append(f"moezoo's reading of the files was not checked: {reason}")
        oracle = make_reference(weights, checkpoint.config)
        run = _Run(subject, weights, ids)
        kernels = subject.network.model.kernels
        with tqdm(
            total=shapes[0][0], desc="Verifying", unit=" layers", disable=not is_progress_bar_enabled()
        ) as run.bar:
            fair_logits, norm_trace = oracle.run(
                ids, run.holding, lambda *args: run_with(kernels, run.check_block, *args)
            )
        logits = run_with(kernels, run.finish, norm_trace, fair_logits)
        true_logits = fair_logits
        loss = None
        if weights.substituted:
            true_logits, _ = plain.run(ids)
            loss = Quality.of(fair_logits[0], true_logits[0], ids[0])
    name = (
        model_or_folder.name_or_path or "the model"
        if isinstance(model_or_folder, CausalLM)
        else os.fspath(model_or_folder)
    )
    quality = Quality.of(logits[0].cpu(), true_logits[0], ids[0])
    described = f"{oracle.description}, on {checkpoint.path}"
    checks = readings + run.checks
    return Report(name, described, ids.shape[1], checks, quality, loss, notes, against_itself=is_own and is_quantized)


class _Run:
    """Follows the reference through its layers: checks each of the model's, and also lets the model run freely."""

    def __init__(self, subject: Subject, weights: SubjectWeights, ids: Tensor) -> None:
        self.subject = subject
        self.weights = weights
        self.decoder = subject.network.model
        self.device = torch.device("cpu") if isinstance(subject, FolderSubject) else subject.network.device
        self.ids = ids.to(self.device)
        self.checks: list[Check] = []
        self.bar: Any = None
        self.checker = BlockChecker(self.decoder, weights.checkpoint.family.reference, self.ids)
        self.step = self.decoder.new_step(torch.arange(ids.shape[1], device=self.device)[None])
        self.step.token_ids = self.ids

    @contextmanager
    def holding(self, name: str) -> Iterator[None]:
        with self.subject.holding(name):
            yield
            if name == "model.embed_tokens":
                self.x = self.decoder.enter(scaled(self.decoder.embed_tokens(self.ids), self.decoder.input_scale))

    def weight_checks(self, owners: list[str]) -> list[Check]:
        """The verdicts on quantised matrices since the last call: the worst for each of these parts."""
        worst: dict[str, Check] = {}
        for check in self.weights.checks:
            owner = next((name for name in owners if f"{check.part}.".startswith(f"{name}.")), check.part)
            if owner not in worst or check.severity > worst[owner].severity:
                worst[owner] = Check(owner, check.kind, check.error, check.tolerance)
        self.weights.checks.clear()
        return list(worst.values())

    def check_block(self, index: int, trace: Trace) -> None:
        block = self.decoder.layers[index]
        name = f"model.layers.{index}"
        order = ["model.embed_tokens", *(f"{name}.{part}" for part in self.checker.declared.parts), name]
        checks = self.weight_checks(order) + self.checker.check(block, name, trace)
        checks += self.replay_checks(block, name, trace.block_input.to(self.device))
        if index == 0:
            checks.append(Check(order[0], "exact", relative_error(self.x, trace.block_input), EXACT_TOLERANCE))
        self.checks += sorted(checks, key=lambda check: order.index(check.part))
        self.x = block(self.x, self.step, block.new_cache())
        self.last_output = trace.block_output
        self.bar.update()

    def replay_checks(self, block: nn.Module, name: str, x: Tensor) -> list[Check]:
        """A replayed decode step against the plain one, as the model normally runs. None if nothing is replayed."""
        if self.decoder.kernels is None:
            return []
        plain = self.checker.decode(block, x, replaying=False)
        with self.subject.unwatched():
            replayed = self.checker.decode(block, x, replaying=True)
        if plain is None or replayed is None:
            return []
        return [Check(name, "replayed", relative_error(replayed, plain.cpu()), EXACT_TOLERANCE)]

    def finish(self, norm_trace: Trace, reference_logits: Tensor) -> Tensor:
        """Checks the final norm and the head, and returns the logits of the free run."""
        head = self.subject.network.lm_head
        hidden = norm_trace.block_output
        with ExitStack() as held:
            for name in (*(f"model.{name}" for name in self.weights.exits), "model.norm", "lm_head"):
                held.enter_context(self.subject.holding(name))
            normed = self.decoder.norm(self.decoder.leave(self.last_output.to(self.device)))
            self.checks.append(Check("model.norm", "exact", relative_error(normed, hidden), EXACT_TOLERANCE))
            self.checks += self.weight_checks(["lm_head"])
            error = relative_error(exactly(self.decoder.kernels, head, hidden.to(self.device)), reference_logits)
            self.checks.append(Check("lm_head", "exact", error, EXACT_TOLERANCE))
            if self.checker.rounds:  # only a few tokens at a time are rounded
                error = relative_error(head(hidden[:, -4:].to(self.device)), reference_logits[:, -4:], exact=False)
                self.checks.append(Check("lm_head", "rounding", error, ROUNDING_TOLERANCE))
            return head(self.decoder.norm(self.decoder.leave(self.x)))


def _subject(model: Any, quantize: str | None, backend: str | None) -> tuple[Subject, Any, Path | None]:
    if isinstance(model, CausalLM):
        if quantize or backend or model.ranks:
            raise ValueError("verify takes a loaded model as it is: without quantize, backend or expert_parallel")
        if model.origin.path and model.origin.path.exists():
            _check_files(open_checkpoint(model.origin.path))
        return Subject(model), model.config, model.origin.path
    if not isinstance(model, str | os.PathLike):
        raise ValueError(f"verify needs a moezoo model, a folder or a Hub name, not a {type(model).__name__}")
    storage = options.storage_options(quantize, None)
    kernels = options.choose_kernels(backend, False, True)
    checkpoint = _open(model)
    return FolderSubject(checkpoint, storage, kernels), checkpoint.config, checkpoint.path


def _open(name: str | os.PathLike) -> BaseCheckpoint:
    path = locate(name, side_files=True, before_download=check_download)
    refuse_adapter(path)
    return _check_files(open_checkpoint(path))


def _check_files(checkpoint: BaseCheckpoint) -> BaseCheckpoint:
    """A damaged shard would agree with itself."""
    for file in checkpoint.files:
        checksums.check(file)
    return checkpoint


def _input(
    checkpoint: BaseCheckpoint, vocabulary: int, text: str | None, ids: Tensor | None, tokens: int | None
) -> tuple[Tensor, list[str]]:
    if tokens is not None and (type(tokens) is not int or tokens < 2):
        raise ValueError(f"tokens must be a whole number from 2 up, not {tokens!r}")
    if text is not None and ids is not None:
        raise ValueError("pass text or input_ids, not both")
    notes = []
    count = tokens or (DEFAULT_TOKENS if text is None and ids is None else None)
    if ids is None:
        try:
            ids = torch.tensor(
                [checkpoint.tokenizer()(DEFAULT_TEXT if text is None else text)["input_ids"]], dtype=torch.long
            )
        except CheckpointError:
            if text is not None:
                raise
            notes.append("there is no usable tokenizer, so the input is random ids and the perplexities mean nothing")
            ids = torch.randint(vocabulary * 9 // 10, (1, count or 0), generator=torch.Generator().manual_seed(0))
    if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != 1 or ids.shape[1] < 2:
        raise ValueError("verify needs one sequence of at least two tokens")
    ids, count = checked_ids(ids, vocabulary).cpu(), count or ids.shape[1]
    return ids.repeat(1, -(-count // ids.shape[1]))[:, :count], notes
