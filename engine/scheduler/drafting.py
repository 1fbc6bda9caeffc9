"""Feeds the draft model. It is a one-stage pipeline on stage 0, which uses the same lanes and page numbers.

It guesses one token a step, at the tip of all that a sequence has in flight or could send. So it
runs ahead while windows travel, and skips whatever a likelier n-gram match already covers.
"""

import dataclasses
import math
from collections.abc import Callable

from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Sequence
from engine.speculation import controller
from engine.speculation.controller import Load
from engine.speculation.costs import Costs
from engine.speculation.proposer import Draft, Guess
from engine.window import MAX_ROWS, Reply, Segment, Window

LONG_SHOT = 0.1  # Below this chance a guess is not worth making, even in idle time.
RETRY = 16  # A drafter that does not pay is still asked once in this many trips.


class Drafting:
    def __init__(self, scheduler: Scheduler, costs: Costs, run: Callable[[Window], Reply]) -> None:
        self._scheduler, self._costs, self._run = scheduler, costs, run
        self.behind = False  # The last step only read, and there is more to read.

    def step(self) -> bool:
        """Runs the draft model once, if that is worth more than sending or waiting, and says whether it guessed.

        Reading a long prompt takes many steps, and windows must go out between them.
        """
        sequences, segments, free = [], [], MAX_ROWS
        decoding = [sequence for sequence in self._scheduler.roster.running if sequence.decoding]
        for sequence in decoding:
            if (
                free
                and sequence.policy.strategy == "draft"
                and (path := self._path(sequence, len(decoding))) is not None
            ):
                sequences.append(sequence)
                segments.append(self._segment(sequence, path, free))
                free -= len(segments[-1].tokens)
        self.behind = bool(segments) and not any(segment.sampled for segment in segments)
        if not segments:
            return False
        window = Window(0, segments)
        reply = self._run(window)
        self._costs.observe(window, reply, None)
        for sequence, answer in zip(sequences, reply.answers, strict=True):
            sequence.proposer.line.extend(map(Guess, answer.tokens, answer.confidences))
        return not self.behind

    def _path(self, sequence: Sequence, crowd: int) -> list[Draft] | None:
        """The drafts after which the model should guess, or None if it should not."""
        policy, expected = sequence.policy, sequence.proposer.model_chance
        if sequence.in_flight >= policy.max_in_flight:
            return None
        chain = sequence.drafts()
        settled = next((n for n, draft in enumerate(chain) if not draft.informed and draft.chance < expected), None)
        chain = chain[:settled]
        path = [*sequence.ahead, *chain]
        position = len(sequence.tokens) + len(path)
        has_guess = sequence.proposer.shared(path) == len(path) < len(sequence.proposer.line)
        if has_guess or len(chain) >= sequence.room or position > self._scheduler.roster.capacity(sequence):
            return None
        if policy.fixed_window or (sequence.unsent and not path and sequence.trips % RETRY == 0 and not sequence.ahead):
            return path
        costs, seconds = self._scheduler.costs, self._costs.compute(1, position)
        chances = [draft.chance for draft in chain]
        load = Load().plus(position, 1).extended(position, chances)
        if math.prod(chances) * expected < crowd * controller.break_even(costs, load, position, seconds):
            return None
        if sequence.unsent:
            return path
        # A step that outlasts the wait for the next reply delays the correction, should one be needed.
        oldest = self._scheduler.flights[0]
        late = self._scheduler.clock() + seconds - oldest.sent_at - costs.latency(oldest.rows, oldest.context)
        chance = math.prod(draft.chance for draft in path) * expected
        return path if chance >= LONG_SHOT + max(0.0, min(late, seconds)) * controller.rate(costs, load) else None

    def _segment(self, sequence: Sequence, path: list[Draft], most: int) -> Segment:
        """Brings the model's cache up to the path's end, or `most` rows nearer to it."""
        line, shared = sequence.proposer.line, sequence.proposer.shared(path)
        while len(line) > shared:
            line.pop()
        line.extend(Guess(draft.token, None) for draft in path[shared:])
        committed = len(sequence.tokens)
        end = committed + len(path)
        start = min(sequence.drafter_sent, committed + shared, end - 1)
        tokens = sequence.tokens[start : start + most] + [draft.token for draft in path[max(start - committed, 0) :]]
        tokens = tokens[:most]
        self._scheduler.roster.grow(sequence, end)
        settings = dataclasses.replace(sequence.request.settings, logprobs=False, top_logprobs=0)
        segment = Segment.chain(
            sequence.lane,
            tokens,
            start,
            sequence.pages,
            sampled=int(start + len(tokens) == end),
            first_page=sequence.drafter_pages_sent,
            pages=sequence.pages[sequence.drafter_pages_sent :],
            settings=None if start else settings,
        )
        sequence.drafter_sent, sequence.drafter_pages_sent = start + len(tokens), len(sequence.pages)
        return segment
