"""Which sequences and which of their drafts go in the next window. The controller prices the candidates."""

import heapq
import itertools
from collections import abc
from typing import NamedTuple

from engine.scheduler.sequence import Sequence
from engine.scheduler.tree import Node
from engine.speculation import controller
from engine.speculation.controller import Load, Traffic
from engine.speculation.costs import Costs
from engine.window import MAX_ROWS


class Offer(NamedTuple):
    worth: float
    position: int
    node: Node
    sequence: Sequence


class Choice(NamedTuple):
    drafts: dict[Sequence, list[Node]]  # Parents first. A leader is here even with none.
    load: Load


def choose(costs: Costs, running: abc.Sequence[Sequence], traffic: Traffic, slack: float, now: float) -> Choice:
    decoding = [sequence for sequence in running if sequence.decoding]
    # A full pipeline holds rows back, so that they share the next window instead of queueing apart.
    leaders = [sequence for sequence in decoding if sequence.unsent][:MAX_ROWS] if slack > 0 else []
    drafts: dict[Sequence, list[Node]] = {sequence: [] for sequence in leaders}
    load = Load(len(leaders), sum(sequence.stages.sent for sequence in leaders), len(leaders))
    # A fixed window may overfill the pipeline, but not while that keeps another request's rows out.
    unopposed, priced = not any(sequence.unsent for sequence in running), []
    for sequence in decoding:
        policy = sequence.policy
        may_follow = not sequence.unsent and len(sequence.unanswered) < policy.max_in_flight
        if policy.strategy == "off" or not (sequence in drafts or may_follow):
            continue
        if not policy.fixed_window:
            priced += [sequence] * (slack > 0)
        elif slack > 0 or unopposed:
            for node in itertools.islice(sequence.tree.chain(), min(policy.window, MAX_ROWS - load.rows)):
                drafts.setdefault(sequence, []).append(node)
                load = load.plus(node.position, node.worth)
    if not priced:
        return Choice(drafts, load)
    trip = costs.latency(1, 0)
    merged = heapq.merge(*(offers(sequence, now, trip) for sequence in priced), key=lambda offer: -offer.worth)
    seen, candidates = itertools.tee(itertools.islice(merged, MAX_ROWS - load.rows))
    if not load.rows:
        chosen = _follow(costs, list(candidates), slack, len(decoding))
    else:
        chosen = controller.lead(costs, load, candidates, traffic)
        if chosen.rows > load.rows and all(sequence.policy.max_in_flight > 1 for sequence in priced):
            seen, again = itertools.tee(seen)
            chosen = _shorten(
                costs,
                load,
                chosen,
                list(itertools.islice(again, 2 * (chosen.rows - load.rows) + 4)),
                slack,
                len(decoding),
            )
    for offer in itertools.islice(seen, chosen.rows - load.rows):
        drafts.setdefault(offer.sequence, []).append(offer.node)
    return Choice(drafts, chosen)


def _shorten(costs: Costs, base: Load, longest: Load, candidates: list[Offer], slack: float, crowd: int) -> Load:
    """A shorter lead, if the rest would do better in a window of their own that overlaps it in the stages."""
    loads = list(
        itertools.accumulate(candidates, lambda load, offer: load.plus(offer.position, offer.worth), initial=base)
    )
    price, count = controller.rate(costs, longest), longest.rows - base.rows

    def gain(kept: int) -> float:
        load, rest = loads[kept], candidates[kept:]
        latency, later = costs.latency(*load[:2]), {offer.node for offer in rest}
        useful = [
            min(chance, 1.0) for chance in itertools.accumulate(o.worth * (o.node.parent not in later) for o in rest)
        ]
        idle = min(slack, latency) - costs.occupancy(*load[:2])
        behind = controller.follow(costs, rest, useful, idle, price)[1] if idle > 0 else 0
        return load.tokens - price * latency + behind

    return loads[max(sorted({count * quarters // 4 for quarters in range(1, 5)}, reverse=True), key=gain)]


def offers(sequence: Sequence, now: float, trip: float) -> abc.Iterator[Offer]:
    """Its unsent nodes, likeliest first. One whose fate will soon be known could as well wait, and so is worth less."""
    count = 0
    for node in sequence.tree.walk():
        if not (parent := node.parent):
            node.worth = 1.0
        elif not node.window:
            node.worth = (
                node.reach * max(0.0, min((parent.due - now) / trip, 1.0))
                if parent.window
                else parent.worth * node.chance
            )
            yield Offer(node.worth, node.position, node, sequence)
            if (count := count + 1) == sequence.policy.window:
                return


def _follow(costs: Costs, candidates: abc.Sequence[Offer], slack: float, crowd: int) -> Load:
    """Time is priced at what the likeliest of them would give each decoding sequence, sent after the reply instead."""
    if not candidates:
        return Load()
    first = candidates[0]
    below, later = {first.node}, []
    for offer in candidates:
        if offer.node.parent in below:
            below.add(offer.node)
            later.append(offer._replace(worth=offer.node.reach / first.node.reach))
    price = crowd * controller.rate(costs, controller.lead(costs, Load().plus(first.position, 1), later))
    tops = (offer.node.reach if offer.node.parent and offer.node.parent.window else 0.0 for offer in candidates)
    return controller.follow(
        costs, candidates, [min(chance, 1.0) for chance in itertools.accumulate(tops)], slack, price
    )[0]
