"""The routes."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from moezoo.server.answer import Answer, json_response, refusal_response
from moezoo.server.chat import ChatBody
from moezoo.server.completions import CompletionBody, Tokens
from moezoo.server.fields import Body, Part, explained
from moezoo.server.guard import Guard
from moezoo.server.messages import MessageBody
from moezoo.server.refusal import Refusal
from moezoo.server.responses import ResponseBody
from moezoo.server.service import ContextOverflow, Service
from moezoo.server.worker import QueueFull
from moezoo.text.schemas import Schema

MOST_BODY_BYTES = 16 << 20
BODY_SECONDS = 120
GENERATING: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
}

Fields = TypeVar("Fields", bound=Part)
Result = TypeVar("Result")


class TokenizeBody(Part):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Part):
    tokens: Tokens


class Routes:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.created = int(time.time())

    async def generate(self, kind: type[Body], request: Request) -> Response:
        writer, streams = await _with_body(request, kind, lambda body: (body.prepare(self.service), body.stream))
        writer.generation.connect(streams)
        for choice in writer.generation.choices:
            choice.order.owner = request.scope["owner"]
        try:
            self.service.worker.submit([(choice.order, choice) for choice in writer.generation.choices])
        except QueueFull as error:
            raise Refusal(503, str(error)) from None
        return Answer(writer, streams)

    async def count_tokens(self, request: Request) -> Response:
        service = self.service
        ids = await _with_body(request, MessageBody, lambda body: service.tokenize(service.template.render(body.chat)))
        return json_response(dict(input_tokens=len(ids)))

    async def tokenize(self, request: Request) -> Response:
        encode = self.service.tokenize
        ids = await _with_body(request, TokenizeBody, lambda body: encode(body.prompt, body.add_special_tokens))
        return json_response(dict(tokens=ids, count=len(ids), max_model_len=self.service.capacity.context))

    async def detokenize(self, request: Request) -> Response:
        def text(body: DetokenizeBody) -> str:
            self.service.check_tokens("tokens", body.tokens)
            return self.service.vocabulary.decode(body.tokens)

        return json_response(dict(prompt=await _with_body(request, DetokenizeBody, text)))

    async def tokenizer_info(self, _: Request) -> Response:
        template = self.service.template
        tokens = {name: getattr(template.tokenizer, name) for name in ("eos_token", "bos_token", "pad_token")}
        return json_response(tokens | dict(chat_template=template.source or None))

    async def models(self, _: Request) -> Response:
        return json_response(dict(object="list", data=[self._model()], has_more=False))

    async def model(self, _: Request) -> Response:
        return json_response(self._model())

    async def health(self, _: Request) -> Response:
        if self.service.worker.failure:
            raise Refusal(503, "the engine has stopped")
        return json_response(dict(status="ok"))

    async def metrics(self, _: Request) -> Response:
        return Response(generate_latest(self.service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _model(self) -> Schema:
        name = self.service.settings.name
        context = self.service.capacity.context
        return dict(id=name, object="model", created=self.created, owned_by="moezoo", max_model_len=context)


def make_app(service: Service) -> ASGIApp:
    own = Routes(service)
    posts = {path: partial(own.generate, kind) for path, kind in GENERATING.items()}
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    routes += [
        Route("/v1/messages/count_tokens", own.count_tokens, methods=["POST"]),
        Route("/tokenize", own.tokenize, methods=["POST"]),
        Route("/detokenize", own.detokenize, methods=["POST"]),
        Route("/tokenizer_info", own.tokenizer_info),
        Route("/v1/models", own.models),
        Route("/v1/models/{name:path}", own.model),
        Route("/health", own.health),
        Route("/metrics", own.metrics),
    ]
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys([Refusal, HTTPException, Exception], _refuse))
    return Guard(app, service)


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"there is no route {request.method} {request.scope['path'][:200]}")
    return refusal_response(error if isinstance(error, Refusal) else Refusal(500, f"{type(error).__name__}: {error}"))


async def _with_body(request: Request, kind: type[Fields], use: Callable[[Fields], Result]) -> Result:
    """Parses the body and uses it, off the event loop. A ValueError there is the client's mistake."""
    data = await _body(request)

    def work() -> Result:
        try:
            fields = from_json(data, allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"the body is not valid JSON: {error}") from None
        try:
            return use(kind.model_validate(fields))
        except ValidationError as error:
            raise Refusal(400, *explained(error)) from None
        except ContextOverflow as error:
            raise Refusal(400, str(error), code="context_length_exceeded") from None
        except ValueError as error:
            raise Refusal(400, str(error)[:1000]) from None

    return await run_in_threadpool(work)


async def _body(request: Request) -> bytes:
    too_large = Refusal(413, f"the body is larger than {MOST_BODY_BYTES >> 20} MiB")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MOST_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"the body did not arrive within {BODY_SECONDS} s") from None
    return bytes(data)
