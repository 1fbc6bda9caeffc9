"""Running counts of what the scheduler did. `engine/api/metrics.py` says what each means."""

import collections
import dataclasses
from collections.abc import Sequence

from engine.scheduler.tree import UNSENT, Node
from engine.speculation.cost_model import CostModel
from engine.speculation.guesses import Conflicts
from engine.window import Source

DEEPEST = 16  # Deeper drafts are counted at this depth.

BySourceAndDepth = collections.defaultdict[tuple[Source | None, int], int]  # Twice as quick as a Counter.


@dataclasses.dataclass
class Stats:
    proposed: BySourceAndDepth = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    accepted: BySourceAndDepth = dataclasses.field(default_factory=lambda: collections.defaultdict(int))
    conflicts: Conflicts = dataclasses.field(default_factory=collections.Counter)
    widths: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    stage_seconds: dict[int, float] = dataclasses.field(default_factory=lambda: collections.defaultdict(float))
    recoveries: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    disk_tokens: int = 0
    preemptions: int = 0
    full_accepts: int = 0
    early_rejects: int = 0
    reject_seconds: float = 0.0
    grows: int = 0
    shrinks: int = 0
    windows: int = 0
    stale_rows: int = 0  # Known to be wrong while still in flight.
    skipped_rows: int = 0  # Of those, by at least the last stage.
    anchors_verified: int = 0
    anchors_rejected: int = 0

    def count_sent(self, drafts: Sequence[Node]) -> None:
        proposed = self.proposed
        for node in drafts:
            proposed[node.source, node.sent_depth if node.sent_depth < DEEPEST else DEEPEST] += 1

    def count_width(self, before: int, now: int) -> None:
        if now > before:
            self.grows += 1
        elif now < before:
            self.shrinks += 1

    def count_committed(self, parent: Node, winner: Node, losers: Sequence[Node], costs: CostModel) -> None:
        """`losers` are the winner's siblings, and then their descendants."""
        self.tokens += 1
        for node in losers:
            if node.parent is not parent:
                break
            if _is_anchor(node):
                self.anchors_rejected += 1

        if winner.state is not UNSENT:
            self.accepted[winner.source, min(winner.sent_depth, DEEPEST)] += 1
            if _is_anchor(winner):
                self.anchors_verified += 1
        elif wasted := len([node for node in losers if node.state is not UNSENT]):
            self.early_rejects += 1
            self.reject_seconds += costs.compute(1 + wasted, wasted * parent.position) - costs.compute(1, 0)
        elif parent.sent_depth > 0:
            self.full_accepts += 1


def _is_anchor(node: Node) -> bool:
    """A head's first guess after a committed token."""
    return node.sent_depth == 1 and node.source == "mtp"
