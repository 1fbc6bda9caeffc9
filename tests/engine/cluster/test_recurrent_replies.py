"""Recurrent models over real stages: no strategy, pre-emption, loss or restart changes a token or a logprob."""

import contextlib
import json
import shutil

import pytest

from engine import Engine, Sampling, Speculation
from engine.scheduler.scheduler import Scheduler
from engine.speculation.cost_model import KNOTS, CostModel
from engine.window import NO_ROW
from tests.clusters import Worker
from tests.helpers import own_cache_dir, random_tokens, wait_for
from tests.in_process import buckets
from tests.workers import worker_here

PROMPT = random_tokens(45) * 2
# Only three tokens are likely, so guesses often hit.
SAMPLING = Sampling(seed=3, temperature=1.0, logit_bias=dict.fromkeys(range(3), 30), logprobs=1, max_tokens=120)


class Hosts:
    """Two stages, whose caches outlive them. The draft model is the model's own first three layers."""

    def __init__(self, model, cache_dir, folder):
        self._model, self._stack = model, contextlib.ExitStack()
        self._homes = [own_cache_dir(cache_dir, folder / name) for name in ("first", "second")]
        self._shallow = shutil.copytree(model, folder / "shallow")
        fields = json.loads((model / "config.json").read_text())
        text = fields["text_config"]
        text |= {name: value[:3] for name, value in text.items() if name.endswith("_types")} | {"num_hidden_layers": 3}
        (self._shallow / "config.json").write_text(json.dumps(fields))

    def start(self, drafts):
        self.worker = Worker(lambda address: worker_here(self._model, self._homes[1], address), self._stack)
        speculation = Speculation.auto(draft_model=self._shallow) if drafts else Speculation.auto()
        placing = {"peers": [self.worker.address], "split": [2, 2], "max_batch": 2, "max_context": 256}
        self.llm = self._stack.enter_context(
            Engine(self._model, cache_dir=self._homes[0], speculation=speculation, **placing)
        )

    def stop(self):
        self._stack.close()

    def ask(self, prompt=PROMPT, speculation="off", **fields):
        return self.llm.complete(prompt, SAMPLING, speculation, **fields)


def text_of(pieces):
    return [(entry.token_id, entry.logprob) for piece in pieces for entry in piece.logprobs]


@pytest.fixture(scope="module", params=["qwen3.5-moe", "glm-5-next"])
def hosts(request, checkpoint, cache_dir, tmp_path_factory):
    hosts = Hosts(checkpoint(request.param)[1], cache_dir, tmp_path_factory.mktemp("hosts"))
    with buckets(64):
        hosts.start(drafts=True)
        yield hosts
        hosts.stop()


@pytest.fixture(scope="module")
def plain(hosts):
    return text_of(hosts.ask())


@pytest.fixture
def windows(hosts, monkeypatch):
    """Those that are answered. Rows seem free, so that trees grow wide and deep whatever this machine's speed."""
    answered = []
    monkeypatch.setattr(hosts.llm._service._supervisor.scheduler, "costs", CostModel([0.001] * KNOTS, 64, link=1.0))
    monkeypatch.setattr(CostModel, "observe_host", lambda *_: None)
    monkeypatch.setattr(Scheduler, "_observe", lambda _, flight, *rest: answered.append(flight.window))
    return answered


@pytest.mark.parametrize("strategy", ["ngram", "mtp", "mtp-ngram", "draft"])
def test_trees_equal_plain(hosts, plain, windows, strategy):
    assert text_of(hosts.ask(speculation=strategy, cache_salt=strategy)) == plain
    segments = [segment for window in windows for segment in window.segments]
    assert any(len(set(segment.positions)) < len(segment.positions) for segment in segments)
    assert any(entry.row == NO_ROW and entry.target >= 0 for segment in segments for entry in segment.tape)
    if strategy == "ngram":
        assert any(entry.row == NO_ROW and entry.target < 0 for segment in segments for entry in segment.tape)


def test_requests_that_pre_empt_each_other_equal_plain(hosts, plain, monkeypatch):
    scheduler = hosts.llm._service._supervisor.scheduler
    build = scheduler.build_window
    left = [130, 160, 190]

    def pre_empting(now):
        running = scheduler.queues.running
        if left and running and len(running[-1].tokens) > left[0] and not scheduler.kv.states[0].folds:
            left.pop(0)
            scheduler.queues.preempt(running[-1])
        return build(now)

    monkeypatch.setattr(scheduler, "build_window", pre_empting)
    replies = [hosts.ask(speculation="mtp-ngram", cache_salt=salt) for salt in "ab"]
    assert [text_of(reply) for reply in replies] == [plain, plain]
    assert not left


def test_a_stage_that_is_killed_in_mid_reply_changes_nothing(hosts, plain, monkeypatch):
    commit = Scheduler._commit

    def stalling(scheduler, sequence):
        if len(sequence.tokens) > len(PROMPT) + 50 and not stalled:
            stalled.append(hosts.worker.link.flowing.clear())
        return commit(scheduler, sequence)

    stalled = []
    monkeypatch.setattr(Scheduler, "_commit", stalling)
    reply = hosts.ask(speculation=Speculation.ngram(window=4, fixed_window=True), cache_salt="killed")
    first = text_of([next(reply)])
    wait_for(lambda: stalled)
    hosts.worker.kill()
    hosts.worker.start()
    assert first + text_of(reply) == plain
    assert hosts.llm._service._supervisor._stats.recoveries["replay"] == 1


def test_a_follow_up_reads_few_tokens_again_also_after_a_restart(hosts, plain):
    whole = PROMPT + [token for token, _ in plain]
    follow_ups = {len(whole): [*whole, 7, 8], len(PROMPT) - 4: [*PROMPT[:-4], 7, 8]}
    cold = {known: text_of(hosts.ask(prompt, cache_salt=str(known))) for known, prompt in follow_ups.items()}
    for salt in "warm", "restarted":
        assert text_of(hosts.ask(speculation="mtp-ngram", cache_salt=salt)) == plain
        if salt == "restarted":
            hosts.stop()
            hosts.start(drafts=False)
        for known, prompt in follow_ups.items():
            pieces = list(hosts.ask(prompt, cache_salt=salt))
            assert text_of(pieces) == cold[known]
            assert known - pieces[-1].timings.cache_n < 48
