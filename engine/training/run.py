"""One training run: gather, then teach, within a budget of minutes that spans any number of interrupts.

All that is needed to resume is under `OUT.training`, which can be deleted once the head is good enough.
"""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orbax.checkpoint as orbax
from pydantic import BaseModel, ValidationError

from engine.chat.prompts.corpus import Conversation
from engine.config.settings import Settings
from engine.core.service import Service
from engine.errors import SettingsError
from engine.progress import Bars
from engine.stage.host import Host
from engine.training.eagle3 import Eagle3Recipe
from engine.training.folder import JOURNAL, open_run_folder
from engine.training.gather import Gatherer
from engine.training.mtp import MtpTrainingConfig, starting_point
from engine.training.recipe import TrainingConfig
from engine.training.rollout import Tensors
from engine.training.store import StateStore
from engine.training.student import Student
from engine.training.teacher import Teacher, read_teacher
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import replacing
from models.checkpoint.heads import NativeHead, TrainedHead, identify

log = logging.getLogger(__name__)

GATHERING_SHARE = 0.5
WARM_UP_STEPS = 20
DECAY_SHARE = 0.7
TAUGHT_SHARE = 1 / 12
DRAFT_SHARE = 1 / 6  # Of the vocabulary: what the loss ranks, and what the head may guess.
SMALLEST_VOCABULARY = 2048
LEAST_TOKENS = 500  # Gathering goes on past its time until it has this many.
EXAM_TOKENS = 6000
SAVE_SECONDS = 120.0


class Journal(BaseModel):
    """How far the run has come."""

    format: Literal[1, 2] = 1  # 2 has boundaries, and so stores wider states.
    model: str
    identity: tuple[str, str]
    gathering_seconds: float = 0.0
    teaching_seconds: float = 0.0
    asked: int = 0
    sizes: tuple[int, int] = (0, 0)  # Of the training store, and the held-out one.
    boundaries: tuple[int, ...] = ()  # Of an EAGLE-3 head.


@dataclasses.dataclass
class TrainingRun:
    trunk: Checkpoint
    out: Path
    seconds: float
    interrupted: threading.Event
    boundaries: tuple[int, ...] = ()  # With any, it trains an EAGLE-3 head; otherwise an MTP head.

    def __post_init__(self) -> None:
        self._folder = open_run_folder(self.out)
        self._bars = Bars()
        self.journal = self._read_journal()
        width = (1 + len(self.boundaries)) * self.trunk.config.hidden_size
        train_size, held_out_size = self.journal.sizes
        self._train = StateStore(self._folder / "train", width, train_size)
        self._held_out = StateStore(self._folder / "held-out", width, held_out_size)

    def gather(self, settings: Settings, host: Host, corpus: Sequence[Conversation]) -> None:
        """Loading the model is not counted: for a big one it would be most of a short budget."""
        journal = self.journal
        budget = GATHERING_SHARE * self.seconds
        if journal.gathering_seconds >= budget and self._train.size:
            return
        service = Service(settings, host, recorded=self.boundaries)
        gatherer = Gatherer(service, corpus, self._train, self._held_out, journal.asked)
        try:
            service.wait_until_ready(settings.stage_timeout, self.interrupted)
            log.info("gathering the model's own replies: %s", service.summary())
            began = time.monotonic() - journal.gathering_seconds
            saved = time.monotonic()
            for _ in gatherer.pieces():
                journal.gathering_seconds = time.monotonic() - began
                journal.asked = gatherer.asked
                self._bars.of("gathering")(
                    f"{gatherer.tokens:,} tokens", int(journal.gathering_seconds), math.ceil(budget)
                )
                has_enough = journal.gathering_seconds >= budget and gatherer.tokens > LEAST_TOKENS
                if has_enough or self.interrupted.is_set():
                    break
                if time.monotonic() - saved > SAVE_SECONDS:
                    saved = self._write_journal()
        finally:
            self._bars.close()
            service.close()
            gatherer.finish()
            self._write_journal()

    def teach(self, head: NativeHead | TrainedHead | None) -> None:
        """`head` is an MTP head to start from."""
        if not self._train.size:
            raise SettingsError("the model wrote no replies to learn from; give more --minutes or other --data")
        journal = self.journal
        config = self.trunk.config
        began = time.monotonic() - journal.teaching_seconds
        budget = self.seconds - journal.gathering_seconds
        teacher = read_teacher(self.trunk, self._bars.of("trainer"))
        recipe = self._recipe(head, teacher)
        tokens = self._train.commonest_tokens(config.vocab_size)
        taught = tokens[: max(int(TAUGHT_SHARE * len(tokens)), SMALLEST_VOCABULARY)]
        drafted = tokens[: max(int(DRAFT_SHARE * len(tokens)), SMALLEST_VOCABULARY)]
        student = Student(recipe, teacher, taught)
        examiner = student.examiner(self._held_out, drafted, EXAM_TOKENS)
        peak = recipe.peak_rate * min(1, 512 / config.hidden_size)
        self._bars.close()
        log.info(
            "%s on %s tokens", "training a new head" if recipe.is_new else "tuning the head", f"{self._train.size:,}"
        )

        with orbax.CheckpointManager((self._folder / "checkpoints").resolve(), options=_KEEP_ONE) as checkpoints:
            state: Any = recipe.tensors, student.optimiser.init(recipe.tensors)
            step = checkpoints.latest_step() or 0
            if step:
                state = _restore(checkpoints, step, state)
                log.info("resuming from step %d", step)

            def save(tensors: Tensors) -> float:
                """Returns the seconds that it took."""
                before = time.monotonic()
                if step > (checkpoints.latest_step() or 0):
                    checkpoints.save(step, args=orbax.args.StandardSave(state))
                agreement = examiner.agreement(tensors)
                recipe.save(self.out, tensors, drafted, agreement)
                journal.teaching_seconds = time.monotonic() - began
                self._write_journal()
                self._bars.close()
                by_depth = ", ".join(f"{share:.1%}" for share in agreement) or "too little text to tell"
                log.info("step %d: held-out agreement by depth: %s", step, by_depth)
                return time.monotonic() - before

            closing = save(state[0])
            saved = time.monotonic()
            first = step
            while not self.interrupted.is_set():
                left = (budget - closing - (time.monotonic() - began)) / budget if budget > 0 else 0
                if left <= 0 and step >= WARM_UP_STEPS:
                    break
                step += 1
                rate = peak * min((step - first) / WARM_UP_STEPS, 1, max(left / DECAY_SHARE, 0.01))
                tensors, moments, loss = student.step(state[0], state[1], self._train, step, rate)
                if not np.isfinite(loss):
                    raise SettingsError(f"the loss is not finite at step {step}; {self.out} has the last good head")
                state = tensors, moments
                self._bars.of("training")(f"step {step}, loss {loss:.2f}", int(100 * (1 - max(left, 0))), 100)
                if time.monotonic() - saved > max(SAVE_SECONDS, 30 * closing) and left * budget > SAVE_SECONDS / 2:
                    closing = save(state[0])
                    saved = time.monotonic()
            if step > first:
                save(state[0])

    def _recipe(self, head: NativeHead | TrainedHead | None, teacher: Teacher) -> TrainingConfig:
        if self.boundaries:
            return Eagle3Recipe(self.trunk, self.boundaries, teacher, self._train)
        start = starting_point(self.trunk, head, teacher, self._train, self._bars.of("trainer"))
        return MtpTrainingConfig(self.trunk, start, teacher)

    def _read_journal(self) -> Journal:
        path = self._folder / JOURNAL
        identity = identify(self.trunk)
        if not path.exists():
            return Journal(
                format=2 if self.boundaries else 1, model=self.trunk.name, identity=identity, boundaries=self.boundaries
            )
        try:
            journal = Journal.model_validate_json(path.read_bytes())
        except ValidationError:
            raise SettingsError(
                f"{path} is damaged or from a newer Farstage; delete {self._folder} to start anew"
            ) from None
        if journal.identity != identity:
            raise SettingsError(f"{self.out} holds a run for {journal.model}; choose another --out")
        if journal.boundaries != self.boundaries:
            listed = ",".join(map(str, journal.boundaries))
            flags = f"--kind eagle3 --draft-boundaries {listed}" if listed else "--kind mtp"
            raise SettingsError(f"{self.out} holds a run with {flags}; give that, or choose another --out")
        return journal

    def _write_journal(self) -> float:
        self.journal.sizes = self._train.size, self._held_out.size
        with replacing(self._folder / JOURNAL) as write:
            write(self.journal.model_dump_json(indent=2, exclude=None if self.boundaries else {"boundaries"}).encode())
        return time.monotonic()


_KEEP_ONE = orbax.CheckpointManagerOptions(
    max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
)


def _restore(checkpoints: orbax.CheckpointManager, step: int, like: Any) -> Any:
    try:
        return checkpoints.restore(step, args=orbax.args.StandardRestore(like))
    except (ValueError, OSError):
        cause = "is damaged, or is of a run that started from another --draft-head"
        raise SettingsError(f"the checkpoint in {checkpoints.directory} {cause}") from None
