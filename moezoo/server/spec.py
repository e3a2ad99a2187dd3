"""What the engine's thread is asked for, and what it answers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from moezoo.text.budget import ThinkingLimit


class ImageSpec(NamedTuple):
    start: int  # the slot of its first placeholder
    tokens: int
    digest: str  # of its file


@dataclass
class SequenceSpec:
    """One sequence. It is plain data, so that every rank can be sent it."""

    ids: list[int]
    max_tokens: int
    end_tokens: list[int]
    seed: int
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    logprobs: int | None = None  # how many of the likeliest tokens to score, beside the chosen one
    scores_prompt: bool = False
    grammar: str | None = None
    thinking: ThinkingLimit | None = None
    lookup: bool = False  # whether to draft from its own text
    branch_points: list[int] = field(default_factory=list)  # the lengths that later prompts are likely to share
    boundaries: list[int] = field(default_factory=list)  # the lengths of the prompt at which a message begins or ends
    owner: int = 0  # a digest of its API key. Sequences of different owners share no prefix
    images: list[ImageSpec] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # of the images, by digest


class Scored(NamedTuple):
    token: int
    logprob: float | None  # a prompt's first token has none
    top: list[tuple[int, float]]


class Listener:
    """The engine's thread calls these. On the ranks that only follow, they do nothing."""

    is_over = False  # any thread may set it, and the sequence then leaves before the next step

    def progress(self, cached_tokens: int, read_tokens: int) -> None:
        """After each step of its prompt. The cached tokens count as read."""

    def begin(self, cached_tokens: int, prompt: list[Scored]) -> None:
        """Just before the first token."""

    def put(self, token: int, scored: Scored | None) -> None:
        """Each new token."""

    def end(self, error: Exception | None) -> None:
        """Once, whatever ended it."""
