"""What the pipeline asks of a stage. `ModelRunner` is the real one."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from engine.stage.assignment import Assignment
from engine.stage.outputs import PackedOutput
from engine.stage.packed_window import PackedWindow
from engine.window import PageTransfer
from models.config import ModelConfig

Records = Mapping[str, bytes]  # All that a host keeps for one page: a record for each cache, layer and device.


class Activations(NamedTuple):
    """What any stage but the last sends on."""

    window: PackedWindow
    x: np.ndarray
    seconds: Sequence[float]  # Of each stage so far.


StepResult = Activations | PackedOutput


class Provenance(NamedTuple):
    """What a stage's bits depend on, besides its assignment and its inputs."""

    arithmetic: str = ""
    weights: str = ""


class Stage(Protocol):
    config: ModelConfig
    assignment: Assignment
    provenance: Provenance
    input_width: int  # Of the rows that it takes: the residual stream, and then any running sum for a draft head.
    identity: int  # Of what its cache holds.
    streams: bool  # Whether it can bring its experts from RAM to its card.
    asynchronous: bool  # Whether its device computes while the host does other work.

    def submit(self, window: PackedWindow, x: np.ndarray | None, seconds: Sequence[float]) -> Any:
        """Starts a window that has been checked. `seconds` is the compute of the stages before this one."""

    def collect(self, submitted: Any) -> StepResult:
        """Waits for the device."""

    def record_sizes(self, page: int) -> Mapping[str, int]:
        """Here and below, the numbers past the pool's pages stand for its states."""

    def read_page(self, page: int) -> Callable[[], Records]:
        """Starts a copy of the page as the submitted windows leave it. Any thread may wait for that copy."""

    def write_page(self, page: int, records: Records) -> None: ...


class Followers(Protocol):
    """The other hosts of a stage that spans several. They do all that their leader does, at the same time."""

    def loading(self, assignment: Assignment, download_only: bool) -> AbstractContextManager[None]: ...

    def submit(self, window: PackedWindow, x: np.ndarray | None) -> None: ...

    def transfer(self, transfer: PageTransfer) -> PageTransfer:
        """Returns a load with only the pages that they have all found."""

    def abandon(self, error: Exception) -> None:
        """The leader's step has failed. They are waiting inside theirs, and nothing can call them back."""
