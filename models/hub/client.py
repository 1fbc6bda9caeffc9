"""Requests to Hugging Face. A download of hours meets dropped connections and outages, and outlasts both."""

import contextlib
import contextvars
import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm

from models.checkpoint.fetching import CountedOnce
from models.checkpoint.files import Advance, unreported
from models.errors import DownloadError
from models.hub.errors import StrangerError, cause_of, explained, is_passing, requesting, session
from models.hub.hash import Published

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 30 * 60  # With no byte for this long, a download ends.
FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 30
NOTICE_SECONDS = 60  # Between warnings, and between requests that are not worth waiting for, during an outage.
COMMIT = re.compile("[0-9a-f]{40}")
# hf_xet raises exactly these, once its own few retries are spent. httpx has classes of its own.
XET_ERRORS = (RuntimeError, ConnectionError, TimeoutError)
Result = TypeVar("Result")


class HubClient:
    """For one repository. Any thread may use it."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self._waits = contextvars.ContextVar("waits", default=True)
        self._xet_failed = False
        self._lock = threading.Lock()
        self._next_warning = 0.0
        self._next_hasty_request = 0.0

    def origin(self, name: str) -> str:
        return f"{self.repo}/{name}".rstrip("/")

    @contextlib.contextmanager
    def without_waiting(self) -> Iterator[None]:
        """For this thread, and for the tasks that it gives to `in_parallel`."""
        before = self._waits.set(False)
        try:
            yield
        finally:
            self._waits.reset(before)

    def describe(self, revision: str | None) -> hub.ModelInfo:
        """Asks once only: a machine with no network should hear so at once."""
        try:
            with requesting():
                info = hub.model_info(self.repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (KeyError, TypeError):  # It is JSON, and describes no model.
            raise StrangerError from None
        if not COMMIT.fullmatch(info.sha or ""):
            raise StrangerError
        return info

    def names(self, revision: str | None, commit: str) -> list[str]:
        """Of a commit that `revision` has stood for."""

        def attempt() -> list[str]:
            current = self.describe(revision)
            if current.sha == commit and current.siblings:  # Some mirrors list a branch's files, but not a commit's.
                return [file.rfilename for file in current.siblings]
            return hub.list_repo_files(self.repo, revision=commit)

        return self._retried("", attempt, unreported)

    def published(self, name: str, commit: str) -> Published | None:
        def attempt() -> Published | None:
            url = hub.hf_hub_url(self.repo, name, revision=commit)
            metadata = hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            if not metadata.commit_hash:
                raise StrangerError
            return Published.of(metadata.etag, metadata.size)

        return self._retried(name, attempt, unreported)

    def download(self, name: str, commit: str, advance: Advance, *, force: bool) -> Path | None:
        """A whole file, into the Hugging Face cache. None once Xet has failed: byte ranges take another road."""
        counted = CountedOnce(advance)
        received = 0

        def count(size: int) -> None:
            nonlocal received
            received += size
            counted(size)

        def attempt() -> Path | None:
            counted.restart()
            bar = _bar_for(count)
            try:
                return Path(hub.hf_hub_download(self.repo, name, revision=commit, force_download=force, tqdm_class=bar))
            except (ValueError, errors.LocalEntryNotFoundError) as error:  # These wrap the failure of a request.
                raise error.__cause__ or error from None
            except XET_ERRORS as error:
                if type(error) not in XET_ERRORS:
                    raise
                self._xet_failed = True
                log.warning(
                    "downloading %s through Xet: %s; going on by byte ranges", self.origin(name), cause_of(error)
                )
                return None

        return None if self._xet_failed else self._retried(name, attempt, advance, lambda: received)

    def read(
        self, name: str, commit: str, wanted: range, advance: Advance = unreported
    ) -> Generator[bytes, None, None]:
        """Some of a file's bytes, or fewer if the file ends. A new connection goes on from the last one's last byte."""
        self._spare_a_hasty_request(name)
        start = wanted.start
        end = wanted.stop
        pauses = _pauses()
        with self.explained(name):
            while start < end:
                first = start
                try:
                    with requesting(), self._request(name, commit, range(start, end)) as (chunks, file_size):
                        end = min(end, file_size)
                        for chunk in chunks:
                            chunk = chunk[: end - start]
                            advance(len(chunk))
                            start += len(chunk)
                            yield chunk
                            if start >= end:
                                next(chunks, None)  # A response that is read to its end leaves its connection open.
                                return
                    if start < end:
                        raise EOFError("the response ended early")
                except Exception as error:
                    if not is_passing(error):
                        raise
                    if start > first:
                        pauses = _pauses()
                    else:
                        self._pause(name, error, next(pauses, None), advance)

    def explained(self, name: str) -> AbstractContextManager[None]:
        return explained(self.repo, self.origin(name))

    @contextlib.contextmanager
    def _request(self, name: str, commit: str, wanted: range) -> Iterator[tuple[Iterator[bytes], int]]:
        """The response's body, and the size of the file, or a bound on it."""
        url = hub.hf_hub_url(self.repo, name, revision=commit)
        headers = build_hf_headers()
        headers["Range"] = f"bytes={wanted.start}-{wanted.stop - 1}"
        headers["Accept-Encoding"] = "identity"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                yield iter(()), wanted.start
                return
            hf_raise_for_status(response)
            served = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if response.status_code != HTTPStatus.PARTIAL_CONTENT or not served or int(served[1]) != wanted.start:
                if "html" in response.headers.get("Content-Type", ""):
                    raise StrangerError
                raise DownloadError(
                    f"{self.origin(name)}: the server, or a proxy before it, does not serve byte ranges"
                )
            yield response.iter_bytes(), wanted.stop if served[2] == "*" else int(served[2])

    def _retried(
        self, name: str, attempt: Callable[[], Result], advance: Advance, received: Callable[[], int] = lambda: 0
    ) -> Result:
        """`received` counts the bytes of all attempts. An outage lasts from the last of them."""
        self._spare_a_hasty_request(name)
        pauses = _pauses()
        with self.explained(name):
            while True:
                before = received()
                try:
                    with requesting():
                        return attempt()
                except Exception as error:
                    if not is_passing(error):
                        raise
                    if received() > before:
                        pauses = _pauses()
                    self._pause(name, error, next(pauses, None), advance)

    def _spare_a_hasty_request(self, name: str) -> None:
        if not self._waits.get() and time.monotonic() < self._next_hasty_request:
            raise DownloadError(f"cannot download {self.origin(name)}: Hugging Face does not answer")

    def _pause(self, name: str, error: Exception, seconds: int | None, advance: Advance) -> None:
        """With no `seconds`, or `without_waiting`, gives up."""
        now = time.monotonic()
        if seconds is None or not self._waits.get():
            self._next_hasty_request = now + NOTICE_SECONDS
            raise error
        with self._lock:
            if now >= self._next_warning:
                self._next_warning = now + NOTICE_SECONDS
                message = "downloading %s: %s; trying again for up to %d minutes"
                log.warning(message, self.origin(name), cause_of(error), OUTAGE_SECONDS // 60)
        for _ in range(seconds):
            advance(0)  # It raises if the download has been abandoned.
            time.sleep(1)


def _bar_for(advance: Advance) -> type[tqdm]:
    """A progress bar that draws nothing, for one attempt at one file."""
    caller = threading.current_thread()

    class Bar(tqdm):
        """Xet counts the bytes that it has received apart from those that it has written, which may lag far behind."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})
            self._written = 0
            self._received = 0
            self._reported = 0

        def update(self, n: float | None = 1) -> None:
            self._written += int(n or 0)
            self._report()

        def update_transfer(self, n: int) -> None:
            self._received += n
            self._report()

        def set_transfer_postfix_str(self, *args: Any, **kwargs: Any) -> None:
            """Xet calls it on any bar that has `update_transfer`."""

        def _report(self) -> None:
            done = max(self._written, min(self._received, self.total or 0), self._reported)
            new = done - self._reported
            self._reported = done
            try:
                advance(new)
            except Exception:
                if threading.current_thread() is caller:  # Xet's thread would only print it, and go on.
                    raise

    return Bar


def _pauses() -> Iterator[int]:
    """Seconds to wait before each new attempt, until an outage has gone on too long. It starts with the first."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    seconds = FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        yield seconds
        seconds = min(2 * seconds, LONGEST_PAUSE_SECONDS)
