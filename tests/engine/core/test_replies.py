"""Text is made by a reply's reader, and what goes wrong there ends only that reply. The stages are fake."""

import asyncio
import contextlib
import itertools
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from engine import Engine, ReplyError, Sampling, StageError
from engine.api.openai.completion_writers import CompletionWriter
from engine.api.relay import SLICE_TOKENS, Relay
from engine.api.server import in_background
from engine.chat.parsers.parser import ReplyParser
from engine.config.settings import EndpointSettings
from engine.text.stream import TextStream
from tests.helpers import PATIENCE, finish, metric, wait_for
from tests.workers import FakeStage, fake_stages

SAMPLING = Sampling(max_tokens=40, ignore_eos=True)
BODY = {"prompt": "Hello", "max_tokens": 40, "ignore_eos": True}
FRAGILE = [(ReplyParser, "add"), (TextStream, "take")]


@pytest.fixture(scope="module")
def llm(checkpoint, cache_dir):
    with fake_stages(), Engine(checkpoint("llama")[1], cache_dir=cache_dir, max_batch=2, speculation="off") as llm:
        yield llm


@pytest.fixture(scope="module")
def url(llm):
    with in_background(llm._service, EndpointSettings()) as url:
        yield url


@pytest.fixture
def allow(llm, monkeypatch):
    """The stage runs only as many windows as the test allows."""
    permits = threading.Semaphore(0)
    submit = FakeStage.submit
    monkeypatch.setattr(
        FakeStage, "submit", lambda *arguments, **more: permits.acquire() and submit(*arguments, **more)
    )
    yield permits.release
    permits.release(10_000)
    wait_until_idle(llm)


def wait_until_idle(llm):
    wait_for(lambda: not llm._service.open_requests and not llm._service.snapshot().scheduler.requests_running)


def prepare(llm, **changes):
    return llm._service.prepare(llm._service.prompter.text("Hello"), SAMPLING.model_copy(update=changes), None)


def text_of(pieces):
    return "".join(piece.text for piece in pieces)


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@contextlib.contextmanager
def breaking(monkeypatch, kind, method):
    def broken(*_, **__):
        raise KeyError("swordfish")

    with monkeypatch.context() as patch:
        patch.setattr(kind, method, broken)
        yield


def test_a_parser_that_hangs_holds_up_no_other_request(llm, monkeypatch):
    expected = text_of(llm.complete("Hello", SAMPLING))
    add = ReplyParser.add
    stuck = threading.Event()
    released = threading.Event()

    def hanging_once(*arguments):
        if not stuck.is_set():
            stuck.set()
            assert released.wait(PATIENCE)
        return add(*arguments)

    monkeypatch.setattr(ReplyParser, "add", hanging_once)
    with ThreadPoolExecutor(1) as threads:
        slow = threads.submit(text_of, llm.complete("Hello", SAMPLING))
        assert stuck.wait(PATIENCE)
        assert text_of(llm.complete("Hello", SAMPLING)) == expected
        released.set()
    assert slow.result() == expected


@pytest.mark.parametrize(("kind", "method"), FRAGILE)
def test_an_exception_in_the_text_ends_that_request_only(llm, monkeypatch, caplog, kind, method):
    monkeypatch.setattr(logging.getLogger("engine"), "propagate", True)
    expected = text_of(llm.complete("Hello", SAMPLING))
    other = llm.complete("Hello", SAMPLING)
    first = next(other)
    with breaking(monkeypatch, kind, method), pytest.raises(ReplyError, match=r"into text \(KeyError\)"):
        list(llm.complete("Hello", SAMPLING))
    assert text_of([first, *other]) == expected
    assert "in broken" in caplog.text
    assert "KeyError: 'swordfish'" not in caplog.text
    assert not llm._service.snapshot().stats.recoveries


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("kind", "method"), [*FRAGILE, (CompletionWriter, "_choice")])
def test_a_client_is_told_of_an_exception_in_its_text(llm, url, monkeypatch, kind, method, stream):
    failures = 'farstage_requests_total{outcome="500"}'
    before = metric(url, failures)
    with breaking(monkeypatch, kind, method):
        response = httpx.post(f"{url}/v1/completions", json=BODY | {"stream": stream})
    error = (events_of(response)[-1] if stream else response.json())["error"]
    assert response.status_code == (200 if stream else 500)
    assert error["type"] == "server_error"
    assert error["message"].endswith("(KeyError)")
    wait_for(lambda: metric(url, failures) == before + 1)
    wait_until_idle(llm)
    assert httpx.post(f"{url}/v1/completions", json=BODY).json()["usage"]["completion_tokens"] == 40


def test_tokens_and_errors_past_a_stop_string_count_for_nothing(llm):
    text = text_of(llm.complete("Hello", SAMPLING))
    stop = text[5:11]
    pieces = llm.complete("Hello", SAMPLING.model_copy(update={"stop": [stop]}))
    first = next(pieces)
    wait_until_idle(llm)  # The engine has run on to the limit.
    tokens, timings = finish([first, *pieces])
    assert len(tokens) == timings.predicted_n == timings.round_trips + 1 == text.index(stop) + len(stop)

    deliveries = []
    replies = llm._service.submit(prepare(llm, stop=[stop]), deliveries.append)
    wait_for(lambda: deliveries and deliveries[-1].is_last)
    deliveries[-1] = deliveries[-1]._replace(news=StageError("too late"))
    assert text_of(found[1] for found in map(replies.read, deliveries) if found) == text[: text.index(stop)]


def test_a_stop_string_cancels_its_request_though_no_one_takes_the_pieces(llm, request):
    stop = text_of(llm.complete("Hello", SAMPLING))[:3]
    allow = request.getfixturevalue("allow")

    async def read_late():
        relay = Relay(llm._service, prepare(llm, stop=[stop]))
        allow(3)
        await asyncio.to_thread(wait_for, lambda: not llm._service.open_requests)
        return await relay.take()

    _, last = asyncio.run(read_late())[-1]
    assert (last.finish_reason, last.stop, last.timings.predicted_n) == ("stop", stop, 3)


def test_a_backlog_is_read_in_slices(llm):
    async def sizes():
        relay = Relay(llm._service, prepare(llm, max_tokens=500) + prepare(llm, max_tokens=500))
        wait_until_idle(llm)  # It blocks the event loop, as another request's work might.
        taken = []
        while not relay.finished:
            taken.append(len(await relay.take()))
        return taken

    taken = asyncio.run(sizes())
    assert sum(taken) == 1000
    assert max(taken) == SLICE_TOKENS


def test_a_silent_stream_is_kept_alive(url, allow, monkeypatch):
    monkeypatch.setattr("engine.api.exchange.KEEP_ALIVE_SECONDS", 0.01)
    body = BODY | {"stream": True, "return_token_ids": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        counts = (len(json.loads(line[6:])["choices"][0]["token_ids"]) for line in lines)
        assert [next(counts), next(counts)] == [0, 0]
        allow(40)
        assert sum(counts) == 40


def test_fast_pieces_are_gathered_and_the_last_does_not_wait(llm, allow, monkeypatch):
    monkeypatch.setattr("engine.api.relay.GATHER_SECONDS", 10 * PATIENCE)

    async def sizes():
        relay = Relay(llm._service, prepare(llm))
        taken = []
        for windows in 1, 1, 38:
            allow(windows)
            taken.append(len(await asyncio.wait_for(relay.take(), PATIENCE)))
        assert relay.finished
        return taken

    assert asyncio.run(sizes()) == [1, 1, 38]


def test_gathered_pieces_go_out_though_no_more_follow_and_each_is_one_event(url, allow):
    body = BODY | {"stream": True, "return_token_ids": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body) as response:
        lines = (line for line in response.iter_lines() if line.startswith("data: {"))
        counts = (len(json.loads(line[6:])["choices"][0]["token_ids"]) for line in lines)
        for _ in range(2):
            allow(20)
            assert list(itertools.islice(filter(None, counts), 20)) == [1] * 20
