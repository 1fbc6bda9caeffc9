"""Workers as child processes of stage 0, each behind an emulated link if one is asked for."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from engine.config.settings import HostSettings, Settings, claim_platform
from engine.errors import SettingsError, StageError
from models.errors import ModelError
from transport.emulator import Emulator

SAVING_SECONDS = 3.0  # That a worker gets at the end, to write the pages that it has not yet saved.


class LocalStages:
    def __init__(self, settings: Settings) -> None:
        own = settings.model_dump_json(include=set(HostSettings.model_fields))
        # -P keeps the current folder off the child's path, which then finds the same code as we did.
        stages = settings.local_stages or 1
        self._command = [sys.executable, "-P", "-m", __name__, own, settings.speculation.draft_head or "", str(stages)]
        paths = [str(Path(__file__).parents[2])]
        if os.environ.get("PYTHONPATH"):
            paths.append(os.environ["PYTHONPATH"])
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        self._link = settings.link
        self.emulators: list[Emulator] = []
        self._addresses: list[str] = []
        self._closing = threading.Lock()
        self.processes = [self._start("127.0.0.1:0") for _ in range(stages - 1)]

    def addresses(self) -> list[str]:
        """Waits until every worker listens."""
        for stage, process in enumerate(self.processes, 1):
            assert process.stdout
            verdict, _, detail = process.stdout.readline().decode().strip().partition(" ")
            if verdict != "listening":
                raise StageError(f"stage {stage} did not start: {detail or 'its process ended'}", permanent=True)
            self._addresses.append(detail)
        self.emulators = [Emulator(address, self._link) for address in self._addresses] if self._link else []
        return [emulator.address for emulator in self.emulators] or self._addresses

    def check(self, revive: bool) -> None:
        """A worker that has ended is started again, or else is an error."""
        with self._closing:
            for place, process in enumerate(self.processes):
                status = process.poll()
                if status is None:
                    continue
                if not revive:
                    raise StageError(f"the process of stage {place + 1} ended with status {status}", permanent=True)
                _end(process)
                self.processes[place] = self._start(self._addresses[place])

    def close(self) -> None:
        for emulator in self.emulators:
            emulator.close()
        with self._closing:
            for process in self.processes:
                assert process.stdin
                process.stdin.close()
            deadline = time.monotonic() + (SAVING_SECONDS if self._addresses else 0)
            while self.processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.processes[-1].wait(max(deadline - time.monotonic(), 0))
                _end(self.processes.pop())

    def _start(self, address: str) -> subprocess.Popen[bytes]:
        # In a session of its own a child does not get the terminal's Ctrl-C; it ends when its stdin does.
        pipe = subprocess.PIPE
        return subprocess.Popen(
            [*self._command, address], stdin=pipe, stdout=pipe, env=self._environment, start_new_session=True
        )


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for pipe in process.stdin, process.stdout:
        assert pipe
        pipe.close()


def _child() -> None:
    from engine.cluster.worker import Worker
    from engine.stage.host import Host
    from transport.stream import LinkError

    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager signals us all, and stage 0 needs us to drain.
    logging.basicConfig(level=logging.CRITICAL)  # Stage 0 reports whatever goes wrong here.
    try:
        settings = HostSettings.model_validate_json(sys.argv[1])
        claim_platform(settings)
        worker = Worker(Host(settings, sys.argv[2] or None, stages=int(sys.argv[3])), sys.argv[4])
    except (ModelError, SettingsError, LinkError) as error:
        print("failed", error, flush=True)
        return
    print("listening", worker.address, flush=True)
    sys.stdin.buffer.read()
    saving = threading.Thread(target=worker.finish_steps, daemon=True)
    saving.start()
    saving.join(SAVING_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    _child()
