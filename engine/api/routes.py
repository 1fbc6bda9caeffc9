"""The HTTP routes."""

import asyncio
import contextlib
import functools
import json
import time
from collections.abc import AsyncIterator, Callable

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from engine.api.metrics import Metrics
from engine.api.replies import Json, Writer
from engine.api.requests import Body, ChatBody, TextBody
from engine.errors import BusyError, RequestError, StageError
from engine.generation import Piece
from engine.service import Service

MAX_BODY = 32 << 20


def build_app(service: Service, name: str) -> FastAPI:
    app, created, registry = FastAPI(openapi_url=None), int(time.time()), CollectorRegistry()
    registry.register(Metrics(service.loop))
    for kind in RequestError, BusyError, StageError, HTTPException, ClientDisconnect:
        app.add_exception_handler(kind, _error_response)

    def check_model(model: str | None) -> None:
        if model and model != name:
            raise RequestError("model", f"{model!r} is not served here; the model is {name!r}", "model_not_found")

    def described() -> Json:
        planned = service.loop.pipeline.assignments
        limits = {"max_model_len": planned[0].max_context} if planned else {}
        return {"id": name, "object": "model", "created": created, "owned_by": "farstage", **limits}

    async def answer(request: Request, body: Body, prompt: list[int], field: str) -> Response:
        prediction = await asyncio.to_thread(service.predicted, body.prediction.text) if body.prediction else []
        return await _Exchange(service, body, name, prompt, field, prediction).respond(request)

    @app.get("/health")
    async def health() -> Response:
        if trouble := service.loop.trouble:
            raise StageError(trouble)
        return _json({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [described()]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_model(model)
        return _json(described())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = ChatBody.parse(await _read(request))
        check_model(body.model)
        prompt = await asyncio.to_thread(service.chat_prompt, body.messages, body.chat_template_kwargs)
        return await answer(request, body, prompt, "messages")

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        body = TextBody.parse(await _read(request))
        check_model(body.model)
        prompt = await asyncio.to_thread(service.text_prompt, body.prompt)
        return await answer(request, body, prompt, "prompt")

    return app


class _Exchange:
    """One request's choices, from the engine's thread to the client. However it ends, they are cancelled."""

    def __init__(
        self, service: Service, body: Body, name: str, prompt: list[int], field: str, prediction: list[int]
    ) -> None:
        self._service, self._body, self._writer = service, body, Writer(body, name, service.tokenizer)
        self._inbox: asyncio.Queue[tuple[int, Piece | Exception]] = asyncio.Queue()
        self._event_loop = asyncio.get_running_loop()
        readers = [functools.partial(self._deliver, index) for index in range(body.n)]
        self._generations = service.submit(
            prompt,
            body.sampling(),
            body.speculation,
            readers,
            field=field,
            cache_salt=body.cache_salt,
            prediction=prediction,
        )

    async def respond(self, request: Request) -> Response:
        if self._body.stream:
            return _EventStream(self._events(), self._cancel)
        watcher = asyncio.create_task(self._watch(request))
        try:
            replies: list[list[Piece]] = [[] for _ in self._generations]
            async for index, piece in self._pieces():
                replies[index].append(piece)
            return _json(self._writer.whole(replies))
        finally:
            watcher.cancel()
            self._cancel()

    def _deliver(self, index: int, news: Piece | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed.
            self._event_loop.call_soon_threadsafe(self._inbox.put_nowait, (index, news))

    def _cancel(self) -> None:
        for generation in self._generations:
            self._service.loop.cancel(generation)

    async def _watch(self, request: Request) -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        self._inbox.put_nowait((0, ClientDisconnect()))

    async def _pieces(self) -> AsyncIterator[tuple[int, Piece]]:
        unfinished = len(self._generations)
        while unfinished:
            index, news = await self._inbox.get()
            if isinstance(news, Exception):
                raise news
            unfinished -= news.finish_reason is not None
            yield index, news

    async def _events(self) -> AsyncIterator[str]:
        try:
            async for index, piece in self._pieces():
                yield _event(self._writer.chunk(index, piece))
            if self._body.stream_options.include_usage:
                yield _event(self._writer.usage_chunk())
        except StageError as error:
            yield _event(_describe(error)[1])
        yield "data: [DONE]\n\n"


class _EventStream(StreamingResponse):
    def __init__(self, events: AsyncIterator[str], on_end: Callable[[], None]) -> None:
        super().__init__(events, media_type="text/event-stream", headers={"Cache-Control": "no-cache"})
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Always listens for the client's leaving: a queued request writes nothing that could fail."""
        tasks = [
            asyncio.create_task(self.stream_response(send)),
            asyncio.create_task(self.listen_for_disconnect(receive)),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            with contextlib.suppress(OSError):
                done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            self._on_end()


async def _read(request: Request) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY:
            raise HTTPException(413, f"the body is over {MAX_BODY >> 20} MiB")
    return bytes(data)


def _describe(error: Exception) -> tuple[int, Json]:
    field, code, message = None, None, str(error)
    if isinstance(error, RequestError):
        status, field, code = 404 if error.code == "model_not_found" else 400, error.field, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        status = 429 if isinstance(error, BusyError) else 503
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


async def _error_response(_: Request, error: Exception) -> Response:
    status, body = _describe(error)
    return _json(body, status, {"Retry-After": "1"} if status == 429 else None)


def _json(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body, separators=(',', ':'))}\n\n"  # All ASCII, so no client splits it at U+2028.
