"""Compiles kernels once, into the cache folder."""

import atexit
import contextlib
import errno
import functools
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jaxlib

from models.checkpoint import checksums
from models.checkpoint.files import read_chunks
from models.kernels.build_lock import FOLDER, build_lock
from models.kernels.compilers import BuildError, name_of

log = logging.getLogger(__name__)

# Implicit fused multiply-adds would let the compiler round a loop's body and its tail differently.
FLAGS = ("-std=c++17", "-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-w")
LIBRARY_FLAGS = ("-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG")
LEAST_ROOM = 1 << 20  # Free bytes in the cache. With fewer, a build for it would only have to be repeated.
REPORT_SECONDS = 10.0
SHARED_HEADERS = Path(__file__).parent / "csrc"


def build_for_host(
    compiler: Sequence[str], source: Path, cache_dir: Path, *, what: str, flags: Sequence[str] = (), ahead: bool = False
) -> Path:
    # The predefined macros name the compiler's version and every instruction set that it will use.
    macros = run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])
    command = [*compiler, *FLAGS, *LIBRARY_FLAGS, *flags]
    return build(command, source, cache_dir, what=what, toolchain=macros, ahead=ahead)


def build(
    command: Sequence[str], source: Path, cache_dir: Path, *, what: str, toolchain: str, ahead: bool = False
) -> Path:
    """Returns the shared library, which is named by all that went into it, the files beside `source` included.

    A build `ahead` of need only fills a gap in the cache. It leaves all mending and warning to the one that follows.
    """
    digest = hashlib.sha256(repr((toolchain, list(command), jaxlib.__version__)).encode())
    for file in source, *sorted(source.parent.rglob("*")), *sorted(SHARED_HEADERS.iterdir()):
        if file.is_file():
            digest.update(file.read_bytes())
    name = f"{digest.hexdigest()[:16]}.so"
    command = [*command, f"-I{jax.ffi.include_dir()}", str(source)]
    library = cache_dir / FOLDER / name
    if ahead:
        return library if library.exists() else _keep(library, command, what, logging.DEBUG)
    try:
        return _keep(library, command, what, logging.INFO)
    except OSError as error:
        obstacle = f"--cache-dir {cache_dir} cannot hold {what}: {error.strerror}"
    try:
        _check_executable(Path(tempfile.gettempdir()))
        log.warning("%s; building them in a temporary folder, as each start will", obstacle)
        with _reporting(what, logging.INFO):
            return _build_for_this_process(name, tuple(command))
    except OSError as error:
        raise BuildError(f"{obstacle}, and nor can the temporary folder: {error.strerror}") from None


def _keep(library: Path, command: Sequence[str], what: str, level: int) -> Path:
    """Builds it unless it is there. A folder that already has it need not be writable."""
    library.parent.mkdir(parents=True, exist_ok=True)
    _check_executable(library.parent)
    if checksums.is_intact(library):
        return library
    with _reporting(what, level), build_lock(library):
        if checksums.is_intact(library):
            return library
        if library.exists():  # Loading a damaged library can end the process, so one with no checksum goes too.
            log.warning("%s fails its checksum; building %s again", library, what)
        else:
            log.log(level, "building %s with %s, once for this machine", what, Path(name_of(command)).name)
        for stale in library, *library.parent.glob(f"{library.stem}.*.checked"):
            stale.unlink(missing_ok=True)
        if shutil.disk_usage(library.parent).free < LEAST_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # The compiler writes elsewhere, so that a fault of the cache is our OSError and not a failure of the linker's.
        with tempfile.TemporaryDirectory(prefix="farstage-") as folder:
            checksums.write_checked(library, read_chunks(_compile(command, Path(folder, library.name))))
    return library


@contextlib.contextmanager
def _reporting(what: str, level: int) -> Iterator[None]:
    """A compiler cannot say how far it has come, so this shows only that it is still at work."""
    start, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(REPORT_SECONDS):
            log.log(level, "still building %s, after %.0f s", what, time.monotonic() - start)

    threading.Thread(target=report, name="build report", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@functools.cache
def _build_for_this_process(name: str, command: tuple[str, ...]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="farstage-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return _compile(command, folder / name)


def _compile(command: Sequence[str], library: Path) -> Path:
    run([*command, "-o", str(library)])
    return library


def _check_executable(folder: Path) -> None:
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise OSError(errno.EPERM, "it is mounted noexec")


def run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise BuildError(f"{name_of(command)} cannot be run: {error.strerror}") from None
    if done.returncode:
        if os.strerror(errno.ENOSPC) in done.stderr:
            raise BuildError(f"{name_of(command)} failed: the disk of {tempfile.gettempdir()} is full")
        lines = done.stderr.splitlines()
        cause = next((line for line in lines if "error" in line), lines[0] if lines else f"status {done.returncode}")
        raise BuildError(f"{name_of(command)} failed: {cause}")
    return done.stdout
