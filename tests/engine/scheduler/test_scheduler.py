import random

import pytest

from engine.scheduler.drafting import Drafting
from engine.scheduler.guide import Allowed
from engine.scheduler.prompt_width import widest_prompt
from engine.speculation.cost_model import KNOTS, CostModel
from engine.speculation.memory import SuffixIndex
from tests.engine.scheduler.virtual import Circle, copying, forking, novel, plain, repetitive
from tests.engine.scheduler.virtual import Watched as Simulator
from transport.emulator import Link

STRATEGIES = ("off", "ngram", "mtp", "mtp-ngram", "draft")
CIRCLE = [*range(23), 0, 1, 2]


def random_speculation(choose):
    strategy = choose.choice(STRATEGIES)
    knobs = (
        {} if strategy == "off" else {"window": choose.choice([1, 3, 12, 63]), "fixed_window": choose.random() < 0.3}
    )
    if strategy not in ("off", "mtp"):
        knobs |= {"max_in_flight": choose.randint(1, 6), "ngram_size": choose.choice([2, 32])}
    return {"strategy": strategy, **knobs}


@pytest.mark.parametrize("seed", range(120))
def test_any_mix_of_requests_gives_plain_tokens_and_frees_every_page(seed):
    choose = random.Random(seed)
    lanes, pages = choose.choice([1, 3, 8]), choose.choice([11, 16, 100])
    model, shape = (
        choose.choice([repetitive, forking]),
        {"stages": choose.randint(1, 4), "shared": choose.random() < 0.3},
    )
    world = Simulator(
        model,
        choose.choice([0, 0.005, 0.1]),
        lanes,
        pages,
        choose.random(),
        choose.choice([0, 0.001]),
        0.03,
        256 if seed % 3 else 64,
        page_seconds=0.003 if seed % 2 else None,
        states=lanes * choose.choice([2, 5]) if seed >= 60 else 0,
        **shape,
    )
    world.checks_invariants = True
    expected, cancelled = {}, set()
    for _ in range(8):
        prompt, count = [choose.randrange(23) for _ in range(choose.randint(1, 100))], choose.randint(1, 70)
        if expected and choose.random() < 0.6:  # A follow-up, a retry or a sibling, for the prefix cache.
            earlier = choose.choice(list(expected))
            prompt = [*earlier.prompt, *expected[earlier], *prompt][: choose.randint(1, 100)]
        stops = [22] * (choose.random() < 0.2)
        tokens = plain(model, prompt, count)
        request = world.submit(
            prompt, count, random_speculation(choose), stops, prediction=tokens[choose.randrange(99) :]
        )
        expected[request] = tokens[: tokens.index(22) + 1] if stops and 22 in tokens else tokens
        for _ in range(choose.randrange(12)):
            world.step()
        if choose.random() < 0.25:
            cancelled.add(victim := choose.choice(list(expected)))
            world.scheduler.cancel(victim)
        world.scheduler.set_paused(choose.choice(list(expected)), choose.random() < 0.4)
        for disk in world.last_stage.disk, world.drafter.disk:
            if disk and choose.random() < 0.4:
                del disk[choose.choice(list(disk))]
    for request in expected:
        world.scheduler.set_paused(request, False)
    world.run()
    for request, tokens in expected.items():
        assert world.tokens[request] == (tokens[: len(world.tokens[request])] if request in cancelled else tokens)
    kv = world.scheduler.kv
    assert (kv.pool.free, sorted(kv.free_lanes)) == (pages, [*range(lanes)])
    assert all(own.pool.free == own.pool.count and len(own.free_records) == own.records for own in kv.states.values())


class Permissive:
    """A grammar that allows anything, and raises on reading `fatal`."""

    def __init__(self, fatal=None):
        self._fatal = fatal

    def start(self):
        return Allowed(None)

    def after(self, before, token):
        if token == self._fatal:
            raise ValueError("no way on")
        return before


class Hesitant(Permissive):
    """Its answers come late, and none comes while it is `stuck`."""

    def __init__(self):
        super().__init__()
        self.stuck = False
        self._choose = random.Random(0)

    def after(self, before, token):
        return None if self.stuck or self._choose.random() < 0.3 else before


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_mask_that_is_late_holds_up_only_its_own_request(strategy):
    world = Simulator(copying)
    world.checks_invariants = True
    guide = Hesitant()
    guide.stuck = True
    late = world.submit(CIRCLE, 30, strategy, guide=guide)
    other = world.submit(CIRCLE, 400, "off")
    while len(world.tokens[other]) < 20:
        world.step()
    assert len(world.tokens[late]) == 1
    guide.stuck = False
    world.run()
    assert world.tokens[late] == plain(copying, CIRCLE, 30)


def test_short_prompts_pass_one_that_does_not_fit_and_do_not_starve_it():
    world = Simulator(novel, pages=20)
    running = world.submit([1] * 100, 40, "off")
    world.step()
    long = world.submit([2] * 300, 2, "off")
    short = [world.submit([3], 10, "off")]
    while not world.tokens[long]:
        assert len(short) < 40, "the long prompt is starved"
        if len(world.tokens[short[-1]]) >= 5:  # So one is always running, and the pool is never empty.
            short.append(world.submit([3], 10, "off"))
        world.step()
        if len(short) == 1:
            assert len(world.tokens[running]) < 40, "the first short prompt has waited for the long one"
    world.run()
    assert [len(world.tokens[request]) for request in short] == [10] * len(short)


def test_a_short_request_passes_a_crowd_and_a_stream_of_them_starves_no_one():
    world = Simulator(novel, lanes=2)
    crowd = [world.submit([number] * 400, 10) for number in range(12)]
    world.step()
    short = [world.submit([1] * 300, 2)]
    while not world.tokens[short[0]]:
        world.step()
    assert sum(bool(world.tokens[request]) for request in crowd) <= 4
    while not world.tokens[crowd[-1]]:
        assert len(short) < 100, "the crowd is starved"
        if len(short) < 3 or world.tokens[short[-3]]:
            short.append(world.submit([1] * 300, 2))
        world.step()


def test_a_brief_request_borrows_one_lane_from_the_youngest():
    world = Simulator(novel, lanes=2)
    world.checks_invariants = True
    oldest, youngest = (world.submit([number], 300) for number in range(2))
    while len(world.tokens[youngest]) < 5:
        world.step()
    brief = [world.submit([3], 4) for _ in range(3)]
    world.step()
    running = [sequence.request for sequence in world.scheduler.queues.running]
    assert running[0] is oldest and running[1] in brief
    assert world.run().tokens[youngest] == plain(novel, [1], 300)
    assert world.stats.preemptions == 1


def test_a_prompt_is_indexed_when_it_is_admitted_and_once_for_all_its_choices(monkeypatch):
    def counting(index, tokens):
        if len(tokens) >= 600:
            indexed.append(tokens[0])
        return extend(index, tokens)

    indexed, extend = [], SuffixIndex.extend
    monkeypatch.setattr(SuffixIndex, "extend", counting)
    world = Simulator(copying, lanes=3)
    prompts = [[first, *CIRCLE[:23] * 30] for first in range(3)]
    choices = [world.submit(prompts[0], 40, "ngram", choices=3) for _ in range(3)]
    for prompt in prompts[1:]:
        world.submit(prompt, 40, "ngram")
    assert not indexed
    world.step()
    assert indexed == [0]
    world.run()
    assert sorted(indexed) == [0, 1, 2]
    assert all(world.last[choice].trips < 10 for choice in choices)


def test_an_error_in_one_requests_grammar_or_window_ends_that_request_alone():
    world = Simulator(copying)
    world.checks_invariants = True
    sound = world.submit(CIRCLE, 60, "ngram", guide=Permissive())
    bad_grammar = world.submit(CIRCLE, 60, "ngram", guide=Permissive(fatal=9))
    bad_window = world.submit(CIRCLE, 60, "ngram")
    while not world.tokens[bad_window]:
        world.step()
    world.scheduler.queues.running[2].proposers.append(None)
    world.run()
    assert world.tokens[sound] == plain(copying, CIRCLE, 60)
    assert world.tokens[bad_grammar] == [3, 4, 5, 6, 7, 8, 9]
    assert (world.last[bad_grammar].finish, world.last[bad_grammar].fault) == ("grammar", "ValueError: no way on")
    assert world.last[bad_window].finish == "error"
    assert world.scheduler.kv.pool.free == world.scheduler.kv.pool.count


def test_an_error_in_the_draft_models_rows_ends_that_request_alone(monkeypatch):
    def breaking(drafting, sequence, *rest):
        nodes = paths_to(drafting, sequence, *rest)
        if sequence.request is doomed and len(world.tokens[doomed]) > 5:
            raise KeyError
        return nodes

    paths_to = Drafting._paths_to
    monkeypatch.setattr(Drafting, "_paths_to", breaking)
    world = Simulator(novel)
    world.checks_invariants = True
    sound, doomed = (world.submit([number], 60, "draft") for number in range(2))
    world.run()
    assert world.last[doomed].finish == "error"
    assert world.tokens[sound] == plain(novel, [0], 60)
    assert world.scheduler.kv.pool.free == world.scheduler.kv.pool.count


def test_stage_0s_own_time_is_priced_and_is_not_taken_for_the_links():
    world, _ = alone(repetitive, "ngram", 600, link=0.025, host=lambda rows: 0.004 + 0.0005 * rows)
    costs = world.scheduler.costs
    assert costs.link == pytest.approx(0.025, abs=0.001)
    assert costs.host + 10 * costs.host_per_row == pytest.approx(0.009, rel=0.25)


def test_the_cost_of_a_wide_prompt_window_is_learnt_and_leaves_decodings_alone():
    world = Simulator(novel, pages=2000, rows=2048, stage_seconds=lambda rows: 0.01 + 0.001 * rows**0.5)
    costs = world.scheduler.costs
    narrow = costs.compute(64, 0)
    assert costs.compute(2048, 0) > 5 * 2 * (0.01 + 0.001 * 2048**0.5)
    world.submit([1] * 2048 * 12, 1)
    world.run()
    assert costs.compute(2048, 0) == pytest.approx(2 * (0.01 + 0.001 * 2048**0.5), rel=0.1)
    assert costs.compute(64, 0) == narrow


def test_on_accelerators_many_requests_share_a_window_of_256_rows():
    world = Simulator(copying, lanes=16, pages=900, rows=2048, decode_rows=256, per_row=0, link=0.1)
    requests = [world.submit(CIRCLE, 200, "ngram", tenant=n) for n in range(16)]
    world.run()
    assert max(sum(segment.sampled for segment in window.segments) for window in world.windows) == 256
    assert all(world.tokens[request] == plain(copying, CIRCLE, 200) for request in requests)


def test_the_youngest_gives_way_when_pages_run_out():
    world = Simulator(repetitive, pages=8)
    requests = [world.submit([n] * 20, 90, "ngram") for n in range(3)]
    assert world.run().stats.preemptions > 0
    assert [world.tokens[request] for request in requests] == [plain(repetitive, [n] * 20, 90) for n in range(3)]


def alone(model, speculation, count=200, **world):
    world = Simulator(model, **world)
    request = world.submit(CIRCLE, count, speculation)
    return world.run(), world.last[request]


def test_plain_decoding_makes_one_trip_for_each_token_after_the_first():
    world, update = alone(novel, "off")
    assert (update.trips, update.drafted, len(world.windows), update.finish) == (199, 0, 200, "length")


def test_a_reject_costs_no_window():
    world, update = alone(repetitive, {"strategy": "ngram", "max_in_flight": 1})
    assert sum(world.stats.proposed.values()) > sum(world.stats.accepted.values()) > 0
    assert len(world.windows) == 1 + update.trips == 200 - sum(world.stats.accepted.values())


@pytest.mark.parametrize("most", [1, 2, 4])
def test_windows_in_flight_and_their_width_obey_the_knobs(most):
    world, _ = alone(copying, {"strategy": "ngram", "window": 5, "fixed_window": True, "max_in_flight": most})
    assert world.most_in_flight == most
    assert max(window.rows for window in world.windows[1:]) == 6


def test_a_slow_link_fills_with_windows_by_itself():
    world, update = alone(copying, "ngram", 600, link=0.2)
    assert world.most_in_flight >= 4
    assert update.trips < 12


@pytest.mark.parametrize("link", [0, 0.02, 0.2])
def test_a_draft_model_does_not_delay_the_first_token(link):
    def first_token_at(strategy):
        world = Simulator(novel, link=link)
        began = world.now
        times = []
        world.on_update = lambda update: times.extend(world.now - began for _ in update.tokens)
        world.submit([1] * 200, 9, strategy)
        while not times:
            world.step()
        return times[0]

    assert first_token_at("draft") == pytest.approx(first_token_at("off"))


def test_a_heads_tree_branches_on_a_slow_link_and_saves_trips_over_its_chain():
    world, tree = alone(novel, "mtp", link=0.2, skill=0.5)
    _, chain = alone(novel, {"strategy": "mtp", "fixed_window": True}, link=0.2, skill=0.5)
    segments = [window.segments[0] for window in world.windows[1:]]
    assert max(segment.draft_width for segment in segments) == 8
    assert tree.trips < 0.7 * chain.trips


@pytest.mark.parametrize(("skill", "warnings"), [(0.04, 1), (0.4, 0)])
def test_a_head_that_is_hardly_ever_right_is_reported_once(caplog, skill, warnings):
    alone(novel, {"strategy": "mtp", "fixed_window": True}, 600, skill=skill)
    assert caplog.text.count("try --draft-boundaries") == warnings


def test_prefill_chunks_overlap():
    world = Simulator(novel, link=0)
    world.submit([1] * 300, 1)
    assert world.run().most_in_flight >= 2


def test_on_accelerators_a_prompt_fills_wide_windows_unless_others_are_decoding():
    world = Simulator(novel, stages=1, pages=400, rows=2048, per_row=1e-5)
    first = world.submit([1] * 2100, 50)
    while not world.tokens[first]:
        world.step()
    world.submit([2] * 1000, 1)
    rows = [window.rows for window in world.run().windows]
    assert (rows[0], max(rows[1:])) == (2048, 256)


@pytest.mark.parametrize(("fixed", "widest"), [(0.005, 1 + 16), (0.4, 64)])
def test_a_prompt_pauses_others_only_briefly_unless_narrow_windows_are_wasteful(fixed, widest):
    world = Simulator(novel, stages=1, pages=400, stage_seconds=lambda rows: fixed + 0.004 * rows)
    first = world.submit([1] * 5, 100)
    while not world.tokens[first]:
        world.step()
    world.submit([2] * 500, 1)
    assert max(window.rows for window in world.run().windows) == widest


def test_requests_share_windows():
    world = Simulator(novel, link=0, lanes=8)
    for n in range(8):
        world.submit([n], 50)
    assert len(world.run().windows) <= 2 * 50


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
@pytest.mark.parametrize("link", [0, 0.025, 0.1])
@pytest.mark.parametrize("novelty", [0.1, 0.6, 1])
def test_useless_or_dear_drafts_do_not_slow_a_reply(strategy, link, novelty):
    model, costly = Circle(novelty), {"link": link, "per_row": 0.012, "skill": 0.05}
    assert alone(model, strategy, **costly)[0].seconds < 1.031 * alone(model, "off", **costly)[0].seconds


@pytest.mark.parametrize("strategy", ["mtp", "mtp-ngram", "draft"])
def test_a_model_saves_trips_where_ngrams_have_nothing(strategy):
    assert alone(novel, "ngram")[1].trips == 199
    assert alone(novel, strategy)[1].trips < 90


def test_ngrams_extend_the_anchor_and_every_draft_is_counted_by_source():
    world, update = alone(repetitive, "mtp-ngram", 400, skill=0.6)
    assert update.trips <= min(alone(repetitive, part, 400, skill=0.6)[1].trips for part in ("mtp", "ngram"))
    stats = world.stats
    assert {source for source, _ in stats.accepted} == {"mtp", "ngram"}
    assert sum(stats.proposed.values()) == update.drafted
    assert stats.anchors_verified == stats.accepted["mtp", 1] > 0
    assert stats.anchors_verified + stats.anchors_rejected == stats.proposed["mtp", 1]


def test_the_draft_model_runs_ahead_and_gives_way_to_a_long_match():
    world, _ = alone(novel, "draft", link=0.2, skill=0.95)
    assert world.most_in_flight > 1
    accepted = alone(copying, "draft", 400)[0].stats.accepted
    assert sum(count for (source, _), count in accepted.items() if source == "draft") < 20


def test_decoding_does_not_wait_for_the_draft_model_to_read_a_long_prompt():
    world = Simulator(novel)
    request = world.submit(list(range(1500)), 100, "draft")
    while not world.tokens[request]:
        world.step()
    world.step()
    assert 1500 in [window.segments[0].positions[0] for window in world.windows[-2:]]
    assert world.run().last[request].trips < 90


def test_the_draft_model_does_not_read_a_long_prompt_for_a_short_reply():
    def seconds(strategy):
        world = Simulator(novel, link=0, pages=300, shared=True)
        world.submit(list(range(4000)), 20, strategy)
        return world.run().seconds

    assert seconds("draft") < 1.01 * seconds("off")


@pytest.mark.parametrize("count", [76, 92, 108])
def test_guesses_never_cost_a_lone_request_its_pages(count):
    world = Simulator(forking, link=0.1, pages=(20 + count) // 16, per_row=0)
    request = world.submit(CIRCLE[:20], count, "ngram")
    assert world.run().tokens[request] == plain(forking, CIRCLE[:20], count)
    assert any(window.move_sources for window in world.windows)
    assert world.stats.preemptions == 0


@pytest.mark.parametrize("fixed", [True, False])
def test_a_well_guessed_reply_does_not_starve_a_prompt(fixed):
    world = Simulator(copying)
    hog = world.submit(CIRCLE, 1500, {"strategy": "ngram", "fixed_window": fixed, "max_in_flight": 4})
    while len(world.tokens[hog]) < 100:
        world.step()
    other = world.submit([1, 2] * 100, 1)
    while not world.tokens[other]:
        world.step()
    assert len(world.tokens[hog]) < 800


def test_a_tree_covers_what_no_chain_can():
    cheap = {"link": 0.1, "per_row": 0.0001}
    world, tree = alone(forking, "ngram", 400, **cheap)
    _, chain = alone(forking, {"strategy": "ngram", "fixed_window": True}, 400, **cheap)
    assert tree.trips < 0.6 * chain.trips
    assert any(window.move_sources for window in world.windows)
    assert any(segment.follows and segment.ancestor_slots for window in world.windows for segment in window.segments)


def test_stale_rows_are_skipped_down_a_long_pipeline():
    world, _ = alone(repetitive, {"strategy": "ngram", "fixed_window": True, "window": 8}, stages=4)
    assert world.stats.stale_rows > world.stats.skipped_rows > world.stats.stale_rows / 4
    assert list(world.tokens.values()) == [plain(repetitive, CIRCLE, 200)]


def test_the_width_follows_the_link_within_a_few_trips():
    world = Simulator(Circle(0.5), link=0, per_row=0.006)
    world.submit(CIRCLE, 900, {"strategy": "ngram", "max_in_flight": 1})

    def width_after(trips):
        end = len(world.windows) + trips + 8
        while len(world.windows) < end:
            world.step()
        return sum(window.rows for window in world.windows[-8:]) / 8

    fast = width_after(60)
    world.set_link(Link(400))
    slow = width_after(3)
    world.set_link(Link(400, mbps=0.2))
    assert max(fast, width_after(12)) < 2.5 < 4 < slow


def test_the_link_is_followed_while_the_pipeline_is_never_idle():
    world = Simulator(copying, link=0.1)
    world.submit(CIRCLE, 3000, {"strategy": "ngram", "window": 4, "fixed_window": True, "max_in_flight": 3})
    for rtt in 600, 50:
        world.set_link(Link(rtt))
        for _ in range(40):
            world.step()
        assert world.scheduler.costs.link == pytest.approx(rtt / 1000, rel=0.15)


@pytest.mark.parametrize(("link", "most"), [(0.002, 1), (0.2, 2)])
def test_requests_that_start_apart_come_to_share_a_window_only_where_that_pays(link, most):
    world = Simulator(novel, link=link, shared=True)
    for number in range(2):
        world.submit([number], 100)
        world.step()
    for _ in range(40):
        world.step()
    world.most_in_flight = 0
    assert world.run().most_in_flight == most


def test_a_tenant_copies_its_own_earlier_reply_and_no_one_elses():
    world, trips = Simulator(novel), []
    for tenant in "a", "b", "a":
        request = world.submit([1], 100, "ngram", tenant=tenant)
        trips.append(world.run().last[request].trips)
    assert trips[0] == trips[1] == 99 > 5 * trips[2]
    assert {source for source, _ in world.stats.accepted} == {"history"}


def test_a_prediction_is_followed_from_its_start_and_found_again_after_a_change():
    world, right = Simulator(novel), plain(novel, CIRCLE, 100)
    request = world.submit(CIRCLE, 100, "ngram", prediction=[*right[:40], 7, 7, *right[45:]])
    assert world.run().tokens[request] == right
    assert world.last[request].trips < 20


def test_a_slow_stages_wide_windows_hold_up_neither_decoding_nor_the_next_stage():
    def widest(seconds, busiest, unsent, is_shared=False):
        knots = [seconds * (1 + 2**knot / 256) for knot in range(KNOTS)]  # Mostly the reading of every expert.
        return widest_prompt(CostModel(knots, 64, busiest=busiest), 1024, 0, unsent=unsent, is_shared=is_shared)

    assert (widest(1, 1, 1024), widest(1, 1, 9000, is_shared=True)) == (1024, 64)
    assert [widest(1, 0.5, unsent) for unsent in (9000, 1500, 300)] == [1024, 512, 256]
    assert (widest(0.01, 0.5, 1500), widest(0.01, 0.5, 1500, is_shared=True)) == (1024, 256)
