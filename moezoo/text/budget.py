"""A limit on the tokens of reasoning. At the limit the model must close its reasoning, and then answers freely."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moezoo.text.calls import around_control
from moezoo.text.reader import Continued
from moezoo.text.stream import ReplyStream
from moezoo.text.template import Chat, Template

PROMPT_END = 256  # characters, which show whether a prompt has opened the reasoning


@dataclass
class ThinkingLimit:
    """It is plain data, so that every rank can be sent it."""

    tokens: int
    prompt_end: str
    continued: Continued = None
    has_tools: bool = False

    @staticmethod
    def of(template: Template, chat: Chat, prompt: str) -> "ThinkingLimit | None":
        """Thinking that is turned off has a budget of nothing, since some templates open it whatever they are told."""
        switches = [chat.variables.get(name) for name in (template.dialect.switch, "enable_thinking")]
        is_off = next((switch for switch in switches if switch is not None), None) is False
        tokens = 0 if is_off else chat.thinking_budget
        if tokens is None or not template.dialect.reasons:
            return None
        return ThinkingLimit(tokens, prompt[-PROMPT_END:], chat.continued, bool(chat.tools))


class ThinkingBudget:
    """A logits processor for one sequence. It comes after a grammar's mask, and never asks for what that forbids."""

    def __init__(self, template: Template, limit: ThinkingLimit) -> None:
        self.template = template
        self.limit = limit
        tools = [dict(name="any")] if limit.has_tools else []
        self.stream = ReplyStream.after(template, limit.prompt_end, tools, continued=limit.continued)
        self.spent = 0
        self._length: int | None = None  # of the ids that it has seen
        self._closings: list[list[int]] = []  # what is left of each way to close the reasoning, while it does so
        self._has_closed = False
        opener = around_control(template.dialect.thinking[0], template.vocabulary.controls)[1]
        self._opener = template.vocabulary.controls.get(opener)

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        for token in ids[0, self._length or ids.shape[1] :].tolist():
            self._read(token)
        self._length = ids.shape[1]
        closings = self._closings
        if not closings and self.spent >= self.limit.tokens and self.stream.reader.is_thinking:
            texts = self.template.dialect.reasoning_ends(self.spent > 0, self.limit.has_tools)
            closings = list(map(self.template.vocabulary.encode, texts))
        self._closings = [closing for closing in closings if scores[0, closing[0]] > -torch.inf]
        if self._closings:
            allowed = [closing[0] for closing in self._closings]
            forced = torch.full_like(scores, -torch.inf)
            forced[0, allowed] = scores[0, allowed]
            return forced
        if self._has_closed and self._opener is not None:  # or it might open another
            return scores.index_fill(1, torch.tensor([self._opener], device=scores.device), -torch.inf)
        return scores

    def _read(self, token: int) -> None:
        self.spent += self.stream.reader.is_thinking
        self._has_closed |= [token] in self._closings
        self._closings = [closing[1:] for closing in self._closings if closing[0] == token and closing[1:]]
        self.stream.put(token)
