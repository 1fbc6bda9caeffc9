"""Feeds the draft model. It is a one-stage pipeline on stage 0, which uses the same lanes, pages and slots.

A step asks it what follows the few nodes where that is worth most, sent or not. So it runs ahead while windows
travel, down every likely branch at once, and skips what a long match already covers.
"""

import bisect
import dataclasses
import itertools
from collections import abc
from typing import Literal

from engine.scheduler.flights import ScheduledSegment
from engine.scheduler.kv.allocation import DRAFT_MODEL
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.segments import next_segment
from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import Node
from engine.speculation.cost_model import QUIET, CostModel, WindowLoad
from engine.speculation.guesses import ROOT_ID, GuessTree, Question
from engine.speculation.proposers.protocol import DraftRequest
from engine.speculation.proposers.recycled import distributions_of_rows
from engine.speculation.selection import select
from engine.window import PageTransfer, Window, WindowOutput

LONG_SHOT = 0.05  # Tokens. For less, a step is not worth making even in idle time.
IDLE_PRICE = 0.5  # Even idle time is charged this much: a better question, or a window, could have had it.
READING_SHARE = 0.25  # Of the wait for a first token, the most that one step may take. Others' work slips in between.
RETRY_TRIPS = 32  # A draft model that does not pay is still asked once in this many.
TYPICAL_REPLY = 256  # Tokens. A reply that has run longer is expected to run as long again.
HORIZON = 96  # The most nodes of a tree that are considered.
LOADED_PAGES = 64  # The most that one step loads from disk.

Asked = tuple[Sequence, Question]


class Drafting:
    def __init__(
        self,
        scheduler: Scheduler,
        costs: CostModel,
        run: abc.Callable[[Window], WindowOutput],
        transfer: abc.Callable[[PageTransfer], PageTransfer] | None = None,
    ) -> None:
        """`costs` are the draft model's own. With `transfer`, it keeps its pages on stage 0's disk."""
        self._scheduler = scheduler
        self._costs = costs
        self._run = run
        self._transfer = transfer

    def step(self) -> Literal["guessed", "read"] | None:
        """Runs the draft model once, if that is worth more than sending or waiting.

        Reading a long prompt takes many steps, and windows must go out between them.
        """
        self._scheduler.queues.make_room()
        if self._load_pages():
            return "read"
        kv = self._scheduler.kv
        scheduled = []
        wanted = self._wanted()
        free_rows = self._costs.decode_rows
        if not wanted:
            wanted, free_rows = self._prompts_to_read()
        for sequence, node_ids in wanted.items():
            if free_rows and (entry := self._add_rows(sequence, node_ids, free_rows)):
                scheduled.append(entry)
                free_rows -= len(entry.segment.tokens)
        if not scheduled:
            return None

        sources, targets = kv.take_moves([entry.sequence for entry in scheduled], DRAFT_MODEL)
        window = Window(0, [entry.segment for entry in scheduled], sources, targets)
        output = self._run(window)
        sampled = sum(len(entry.nodes) for entry in scheduled)
        self._costs.observe_compute(
            WindowLoad(window.rows, window.context), output.seconds, all_sampled=sampled == window.rows
        )
        for entry, answer in zip(scheduled, output.answers, strict=True):
            if self._transfer and (saves := kv.prefixes.take_draft_saves(entry.sequence)):
                self._transfer(saves)
            try:
                if entry.nodes:
                    _guesses(entry.sequence).add_distributions(
                        [node.id for node in entry.nodes], distributions_of_rows(answer)
                    )
            except Exception as error:
                self._scheduler.fail(entry.sequence.request, error)
        return "guessed" if sampled else "read"

    def _load_pages(self) -> bool:
        """A sequence's block table may change until all its prompt has been sent, so its load waits for that."""
        if not self._transfer:
            return False
        for sequence in self._running():
            if not sequence.kv.cursors[DRAFT_MODEL].has_searched_disk and (sequence.decoding or not sequence.unsent):
                self._scheduler.kv.prefixes.load_draft_pages(sequence, self._transfer, LOADED_PAGES)
                return True
        return False

    def _wanted(self) -> dict[Sequence, list[int]]:
        """The sequences to run, each with the ids of the nodes after which to guess."""
        ready = [sequence for sequence in self._running() if sequence.decoding and self._is_worth_reading(sequence)]
        wanted: dict[Sequence, list[int]] = {}
        for sequence, question in self._forced_questions(ready) or self._priced_questions(ready):
            wanted.setdefault(sequence, []).append(question.node_id)
        return wanted

    def _running(self) -> list[Sequence]:
        return [each for each in self._scheduler.queues.running if each.guesses and each.policy.strategy == "draft"]

    def _prompts_to_read(self) -> tuple[dict[Sequence, list[int]], int]:
        """The wait for a first token is idle time. Also returns the rows that can be read without making it longer."""
        if any(sequence.decoding or sequence.unsent for sequence in self._scheduler.queues.running):
            return {}, 0
        unread = [sequence for sequence in self._running() if _read(sequence) < len(sequence.tokens)]
        if not unread:
            return {}, 0
        seconds = min(self._until_next_output(), READING_SHARE * self._scheduler.flights.slack)
        position = max(_read(sequence) for sequence in unread)
        widths = range(1, self._costs.decode_rows + 1)
        rows = bisect.bisect_right(widths, seconds, key=lambda rows: self._costs.compute(rows, rows * position))
        return {sequence: [] for sequence in unread}, rows

    def _is_worth_reading(self, sequence: Sequence) -> bool:
        """Whether the rest of the reply can repay the reading of all that the model has not yet seen."""
        length = len(sequence.tokens)
        unread = length - _read(sequence)
        if sequence.policy.fixed_window or unread <= self._costs.decode_rows:
            return True
        remaining = min(sequence.limit - length, max(length - sequence.prompt_length, TYPICAL_REPLY))
        trip = self._scheduler.costs.latency(1, length)
        saved = _guesses(sequence).acceptance_rate * trip - self._costs.compute(1, length)
        return remaining * saved / 2 > self._costs.compute(unread, unread * (length - unread // 2))

    def _forced_questions(self, sequences: abc.Sequence[Sequence]) -> list[Asked]:
        """What is asked whatever it costs: the end of a fixed window's chain, and now and then a retry."""
        asked = []
        for sequence in sequences:
            guesses = _guesses(sequence)
            if sequence.policy.fixed_window:
                may_send = len(sequence.tree.unanswered) < sequence.policy.max_in_flight
                if may_send and (question := guesses.chain_question()):
                    asked.append((sequence, question))
            elif sequence.unsent and sequence.trips and sequence.trips % RETRY_TRIPS == 0 and guesses.root_is_open:
                asked.append((sequence, Question(gain=1.0, node_id=ROOT_ID)))
        return asked

    def _priced_questions(self, sequences: abc.Sequence[Sequence]) -> list[Asked]:
        """The few that bring the most tokens for each second of the step, if those outweigh the delay."""
        sequences = [sequence for sequence in sequences if not sequence.policy.fixed_window]
        if not sequences:
            return []
        slack = self._scheduler.flights.slack
        leaders = [sequence for sequence in sequences if sequence.unsent] if slack > 0 else []
        typical = (leaders or sequences)[0]
        position = len(typical.tokens)
        token_rate, row_price = self._prices(typical, leads=bool(leaders))
        asked = [(each, question) for each in sequences for question in _guesses(each).questions(HORIZON, row_price)]
        asked.sort(key=lambda pair: -pair[1].gain)
        del asked[self._costs.decode_rows :]

        if not asked:
            return []

        # Other questions can wait for the next step, where they compete with the children of these.
        gains = list(itertools.accumulate(question.gain for _, question in asked))
        seconds = [self._costs.compute(count, count * position) for count in range(1, len(asked) + 1)]
        last = max(range(len(asked)), key=lambda index: gains[index] / seconds[index])
        if leaders:  # The step holds back a window.
            is_worth_it = gains[last] > token_rate * seconds[last]
        else:
            is_worth_it = self._net_gain_while_waiting(gains[last], seconds[last], token_rate, position) > LONG_SHOT
        return asked[: last + 1] if is_worth_it else []

    def _net_gain_while_waiting(self, gain: float, seconds: float, token_rate: float, position: int) -> float:
        """An early guess helps only as far as windows overlap. It delays a correction if it outlasts the wait."""
        costs = self._scheduler.costs
        overlap = 1 - costs.occupancy(1, position) / costs.latency(1, position)
        idle = max(min(self._until_next_output(), self._scheduler.flights.slack), 0.0)
        return gain * overlap - token_rate * max(seconds - idle, IDLE_PRICE * seconds)

    def _prices(self, typical: Sequence, leads: bool) -> tuple[float, float]:
        """In tokens: of a second, and of sending one more guess, if every decoding sequence were like this one."""
        scheduler = self._scheduler
        costs = scheduler.costs
        position = len(typical.tokens)
        load = WindowLoad(rows=1, context=position, tokens=1)
        if leads:
            _, load = select(
                [_guesses(typical)],
                costs,
                load,
                traffic=QUIET,
                slack=0.0,
                now=scheduler.clock(),
                most_rows=costs.decode_rows,
                decoding=1,
                may_shorten=False,
            )
        concurrency = len([sequence for sequence in scheduler.queues.running if sequence.decoding])
        return concurrency * costs.rate(load), concurrency * costs.break_even(load, position, seconds=0)

    def _until_next_output(self) -> float:
        flights = self._scheduler.flights
        return flights[0].sent_at + flights[0].latency - self._scheduler.clock() if flights else 0.0

    def _add_rows(self, sequence: Sequence, node_ids: abc.Sequence[int], most_rows: int) -> ScheduledSegment | None:
        try:
            return self._schedule(sequence, node_ids, most_rows)
        except Exception as error:
            self._scheduler.fail(sequence.request, error)
            return None

    def _schedule(self, sequence: Sequence, node_ids: abc.Sequence[int], most_rows: int) -> ScheduledSegment | None:
        """Brings the model's cache up to these nodes, or `most_rows` nearer."""
        cursor = sequence.kv.cursors[DRAFT_MODEL]
        committed = sequence.tokens[cursor.sent : cursor.sent + most_rows].tolist()
        reaches_root = cursor.sent + len(committed) == len(sequence.tokens)
        nodes = self._paths_to(sequence, node_ids, most_rows - len(committed)) if reaches_root else []
        if not committed and not nodes:
            return None
        sampled = [sequence.tree.root, *nodes] if committed and reaches_root else nodes
        settings = dataclasses.replace(sequence.request.settings, logprobs=False, top_logprobs=0)
        segment = next_segment(
            sequence.kv,
            cursor,
            committed,
            nodes,
            settings,
            DraftRequest(wants_alternatives=True),
            sampled=len(sampled),
            tape=self._scheduler.kv.tape(sequence, DRAFT_MODEL, len(committed), nodes),
        )
        self._scheduler.kv.advance(sequence, DRAFT_MODEL, len(committed))
        return ScheduledSegment(sequence, segment, sampled, trips=sequence.trips)

    def _paths_to(self, sequence: Sequence, node_ids: abc.Sequence[int], most_rows: int) -> list[Node]:
        """The nodes on the way to these that the model has not computed, parents first."""
        queues = self._scheduler.queues
        by_id = sequence.tree.by_id
        nodes: list[Node] = []
        for node_id in node_ids:
            path = _guesses(sequence).path(node_id)
            missing = [guess for guess in path if guess[0] not in by_id or not by_id[guess[0]].in_draft_cache]
            for node in queues.kv.allocate_guesses(
                sequence, missing[: most_rows - len(nodes)], len(queues), DRAFT_MODEL
            ):
                node.in_draft_cache = True
                nodes.append(node)
        return nodes


def _guesses(sequence: Sequence) -> GuessTree:
    assert sequence.guesses
    return sequence.guesses


def _read(sequence: Sequence) -> int:
    """How many of a sequence's committed tokens the draft model has read."""
    return sequence.kv.cursors[DRAFT_MODEL].sent
