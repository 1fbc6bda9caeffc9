"""From a sequence's tokens and nodes to its segment of a window."""

from collections import abc
from typing import Any

from engine.scheduler.kv.allocation import Allocation, CacheCursor
from engine.scheduler.tree import Node
from engine.speculation.proposers.protocol import NO_DRAFTS, DraftRequest
from engine.window import LaneSettings, Segment, home_slot

AT_HOME = -1  # The parent of a row whose ancestors are all in its lane's pages: the first, empty, list of ancestors.


def next_segment(
    kv: Allocation,
    cursor: CacheCursor,
    committed: list[int],
    nodes: abc.Sequence[Node],
    settings: LaneSettings,
    draft: DraftRequest = NO_DRAFTS,
    **fields: Any,
) -> Segment:
    """The next committed tokens, and then nodes whose parents are here or already in the cache."""
    positions = list(range(cursor.sent, cursor.sent + len(committed)))
    parents = list(range(AT_HOME, len(committed) - 1))
    slots = [home_slot(kv.pages, position) for position in positions]
    ancestor_slots: list[int] = []
    ancestor_ends = [0]
    rows: dict[Node | None, int] = {}
    if committed and nodes:
        rows[nodes[0].parent] = len(committed) - 1  # Nothing is in the cache past a root that is not.

    for row, node in enumerate(nodes, len(committed)):
        parent = node.parent
        assert parent and node.slot is not None
        if parent in rows:
            parents.append(rows[parent])
        elif parent.scratch_depth:
            ancestor_slots += parent.ancestor_slots()
            ancestor_ends.append(len(ancestor_slots))
            parents.append(-len(ancestor_ends))
        else:
            parents.append(AT_HOME)
        rows[node] = row
        positions.append(node.position)
        slots.append(node.slot)

    return Segment(
        lane=kv.lane,
        tokens=committed + [node.token for node in nodes],
        positions=positions,
        parents=parents,
        slots=slots,
        ancestor_slots=ancestor_slots,
        ancestor_ends=ancestor_ends if ancestor_slots else (),
        first_page=cursor.pages_sent,
        pages=kv.pages[cursor.pages_sent :],
        settings=None if cursor.pages_sent else settings,
        draft_depth=draft.depth,
        draft_width=draft.width,
        draft_floor=draft.floor,
        draft_level_floor=draft.level_floor,
        settled=draft.settled,
        wants_alternatives=draft.wants_alternatives,
        **fields,
    )
