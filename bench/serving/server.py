"""Starts `engine.serve` as a user would, and waits until it is ready."""

import collections
import os
import re
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from engine.errors import SettingsError

SERVE = (sys.executable, "-m", "engine.serve")


class _Process:
    def __init__(
        self,
        arguments: Sequence[str],
        ready_line: str,
        checkout: Path | None = None,
        files: int = 0,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        start = time.perf_counter()
        self.process = subprocess.Popen(
            [*SERVE, *arguments],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            cwd=checkout,
            env={**os.environ, **(environment or {})},
            preexec_fn=_limiting(files),
        )
        try:
            self._ready = self._await(ready_line)
        except BaseException:
            self.close()
            raise
        self.start_seconds = time.perf_counter() - start
        threading.Thread(target=collections.deque, args=(self.process.stderr, 0), daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()

    def resident_bytes(self) -> list[int]:
        """Of each stage's process."""
        first = psutil.Process(self.process.pid)
        return [process.memory_info().rss for process in (first, *first.children())]

    def _await(self, ready_line: str) -> re.Match[str]:
        last = "it printed nothing"
        for line in self.process.stderr or ():
            if ready := re.match(ready_line, line):
                return ready
            last = line.strip()
        raise SettingsError(f"the server did not start: {last.removeprefix('error: ')}")


class Server(_Process):
    def __init__(
        self,
        arguments: Sequence[str],
        checkout: Path | None = None,
        files: int = 0,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """With a `checkout`, it runs the code in that folder. With `files`, it may have only so many open."""
        super().__init__(["--port", "0", *arguments], r"ready at (\S+): (.*)", checkout, files, environment)
        self.url, self.summary = self._ready.groups()


class WorkerProcess(_Process):
    def __init__(self, address: str, arguments: Sequence[str], checkout: Path | None = None) -> None:
        """It has no cluster key, so `address` must be on a private network."""
        super().__init__(
            [f"--listen={address}", "--insecure", "--drain-timeout=0", *arguments], "worker listening", checkout
        )


def _limiting(files: int) -> Callable[[], None] | None:
    return (lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))) if files else None


def download(arguments: Sequence[str]) -> None:
    """Afterwards, a server with these arguments needs no network."""
    done = subprocess.run([*SERVE, "--download-only", *arguments], capture_output=True, text=True)
    if done.returncode:
        last = done.stderr.strip().rpartition("\n")[2]
        raise SettingsError(f"the server did not start: {last.removeprefix('error: ')}")
