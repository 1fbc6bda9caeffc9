"""The simulator's world, with a model whose token depends on every token that its slots hold."""

import collections
import random

from bench.simulator.scripts import Calibrated
from bench.simulator.simulator import Hosts, Simulator
from engine.config.policy import resolve
from engine.config.speculation import Speculation
from engine.scheduler.request import Request
from engine.window import CPU_DECODE_ROWS, CPU_WINDOW_ROWS, HeadCosts, LaneSettings
from transport.emulator import Link


class Circle:
    """Mostly goes round 23 tokens. One wrong token anywhere in its context changes when it does not."""

    def __init__(self, novelty=0.15, tokens=23):
        self._novelty, self._tokens = novelty, tokens

    def start(self, key):
        return 0, 0

    def step(self, state, token):
        return hash((state, token)), token

    def choose(self, state):
        chance = random.Random(state[0])
        return chance.randrange(self._tokens) if chance.random() < self._novelty else (state[1] + 1) % 23


class Fork(Circle):
    """Goes one or two steps at a time, so that a tree can cover what a chain cannot."""

    def choose(self, state):
        return (state[1] + 1 + random.Random(state[0]).randrange(2)) % 23


repetitive, copying, novel, forking = Circle(), Circle(0), Circle(1, 10**6), Fork()


def plain(model, prompt, count):
    state, tokens = model.start(0), []
    for token in prompt:
        state = model.step(state, token)
    for _ in range(count):
        tokens.append(model.choose(state))
        state = model.step(state, tokens[-1])
    return tokens


class Watched(Simulator):
    cache_dir = None  # The tests' own, from conftest.py.

    def __init__(
        self,
        model,
        link=0.025,
        lanes=4,
        pages=200,
        skill=0.7,
        per_row=0.001,
        jitter=0.0,
        rows=CPU_WINDOW_ROWS,
        stages=2,
        mbps=None,
        shared=False,
        host=lambda rows: 0.0,
        stage_seconds=None,
        decode_rows=CPU_DECODE_ROWS,
        page_seconds=None,
        states=0,
    ):
        """`host` and `stage_seconds` give the scheduler's time and each stage's, from a window's rows."""
        stage_seconds = stage_seconds or (lambda rows: 0.02 / stages + per_row / stages * rows)
        hosts = Hosts(
            [lambda window: stage_seconds(window.rows)] * stages,
            Link(1000 * link, 1000 * jitter, mbps),
            row_bytes=4096,
            shared=shared,
            handling=0,
            drafter=lambda window: 0.004 + 0.0002 * window.rows,
            head=HeadCosts(level=0.001),
            stand_in=Calibrated(skill),
            scheduler=lambda window: host(window.rows),
            decode_rows=decode_rows,
            page_seconds=page_seconds,
            states=states,
        )
        super().__init__(hosts, model, lanes, pages, rows, self.cache_dir)
        self.checks_invariants = False
        self.began, self.windows, self.most_in_flight = self.now, [], 0
        self.tokens, self.last = collections.defaultdict(list), {}
        self.on_window, self.on_update = self._note_window, self._note_update

    def submit(self, prompt, count, speculation="off", stop_tokens=(), **fields):
        policy = resolve(Speculation(draft_model="small"), True, Speculation.model_validate(speculation))
        request = Request(prompt, count, frozenset(stop_tokens), LaneSettings(), policy, **fields)
        self.scheduler.submit(request)
        return request

    def step(self):
        more = super().step()
        if self.checks_invariants:
            self.scheduler.check_invariants()
        return more

    def run(self):
        while self.step():
            pass
        return self

    @property
    def seconds(self):
        return self.now - self.began

    def _note_window(self, window):
        self.windows.append(window)
        self.most_in_flight = max(self.most_in_flight, len(self.scheduler.flights))

    def _note_update(self, update):
        self.tokens[update.request] += [token.id for token in update.tokens]
        self.last[update.request] = update
