"""Builds `csrc/`, once, as the CPU kernels are built."""

import contextlib
import functools
import logging
import threading
from pathlib import Path

from engine.speculation.library import SpeculationLibrary
from models.kernels.build import build_for_host
from models.kernels.compilers import BuildError, native_compiler

log = logging.getLogger(__name__)

BINDINGS = Path(__file__).parent / "csrc" / "bindings.cc"


def speculation_library(cache_dir: Path) -> SpeculationLibrary | None:
    """Or None, with a warning."""
    try:
        return _open(_build(cache_dir))
    except (BuildError, OSError) as error:
        log.warning("%s; no tokens will be guessed, so each takes a whole trip", error)
        return None


def build_ahead(cache_dir: Path) -> None:
    """In the background, beside the kernels. `speculation_library` waits for it, and reports what went wrong."""

    def build() -> None:
        with contextlib.suppress(BuildError, OSError):
            _build(cache_dir, ahead=True)

    threading.Thread(target=build, name="draft trees", daemon=True).start()


def _build(cache_dir: Path, ahead: bool = False) -> Path:
    return build_for_host(native_compiler(), BINDINGS, cache_dir, what="the draft trees", flags=["-O2"], ahead=ahead)


_open = functools.cache(SpeculationLibrary)
