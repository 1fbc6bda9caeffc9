"""What can go wrong. Each message is one line that names the cause."""

import logging
import traceback
from collections.abc import Collection

from pydantic import ValidationError

log = logging.getLogger(__name__)

MAX_FAULTS = 1000


class SettingsError(ValueError):
    """The engine cannot start with these settings."""


class RequestError(ValueError):
    """A request cannot be served as it stands."""

    def __init__(self, field: str | None, message: str, code: str | None = None) -> None:
        super().__init__(f"{field}: {message}" if field else message)
        self.field = field
        self.code = code


class ContextError(RequestError):
    """Agents match these words, and then compact their conversation."""

    def __init__(self, field: str, tokens: int, context: int) -> None:
        message = f"this model's maximum context length is {context} tokens, and the prompt has {tokens} tokens"
        super().__init__(field, f"{message}, which leaves none for a reply", "context_length_exceeded")
        self.tokens = tokens
        self.context = context


class BusyError(RuntimeError):
    """The queue is full."""


class ReplyError(RuntimeError):
    """A bug of ours ended this reply. The engine goes on."""


class StageError(RuntimeError):
    """A stage is missing, or has failed. If `permanent`, trying again cannot help.

    It had been `silent` for so many seconds when that was noticed. If it refused a window, `lanes` are those to blame.
    """

    def __init__(self, message: str, permanent: bool = False, silent: float = 0.0, lanes: Collection[int] = ()) -> None:
        super().__init__(message)
        self.permanent = permanent
        self.silent = silent
        self.lanes = lanes


class DeviceError(RuntimeError):
    """A step failed, and the stage must be loaded again."""


def first_fault(error: ValidationError) -> tuple[str, str]:
    """The path of the first bad field, and what is wrong with it."""
    if error.error_count() > MAX_FAULTS:  # Pydantic lists all or none.
        return "", f"over {MAX_FAULTS:,} fields are wrong"
    fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ")
    return ".".join(map(str, fault["loc"])), message[0].lower() + message[1:]


def log_fault(what: str, error: Exception) -> None:
    """Logs where a bug struck. The error's own message is left out, because it may quote a prompt or a reply."""
    frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    log.error("%s: %s at\n%s", what, type(error).__name__, frames)


def printable(text: str) -> str:
    """Another host's words must not drive this one's terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
