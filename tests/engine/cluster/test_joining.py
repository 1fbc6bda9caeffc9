"""Workers that only dial out, relays, and pipelines that grow again.

Most tests have fake stages in this process. The last runs a real model in real processes.
"""

import contextlib
import socket
import threading
import time
from unittest import mock

import openai
import psutil
import pytest

from engine.cluster import cluster as clusters
from engine.cluster import routes
from engine.cluster.membership import Membership
from engine.cluster.peers import Peers
from engine.cluster.worker_id import kept_worker_id
from engine.errors import StageError
from engine.planner.partition import Planner
from engine.planner.splits import LastSplit
from engine.stage.host import Host
from models.checkpoint.checkpoint import Checkpoint
from models.errors import ModelError
from models.sharding import Shard
from tests import tiny
from tests.clusters import GUESSING, Cluster, Worker, tokens_of
from tests.helpers import PATIENCE, Process, free_port, health, metric, served, wait_for
from tests.workers import FakeStage, fake_stages, worker_here
from transport import gate
from transport.credentials import ClusterKey
from transport.emulator import Emulator, Link
from transport.stream import LinkError


class Joiner:
    """Dials out through a link that the test can stall."""

    def __init__(self, run, accept, stack):
        """`run(address)` is a context in which the worker lives."""
        self._run = run
        self.link = stack.enter_context(contextlib.closing(Emulator(accept, Link(rtt_ms=2))))
        self._life = stack.enter_context(contextlib.ExitStack())
        self.start()

    def start(self):
        self.process = self._life.enter_context(self._run(self.link.address))

    def kill(self):
        self._life.close()
        self.link.flowing.set()


class Rig:
    """Starts fake stages."""

    def __init__(self, model, cache_dir, stack):
        self._model, self._cache_dir, self._stack = model, cache_dir, stack
        self.accept = f"127.0.0.1:{free_port()}"

    def joiner(self, name, model=None, **settings):
        def run(address):
            return worker_here(model or self._model, self._cache_dir, address, join_as=name, **settings)

        return Joiner(run, self.accept, self._stack)

    def listener(self):
        return Worker(lambda address: worker_here(self._model, self._cache_dir, address), self._stack)

    def serve(self, **settings):
        return Cluster(self._stack.enter_context(served(self._model, self._cache_dir, max_batch=2, **settings)), [])


@pytest.fixture
def rig(model, cache_dir, monkeypatch, says):
    monkeypatch.setattr("engine.cluster.peers.SPARE_SECONDS", 0.1)
    monkeypatch.setattr("engine.cluster.peers.SURVIVOR_SECONDS", 0.3)
    monkeypatch.setattr("engine.cluster.peers.FIRST_DELAY_SECONDS", 0.2)
    monkeypatch.setattr("engine.cluster.growth.LOOK_SECONDS", 0.1)
    monkeypatch.setattr("transport.joining.RETRY_SECONDS", 0.1)
    monkeypatch.setattr("engine.stage.hardware.speed.ram_bandwidth", lambda _: 1e10)
    with fake_stages(), contextlib.ExitStack() as stack:
        yield Rig(model, cache_dir, stack)


@pytest.fixture
def loads(monkeypatch, rig):
    """The layers of each load, on any host."""
    seen = []
    load = Host.load

    def record(host, assignment, progress):
        seen.append(assignment.layers)
        return load(host, assignment, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Host, "load", record)
        yield seen


def stages(cluster):
    answer = health(cluster.url)
    return answer.json()["stages"] if answer.is_success else None


def shrunk(rig):
    """A pipeline that has lost its second worker, which listens."""
    first, second = rig.listener(), rig.listener()
    cluster = rig.serve(peers=[first.address, second.address])
    second.kill()
    wait_for(lambda: stages(cluster) == 2)
    return cluster, first, second


def test_joiners_go_first_and_only_the_hop_between_two_of_them_is_relayed(rig, says, caplog, expected):
    last, first, listener = rig.joiner("b"), rig.joiner("a"), rig.listener()
    with mock.patch.object(Planner, "plan", autospec=True, side_effect=Planner.plan) as plan:
        cluster = rig.serve(accept=rig.accept, workers=2, peers=[listener.address])
    to_first, detour, *_ = plan.call_args.args[-1]
    assert detour.rtt_ms >= to_first.rtt_ms + 2  # It adds the link to the second, which takes at least that.
    says(r"stage 1 \(a\) cannot reach stage 2 \(b\): it only dials out; stage 0 relays")
    assert caplog.text.count("relays") == 1
    assert cluster.reply(speculation=GUESSING)[0] == expected
    wait_for(lambda: metric(cluster.url, 'farstage_link_round_trip_seconds{link="1-2"}') >= 0.004)

    for worker in first, last:
        head, stream = cluster.caught(worker, "decode")
        worker.link.cut()
        worker.link.flowing.set()
        assert head + tokens_of(stream) == expected


def test_listeners_that_cannot_reach_each_other_are_relayed(rig, says, expected, monkeypatch):
    def unreachable(*_):
        raise LinkError("no route to host")

    monkeypatch.setattr(routes, "dial", unreachable)
    monkeypatch.setattr("engine.cluster.worker.dial", unreachable)
    cluster = rig.serve(peers=[rig.listener().address for _ in range(3)])
    says(r"stage 2 \S+ cannot reach stage 3 \S+ no route to host; stage 0 relays")
    assert cluster.reply(speculation=GUESSING)[0] == expected


def test_an_address_that_leads_a_worker_back_to_itself_is_relayed(rig, says, expected, monkeypatch):
    first, second = rig.listener(), rig.listener()
    dial = routes.dial
    monkeypatch.setattr(routes, "dial", lambda _, *rest: dial(first.address, *rest))
    cluster = rig.serve(peers=[first.address, second.address])
    says("that address leads to another worker; stage 0 relays")
    assert cluster.reply()[0] == expected


def test_a_joiners_own_error_reaches_stage_0(rig, monkeypatch):
    load = Host.load

    def fail_on_workers(host, assignment, progress):
        if assignment.layers.start:
            raise ModelError("its disk is full")
        return load(host, assignment, progress)

    rig.joiner("a")
    with monkeypatch.context() as patch, pytest.raises(match=r"stage 1 \(a\): its disk is full"):
        patch.setattr(Host, "load", fail_on_workers)
        rig.serve(accept=rig.accept)


def test_a_joiner_that_would_not_help_stands_by_and_replaces_a_lost_one(rig, says, expected):
    first = rig.joiner("a")
    cluster = rig.serve(accept=rig.accept)
    rig.joiner("b")
    says("not taking b into the pipeline: .* it stands by as a spare")
    head, stream = cluster.caught(first, "decode")
    first.kill()
    assert head + tokens_of(stream) == expected
    says("going on without a; the workers are now: b$")


def test_a_joiner_with_too_little_memory_does_not_keep_the_server_down(rig, says, expected):
    first = rig.joiner("a")
    cluster = rig.serve(accept=rig.accept)
    rig.joiner("b", memory_gib=0.01)
    says("not taking b into the pipeline: .* does not fit")
    first.kill()
    says("going on without a; the workers are now: none$")
    assert cluster.reply()[0] == expected


def test_a_worker_that_restarts_with_too_little_memory_is_dropped(rig, says, expected, monkeypatch):
    monkeypatch.setattr("engine.cluster.peers.SURVIVOR_SECONDS", 2)
    first = rig.joiner("a")
    cluster = rig.serve(accept=rig.accept)
    first.kill()
    rig.joiner("a", memory_gib=0.01)
    says("going on without a; the workers are now: none$")
    assert cluster.reply()[0] == expected


@pytest.fixture
def once_joined(monkeypatch):
    """Makes stage 0 slow to start, so that it finds these workers all there."""

    def hold(*names):
        def wait_first(peers):
            wait_for(lambda: peers._join_server.workers() == list(names))
            await_joiners(peers)

        monkeypatch.setattr(Peers, "await_joiners", wait_first)

    await_joiners = Peers.await_joiners
    return hold


def test_the_start_passes_over_joiners_that_cannot_serve(rig, says, expected, once_joined, tmp_path):
    rig.joiner("1-small", memory_gib=0.01)
    rig.joiner("2-other", tiny.save(tiny.oracle("llama", seed=1), tmp_path))
    rig.joiner("3-good")
    once_joined("1-small", "2-other", "3-good")
    cluster = rig.serve(accept=rig.accept)
    says(r"does not fit.*\(stage 1 is 1-small\)")
    says(r"stage 1 \(2-other\): its weights are not ours")
    says("the workers are now: 3-good$")
    assert cluster.reply()[0] == expected


def test_the_start_prefers_the_joiner_that_has_served_before(rig, says, model, cache_dir, once_joined):
    LastSplit(cache_dir, str(model), ["veteran"]).write([2, 2])
    rig.joiner("novice")
    rig.joiner("veteran")
    once_joined("novice", "veteran")
    rig.serve(accept=rig.accept)
    says("the workers are now: veteran$")


@contextlib.contextmanager
def held_reply(cluster):
    """Yields the stream of a reply that has begun. Replies stand still, while every link stays free."""
    release = threading.Event()
    submit = FakeStage.submit

    def wait_first(stage, window, x, seconds=()):
        if x is not None:
            release.wait(PATIENCE)
        return submit(stage, window, x, seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FakeStage, "submit", wait_first)
        try:
            stream = cluster.stream()
            wait_for(lambda: metric(cluster.url, "farstage_windows_in_flight"))
            yield stream
        finally:
            release.set()


def test_a_pipeline_grows_after_its_hosts_have_loaded_and_its_reply_has_ended(rig, says, loads, expected, monkeypatch):
    monkeypatch.setattr("engine.cluster.growth.Growth.holds_requests", lambda _: True)
    cluster, first, second = shrunk(rig)
    with held_reply(cluster) as stream:
        before = len(loads)
        second.start()
        says("every host is ready")
        prepared = len(loads)
        later = cluster.stream()
        assert stages(cluster) == 2
    assert tokens_of(stream) == tokens_of(later) == expected
    assert stages(cluster) == 3
    says(f"the pipeline has grown; the workers are now: {first.address}, {second.address}$")
    assert before < prepared == len(loads)
    assert metric(cluster.url, "farstage_recoveries_total") == 1  # The loss alone.


def test_a_host_with_no_room_for_two_stages_only_downloads_ahead(rig, says, loads, expected, monkeypatch):
    downloads = []
    monkeypatch.setattr("engine.cluster.growth.Growth._holds_both", lambda *_: False)
    monkeypatch.setattr(Host, "download", lambda _, assignment, progress: downloads.append(assignment.layers))
    cluster, _, second = shrunk(rig)
    second.start()
    says("the pipeline has grown")
    assert sorted(layers.start for layers in downloads) == sorted(layers.start for layers in loads[:3])[:2]
    assert cluster.reply()[0] == expected


def test_a_switch_that_fails_goes_back_to_the_old_workers_and_is_tried_again(rig, says, expected):
    faults = [StageError("stage 2: it has restarted")]
    gather = Membership.gather_proposed

    def fail_once(*arguments):
        if faults:
            raise faults.pop()
        return gather(*arguments)

    cluster, _, second = shrunk(rig)
    with mock.patch.object(Membership, "gather_proposed", fail_once):
        second.start()
        says("(?s)it has restarted; trying again.*every stage is back, with its KV.*the pipeline has grown")
    assert cluster.reply()[0] == expected


def test_a_new_worker_is_taken_in_for_a_longer_context_until_layers_run_out(rig, says, model, cache_dir, expected):
    layer_bytes = Checkpoint(str(model), cache_dir).config.kv_shape(Shard()).slot_bytes("float32")
    for name in "ac":
        rig.joiner(name)
    cluster = rig.serve(accept=rig.accept, workers=2, dtype="float32", kv_cache_gib=700 * layer_bytes / 2**30)
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        cluster.reply()
    rig.joiner("b")
    says("(?s)take in b, for a context of .*the workers are now: a, b, c$")
    assert cluster.reply()[0] == expected
    rig.joiner("d")
    says("not taking d into the pipeline: .* has too few layers for 5 stages")


def test_a_returning_worker_with_other_weights_does_not_disturb_the_pipeline(rig, says, expected, tmp_path):
    first = rig.joiner("a")
    cluster = rig.serve(accept=rig.accept)
    first.kill()
    wait_for(lambda: stages(cluster) == 1)
    assert cluster.reply(salt="kept") == (expected, 0)
    rig.joiner("a", tiny.save(tiny.oracle("llama", seed=1), tmp_path))
    says("not taking a into the pipeline: a: its weights are not ours")
    assert cluster.reply(salt="kept") == (expected, 384)
    rig.joiner("b")
    says("the pipeline has grown; the workers are now: b$")
    assert cluster.reply()[0] == expected


def test_a_worker_that_leaves_before_the_switch_is_not_switched_to(rig, says, expected):
    cluster, _, second = shrunk(rig)
    with held_reply(cluster) as stream:
        second.start()
        says("every host is ready")
        second.kill()
        says("a worker left before the pipeline could grow")
    assert tokens_of(stream) == expected
    assert stages(cluster) == 2


def test_a_worker_that_goes_quiet_before_the_switch_is_waited_for(rig, says, expected, monkeypatch):
    growths = []
    start = clusters.Cluster.growth
    monkeypatch.setattr(clusters.Cluster, "growth", lambda *given: growths.append(start(*given)) or growths[-1])
    cluster, _, second = shrunk(rig)
    with held_reply(cluster) as stream:
        second.start()
        says("every host is ready")
        second.link.flowing.clear()
        wait_for(lambda: growths[-1].proposal is None)
    assert tokens_of(stream) == expected
    assert stages(cluster) == 2
    second.link.flowing.set()
    says("the pipeline has grown")


def test_workers_that_share_a_folder_have_their_own_ids_and_keep_them(tmp_path):
    with kept_worker_id(tmp_path) as first:
        with kept_worker_id(tmp_path) as second:
            assert first != second
        with kept_worker_id(tmp_path) as restarted:
            assert restarted == second
    (tmp_path / "worker-ids-v1" / "0.txt").write_bytes(b"\xff:")
    with kept_worker_id(tmp_path) as mended:
        assert mended.isascii() and mended not in (first, second)


def test_real_workers_that_only_dial_out_leave_and_return_among_strangers(model, checkpoint, cache_dir, tmp_path):
    def write_key(name):
        (tmp_path / name).write_text(ClusterKey.generate().text)
        (tmp_path / name).chmod(0o600)
        return tmp_path / name

    def run(address):
        return Process(*common, "--join", address, "--cluster-key", key)

    with served(model, cache_dir, max_batch=2) as url:
        expected = Cluster(url, []).reply()[0]
    common, key, port = ("--model", model, "--cache-dir", cache_dir), write_key("ours"), free_port()
    accept = f"127.0.0.1:{port}"
    with contextlib.ExitStack() as stack:
        flags = "--accept", accept, "--workers", 2, "--cluster-key", key, "--stage-timeout", 8
        server = stack.enter_context(Process(*common, *flags, "--port", 0, "--max-batch", 2))
        server.says("0 of 2 workers have joined")

        # Strangers come first, and stay.
        files = psutil.Process(server.popen.pid).num_fds()
        for number in range(5 * gate.MOST_UNPROVEN):
            stranger = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            stranger.sendall(gate.TLS_HANDSHAKE * (number % 2))
        server.says("too many connections were waiting")
        wait_for(lambda: psutil.Process(server.popen.pid).num_fds() < files + 4 * gate.MOST_UNPROVEN)
        staying, leaving = (Joiner(run, accept, stack) for _ in range(2))
        cluster = Cluster(server.url(), [])
        with Process(*common, "--join", accept, "--cluster-key", write_key("theirs")) as stranger:
            stranger.says("it has another cluster key")
        with Process(*common, "--model", checkpoint("glm")[1], "--join", accept, "--cluster-key", key) as mistaken:
            assert mistaken.ended() == 1
            assert "it has another model" in mistaken.log[-1]
        assert "turned away 127.0.0.1: it did not show our cluster key\n" in server.log
        assert sum("has joined from" in line for line in server.log) == 2

        for worker in staying, leaving:
            sockets = psutil.Process(worker.process.popen.pid).net_connections()
            assert psutil.CONN_LISTEN not in [each.status for each in sockets]
        assert (stages(cluster), cluster.reply(speculation=GUESSING)[0]) == (3, expected)

        name = leaving.process.says(r"joined stage 0 at \S+ as (\S+)")[1]
        head, stream = cluster.caught(leaving, "decode")
        leaving.kill()
        assert head + tokens_of(stream) == expected
        assert stages(cluster) == 2

        leaving.start()
        deadline = time.monotonic() + 3 * PATIENCE
        while not any("has grown" in line for line in server.log):
            assert cluster.reply()[0] == expected
            assert time.monotonic() < deadline
        assert name in server.says("has grown.*")[0]
        assert (stages(cluster), cluster.reply()[0]) == (3, expected)
        assert "Traceback" not in "".join(server.log + staying.process.log + leaving.process.log)
