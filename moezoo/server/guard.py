"""Who may ask. It is plain ASGI, which leaves the routes able to see a client go."""

import ipaddress
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moezoo.server.answer import refusal_response
from moezoo.server.refusal import Refusal
from moezoo.server.service import Service


class Guard:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app = app
        self.settings = service.settings
        self.responses = service.metrics.responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.responses.labels(message["status"]).inc()
            await send(message)

        refusal = self._refusal(scope) if scope["type"] == "http" and scope["path"] != "/health" else None
        await (refusal_response(refusal) if refusal else self.app)(scope, receive, counting)

    def _refusal(self, scope: Scope) -> Refusal | None:
        """It also notes in the scope, as "owner", the number of the key that the request has."""
        headers = Headers(scope=scope)
        scope["owner"] = 0
        if keys := self.settings.api_keys:
            scheme, _, bearer = headers.get("authorization", "").partition(" ")
            offers = bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            owners = [number for offer in offers for number, key in enumerate(keys) if _is_key(offer, key)]
            if not owners:
                return Refusal(401, "the API key is wrong or missing", code="invalid_api_key")
            scope["owner"] = owners[0]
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
