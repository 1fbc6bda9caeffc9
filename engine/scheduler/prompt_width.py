"""How many of a prompt's rows go in one window. Windows never overtake each other, so a wide one holds everyone up."""

from engine.speculation.cost_model import CostModel

SHARED_ROWS = 256  # The widest window while some requests wait for their next token.
SHARED_SECONDS = 0.08  # And how long its prompts should take, on the stages and again on the link,
NARROWING_COST = 1.25  # unless half the rows would each cost this many times as much.
LONE_LINK_SECONDS = 0.25  # On the link while no request decodes, since one may arrive.
SLOW_SECONDS = 0.5  # A window that takes longer holds up decoding, and leaves the other stages idle at a prompt's ends.


def widest_prompt(costs: CostModel, most_rows: int, position: int, *, unsent: int, is_shared: bool) -> int:
    if is_shared:
        rows = _narrowed_for_stages(costs, min(most_rows, SHARED_ROWS), position)
        while rows > costs.decode_rows and costs.compute(rows, rows * position) > SLOW_SECONDS:
            rows //= 2
    else:
        rows = _narrowed_for_overlap(costs, most_rows, position, unsent)
    return _narrowed_for_link(costs, rows, position, SHARED_SECONDS if is_shared else LONE_LINK_SECONDS)


def _narrowed_for_overlap(costs: CostModel, rows: int, position: int, unsent: int) -> int:
    """What is left of a prompt should make two windows for each machine that waits for the first."""
    waiting = 1 / costs.busiest - 1
    while rows > SHARED_ROWS and 2 * waiting * rows > unsent and costs.compute(rows, rows * position) > SLOW_SECONDS:
        rows //= 2
    return rows


def _narrowed_for_stages(costs: CostModel, rows: int, position: int) -> int:
    while rows > 1:
        half = costs.compute(rows // 2, rows // 2 * position)
        # A width that is never sent is never timed, so what has been learned of its half must count for it.
        whole = min(costs.compute(rows, rows * position), 2 * half)
        if whole <= SHARED_SECONDS or 2 * half > NARROWING_COST * whole:
            break
        rows //= 2
    return rows


def _narrowed_for_link(costs: CostModel, rows: int, position: int, seconds: float) -> int:
    """A link takes as long for two halves as for the whole, so this is free for as long as the stages keep up."""
    while rows > 1 and costs.link_per_row * rows > seconds:
        half = rows // 2
        if 2 * costs.occupancy(half, half * position) > NARROWING_COST * costs.occupancy(rows, rows * position):
            break
        rows = half
    return rows
