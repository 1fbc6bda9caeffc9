"""Stage 0's end of the pipeline, with its workers on threads of this process."""

import contextlib
import dataclasses
import threading
import weakref

import numpy as np
import pytest

from engine.cluster import codec
from engine.cluster.cluster import Cluster, streamed_prompt
from engine.cluster.peers import Peers
from engine.config.settings import Settings
from engine.errors import DeviceError, StageError
from engine.planner.partition import Planner
from engine.progress import Bars
from engine.stage import outputs
from engine.stage.assignment import Assignment
from engine.stage.host import Host
from engine.stage.model_runner import ModelRunner
from engine.stage.step_queue import StepQueue
from engine.window import CancelledRows, LaneSettings, Segment, Window
from tests import tiny
from tests.helpers import PATIENCE, quiet, wait_for
from tests.in_process import buckets
from tests.workers import FakeStage, fake_stages, worker_here


@contextlib.contextmanager
def joined(model, cache_dir, stages):
    """Yields the pipeline, and a function that starts a new epoch."""
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(worker_here(model, cache_dir)) for _ in range(stages - 1)]
        settings = Settings(model=model, cache_dir=cache_dir, peers=addresses, max_batch=2, max_context=64)
        host = stack.enter_context(contextlib.closing(Host(settings, None)))
        cluster = Cluster(host, settings, Planner(host.checkpoint, settings, host.head), Bars(), wake=quiet)
        stack.callback(cluster.leave)
        current = Current(cluster, Peers(addresses, settings))
        yield current, current.rejoin


class Current:
    """Stands for the pipeline of the latest epoch."""

    def __init__(self, cluster, peers):
        self._join = lambda: cluster.join(peers, quiet)
        self.rejoin()

    def __getattr__(self, name):
        return getattr(self._pipeline, name)

    def rejoin(self):
        self._pipeline = self._join()
        return self._pipeline.has_kept_caches


def window(number, **fields):
    """Two rows, which follow those of the window before."""
    start = 2 * (number - 1)
    segment = Segment.chain(0, [number, 7], start, [0], sampled=2, pages=[0], settings=LaneSettings(), **fields)
    return Window(number, [segment])


def answers(pipeline, count):
    return [pipeline.receive(PATIENCE)[0].answers for _ in range(count)]


@pytest.fixture(scope="module")
def two_fake_stages(checkpoint, cache_dir):
    with contextlib.ExitStack() as stack:
        with fake_stages():
            both = stack.enter_context(joined(checkpoint("llama")[1], cache_dir, stages=2))
        yield both


def with_column(output, column, value):
    rows = output.rows.copy()
    rows[-1, column] = value
    return output._replace(rows=rows)


def with_drafts(output, lane=0, token=1, confidence=0.5, length=1, origin=0):
    drafts = np.zeros((length, outputs.DRAFT_COLUMNS), np.int32)
    drafts[:, outputs.LANE] = lane
    drafts[:, outputs.DRAFT_TOKENS] = token
    drafts[:, outputs.DRAFT_CONFIDENCES].view(np.float32)[:] = confidence
    drafts[:, outputs.DRAFT_ORIGIN] = origin
    return output._replace(drafts=drafts)


FAULTS = {
    "wrong id": lambda output: output._replace(id=9),
    "an answer too many": lambda output: output._replace(rows=output.rows[[0, 1, 1]]),
    "an answer too few": lambda output: output._replace(rows=output.rows[:1]),
    "answers out of order": lambda output: output._replace(rows=output.rows[::-1]),
    "uneven columns": lambda output: output._replace(rows=output.rows[:, :-1]),
    "unknown lane": lambda output: with_column(output, outputs.LANE, 1),
    "unknown slot": lambda output: with_column(output, outputs.SLOT, 5),
    "token past the vocabulary": lambda output: with_column(output, outputs.TOKEN, tiny.VOCAB),
    "negative token": lambda output: with_column(output, outputs.TOKEN, -1),
    "alternative past the vocabulary": lambda output: with_column(output, outputs.ALTERNATIVES, tiny.VOCAB),
    "drafts for another lane": lambda output: with_drafts(output, lane=1),
    "draft past the vocabulary": lambda output: with_drafts(output, token=tiny.VOCAB),
    "drafts too deep": lambda output: with_drafts(output, length=3),
    "a draft before its parent": lambda output: with_drafts(output, length=2, origin=4),
    "draft too sure": lambda output: with_drafts(output, confidence=np.inf),
    "states unasked": lambda output: output._replace(states=b"ab"),
    "a stage untimed": lambda output: output._replace(seconds=[0.1]),
    "no time": lambda output: output._replace(draft_seconds=np.nan),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_malformed_output_is_a_lost_stage(two_fake_stages, monkeypatch, fault):
    pipeline, rejoin = two_fake_stages
    frame = codec.output_frame
    sent = window(1, draft_depth=2, wants_alternatives=True)
    monkeypatch.setattr(codec, "output_frame", lambda output: frame(with_drafts(output)))
    assert pipeline.trip(sent)[0].answers[0].drafts == [1]
    monkeypatch.setattr(codec, "output_frame", lambda output: frame(FAULTS[fault](output)))
    with pytest.raises(StageError, match=r"stage 1 \(127.0.0.1:\d+\): malformed output") as lost:
        pipeline.trip(sent)
    assert not lost.value.permanent
    assert rejoin()


def test_a_output_may_leave_out_cancelled_rows(two_fake_stages, monkeypatch):
    pipeline, _ = two_fake_stages
    frame = codec.output_frame
    monkeypatch.setattr(codec, "output_frame", lambda output: frame(output._replace(rows=output.rows[:1])))
    pipeline.send(window(1))
    pipeline.cancel(CancelledRows(windows=[1], slots=[1]))
    ((answer,),) = answers(pipeline, 1)
    assert (answer.pruned, answer.slots, len(answer.tokens)) == (True, [0], 1)


@buckets()
def test_overlapped_stages_answer_as_others_do(checkpoint, cache_dir, monkeypatch):
    def run():
        for number in range(1, 7):
            pipeline.send(window(number, draft_depth=2))
        return answers(pipeline, 6)

    def collect(stage, submitted, own=ModelRunner.collect):
        threads.add((stage.last, threading.current_thread().name == "collector"))
        return own(stage, submitted)

    def overlapping(steps, stage, *rest, own=StepQueue.__init__):
        stage.asynchronous = True
        own(steps, stage, *rest)

    threads = set()
    monkeypatch.setattr(ModelRunner, "collect", collect)
    with joined(checkpoint("glm")[1], cache_dir, stages=2) as (pipeline, rejoin):
        expected = run()
        assert threads == {(False, False), (True, False)}
        assert all(len(answer.drafts) == 2 for (answer,) in expected)
        threads.clear()
        monkeypatch.setattr(StepQueue, "__init__", overlapping)
        rejoin()
        assert run() == expected
        assert threads == {(False, True), (True, True)}


class Device:
    """Makes every `FakeStage` asynchronous, and holds up the results of the one that starts or ends the model."""

    def __init__(self, monkeypatch, first):
        self.finished = threading.Semaphore(0)
        self.submitted = []
        self.error = None
        submit, collect = FakeStage.submit, FakeStage.collect

        def held(stage):
            return (stage.assignment.layers.start == 0) == first

        def submitting(stage, window, x, seconds):
            if held(stage):
                self.submitted.append(window.id)
            return submit(stage, window, x, seconds)

        def collecting(stage, submitted):
            if held(stage):
                assert self.finished.acquire(timeout=PATIENCE)
                if self.error:
                    raise self.error
            return collect(stage, submitted)

        monkeypatch.setattr(FakeStage, "asynchronous", True)
        monkeypatch.setattr(FakeStage, "submit", submitting)
        monkeypatch.setattr(FakeStage, "collect", collecting)


@pytest.mark.parametrize(("stages", "first"), [(1, True), (2, True), (2, False)])
def test_one_window_queues_behind_the_one_that_runs(checkpoint, cache_dir, monkeypatch, stages, first):
    device = Device(monkeypatch, first)
    waiting = threading.Event()

    def wait_for_room(steps, own=StepQueue.wait_for_room):
        if (steps._stage.assignment.layers.start == 0) == first and len(device.submitted) == 2:
            waiting.set()
        own(steps)

    monkeypatch.setattr(StepQueue, "wait_for_room", wait_for_room)
    with fake_stages(), joined(checkpoint("llama")[1], cache_dir, stages) as (pipeline, _):
        pipeline.send(window(1))
        pipeline.send(window(2))
        third = threading.Thread(target=pipeline.send, args=(window(3),))
        third.start()
        assert waiting.wait(PATIENCE)
        assert (device.submitted, pipeline.receive()) == ([1, 2], None)
        device.finished.release()
        wait_for(lambda: device.submitted == [1, 2, 3])
        third.join()
        device.finished.release(2)
        assert [pipeline.receive(PATIENCE)[0].id for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("stage", [0, 1])
def test_a_device_that_fails_after_submit_is_named_and_loaded_again(checkpoint, cache_dir, monkeypatch, stage):
    device = Device(monkeypatch, first=stage == 0)
    with fake_stages(), joined(checkpoint("llama")[1], cache_dir, stages=2) as (pipeline, rejoin):
        device.error = DeviceError("its device failed")
        pipeline.send(window(1))
        device.finished.release()
        with pytest.raises(StageError, match=f"stage {stage}.*: its device failed"):
            pipeline.receive(PATIENCE)
        device.error = None
        assert not rejoin()
        device.finished.release()
        assert pipeline.trip(dataclasses.replace(window(1), id=2))[0].id == 2


@pytest.mark.parametrize(("workers_stream", "expected"), [(True, 8), (False, 0)])
def test_prompts_are_streamed_only_if_every_stage_that_was_planned_to_can(workers_stream, expected):
    plain = Assignment(range(2), "bfloat16", 8, 1, 64)
    planned = dataclasses.replace(plain, streamed_prompt=8)
    assert streamed_prompt([plain, plain], [True, workers_stream]) == 0
    assert streamed_prompt([planned, plain], [True, workers_stream]) == 8
    assert streamed_prompt([planned, planned], [True, workers_stream]) == expected


def test_a_stage_is_freed_before_another_is_loaded_in_its_place(checkpoint, cache_dir, monkeypatch):
    def load(host, assignment, _):
        alive.append([stage() is not None for stage in stages])
        stage = FakeStage(host.checkpoint.config, assignment)
        stages.append(weakref.ref(stage))
        return stage

    stages, alive = [], []
    monkeypatch.setattr(Host, "load", load)
    with joined(checkpoint("llama")[1], cache_dir, stages=1) as (current, rejoin):
        kept = current._pipeline
        kept._loader.drop()
        rejoin()
    assert alive == [[], [False]]
