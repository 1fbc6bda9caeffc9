"""The real scheduler in virtual time, against a model whose token depends on all that its slots hold."""

import collections
import random
import zlib

from engine.scheduler.drafting import Drafting
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Request
from engine.scheduler.tally import Tally
from engine.speculation.config import Speculation
from engine.speculation.costs import Costs
from engine.speculation.policy import resolve
from engine.window import MAX_ROWS, Answer, LaneSettings, Reply, home_slot


def noise(context, salt):
    return random.Random(zlib.crc32(repr((context, salt)).encode()))


def repetitive(context, novelty=0.15):
    """Mostly goes round in a circle of 23 tokens. One wrong token anywhere in its context changes when it does not."""
    chance = noise(context, 0)
    return chance.randrange(23) if chance.random() < novelty else (context[-1] + 1) % 23


def novel(context):
    return noise(context, 0).randrange(10**6)


def plain(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(model(tokens))
    return tokens[len(prompt) :]


def costs_of(step, per_row, link=0.0, busiest=0.5):
    return Costs([step + per_row * rows for rows in range(MAX_ROWS + 1)], link=link, busiest=busiest)


class Slots:
    """A stage that keeps tokens where a real one keeps KV. Its guesses are right with chance `skill`."""

    def __init__(self, model, skill, guessing=False):
        self._model, self._skill, self._guessing = model, skill, guessing
        self._slots, self._tables = {}, collections.defaultdict(dict)

    def guess(self, context):
        return self._model(context) + (noise(context, 1).random() >= self._skill)

    def answer(self, segment):
        table = self._tables[segment.lane]
        table.update(enumerate(segment.pages, segment.first_page))
        self._slots.update(zip(segment.slots, segment.tokens, strict=True))
        line = [self._slots[home_slot(table, position)] for position in range(segment.positions[-1] + 1)]
        first = len(line) - segment.sampled + 1
        tokens = [(self.guess if self._guessing else self._model)(line[:end]) for end in range(first, len(line) + 1)]
        if self._guessing or not tokens:
            return Answer(tokens, [0.0] * len(tokens), confidences=[self._skill] * len(tokens))
        accepted = next((n for n, token in enumerate(line[first:]) if token != tokens[n]), len(tokens) - 1)
        context, drafts = line[:first] + tokens[: accepted + 1], []
        depth = 0 if segment.draft_on_reject_only and accepted == len(tokens) - 1 else segment.draft_depth
        while len(drafts) < depth and self._skill ** len(drafts) >= segment.draft_floor * bool(drafts):
            drafts.append(self.guess(context + drafts))
        return Answer(tokens, [0.0] * len(tokens), drafts=drafts, draft_confidences=[self._skill] * len(drafts))


class World:
    def __init__(self, model, link=0.025, lanes=4, pages=200, skill=0.7, per_row=0.001, jitter=0.0, rows=MAX_ROWS):
        self._rows = rows
        self.now, self.tally, self.windows, self.most_in_flight = 0.0, Tally(), [], 0
        self._truth, self._jitter = costs_of(0.02, per_row, link), jitter
        self.scheduler = Scheduler(lanes, pages, costs_of(0.02, per_row, link), lambda: self.now, self.tally, rows)
        self._stage, self._drafter = Slots(model, skill), Slots(model, skill, guessing=True)
        self._drafting = Drafting(self.scheduler, costs_of(0.004, 0.0002), self._draft)
        self._replies, self._free_at, self._random = collections.deque(), 0.0, random.Random(0)
        self.tokens, self.last = collections.defaultdict(list), {}

    def submit(self, prompt, count, speculation="off", stop_tokens=()):
        policy = resolve(Speculation(draft_model="small"), True, Speculation.model_validate(speculation))
        request = Request(prompt, count, frozenset(stop_tokens), LaneSettings(), policy)
        self.scheduler.submit(request)
        return request

    def step(self):
        """False once there is nothing left to do."""
        while self._replies and self._replies[0][1] <= self.now:
            for update in self.scheduler.on_reply(*self._replies.popleft()):
                self.tokens[update.request] += [token.id for token in update.tokens]
                self.last[update.request] = update
        if self._drafting.step():
            return True
        if window := self.scheduler.next_window():
            assert window.rows <= self._rows
            assert sum(segment.sampled for segment in window.segments) <= MAX_ROWS
            self.windows.append(window)
            start = max(self.now, self._free_at)
            self._free_at = start + self._truth.occupancy(window.rows, 0)
            arrival = start + self._truth.latency(window.rows, 0) + self._random.uniform(0, self._jitter)
            reply = Reply(window.id, [*map(self._stage.answer, window.segments)], [self._truth.compute(window.rows, 0)])
            self._replies.append((reply, max(arrival, self._replies[-1][1] if self._replies else 0)))
            self.most_in_flight = max(self.most_in_flight, len(self._replies))
        elif self._replies and not self._drafting.behind:
            self.now = self._replies[0][1]
        return bool(self._replies) or self._drafting.behind

    def run(self):
        while self.step():
            pass
        return self

    def _draft(self, window):
        self.now += (seconds := 0.004 + 0.0002 * window.rows)
        return Reply(0, [*map(self._drafter.answer, window.segments)], [seconds])
