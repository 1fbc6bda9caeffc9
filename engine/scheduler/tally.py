"""Running counts of what the scheduler did."""

import collections
import dataclasses

from engine.scheduler.tree import Node
from engine.speculation.odds import Source
from engine.speculation.proposer import Conflicts

DEEPEST = 16  # Deeper drafts are counted at this depth.


@dataclasses.dataclass
class Tally:
    proposed: collections.Counter[tuple[Source, int]] = dataclasses.field(default_factory=collections.Counter)
    accepted: collections.Counter[tuple[Source, int]] = dataclasses.field(default_factory=collections.Counter)
    conflicts: Conflicts = dataclasses.field(default_factory=collections.Counter)
    windows: int = 0
    stale_rows: int = 0  # Known to be wrong while still in flight.
    skipped_rows: int = 0  # Of those, by at least the last stage.
    anchors_verified: int = 0
    anchors_rejected: int = 0

    def sent(self, draft: Node) -> None:
        self.proposed[draft.source, min(draft.depth, DEEPEST)] += 1

    def judged(self, draft: Node, right: bool) -> None:
        if right:
            self.accepted[draft.source, min(draft.depth, DEEPEST)] += 1
        if draft.source == "mtp" and draft.depth == 1:
            self.anchors_verified += right
            self.anchors_rejected += not right
