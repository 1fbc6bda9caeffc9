"""`farstage status`, `farstage cache`, a prompt's progress, and where a request's time went."""

import io
import json
import re
import sys

import httpx
import pytest

from engine.cli import cache, prompt, status
from engine.cli.client import Connection
from engine.config.settings import Settings
from engine.core.bottleneck import bottleneck
from engine.core.snapshot import Snapshot, StageSnapshot, snapshot_scheduler
from tests.engine.scheduler.virtual import Watched, novel
from tests.helpers import random_tokens, served, wait_for
from tests.in_process import run_main
from tests.workers import fake_stages, worker_here


@pytest.fixture(scope="module")
def url(checkpoint, cache_dir):
    model = checkpoint("llama")[1]
    with fake_stages(), worker_here(model, cache_dir) as peer, served(model, cache_dir, peers=[peer]) as url:
        yield url


def chunks_of(url, **fields):
    body = {"prompt": random_tokens(400), "max_tokens": 3, "stream": True, "ignore_eos": True, **fields}
    lines = httpx.post(f"{url}/v1/completions", json=body).text.splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def test_a_prompt_reports_its_progress_only_if_asked(url):
    assert not any("prompt_progress" in chunk for chunk in chunks_of(url, prompt=random_tokens(400)[:100]))
    chunks = chunks_of(url, return_progress=True)
    reports = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert [(each["total"], each["cache"], each["processed"]) for each in reports] == [
        (400, 96, processed) for processed in range(160, 400, 64)
    ]
    assert all(not chunk["choices"][0]["text"] for chunk in chunks[: len(reports)])
    timings = chunks[-1]["timings"]
    assert timings["predicted_n"] == 3
    assert 0 < timings["prompt_compute_ms"] + timings["prompt_link_ms"] <= timings["prompt_ms"] + 1e-6


def test_the_terminal_sends_its_history_ahead_while_the_user_types(url, monkeypatch, capsys):
    class Keyboard(io.StringIO):
        def isatty(self):
            return True

        def readline(self):
            wait_for(lambda: self.tell() == 0 or len(asked) == 2)
            return super().readline()

    def watched(connection, body, own=Connection.chat):
        asked.append(([message["role"] for message in body["messages"]], body["max_tokens"]))
        return own(connection, body)

    asked = []
    monkeypatch.setattr(Connection, "chat", watched)
    monkeypatch.setattr(sys, "stdin", Keyboard("one\n"))
    assert run_main(prompt.main, "--url", url, "--max-tokens", 5).returncode == 0
    assert asked == [(["user"], 5), (["user", "assistant", "user"], 1)]


def test_status_shows_the_stages_links_and_caches(url, capsys):
    chunks_of(url)
    assert run_main(status.main, "--url", url).returncode == 0
    shown = capsys.readouterr().out
    for pattern in r"1 +127.0.0.1:\d+ +CPU +\d-3", r"0 to 1 +[\d.]+ ms +[\d,]+ Mbit/s", "0 running", r"Limit: \d+%":
        assert re.search(pattern, shown), shown


@pytest.mark.parametrize(
    ("world", "requests", "strategy", "cure"),
    [
        ({"link": 0.2}, [(5, 50)], "off", "round trips; --speculation auto"),
        ({"link": 0.2}, [(5, 50)], "ngram", "round trips; a --draft-head"),
        ({"mbps": 5}, [(2000, 2)], "ngram", "over the link; --wire-dtype compact"),
        ({"link": 0}, [(5, 50)], "ngram", "computing replies; smaller weights"),
        ({"lanes": 1}, [(300, 20)] * 6, "ngram", "waiting to start; raise --max-batch from 1"),
        ({"pages": 25}, [(300, 20)] * 6, "ngram", "waiting to start; raise --kv-cache-gib"),
    ],
)
def test_the_limit_is_named_with_its_cure(cache_dir, monkeypatch, world, requests, strategy, cure):
    monkeypatch.setattr(Watched, "cache_dir", cache_dir)
    simulator = Watched(novel, **world)
    for seed, (length, count) in enumerate(requests):
        simulator.submit(random_tokens(length, seed), count)
    scheduler = simulator.run().scheduler
    stages = [StageSnapshot(range(1), "cpu", None)] * 2
    snapshot = Snapshot(None, [], 0, simulator.stats, stages, [], snapshot_scheduler(scheduler), None)
    assert cure in bottleneck(snapshot, Settings(max_batch=world.get("lanes", 4)), strategy)


def test_the_cache_is_shown_by_model_and_freed_but_for_its_keys(tmp_path, capsys):
    def run(*arguments):
        done = run_main(cache.main, *arguments, "--cache-dir", tmp_path)
        return done.stderr + capsys.readouterr().out

    def left():
        return {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*") if path.is_file()}

    assert "holds nothing" in run()
    kept = {"kv-v1/key", "invitations-v1/stage-0.key", "joined-v1/token", "worker-ids-v1/0.txt"}
    for name in "hub-v1/org--big/c/f", "kv-v1/org--big/ab/p", "kv-v1/own/ab/p", "kernels/a.so", *kept:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(2_000_000))
    assert re.search(r"org/big +2.0 MB +2.0 MB\nown +2.0 MB\nkernels +2.0 MB\n8.0 MB in", run())
    assert "holds no ..; it has org/big, own, kernels" in run("remove", "..")
    assert run("remove", "org/big:Q4_K_M") == "freed 4.0 MB\n"
    assert run("remove", "kv") == "freed 2.0 MB\n"
    assert left() == {"kernels/a.so", *kept}
    run("remove", "all")
    assert left() == kept
