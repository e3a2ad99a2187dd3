"""Who may ask, and each request's line in the log. It is plain ASGI, so the routes can still see a client go."""

import hashlib
import ipaddress
import itertools
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moezoo.server.answer import refusal_response
from moezoo.server.log import LOG, printable
from moezoo.server.refusal import Refusal
from moezoo.server.service import Service


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app = app
        self.settings = service.settings
        self.responses = service.metrics.responses
        self._numbers = itertools.count(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            await self.app(scope, receive, self._counting(scope, send))
            return
        scope["label"] = f"[{next(self._numbers)}] {scope['method']} {printable(scope['path'])}"
        try:
            await (self._refuse(scope) or self.app)(scope, receive, self._counting(scope, send))
        finally:
            if scope["path"] != "/metrics" or scope.get("status") != 200:
                LOG.info("%s %s %s", scope["label"], scope.get("status", "-"), scope.get("outcome", ""))

    def _counting(self, scope: Scope, send: Send) -> Send:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                scope["status"] = message["status"]
                self.responses.labels(message["status"]).inc()
            await send(message)

        return counting

    def _refuse(self, scope: Scope) -> ASGIApp | None:
        refusal = self._refusal(scope)
        return refusal_response(refusal, scope) if refusal else None

    def _refusal(self, scope: Scope) -> Refusal | None:
        """It also notes in the scope, as "owner", a digest of the key that the request has."""
        headers = Headers(scope=scope)
        scope["owner"] = 0
        if keys := self.settings.api_keys:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offers = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            owners = [key for offer in offers for key in keys if _is_key(offer, key)]
            if not owners:
                return Refusal(401, "the API key is wrong or missing", code="invalid_api_key")
            scope["owner"] = int.from_bytes(hashlib.sha256(owners[0].encode()).digest())
        # With no key, these two keep a web page from using the server through its visitor's browser.
        elif self.settings.is_local and not _is_local(headers.get("host", "localhost")):
            return Refusal(403, "the Host header names another machine; to serve behind a proxy, set --api-key")
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and media_type != "application/json":
            return Refusal(415, "the request needs the header Content-Type: application/json")
        return None


def _is_key(offer: str, key: str) -> bool:
    return secrets.compare_digest(offer.encode("latin-1"), key.encode())


def _is_local(host: str) -> bool:
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() in ("localhost", "host.docker.internal")
