"""The routes, and what a request must pass before it reaches the engine."""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from crossrank.engine.client import Client
from crossrank.engine.text import PromptTooLong
from crossrank.server import chats, completions, protocol
from crossrank.server.errors import ApiError, json_response
from crossrank.server.metrics import Metrics
from crossrank.server.order import Order
from crossrank.server.protocol import ChatBody, CompletionBody, SomeBody
from crossrank.server.reply import Reply
from crossrank.server.tokens import Spellings

_SHORT_BYTES = 4096
_MOST_IGNORED = 16  # names in a header
_MOST_WARNINGS = 256  # different names in the log

_log = logging.getLogger("uvicorn.error")


@dataclass(frozen=True)
class Settings:
    model: str
    api_key: str | None = None
    max_body_bytes: int = 8 << 20
    max_queue: int = 1024  # sequences beyond those that can run at once


def make_app(client: Client, settings: Settings) -> FastAPI:
    app, routes = FastAPI(openapi_url=None), _Routes(client, settings)
    app.add_api_route("/health", routes.health)
    app.add_api_route("/metrics", routes.metrics)
    app.add_api_route("/v1/models", routes.models)
    app.add_api_route("/v1/models/{name:path}", routes.model)
    app.add_api_route("/v1/completions", routes.complete, methods=["POST"])
    app.add_api_route("/v1/chat/completions", routes.chat, methods=["POST"])
    for kind in ApiError, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, routes.refuse)
    return app


class _Routes:
    def __init__(self, client: Client, settings: Settings) -> None:
        self._client, self._settings = client, settings
        self._metrics, self._spellings = Metrics(client), Spellings(client.codec)
        self._most_open = client.max_running + settings.max_queue
        self._num_preparing, self._created, self._warned = 0, int(time.time()), set[str]()

    async def health(self) -> Response:
        self._check_ranks()
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        self._check_key(request)
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request, name: str) -> Response:
        self._check_key(request)
        self._check_model(name)
        return json_response(self._card())

    async def complete(self, request: Request) -> Response:
        return await self._serve(request, CompletionBody, completions.prepare)

    async def chat(self, request: Request) -> Response:
        return await self._serve(request, ChatBody, chats.prepare)

    async def refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{request.method} {request.url.path[:200]}: {error.detail}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(400, "the body ended early")
        elif not isinstance(error, ApiError):
            error = ApiError(500, "the server has failed; its log says why")
        self._metrics.refusals.labels(error.status).inc()
        return error.response()

    async def _serve(
        self, request: Request, kind: type[SomeBody], prepare: Callable[[SomeBody, Client, Spellings], Order]
    ) -> Response:
        arrival = time.monotonic()
        self._check_key(request)
        content = await self._read(request)
        self._check_ranks()
        self._check_room(1)
        self._num_preparing += 1
        try:
            # A long prompt or a schema would hold up every stream. For a short one a thread costs more than the work.
            body = protocol.parse(kind, content) if len(content) <= _SHORT_BYTES else None
            if body and body.n == 1 and not (body.response_format or getattr(body, "tools", None)):
                order = self._prepare(body, prepare)
            else:
                order = await asyncio.to_thread(lambda: self._prepare(body or protocol.parse(kind, content), prepare))
        finally:
            self._num_preparing -= 1
        self._check_room(len(order.jobs))
        return Reply(order, self._client, self._settings.model, self._metrics, arrival, self._warn(order.ignored))

    async def _read(self, request: Request) -> bytes:
        limit, content = self._settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the body is larger than the limit of {limit:,} bytes", "body_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        async for block in request.stream():
            content += block
            if len(content) > limit:
                raise too_large
        return bytes(content)

    def _prepare(self, body: SomeBody, prepare: Callable[[SomeBody, Client, Spellings], Order]) -> Order:
        self._check_model(body.model)
        count = body.n * (len(completions.prompts_of(body)) if isinstance(body, CompletionBody) else 1)
        if count > self._most_open:
            raise ApiError(400, f"the request asks for {count:,} sequences, and the limit is {self._most_open:,}")
        try:
            return prepare(body, self._client, self._spellings)
        except (TypeError, ValueError) as error:
            code = "context_length_exceeded" if isinstance(error, PromptTooLong) else None
            raise ApiError(400, str(error), code) from None

    def _check_key(self, request: Request) -> None:
        if self._settings.api_key is not None:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._settings.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self._settings.model):
            message = f"the model {str(name)[:200]!r} isn't here; this server has {self._settings.model!r}"
            raise ApiError(404, message, "model_not_found", "model")

    def _check_ranks(self) -> None:
        if self._client.failure:
            raise ApiError(503, f"the model's ranks have ended: {self._client.failure}")

    def _check_room(self, count: int) -> None:
        if self._client.num_open + self._num_preparing + count > self._most_open:
            raise ApiError(429, f"the queue is full, at its limit of {self._settings.max_queue:,}", "queue_full")

    def _card(self) -> dict[str, Any]:
        card = {"id": self._settings.model, "object": "model", "created": self._created, "owned_by": "crossrank"}
        return card | {"max_model_len": self._client.codec.context}

    def _warn(self, ignored: list[str]) -> dict[str, str]:
        """A header that names the fields that have no effect. The log has each name once."""
        names = [quote(name[:64], safe="", errors="replace") for name in ignored[:_MOST_IGNORED]]
        for name in names:
            if name not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(name)
                _log.warning("a request's field %s has no effect", name)
        return {"X-Ignored-Fields": ", ".join(names)} if names else {}
