"""The page at /: three static files, and the state of the pipeline that it shows."""

import importlib.resources

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from engine.api.json_response import Json, json_response
from engine.core.service import Service

FILES = {"index.html": "text/html", "page.css": "text/css", "page.js": "text/javascript"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes(service: Service, model: str) -> APIRouter:
    router = APIRouter()

    @router.get("/")
    async def index() -> Response:
        return _file("index.html")

    @router.get("/page/pipeline")
    async def pipeline() -> Response:
        return json_response({"model": model, **_state(service)})

    @router.get("/page/{name}")
    async def asset(name: str) -> Response:
        return _file(name)

    return router


def _file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return Response(importlib.resources.files(__name__).joinpath(name).read_bytes(), 200, HEADERS, FILES[name])


def _state(service: Service) -> Json:
    snapshot = service.snapshot()
    onward_ms = {index: 1000 * hop.round_trip for index, hop in enumerate(snapshot.hops)}
    stages = [
        {
            "layers": [stage.layers[0], stage.layers[-1]],
            "platform": stage.platform.upper(),
            "address": stage.address,
            "onward_ms": onward_ms.get(index),
        }
        for index, stage in enumerate(snapshot.stages)
    ]
    return {
        "trouble": snapshot.trouble,
        "speculation": service.policy.strategy,
        "stages": stages,
        "tokens": snapshot.stats.tokens,
        "windows_in_flight": snapshot.scheduler.windows_in_flight if snapshot.scheduler else 0,
        "requests": snapshot.open_requests,
    }
