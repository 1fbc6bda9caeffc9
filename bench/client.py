"""Times one streamed chat reply from outside, in the same way for any OpenAI server."""

import dataclasses
import json
import time
import uuid
from typing import Any

import httpx

from engine.corpus import Conversation
from engine.errors import SettingsError
from transport.address import is_loopback


@dataclasses.dataclass(frozen=True)
class Measurement:
    messages: Conversation
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float  # From the first token to the last.
    timings: dict[str, Any]  # The server's own, if it reports them.


class Client:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        try:
            self.http = httpx.Client(timeout=600, trust_env=not is_loopback(httpx.URL(url).host))  # No proxy to here.
            self.model: str = self.http.get(f"{self.url}/v1/models").raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, LookupError) as error:
            raise SettingsError(f"{url} does not answer as an OpenAI server: {error}".splitlines()[0]) from None

    def measure(self, messages: Conversation, fields: dict[str, Any]) -> Measurement:
        # A fresh salt, or a server that remembers could copy its last answer to the same prompt.
        body = {"model": self.model, "messages": messages, "cache_salt": uuid.uuid4().hex, **fields}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        totals: dict[str, Any] = {}
        start, times, text = time.perf_counter(), [], ""
        try:
            with self.http.stream("POST", f"{self.url}/v1/chat/completions", json=body) as response:
                if response.is_error:
                    raise SettingsError(f"{self.url} answered {response.status_code}: {response.read().decode()}")
                for line in response.iter_lines():
                    if not line.startswith("data:") or line.endswith("[DONE]"):
                        continue
                    chunk = json.loads(line.removeprefix("data:"))
                    if "error" in chunk:
                        raise SettingsError(f"{self.url} failed: {chunk['error']}")
                    totals |= {name: chunk[name] for name in ("usage", "timings") if chunk.get(name)}
                    for choice in chunk.get("choices") or ():
                        delta = choice.get("delta") or {}
                        added = delta.get("reasoning_content") or delta.get("content") or ""
                        if added or choice.get("finish_reason"):
                            times.append(time.perf_counter())
                            text += added
        except httpx.HTTPError as error:
            raise SettingsError(f"{self.url}: {error}") from None
        except json.JSONDecodeError:
            raise SettingsError(f"{self.url} streams an event that is not JSON") from None
        if "usage" not in totals or not times:
            raise SettingsError(f"{self.url} streams no usage, so its tokens cannot be counted")
        tokens = totals["usage"]["completion_tokens"]
        return Measurement(messages, text, tokens, times[0] - start, times[-1] - times[0], totals.get("timings", {}))

    def counters(self) -> dict[str, float]:
        """A Farstage server's, so far."""
        lines = self.http.get(f"{self.url}/metrics").text.splitlines()
        return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines) if "#" not in name}

    def close(self) -> None:
        self.http.close()
