"""The scheduler's saves and loads, against stages whose every slot shows in the text."""

import random

import pytest

from models.limits import PAGE_SIZE
from tests.engine.scheduler.virtual import Watched, plain, repetitive

LENGTH = 40 * PAGE_SIZE + 5


def prompt_of(seed):
    return random.Random(seed).choices(range(23), k=LENGTH)


def world_that_has_evicted(prompt, speculation="off"):
    world = Watched(repetitive, pages=50, stages=3, page_seconds=0.001)
    world.checks_invariants = True
    for each in prompt, prompt_of("another"):
        world.submit(each, 60, speculation)
        world.run()
    world.windows.clear()
    return world


def rows_below(world, position):
    return sum(each < position for window in world.windows for segment in window.segments for each in segment.positions)


@pytest.mark.parametrize("speculation", ["off", "mtp-ngram", "draft"])
def test_an_evicted_prompt_comes_back_with_no_rows(speculation):
    prompt = prompt_of(0)
    world = world_that_has_evicted(prompt, speculation)
    request = world.submit(prompt, 60, speculation)
    world.run()
    assert world.tokens[request] == plain(repetitive, prompt, 60)
    assert world.last[request].cached == 40 * PAGE_SIZE
    assert world.last[request].cached_on_disk >= 30 * PAGE_SIZE
    assert rows_below(world, LENGTH) == 5


@pytest.mark.parametrize("seed", range(6))
def test_only_the_pages_that_a_stage_has_lost_are_computed(seed):
    prompt = prompt_of(seed)
    world = world_that_has_evicted(prompt)
    lost = random.Random(seed).sample(list(world.last_stage.disk)[10:40], 4)
    for key in lost:
        del world.last_stage.disk[key]
    requests = [world.submit(prompt, 30) for _ in range(1 + seed % 2)]
    world.run()
    assert all(world.tokens[request] == plain(repetitive, prompt, 30) for request in requests)
    assert rows_below(world, 40 * PAGE_SIZE) == 4 * PAGE_SIZE
    assert all(key in world.last_stage.disk for key in lost)


def test_another_tenant_finds_nothing():
    prompt = prompt_of(0)
    world = world_that_has_evicted(prompt)
    request = world.submit(prompt, 1, tenant="another")
    assert world.run().last[request].cached == 0


@pytest.mark.parametrize("seed", range(80))
def test_agents_that_push_each_other_out_keep_their_texts(seed):
    choose = random.Random(seed)
    world = Watched(
        repetitive,
        choose.choice([0, 0.03]),
        lanes=3,
        pages=30,
        stages=choose.randint(1, 3),
        page_seconds=0.02,
        states=choose.choice([6, 12]) if seed >= 40 else 0,
    )
    world.checks_invariants = True
    histories = [choose.choices(range(23), k=choose.randint(40, 200)) for _ in range(3)]
    expected = {}
    for _ in range(12):
        history = choose.choice(histories)
        prompt = history[: choose.choice([400, choose.randint(1, 300)])]
        reply = plain(repetitive, prompt, choose.randint(1, 30))
        request = world.submit(prompt, len(reply), choose.choice(["off", "ngram", "draft", "mtp"]))
        expected[request] = reply
        history[:] = [*prompt, *reply, *choose.choices(range(23), k=20)]
        for _ in range(choose.randrange(40)):
            world.step()
        if choose.random() < 0.2:
            world.scheduler.cancel(request)
            del expected[request]
        for disk in world.last_stage.disk, world.drafter.disk:
            if disk and choose.random() < 0.5:
                del disk[choose.choice(list(disk))]
    world.run()
    assert {request: world.tokens[request] for request in expected} == expected
    assert world.scheduler.kv.pool.free == 30


def test_a_requests_time_is_divided_by_cause():
    world = Watched(repetitive, link=0.1, mbps=20, per_row=0.0001)
    request = world.submit(prompt_of(0), 11)
    spent = world.run().last[request].spent
    assert spent.prompt_link == pytest.approx(LENGTH * 4096 * 8 / 20e6 + 0.1, rel=0.25)
    assert spent.reply_link == pytest.approx(10 * 0.1, rel=0.05)
    assert spent.reply_compute == pytest.approx(10 * 0.0201, rel=0.05)
    assert spent.prompt_link + spent.prompt_compute + spent.reply_link + spent.reply_compute == pytest.approx(
        world.seconds, rel=0.01
    )
