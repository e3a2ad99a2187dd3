"""`moezoo generate`, and what `moezoo chat` shares with it."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from moezoo.cli.images import check_tower, image_inputs, read_images
from moezoo.harness.speed import Clock
from moezoo.hf.options import cache_type, storage_options
from moezoo.hf.pretrained import from_pretrained, load_tokenizer
from moezoo.kernels.threads import limit_torch_threads
from moezoo.parallel import numa
from moezoo.parallel.ranks import local_ranks, own_rank
from moezoo.text.budget import ThinkingBudget, ThinkingLimit
from moezoo.text.chat import ReplyStreamer, room_after
from moezoo.text.replies import Piece, ToolCall
from moezoo.text.schemas import Json
from moezoo.text.stream import ReplyStream
from moezoo.text.template import EFFORTS, Chat, Message, Template, thinking_variables


class Printer:
    """The answer goes to standard output, and the reasoning to standard error, dimmed on a terminal."""

    def __init__(self, silent: bool = False) -> None:
        self.silent = silent
        self.kind = ""

    def __call__(self, piece: Piece) -> None:
        if self.silent:
            return
        if piece.kind != self.kind or piece.kind == "tool_call":
            self.end_line()
            print("[reasoning] " if piece.kind == "reasoning" else "", end="", file=sys.stderr)
        self.kind = piece.kind
        text = (
            json.dumps(piece.value._asdict(), ensure_ascii=False) if isinstance(piece.value, ToolCall) else piece.value
        )
        if piece.kind == "reasoning":
            print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
        else:
            print(text, end="", flush=True)

    def end_line(self) -> None:
        if self.kind:
            print(file=sys.stderr if self.kind == "reasoning" else sys.stdout, flush=True)
        self.kind = ""


@dataclass
class Decoding:
    """The flags that `generate` and `chat` share."""

    max_new_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    think: bool | None
    reasoning_effort: str | None
    thinking_budget: int | None = None

    def __post_init__(self) -> None:
        if self.temperature is not None and not 0 <= self.temperature < float("inf"):
            raise ValueError(f"--temperature must be a finite number, not {self.temperature}")
        if self.reasoning_effort not in (None, *EFFORTS):
            raise ValueError(f"--reasoning-effort must be one of {', '.join(EFFORTS)}, not {self.reasoning_effort!r}")
        torch.manual_seed(torch.seed() if self.seed is None else self.seed)

    @property
    def variables(self) -> dict[str, Json]:
        return thinking_variables(self.reasoning_effort, self.think)

    def sampling(self, defaults: dict[str, float]) -> dict[str, float]:
        """Any flag turns sampling on, unless it is a temperature of 0."""
        flags = dict(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k)
        given = {name: value for name, value in flags.items() if value is not None}
        return defaults | dict(temperature=defaults.get("temperature") or 1.0) | given if given else defaults


def read_prompt(prompt: str | None, file: Path | None) -> str:
    if prompt is not None and file is not None:
        raise ValueError("pass a prompt or --file, not both")
    if file is not None and file != Path("-"):
        try:
            return file.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise ValueError(f"{file} is not UTF-8 text") from None
    if prompt is None and file is None and sys.stdin.isatty():
        raise ValueError("there is no prompt; put it after the model, pass --file PATH, or pipe it in")
    return sys.stdin.read().removeprefix("\ufeff") if prompt in (None, "-") else str(prompt)


def open_tokenizer(name: str, loading: dict[str, Any]) -> Any:
    """Everything that can be wrong cheaply, before the long load."""
    limit_torch_threads(local_ranks() if loading.get("expert_parallel") else 1)
    storage_options(loading["quantize"], None)
    cache_type(loading["cache_dtype"])
    return load_tokenizer(name)


def advise_on_numa(command: str, loading: dict[str, Any]) -> None:
    if not loading["expert_parallel"] and loading["device"] == "cpu" and (line := numa.advice(command)):
        print(line, file=sys.stderr)


def generate(
    name: str,
    prompt: str | None,
    file: Path | None,
    system: str | None,
    raw: bool,
    as_json: bool,
    loading: dict[str, Any],
    decoding: Decoding,
    images: list[Path],
) -> None:
    is_first_rank = not (loading["expert_parallel"] and own_rank())
    prompt = read_prompt(prompt, file) if is_first_rank else "."  # standard input can be read only once
    files = read_images(images) if is_first_rank else {}
    prompt = "".join(files) + prompt
    template = Template(open_tokenizer(name, loading))
    if images:
        check_tower(name, loading["mmproj"])
    if not raw and not template.source:
        print("warning: this model has no chat template, so the prompt is continued as it is", file=sys.stderr)
        raw = True
    if raw and (system is not None or decoding.variables or decoding.thinking_budget is not None):
        raise ValueError("--system and the flags about thinking need a chat template, and so cannot go with --raw")
    if not prompt:
        raise ValueError("the prompt is empty")
    messages = [Message("user", prompt)] if system is None else [Message("system", system), Message("user", prompt)]
    chat = Chat(messages, variables=decoding.variables, thinking_budget=decoding.thinking_budget)
    text = prompt if raw else template.render(chat)
    tokens = template.vocabulary.encode(text, add_special_tokens=raw)
    advise_on_numa("generate", loading)
    model = from_pretrained(name, **loading)
    pixels: dict[str, torch.Tensor] = {}
    if images:
        tokens, pixels = image_inputs(model, text, files, template.vocabulary)
        tokens = template.vocabulary.encode("", add_special_tokens=raw) + tokens
    ids = torch.tensor([model.ranks.broadcast(tokens) if model.ranks else tokens])
    printer = Printer(silent=as_json or not is_first_rank)
    ends = template.end_tokens(model.generation_config.eos_token_id)
    stream = ReplyStream.raw(template.vocabulary) if raw else ReplyStream.after(template, text)
    streamer = ReplyStreamer(stream, ends, printer)
    clock = Clock(streamer)
    limit = decoding.max_new_tokens or room_after(model, ids.shape[1])
    options = _generate_options(model, decoding.sampling({})) | dict(max_new_tokens=limit, eos_token_id=ends or None)
    if thinking := ThinkingLimit.of(template, chat, text):
        options["logits_processor"] = [ThinkingBudget(template, thinking)]
    try:
        out = model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock, **pixels, **options)
    finally:
        printer.end_line()
    if not is_first_rank:
        return
    if as_json:
        print(json.dumps(_report(streamer, clock), indent=2))
    kernels = model.model.kernels
    facts = [f"prefill {clock.prompt_tokens} tokens at {clock.prefill_speed:.1f} tokens/s"]
    facts += [f"decode {clock.new_tokens} tokens at {clock.decode_speed:.1f} tokens/s"] if clock.decode_speed else []
    facts += [f"{out.draft_acceptance:.0%} of drafts accepted"] if out.draft_acceptance is not None else []
    facts += [f"{kernels.isa}, {kernels.threads()} threads" if kernels else "torch backend"]
    if not streamer.is_finished:
        facts += ["stopped at --max-new-tokens" if decoding.max_new_tokens else "stopped at the end of the context"]
    print("; ".join(facts), file=sys.stderr)


def _generate_options(model: Any, sampling: dict[str, float]) -> dict[str, Any]:
    settings = model.generation_config
    settings.pad_token_id = settings.pad_token_id or 0  # one sequence is never padded
    settings.max_length = None  # the command's own limit holds
    settings.temperature = settings.top_p = settings.top_k = None  # and its own sampling
    options = dict(do_sample=False, num_beams=1, use_mtp=model.mtp is not None or None, return_dict_in_generate=True)
    return options | dict(do_sample=True, top_p=1.0, top_k=0) | sampling if sampling.get("temperature") else options


def _report(streamer: ReplyStreamer, clock: Clock) -> dict[str, Json]:
    return dict(
        content=streamer.reply.content,
        reasoning=streamer.reply.reasoning,
        tool_calls=[call._asdict() for call in streamer.reply.tool_calls],
        finish_reason="stop" if streamer.is_finished else "length",
        prompt_tokens=clock.prompt_tokens,
        new_tokens=clock.new_tokens,
        prefill_tokens_per_second=clock.prefill_speed,
        decode_tokens_per_second=clock.decode_speed,
    )
