"""The one decode loop: build a window, and commit what its output confirms.

Prefill, plain decoding and speculation differ only in which rows a sequence adds to a window.
"""

import collections
import math
from collections import abc
from typing import Any

from engine.errors import log_fault
from engine.scheduler import scoring
from engine.scheduler.choosing import Choice, choose
from engine.scheduler.flights import ScheduledSegment, WindowInFlight, WindowsInFlight
from engine.scheduler.guide import MaskTable
from engine.scheduler.kv.allocation import TARGET, StateSizes
from engine.scheduler.kv.manager import KVCacheManager
from engine.scheduler.prompt_width import widest_prompt
from engine.scheduler.queues import BRIEF_TOKENS, Queues
from engine.scheduler.request import Finish, Request, Update
from engine.scheduler.segments import next_segment
from engine.scheduler.sequence import Sequence
from engine.scheduler.stats import Stats
from engine.scheduler.time_spent import TimeSpent
from engine.scheduler.tree import ANSWERED, Node
from engine.speculation.cost_model import CostModel, WindowLoad
from engine.speculation.link_costs import LinkTrip
from engine.speculation.memory import Memories
from engine.speculation.proposers.head import HeadRecord
from engine.speculation.proposers.protocol import NO_DRAFTS, DraftRequest, Outgoing
from engine.window import (
    LONE_ROW,
    CancelledRows,
    LaneSettings,
    PageTransfer,
    Segment,
    SegmentOutput,
    Token,
    Window,
    WindowOutput,
)

RECENT_REQUESTS = 20


class Scheduler:
    def __init__(
        self,
        *,
        lanes: int,
        pages: int,
        prompt_rows: int,
        costs: CostModel,
        clock: abc.Callable[[], float],
        stats: Stats,
        memories: Memories | None,
        streamed_prompt: int = 0,
        has_page: abc.Callable[[bytes], bool] | None = None,
        recurrent: abc.Sequence[StateSizes] = (),
    ) -> None:
        """`prompt_rows` is the widest window that a prompt may fill. Without `memories` nothing is guessed.

        `streamed_prompt` is as in `Assignment`, and `has_page` and `recurrent` as in `KVCacheManager`.
        """
        self.costs = costs
        self.clock = clock
        self.queues = Queues(KVCacheManager(lanes, pages, has_page, recurrent), stats)
        self.flights = WindowsInFlight()
        self.lately_spent = collections.deque[TimeSpent](maxlen=RECENT_REQUESTS)  # By the last requests to end.
        self._prompt_rows = prompt_rows
        self._streamed_prompt = streamed_prompt
        self._stats = stats
        self._memories = memories
        self._head_record = HeadRecord()
        self._masks = MaskTable()
        self._sequences: dict[Request, Sequence] = {}
        self._ended: dict[Request, Sequence] = {}  # The last few, if their readers may yet ask for a state to be kept.
        self._failures: list[Update] = []
        self._stale_rows: list[tuple[int, int]] = []
        self._own_seconds = 0.0  # Spent here since the last window was sent.
        self._last_arrival = -math.inf

    @property
    def kv(self) -> KVCacheManager:
        return self.queues.kv

    # Requests.

    def submit(self, request: Request) -> None:
        sequence = Sequence(request, self._memories, self._head_record, self.clock())
        self._sequences[request] = sequence
        self.queues.add(sequence)

    def cancel(self, request: Request) -> None:
        if sequence := self._sequences.pop(request, None):
            self.queues.remove(sequence, may_fold=True)
            self._collect_stale_rows(sequence)
            sequence.stop_running(is_over=True)
            self.lately_spent.append(sequence.spent)
            if TARGET in self.kv.states:
                self._ended[request] = sequence
                if len(self._ended) > RECENT_REQUESTS + self.kv.lanes:
                    del self._ended[next(iter(self._ended))]

    def note_read(self, request: Request, tokens: int) -> None:
        """The client of a request that has ended got only so many tokens, and its next turn will go on from those."""
        if (sequence := self._ended.pop(request, None)) and sequence.prompt_length + tokens < len(sequence.tokens):
            self.kv.states[TARGET].keep_for(sequence, sequence.prompt_length + tokens)

    def set_paused(self, request: Request, is_paused: bool) -> None:
        """A paused request waits in the queue, where it holds no lane and no page."""
        if sequence := self._sequences.get(request):
            sequence.is_paused = is_paused
            if is_paused and sequence in self.queues.running:
                self.queues.preempt(sequence)
                self._collect_stale_rows(sequence)

    def fail(self, request: Request, error: Exception) -> None:
        """Ends a request in whose rows a bug has struck."""
        log_fault("a request failed in the scheduler", error)
        if sequence := self._sequences.pop(request, None):
            self.queues.remove(sequence, is_sound=False)
        fault = type(error).__name__
        self._failures.append(Update(request, (), "error", started=self.clock(), drafted=0, trips=0, fault=fault))

    def take_failures(self) -> list[Update]:
        """Requests that an error has ended since the last call. It ended no other."""
        failures = self._failures
        self._failures = []
        return failures

    # A pipeline that is lost and joined again.

    def interrupt(self) -> None:
        """The windows in flight are lost. It is a pre-emption of everyone, and the prefix cache keeps what is sure."""
        while self.queues.running:
            self.queues.preempt(self.queues.running[-1])
        self.kv.interrupt(answered=self.flights[0].window.id - 1 if self.flights else self.kv.last_id)
        for sequence in self.queues.waiting:
            sequence.tree.stale_rows.clear()
        self._stale_rows.clear()
        self.flights.clear()
        self._masks = MaskTable()

    def start_over(
        self,
        *,
        lanes: int,
        pages: int,
        prompt_rows: int,
        streamed_prompt: int = 0,
        has_page: abc.Callable[[bytes], bool] | None = None,
        recurrent: abc.Sequence[StateSizes] = (),
    ) -> None:
        """After `interrupt`, if a stage has lost its KV."""
        assert not self.queues.running
        self.queues.kv = KVCacheManager(lanes, pages, has_page, recurrent, self.kv.last_id)
        self._prompt_rows = prompt_rows
        self._streamed_prompt = streamed_prompt

    def limit_context(self, context: int) -> list[Request]:
        """Holds waiting requests to a context that may have shrunk. Returns those that are past it."""
        too_long = []
        for sequence in self.queues.waiting:
            sequence.limit = min(sequence.limit, context)
            if len(sequence.tokens) >= context:
                too_long.append(sequence.request)
        return too_long

    def probe(self) -> Window:
        """One row that harms no page, for a pipeline in which nothing is running."""
        pages = [self.kv.unused_page()]
        segment = Segment.chain(0, [0], 0, pages, sampled=1, pages=pages, settings=LaneSettings(), tape=[LONE_ROW])
        return Window(0, [segment])

    # The loop.

    def next_window(self) -> Window | None:
        """The window to send now, if there is one."""
        began = self.clock()
        built = self.build_window(began)
        self.kv.save_states()
        now = self.clock()
        self._own_seconds += now - began
        if not built:
            return None
        window, scheduled, load = built
        if load.tokens:
            self.costs.observe_host(load.rows, self._own_seconds)
        self._own_seconds = 0.0
        flight = self.flights.launch(window, scheduled, load, self.costs, now)
        flight.follows_load = bool(self.kv.disk and self.kv.disk.loads)
        for entry in scheduled:
            if entry.nodes and entry.sequence.guesses:
                entry.sequence.guesses.mark_sent([node.id for node in entry.nodes], flight.due)
        return window

    def build_window(self, now: float) -> tuple[Window, list[ScheduledSegment], WindowLoad] | None:
        """All of `next_window` that takes time."""
        if folds := self.kv.take_folds():
            return folds, [], WindowLoad(replayed=len(folds.folds))
        self.queues.make_room()
        for sequence in self.queues.admit():
            try:
                sequence.start_guessing()
            except Exception as error:
                self.fail(sequence.request, error)
        self.costs.cold_starts.advance(now, self.costs.link, self.flights.rows)
        slack = self.flights.slack
        number = self.kv.next_id
        choice = choose(self.costs, self.queues.running, self.flights, slack, now)
        scheduled = [entry for sequence in choice.guesses if (entry := self._add_rows(sequence, number, choice))]
        if scheduled:
            self._stats.widths[sum([len(entry.segment.tokens) for entry in scheduled])] += 1
        if slack > 0:
            self._add_prompts(scheduled, number, choice)
        if not scheduled:
            return None

        self._stats.windows += 1
        segments = [entry.segment for entry in scheduled]
        sources, targets = self.kv.take_moves([entry.sequence for entry in scheduled], TARGET)
        mask_places, masks = self._masks.take_news()
        window = Window(self.kv.issue_id(), segments, sources, targets, mask_places, masks)
        rows = sum([len(segment.positions) for segment in segments])
        context = sum([sum(segment.positions) for segment in segments])
        replayed = sum([len(each.tape) - len(each.tokens) for each in segments if each.tape])
        return window, scheduled, WindowLoad(rows, context, choice.load.tokens, replayed)

    def on_output(self, output: WindowOutput, arrived: float) -> list[Update]:
        began = self.clock()
        flight = self.flights.popleft()
        assert output.id == flight.window.id, "stages run windows in the order sent"
        if flight.scheduled:  # Folds alone say nothing of what rows cost.
            self._observe(flight, output, arrived)
        updates = []
        for entry, answer in zip(flight.scheduled, output.answers, strict=True):
            try:
                if update := self._apply_output(entry, answer, output.id):
                    updates.append(update)
            except Exception as error:
                self.fail(entry.sequence.request, error)
        self._own_seconds += self.clock() - began
        return updates

    def next_load(self) -> PageTransfer | None:
        """The pages to load from the stages' disks now, if there are any. The request that wants fewest goes first."""
        loading = [sequence for sequence in self.queues.running if sequence.kv.wants_load]
        if not loading:
            return None
        now = self.clock()
        for sequence in sorted(loading, key=lambda sequence: len(sequence.kv.to_load)):
            if transfer := self.kv.prefixes.next_load(sequence, self.kv.next_id, now):
                self.kv.issue_id()
                if sequence.started is None:
                    sequence.start(now)
                return transfer
        return None

    def on_loaded(self, loaded: PageTransfer, arrived: float) -> list[Update]:
        assert self.kv.disk
        load = self.kv.disk.on_loaded(loaded)
        sequence = load.sequence
        sequence.spent.disk += arrived - max(load.sent_at, self._last_arrival)
        self._last_arrival = arrived
        if sequence.kv is not load.allocation:
            return []
        self.kv.prefixes.on_loaded(load, loaded)
        sequence.processed = max(sequence.processed, sequence.sent)
        return [_update(sequence, tokens=(), finish=None)]

    def cancelled_rows(self) -> CancelledRows | None:
        """The rows in flight that have become stale since the last call."""
        if not self._stale_rows:
            return None
        oldest = self.flights[0].window.id if self.flights else math.inf
        stale = [row for row in self._stale_rows if row[0] >= oldest]
        self._stale_rows.clear()
        if not stale:
            return None
        self._stats.stale_rows += len(stale)
        windows, slots = zip(*stale, strict=True)
        return CancelledRows(windows, slots)

    def check_invariants(self) -> None:
        """For tests, between any two calls."""
        queues = self.queues
        assert sorted(map(id, [*queues.running, *queues.waiting])) == sorted(map(id, self._sequences.values()))
        self.kv.check_invariants(queues.running)
        in_flight = {flight.window.id for flight in self.flights}
        for sequence in self._sequences.values():
            tree = sequence.tree
            tree.check_invariants()
            assert (tree.root.token, tree.root.position) == (sequence.tokens[-1], len(sequence.tokens) - 1)
            assert tree.unanswered.keys() <= in_flight
        assert not any(sequence.kv.pages or sequence.tree.root.children for sequence in queues.waiting)
        assert not any(sequence.guesses or sequence.proposers for sequence in queues.waiting)

    # Building a window.

    def _add_prompts(self, scheduled: list[ScheduledSegment], window: int, choice: Choice) -> None:
        """Fills the window. The oldest prompt and the shortest take turns to go first, so that neither waits long."""
        running = self.queues.running
        prompts = [sequence for sequence in running if sequence.unsent and not sequence.decoding]
        for sequence in prompts:
            if sequence.kv.wants_load:  # Another request may have brought those pages into the pool.
                self.kv.prefixes.match(sequence)
        prompts = [sequence for sequence in prompts if not sequence.must_wait()]
        if not prompts:
            return
        if self._stats.windows % 2 == 0:
            # Among brief requests, the reply counts toward which is the shortest.
            prompts.sort(key=lambda sequence: (min(sequence.limit, BRIEF_TOKENS + 1), sequence.unsent))
        decode_rows = self.costs.decode_rows
        is_shared = any(sequence.decoding for sequence in running)
        unsent = sum(sequence.unsent for sequence in prompts)
        position = prompts[0].sent
        widest = widest_prompt(self.costs, self._prompt_rows, position, unsent=unsent, is_shared=is_shared)
        if self._streamed_prompt:
            for sequence in prompts:
                self.kv.prefixes.match(sequence)
                sequence.choose_streamed(self._streamed_prompt, self.kv.prefixes.retry_point(sequence))
            if any(sequence.unsent_streamed for sequence in prompts):
                widest = self._prompt_rows  # Copying the experts takes as long for a narrow window.
        free = min(decode_rows - sum(len(entry.segment.tokens) for entry in scheduled), widest)
        unsampled = max(widest - decode_rows, 0)  # Rows past `decode_rows`, which cannot be a prompt's last.
        for sequence in prompts:
            if not free:
                return
            self.kv.prefixes.match(sequence)
            extra = 0 if sequence.unscored else min(unsampled, sequence.rows_to_next_hit - 1)
            count = min(free + extra, sequence.rows_to_next_hit)
            if entry := self._add_rows(sequence, window, choice, count):
                scheduled.append(entry)
            unsampled -= extra
            free -= count - extra

    def _add_rows(
        self, sequence: Sequence, window: int, choice: Choice, prompt_rows: int = 0
    ) -> ScheduledSegment | None:
        try:
            return self._schedule(sequence, window, choice, prompt_rows)
        except Exception as error:
            self.fail(sequence.request, error)
            return None

    def _schedule(self, sequence: Sequence, window: int, choice: Choice, prompt_rows: int) -> ScheduledSegment | None:
        """Some of its prompt; or else any newest token, and the guesses chosen for it."""
        kv = sequence.kv
        tree = sequence.tree
        was_decoding = sequence.decoding
        unsent = sequence.unsent
        cursor = kv.cursors[TARGET]
        committed = sequence.tokens[cursor.sent : cursor.sent + (prompt_rows or unsent)].tolist()
        guesses = choice.guesses.get(sequence)
        drafts = self.kv.allocate_guesses(sequence, guesses, spare_pages=len(self.queues)) if guesses else []
        if not committed and not drafts:
            return None
        reaches_root = unsent > 0 and len(committed) == unsent
        nodes = [tree.root, *drafts] if reaches_root else drafts
        masks = [node.grammar.mask for node in nodes if node.grammar] if tree.root.grammar else []
        scored = sequence.unscored and scoring.scored_among(sequence, len(committed))
        if scored:
            masks = scoring.masks_of(sequence, scored) + (masks or [b""] * len(nodes))

        segment = next_segment(
            kv,
            cursor,
            committed,
            drafts,
            sequence.request.settings,
            sampled=len(scored) + len(nodes),
            follows=not committed,
            masks=[self._masks.place(mask) for mask in masks] if masks else (),
            streamed=min(sequence.unsent_streamed, len(committed)),
            tape=self.kv.tape(sequence, TARGET, len(committed), drafts),
            wants_states=sequence.request.wants_states,
            draft=self._ask_proposers(sequence, drafts, choice.load) if nodes and sequence.proposers else NO_DRAFTS,
        )
        self.kv.advance(sequence, TARGET, len(committed))
        if nodes:
            tree.mark_sent(nodes, segment.slots[-len(nodes) :], window)
        if drafts:
            sequence.drafted += len(drafts)
            self._stats.count_sent(drafts)
        if was_decoding and committed:
            self._stats.count_width(sequence.last_width, len(drafts))
            sequence.last_width = len(drafts)
        if sequence.started is None:
            sequence.start(self.clock())
        self.kv.prefixes.share_pages(sequence, window)
        return ScheduledSegment(
            sequence, segment, nodes, sequence.trips + 1 if was_decoding else sequence.trips, scored
        )

    def _ask_proposers(self, sequence: Sequence, drafts: abc.Sequence[Node], load: WindowLoad) -> DraftRequest:
        outgoing = Outgoing(drafts, len(sequence.tokens), sequence.trips, load, len(self.queues.running), self.costs)
        request = NO_DRAFTS
        for proposer in sequence.proposers:
            request = request.with_that_of(proposer.ask(outgoing))
        return request

    # Taking an output.

    def _observe(self, flight: WindowInFlight, output: WindowOutput, arrived: float) -> None:
        for stage, seconds in enumerate(output.seconds):
            self._stats.stage_seconds[stage] += seconds
        if output.draft_seconds:
            self.costs.head = output.head_costs
        was_pruned = any(answer.pruned for answer in output.answers)
        all_sampled = sum([len(answer.tokens) for answer in output.answers]) == flight.load.rows
        # A window that streams experts costs what a wide one does, however few rows it has.
        is_streamed_tail = flight.load.rows <= self.costs.decode_rows and flight.window.streams
        if not was_pruned and not is_streamed_tail:  # Stages have run less of a pruned window than was sent.
            self.costs.observe_compute(flight.load, output.seconds, all_sampled=all_sampled)

        compute = sum(output.seconds) + output.draft_seconds
        trip = LinkTrip(
            rows=flight.load.rows,
            seconds=max(arrived - flight.sent_at - compute, 0.0),
            others=flight.ahead + self.flights.busy,
            gap=arrived - self._last_arrival,
            compute=compute,
            doublings=flight.doublings,
            is_queued_prompt=flight.ahead > 0 and not (all_sampled or was_pruned),
            was_pruned=was_pruned,
        )
        if not flight.follows_load:
            self.costs.observe_link(trip)
        self.costs.cold_starts.answered(arrived, self.costs.link, flight.load.rows + self.flights.rows)

        # Behind another window, only the slowest machine's part of the compute is still to come.
        overlaps = self._last_arrival > flight.sent_at
        seconds = arrived - max(flight.sent_at, self._last_arrival)
        compute *= self.costs.busiest if overlaps else 1
        for entry in flight.scheduled:
            sequence = entry.sequence
            sequence.spent.add_window(seconds, compute, is_prompt=len(sequence.tokens) == sequence.prompt_length)
        self._last_arrival = arrived

    def _apply_output(self, entry: ScheduledSegment, answer: SegmentOutput, window: int) -> Update | None:
        """Gives each row its answer, and commits the model's tokens for as long as the root has one."""
        sequence = entry.sequence
        nodes = entry.nodes
        scores: list[Token] = []
        if entry.scored:
            scores, answer = scoring.split(answer, len(entry.scored))
        if answer.pruned:
            by_slot = {node.sent_slot: node for node in nodes}
            nodes = [by_slot[slot] for slot in answer.slots]
            self._stats.skipped_rows += len(entry.nodes) - len(nodes)
        if sequence.request not in self._sequences or (entry.nodes and window not in sequence.tree.unanswered):
            return None

        sequence.trips = max(sequence.trips, entry.trips)
        sequence.tree.mark_answered(nodes, answer, window)
        tokens, finish = self._commit(sequence)
        if scores:
            scores = scoring.take_new(sequence, entry.scored, scores)
            if any(math.isnan(score.logprob) for score in scores):
                finish = "non-finite"
        if sequence.guesses and tokens:
            sequence.guesses.commit([token.id for token in tokens], self._stats.conflicts)
        if sequence.proposers:
            rows = [node.token for node in nodes]
            for proposer in sequence.proposers:
                proposer.on_output(answer, rows, sequence.tokens, bool(tokens))

        grammar = sequence.tree.root.grammar
        if finish:
            self.cancel(sequence.request)
        elif tokens:
            self.kv.move_best_branch_home(sequence)
            self._collect_stale_rows(sequence)
        if finish == "non-finite":
            self.kv.prefixes.forget_damaged(sequence)
        positions = entry.segment.positions
        sequence.processed = max(sequence.processed, positions[-1] + 1)
        states = positions[0] * len(answer.states) // len(positions), answer.states
        return _update(sequence, tokens, finish, states=states, fault=grammar.fault if grammar else "", scores=scores)

    def _commit(self, sequence: Sequence) -> tuple[list[Token], Finish | None]:
        tree = sequence.tree
        tokens: list[Token] = []
        while tree.root.state is ANSWERED:
            parent = tree.root
            token = parent.next_token()
            if math.isnan(token.logprob):
                return tokens, "non-finite"
            if parent.grammar and parent.grammar.fault:
                return tokens, "grammar"
            if len(sequence.tokens) == sequence.prompt_length:
                self._stats.prompt_tokens += sequence.prompt_length
                self._stats.cached_tokens += sequence.cached
                self._stats.disk_tokens += sequence.cached_on_disk
                if not sequence.request.max_tokens:
                    return tokens, "length"

            losers = tree.advance(token.id)
            self._stats.count_committed(parent, tree.root, losers, self.costs)
            self.kv.commit(sequence, losers)
            tree.drop(losers)
            sequence.tokens.append(token.id)
            tokens.append(token)
            if token.id in sequence.request.stop_tokens:
                return tokens, "stop"
            if len(sequence.tokens) >= sequence.limit:
                return tokens, "length"
        return tokens, None

    def _collect_stale_rows(self, sequence: Sequence) -> None:
        if sequence.tree.stale_rows:
            self._stale_rows += sequence.tree.stale_rows
            sequence.tree.stale_rows.clear()


def _update(sequence: Sequence, tokens: abc.Sequence[Token], finish: Finish | None, **fields: Any) -> Update:
    assert sequence.started is not None
    return Update(
        sequence.request,
        tokens,
        finish,
        started=sequence.started,
        drafted=sequence.drafted,
        trips=sequence.trips,
        cached=sequence.cached,
        cached_on_disk=sequence.cached_on_disk,
        processed=min(sequence.processed, sequence.prompt_length),
        spent=sequence.spent.copy(),
        **fields,
    )
