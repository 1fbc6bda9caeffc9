"""One sequence's tree of guesses. `csrc/guess_tree.h` holds it, and ranks its nodes by path probability.

Every source votes for the token after each node, and is scored against every committed token, sent or not. So the
probabilities stay calibrated even while nothing is being sent.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

from engine.config.policy import Policy
from engine.speculation.cost_model import WindowLoad
from engine.speculation.library import (
    CONSTRAIN,
    LOAD,
    Guess,
    OutputBuffer,
    TreeSettingsStruct,
    pack_floats,
    pack_integers,
)
from engine.speculation.memory import SuffixIndex, TenantMemory
from engine.window import Source

SOURCES: tuple[Source, ...] = get_args(Source)

ROOT_ID = 0  # Of whichever node is the root. Another node keeps its id until it is committed or cut off.
NODE_BUDGET = 8192  # `kNodeBudget` in the C++.
MASKED = -1
DEAD_END = -2

# Times that a match and a model differed: by the match's length, rounded down to a power of two, and who was right.
Conflicts = collections.Counter[tuple[int, str]]


class Constraint(NamedTuple):
    """What a grammar says of the next token."""

    mask: bytes = b""  # A bit for each token, lowest first, set if it is allowed. Empty if all are.
    forced: int | None = None
    is_dead_end: bool = False


# From the position of a committed token and the guesses after it. The mask must outlive the call.
Constrain = Callable[[int, Sequence[int]], Constraint]


class DraftDistributions(NamedTuple):
    """A model's likeliest tokens at several places, with their shares of the probability."""

    tokens: Sequence[int]
    confidences: Sequence[float]
    alternatives: Sequence[int]  # The next best at each place in turn.
    alternative_confidences: Sequence[float]

    def packed(self) -> tuple[bytes, bytes, int]:
        tokens = pack_integers([*self.tokens, *self.alternatives])
        confidences = pack_floats([*self.confidences, *self.alternative_confidences])
        return tokens, confidences, len(self.tokens)


class Question(NamedTuple):
    """A node after which the draft model could guess."""

    gain: float  # In tokens, over what the other sources offer there.
    node_id: int


class GuessTree:
    def __init__(
        self, memory: TenantMemory, policy: Policy, text: Sequence[int], end: int, constrain: Constrain | None = None
    ) -> None:
        """No guess is at or past the position `end`."""
        self.library = memory.library
        self._memory = memory
        self._ngram_size = policy.ngram_size
        self._indexes: list[SuffixIndex] = []  # The C++ only borrows them.
        self._constrain = _as_callback(constrain) if constrain else CONSTRAIN()
        self.out = OutputBuffer("i", 8 * NODE_BUDGET)  # Room for a path through every node.
        settings = TreeSettingsStruct(
            window=policy.window,
            ngram_size=policy.ngram_size,
            ngram_min_match=policy.ngram_min_match,
            recycles=policy.recycles,
            model_source=SOURCES.index("mtp" if policy.uses_head else "draft"),
        )
        self.handle: int = self.library.tree_new(memory.handle, settings, self._constrain, text[-1], len(text) - 1, end)

    def __del__(self) -> None:
        self.library.tree_free(self.handle)

    @property
    def acceptance_rate(self) -> float:
        """How often the first guess of the head, or of the draft model, has lately been right."""
        rate: float = self.library.tree_acceptance_rate(self.handle)
        return rate

    # What the scheduler tells it.

    def mark_sent(self, ids: Sequence[int], due: float) -> None:
        """`due` is when their window's output is expected."""
        self.library.tree_mark_sent(self.handle, pack_integers(ids), len(ids), due)

    def commit(self, tokens: Sequence[int], conflicts: Conflicts) -> None:
        count = self.library.tree_commit(self.handle, pack_integers(tokens), len(tokens), self.out.address)
        if count:
            words = self.out.first(2 * count)
            for match_length, winner in zip(words[::2], words[1::2], strict=True):
                conflicts[match_length, SOURCES[winner] if winner >= 0 else "neither"] += 1

    def remember(self) -> None:
        """The tenant's next request starts from what this one has learnt about its sources."""
        self.library.tree_remember(self.handle)

    # What proposers tell it.

    def attach(self, source: Source, index: SuffixIndex, text: Sequence[int]) -> None:
        """From now on the index votes. That of the `ngram` source also takes in each committed token."""
        self._indexes.append(index)
        tail = text[-self._ngram_size :]
        self.library.tree_attach(self.handle, SOURCES.index(source), index.handle, pack_integers(tail), len(tail))

    def add_distributions(self, ids: Sequence[int], distributions: DraftDistributions) -> None:
        """Each is of the token after one of these nodes."""
        self.library.tree_add_nodes(self.handle, pack_integers(ids), *distributions.packed())

    def add_tree(self, origins: Sequence[int], distributions: DraftDistributions) -> None:
        """A head's. The first is of the token after the root, and `Answer.draft_origins` places the others."""
        self.library.tree_add_tree(self.handle, pack_integers(origins), *distributions.packed())

    def recycle(self, tokens: Sequence[int], distributions: DraftDistributions) -> None:
        """Each is of what followed one of these tokens, and will be guessed wherever that token recurs."""
        self.library.memory_recycle(self._memory.handle, pack_integers(tokens), *distributions.packed())

    # What can be asked of it.

    def chain(self, most: int, load: WindowLoad) -> tuple[list[Guess], WindowLoad]:
        """The likeliest tokens past what is in flight, however unlikely; and the load with them."""
        self.library.tree_chain(self.handle, most, LOAD.pack(*load), self.out.address)
        (chain,), load = self.out.read_guesses(lists=1)
        return chain, load

    def path(self, node_id: int) -> list[Guess]:
        """From below the root down to the node."""
        self.library.tree_path(self.handle, node_id, self.out.address)
        (path,), _ = self.out.read_guesses(lists=1)
        return path

    def settled(self, ids: Sequence[int]) -> list[int]:
        """The places, among these drafts, of tips after which another source is likelier to be right than the head."""
        return self.out.first(self.library.tree_settled(self.handle, pack_integers(ids), len(ids), self.out.address))

    def questions(self, horizon: int, row_price: float) -> list[Question]:
        """Among the `horizon` likeliest nodes. `row_price` is what sending a guess costs, in tokens."""
        gains = OutputBuffer("d", horizon)
        count = self.library.tree_questions(self.handle, horizon, row_price, self.out.address, gains.address)
        return list(map(Question, gains.first(count), self.out.first(count)))

    def chain_question(self) -> Question | None:
        """For a fixed window: the first node of its chain after which nothing good has been guessed."""
        node_id = self.library.tree_chain_question(self.handle)
        return Question(gain=1.0, node_id=node_id) if node_id >= 0 else None

    @property
    def root_is_open(self) -> bool:
        """Whether no model has guessed after the root, and nothing else is likely there."""
        return bool(self.library.tree_root_is_open(self.handle))


def _as_callback(constrain: Constrain) -> Any:
    def callback(root_position: int, path: Any, length: int, mask: Any) -> int:
        constraint = constrain(root_position, path[:length])
        if constraint.is_dead_end:
            return DEAD_END
        if constraint.forced is not None:
            return constraint.forced
        mask[0] = constraint.mask or None
        return MASKED

    return CONSTRAIN(callback)
