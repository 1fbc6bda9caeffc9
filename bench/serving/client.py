"""Times one streamed chat reply from outside, in the same way for any OpenAI server."""

import contextlib
import dataclasses
import logging
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import httpx

from engine.chat.prompts.corpus import Conversation
from engine.cli.client import Connection
from engine.errors import SettingsError

log = logging.getLogger(__name__)

GREETING: Conversation = [{"role": "user", "content": "Hello"}]
# A server may refuse any of these, and still be measured.
OPTIONAL_FIELDS = ("cache_salt", "top_k", "min_p", "top_p", "seed", "stream_options")


@dataclasses.dataclass(frozen=True)
class Measurement:
    messages: Conversation
    text: str
    tokens: int
    first_token_seconds: float
    decode_seconds: float  # From the first token to the last.
    timings: dict[str, Any]  # The server's own, if it reports them.
    prompt_tokens: int = 0


class Client(Connection):
    def __init__(
        self,
        url: str,
        key: str | None = None,
        key_flag: str = "--api-key",
        place: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """Every request is made within `place`, which may be the server's network namespace."""
        self._place = place
        self.refused_fields: list[str] = []
        with place():
            super().__init__(url, key, key_flag)

    def warm_up(self, fields: dict[str, Any]) -> Measurement:
        """One short reply. If that is refused, it finds the fields that are to blame, and sends those no more."""
        fields = fields | {"max_tokens": 8, "seed": 0}
        with contextlib.suppress(SettingsError):
            return self.measure(GREETING, fields)
        body = self._body(GREETING, fields)
        essential = {name: value for name, value in body.items() if name not in OPTIONAL_FIELDS}
        self._ask(essential)
        for name in [name for name in body if name not in essential]:
            try:
                self._ask(essential | {name: body[name]})
            except SettingsError:
                log.warning("warning: %s refuses the field %s, and is measured without it", self.url, name)
                self.refused_fields.append(name)
        return self.measure(GREETING, fields)

    def measure(self, messages: Conversation, fields: dict[str, Any]) -> Measurement:
        with self._place():
            return self._measure(messages, self._body(messages, fields))

    def complete(self, prompt: Sequence[int], fields: dict[str, Any]) -> dict[str, Any]:
        """A whole reply of a Farstage server's, which goes on past any end token."""
        body = {"model": self.model, "prompt": prompt, "ignore_eos": True, **fields}
        with self._place():
            return dict(self._checked(self.http.post(f"{self.url}/v1/completions", json=body, timeout=None)).json())

    def _body(self, messages: Conversation, fields: dict[str, Any]) -> dict[str, Any]:
        # A fresh salt, or a server that remembers could copy its last answer to the same prompt.
        body = {"messages": messages, "cache_salt": uuid.uuid4().hex, "stream_options": {"include_usage": True}}
        return {name: value for name, value in (body | fields).items() if name not in self.refused_fields}

    def _ask(self, body: dict[str, Any]) -> None:
        with self._place():
            list(self.chat(body))

    def _measure(self, messages: Conversation, body: dict[str, Any]) -> Measurement:
        totals: dict[str, Any] = {}
        start = time.perf_counter()
        times = []
        text = ""
        for chunk in self.chat(body):
            totals |= {name: chunk[name] for name in ("usage", "timings") if chunk.get(name)}
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {}
                # Some releases of vLLM send the same text under both names.
                reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
                added = reasoning + (delta.get("content") or "")
                if added or choice.get("finish_reason"):
                    times.append(time.perf_counter())
                    text += added
        if "usage" not in totals or not times:
            raise SettingsError(f"{self.url} streams no usage, so its tokens cannot be counted")
        tokens = totals["usage"]["completion_tokens"]
        return Measurement(
            messages=messages,
            text=text,
            tokens=tokens,
            first_token_seconds=times[0] - start,
            decode_seconds=times[-1] - times[0],
            timings=totals.get("timings", {}),
            prompt_tokens=totals["usage"].get("prompt_tokens", 0),
        )

    def counters(self) -> dict[str, float]:
        """A Farstage server's, so far. Any other has none."""
        with self._place(), contextlib.suppress(httpx.HTTPError):
            lines = self.http.get(f"{self.url}/metrics").text.splitlines()
            return {line.rpartition(" ")[0]: float(line.split()[-1]) for line in lines if line.startswith("farstage_")}
        return {}
