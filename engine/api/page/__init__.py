"""The page at /: static files, which hold no data and need no key, and the state of the server, which does."""

import importlib.resources
from collections.abc import Callable
from pathlib import PurePath

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from engine.api.json_response import Json, json_response

MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".mjs": "text/javascript"}
FOLDER = importlib.resources.files(__name__)
FILES = {
    file.name: file
    for folder in (FOLDER, FOLDER / "vendor")
    for file in folder.iterdir()
    if PurePath(file.name).suffix in MEDIA_TYPES
}
STATIC_PATHS = frozenset(["/", *(f"/page/{name}" for name in FILES)])
# Asks a browser for its password. It is at the top, since a browser then sends that to the same folder and below.
LOGIN_PATH = "/login"
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # A browser would look up the hosts of a model's links.
    "Cache-Control": "no-cache",
}


def page_routes(state: Callable[[], Json]) -> APIRouter:
    router = APIRouter()

    @router.get("/")
    async def index() -> Response:
        return _file("index.html")

    @router.get(LOGIN_PATH)
    async def login() -> Response:
        return Response(status_code=204, headers={"Cache-Control": "no-store"})

    @router.get("/page/pipeline")
    async def pipeline() -> Response:
        return json_response(state(), headers={"Cache-Control": "no-store"})

    @router.get("/page/{name}")
    async def asset(name: str) -> Response:
        return _file(name)

    return router


def _file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return Response(FILES[name].read_bytes(), 200, HEADERS, MEDIA_TYPES[PurePath(name).suffix])
