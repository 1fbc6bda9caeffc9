"""Compiles kernels once, into the cache folder."""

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

from models.checkpoint import checksums
from models.kernels.build_lock import FOLDER, build_lock

log = logging.getLogger(__name__)

# Implicit fused multiply-adds would let the compiler round a loop's body and its tail differently.
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-w")
LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")
SHARED_HEADERS = Path(__file__).parent / "csrc"


class BuildError(Exception):
    """The kernels cannot be built or used here."""


def native_compiler() -> list[str]:
    """The command that compiles for this processor: `$CXX`, or the first compiler on the path."""
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return [*command, "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    raise BuildError(f"the C++ compiler {named[0]} was not found" if named else "no C++ compiler was found")


def build_for_host(
    compiler: Sequence[str], source: Path, cache_dir: Path, *, what: str, flags: Sequence[str] = ()
) -> Path:
    # The predefined macros name the compiler's version and every instruction set that it will use.
    macros = run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    return build([*compiler, *FLAGS, *LIBRARY_FLAGS, *flags], source, cache_dir, what=what, toolchain=macros)


def build(command: Sequence[str], source: Path, cache_dir: Path, *, what: str, toolchain: str) -> Path:
    """Returns the shared library, which is named by all that went into it, the files beside `source` included."""
    digest = hashlib.sha256(repr((toolchain, list(command), jaxlib.__version__)).encode())
    for file in source, *sorted(source.parent.rglob("*")), *sorted(SHARED_HEADERS.iterdir()):
        if file.is_file():
            digest.update(file.read_bytes())
    library = cache_dir / FOLDER / f"{digest.hexdigest()[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    if os.statvfs(library.parent).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise BuildError(f"{cache_dir} is mounted noexec, so {what} cannot load from it; give another --cache-dir")
    with build_lock(library):
        if checksums.is_intact(library):
            return library
        if library.exists():  # Loading a damaged library can end the process, so one with no checksum goes too.
            log.warning("%s fails its checksum; building %s again", library, what)
        else:
            log.info("building %s, once for this machine", what)
        for stale in library, *library.parent.glob(f"{library.stem}.*.checked"):
            stale.unlink(missing_ok=True)
        partial = library.with_suffix(".partial")
        run([*command, f"-I{jax.ffi.include_dir()}", str(source), "-o", str(partial)])
        checksums.record(library, checksums.checksum_of(partial))
        partial.rename(library)
    return library


def run(command: Sequence[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[0] if lines else f"status {done.returncode}")
        raise BuildError(f"{command[0]} failed: {cause}")
    return done.stdout
