"""A sequence's last committed token, and those guesses after it that have slots.

Only `DraftTree` changes a node's state, and only `KVCacheManager` its slot.
"""

import dataclasses
import enum
from collections.abc import Sequence

from engine.scheduler.guide import GrammarState
from engine.speculation.guesses import ROOT_ID
from engine.window import SegmentOutput, Source, Token


class NodeState(enum.Enum):
    UNSENT = enum.auto()  # It has no row in the stages yet.
    IN_FLIGHT = enum.auto()
    ANSWERED = enum.auto()  # The model has said what follows it.
    DROPPED = enum.auto()  # It was wrong, or its sequence was pre-empted.


UNSENT, IN_FLIGHT, ANSWERED, DROPPED = NodeState


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    token: int
    position: int
    parent: "Node | None"  # None for the root.
    grammar: GrammarState | None  # What may follow it.
    id: int = ROOT_ID  # In the sequence's `GuessTree`.
    slot: int | None = None  # None for a committed token that no one guessed. It is always at home.
    scratch_depth: int = 0  # How many scratch slots the path to it takes, its own included.
    source: Source | None = None  # The proposer that guessed it.
    children: "dict[int, Node]" = dataclasses.field(default_factory=dict)  # By token.
    state: NodeState = UNSENT
    in_draft_cache: bool = False  # The draft model has computed it.

    # Once it has been sent:
    window: int = 0
    sent_slot: int = 0  # It may be moved later.
    sent_depth: int = 0  # How far past the committed tokens it was.

    # Once it has been answered:
    answer: SegmentOutput | None = None
    answer_row: int = 0

    def next_token(self) -> Token:
        """What the model chose after it."""
        answer = self.answer
        assert answer
        row = self.answer_row
        token = answer.tokens[row]
        guess = self.children.get(token)
        source = guess.source if guess and guess.state is not UNSENT else None
        if not answer.top_tokens:
            return Token(token, source, answer.logprobs[row], [])
        width = len(answer.top_tokens) // len(answer.tokens)
        own = slice(row * width, (row + 1) * width)
        top = list(zip(answer.top_tokens[own], answer.top_logprobs[own], strict=True))
        return Token(token, source, answer.logprobs[row], top)

    def ancestor_slots(self) -> list[int]:
        """The scratch slots of the path to it, oldest first."""
        slots = []
        node = self
        while node.scratch_depth:
            assert node.slot is not None and node.parent
            slots.append(node.slot)
            node = node.parent
        return slots[::-1]


def with_descendants(nodes: list[Node]) -> list[Node]:
    """Extends the list in place."""
    for node in nodes:
        if node.children:
            nodes += node.children.values()
    return nodes


class DraftTree:
    def __init__(self, token: int, position: int, grammar: GrammarState | None) -> None:
        self.root = Node(token, position, None, grammar)
        self.by_id = {ROOT_ID: self.root}
        self.unanswered: dict[int, int] = {}  # For each window, how many of its rows may yet be right.
        self.stale_rows: list[tuple[int, int]] = []  # The window and slot of rows in flight that cannot.

    def add(self, parent: Node, node_id: int, token: int, slot: int, scratch_depth: int) -> Node:
        grammar = parent.grammar and parent.grammar.after(token)
        node = Node(token, parent.position + 1, parent, grammar, node_id, slot, scratch_depth)
        parent.children[token] = node
        self.by_id[node_id] = node
        return node

    def mark_sent(self, nodes: Sequence[Node], slots: Sequence[int], window: int) -> None:
        root_position = self.root.position
        for node, slot in zip(nodes, slots, strict=True):
            node.state = IN_FLIGHT
            node.window = window
            node.sent_slot = slot
            node.sent_depth = node.position - root_position
        self.unanswered[window] = len(nodes)

    def mark_answered(self, nodes: Sequence[Node], answer: SegmentOutput, window: int) -> None:
        for row, node in enumerate(nodes):
            if node.state is IN_FLIGHT:
                node.state = ANSWERED
                node.answer = answer
                node.answer_row = row
        self.unanswered.pop(window, None)

    def advance(self, token: int) -> list[Node]:
        """Makes the model's token the root. Returns the other guesses, which `drop` must get next."""
        old = self.root
        root = old.children.pop(token, None)
        if root:
            del self.by_id[root.id]
            root.id = ROOT_ID
            root.parent = None
        else:
            root = Node(token, old.position + 1, None, old.grammar and old.grammar.after(token))
        self.root = root
        self.by_id[ROOT_ID] = root
        if not old.children:
            return []
        losers = with_descendants(list(old.children.values()))
        old.children.clear()
        return losers

    def drop(self, nodes: Sequence[Node]) -> None:
        unanswered = self.unanswered
        for node in nodes:
            if node.state is IN_FLIGHT:
                self.stale_rows.append((node.window, node.sent_slot))
                unanswered[node.window] -= 1
                if not unanswered[node.window]:
                    del unanswered[node.window]
            node.state = DROPPED
            node.parent = None  # No cycle is left for the garbage collector.
            del self.by_id[node.id]

    def clear(self) -> None:
        """Leaves an unsent root."""
        old = self.root
        self.drop(with_descendants([old]))
        self.root = Node(old.token, old.position, None, old.grammar)
        self.by_id[ROOT_ID] = self.root

    def check_invariants(self) -> None:
        nodes = with_descendants([self.root])
        assert self.by_id == {node.id: node for node in nodes}
        in_flight = [node.window for node in nodes if node.state is IN_FLIGHT]
        assert self.unanswered == {window: in_flight.count(window) for window in in_flight}
        assert self.root.state is not ANSWERED, "an answer to the root is committed at once"
        for node in nodes[1:]:
            assert node.parent and node.parent.children[node.token] is node
            assert node.state is UNSENT or node.parent.state is not UNSENT, "a row follows its parent's"
