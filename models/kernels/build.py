"""Compiles the C++ kernels for this machine's processor, once, into the cache folder."""

import hashlib
import logging
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import jax
import jaxlib
from filelock import FileLock

log = logging.getLogger(__name__)

SOURCES = Path(__file__).parent / "csrc"
# Implicit fused multiply-adds would let the compiler round a loop's body and its tail differently.
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-w")
LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")


class BuildError(Exception):
    """The kernels cannot be built here."""


def native_compiler() -> list[str]:
    """The command that compiles for this processor: `$CXX`, or the first compiler on the path."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return [*command, "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    raise BuildError(f"the C++ compiler {named[0]} was not found" if named else "no C++ compiler was found")


def build(compiler: Sequence[str], cache_dir: Path) -> Path:
    """Returns the shared library, which is named by all that went into it."""
    # The predefined macros name the compiler's version and every instruction set that it will use.
    digest = hashlib.sha256(_run([*compiler, "-dM", "-E", "-x", "c++", os.devnull]).encode())
    digest.update(repr((list(compiler), FLAGS, LIBRARY_FLAGS, jaxlib.__version__)).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    library = cache_dir / "kernels" / f"{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            log.info("building the CPU kernels, once for this machine")
            partial = library.with_suffix(".partial")
            source = SOURCES / "bindings.cc"
            _run([*compiler, *FLAGS, *LIBRARY_FLAGS, f"-I{jax.ffi.include_dir()}", str(source), "-o", str(partial)])
            partial.rename(library)
    return library


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[0] if lines else f"status {done.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}")
    return done.stdout
