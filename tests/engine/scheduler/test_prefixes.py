"""The prefix cache, in virtual time. test_scheduler.py's random mixes share prefixes too."""

from unittest import mock

import pytest

from tests.engine.scheduler.virtual import Watched as Simulator
from tests.engine.scheduler.virtual import forking, novel, plain, repetitive

TEXT = [n * n % 23 for n in range(400)]


def cached(world, prompt, count=1, speculation="off", model=novel, **fields):
    request = world.submit(prompt, count, speculation, **fields)
    assert world.run().tokens[request] == plain(model, prompt, count)
    return world.last[request].cached


@pytest.mark.parametrize("strategy", ["off", "ngram", "mtp-ngram", "draft"])
def test_a_follow_up_skips_the_prompt_and_the_reply_before_it(strategy):
    world, prompt = Simulator(forking, link=0.1, per_row=0.0001), TEXT[:40]
    assert cached(world, prompt, 90, strategy, forking) == 0
    for _ in range(2):
        prompt = [*prompt, *plain(forking, prompt, 90), 1, 2, 3]
        assert cached(world, prompt, 90, strategy, forking) > len(prompt) - 40


def test_the_last_token_is_always_computed_and_tenants_share_nothing():
    world = Simulator(novel)
    assert [cached(world, TEXT[:64], tenant=tenant) for tenant in "aba"] == [0, 0, 48]


def test_the_least_recently_used_goes_first_and_from_its_end():
    world, prompts = Simulator(novel, pages=12), [[n, *TEXT[:64]] for n in range(3)]
    assert [cached(world, prompts[n]) for n in (0, 1, 0, 2, 0, 1)] == [0, 0, 64, 0, 64, 48]


def test_a_cancelled_prefill_stays():
    world = Simulator(novel)
    request = world.submit(TEXT, 1)
    for _ in range(3):
        world.step()
    world.scheduler.cancel(request)
    assert cached(world, TEXT) == 64 * len(world.windows[:3]) == 192


def test_requests_that_arrive_together_compute_their_prefix_once():
    world = Simulator(novel)
    requests = [world.submit([*TEXT, n], 1) for n in range(4)]
    assert sum(window.rows for window in world.run().windows) < 1.1 * len(TEXT)
    assert [world.tokens[request] for request in requests] == [plain(novel, [*TEXT, n], 1) for n in range(4)]


def test_a_long_prompt_holds_back_neither_a_short_one_nor_its_decoding():
    world = Simulator(novel, pages=400)
    long, short = world.submit(TEXT * 10, 1), world.submit([7] * 70, 5)
    while len(world.tokens[short]) < 5:
        world.step()
    assert not world.tokens[long]


def test_the_draft_model_does_not_read_a_cached_prefix_again():
    world, rows = Simulator(novel), []
    cached(world, TEXT, 300, "draft")
    run = world._drafting._run
    world._drafting._run = lambda window: rows.append(window.segments[0].positions[0]) or run(window)
    cached(world, [*TEXT, 5], 50, "draft")
    assert min(rows) == len(TEXT)


def streamed_positions(world):
    return [
        position for window in world.windows for own in window.segments for position in own.positions[: own.streamed]
    ]


@pytest.mark.parametrize("speculation", ["off", "ngram"])
def test_only_a_long_prompts_own_rows_are_streamed_and_they_fill_windows_beside_a_reply(speculation):
    world = Simulator(repetitive, rows=1024, pages=400, decode_rows=256)
    world.scheduler.start_over(lanes=4, pages=400, prompt_rows=1024, streamed_prompt=128)
    world.submit([7] * 23, 300, speculation)
    while len(world.windows) < 3:
        world.step()
    prompt = [position % 19 for position in range(2100)]
    world.submit(prompt, 20, speculation)
    assert streamed_positions(world.run()) == list(range(2096))
    assert sum(window.streams for window in world.windows) == 3

    world.windows.clear()
    world.submit([*prompt, *[5] * 100], 20, speculation)
    assert not streamed_positions(world.run()), "little of it is new"


def test_after_a_lost_stage_each_row_goes_the_way_that_it_went():
    world = Simulator(repetitive, rows=1024, pages=400, decode_rows=256)
    capacity = {"lanes": 4, "pages": 400, "prompt_rows": 1024, "streamed_prompt": 128}
    world.scheduler.start_over(**capacity)
    request = world.submit([position % 19 for position in range(200)], 400)
    while len(world.tokens[request]) < 300:
        world.step()
    with mock.patch.object(world.scheduler, "next_window", return_value=None):
        world.run()
    world.scheduler.interrupt()
    world.scheduler.start_over(**capacity)
    world.windows.clear()
    assert streamed_positions(world.run()) == list(range(192))
