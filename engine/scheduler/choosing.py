"""Which sequences decode in the next window, and with which guesses."""

from collections import abc
from typing import NamedTuple

from engine.scheduler.flights import WindowsInFlight
from engine.scheduler.sequence import Sequence
from engine.speculation.cost_model import CostModel, WindowLoad
from engine.speculation.guesses import GuessTree
from engine.speculation.library import Guess
from engine.speculation.selection import select


class Choice(NamedTuple):
    guesses: dict[Sequence, list[Guess]]  # Parents first. A sequence with a new token is here even with none.
    load: WindowLoad


NOTHING = Choice({}, WindowLoad())


def choose(
    costs: CostModel, running: abc.Sequence[Sequence], flights: WindowsInFlight, slack: float, now: float
) -> Choice:
    leaders = []  # Those with a newest token to send.
    guess_only = []  # Those that can only send guesses behind windows in flight.
    decoding = 0
    prompt_rows = 0
    for sequence in running:
        if sequence.must_wait():
            continue
        if not sequence.decoding:
            prompt_rows += sequence.unsent
            continue
        decoding += 1
        if sequence.unsent:
            leaders.append(sequence)
        elif sequence.guesses and len(sequence.tree.unanswered) < sequence.policy.max_in_flight:
            guess_only.append(sequence)

    if slack <= 0:
        # A full pipeline holds rows back, so that they share the next window instead of queueing apart. A fixed window
        # may overfill it, but not while that keeps another request's rows out.
        if leaders or prompt_rows:
            return NOTHING
        guess_only = [sequence for sequence in guess_only if sequence.policy.fixed_window]
    if not leaders and not guess_only:
        return NOTHING

    del leaders[costs.decode_rows :]
    load = WindowLoad(len(leaders), sum([each.sent for each in leaders]), len(leaders)) if leaders else NOTHING.load
    traffic = flights.traffic()
    if leaders and costs.gains_by_waiting(load, traffic):
        return NOTHING
    # Guesses must leave prompts up to half of the window.
    most_rows = max(costs.decode_rows - min(prompt_rows, costs.decode_rows // 2), load.rows)

    guesses: dict[Sequence, list[Guess]] = {sequence: [] for sequence in leaders}
    priced: dict[Sequence, GuessTree] = {}
    may_shorten = True
    for sequence in leaders + guess_only:
        if not sequence.guesses:
            continue
        if not sequence.policy.fixed_window:
            priced[sequence] = sequence.guesses
            may_shorten = may_shorten and sequence.policy.max_in_flight > 1
            continue
        chain, load = sequence.guesses.chain(min(sequence.policy.window, most_rows - load.rows), load)
        if chain:
            guesses[sequence] = chain

    if priced:
        chosen, load = select(
            list(priced.values()),
            costs,
            load,
            traffic=traffic,
            slack=slack,
            now=now,
            most_rows=most_rows,
            decoding=decoding,
            may_shorten=may_shorten,
        )
        for sequence, own in zip(priced, chosen, strict=False):
            if own:
                guesses[sequence] = own
    return Choice(guesses, load)
