"""From a request's bytes to its checked fields, at a cost that the other requests can bear.

The work runs off the event loop, but it shares the GIL with the engine. So only a little of it runs at once, and each
API key has its own queues: one for small bodies, one for large ones, one for those with images, and one for grammars.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Literal, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from moezoo.server.fields import Part, explained
from moezoo.server.refusal import OVERFLOW, Refusal
from moezoo.server.service import ContextOverflow

MOST_BODY_BYTES = 16 << 20
BODY_SECONDS = 120
SMALL_BYTES = 1 << 18
MOST_WAITING_BYTES = 256 << 20  # of one key's large bodies
# The parser holds the GIL, and takes time and memory for each value. These bound the values before it starts.
MOST_COMMAS = 1 << 21
MOST_OPENERS = 1 << 19  # brackets, braces and colons

Fields = TypeVar("Fields", bound=Part)
Result = TypeVar("Result")
Queue = Literal["small", "large", "images", "grammar"]
AT_ONCE: dict[Queue, int] = {"small": 2, "large": 1, "images": 1, "grammar": 2}


class Intake:
    def __init__(self) -> None:
        self._queues: dict[tuple[int, Queue], asyncio.Semaphore] = {}
        self._waiting_bytes = Counter[int]()  # for each key

    async def use(self, request: Request, kind: type[Fields], use: Callable[[Fields], Result]) -> Result:
        """Reads the body, checks it as a `kind`, and uses that."""
        owner = request.scope["owner"]
        data = bytearray()
        try:
            await self._read(request, data)
            return await self.run(request, _queue_for(data), lambda: use(kind.model_validate(_parsed(data))))
        finally:
            self._waiting_bytes[owner] -= _excess(len(data))
            data.clear()  # a refusal's traceback holds it until the next collection

    async def run(self, request: Request, queue: Queue, work: Callable[[], Result]) -> Result:
        """A ValueError in `work` is the client's mistake."""
        async with self._queues.setdefault((request.scope["owner"], queue), asyncio.Semaphore(AT_ONCE[queue])):
            if await request.is_disconnected():
                raise Refusal(408, "the client has gone")
            outcome = await run_in_threadpool(_attempt, work)
        if isinstance(outcome, Refusal):
            raise outcome
        return outcome

    async def _read(self, request: Request, data: bytearray) -> None:
        owner = request.scope["owner"]
        too_large = f"the body is larger than {MOST_BODY_BYTES >> 20} MiB"
        if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
            raise Refusal(413, too_large)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    self._waiting_bytes[owner] += _excess(len(data) + len(chunk)) - _excess(len(data))
                    data += chunk
                    if len(data) > MOST_BODY_BYTES:
                        raise Refusal(413, too_large)
                    if _excess(len(data)) and self._waiting_bytes[owner] > MOST_WAITING_BYTES:
                        raise Refusal(503, f"more than {MOST_WAITING_BYTES >> 20} MiB of large bodies are waiting")
        except (TimeoutError, ClientDisconnect):
            raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None


def _queue_for(data: bytearray) -> Queue:
    if b";base64," in data or b'"base64"' in data:  # a small file may hold a large image, which takes a while to check
        return "images"
    return "large" if len(data) > SMALL_BYTES else "small"


def _excess(size: int) -> int:
    return max(0, size - SMALL_BYTES)


def _parsed(data: bytearray) -> object:
    if data.count(b",") > MOST_COMMAS or sum(map(data.count, b"[{:")) > MOST_OPENERS:
        raise ValueError(f"a body may have at most {MOST_COMMAS:,} commas, and {MOST_OPENERS:,} of [, {{ and :")
    try:
        return from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None


def _attempt(work: Callable[[], Result]) -> Result | Refusal:
    """The refusal is returned, so that no traceback keeps the parsed body alive."""
    try:
        return work()
    except Refusal as refusal:
        return refusal.with_traceback(None)
    except ValidationError as error:
        return Refusal(400, *explained(error))
    except ContextOverflow as error:
        return Refusal(400, str(error), code=OVERFLOW)
    except ValueError as error:
        return Refusal(400, str(error)[:1000])
