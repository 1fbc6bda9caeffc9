"""Workers end, stall and return in the middle of replies, whose text depends on all of their KV.

Most tests have fake stages in this process. The last few signal processes that run a real model.
"""

import contextlib
import itertools
import signal
import threading
import time

import httpx
import openai
import pytest

from engine.cluster.stage_loader import StageLoader
from engine.stage.disk.page_file import PageFile
from engine.stage.host import Host
from tests import tiny
from tests.clusters import COUNT, GUESSING, PROMPT, Cluster, Worker, tokens_of
from tests.helpers import PATIENCE, Process, free_port, health, metric, served, wait_for
from tests.workers import fake_stages, worker_here


@pytest.fixture
def fake(model, cache_dir, monkeypatch, says):
    """Makes a cluster of fake stages. Its last worker is a spare if that has a model."""
    monkeypatch.setattr("engine.cluster.peers.SPARE_SECONDS", 0.1)
    monkeypatch.setattr("engine.stage.hardware.speed.ram_bandwidth", lambda _: 1e10)

    def start(folder):
        return Worker(lambda address: worker_here(folder, cache_dir, address), stack)

    def make(split, spare_model=None, **settings):
        peers = [start(model) for _ in split[1:]]
        spares = [start(spare_model)] if spare_model else []
        settings["peers"] = [worker.address for worker in peers]
        settings["spares"] = [worker.address for worker in spares]
        url = stack.enter_context(served(model, cache_dir, split=split, max_batch=2, **settings))
        return Cluster(url, peers + spares)

    with fake_stages(), contextlib.ExitStack() as stack:
        yield make


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_worker_ends_and_the_text_is_unchanged(fake, model, says, expected, stage, phase):
    by_spare = (stage + (phase == "decode")) % 2
    cluster = fake([1, 1, 1, 1], spare_model=model if by_spare else None)
    victim, last = cluster.workers[stage - 1], cluster.workers[-1]
    first, stream = cluster.caught(victim, phase, speculation=GUESSING if stage == 2 else "off")
    if by_spare:
        last.link.flowing.clear()  # Until the outage has been seen.
    victim.kill()
    says(rf"stage {stage} \({victim.address}\).*trying again")
    wait_for(lambda: health(cluster.url).status_code == 503)
    if by_spare:
        last.link.flowing.set()
        says(f"going on without {victim.address}")
    else:
        victim.start()
    assert first + tokens_of(stream) == expected
    assert cluster.recoveries("replay") == 1
    assert health(cluster.url).is_success
    assert bool(metric(cluster.url, "farstage_drafts_accepted_total")) == (stage == 2)


def test_a_worker_that_was_replaced_returns_as_a_spare(fake, model, says, expected):
    cluster = fake([1, 3], spare_model=model)
    for victim, successor in itertools.permutations(cluster.workers):
        first, stream = cluster.caught(victim, "decode")
        victim.kill()
        says(f"going on without {victim.address}; the workers are now: {successor.address}$")
        assert first + tokens_of(stream) == expected
        victim.start()


def test_a_reconnect_keeps_the_kv(fake, expected):
    cluster = fake([1, 1, 1, 1])
    middle = cluster.workers[1]
    first, stream = cluster.caught(middle, "decode")
    middle.link.cut()
    middle.link.flowing.set()
    assert first + tokens_of(stream) == expected
    assert cluster.recoveries("reconnect") == 1
    assert metric(cluster.url, "farstage_windows_total") < COUNT + 1.5 * len(PROMPT) / 64


@pytest.mark.parametrize("has_its_disk", [True, False])
def test_after_a_worker_restarts_the_prefix_cache_is_what_the_disks_hold(fake, expected, monkeypatch, has_its_disk):
    cluster = fake([1, 1, 2])
    assert cluster.reply(salt="idle") == (expected, 0)
    assert cluster.reply(salt="idle") == (expected, 384)
    cluster.workers[0].kill()
    wait_for(lambda: health(cluster.url).status_code == 503)
    if not has_its_disk:
        own = PageFile.read
        monkeypatch.setattr(PageFile, "read", lambda file, sizes: None if "kv/1" in sizes else own(file, sizes))
    cluster.workers[0].start()
    assert cluster.reply(salt="idle") == (expected, 384 * has_its_disk)


def test_a_short_stall_tears_nothing_down(fake, expected):
    cluster = fake([1, 1, 1, 1])
    first, stream = cluster.caught(cluster.workers[2], "decode")
    assert health(cluster.url).is_success
    time.sleep(2)
    cluster.workers[2].link.flowing.set()
    assert first + tokens_of(stream) == expected
    assert metric(cluster.url, "farstage_recoveries_total") == 0
    for link in "0-1", "1-2", "2-3", "3-0":
        wait_for(lambda link=link: metric(cluster.url, f'farstage_link_round_trip_seconds{{link="{link}"}}') >= 0.002)
        wait_for(lambda link=link: metric(cluster.url, f'farstage_link_bytes_total{{link="{link}"}}') > 0)


def test_a_spare_that_cannot_serve_gives_way_to_the_worker_that_returns(fake, says, expected, tmp_path):
    cluster = fake([1, 3], spare_model=tiny.save(tiny.oracle("llama", seed=1), tmp_path), stage_timeout=1)
    cluster.workers[0].kill()
    says("its weights are not ours")
    wait_for(lambda: httpx.post(f"{cluster.url}/v1/completions", json={}).status_code == 503)
    cluster.workers[0].start()
    wait_for(lambda: health(cluster.url).is_success)
    assert cluster.reply()[0] == expected


def test_a_spare_that_freezes_while_it_loads_gives_way_to_the_worker_that_wakes(
    fake, model, says, expected, monkeypatch
):
    cluster = fake([1, 3], spare_model=model, stage_timeout=10 * PATIENCE)
    worker, spare = cluster.workers
    first, stream = cluster.caught(worker, "decode")
    load, loading, thawed = Host.load, threading.Event(), threading.Event()

    def load_slowly_once(*arguments):
        if not loading.is_set():
            loading.set()
            thawed.wait(2 * PATIENCE)
        return load(*arguments)

    Host.load = load_slowly_once  # Not by `monkeypatch`, which would put the fake back after `fake` has ended.
    monkeypatch.setattr("engine.cluster.remote.LOADING_SILENCE_SECONDS", 3)
    try:
        worker.kill()
        assert loading.wait(PATIENCE)
        trouble = health(cluster.url).text
        assert (spare.address in trouble, worker.address in trouble) == (True, False)
        spare.link.flowing.clear()
        worker.start()
        says(rf"stage 1 \({spare.address}\): nothing heard")
        assert first + tokens_of(stream) == expected
    finally:
        Host.load = load
        thawed.set()
        spare.link.flowing.set()


def test_stage_0_stops_loading_for_a_pipeline_that_has_lost_a_worker(fake, says, expected, monkeypatch):
    cluster = fake([2, 2])
    (worker,) = cluster.workers
    load, loading = StageLoader.load, threading.Event()

    def load_for_ever_once(loader, assignment, progress):
        if not assignment.layers.start and not loading.is_set():
            loading.set()
            wait_for(lambda: progress("loading", 0, 1))
        return load(loader, assignment, progress)

    monkeypatch.setattr(StageLoader, "load", load_for_ever_once)
    worker.link.cut()
    assert loading.wait(PATIENCE)
    worker.link.cut()
    says("every stage is back")
    assert cluster.reply()[0] == expected


def test_a_link_that_stalls_for_good_is_an_error_until_it_returns(fake, expected):
    cluster = fake([1, 3], stage_timeout=3)
    (worker,) = cluster.workers
    _, stream = cluster.caught(worker, "decode")
    with pytest.raises(openai.APIError, match=rf"stage 1 \({worker.address}\)"):
        assert not any(chunk.choices[0].finish_reason for chunk in stream)
    assert health(cluster.url).status_code == 503
    assert "stage 1" in health(cluster.url).text
    with pytest.raises(openai.InternalServerError):
        cluster.reply()
    worker.link.flowing.set()
    wait_for(lambda: health(cluster.url).is_success)
    assert cluster.reply()[0] == expected


@pytest.fixture
def real(model, cache_dir):
    """Starts three processes, and returns their cluster and stage 0's process before they are ready."""
    common = "--model", model, "--cache-dir", cache_dir

    def make(*flags):
        workers = [Worker(lambda address: Process(*common, "--listen", address), stack) for _ in range(2)]
        peers, port = ",".join(worker.address for worker in workers), free_port()
        server = stack.enter_context(Process(*common, "--peers", peers, "--port", port, "--max-batch", 2, *flags))
        return Cluster(f"http://127.0.0.1:{port}", workers), server

    with contextlib.ExitStack() as stack:
        yield make


def test_a_real_reply_outlasts_sigkill_of_a_worker_and_then_sigterm_of_a_worker_and_stage_0(real):
    cluster, server = real("--split", "1,1,2")
    middle, last = cluster.workers
    server.url()
    expected = cluster.reply()[0]

    first, stream = cluster.caught(last, "decode", speculation=GUESSING)
    last.kill()
    server.says(rf"stage 2 \({last.address}\).*trying again")
    last.start()
    assert first + tokens_of(stream) == expected
    assert cluster.recoveries("replay") == 1

    first, stream = cluster.caught(last, "decode")
    for process in middle.process, server:
        process.popen.send_signal(signal.SIGTERM)
        process.says("shutting down once")
    assert health(cluster.url).status_code == 503
    assert httpx.post(f"{cluster.url}/v1/completions", json={}).status_code == 503
    assert cluster.recoveries("replay") == 1
    last.link.flowing.set()
    assert first + tokens_of(stream) == expected
    assert middle.process.ended() == server.ended() == 0
    assert "Traceback" not in "".join(server.log)


def test_a_real_stage_lost_in_warm_up_is_named_and_survivors_take_a_dead_ones_layers(real):
    cluster, server = real("--stage-timeout", 4)
    middle, last = cluster.workers
    server.says("stage 2: layers")
    middle.kill()
    server.says(rf"stage 1 \({middle.address}\).*trying again")
    wait_for(lambda: middle.address in health(cluster.url).text)
    assert "ready" not in "".join(server.log)
    middle.start()
    server.url()
    expected = cluster.reply()[0]

    first, stream = cluster.caught(last, "decode")
    last.kill()
    assert first + tokens_of(stream) == expected
    server.says(f"the workers are now: {middle.address}$")
