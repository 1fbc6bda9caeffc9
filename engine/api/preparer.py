"""Reads a request, and does the work that comes before its submission off the event loop."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request
from starlette.requests import ClientDisconnect

from engine import heap
from engine.api.uploads import LARGE_BODY, Uploads
from engine.errors import RequestError

SMALL_AT_ONCE = 8  # A thread for every small body would stall the event loop, which waits for each to start.
# After each large body. While one is parsed, every system call of the event loop's waits a whole turn for the GIL.
REST_SECONDS = 0.01

Result = TypeVar("Result")
Work = Callable[["BodyArrival"], Result]  # Parses, renders and tokenises a body.


class BodyArrival:
    def __init__(self, data: bytearray) -> None:
        self.data = data
        self.is_large = len(data) > LARGE_BODY

    def refers_to(self, size: int) -> None:
        """A small body may stand for many more bytes. Its work then ends here, and begins again among the large."""
        if size > LARGE_BODY and not self.is_large:
            self.is_large = True
            raise _GrownError


class _GrownError(Exception):
    pass


class Preparer:
    """Large bodies take turns. That bounds their memory and their share of the GIL, and small ones go past them."""

    def __init__(self) -> None:
        self._small = ThreadPoolExecutor(SMALL_AT_ONCE, thread_name_prefix="prepare")
        self._large = ThreadPoolExecutor(max((os.cpu_count() or 1) // 16, 1), thread_name_prefix="read")
        self._uploads = Uploads(on_given_up=lambda: self._large.submit(heap.trim))

    async def run(self, request: Request, work: Work[Result]) -> Result:
        async with self._uploads.body(request) as data:
            arrival = BodyArrival(data)
            if not arrival.is_large:
                with contextlib.suppress(_GrownError):
                    return await asyncio.wrap_future(self._small.submit(work, arrival))
            result = self._large.submit(_work_on_large, work, arrival)
            self._large.submit(time.sleep, REST_SECONDS)
            await until_done(request, [result], on_leaving=result.cancel)
            return result.result()


def _work_on_large(work: Work[Result], arrival: BodyArrival) -> Result:
    try:
        return work(arrival)
    except RequestError as error:  # Its traceback would keep all that was parsed until a full garbage collection.
        error.__context__ = None
        raise error.with_traceback(None) from None
    finally:
        arrival.data.clear()
        heap.trim()


async def until_done(request: Request, futures: Iterable[Future[Result]], on_leaving: Callable[[], object]) -> None:
    """If the client leaves first, `on_leaving` must cancel the futures or soon end them."""
    watcher = asyncio.create_task(on_disconnect(request, on_leaving))
    try:
        await asyncio.gather(*map(asyncio.wrap_future, futures), return_exceptions=True)
        if watcher.done():
            raise ClientDisconnect
    finally:
        watcher.cancel()


async def on_disconnect(request: Request, action: Callable[[], object]) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    action()
