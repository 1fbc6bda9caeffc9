"""Keeps web pages from using a server that has no API key.

Any page can make its visitor's browser call 127.0.0.1. The browser then names that page in `Origin`. A page that has
pointed its own name at 127.0.0.1 (DNS rebinding) needs no other origin, but the browser sends that name as `Host`.
"""

import ipaddress
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from engine.api.errors import error_response
from engine.config.settings import EndpointSettings
from transport.address import is_loopback

LONGEST_QUOTE = 100  # Characters of a header that a refusal repeats.


class WebPageGuard:
    def __init__(self, app: ASGIApp, endpoint: EndpointSettings) -> None:
        self._app = app
        self._origins = endpoint.cors_origin
        self._proxies = endpoint.allowed_host
        self._is_on_network = not is_loopback(endpoint.host)
        own_names = [endpoint.host, socket.gethostname()] if self._is_on_network else []
        self._names = {*self._proxies, *(name.lower() for name in own_names if name)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope))
        answer = error_response(scope["path"], HTTPException(403, refusal)) if refusal else self._app
        await answer(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        host = headers.get("host")  # Every browser sends one.
        if host and not self._is_ours(name := _name_in(f"//{host}")):
            name = (name or host)[:LONGEST_QUOTE]
            return f"this server has no API key, and {name} is not its name; start it with --allowed-host {name}"
        if "*" in self._origins:
            return None
        origin = headers.get("origin")
        if origin is None:
            return _refusal_without_origin(headers)
        # A proxy may have replaced `Host`, and then only `Origin` shows that the page is our own.
        if origin in self._origins or origin.partition("://")[2] == host or _name_in(origin) in self._proxies:
            return None
        origin = origin[:LONGEST_QUOTE]
        return f"this server has no API key, and pages from {origin} may not use it; give it --cors-origin {origin}"

    def _is_ours(self, name: str) -> bool:
        """An address cannot be rebound, and browsers never ask DNS for a name under `localhost`."""
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            return name in self._names or name.rpartition(".")[2] == "localhost"
        return self._is_on_network or address.is_loopback or address.is_unspecified or name in self._names


def _refusal_without_origin(headers: Headers) -> str | None:
    """A browser sends none for an image or a script. It sends none for a link either, which may lead to our page."""
    is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_foreign and headers.get("sec-fetch-dest") != "document":
        return "this server has no API key, and other sites' pages may not embed it"
    return None


def _name_in(url: str) -> str:
    """In lower case, without its port, brackets or last dot. Empty if there is none."""
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""
