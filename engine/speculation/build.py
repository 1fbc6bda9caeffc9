"""Builds `csrc/`, once, as the CPU kernels are built."""

import functools
import logging
from pathlib import Path

from engine.speculation.library import SpeculationLibrary
from models.kernels.build import BuildError, advice_for, build_for_host, native_compiler

log = logging.getLogger(__name__)

BINDINGS = Path(__file__).parent / "csrc" / "bindings.cc"


def speculation_library(cache_dir: Path) -> SpeculationLibrary | None:
    """Or None, with a warning."""
    try:
        return _open(build_for_host(native_compiler(), BINDINGS, cache_dir, what="the draft trees", flags=["-O2"]))
    except (BuildError, OSError) as error:
        log.warning("%s; no tokens will be guessed, so each takes a whole trip%s", error, advice_for(error))
        return None


_open = functools.cache(SpeculationLibrary)
