import functools
import random

import pytest

from tests.engine.scheduler.virtual import World, novel, plain, repetitive

STRATEGIES = ("off", "ngram", "mtp", "mtp-ngram", "draft")
CIRCLE = [*range(23), 0, 1, 2]
copying = functools.partial(repetitive, novelty=0)


def random_speculation(choose):
    strategy = choose.choice(STRATEGIES)
    knobs = (
        {} if strategy == "off" else {"window": choose.choice([1, 3, 12, 63]), "fixed_window": choose.random() < 0.5}
    )
    if strategy not in ("off", "mtp"):
        knobs |= {"max_in_flight": choose.randint(1, 6), "ngram_size": choose.choice([2, 32])}
    return {"strategy": strategy, **knobs}


@pytest.mark.parametrize("seed", range(60))
def test_any_mix_of_requests_gives_plain_tokens_and_frees_every_page(seed):
    choose = random.Random(seed)
    lanes, pages = choose.choice([1, 3, 8]), choose.choice([11, 16, 100])
    world = World(
        repetitive,
        choose.choice([0, 0.005, 0.1]),
        lanes,
        pages,
        choose.random(),
        jitter=0.03,
        rows=256 if seed % 3 else 64,
    )
    expected, cancelled = {}, set()
    for _ in range(8):
        prompt, count = [choose.randrange(23) for _ in range(choose.randint(1, 100))], choose.randint(1, 70)
        stops = [22] * (choose.random() < 0.2)
        tokens = plain(repetitive, prompt, count)
        request = world.submit(prompt, count, random_speculation(choose), stops)
        expected[request] = tokens[: tokens.index(22) + 1] if stops and 22 in tokens else tokens
        for _ in range(choose.randrange(12)):
            world.step()
        if choose.random() < 0.25:
            cancelled.add(victim := choose.choice(list(expected)))
            world.scheduler.cancel(victim)
    world.run()
    for request, tokens in expected.items():
        assert world.tokens[request] == (tokens[: len(world.tokens[request])] if request in cancelled else tokens)
    roster = world.scheduler.roster
    assert (sorted(roster.free_pages), sorted(roster.free_lanes)) == ([*range(pages)], [*range(lanes)])


def test_the_youngest_gives_way_when_pages_run_out():
    world = World(repetitive, pages=8)
    requests = [world.submit([n] * 20, 90, "ngram") for n in range(3)]
    assert world.run().scheduler.roster.preemptions > 0
    assert [world.tokens[request] for request in requests] == [plain(repetitive, [n] * 20, 90) for n in range(3)]


def alone(model, speculation, count=200, **world):
    world = World(model, **world)
    request = world.submit(CIRCLE, count, speculation)
    return world.run(), world.last[request]


def test_plain_decoding_makes_one_trip_for_each_token_after_the_first():
    world, update = alone(novel, "off")
    assert (update.trips, update.drafted, len(world.windows), update.finish) == (199, 0, 200, "length")


def test_a_reject_costs_no_window():
    world, update = alone(repetitive, {"strategy": "ngram", "max_in_flight": 1})
    assert sum(world.tally.proposed.values()) > sum(world.tally.accepted.values()) > 0
    assert len(world.windows) == 1 + update.trips == 200 - sum(world.tally.accepted.values())


@pytest.mark.parametrize("most", [1, 2, 4])
def test_windows_in_flight_and_their_width_obey_the_knobs(most):
    world, _ = alone(copying, {"strategy": "ngram", "window": 5, "fixed_window": True, "max_in_flight": most})
    assert world.most_in_flight == most
    assert max(window.rows for window in world.windows[1:]) == 6


def test_a_slow_link_fills_with_windows_by_itself():
    world, update = alone(copying, "ngram", 600, link=0.2)
    assert world.most_in_flight == 4
    assert update.trips < 12


def test_prefill_chunks_overlap():
    world = World(novel, link=0)
    world.submit([1] * 300, 1)
    assert world.run().most_in_flight >= 2


def test_on_accelerators_a_prompt_fills_wide_windows_unless_others_are_decoding():
    world = World(novel, pages=400, rows=2048)
    first = world.submit([1] * 2100, 50)
    while not world.tokens[first]:
        world.step()
    world.submit([2] * 1000, 1)
    rows = [window.rows for window in world.run().windows]
    assert (rows[0], max(rows[1:])) == (2048, 256)


def test_requests_share_windows():
    world = World(novel, link=0, lanes=8)
    for n in range(8):
        world.submit([n], 50)
    assert len(world.run().windows) <= 2 * 50


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
@pytest.mark.parametrize("link", [0, 0.025, 0.1])
@pytest.mark.parametrize("novelty", [0.1, 0.6, 1])
def test_useless_or_dear_drafts_do_not_slow_a_reply(strategy, link, novelty):
    model, costly = functools.partial(repetitive, novelty=novelty), {"link": link, "per_row": 0.012, "skill": 0.05}
    assert alone(model, strategy, **costly)[0].now < 1.05 * alone(model, "off", **costly)[0].now


@pytest.mark.parametrize("strategy", ["mtp", "mtp-ngram", "draft"])
def test_a_model_saves_trips_where_ngrams_have_nothing(strategy):
    assert alone(novel, "ngram")[1].trips == 199
    assert alone(novel, strategy)[1].trips < 90


def test_ngrams_extend_the_anchor_and_every_draft_is_counted_by_source():
    world, update = alone(repetitive, "mtp-ngram", 400, skill=0.6)
    assert update.trips <= min(alone(repetitive, part, 400, skill=0.6)[1].trips for part in ("mtp", "ngram"))
    tally = world.tally
    assert {source for source, _ in tally.accepted} == {"mtp", "ngram"}
    assert sum(tally.proposed.values()) == update.drafted
    assert tally.anchors_verified == tally.accepted["mtp", 1] > 0
    assert tally.anchors_verified + tally.anchors_rejected == tally.proposed["mtp", 1]


def test_the_draft_model_runs_ahead_and_gives_way_to_a_long_match():
    world, _ = alone(novel, "draft", link=0.2, skill=0.95)
    assert world.most_in_flight > 1
    accepted = alone(copying, "draft", 400)[0].tally.accepted
    assert sum(count for (source, _), count in accepted.items() if source == "draft") < 20


def test_decoding_does_not_wait_for_the_draft_model_to_read_a_long_prompt():
    world = World(novel)
    request = world.submit(list(range(1500)), 30, "draft")
    while not world.tokens[request]:
        world.step()
    assert world.windows[-1].segments[0].positions[0] == 1500
    assert world.run().last[request].trips < 29


def test_a_fixed_window_does_not_starve_other_requests():
    world = World(copying)
    hog = world.submit(CIRCLE, 1500, {"strategy": "ngram", "fixed_window": True})
    while len(world.tokens[hog]) < 100:
        world.step()
    other = world.submit([1, 2], 3)
    while len(world.tokens[other]) < 3:
        world.step()
    assert len(world.tokens[hog]) < 800
