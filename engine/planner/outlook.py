"""What a plan would give with speculation."""

from typing import NamedTuple

import numpy as np

from engine.planner.estimate import device_limits, step_seconds
from engine.planner.partition import Plan
from engine.planner.sharing import touched
from engine.window import MAX_DRAFT_DEPTH, MAX_WINDOW_DRAFTS
from models.checkpoint.heads import Head


class Acceptance(NamedTuple):
    """How often a chain's first draft is right, and each later one if those before it were."""

    first: float
    later: float

    def path_probability(self, depth: int) -> float:
        return self.first * self.later ** (depth - 1)


# Fitted to the tokens that n-grams bring a trip when rows are free: 3.0 on EditEval's answers, and 1.2 on new prose.
NGRAMS = {"editing code": Acceptance(first=0.46, later=0.77), "on new prose": Acceptance(first=0.12, later=0.4)}
# Assumed, as the simulator's stand-ins are.
HEADS = {"MTP": Acceptance(0.65, 0.65), "EAGLE-3": Acceptance(0.7, 0.7), "DFlash": Acceptance(0.75, 0.65)}
HEADS |= dict.fromkeys(("DFlash 2", "DSpark"), Acceptance(0.75, 0.75))  # As published for mixed text.


def speculative_speed(plan: Plan, ngrams: Acceptance, head: Head | None) -> float:
    """Tokens per second of each request, with the best chain and one window of it in flight."""
    estimate = plan.estimate
    best = 1 / plan.speed.each_token
    for groups in estimate.groups:
        most = int(plan.assignments[0].decode_rows * groups / estimate.workload.concurrency) - 1
        for drafts in range(1, min(most, MAX_WINDOW_DRAFTS) + 1):
            work = estimate.decoding(groups, drafts)
            steps = np.array([step_seconds(load, work, estimate.routing) for load in plan.loads])
            for levels in range(min(drafts, MAX_DRAFT_DEPTH if head else 0) + 1):
                paths = [ngrams.path_probability(depth) for depth in range(1, drafts + 1)]
                with_head = steps.copy()
                if head and levels:
                    for depth in range(1, levels + 1):
                        paths[depth - 1] = max(paths[depth - 1], HEADS[head.kind].path_probability(depth))
                    with_head[-1] += _drafting_seconds(plan, head, work.requests, levels)
                cycle = estimate.cycle(work, groups, with_head.sum(), np.max(with_head * estimate.stages_on_cores))
                best = max(best, (1 + sum(paths)) / float(cycle))
    return best


def _drafting_seconds(plan: Plan, head: Head, requests: float, levels: int) -> float:
    """A block has all levels in one pass. EAGLE-3 has an output matrix of its own, and the others use the trunk's."""
    load = plan.loads[-1]
    size = load.head if head.kind == "EAGLE-3" else load.head + load.output
    read = size.dense + touched(plan.estimate.routing, requests, requests) * size.experts
    limits = device_limits(load)
    if head.kind not in ("MTP", "EAGLE-3"):
        return limits.seconds(read, levels * requests * size.weights)
    return levels * limits.seconds(read, requests * size.weights)
