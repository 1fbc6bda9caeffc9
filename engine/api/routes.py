"""The HTTP routes."""

import time
from collections.abc import Callable

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.api.anthropic.messages import CountBody, MessagesBody
from engine.api.bodies import Body, Json
from engine.api.errors import error_response
from engine.api.exchange import Exchange
from engine.api.guard import protect
from engine.api.json_response import json_response
from engine.api.metrics import Metrics
from engine.api.openai.completions import ChatBody, CompletionBody, TextBody
from engine.api.openai.item_store import ItemStore, TenantItems
from engine.api.openai.responses import ResponsesBody
from engine.api.page import page_routes
from engine.api.page.state import serving_state
from engine.api.preparer import BodyArrival, Preparer
from engine.api.record import Record
from engine.api.status import status
from engine.api.tokens import DetokenizeBody, TokenizeBody
from engine.config.settings import EndpointSettings
from engine.core.service import Service
from engine.errors import BusyError, ReplyError, RequestError, StageError

FAULTS = RequestError, ReplyError, BusyError, StageError, HTTPException, ClientDisconnect
NOT_SERVING = "the model cannot answer now; ask with the API key for the reason"


def build_app(service: Service, endpoint: EndpointSettings) -> FastAPI:
    app = FastAPI(openapi_url=None)
    created = int(time.time())
    metrics = Metrics(service)
    preparer = Preparer()
    items = ItemStore()
    name = endpoint.served_model_name or service.settings.model
    for kind in FAULTS:
        app.add_exception_handler(kind, _error_response)
    protect(app, endpoint)
    app.include_router(page_routes(lambda: serving_state(service, name)))

    def check_model(model: str | None) -> None:
        if model and model != name:
            raise RequestError("model", f"{model!r} is not served here; the model is {name!r}", "model_not_found")

    def described() -> Json:
        limits = {"max_model_len": service.max_context} if service.max_context else {}
        return {"id": name, "object": "model", "created": created, "owned_by": "farstage", **limits}

    async def answer(request: Request, kind: type[Body]) -> Response:
        record = Record(request.scope["path"], metrics)
        key = request.scope["api_key"]

        def prepare(arrival: BodyArrival) -> Exchange:
            service.check_room(1)
            body = kind.parse(arrival.data)
            if isinstance(body, CompletionBody):  # The agents on the other routes name their makers' models.
                check_model(body.model)
            if isinstance(body, ResponsesBody):
                arrival.refers_to(body.recall(TenantItems(items, key, body.cache_salt)))
            return Exchange(service, body, name, key)

        try:
            exchange = await preparer.run(request, prepare)
            return await exchange.respond(request, record)
        except Exception as error:
            record.fail(error)
            record.close()
            raise

    async def compute(request: Request, work: Callable[[bytearray], Json]) -> Response:
        """For a route that needs no model."""
        return await preparer.run(request, lambda arrival: json_response(work(arrival.data)))

    @app.get("/health")
    async def health(request: Request) -> Response:
        if trouble := service.trouble:  # It may name hosts and files, which is not for a caller without the key.
            raise StageError(NOT_SERVING if request.scope["api_key"] is None else trouble)
        return json_response({"status": "ok", "stages": len(service.snapshot().stages)})

    @app.get("/status")
    async def report() -> Response:
        return json_response(status(service, name))

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [described()]})

    @app.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        check_model(model)
        return json_response(described())

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody)

    @app.post("/v1/completions")
    async def text(request: Request) -> Response:
        return await answer(request, TextBody)

    @app.post("/v1/responses")
    async def responses(request: Request) -> Response:
        return await answer(request, ResponsesBody)

    @app.post("/v1/messages")
    async def messages(request: Request) -> Response:
        return await answer(request, MessagesBody)

    @app.post("/v1/messages/count_tokens")
    async def count_tokens(request: Request) -> Response:
        def count(data: bytearray) -> Json:
            (prompt,) = CountBody.parse(data).prompts(service.prompter)
            return {"input_tokens": len(prompt.tokens)}

        return await compute(request, count)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        return await compute(request, lambda data: TokenizeBody.parse(data).answer(service))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        return await compute(request, lambda data: DetokenizeBody.parse(data).answer(service))

    return app


async def _error_response(request: Request, error: Exception) -> Response:
    return error_response(request.scope["path"], error)
