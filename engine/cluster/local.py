"""Workers as child processes of stage 0, each behind an emulated link if one is asked for."""

import logging
import os
import subprocess
import sys
from pathlib import Path

from engine.errors import SettingsError, StageError
from engine.settings import HostSettings, Settings, claim_platform
from models.errors import ModelError
from transport.emulator import Emulator


class LocalStages:
    def __init__(self, settings: Settings) -> None:
        own = settings.model_dump_json(include=set(HostSettings.model_fields))
        # -P keeps the current folder off the child's path, which then finds the same code as we did.
        command = [sys.executable, "-P", "-m", __name__, own, settings.speculation.mtp_head or ""]
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        self._link = settings.link
        self.emulators: list[Emulator] = []
        # In a session of its own a child does not get the terminal's Ctrl-C; it ends when its stdin does.
        self.processes = [
            subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
            )
            for _ in range((settings.local_stages or 1) - 1)
        ]

    def addresses(self) -> list[str]:
        """Waits until every worker listens."""
        addresses = []
        for stage, process in enumerate(self.processes, 1):
            assert process.stdout
            verdict, _, detail = process.stdout.readline().decode().strip().partition(" ")
            if verdict != "listening":
                raise StageError(f"stage {stage} did not start: {detail or 'its process ended'}", permanent=True)
            if self._link:
                self.emulators.append(Emulator(detail, self._link))
            addresses.append(self.emulators[-1].address if self._link else detail)
        return addresses

    def check(self) -> None:
        for stage, process in enumerate(self.processes, 1):
            if (status := process.poll()) is not None:
                raise StageError(f"the process of stage {stage} ended with status {status}", permanent=True)

    def close(self) -> None:
        for emulator in self.emulators:
            emulator.close()
        for process in self.processes:
            process.kill()
            process.wait()
            for pipe in process.stdin, process.stdout:
                assert pipe
                pipe.close()


def _child() -> None:
    from engine.cluster.worker import Worker
    from engine.stage.host import Host

    logging.basicConfig(level=logging.CRITICAL)  # Stage 0 reports whatever goes wrong here.
    try:
        settings = HostSettings.model_validate_json(sys.argv[1])
        claim_platform(settings)
        worker = Worker(Host(settings, sys.argv[2] or None, alone=False), "127.0.0.1:0")
    except (ModelError, SettingsError) as error:
        print("failed", error, flush=True)
        return
    print("listening", worker.address, flush=True)
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    _child()
