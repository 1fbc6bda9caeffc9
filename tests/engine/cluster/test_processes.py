"""`engine.serve` as users start it: with wrong settings, beside others, and stopped by signals."""

import functools
import json
import os
import signal
import socket

import psutil
import pytest

from engine import Engine, Sampling, SettingsError, StageError
from engine.cli import serve
from tests import tiny
from tests.helpers import Process, finish, run_module, wait_for
from tests.in_process import buckets, run_main
from tests.workers import worker_here

GREEDY = Sampling(temperature=0, max_tokens=26)


@pytest.fixture(scope="module", autouse=True)
def one_bucket():
    with buckets():
        yield


@pytest.fixture(scope="module")
def common(alphabet_model, cache_dir):
    return "--model", alphabet_model, "--cache-dir", cache_dir


@pytest.fixture(scope="module")
def worker(alphabet_model, cache_dir):
    with worker_here(alphabet_model, cache_dir) as address:
        yield address


def test_a_worker_serves_one_stage_0_at_a_time(alphabet_model, cache_dir, worker):
    with Engine(alphabet_model, cache_dir=cache_dir, peers=[worker]) as llm:
        with pytest.raises(StageError, match="busy serving another stage 0"):
            Engine(alphabet_model, cache_dir=cache_dir, peers=[worker], stage_timeout=1)
        assert len(finish(llm.complete(":", GREEDY))[0]) == 26


def test_stages_can_download_ahead_and_then_serve_over_a_thin_wire(common, alphabet_model, cache_dir, worker):
    done = run_main(serve.main, *common, "--peers", worker, "--download-only")
    assert (done.returncode, "every stage has its layers" in done.stderr) == (0, True), done.stderr
    with Engine(alphabet_model, cache_dir=cache_dir, peers=[worker], wire_dtype="int8") as llm:
        assert bytes(finish(llm.complete(":", GREEDY))[0]) == b"abcdefghijklmnopqrstuvwxyz"


def test_a_worker_with_another_model_is_refused_in_words(checkpoint, alphabet_model, cache_dir, worker, tmp_path):
    with pytest.raises(StageError, match=r"stage 1 .* it has another model"):
        Engine(checkpoint("llama")[1], cache_dir=cache_dir, peers=[worker])
    same_shape = tiny.oracle("glm", seed=1, hidden_size=tiny.VOCAB, num_attention_heads=2, tie_word_embeddings=False)
    with pytest.raises(StageError, match="its weights are not ours"):
        Engine(tiny.save(same_shape, tmp_path), cache_dir=cache_dir, peers=[worker])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(checkpoint, cache_dir, ending):
    arguments = "--model", checkpoint("llama")[1], "--cache-dir", cache_dir, "--port", 0, "--local-stages", 2
    with Process(*arguments, fresh=ending == signal.SIGINT) as server:
        server.url()
        children = psutil.Process(server.popen.pid).children()
        assert len(children) == 1
        os.killpg(server.popen.pid, ending)  # As a terminal does, to the group that this test started.
        server.ended()
        wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
        assert "Traceback" not in "".join(server.log)


def assert_refused(run, arguments, message):
    port = [] if "--listen" in arguments or "--join" in arguments else ["--port", 0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(*port, *arguments.format(taken=taken.getsockname()[1]).split())
    assert done.returncode != 0
    assert done.stderr.count("\n") == 1, done.stderr
    assert message in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model ./nowhere", "./nowhere: no such folder"),
        ("--local-stages 2 --split 1,1", "--split adds up to 2 layers"),
        ("--split 2,2", "--split has 2 numbers, and the pipeline has 1"),
        ("--split two", "invalid comma-separated int"),
        ("--peers nowhere", "--peers: 'nowhere' is not HOST:PORT"),
        ("--link-rtt-ms 5", "give --local-stages 2 or more"),
        ("--port 70000", "70000: a port is between"),
        ("--port {taken}", "address already in use"),
        ("--listen 0.0.0.0:0", "add --insecure"),
        ("--listen 127.0.0.1:0 --speculation off", "--speculation is stage 0's to set"),
        ("--join 0.0.0.0:{taken}", "add --insecure"),
        ("--join 127.0.0.1:0", "cannot be 0"),
        ("--join 127.0.0.1:{taken} --listen 127.0.0.1:0", "two ways to be a worker"),
        ("--join 127.0.0.1:{taken} --split 2,2", "a worker (--join) does not take it"),
        ("--join 127.0.0.1:{taken} --worker-id a:b", "--worker-id is 1 to 64"),
        ("--worker-id a", "give it with --join"),
        ("--accept nowhere", "--accept: 'nowhere' is not HOST:PORT"),
        ("--accept 0.0.0.0:0", "give --cluster-key"),
        ("--accept 127.0.0.1:0 --local-stages 2", "two ways to get stages"),
        ("--accept 127.0.0.1:0 --workers 0", "--workers: input should be greater"),
        ("--accept 127.0.0.1:0 --workers 2 --split 2,2", "the pipeline has 3 stages"),
        ("--workers 2", "to wait for at --accept"),
        ("--insecure", "give it with --listen, --join or --accept"),
        ("--cpu-experts 2", "this host computes on its CPU"),
        ("--spares 127.0.0.1:9", "stand in for --peers"),
        ("--cluster-key nowhere", "--cluster-key nowhere: no such file"),
        ("--api-key=", "--api-key: a key must be"),
        ("--ssl-certfile README.md", "not a PEM certificate"),
        ("--chat-template nowhere", "--chat-template nowhere: No such file"),
        ("--wire-dtype int8", "there is only one stage"),
        ("--hosts-per-stage 2", "a job needs --distributed"),
        ("--coordinator 127.0.0.1:9 --num-hosts 2 --host-id 2", "--host-id runs from 0 to 1"),
    ],
)
def test_a_wrong_setting_is_one_line(common, arguments, message):
    assert_refused(functools.partial(run_main, serve.main, *common), arguments, message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--listen 127.0.0.1:{taken}", "address already in use"),
        ("--accept 127.0.0.1:{taken}", "address already in use"),
        ("--device tpu", "install farstage[tpu]"),
        ("--memory-gib 0.3", "does not fit"),
        ("--tensor-parallel 2", "cannot be made from stage 0, which has 1"),
        ("--kv-cache-gib 1e-4 --max-context 500", "raise --kv-cache-gib"),
    ],
)
def test_no_library_adds_to_that_line_in_a_real_process(common, arguments, message):
    """These get as far as gRPC, JAX or uvicorn, any of which might print."""
    assert_refused(functools.partial(run_module, "engine.serve", *common), arguments, message)


def test_sampling_defaults_and_stop_tokens_come_from_the_checkpoint(tmp_path, cache_dir):
    folder = tiny.save(tiny.successor_model({97: 98, 98: 99, 99: 100}), tmp_path)
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "eos_token_id": [99]}))
    with Engine(folder, cache_dir=cache_dir) as llm:
        assert finish(llm.complete("a", Sampling(temperature=99)))[0] == [98, 99]
    with pytest.raises(SettingsError, match="--max-batch"):
        Engine(folder, max_batch=0)
