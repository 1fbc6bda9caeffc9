"""Lets in only callers that have one of the API keys. The key is half of a request's tenant."""

import base64
import contextlib
import hashlib
import hmac
from collections.abc import Sequence

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.api.errors import error_response
from engine.api.page import LOGIN_PATH, STATIC_PATHS
from engine.api.web_pages import WebPageGuard
from engine.config.settings import EndpointSettings

OPEN_PATHS = STATIC_PATHS | {"/health"}


def protect(app: FastAPI, endpoint: EndpointSettings) -> None:
    """CORS goes outside the guard, since a browser's preflight carries no key."""
    app.add_middleware(Guard, endpoint.api_key)
    if endpoint.cors_origin:
        app.add_middleware(CORSMiddleware, endpoint.cors_origin, allow_methods=["GET", "POST"], allow_headers=["*"])
    if not endpoint.api_key:
        app.add_middleware(WebPageGuard, endpoint)


class Guard:
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._digests = [_digest(key) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = self._match(Headers(scope=scope)) if self._digests else ""
        scope["api_key"] = key
        if key is not None or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        refusal = HTTPException(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY`")
        response = error_response(scope["path"], refusal)
        if scope["path"] == LOGIN_PATH:  # A browser then asks for a password, which is the key.
            response.headers["WWW-Authenticate"] = 'Basic realm="Farstage"'
        await response(scope, receive, send)

    def _match(self, headers: Headers) -> str | None:
        """Digests have one length, and every pair is compared, so the time taken says nothing of any key."""
        offered = [_digest(_authorization(headers)), _digest(headers.get("x-api-key", ""))]
        matches = [known for known in self._digests for each in offered if hmac.compare_digest(each, known)]
        return matches[0].hex() if matches else None


def _authorization(headers: Headers) -> str:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    # A browser sends its password with any site's requests, so it counts only from our own page.
    ours = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
    if scheme.lower() == "basic" and ours:
        with contextlib.suppress(ValueError):
            return base64.b64decode(token).decode().partition(":")[2]
    return ""


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
