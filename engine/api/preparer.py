"""Reads a request, and does the work that comes before its submission off the event loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from engine import heap
from engine.api.uploads import LARGE_BODY, Uploads
from engine.errors import RequestError
from engine.waiting import AbandonedError

MOST_THREADS = 1024  # Most of them only wait, and a short request must never wait for one.

Result = TypeVar("Result")


class Arrival:
    def __init__(self, data: bytearray, large_readers: ThreadPoolExecutor) -> None:
        self._data = data
        self._large_readers = large_readers
        self._has_turn = False
        self.abandoned = threading.Event()  # Set once the client has left.

    def read(self, work: Callable[[bytearray], Result]) -> Result:
        """`work` parses, renders and tokenises the body. A large one waits its turn, and its memory is then freed."""
        return self.in_turn(len(self._data), lambda: work(self._data))

    def in_turn(self, size: int, work: Callable[[], Result]) -> Result:
        """For work on so many bytes. A small body may refer to many more, so `read`'s own work may call this too."""
        if size <= LARGE_BODY or self._has_turn:
            return work()
        self._has_turn = True
        return self._large_readers.submit(self._work_on_large, work).result()

    def _work_on_large(self, work: Callable[[], Result]) -> Result:
        try:
            if self.abandoned.is_set():
                raise AbandonedError
            return work()
        except RequestError as error:  # Its traceback would keep all that was parsed until a full garbage collection.
            error.__context__ = None
            raise error.with_traceback(None) from None
        finally:
            self._data.clear()
            heap.trim()


class Preparer:
    """Large bodies take turns. That bounds their memory and their share of the GIL, and small ones go past them."""

    def __init__(self) -> None:
        self._uploads = Uploads()
        self._threads = ThreadPoolExecutor(MOST_THREADS, thread_name_prefix="prepare")
        self._large_readers = ThreadPoolExecutor(max((os.cpu_count() or 1) // 16, 1), thread_name_prefix="read")

    async def run(self, request: Request, work: Callable[[Arrival], Result]) -> Result:
        async with self._uploads.body(request) as data:
            return await self._run(request, Arrival(data, self._large_readers), work)

    async def _run(self, request: Request, arrival: Arrival, work: Callable[[Arrival], Result]) -> Result:
        watcher = asyncio.create_task(on_disconnect(request, arrival.abandoned.set))
        try:
            return await asyncio.wrap_future(self._threads.submit(work, arrival))
        except AbandonedError:
            raise ClientDisconnect from None
        finally:
            watcher.cancel()
            arrival.abandoned.set()


async def on_disconnect(request: Request, action: Callable[[], None]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    action()
