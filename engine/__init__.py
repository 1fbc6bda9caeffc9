"""Farstage serves a model whose layers are split over hosts, and guesses ahead so that one trip commits many tokens."""

from typing import TYPE_CHECKING

from engine.config.sampling import Sampling
from engine.config.speculation import Speculation
from engine.errors import BusyError, ReplyError, RequestError, SettingsError, StageError
from models.errors import ModelError

if TYPE_CHECKING:
    from engine.core.llm import Engine

__version__ = "0.3.0"
__all__ = [
    "BusyError",
    "Engine",
    "ModelError",
    "ReplyError",
    "RequestError",
    "Sampling",
    "SettingsError",
    "Speculation",
    "StageError",
]


def __getattr__(name: str) -> object:
    """`Engine` brings in JAX, which `--help` should not wait for."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from engine.core.llm import Engine

    return Engine
