"""A fault that belongs to one request ends that request, and the engine goes on. The stages are fake."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from engine import Engine, ReplyError, Sampling, StageError
from engine.core.supervisor import SupervisorState
from engine.scheduler.scheduler import Scheduler
from engine.stage.packed_window import TOKEN
from tests.helpers import PATIENCE, finish, wait_for
from tests.workers import FakeStage, fake_stages, worker_here

SAMPLING = Sampling(max_tokens=20, ignore_eos=True)
POISON = 299  # A token that the fake model never says.


@pytest.fixture
def start(checkpoint, cache_dir, monkeypatch):
    """Makes an engine with one lane, so that a second request waits for the first."""
    monkeypatch.setattr("engine.stage.hardware.speed.ram_bandwidth", lambda _: 1e10)
    model = checkpoint("llama")[1]

    def make(stages=1):
        peers = [stack.enter_context(worker_here(model, cache_dir)) for _ in range(stages - 1)]
        return stack.enter_context(Engine(model, cache_dir=cache_dir, peers=peers, max_batch=1, speculation="off"))

    with fake_stages(), contextlib.ExitStack() as stack:
        yield make


def tokens(llm, prompt):
    return finish(llm.complete(prompt, SAMPLING))[0]


@pytest.mark.parametrize(("stages", "refuser"), [(1, 0), (2, 0), (2, 1)])
def test_a_refused_window_ends_its_request_and_not_one_that_waits(start, monkeypatch, stages, refuser):
    llm = start(stages)
    expected = tokens(llm, "Hello")
    sound = FakeStage.submit
    reached = threading.Event()

    def refusing(stage, window, *rest, **more):
        number = 1 if stage.assignment.layers.start else 0
        if number == refuser and POISON in window.rows[:, TOKEN]:
            reached.set()
            wait_for(lambda: llm._service.open_requests == 2)
            raise ValueError("no such row")
        return sound(stage, window, *rest, **more)

    monkeypatch.setattr(FakeStage, "submit", refusing)
    with ThreadPoolExecutor(1) as threads:
        poisoned = threads.submit(tokens, llm, [POISON])
        assert reached.wait(PATIENCE)
        assert tokens(llm, "Hello") == expected
    with pytest.raises(StageError, match=rf"stage {refuser}.*ValueError"):
        poisoned.result()
    assert llm._service.trouble is None


def test_a_malformed_segment_ends_its_request_and_not_one_in_the_same_window(checkpoint, cache_dir, monkeypatch):
    with fake_stages(), Engine(checkpoint("llama")[1], cache_dir=cache_dir, max_batch=2, speculation="off") as llm:
        sampling = Sampling(temperature=0, max_tokens=12, ignore_eos=True)
        expected, _ = finish(llm.complete("Hello", sampling))
        sound = Scheduler.next_window

        def spoiling(scheduler):
            if len(scheduler.queues) < 2 and not scheduler._stats.recoveries:
                return None  # Until both requests can share a window.
            window = sound(scheduler)
            for segment in window.segments if window else ():
                segment.tokens = [-1 if token == POISON else token for token in segment.tokens]
            return window

        monkeypatch.setattr(Scheduler, "next_window", spoiling)
        with ThreadPoolExecutor(1) as threads:
            poisoned = threads.submit(tokens, llm, [POISON])
            assert finish(llm.complete("Hello", sampling))[0] == expected
        with pytest.raises(StageError, match="stage 0: malformed window: a token is outside the vocabulary"):
            poisoned.result()


def test_a_request_that_the_scheduler_cannot_take_ends_alone(start, monkeypatch):
    llm = start()
    expected = tokens(llm, "Hello")
    with monkeypatch.context() as patch, pytest.raises(ReplyError, match="could not be started"):
        patch.setattr(Scheduler, "submit", lambda *_: 1 / 0)
        tokens(llm, "Hello")
    assert tokens(llm, "Hello") == expected
    assert not llm._service.snapshot().stats.recoveries


def test_a_bug_in_the_scheduler_does_not_end_the_engine(start, monkeypatch):
    llm = start(stages=2)
    expected = tokens(llm, "Hello")
    with monkeypatch.context() as patch, pytest.raises(ReplyError, match=r"scheduler failed \(ZeroDivisionError\)"):
        patch.setattr(Scheduler, "on_output", lambda *_: 1 / 0)
        tokens(llm, "Hello")
    assert tokens(llm, "Hello") == expected
    assert llm._service.snapshot().scheduler.pages_used == 0


def test_a_closed_engine_refuses_requests_and_waits_for_nothing(start):
    llm = start()
    supervisor = llm._service._supervisor
    assert supervisor.state is SupervisorState.SERVING
    llm.close()
    assert supervisor.state is SupervisorState.CLOSED
    with pytest.raises(StageError, match="closed"):
        tokens(llm, "Hello")
    with pytest.raises(StageError, match="closed"):
        llm._service.wait_until_ready(PATIENCE)
