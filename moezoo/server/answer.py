"""Sends a generation to its client, as events or whole, and abandons it when the client goes."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moezoo.server.generation import Update
from moezoo.server.refusal import Refusal
from moezoo.server.writer import Events, Writer
from moezoo.text.schemas import Json

HEARTBEAT_SECONDS = 10.0
UNREAD_SECONDS = 120  # for a client to make room for more of its reply
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII: a model can write half of a surrogate pair in a call's arguments."""
    return Response(json.dumps(body), status, headers, "application/json")


def refusal_response(refusal: Refusal, scope: Scope) -> Response:
    scope["outcome"] = refusal.cause
    headers = {503: {"retry-after": "5"}, 401: {"www-authenticate": "Bearer"}}
    return json_response(refusal.body, refusal.status, headers.get(refusal.status))


class Answer(Response):
    def __init__(self, writer: Writer, streams: bool) -> None:
        self.writer = writer
        self.streams = streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self.streams:
                await self._stream(send)
            elif response := await self._whole(scope):
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            scope["outcome"] = self.writer.generation.summary()
            self.writer.generation.abandon()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.writer.generation.abandon()

    async def _whole(self, scope: Scope) -> Response | None:
        try:
            async for events in self._events():
                list(events)
        except Refusal as refusal:
            return refusal_response(refusal, scope)
        except ConnectionAbortedError:
            return None
        return json_response(self.writer.whole())

    async def _stream(self, send: Send) -> None:
        writer = self.writer
        await send(dict(type="http.response.start", status=200, headers=STREAM_HEADERS))
        try:
            async for events in self._events():
                if text := writer.encoded(events):
                    async with asyncio.timeout(UNREAD_SECONDS):
                        await send(dict(type="http.response.body", body=text.encode(), more_body=True))
                    self._last_sent = time.monotonic()
            last = writer.last_line
        except Refusal as refusal:
            last = writer.encoded(writer.failure(refusal))
        except (ConnectionAbortedError, TimeoutError):
            return
        await send(dict(type="http.response.body", body=last.encode()))

    async def _events(self) -> AsyncIterator[Events]:
        writer = self.writer
        unfinished = len(writer.generation.choices)
        self._last_sent = time.monotonic()
        yield writer.start()
        while unfinished:
            updates: list[Update] | None = []
            wait = self._last_sent + HEARTBEAT_SECONDS - time.monotonic() if self.streams else None
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    updates = await writer.generation.updates.get()
            if updates is None:
                raise ConnectionAbortedError
            if not updates:
                yield writer.heartbeat()
            for update in updates:
                if update.error:
                    raise _refusal_for(update.error)
                unfinished -= update.finish_reason is not None
                yield writer.update(update)
        yield writer.end()


def _refusal_for(error: Exception) -> Refusal:
    """Clients send a request again after a 5xx, which is no use if it was at fault."""
    if isinstance(error, ValueError):
        return Refusal(400, str(error))
    logging.getLogger("moezoo").error("a request failed", exc_info=error)
    return Refusal(500, f"{type(error).__name__}: {error}")
