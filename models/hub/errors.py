"""What a failed request to Hugging Face means: whether it may pass, and how to say it in one line."""

import contextlib
import json
from collections.abc import Iterator
from urllib.request import getproxies

from huggingface_hub import errors
from huggingface_hub.utils import get_session, httpx

from models.errors import DownloadError

PASSING_STATUSES = (408, 429)  # And every 5xx but the next.
SIGN_IN_STATUS = 511  # A captive portal's.
REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)  # Final answers.
PROXY_VARIABLES = "ALL_PROXY, HTTPS_PROXY or HTTP_PROXY"
NOT_THE_HUB = "something else answers in Hugging Face's place, such as a network's sign-in page or a proxy"


class StrangerError(OSError):
    """The answer is not one that Hugging Face would give."""

    def __init__(self) -> None:
        super().__init__(NOT_THE_HUB)


def session() -> httpx.Client:
    """The client that `huggingface_hub` shares. Making it is what reads the proxy variables."""
    try:
        return get_session()
    except (ImportError, ValueError, httpx.InvalidURL) as error:
        raise OSError(f"the proxy in {PROXY_VARIABLES} cannot be used: {cause_of(error)}") from None


@contextlib.contextmanager
def requesting() -> Iterator[None]:
    """Around each request. It sorts out the failures that the libraries report as faults of the program."""
    session()
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError, errors.FileMetadataError, httpx.TooManyRedirects):
        raise StrangerError from None


@contextlib.contextmanager
def explained(repo: str, origin: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise DownloadError(f"{repo} is gated: accept its terms on Hugging Face, and set HF_TOKEN") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise DownloadError(f"{repo} is neither a folder nor a model on Hugging Face") from None
    except errors.RevisionNotFoundError:
        raise DownloadError(f"{repo} has no such revision") from None
    except (OSError, EOFError, httpx.HTTPError) as error:
        raise DownloadError(f"cannot download {origin}: {cause_of(error)}") from None


def is_unanswered(error: Exception) -> bool:
    """Whether a request failed without Hugging Face's having refused it, so that what is cached may stand in."""
    return isinstance(error, OSError | EOFError | httpx.HTTPError) and not isinstance(error, REFUSALS)


def is_passing(error: Exception) -> bool:
    """Whether the same request may succeed later."""
    if isinstance(error, errors.OfflineModeIsEnabled):
        return False
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        return status in PASSING_STATUSES or (error.response.is_server_error and status != SIGN_IN_STATUS)
    return isinstance(error, httpx.TransportError | ConnectionError | TimeoutError | EOFError)


def cause_of(error: Exception) -> str:
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == SIGN_IN_STATUS:
        return NOT_THE_HUB
    cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
    if isinstance(error, httpx.TransportError) and getproxies().keys() & {"all", "http", "https"}:
        return f"{cause} ({PROXY_VARIABLES} names a proxy)"
    return cause
