"""Whether a prompt's rows go to the experts in RAM, or those experts come to the card."""

from collections.abc import Sequence

from engine.planner.estimate import Work, seconds_with_cpu_experts, streamed_seconds
from engine.planner.load import StageLoad
from engine.planner.sharing import Routing


def pays(loads: Sequence[StageLoad], rows: int, routing: Routing) -> bool:
    """Whether the stages that can stream would run a window of so many rows sooner if they did."""
    work = Work(rows, requests=1, sampled=0, context=0)
    able = [load for load in loads if load.fetched]
    streamed = sum(streamed_seconds(load, work, routing) for load in able)
    return streamed < sum(seconds_with_cpu_experts(load, work, routing) for load in able)


def shortest_streamed(loads: Sequence[StageLoad], widest: int, routing: Routing) -> int:
    """The shortest prompt to stream. It is a power of two, so that noise in the measured rates seldom moves it."""
    lengths = (1 << power for power in range(widest.bit_length()))
    return next((rows for rows in lengths if pays(loads, rows, routing)), widest)
