"""/v1/completions"""

import codecs
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StrictInt

from moezoo.server.choices import ChoicesWriter
from moezoo.server.fields import ChoicesBody, Many
from moezoo.server.generation import Generation, Update
from moezoo.server.service import Service
from moezoo.server.spec import Scored
from moezoo.server.writer import Events, Writer
from moezoo.text.schemas import Json, Schema

DEFAULT_TOKENS = 16  # as at OpenAI: a model that only continues a text may never end it
COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"


def _as_batch(prompt: Json) -> Json:
    is_one = isinstance(prompt, str) or (
        isinstance(prompt, list) and not (prompt and isinstance(prompt[0], str | list))
    )
    return [prompt] if is_one else prompt


Tokens = Many[StrictInt]
Prompts = Many[str] | Many[Tokens]


class CompletionBody(ChoicesBody):
    prompt: Annotated[Prompts, BeforeValidator(_as_batch)]
    max_tokens: int = Field(DEFAULT_TOKENS, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def prepare(self, service: Service) -> Writer:
        options = self.options(self.max_tokens, logprobs=self.logprobs)
        options.echo = self.echo
        return CompletionWriter(service, service.complete(self.prompt, options), self.stream_options.include_usage)


class CompletionWriter(ChoicesWriter):
    id_prefix = "cmpl-"
    chunk_kind = whole_kind = "text_completion"

    def __init__(self, service: Service, generation: Generation, includes_usage: bool) -> None:
        super().__init__(service, generation, includes_usage)
        self.texts: list[list[str]] = [[] for _ in generation.choices]
        self.rows: list[list[tuple]] = [[] for _ in generation.choices]  # of COLUMNS
        self.offsets = [0] * len(generation.choices)  # in characters, which may span tokens
        self.decoders = [codecs.getincrementaldecoder("utf-8")("replace") for _ in generation.choices]

    def nothing(self) -> Schema:
        return dict(text="")

    def start(self) -> Events:
        yield from ()

    def update(self, update: Update) -> Events:
        index = update.choice.index
        text = "".join(str(value) for _, value in update.pieces)
        rows = [self.row(index, scored) for scored in update.logprobs]
        self.texts[index].append(text)
        self.rows[index] += rows
        self.reasons[index] = update.finish_reason
        yield self.chunk(index, text=text, logprobs=_table(rows), finish_reason=update.finish_reason)

    def all_of(self, index: int) -> Schema:
        return dict(text="".join(self.texts[index]), logprobs=_table(self.rows[index]))

    def row(self, index: int, scored: Scored) -> tuple:
        text = self.spelt(scored.token)
        offset = self.offsets[index]
        self.offsets[index] += len(self.decoders[index].decode(self.service.vocabulary.bytes_of(scored.token)))
        if scored.logprob is None:
            return text, None, None, offset
        top: dict[str, float] = {}
        for token, logprob in [*scored.top, (scored.token, scored.logprob)]:
            top.setdefault(self.spelt(token), logprob)  # of tokens that look alike, the likelier
        return text, scored.logprob, top, offset


def _table(rows: list[tuple]) -> Schema | None:
    return dict(zip(COLUMNS, zip(*rows, strict=True), strict=True)) if rows else None
