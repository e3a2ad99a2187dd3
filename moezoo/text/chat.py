"""A conversation at the command line."""

import math
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from moezoo.engine.lookup import LOOKUP_DRAFTS
from moezoo.engine.loop import Engine
from moezoo.engine.sampling import make_sampler
from moezoo.engine.sequence import SequenceRequest
from moezoo.text.budget import ThinkingBudget, ThinkingLimit
from moezoo.text.reader import Piece, Reply
from moezoo.text.schemas import Json
from moezoo.text.stream import ReplyStream
from moezoo.text.template import Chat, Message, Template


class ReplyStreamer:
    """Sends the reply's pieces to `show` as they are generated."""

    def __init__(self, stream: ReplyStream, end_tokens: list[int], show: Callable[[Piece], None]) -> None:
        self.stream = stream
        self.end_tokens = end_tokens
        self.show = show
        self.is_finished = False  # whether the model ended its turn

    @property
    def reply(self) -> Reply:
        return self.stream.reader.reply

    def put(self, tokens: Tensor) -> None:
        if tokens.ndim > 1:  # `generate` sends the prompt first
            return
        self.is_finished = int(tokens) in self.end_tokens
        for piece in [] if self.is_finished else self.stream.put(int(tokens)):
            self.show(piece)

    def end(self) -> None:
        for piece in self.stream.end(self.is_finished):
            self.show(piece)
        while self.stream.reader.problems:
            warnings.warn(self.stream.reader.problems.pop(0), stacklevel=2)


class Conversation:
    """Each turn feeds only what the kept prefix lacks."""

    def __init__(
        self,
        model: Any,
        template: Template,
        system: str | None = None,
        variables: dict[str, Json] | None = None,
        thinking_budget: int | None = None,
        lookup: bool = True,
    ) -> None:
        self.model = model
        self.template = template
        self.messages = [] if system is None else [Message("system", system)]
        self.variables = variables or {}
        self.thinking_budget = thinking_budget
        self.lookup = lookup
        self.engine = Engine(model, cache_memory=math.inf)
        assert self.engine.scheduler.prefixes
        self.engine.scheduler.prefixes.most = 1  # a conversation has one line of descent
        self.reused_tokens = 0  # in the last turn
        self.new_tokens = 0

    def say(self, text: str, show: Callable[[Piece], None], max_new_tokens: int | None, **sampling: float) -> Reply:
        """If it is interrupted, the conversation keeps the reply so far."""
        model = self.model
        chat = Chat(
            [*self.messages, Message("user", text)], variables=self.variables, thinking_budget=self.thinking_budget
        )
        prompt = self.template.render(chat)
        ids = self.template.vocabulary.encode(prompt)
        ends = self.template.end_tokens(model.generation_config.eos_token_id)
        streamer = ReplyStreamer(ReplyStream.after(self.template, prompt), ends, show)
        sampler = make_sampler(model.model.kernels, None, **sampling)
        if limit := ThinkingLimit.of(self.template, chat, prompt):
            sampler.processors.append(ThinkingBudget(self.template, limit))
        request = SequenceRequest(
            model,
            ids,
            sampler,
            max_new_tokens or room_after(model, len(ids)),
            ends,
            streamer=streamer,
            use_mtp=model.mtp is not None,
            lookup_tokens=LOOKUP_DRAFTS if self.lookup else None,
            branch_points=self.template.branch_points(chat, ids),
        )
        try:
            self.engine.run(request)
        finally:
            streamer.end()
            self.messages = [*chat.messages, Message("assistant", streamer.reply.content)]
            self.reused_tokens = request.cached_tokens
            self.new_tokens = request.slots - request.cached_tokens
        return streamer.reply


def room_after(model: Any, prompt_tokens: int) -> int:
    """The tokens that the model's context leaves for a reply."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20
    if prompt_tokens >= context:
        raise ValueError(f"the prompt has {prompt_tokens:,} tokens, but the model's context is {context:,}")
    return context - prompt_tokens
