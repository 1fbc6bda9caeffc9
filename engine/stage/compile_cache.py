"""Keeps compiled programs in the cache folder, each behind its SHA-256.

JAX's own store never replaces a damaged entry, and with Zstandard it would hand one to XLA unchecked.
"""

import hashlib
import logging
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache

from models.checkpoint.files import replacing

log = logging.getLogger(__name__)

SUFFIX = ".v1"
DIGEST_SIZE = hashlib.sha256().digest_size


class CompileCache:
    """Has what JAX asks of a `CacheInterface`."""

    def __init__(self, folder: Path) -> None:
        self._path = folder
        self._warned = False

    def get(self, key: str) -> bytes | None:
        path = self._path / f"{key}{SUFFIX}"
        try:
            data = path.read_bytes()
        except FileNotFoundError:
            return None
        except OSError:  # A bad sector, for one.
            data = b""
        program = data[DIGEST_SIZE:]
        if hashlib.sha256(program).digest() != data[:DIGEST_SIZE]:
            log.warning("%s is damaged; compiling it again", path)
            return None
        return program

    def put(self, key: str, value: bytes) -> None:
        try:
            with replacing(self._path / f"{key}{SUFFIX}") as write:
                write(hashlib.sha256(value).digest())
                write(value)
        except OSError as error:
            if not self._warned:
                self._warned = True
                log.warning("cannot write to %s: %s; each start will compile again", self._path, error.strerror)


def use_compile_cache(folder: Path) -> None:
    """A program that uses `Engine` may have a cache of its own, which it keeps."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    open_any_other = compilation_cache.get_file_cache

    def open_cache(path: str) -> Any:
        return (CompileCache(folder), path) if path == str(folder) else open_any_other(path)

    compilation_cache.get_file_cache = open_cache  # JAX has no public way to choose the store.
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # XLA would keep a card's tuning results in the same folder, unchecked. The programs already embody them.
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
