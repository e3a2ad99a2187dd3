"""What each protocol must be able to write."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from moezoo.server.generation import Generation, Update
from moezoo.server.refusal import Refusal
from moezoo.server.service import Service
from moezoo.text.schemas import Schema

Events = Iterator[Schema]


class Writer(ABC):
    """It is given every update, streamed or not, so the whole reply is always the sum of its events."""

    names_events = True  # whether each has an `event:` line
    last_line = ""

    def __init__(self, service: Service, generation: Generation) -> None:
        self.service = service
        self.generation = generation
        self.created = int(time.time())

    @abstractmethod
    def start(self) -> Events: ...

    @abstractmethod
    def update(self, update: Update) -> Events: ...

    @abstractmethod
    def heartbeat(self) -> Events:
        """A real event: clients that count events do not count comments."""

    @abstractmethod
    def end(self) -> Events: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> Events: ...

    @abstractmethod
    def whole(self) -> Schema:
        """After `end`."""

    def encoded(self, events: Events) -> str:
        lines = []
        for event in events:
            name = f"event: {event['type']}\n" if self.names_events else ""
            lines.append(f"{name}data: {json.dumps(event)}\n\n")
        return "".join(lines)


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"
