"""The routes."""

import time
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from moezoo.server.answer import Answer, json_response, refusal_response
from moezoo.server.chat import ChatBody
from moezoo.server.completions import CompletionBody, Tokens
from moezoo.server.fields import Body, Part
from moezoo.server.guard import Guard
from moezoo.server.intake import Intake
from moezoo.server.messages import MessageBody
from moezoo.server.refusal import Refusal
from moezoo.server.response_events import FailedResponse
from moezoo.server.responses import ResponseBody
from moezoo.server.service import Service
from moezoo.server.worker import QueueFull
from moezoo.text.schemas import Schema

GENERATING: dict[str, type[Body]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponseBody,
    "/v1/messages": MessageBody,
}


class TokenizeBody(Part):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Part):
    tokens: Tokens


class Routes:
    def __init__(self, service: Service) -> None:
        self.service = service
        self.intake = Intake()
        self.created = int(time.time())

    async def generate(self, kind: type[Body], request: Request) -> Response:
        service = self.service
        writer, streams = await self.intake.use(request, kind, lambda body: (body.prepare(service), body.stream))
        generation = writer.generation
        compiled = None
        if grammar := generation.choices[0].spec.grammar:
            compiled = await self.intake.run(request, "grammar", partial(service.matchers.checked, grammar))
        generation.connect(streams, request.scope["label"])
        for choice in generation.choices:
            choice.spec.owner = request.scope["owner"]
            choice.compiled = compiled
        try:
            service.worker.submit([(choice.spec, choice) for choice in generation.choices])
        except QueueFull as error:
            raise Refusal(503, str(error)) from None
        return Answer(writer, streams)

    async def count_tokens(self, request: Request) -> Response:
        def count(body: MessageBody) -> Response:
            chat = body.chat
            chat.continues = len(chat.messages) > 1 and not chat.messages[-1].calls  # agents also count fragments
            return json_response(dict(input_tokens=self.service.count_tokens(chat)))

        return await self.intake.use(request, MessageBody, count)

    async def tokenize(self, request: Request) -> Response:
        def tokens(body: TokenizeBody) -> Response:
            ids = self.service.tokenize(body.prompt, body.add_special_tokens)
            return json_response(dict(tokens=ids, count=len(ids), max_model_len=self.service.context))

        return await self.intake.use(request, TokenizeBody, tokens)

    async def detokenize(self, request: Request) -> Response:
        def text(body: DetokenizeBody) -> Response:
            return json_response(dict(prompt=self.service.detokenize(body.tokens)))

        return await self.intake.use(request, DetokenizeBody, text)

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
        context = self.service.context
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
    refusal = error if isinstance(error, Refusal) else Refusal(500, f"{type(error).__name__}: {error}")
    if isinstance(refusal, FailedResponse):
        request.scope["outcome"] = refusal.cause
        return Response(refusal.events, media_type="text/event-stream")
    return refusal_response(refusal, request.scope)
