"""The controller on links that stall, start cold or are thin, in virtual time."""

import math
import random

import pytest

from engine.planner.sharing import touched_evenly
from tests.engine.scheduler.virtual import Circle, Watched, copying, novel, plain
from transport.emulator import Link, Wire

CIRCLE = [*range(23), 0, 1, 2]
ROW_BYTES = 4096
RTT = 0.1
THIN_MBPS = 4  # At which these rows take 8 ms each, as GLM's do at 20 Mbit/s.


class LossyWire(Wire):
    """A row that loses a packet holds up its window, and all behind it, for a round trip."""

    def __init__(self, hazard):
        super().__init__(Link(1000 * RTT), seed=0)
        self._hazard = hazard
        self._draws = random.Random(1)
        self._last = 0.0

    def arrival(self, now, size):
        is_lost = self._draws.random() > (1 - self._hazard) ** (size / ROW_BYTES)
        self._last = max(self._last, super().arrival(now, size) + RTT * is_lost)
        return self._last


class ColdWire(Wire):
    """Lets out one row a round trip after a pause, and twice as many in each round trip that they fill."""

    def __init__(self):
        super().__init__(Link(1000 * RTT), seed=0)
        self._open_rows = 1.0
        self._last = 0.0

    def arrival(self, now, size):
        rows = size / ROW_BYTES
        self._open_rows = max(self._open_rows / 2 ** (max(now - self._last, 0) // 0.3), 1)
        trips = math.ceil(math.log2(max(rows / self._open_rows, 1)))
        self._open_rows = max(self._open_rows, 2 * rows)
        self._last = max(self._last, super().arrival(now + RTT * trips, size))
        return self._last


def world_over(wire, model):
    world = Watched(model, link=RTT, pages=400)
    world._wires[0] = wire
    return world


def seconds_for(world, tokens, speculation):
    began = world.now
    world.submit(CIRCLE, tokens, speculation, tenant=str(began))
    return world.run().now - began


def test_plain_decoding_teaches_what_a_lost_packet_costs():
    world = world_over(LossyWire(hazard=0.06), novel)
    seconds_for(world, 600, "off")
    costs = world.scheduler.costs
    assert costs.link == pytest.approx(RTT, rel=0.05)
    assert costs.stalls.seconds == pytest.approx(RTT, rel=0.1)
    assert 0.03 < costs.stalls.probability(1) < 0.1


def test_stalls_narrow_windows_of_poor_guesses_and_not_of_good_ones():
    def run(hazard, model, speculation="ngram"):
        world = world_over(LossyWire(hazard), model)
        seconds = seconds_for(world, 600, speculation)
        return seconds, sum(window.rows for window in world.windows)

    poor = Circle(0.9)
    seconds, rows = run(0.06, poor)
    assert rows < 0.9 * run(0, poor)[1]
    assert seconds < run(0.06, poor, "off")[0]
    assert run(0.06, copying)[0] < seconds / 8


def test_stalls_are_forgotten_once_the_link_is_clean():
    world = world_over(LossyWire(hazard=0.06), Circle(0.5))
    seconds_for(world, 200, "ngram")
    assert world.scheduler.costs.stalls.probability(1) > 0.02
    world.set_link(Link(1000 * RTT))
    seconds_for(world, 400, "ngram")
    assert world.scheduler.costs.stalls.probability(1) < 0.002


@pytest.mark.parametrize(("wire", "doubling"), [(ColdWire, RTT), (lambda: LossyWire(hazard=0), 0)])
def test_cold_starts_are_priced_only_on_a_link_that_has_them(wire, doubling):
    world = world_over(wire(), copying)
    for _ in range(10):
        world.wait(3)
        seconds_for(world, 8, "ngram")
    costs = world.scheduler.costs
    assert costs.cold_starts.seconds == pytest.approx(doubling, abs=0.025)
    assert costs.link == pytest.approx(RTT, rel=0.05)
    assert costs.stalls.probability(1) < 0.01
    warm = costs.latency(16, 0)
    world.wait(3)
    world.step()
    assert costs.latency(16, 0) - warm == pytest.approx(4 * doubling, abs=0.1)


def thin_world(mbps=THIN_MBPS):
    return Watched(novel, link=RTT, pages=600, mbps=mbps, rows=2048, decode_rows=256, per_row=0.0001)


def longest_wait(world, request):
    """Between its tokens, or for its first."""
    times = [world.now]
    while world.step():
        if len(world.tokens[request]) >= len(times):
            times.append(world.now)
    return max(later - earlier for earlier, later in zip(times, times[1:], strict=False))  # noqa: RUF007


@pytest.mark.parametrize("steps_before", [0, 20])
def test_a_long_prompt_fills_a_thin_link_and_holds_no_one_up(steps_before):
    world = thin_world()
    prompt = list(range(3000))
    long = world.submit(prompt, 1)
    for _ in range(steps_before):
        world.step()
    short = world.submit([1], 20)
    assert longest_wait(world, short) < 0.7
    assert world.seconds < 1.1 * len(prompt) * 8 * ROW_BYTES / (THIN_MBPS * 1e6)
    assert world.tokens[long] == plain(novel, prompt, 1)


def test_a_link_that_thins_during_a_prompt_is_noticed():
    world = Watched(novel, link=RTT, pages=600, per_row=0.0001)
    world.submit(list(range(6000)), 1)
    world.set_link(Link(1000 * RTT, mbps=THIN_MBPS))
    while world.seconds < 25:
        world.step()
    assert world.scheduler.costs.link_per_row == pytest.approx(8 * ROW_BYTES / (THIN_MBPS * 1e6), rel=0.2)
    assert longest_wait(world, world.submit([1], 20)) < 1


@pytest.mark.parametrize(("model", "least"), [(novel, 0.99), (Circle(0.6), 0.99), (copying, 1.5)])
@pytest.mark.parametrize(("speculation", "stages"), [("ngram", 1), ("ngram", 2), ("mtp-ngram", 1), ("mtp-ngram", 2)])
def test_guessing_never_loses_where_each_row_reads_more_experts_from_ram(model, least, speculation, stages):
    """MiniMax's 130 GB at 50 GB/s, with rows that share no more experts than chance has them, and a poor head."""

    def seconds(strategy):
        def stage_seconds(rows):
            return (0.01 + 2.6 * touched_evenly((8, 256), rows)) / stages

        world = Watched(
            model, stages=stages, stage_seconds=stage_seconds, skill=0.3, pages=400, decode_rows=256, rows=2048
        )
        return seconds_for(world, 600, strategy)

    assert seconds("off") / seconds(speculation) > (least if stages > 1 else min(least, 1.0))
