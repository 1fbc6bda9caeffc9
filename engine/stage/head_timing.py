"""What a head's drafting costs. It happens inside the step, where the host cannot time it, so whole steps are timed."""

from collections.abc import Callable

import numpy as np

from engine.stage.outputs import CHOICES, DRAFT_DEPTH
from engine.window import MAX_DRAFT_WIDTH, HeadCosts, LaneSettings, Segment, Window

TIMED_LEVELS = 3
REPEATS = 5


def one_row(depth: int, width: int = 1) -> Window:
    """It writes the first slot of the cache, and asks any head for a tree of this size."""
    asked = {"draft_depth": depth, "draft_width": width}
    return Window(0, [Segment.chain(0, [0], 0, [0], sampled=1, pages=[0], settings=LaneSettings(), **asked)])


def time_head(time_step: Callable[[Window], float]) -> HeadCosts:
    windows = [one_row(0), one_row(1), one_row(TIMED_LEVELS), one_row(TIMED_LEVELS, MAX_DRAFT_WIDTH)]
    timings = [[time_step(each) for each in windows] for _ in range(REPEATS)]
    plain, root, chain, tree = np.min(timings, axis=0).tolist()  # Noise only ever adds.
    tree_nodes = sum(min(CHOICES**depth, MAX_DRAFT_WIDTH) for depth in range(TIMED_LEVELS))
    node = max(tree - chain, 0.0) / (tree_nodes - TIMED_LEVELS)
    level = max((chain - root) / (TIMED_LEVELS - 1) - node, 0.0)
    return HeadCosts(start=max(root - plain - level - node, 0.0), level=level, node=node)


def seconds_for(drafts: np.ndarray, costs: HeadCosts) -> float:
    """An estimate for an output's table of drafts."""
    if not len(drafts):
        return 0.0
    return costs.seconds(levels=int(drafts[:, DRAFT_DEPTH].max()) + 1, nodes=len(drafts))
