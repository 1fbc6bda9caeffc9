"""The model of `--draft-model`, which runs whole on stage 0 and uses the pipeline's lanes and pages."""

import contextlib
import dataclasses
from collections.abc import Iterator

from engine.cluster.page_secrets import OwnDisk, PageSecrets
from engine.config.settings import Settings
from engine.core.draft_vocabulary import readable, sendable
from engine.errors import DeviceError, StageError
from engine.planner.load import draft_model_states, storage_dtype
from engine.scheduler.kv.allocation import StateSizes
from engine.speculation.cost_model import CostModel
from engine.speculation.probes import measure
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.model_runner import ModelRunner
from engine.stage.packed_window import MalformedWindowError
from engine.window import DRAFT_MODEL_ROWS, PageTransfer, Window, WindowOutput
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress


class DraftModel:
    """`first_stage` is the assignment of stage 0 throughout, from which the draft model takes its sizes."""

    def __init__(self, host: Host, settings: Settings, checkpoint: Checkpoint) -> None:
        self._host = host
        self._settings = settings
        self._checkpoint = checkpoint
        self._runner: ModelRunner | None = None
        self._disk: OwnDisk | None = None
        self.costs: CostModel | None = None  # Known once it has loaded.

    def download(self, first_stage: Assignment, progress: Progress) -> None:
        self._host.download(self._assignment(first_stage), progress, self._checkpoint)

    def is_loaded(self, first_stage: Assignment) -> bool:
        return self._runner is not None and self._runner.assignment == self._assignment(first_stage)

    def load(self, first_stage: Assignment, progress: Progress) -> None:
        """It starts with an empty KV cache."""
        self.unload()  # Frees the old weights first.
        self._runner = runner = self._host.load(self._assignment(first_stage), progress, self._checkpoint)
        if pages := self._host.disk_pages(runner, self._checkpoint):
            self._disk = OwnDisk(pages, PageSecrets(self._host, [(runner.assignment, runner.provenance)]))
        vocab_size = self._checkpoint.config.vocab_size
        self.costs = measure(self._trip, ["stage 0"], vocab_size, first_stage.max_context, DRAFT_MODEL_ROWS)

    def state_sizes(self, first_stage: Assignment) -> StateSizes:
        own = self._assignment(first_stage)
        return StateSizes(own.states, own.records)

    def unload(self) -> None:
        if self._disk:
            self._disk.pages.join()
        self._disk = None
        self._runner = None

    def transfer(self, transfer: PageTransfer) -> PageTransfer:
        """Returns a load with only the pages that were found."""
        if not self._disk:
            return transfer.keeping(())
        with self._reporting_device():
            return self._disk.pages.transfer(self._disk.secrets.for_stages(transfer))

    def run(self, window: Window) -> WindowOutput:
        own_size = self._checkpoint.config.vocab_size
        target_size = self._host.checkpoint.config.vocab_size
        if own_size < target_size:
            window = dataclasses.replace(window, segments=[readable(segment, own_size) for segment in window.segments])
        output = self._output(window)
        if own_size > target_size:
            output = dataclasses.replace(output, answers=[sendable(answer, target_size) for answer in output.answers])
        return output

    def _output(self, window: Window) -> WindowOutput:
        assert self._runner
        slots = [segment.slots for segment in window.segments]
        writing = self._disk.pages.overwriting(window.move_targets, *slots) if self._disk else contextlib.nullcontext()
        try:
            with self._reporting_device(), writing:
                return self._runner.run(window, None)
        except MalformedWindowError as error:
            lanes = self._runner.faulty_lanes(window)
            raise StageError(f"the draft model: {error}", permanent=True, lanes=lanes) from None

    @contextlib.contextmanager
    def _reporting_device(self) -> Iterator[None]:
        try:
            yield
        except DeviceError as error:
            self.unload()  # A failed step may have consumed the donated cache.
            raise StageError(f"the draft model: {error}", permanent=True) from None

    def _trip(self, window: Window) -> tuple[WindowOutput, float]:
        """No link is crossed, so a trip is only the compute that its output reports."""
        return self.run(window), 0.0

    def _assignment(self, first_stage: Assignment) -> Assignment:
        config = self._checkpoint.config
        return dataclasses.replace(
            first_stage,
            layers=range(config.num_hidden_layers),
            dtype=storage_dtype(config, self._settings),
            residual_dtype="float32",
            head="",
            boundaries=(),
            devices=1,
            rows=DRAFT_MODEL_ROWS,
            decode_rows=DRAFT_MODEL_ROWS,
            states=draft_model_states(config, first_stage.lanes),
        )
