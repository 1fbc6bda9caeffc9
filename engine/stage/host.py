"""What one host brings to its stage: its copy of the model, its device and its kernels."""

import contextlib
import secrets
from contextlib import AbstractContextManager

import jax

from engine.errors import SettingsError
from engine.settings import HostSettings
from engine.stage.cores import Turns, usable_cores, usable_memory
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import Head, find_head
from models.kernels.library import Library, native_library


class Host:
    def __init__(self, settings: HostSettings, mtp_head: str | None) -> None:
        self.settings, cache_dir = settings, settings.cache_dir.expanduser()
        try:
            (cache_dir / "compiled").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"--cache-dir {cache_dir}: {error.strerror}") from None
        self.cache_dir = cache_dir
        self.checkpoint = Checkpoint(settings.model, cache_dir, settings.revision)
        self.head: Head | None = find_head(self.checkpoint, mtp_head, cache_dir)
        if not jax.config.values["jax_compilation_cache_dir"]:  # A program that uses `Engine` may have its own.
            jax.config.update("jax_compilation_cache_dir", str(cache_dir / "compiled"))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_cpu_enable_async_dispatch", False)  # Every step's result is needed at once.

        on_cpu, threads = jax.default_backend() == "cpu", settings.threads or usable_cores()
        self.library: Library | None = native_library(cache_dir) if on_cpu else None
        if self.library:
            self.library.set_threads(threads)
        elif settings.threads:
            raise SettingsError("--threads sets the threads of the tuned CPU kernels, which are not in use")
        self._turns = Turns(cache_dir) if on_cpu and 2 * threads > usable_cores() else None
        self.cores = self._turns.name if self._turns else secrets.token_hex(8)
        self.memory_bytes: int = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or usable_memory()

    def turn(self) -> AbstractContextManager[None]:
        return self._turns.turn() if self._turns else contextlib.nullcontext()

    def close(self) -> None:
        if self._turns:
            self._turns.close()
