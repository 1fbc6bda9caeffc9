"""Requests that could end the server or hold up others. How long anyone waits is for `python -m bench.heavy`."""

import concurrent.futures
import contextlib
import copy
import json
import math
import queue
import signal
import socket

import psutil
import pytest

from bench.studies import heavy_requests
from engine.api import reading
from engine.chat.grammars import pool as grammar_pool
from engine.chat.grammars.process import GrammarProcess
from engine.chat.grammars.schema_limits import MAX_OPTIONAL_PROPERTIES, MAX_REFERENCE_DEPTH
from engine.chat.prompts import prompter as prompts
from engine.errors import RequestError
from engine.tokenizer import Tokenizer
from tests.engine.api.protocols import HELLO, SCRIPTS, RefusedError
from tests.helpers import PATIENCE, wait_for

PLAIN = SCRIPTS["plain"]


def grammar_processes():
    """One for each grammar that is in use."""
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "engine.chat.grammars.worker" in child.cmdline():
                found += child.children()
    return found


def test_a_schema_past_a_limit_is_refused_with_that_limit(asker):
    for schema, words in (
        (heavy_requests.chain_of_references(1000), "128 references in a chain"),
        (heavy_requests.optional_properties(3000), "1,000 optional properties"),
        ({"const": "a" * 70_000}, "65,536 characters"),
        ({"enum": list(range(20_001))}, "20,000 values"),
    ):
        with pytest.raises(RefusedError, match=words):
            asker(**asker.schema(schema))
        with pytest.raises(RefusedError, match=words):
            asker(tools=[asker.tool("f", {"type": "object", "properties": {"a": schema}} | schema, strict=True)])


def test_a_schema_at_the_limits_works(asker_of):
    asker = asker_of("chat")
    text = heavy_requests.prose(50_000)
    assert asker(**asker.schema({"const": text}), max_tokens=30).text.startswith(f'"{text[:20]}')
    assert asker(**asker.schema(heavy_requests.chain_of_references(MAX_REFERENCE_DEPTH)), max_tokens=9).tokens == 9
    wide = asker.schema(heavy_requests.optional_properties(MAX_OPTIONAL_PROPERTIES))
    assert asker(**wide, logit_bias={ord('"'): 50}, max_tokens=40).text.count('": ') > 1


def test_bulky_grammars_take_turns_and_all_are_served(asker_of, monkeypatch):
    asker = asker_of("chat")
    monkeypatch.setattr(grammar_pool, "BULKY", -math.inf)
    count = min(grammar_pool.BULKY_AT_ONCE + 2, 16)
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        replies = pool.map(lambda _: copy.copy(asker)(guided_regex="a{200}", speculation="off"), range(count))
        assert [reply.text for reply in replies] == ["a" * 200] * count


def test_a_grammar_that_crashes_its_compiler_costs_only_its_request(asker_of, monkeypatch):
    asker = asker_of("chat")
    monkeypatch.setattr(prompts, "_check_form", lambda form: None)
    with pytest.raises(RefusedError, match="cannot be enforced"):
        asker(**asker.schema(heavy_requests.chain_of_references(5000)))
    assert asker(guided_choice=["red"]).text == "red"


def test_a_grammar_that_stalls_and_dies_within_a_reply_holds_up_no_other(asker_of, monkeypatch):
    def stall(own, question):
        monkeypatch.setattr(GrammarProcess, "ask", ask)
        (process,) = grammar_processes()
        process.suspend()
        stalled.put(process)
        return ask(own, question)

    asker = asker_of("chat")
    ask = GrammarProcess.ask
    stalled = queue.SimpleQueue()
    wait_for(lambda: not grammar_processes())
    monkeypatch.setattr(GrammarProcess, "ask", stall)
    body = {"messages": HELLO, "guided_regex": "[a-z]+", "enable_thinking": False, "stream": asker.stream}
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        reply = pool.submit(asker.http.post, "/v1/chat/completions", json=body)
        process = stalled.get(timeout=PATIENCE)
        try:
            assert asker().text == PLAIN
            assert asker(guided_choice=["red"]).text == "red"
        finally:
            process.kill()
        assert "could not be enforced any further: it takes over 5 s" in reply.result().text


def test_a_compilation_ends_when_its_client_leaves(asker_of, monkeypatch):
    asker = asker_of("chat")
    wait_for(lambda: not grammar_processes())
    body = json.dumps({"messages": HELLO, "guided_choice": ["red"], "stream": asker.stream})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    spec = prompts.GrammarSpec
    monkeypatch.setattr(prompts, "GrammarSpec", lambda field, write, free: spec(field, signal.pause, free))
    with socket.create_connection(("127.0.0.1", asker.http.base_url.port)) as connection:
        connection.sendall((head + body).encode())
        wait_for(grammar_processes)
        assert asker().text == PLAIN
    wait_for(lambda: not grammar_processes())


def test_too_many_messages_or_faults_are_refused(asker):
    with pytest.raises(RefusedError, match="262,144 objects"):
        asker([{}] * 300_000)
    with pytest.raises(RefusedError, match=r"at most 16,?384"):
        asker(HELLO * 16_385)
    with pytest.raises(RefusedError, match=r"^(messages|input)\.0"):
        asker([{}] * 16_000)
    with pytest.raises(RefusedError, match="over 1,000 fields are wrong"):
        asker(speculation=dict.fromkeys(map(str, range(2000)), 1))


@pytest.mark.parametrize("shift", range(6))
def test_what_is_within_strings_counts_toward_no_limit(monkeypatch, shift):
    monkeypatch.setattr(reading, "STRETCH", 5)
    monkeypatch.setattr(reading, "MAX_STRUCTURES", 4)
    texts = [" " * shift + '\\\\"{{{{:\\', '"[[[[[\\"\\\\', "{{{{{"]
    assert reading.read_fields(json.dumps({"a": [texts]}).encode()) == {"a": [texts]}
    with pytest.raises(RequestError, match="objects, arrays and keys"):
        reading.read_fields(json.dumps({"a": [texts, {}]}).encode())


def test_a_body_is_utf_8_and_any_other_is_refused_by_name():
    body = '{"a": "é"}'
    assert reading.read_fields(body.encode("utf-8-sig")) == {"a": "é"}
    for encoding, words in ("utf-16", "is UTF-16"), ("utf-16-be", "is UTF-16"), ("cp1252", "not UTF-8, at byte 7"):
        with pytest.raises(RequestError, match=words):
            reading.read_fields(body.encode(encoding))


def test_a_prediction_past_the_models_vocabulary_fails_alone(asker, monkeypatch):
    encode = Tokenizer.encode
    monkeypatch.setattr(
        Tokenizer, "encode", lambda own, text, *rest: [9999] if text == "new" else encode(own, text, *rest)
    )
    with pytest.raises(RefusedError, match="prediction: 9999 is not a token id"):
        asker(prediction={"type": "content", "content": "new"}, speculation="ngram")
    assert asker().text == PLAIN
