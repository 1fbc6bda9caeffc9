"""A request with a grammar has a process only while it runs."""

import collections
import errno
import math
import queue
import threading

import pytest

from engine import BusyError, Engine, Sampling
from engine.chat.grammars import pool as grammar_pool
from engine.chat.grammars.forms import PatternForm
from engine.chat.grammars.process import Forker
from engine.stage.model_runner import ModelRunner
from tests.helpers import PATIENCE, wait_for
from tests.in_process import buckets

LANES = 2


@pytest.fixture(scope="module")
def service(alphabet_model, cache_dir):
    with buckets(), Engine(alphabet_model, cache_dir=cache_dir, max_batch=LANES, speculation="ngram") as llm:
        yield llm._service


@pytest.fixture
def processes(monkeypatch):
    """Those that have been started and not killed."""

    def counting(forker):
        link, kill = fork(forker)
        alive.add(link)
        return link, lambda: (alive.remove(link), kill())

    alive, fork = set(), Forker.fork
    monkeypatch.setattr(Forker, "fork", counting)
    return alive


@pytest.fixture
def allow(monkeypatch):
    """The stage runs only as many windows as the test allows."""
    permits = threading.Semaphore(0)
    submit = ModelRunner.submit
    monkeypatch.setattr(ModelRunner, "submit", lambda *given, **more: permits.acquire() and submit(*given, **more))
    yield permits.release
    permits.release(10_000)


class Call:
    def __init__(self, service, pattern, choices=1):
        (prompt,) = service.prompter.texts([":"], PatternForm("regex", pattern), add_special_tokens=False)
        self._deliveries = queue.SimpleQueue()
        generations = service.prepare(prompt, Sampling(temperature=0), "off", choices=choices)
        self.replies = service.submit(generations, self._deliveries.put)

    def texts(self):
        texts = collections.defaultdict(str)
        while not self.replies.finished:
            if found := self.replies.read(self._deliveries.get(timeout=PATIENCE)):
                texts[found[0]] += found[1].text
        return list(texts.values())


def test_a_waiting_request_holds_no_process(service, processes, allow):
    calls = [Call(service, f"x{{{number}}}y", choices=1 + number % 2) for number in range(10)]
    assert len(processes) <= LANES
    allow(10_000)
    for number, call in enumerate(calls):
        assert call.texts() == ["x" * number + "y"] * (1 + number % 2)
    assert wait_for(lambda: not processes)


def test_a_request_that_goes_back_to_the_queue_gives_up_its_process_and_later_keeps_to_its_grammar(
    service, processes, allow
):
    call = Call(service, "[a-e]{9}[x-z]{9}!")
    before = service.snapshot().stats.tokens
    allow(5)
    wait_for(lambda: service.snapshot().stats.tokens >= before + 4)
    call.replies.pause()
    allow(1)
    wait_for(lambda: not processes)
    call.replies.resume()
    allow(10_000)
    assert call.texts() == Call(service, "[a-e]{9}[x-z]{9}!").texts()


def test_a_bulky_grammar_waits_for_its_turn_in_the_queue_and_others_pass_it(service, processes, allow, monkeypatch):
    monkeypatch.setattr(service._grammars, "_bulky_turns", turns := threading.Semaphore(0))
    with monkeypatch.context() as patch:
        patch.setattr(grammar_pool, "BULKY", -math.inf)
        bulky = [Call(service, f"bulky{number}") for number in range(LANES + 1)]
    assert not processes
    allow(10_000)
    assert Call(service, "small").texts() == ["small"]
    turns.release()
    service._requests.wake()
    assert [call.texts() for call in bulky] == [[f"bulky{number}"] for number in range(LANES + 1)]


def test_with_no_file_left_a_grammar_is_told_to_retry(service, monkeypatch):
    def exhausted(_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(Forker, "fork", exhausted)
    with pytest.raises(BusyError, match="Too many open files"):
        Call(service, "new")
