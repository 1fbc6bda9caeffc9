"""Reads a request, and does the work that comes before its submission off the event loop."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from engine.waiting import AbandonedError, turn

MAX_BODY = 32 << 20
LARGE_BODY = 64 << 10
MOST_THREADS = 1024  # Most of them only wait, and a short request must never wait for one.

Result = TypeVar("Result")


class Arrival(NamedTuple):
    data: bytes
    abandoned: threading.Event  # Set once the client has left.
    turn: contextlib.AbstractContextManager[None]  # To be held while the body is parsed, rendered and tokenised.


class Preparer:
    """Large bodies take turns. That bounds their memory and their share of the GIL, and small ones go past them."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="prepare")
        self._large_turns = threading.Semaphore(max((os.cpu_count() or 1) // 16, 1))

    async def run(self, request: Request, data: bytes, work: Callable[[Arrival], Result]) -> Result:
        abandoned = threading.Event()
        own_turn = turn(self._large_turns, abandoned) if len(data) > LARGE_BODY else contextlib.nullcontext()
        watcher = asyncio.create_task(on_disconnect(request, abandoned.set))
        try:
            return await asyncio.wrap_future(self._threads.submit(work, Arrival(data, abandoned, own_turn)))
        except AbandonedError:
            raise ClientDisconnect from None
        finally:
            watcher.cancel()
            abandoned.set()


async def on_disconnect(request: Request, action: Callable[[], None]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    action()


async def read_body(request: Request) -> bytes:
    chunks = []
    length = 0
    declared = int(request.headers.get("content-length", 0))
    async for chunk in request.stream():
        chunks.append(chunk)
        length += len(chunk)
        if max(length, declared) > MAX_BODY:
            raise HTTPException(413, f"the body is over {MAX_BODY >> 20} MiB")
    return b"".join(chunks)
