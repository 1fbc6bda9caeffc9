"""Clients that are heavy together: they say nothing, stall, never read, or fill the queue. Each crowd is one thread."""

import collections
import contextlib
import json
import random
import re
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import httpx

from bench.studies.heavy_requests import CHAT, HI
from engine.api.connections import REQUEST_SECONDS
from engine.cli.client import Json
from engine.core.request_queue import MAX_WAITING

COMPLETIONS = "/v1/completions"
LONG = 30_000  # Tokens.
UPLOAD_BYTES = 30 << 20
STAY_SECONDS = 10.0  # For which a crowd that would never finish stays, before it leaves.
PATIENCE_SECONDS = 300.0

Answers = collections.Counter[str]  # A status; "closed" if the server hung up without one, or "left" if the client did.


class Crowd(NamedTuple):
    name: str
    size: int
    act: Callable[[httpx.URL, int], Answers]  # Takes the server's address and the size.
    expected: tuple[str, ...]
    is_long: bool = False  # It needs a long context, or more tokens than a real model makes in minutes.


def crowds() -> list[Crowd]:
    return [
        Crowd("connections that send nothing", 1100, _silent, ("closed", "left")),
        Crowd("uploads of 30 MiB that stall", 40, _stalled_uploads, ("408", "closed", "left")),
        Crowd("requests with schemas", 200, _schemas, ("200",)),
        Crowd(f"streams of {LONG:,} tokens with logprobs, never read", 8, _unread, ("left",), is_long=True),
        Crowd(f"a queue of prompts of {LONG:,} tokens", MAX_WAITING + 15, _long_prompts, ("200", "left"), is_long=True),
        Crowd("salts, one after another", 6000, _salts, ("200",), is_long=True),
        Crowd("replies after a history of 48,000 tokens", 1000, _after_long_history, ("200",), is_long=True),
    ]


def _silent(url: httpx.URL, size: int) -> Answers:
    return _exchange(url, [b""] * size, REQUEST_SECONDS + 3)


def _stalled_uploads(url: httpx.URL, size: int) -> Answers:
    all_but_the_end = _head(CHAT, UPLOAD_BYTES).ljust(UPLOAD_BYTES)
    return _exchange(url, [all_but_the_end] * size, STAY_SECONDS)


def _schemas(url: httpx.URL, size: int) -> Answers:
    schemas = [{"type": "object", "properties": {f"p{number}": {"type": "string"}}} for number in range(size)]
    requests = [_posted(CHAT, {"messages": HI, "max_tokens": 8, "guided_json": schema}) for schema in schemas]
    return _exchange(url, requests, PATIENCE_SECONDS)


def _unread(url: httpx.URL, size: int) -> Answers:
    body = {
        "messages": HI,
        "max_tokens": LONG,
        "ignore_eos": True,
        "logprobs": True,
        "top_logprobs": 20,
        "stream": True,
    }
    with contextlib.ExitStack() as stack:
        for _ in range(size):
            stack.enter_context(_connect(url)).sendall(_posted(CHAT, body))
        time.sleep(3 * STAY_SECONDS)
    return Answers(left=size)


def _long_prompts(url: httpx.URL, size: int) -> Answers:
    """With the server's 16 lanes, they leave one place for the short request."""
    tokens = random.Random(0).choices(range(100), k=LONG + size)
    requests = [_posted(COMPLETIONS, {"prompt": tokens[start : start + LONG]}) for start in range(size)]
    return _exchange(url, requests, 2 * STAY_SECONDS)


def _salts(url: httpx.URL, size: int) -> Answers:
    return _in_turn(url, [{"prompt": "hi", "max_tokens": 2, "cache_salt": str(salt)} for salt in range(size)])


def _after_long_history(url: httpx.URL, size: int) -> Answers:
    history = {"prompt": "hi", "max_tokens": 6000, "n": 8, "ignore_eos": True, "temperature": 1}
    return _in_turn(url, [history, *[{"prompt": "hi", "max_tokens": 2}] * (size - 1)])


def _in_turn(url: httpx.URL, bodies: Sequence[Json]) -> Answers:
    with httpx.Client(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False) as http:
        return Answers(str(http.post(COMPLETIONS, json=body).status_code) for body in bodies)


def _posted(route: str, body: Json) -> bytes:
    data = json.dumps(body, separators=(",", ":")).encode()
    return _head(route, len(data)) + data


def _head(route: str, length: int) -> bytes:
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


def _connect(url: httpx.URL) -> socket.socket:
    return socket.create_connection((url.host, url.port))


def _exchange(url: httpx.URL, requests: Sequence[bytes], seconds: float) -> Answers:
    """Each on a connection of its own, all at once. It ends when all have an answer, or after so many seconds."""
    answers = Answers()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        for request in requests:
            connection = stack.enter_context(_connect(url))
            connection.setblocking(False)
            selector.register(
                connection, selectors.EVENT_READ | selectors.EVENT_WRITE, (connection, memoryview(request))
            )
        deadline = time.monotonic() + seconds
        while selector.get_map() and (seconds_left := deadline - time.monotonic()) > 0:
            for key, events in selector.select(seconds_left):
                connection, unsent = key.data
                if events & selectors.EVENT_READ:
                    answers[_status(connection)] += 1
                    selector.unregister(connection)
                    connection.close()
                    continue
                with contextlib.suppress(OSError):  # If the server has hung up, reading will show it.
                    unsent = unsent[connection.send(unsent) :]
                wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if unsent else 0)
                selector.modify(connection, wanted, (connection, unsent))
        return answers + Answers(left=len(selector.get_map()))


def _status(connection: socket.socket) -> str:
    with contextlib.suppress(OSError):
        if found := re.match(rb"HTTP/1.1 (\d+)", connection.recv(64)):
            return found[1].decode()
    return "closed"
