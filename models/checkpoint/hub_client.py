"""Requests to Hugging Face. A download of hours meets dropped connections and outages, and outlasts both."""

import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Generator, Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, httpx, tqdm

from models.checkpoint.files import Advance, unreported
from models.errors import ModelError

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 30 * 60  # With no byte for this long, a download ends.
FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 30
NOTICE_SECONDS = 60  # Between warnings, and between requests that are not worth waiting for, during an outage.
PASSING_STATUSES = (408, 429)  # And every 5xx.
Result = TypeVar("Result")


class HubClient:
    """For one repository. Any thread may use it."""

    def __init__(self, repo: str) -> None:
        self.repo = repo
        self._waits = True
        self._lock = threading.Lock()
        self._next_warning = 0.0
        self._next_hasty_request = 0.0

    def origin(self, name: str) -> str:
        return f"{self.repo}/{name}".rstrip("/")

    @contextlib.contextmanager
    def without_waiting(self) -> Iterator[None]:
        self._waits = False
        try:
            yield
        finally:
            self._waits = True

    def describe(self, revision: str | None) -> hub.ModelInfo:
        """Asks once only: a machine with no network should hear so at once."""
        return hub.model_info(self.repo, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)

    def names(self, revision: str | None, commit: str) -> list[str]:
        """Of a commit that `revision` has stood for."""

        def attempt() -> list[str]:
            current = self.describe(revision)
            if current.sha == commit and current.siblings:  # Some mirrors list a branch's files, but not a commit's.
                return [file.rfilename for file in current.siblings]
            return hub.list_repo_files(self.repo, revision=commit)

        return self._retried("", attempt, unreported)

    def download(self, name: str, commit: str, advance: Advance, *, force: bool) -> Path:
        """A whole file, into the Hugging Face cache."""

        received = 0

        class Reporter(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": True})

            def update(self, n: float | None = 1) -> None:
                nonlocal received
                received += int(n or 0)
                advance(int(n or 0))

        def attempt() -> str:
            try:
                return hub.hf_hub_download(self.repo, name, revision=commit, force_download=force, tqdm_class=Reporter)
            except (ValueError, errors.LocalEntryNotFoundError) as error:  # These wrap the failure of a request.
                raise error.__cause__ or error from None

        return Path(self._retried(name, attempt, advance, lambda: received))

    def read(
        self, name: str, commit: str, wanted: range, advance: Advance = unreported, *, waits: bool = True
    ) -> Generator[bytes, None, None]:
        """Some of a file's bytes, or fewer if the file ends. A new connection goes on from the last one's last byte."""
        waits = waits and self._waits
        if not waits and time.monotonic() < self._next_hasty_request:
            raise ModelError(f"cannot download {self.origin(name)}: Hugging Face does not answer")
        start = wanted.start
        end = wanted.stop
        pauses = _pauses()
        with self.explained(name):
            while start < end:
                first = start
                try:
                    with self._request(name, commit, range(start, end)) as (chunks, file_size):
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
                        self._pause(name, error, next(pauses, None) if waits else None, advance)

    @contextlib.contextmanager
    def explained(self, name: str) -> Iterator[None]:
        try:
            yield
        except errors.GatedRepoError:
            raise ModelError(f"{self.repo} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise ModelError(f"{self.repo} is neither a folder nor a model on Hugging Face") from None
        except errors.RevisionNotFoundError:
            raise ModelError(f"{self.repo} has no such revision") from None
        except (OSError, EOFError, httpx.HTTPError) as error:
            raise ModelError(f"cannot download {self.origin(name)}: {_cause(error)}") from None

    @contextlib.contextmanager
    def _request(self, name: str, commit: str, wanted: range) -> Iterator[tuple[Iterator[bytes], int]]:
        """The response's body, and the size of the file, or a bound on it."""
        url = hub.hf_hub_url(self.repo, name, revision=commit)
        headers = build_hf_headers()
        headers["Range"] = f"bytes={wanted.start}-{wanted.stop - 1}"
        headers["Accept-Encoding"] = "identity"
        timeout = hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as response:
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                yield iter(()), wanted.start
                return
            hf_raise_for_status(response)
            served = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", response.headers.get("Content-Range", ""))
            if response.status_code != HTTPStatus.PARTIAL_CONTENT or not served or int(served[1]) != wanted.start:
                raise ModelError(f"{self.origin(name)}: the server does not serve byte ranges")
            yield response.iter_bytes(), wanted.stop if served[2] == "*" else int(served[2])

    def _retried(
        self, name: str, attempt: Callable[[], Result], advance: Advance, received: Callable[[], int] = lambda: 0
    ) -> Result:
        """`received` counts the bytes of all attempts. An outage lasts from the last of them."""
        pauses = _pauses()
        with self.explained(name):
            while True:
                before = received()
                try:
                    return attempt()
                except Exception as error:
                    if not is_passing(error):
                        raise
                    if received() > before:
                        pauses = _pauses()
                    self._pause(name, error, next(pauses, None) if self._waits else None, advance)

    def _pause(self, name: str, error: Exception, seconds: int | None, advance: Advance) -> None:
        """With no `seconds`, gives up."""
        now = time.monotonic()
        if seconds is None:
            self._next_hasty_request = now + NOTICE_SECONDS
            raise error
        with self._lock:
            if now >= self._next_warning:
                self._next_warning = now + NOTICE_SECONDS
                message = "downloading %s: %s; trying again for up to %d minutes"
                log.warning(message, self.origin(name), _cause(error), OUTAGE_SECONDS // 60)
        for _ in range(seconds):
            advance(0)  # It raises if the download has been abandoned.
            time.sleep(1)


def is_passing(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in PASSING_STATUSES or error.response.is_server_error
    return isinstance(error, httpx.TransportError | ConnectionError | TimeoutError | EOFError)


def _pauses() -> Iterator[int]:
    """Seconds to wait before each new attempt, until an outage has gone on too long. It starts with the first."""
    deadline = time.monotonic() + OUTAGE_SECONDS
    seconds = FIRST_PAUSE_SECONDS
    while time.monotonic() < deadline:
        yield seconds
        seconds = min(2 * seconds, LONGEST_PAUSE_SECONDS)


def _cause(error: Exception) -> str:
    return next((line for line in str(error).splitlines() if line), type(error).__name__)
