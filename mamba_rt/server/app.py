"""The routes, and the server that runs them."""

import asyncio
import gc
import hmac
import json
import logging
import socket
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

import prometheus_client
import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mamba_rt.api.engine import Engine
from mamba_rt.api.model import Model
from mamba_rt.engine.output import Output
from mamba_rt.server.fields import ApiError
from mamba_rt.server.metrics import Metrics
from mamba_rt.server.orders import Limits, Order, OrderReader
from mamba_rt.server.replies import ChatReply, CompletionReply, Json, News, Reply
from mamba_rt.server.worker import Job, Worker
from mamba_rt.utils.errors import MambaError

# The engine's thread gives up the GIL at each call of the driver, and by default would wait 5 ms to get it back.
SWITCH_SECONDS = 1e-4
LAST_SECONDS = 5  # after the grace period, for clients to take what is left
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Server:
    def __init__(
        self, model: Model, engine: Engine, name: str, limits: Limits, api_key: str | None, grace_seconds: int
    ) -> None:
        self._reader, self._metrics, self._limits = OrderReader(model, name, limits), Metrics(engine), limits
        self._worker = Worker(engine, limits.sequences, on_failure=self.stop)
        self._card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "mamba-rt"}
        self._card["max_model_len"] = limits.length
        api = [
            Route("/chat/completions", self._chat, methods=["POST"]),
            Route("/completions", self._completion, methods=["POST"]),
            Route("/models", self._models),
            Route("/models/{name:path}", self._model),
        ]
        routes = [
            Mount("/v1", routes=api, middleware=[Middleware(_guarded, api_key)] if api_key else []),
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
        ]
        errors = ApiError, MambaError, HTTPException, ClientDisconnect, RecursionError, Exception
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, self._refusal))
        self._grace_seconds, deadline = grace_seconds, grace_seconds + LAST_SECONDS
        self._http = uvicorn.Server(
            uvicorn.Config(app, lifespan="off", ws="none", log_level="warning", timeout_graceful_shutdown=deadline)
        )
        logging.getLogger("uvicorn.error").addFilter(_is_no_cancellation)

    def run(self, listener: socket.socket) -> None:
        """Serves until a signal or `stop`, and then finishes what is running."""
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which its connections inherit
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # a full collection would walk all the engine's programs, while every reply waits
        asyncio.run(self._serve(listener))
        if self._worker.failure:
            raise self._worker.failure

    def stop(self) -> None:
        self._http.should_exit = True

    async def _serve(self, listener: socket.socket) -> None:
        ticking = asyncio.create_task(self._tick())
        with self._worker.stepping():
            await self._http.serve([listener])
        ticking.cancel()

    async def _tick(self) -> None:
        stopping_for = 0  # seconds
        while stopping_for <= self._grace_seconds:
            await asyncio.sleep(1)
            self._metrics.tick()
            stopping_for += 1 if self._http.should_exit else 0
        self._worker.cancel_all(ApiError("the server is stopping", status=503))

    # The routes.

    async def _chat(self, request: Request) -> ASGIApp:
        return await self._answer(request, self._reader.chat, ChatReply)

    async def _completion(self, request: Request) -> ASGIApp:
        return await self._answer(request, self._reader.completion, CompletionReply)

    async def _models(self, request: Request) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, request: Request) -> Response:
        self._reader.check_name(request.path_params["name"])
        return _json(self._card)

    async def _health(self, request: Request) -> Response:
        return _json({"status": "failed"}, 503) if self._worker.failure else _json({"status": "ok"})

    async def _prometheus(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _refusal(self, request: Request, error: Exception) -> Response:
        refusal = _as_refusal(request, error)
        self._metrics.errors.labels(refusal.status).inc()
        headers = error.headers if isinstance(error, HTTPException) else ERROR_HEADERS.get(refusal.status)
        return _json(refusal.body, refusal.status, headers)

    # A completion.

    async def _answer(self, request: Request, read: Callable[[bytes], Order], kind: type[Reply]) -> ASGIApp:
        arrival = time.perf_counter()
        body = await _body(request, self._limits.body_bytes)
        self._worker.check_room(1)
        order = await asyncio.to_thread(read, body)  # a long prompt or a large schema takes a while
        reply = kind(order, self._reader.name, self._reader.vocabulary)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._worker.running(order) as job:
                watching = asyncio.create_task(self._watch(receive, job))
                try:
                    if order.stream:
                        await self._stream(reply, self._timed(job, arrival), send)
                    else:
                        await (await _whole(reply, self._timed(job, arrival)))(scope, receive, send)
                finally:
                    watching.cancel()

        return respond

    async def _watch(self, receive: Receive, job: Job) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.cancel(job, _client_left())

    async def _timed(self, job: Job, arrival: float) -> AsyncIterator[News]:
        is_first = True
        async for news in job.news():
            if is_first:
                self._metrics.first_token.observe(time.perf_counter() - arrival)
            is_first = False
            yield news

    async def _stream(self, reply: Reply, arrivals: AsyncIterator[News], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            async for news in arrivals:
                await send({"type": "http.response.body", "body": _events(*reply.chunks(news)), "more_body": True})
            ending = _events(reply.usage_chunk()) if reply.order.include_usage else b""
        except ApiError as error:
            self._metrics.errors.labels(error.status).inc()
            ending = _events(error.body)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


async def _whole(reply: Reply, arrivals: AsyncIterator[News]) -> Response:
    gathered: defaultdict[int, list[Output]] = defaultdict(list)
    async for news in arrivals:
        for index, outputs in news.items():
            gathered[index] += outputs
    return await asyncio.to_thread(lambda: _json(reply.whole(gathered)))


async def _body(request: Request, limit: int) -> bytes:
    too_large = ApiError(f"the body may have up to {limit:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _guarded(app: ASGIApp, api_key: str) -> ASGIApp:
    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.strip().encode("latin-1"), api_key.encode()):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        await app(scope, receive, send)

    return guard


def _as_refusal(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case MambaError():
            return ApiError(str(error))
        case RecursionError():
            return ApiError("the body is nested too deeply")
        case ClientDisconnect():
            return _client_left()
        case HTTPException():
            return ApiError(f"{error.detail}: {request.method} {request.scope['path']:.100}", status=error.status_code)
    return ApiError("the server failed: see its log", status=500)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    """uvicorn logs a traceback for each request that it cuts off as it stops."""
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))


def _client_left() -> ApiError:
    return ApiError("the client has left", status=499)


def _json(body: Json, status: int = 200, headers: Any = None) -> Response:
    return Response(_encode(body), status, headers, media_type="application/json")


def _events(*bodies: Json) -> bytes:
    return "".join(f"data: {_encode(body)}\n\n" for body in bodies).encode()
