"""The little of an OpenAI client that our own commands need. It works against any such server."""

import json
import os
import re
from collections.abc import Generator, Iterator
from typing import Any

import httpx

from engine.config.settings import API_KEYS
from engine.errors import SettingsError
from transport.address import is_loopback

Json = dict[str, Any]


def without_password(url: str) -> str:
    return re.sub("//[^/]*@", "//", url)


def server_url(url: str) -> str:
    """With no `/v1`, and with no password, since messages and result files show it."""
    return without_password(url).rstrip("/").removesuffix("/v1")


class Connection:
    def __init__(self, url: str, key: str | None = None, key_flag: str = "--api-key") -> None:
        """With no `key` it takes the environment's, and with an empty one it sends none."""
        self.url = server_url(url)
        self._key_cure = f"give {key_flag}"
        if key is None:
            key = os.environ.get(API_KEYS, "").split(",")[0].strip()
            self._key_cure += f", or set {API_KEYS}"
        try:
            given = httpx.URL(url)
            self.http = httpx.Client(
                timeout=600,
                auth=(given.username, given.password) if given.userinfo else None,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                trust_env=not is_loopback(given.host),  # No proxy leads here.
            )
            listed = self._checked(self.http.get(f"{self.url}/v1/models")).json()["data"]
            if not listed:
                raise SettingsError(f"{self.url} has no model")
            self.models = [str(model["id"]) for model in listed]
            self.model = self.models[0]
        except SettingsError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError, TypeError) as error:
            raise SettingsError(f"{self.url} does not answer as an OpenAI server: {error}".splitlines()[0]) from None

    def chat(self, body: Json) -> Generator[Json, None, None]:
        """The chunks of a streamed reply. Closing this hangs up, which cancels the request."""
        body = {"model": self.model, **body, "stream": True}
        try:
            with self.http.stream("POST", f"{self.url}/v1/chat/completions", json=body) as response:
                for line in _lines(self._checked(response)):
                    if line.startswith("data:") and not line.endswith("[DONE]"):
                        chunk = json.loads(line.removeprefix("data:"))
                        if "error" in chunk:
                            raise SettingsError(f"{self.url} failed: {_message(chunk)}")
                        yield chunk
        except httpx.HTTPError as error:
            raise SettingsError(f"{self.url}: {error}") from None
        except json.JSONDecodeError:
            raise SettingsError(f"{self.url} streams an event that is not JSON") from None

    def get(self, path: str) -> Json:
        try:
            return dict(self._checked(self.http.get(self.url + path)).json())
        except (httpx.HTTPError, ValueError) as error:
            raise SettingsError(f"{self.url}{path}: {error}") from None

    def close(self) -> None:
        self.http.close()

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if not response.is_error:
            return response
        try:
            message = _message(json.loads(response.read()))
        except ValueError:
            message = response.text[:200]
        cure = f"; {self._key_cure}" if response.status_code == 401 else ""
        raise SettingsError(f"{self.url} answered {response.status_code}: {message}{cure}")


def _lines(response: httpx.Response) -> Iterator[str]:
    """httpx would also cut at U+2028 and its like, which JSON may hold as they are."""
    rest = ""
    for text in response.iter_text():
        *lines, rest = (rest + text).split("\n")
        yield from (line.removesuffix("\r") for line in lines)
    yield rest


def _message(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", error) if isinstance(error, dict) else error)
