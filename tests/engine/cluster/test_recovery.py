"""Real workers end, stall and return in the middle of replies, whose text depends on all of their KV."""

import contextlib
import signal
import time

import httpx
import openai
import pytest

from engine.speculation.config import Speculation
from tests import tiny
from tests.helpers import Process, free_port, health, metric, random_tokens, wait_for
from transport.emulator import Emulator, Link

PROMPT, COUNT = random_tokens(200) * 2, 70
SAMPLING = {"temperature": 0.7, "seed": 5, "frequency_penalty": 0.1}


class Worker:
    """Behind a link that the test can stall, which decides where in a reply a fault falls."""

    def __init__(self, common, stack):
        self._arguments, self._stack = (*common, "--listen", f"127.0.0.1:{(port := free_port())}"), stack
        self.link = stack.enter_context(contextlib.closing(Emulator(f"127.0.0.1:{port}", Link(rtt_ms=2))))
        self.start()

    def start(self):
        self.process = self._stack.enter_context(Process(*self._arguments))

    def kill(self):
        self.process.popen.kill()
        self.process.ended()
        self.link.flowing.set()


class Cluster:
    def __init__(self, common, stack, stages, spares, *flags):
        self.workers = [Worker(common, stack) for _ in range(stages - 1 + spares)]
        addresses = [worker.link.address for worker in self.workers]
        places = ["--peers", ",".join(addresses[: stages - 1])] + ["--spares", addresses[-1]] * spares
        self.url, self._salts = f"http://127.0.0.1:{(port := free_port())}", iter(range(999))
        self.server = stack.enter_context(Process(*common, *places, "--port", port, "--max-batch", 2, *flags))
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    def stream(self, prompt=PROMPT, salt=None, speculation="off"):
        extra = {"ignore_eos": True, "return_token_ids": True, "speculation": speculation}
        extra["cache_salt"] = salt or str(next(self._salts))
        return self.client.completions.create(
            model="", prompt=prompt, max_tokens=COUNT, stream=True, extra_body=extra, **SAMPLING
        )

    def reply(self, **fields):
        chunks = list(self.stream(**fields))
        return tokens_of(chunks), chunks[-1].timings["cache_n"]

    def caught(self, worker, phase, **fields):
        """A reply's first tokens and the rest of its stream, with its windows held up before that worker."""
        if phase == "prefill":
            worker.link.flowing.clear()
        stream = self.stream(**fields)
        first = tokens_of([next(stream)]) if phase == "decode" else []
        worker.link.flowing.clear()
        wait_for(lambda: metric(self.url, "farstage_windows_in_flight"))
        return first, stream

    def recoveries(self, kind):
        return metric(self.url, f'farstage_recoveries_total{{kind="{kind}"}}')


def tokens_of(chunks):
    return [token for chunk in chunks for token in chunk.choices[0].token_ids]


@pytest.fixture(scope="module")
def common(tmp_path_factory, cache_dir):
    folder = tiny.save(tiny.oracle("llama"), tmp_path_factory.mktemp("model"))
    return "--model", folder, "--cache-dir", cache_dir


@pytest.fixture(scope="module")
def three(common):
    """Three workers and a spare."""
    with contextlib.ExitStack() as stack:
        cluster = Cluster(common, stack, 4, 1, "--split", "1,1,1,1")
        cluster.server.url()
        cluster.expected = cluster.reply()[0]
        yield cluster
        assert "Traceback" not in "".join(cluster.server.log)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_worker_ends_and_the_text_is_unchanged(three, stage, phase):
    workers, before = three.workers, three.recoveries("replay")
    victim, guessing = workers[stage - 1], Speculation.ngram(fixed_window=True).model_dump(exclude_none=True)
    first, stream = three.caught(victim, phase, speculation=guessing if stage == 2 else "off")
    victim.kill()
    three.server.says(rf"stage {stage} \({victim.link.address}\).*trying again")
    assert health(three.url).status_code == 503
    if by_spare := (stage + (phase == "decode")) % 2:
        three.server.says(f"going on without {victim.link.address}")
        workers[stage - 1], workers[-1] = workers[-1], victim
    else:
        workers[-1].link.flowing.clear()  # However slowly the worker starts, it is the one to return.
    victim.start()
    assert first + tokens_of(stream) == three.expected
    assert (three.recoveries("replay"), health(three.url).status_code) == (before + 1, 200)
    workers[-1].link.flowing.set()
    if by_spare:
        victim.process.says("listening")


def test_a_reconnect_keeps_the_kv(three):
    before = [three.recoveries("reconnect"), metric(three.url, "farstage_windows_total")]
    first, stream = three.caught(three.workers[1], "decode")
    three.workers[1].link.cut()
    three.workers[1].link.flowing.set()
    assert first + tokens_of(stream) == three.expected
    assert three.recoveries("reconnect") == before[0] + 1
    assert metric(three.url, "farstage_windows_total") - before[1] < COUNT + 1.5 * len(PROMPT) / 64


def test_a_worker_that_restarts_while_idle_voids_the_prefix_cache(three):
    assert [three.reply(salt="idle") for _ in range(2)] == [(three.expected, 0), (three.expected, 384)]
    three.workers[-1].link.flowing.clear()
    three.workers[0].kill()
    three.workers[0].start()
    wait_for(lambda: health(three.url).status_code == 503)
    assert three.reply(salt="idle") == (three.expected, 0)
    three.workers[-1].link.flowing.set()


def test_a_short_stall_tears_nothing_down(three):
    before = metric(three.url, "farstage_recoveries_total")
    first, stream = three.caught(three.workers[2], "decode")
    assert httpx.get(f"{three.url}/health").is_success
    time.sleep(2)
    three.workers[2].link.flowing.set()
    assert first + tokens_of(stream) == three.expected
    assert metric(three.url, "farstage_recoveries_total") == before
    for link in "0-1", "1-2", "2-3", "3-0":
        wait_for(lambda link=link: metric(three.url, f'farstage_link_round_trip_seconds{{link="{link}"}}') >= 0.002)
        assert metric(three.url, f'farstage_link_bytes_total{{link="{link}"}}') > 0


def test_sigterm_lets_replies_end_on_a_worker_and_on_stage_0(three):
    worker, before = three.workers[0], three.recoveries("replay")
    first, stream = three.caught(three.workers[2], "decode")
    for process in worker.process, three.server:
        process.popen.send_signal(signal.SIGTERM)
        process.says("shutting down once")
    assert health(three.url).status_code == httpx.post(f"{three.url}/v1/completions", json={}).status_code == 503
    assert three.recoveries("replay") == before
    three.workers[2].link.flowing.set()
    assert first + tokens_of(stream) == three.expected
    assert worker.process.ended() == three.server.ended() == 0


def test_a_stage_lost_in_warm_up_is_named_and_survivors_take_a_dead_ones_layers(common):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(common, stack, 3, 0, "--stage-timeout", 4)
        middle, last = cluster.workers
        cluster.server.says("stage 2: layers")
        middle.kill()
        cluster.server.says(rf"stage 1 \({middle.link.address}\).*trying again")
        wait_for(lambda: middle.link.address in health(cluster.url).text)
        assert "ready" not in "".join(cluster.server.log)
        middle.start()
        cluster.server.url()
        expected = cluster.reply()[0]
        first, stream = cluster.caught(last, "decode")
        last.kill()
        assert first + tokens_of(stream) == expected
        cluster.server.says(f"the workers are now: {middle.link.address}$")


def test_a_spare_that_cannot_serve_gives_way_to_the_worker_that_returns(common, tmp_path):
    other = "--model", tiny.save(tiny.oracle("llama", seed=1), tmp_path)
    with contextlib.ExitStack() as stack:
        spare = Worker((*common, *other), stack)
        cluster = Cluster(common, stack, 2, 0, "--split", "1,3", "--stage-timeout", 4, "--spares", spare.link.address)
        cluster.server.url()
        cluster.workers[0].kill()
        cluster.server.says("its weights are not ours")
        wait_for(lambda: httpx.post(f"{cluster.url}/v1/completions", json={}).status_code == 503)
        cluster.workers[0].start()
        wait_for(lambda: health(cluster.url).is_success)


def test_a_link_that_stalls_for_good_is_an_error_until_it_returns(common):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(common, stack, 2, 0, "--stage-timeout", 3, "--split", "1,3")
        cluster.server.url()
        (worker,), expected = cluster.workers, cluster.reply()[0]
        _, stream = cluster.caught(worker, "decode")
        with pytest.raises(openai.APIError, match=rf"stage 1 \({worker.link.address}\)"):
            assert not any(chunk.choices[0].finish_reason for chunk in stream)
        assert (health(cluster.url).status_code, "stage 1" in health(cluster.url).text) == (503, True)
        with pytest.raises(openai.InternalServerError):
            cluster.reply()
        worker.link.flowing.set()
        wait_for(lambda: health(cluster.url).is_success)
        assert cluster.reply()[0] == expected
