"""`moezoo generate` and `moezoo chat`."""

import json
import sys
import time
from contextlib import suppress
from typing import Any

import torch

from moezoo.harness.speed import Clock
from moezoo.hf.options import storage_options
from moezoo.hf.pretrained import from_pretrained
from moezoo.kernels.threads import limit_torch_threads
from moezoo.loaders.hub import locate
from moezoo.parallel.ranks import local_ranks
from moezoo.text.chat import Conversation, ReplyStreamer, chat_prompt, encode, load_tokenizer
from moezoo.text.replies import Piece, ReplyParser, ToolCall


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


def decoding_options(
    max_new_tokens: int, temperature: float | None, top_p: float | None, top_k: int | None, seed: int | None, mtp: bool
) -> dict[str, Any]:
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise ValueError(f"--temperature must be a finite number, not {temperature}")
    torch.manual_seed(torch.seed() if seed is None else seed)
    options: dict[str, Any] = dict(max_new_tokens=max_new_tokens, do_sample=False, num_beams=1, use_mtp=mtp or None)
    if temperature != 0 and (temperature, top_p, top_k) != (None, None, None):
        options |= dict(
            do_sample=True, temperature=temperature or 1.0, top_p=1.0 if top_p is None else top_p, top_k=top_k or 0
        )
    return options


def open_tokenizer(name: str, loading: dict[str, Any]) -> Any:
    """Everything that can be wrong cheaply, before the long load."""
    limit_torch_threads(local_ranks() if loading.get("expert_parallel") else 1)
    storage_options(loading["quantize"], None)
    folder = locate(name, weights=False, side_files=True)
    return load_tokenizer(folder)


def load_model(name: str, tokenizer: Any, loading: dict[str, Any]) -> Any:
    model = from_pretrained(name, **loading)
    settings = model.generation_config
    if settings.eos_token_id is None:  # GPT-OSS's original config names none
        settings.eos_token_id = tokenizer.eos_token_id
    settings.pad_token_id = settings.pad_token_id or 0  # one sequence is never padded
    settings.max_length = None  # the command's own limit holds
    settings.temperature = settings.top_p = settings.top_k = None  # and its own sampling
    return model


def generate(name: str, prompt: str, raw: bool, loading: dict[str, Any], decoding: dict[str, Any]) -> None:
    tokenizer = open_tokenizer(name, loading)
    if not raw and not tokenizer.chat_template:
        print("warning: this model has no chat template, so the prompt is continued as it is", file=sys.stderr)
        raw = True
    text = prompt if raw else chat_prompt(tokenizer, [{"role": "user", "content": prompt}])
    ids = encode(tokenizer, text, add_special_tokens=raw)
    model = load_model(name, tokenizer, loading)
    printer = Printer(silent=model.ranks is not None and model.ranks.rank > 0)
    clock = Clock(ReplyStreamer(tokenizer, None if raw else ReplyParser(prompt=text), printer))
    try:
        out = model.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=clock, return_dict_in_generate=True, **decoding
        )
    finally:
        printer.end_line()
    if printer.silent:
        return
    kernels = model.model.kernels
    facts = [f"prefill {clock.prompt_tokens} tokens at {clock.prefill_speed:.1f} tokens/s"]
    facts += [f"decode {clock.new_tokens} tokens at {clock.decode_speed:.1f} tokens/s"] if clock.decode_speed else []
    facts += [f"{out.draft_acceptance:.0%} of drafts accepted"] if out.draft_acceptance is not None else []
    facts += [f"{kernels.isa}, {kernels.threads()} threads" if kernels else "torch backend"]
    facts += ["stopped at --max-new-tokens"] if clock.new_tokens == decoding["max_new_tokens"] else []
    print("; ".join(facts), file=sys.stderr)


def chat(name: str, system: str | None, loading: dict[str, Any], decoding: dict[str, Any]) -> None:
    tokenizer = open_tokenizer(name, loading)
    chat_prompt(tokenizer, [{"role": "user", "content": "."}])  # a model without a template fails now
    model = load_model(name, tokenizer, loading)
    printer = Printer()
    interactive = sys.stdin.isatty()
    conversation = Conversation(model, tokenizer, system)
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives `input` line editing and history)
        print("Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
            if line in ("/exit", "/quit"):
                return
            if line == "/clear":
                conversation = Conversation(model, tokenizer, system)
            elif line:
                start = time.perf_counter()
                conversation.say(line, printer, **decoding)
                printer.end_line()
                reused = conversation.reused_tokens
                new = conversation.cache.length - conversation.reused_tokens
                print(
                    f"[{reused} tokens from the cache, {new} new in {time.perf_counter() - start:.1f} s]",
                    file=sys.stderr,
                )
        except KeyboardInterrupt:
            printer.end_line()
            print("\n[stopped]", file=sys.stderr)
        except EOFError:
            return
