"""A stage's programs, compiled ahead of time, so that a shape that was not compiled is an error and never a pause."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from engine.stage.hardware.cores import usable_cores
from engine.stage.hardware.devices import Devices
from engine.stage.programs import Programs
from models.checkpoint.files import Progress
from models.kernels.interface import Kernels

MOST_COMPILES = 8  # At once.


class Launching(NamedTuple):
    """How a card is given a step's kernels. None of this changes a bit."""

    kernels: Kernels
    as_graph: bool = True
    lacks: str = ""  # In words, what the fastest way has and this one does not.


class Compiled(NamedTuple):
    steps: dict[int, Any]  # By bucket.
    updater: Any


def slower_launchings(kernels: Kernels) -> Iterator[Launching]:
    """To try in turn, if the fastest fails."""
    serial = kernels.without_overlap()
    if serial != kernels:
        yield Launching(serial, lacks="overlapped launches")
    yield Launching(kernels, as_graph=False, lacks="CUDA graphs")
    if serial != kernels:
        yield Launching(serial, as_graph=False, lacks="CUDA graphs or overlapped launches")


def compile_all(
    programs: Programs, devices: Devices, buckets: Sequence[int], as_graph: bool, progress: Progress
) -> Compiled:
    steps = {}
    with ThreadPoolExecutor(min(max(usable_cores(), 2), MOST_COMPILES)) as threads:
        for done, bucket in enumerate(buckets):
            progress("compiling", done, len(buckets) + 1)
            steps[bucket] = threads.submit(devices.compile, programs.step(bucket).lower(), as_graph)
        updater = threads.submit(devices.compile, programs.update().lower(), as_graph)
    compiled = Compiled({bucket: job.result() for bucket, job in steps.items()}, updater.result())
    progress("compiling", 1, 1)
    return compiled
