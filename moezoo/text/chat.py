"""Text in and out: the tokenizer, streaming, and a conversation that keeps its cache."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer, TextStreamer

from moezoo.engine.prompt import PREFILL_CHUNK
from moezoo.errors import CheckpointError
from moezoo.loaders.config import read_config
from moezoo.loaders.hub import companion_folder, has_tokenizer
from moezoo.text.replies import Piece, Reply, ReplyParser

HARMONY_MARKS = {"<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"}
GLM_MARKS = {f"<{slash}{tag}>" for slash in ("", "/") for tag in ("think", "tool_call", "arg_key", "arg_value")}


def load_tokenizer(folder: Path) -> Any:
    _, config, _ = read_config(folder)  # transformers picks a tokenizer by it, and would not read every variant
    home = companion_folder(folder)
    if not has_tokenizer(home):
        raise CheckpointError(f"{folder} has no tokenizer (tokenizer.json), which text needs; copy the model's there")
    try:
        return AutoTokenizer.from_pretrained(home, config=config, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # the Rust library raises a bare Exception
        reason = " ".join(str(error).split())[:200]
        raise CheckpointError(f"the tokenizer in {home} cannot be read: {reason}") from error


def chat_prompt(tokenizer: Any, messages: list[dict[str, str]]) -> str:
    if not tokenizer.chat_template:
        raise ValueError("this model has no chat template; use `moezoo generate --raw`")
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template may raise anything
        raise CheckpointError(f"the model's chat template failed: {error}") from error


def encode(tokenizer: Any, text: str, add_special_tokens: bool) -> Tensor:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8 text") from None
    ids = tokenizer(text, add_special_tokens=add_special_tokens)["input_ids"]
    if not ids:
        raise ValueError("the prompt is empty")
    return torch.tensor([ids])


class ReplyStreamer(TextStreamer):
    """Sends the reply's pieces to `show` as they are generated. Without a parser, all text is content."""

    def __init__(self, tokenizer: Any, parser: ReplyParser | None, show: Callable[[Piece], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, clean_up_tokenization_spaces=False)
        self.parser = parser
        self.show = show
        harmony = "<|channel|>" in str(tokenizer.chat_template)
        marks = set() if parser is None else HARMONY_MARKS if harmony else GLM_MARKS
        self.hidden = {
            i for i, token in tokenizer.added_tokens_decoder.items() if token.special and token.content not in marks
        }

    def put(self, value: Tensor) -> None:
        if self.next_tokens_are_prompt or int(value) not in self.hidden:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self.parser is None:
            self.show(Piece("content", text))
            return
        for piece in self.parser.feed(text) + (self.parser.finish() if stream_end else []):
            self.show(piece)


class Conversation:
    """Each turn feeds only what the cache lacks.

    Templates rewrite the last reply (they drop its reasoning), and a sliding or recurrent state cannot be cut
    back. So a copy of the cache from before each reply is kept to return to.
    """

    def __init__(self, model: Any, tokenizer: Any, system: str | None = None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.cache = model.new_cache()
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self.before_reply = self.cache.branch()
        self.reused_tokens = 0  # in the last turn

    def say(self, text: str, show: Callable[[Piece], None], **options: Any) -> Reply:
        """`options` go to `generate`. If interrupted, the conversation keeps the reply so far."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = chat_prompt(self.tokenizer, messages)
        ids = encode(self.tokenizer, prompt, add_special_tokens=False)
        if not self.cache.reaches(_shared_start(self.cache.token_ids, ids)):
            self.cache = self.before_reply.branch()
        self.cache.rewind(_shared_start(self.cache.token_ids, ids))
        self.before_reply = self.cache.branch()
        self.reused_tokens = self.cache.length
        # The next prompt will agree with this one up to where the template opens a reply.
        later = chat_prompt(self.tokenizer, [*messages, {"role": "assistant", "content": "."}, messages[-1]])
        lasting = _shared_start(encode(self.tokenizer, later, add_special_tokens=False), ids)
        with torch.no_grad():
            for start in range(self.cache.length, lasting, PREFILL_CHUNK):
                self.model(ids[:, start : min(start + PREFILL_CHUNK, lasting)], cache=self.cache, logits_to_keep=1)
        self.before_reply = self.cache.branch()
        parser = ReplyParser(prompt=prompt)
        streamer = ReplyStreamer(self.tokenizer, parser, show)
        try:
            self.model.generate(
                ids, attention_mask=torch.ones_like(ids), cache=self.cache, streamer=streamer, **options
            )
        except KeyboardInterrupt:
            streamer.end()
            raise
        finally:
            self.messages = [*messages, {"role": "assistant", "content": parser.reply.content}]
        return parser.reply


def _shared_start(other: Tensor, prompt: Tensor) -> int:
    """How many of the prompt's tokens `other` also starts with. The last is never counted: it must be fed."""
    count = min(other.numel(), prompt.numel() - 1)
    return int((other.flatten()[:count].cpu() == prompt.flatten()[:count]).cumprod(0).sum())
