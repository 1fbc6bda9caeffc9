"""The flags that the commands share, and how a command reports a failure: in one line."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar, get_args

from pydantic.fields import FieldInfo

from engine.config.settings import EndpointSettings, Flags, JobSettings, Settings, flag
from engine.config.speculation import Speculation
from engine.errors import RequestError, SettingsError, StageError
from models.errors import ModelError

Item = TypeVar("Item")
Group = TypeVar("Group", bound=Flags)

FIELDS = Settings.model_fields | EndpointSettings.model_fields | JobSettings.model_fields | Speculation.model_fields
THIS_HOST = "device", "memory_gib", "cpu_experts", "kv_disk_gib", "threads"


class Parser(argparse.ArgumentParser):
    """A flag that is not given is absent from the result, so that defaults live in one place."""

    def __init__(self, module: str, description: str | None, usage: str | None = None) -> None:
        super().__init__(
            f"python -m {module}", usage, description, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        self.settings: set[str] = set()  # The fields whose flags it has.

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}\n")


def list_of(kind: Callable[[str], Item]) -> Callable[[str], tuple[Item, ...]]:
    def parse(text: str) -> tuple[Item, ...]:
        return tuple(kind(item.strip()) for item in text.split(","))

    parse.__name__ = f"comma-separated {kind.__name__}"
    return parse


def path(text: str) -> Path:
    return Path(text).expanduser()


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def layers_or_auto(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number of layers nor auto")
    return text if text == "auto" else int(text)


def add_fields(parser: Parser, title: str, *names: str) -> None:
    """A group with the flags of these settings. One that the parser already has stays where it is."""
    group = parser.add_argument_group(title)
    for name in names:
        if name not in parser.settings:
            parser.settings.add(name)
            group.add_argument(flag(name), dest=name, **_argument(name, FIELDS[name]))


def _argument(name: str, field: FieldInfo) -> dict[str, Any]:
    """The keywords of `add_argument`."""
    text = str(field.description)
    if field.default not in (None, (), False):
        text += f" (default: {field.default:g})" if isinstance(field.default, float) else f" (default: {field.default})"
    kinds = list(_kinds(field.annotation))
    if bool in kinds:
        return {"action": "store_true", "help": text}
    if name == "cpu_experts":
        return {"type": layers_or_auto, "metavar": field.title, "help": text}
    if choices := [kind for kind in kinds if isinstance(kind, str)]:
        return {"choices": choices, "help": text}
    item: Callable[[str], Any] = int if int in kinds else float if float in kinds else str
    if ... not in kinds:
        return {"type": item, "metavar": field.title, "help": text}
    if str(field.title).endswith("…"):
        return {"type": list_of(item), "metavar": field.title, "help": text}
    return {"action": "append", "metavar": field.title, "help": text}


def _kinds(annotation: Any) -> Iterator[Any]:
    """The plain types and literal values in an annotation, with `...` if it is a tuple."""
    if not get_args(annotation):
        yield annotation
    for argument in get_args(annotation):
        yield from _kinds(argument)


def add_model_flags(parser: Parser) -> None:
    add_fields(parser, "model", "model", "revision", "cache_dir")


def add_host_flags(parser: Parser) -> None:
    add_model_flags(parser)
    add_fields(parser, "this host", *THIS_HOST)


def add_pipeline_flags(parser: Parser) -> None:
    links = "link_rtt_ms", "link_jitter_ms", "link_mbps", "link_row_width"
    split = "split", "typical_context", "typical_reply", "typical_concurrency", "tensor_parallel"
    add_fields(parser, "stages", "peers", "spares", "local_stages", *links, *split, "stage_timeout")
    add_number_flags(parser)


def add_number_flags(parser: Parser) -> None:
    types = "dtype", "quantize", "kv_dtype", "wire_dtype", "residual_dtype"
    add_fields(parser, "numbers and capacity", *types, "max_context", "max_batch", "kv_cache_gib")


def read(kind: type[Group], given: dict[str, Any]) -> Group:
    return kind.parse(**{name: given[name] for name in kind.model_fields if name in given})


def read_settings(given: dict[str, Any]) -> Settings:
    speculation = {name: given[name] for name in Speculation.model_fields if name in given}
    return read(Settings, given | {"speculation": speculation})


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Sets up the log, and turns what a user can cause into one line and an exit status."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(message)s"))
    for package in "engine", "models", "transport", "bench", "__main__":
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    except (SettingsError, ModelError, StageError, RequestError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {place}{error.strerror or error}")
    except KeyboardInterrupt:
        sys.exit(130)
