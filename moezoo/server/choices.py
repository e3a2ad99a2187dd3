"""What OpenAI's two kinds of completion write alike: chunks of choices, and the usage."""

from abc import abstractmethod

from moezoo.server.generation import Generation
from moezoo.server.refusal import Refusal
from moezoo.server.service import Service
from moezoo.server.writer import Events, Writer, new_id
from moezoo.text.schemas import Schema


class ChoicesWriter(Writer):
    names_events = False
    last_line = "data: [DONE]\n\n"
    id_prefix: str
    chunk_kind: str
    whole_kind: str

    def __init__(self, service: Service, generation: Generation, includes_usage: bool) -> None:
        super().__init__(service, generation)
        self.includes_usage = includes_usage
        self.head = dict(id=new_id(self.id_prefix), created=self.created, model=service.settings.name)
        self.reasons: list[str | None] = [None] * len(generation.choices)

    @abstractmethod
    def nothing(self) -> Schema:
        """The fields of a chunk's choice that adds nothing."""

    @abstractmethod
    def all_of(self, index: int) -> Schema:
        """The fields of a whole choice."""

    def chunk(self, index: int, **fields: object) -> Schema:
        choice = dict(index=index, logprobs=None, finish_reason=None) | self.nothing() | fields
        return self.head | dict(object=self.chunk_kind, choices=[choice])

    def heartbeat(self) -> Events:
        yield self.chunk(self.reasons.index(None))

    def end(self) -> Events:
        if self.includes_usage:
            yield self.head | dict(object=self.chunk_kind, choices=[], usage=self.usage())

    def failure(self, refusal: Refusal) -> Events:
        yield refusal.body

    def whole(self) -> Schema:
        choices = [dict(index=i, finish_reason=reason) | self.all_of(i) for i, reason in enumerate(self.reasons)]
        return self.head | dict(object=self.whole_kind, choices=choices, usage=self.usage())

    def usage(self) -> Schema:
        usage = self.generation.usage
        return dict(
            prompt_tokens=usage.prompt,
            completion_tokens=usage.new,
            total_tokens=usage.prompt + usage.new,
            prompt_tokens_details=dict(cached_tokens=usage.cached),
            completion_tokens_details=dict(reasoning_tokens=usage.reasoning),
        )

    def spelt(self, token: int) -> str:
        return self.service.vocabulary.bytes_of(token).decode(errors="replace")
