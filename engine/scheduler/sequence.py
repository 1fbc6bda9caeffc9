"""A request's state while it waits and runs."""

from array import array

from engine.scheduler.guide import GrammarPaths, GrammarState
from engine.scheduler.kv.allocation import TARGET, Allocation
from engine.scheduler.kv.page_pool import PageKeys
from engine.scheduler.request import Request
from engine.scheduler.time_spent import TimeSpent
from engine.scheduler.tree import DraftTree
from engine.speculation.guesses import GuessTree
from engine.speculation.memory import Memories
from engine.speculation.proposers.head import HeadRecord
from engine.speculation.proposers.protocol import Proposer
from engine.speculation.proposers.strategies import proposers_for
from engine.speculation.proposers.suffix import Texts
from models.limits import PAGE_SIZE


class Sequence:
    def __init__(self, request: Request, memories: Memories | None, head_record: HeadRecord, now: float) -> None:
        """Without `memories` nothing can be guessed."""
        self.request = request
        self.policy = request.policy
        self.tokens = array("i", request.prompt)  # Committed.
        self.prompt_length = len(request.prompt)
        self.limit = self.prompt_length + request.max_tokens
        # The positions whose rows have yet to give the logprob of the prompt's next token.
        self.unscored = range(self.prompt_length - 1 if request.scoring else 0)
        self.kv = Allocation()
        self.page_keys = PageKeys(request.tenant, self.tokens)

        grammar = GrammarState.start(request.guide) if request.guide else None
        self.tree = DraftTree(self.tokens[-1], len(self.tokens) - 1, grammar)
        self._memories = memories
        self._head_record = head_record
        # These two take megabytes for a long prompt, so it has them only while it runs.
        self.guesses: GuessTree | None = None
        self.proposers: list[Proposer] = []

        self.is_paused = False  # Its client is not reading, so it stays in the queue.
        self.started: float | None = None
        self.spent = TimeSpent()
        self.submitted = now
        self.drafted = 0
        self.trips = 0
        self.cached = 0  # Prompt tokens that the prefix cache has spared,
        self.cached_on_disk = 0  # and those of them that came from disk.
        self.processed = 0  # Prompt tokens that every stage has computed, or found.
        self.computed_before = 0  # The most positions that it had before a pre-emption.
        self.last_width = 0  # The drafts that went with its newest token.
        self._first_computed: int | None = None  # Where the prefix cache ended, when it was first admitted.
        self._streamed_end = 0

    @property
    def sent(self) -> int:
        """Committed tokens whose KV the stages have, or have been sent the rows for."""
        return self.kv.cursors[TARGET].sent

    @property
    def unsent(self) -> int:
        """Committed tokens that have no row yet."""
        return len(self.tokens) - self.kv.cursors[TARGET].sent

    @property
    def decoding(self) -> bool:
        """Past its first token, and not rebuilding its KV."""
        length = len(self.tokens)
        return length > self.prompt_length and length - self.kv.cursors[TARGET].sent <= 1

    @property
    def unsent_streamed(self) -> int:
        """How many of the next tokens have their experts brought to the card."""
        return max(self._streamed_end - self.sent, 0)

    def choose_streamed(self, least: int, retry_point: int) -> None:
        """A card and a CPU round differently, so the choice depends on no window: only on how long the prompt is.

        Nothing past `retry_point` is streamed, since the same prompt sent again would compute that alone. After a
        pre-emption its own tokens go the way that they went. A cached prefix that is lost may go either way.
        """
        sent = self.sent
        end = self._first_computed
        if end is None:
            end = retry_point
            self._first_computed = sent
        if end - sent >= least:
            self._streamed_end = max(self._streamed_end, end)

    @property
    def rows_to_next_hit(self) -> int:
        """The rows that it must send before it comes to a page that has been loaded from disk, or to its end."""
        return self.kv.loaded[0] * PAGE_SIZE - self.sent if self.kv.loaded else self.unsent

    def must_wait(self) -> bool:
        """It sends no rows while its pages load, or until its grammar has said what may follow its newest token."""
        if self.kv.wants_load or self.kv.loads_in_flight:
            return True
        grammar = self.tree.root.grammar
        return grammar is not None and not grammar.is_ready()

    def start(self, now: float) -> None:
        """Its first rows, or its first load, are being sent."""
        self.started = now
        self.spent.queue = now - self.submitted

    def start_guessing(self) -> None:
        """It has been admitted, for the first time or after a pre-emption."""
        if not self._memories or self.policy.strategy == "off":
            return
        request = self.request
        memory = self._memories.of(request.tenant)
        grammar = self.tree.root.grammar
        constrain = GrammarPaths(grammar, self.tokens).constraint if grammar else None
        end = self.limit - 1  # The last token needs no row.
        self.guesses = GuessTree(memory, self.policy, self.tokens, end, constrain)
        texts = Texts(request.prompt, self.tokens[self.prompt_length :], request.prediction, request.choices)
        self.proposers = proposers_for(self.policy, self.guesses, memory, self._head_record, texts)

    def stop_running(self, *, is_over: bool) -> None:
        """Gives up its index and its grammar's process, and keeps its tokens."""
        if self.guesses:
            self.guesses.remember()
        for proposer in self.proposers:
            proposer.leave(self.tokens, is_over)
        self.guesses = None
        self.proposers = []
        if self.request.lease:
            self.request.lease.release()
