"""The entries of a tape for a tree of drafts. They start from the lane's committed state, and never change it."""

from collections import abc

from engine.scheduler.tree import Node
from engine.window import NO_ROW, TapeEntry
from models.limits import FIRST_TEMPORARY, NO_PLACE


def draft_entries(
    nodes: abc.Sequence[Node], first_row: int, records: abc.Mapping[Node, int], state: int
) -> list[TapeEntry]:
    """`nodes` have the rows from `first_row` on, parents first. Their ancestors in earlier windows are replayed.

    It goes depth first. A node's largest subtree goes last, and overwrites the node's temporary. So each further
    temporary serves a subtree of at most half the size, and a chain needs only one.
    """
    rows = {node: row for row, node in enumerate(nodes, first_row)}
    children: dict[Node, list[Node]] = {}
    listed: dict[Node, None] = {}
    for node in nodes:
        while node.parent and node not in listed:
            listed[node] = None
            children.setdefault(node.parent, []).append(node)
            node = node.parent
    root = next(node for node in children if not node.parent)
    sizes: dict[Node, int] = {}
    for node in sorted(listed, key=lambda node: -node.position):
        sizes[node] = 1 + sum([sizes[child] for child in children.get(node, ())])

    entries = []
    pending = [(child, state, FIRST_TEMPORARY) for child in children[root]]
    while pending:
        node, source, temporary = pending.pop()
        own = sorted(children.get(node, ()), key=sizes.__getitem__, reverse=True)
        entries.append(TapeEntry(rows.get(node, NO_ROW), records[node], source, temporary if own else NO_PLACE))
        pending += [(child, temporary, temporary - (child is not own[0])) for child in own]
    return entries
