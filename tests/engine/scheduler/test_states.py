"""Recurrent layers in the scheduler, against stages whose every state and record shows in the text."""

import random

import pytest

from engine.scheduler.kv.allocation import DRAFT_MODEL, TARGET, StateSizes
from engine.scheduler.kv.states import MAX_REPLAY
from engine.scheduler.kv.tapes import draft_entries
from engine.scheduler.tree import Node
from engine.window import NO_ROW
from models.limits import FIRST_TEMPORARY, NO_PLACE, TEMPORARIES
from tests.engine.scheduler.virtual import Watched, copying, forking, plain, repetitive

STRATEGIES = "off", "ngram", "mtp", "mtp-ngram", "draft"
CIRCLE = [*range(23), 0, 1, 2]


def world_of(model, **fields):
    world = Watched(model, **{"link": 0.1, "stages": 3, "states": 8, "page_seconds": 0.001} | fields)
    world.checks_invariants = True
    return world


def text(seed, length):
    return random.Random(seed).choices(range(23), k=length)


def restart(world, pages=200):
    scheduler = world.scheduler
    scheduler.interrupt()
    sizes = [(own.pool.count, own.records) for own in scheduler.kv.states.values()]
    scheduler.start_over(
        lanes=4, pages=pages, prompt_rows=64, has_page=world.has_page, recurrent=[StateSizes(*own) for own in sizes]
    )


def read_again(world, prompt, known):
    """How many of the prompt's first `known` tokens get a row."""
    request = world.submit(prompt, 5)
    world.run()
    assert world.tokens[request] == plain(world.model, prompt, 5)
    return known - world.last[request].cached


def test_a_tree_a_reject_and_a_fold():
    """The trace of the architecture page."""
    root = Node(0, 8, None, None)
    a, b = Node(1, 9, root, None), Node(2, 9, root, None)
    after_a, after_b = Node(3, 10, a, None), Node(3, 10, b, None)
    records = {a: 0, after_a: 1, b: 2, after_b: 3}
    assert sorted(draft_entries([a, after_a, b, after_b], 1, records, state=5)) == [
        (1, 0, 5, FIRST_TEMPORARY),
        (2, 1, FIRST_TEMPORARY, NO_PLACE),
        (3, 2, 5, FIRST_TEMPORARY),
        (4, 3, FIRST_TEMPORARY, NO_PLACE),
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_tape_gives_each_row_its_own_path_and_replays_no_record_twice(seed):
    choose = random.Random(seed)
    nodes = [Node(0, 0, None, None)]
    for number in range(1, 768):
        parent = nodes[(number - 1) // 2] if seed == 0 else choose.choice(nodes[-choose.choice([1, 3, 999]) :])
        nodes.append(Node(number, parent.position + 1, parent, None))
    records = {node: node.token for node in nodes}
    new = nodes[choose.randint(1, 700) :]
    entries = draft_entries(new, 0, records, state=0)
    places = {0: nodes[0]}
    for entry in entries:
        assert nodes[entry.record].parent is places[entry.source]
        assert entry.row == NO_ROW or new[entry.row] is nodes[entry.record]
        assert FIRST_TEMPORARY - TEMPORARIES < entry.target < 0
        places[entry.target] = nodes[entry.record]
    assert len({entry.record for entry in entries}) == len(entries)
    assert sum(entry.row != NO_ROW for entry in entries) == len(new)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_reject_adds_no_message(strategy):
    """The same reply takes the same windows, and as many trips, as with no recurrent layer."""
    sent = []
    for states in 0, 8:
        world = world_of(repetitive, states=states, page_seconds=None)
        world.scheduler.costs.per_replay = 0.0
        request = world.submit(CIRCLE, 300, {"strategy": strategy, "window": 6, "fixed_window": True})
        world.run()
        assert world.tokens[request] == plain(repetitive, CIRCLE, 300)
        assert world.stats.early_rejects > 10
        assert all(window.rows for window in world.windows[:-1]), "only the end of a reply may have a window of folds"
        sent.append([window.rows for window in world.windows if window.rows])
    assert sent[0] == sent[1]


def test_several_trees_stay_in_flight_and_a_replay_is_bounded():
    world = world_of(forking, link=0.3, skill=0.5)
    request = world.submit(CIRCLE, 200, "mtp-ngram")
    assert world.run().tokens[request] == plain(forking, CIRCLE, 200)
    assert world.most_in_flight > 1
    assert any(
        FIRST_TEMPORARY - 1 in entry for window in world.windows for own in window.segments for entry in own.tape
    )

    world = world_of(copying, link=1.0)
    world.submit(CIRCLE, 900, {"strategy": "ngram", "window": 63, "fixed_window": True, "max_in_flight": 8})
    tapes = [own.tape for window in world.run().windows for own in window.segments]
    replays = [sum(entry.row == NO_ROW and entry.target < 0 for entry in tape) for tape in tapes]
    assert MAX_REPLAY // 2 < max(replays) < MAX_REPLAY


def test_costly_replays_keep_fewer_windows_in_flight():
    def following_windows(per_replay):
        world = world_of(repetitive)
        world.scheduler.costs.per_replay = per_replay
        world.submit(CIRCLE * 3, 300, "ngram")
        return sum(own.follows for window in world.run().windows for own in window.segments)

    assert following_windows(0.05) < following_windows(0.0) / 2


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_a_follow_up_reads_few_tokens_again(seed, restarts):
    """It parts from the last turn near the end of the reply, or near the end of the prompt."""
    choose = random.Random(seed)
    model = choose.choice([copying, repetitive, forking])
    world = world_of(model, states=choose.choice([8, 30]))
    world.model = model
    prompt = text(seed, choose.randint(20, 600))
    request = world.submit(prompt, choose.randint(1, 500), STRATEGIES[seed % 5])
    whole = prompt + world.run().tokens[request]
    for earlier in whole, prompt:
        if restarts:
            restart(world)
        known = len(earlier) - choose.randint(1, 16)
        assert read_again(world, [*earlier[:known], 99, *text(0, 100)], known) < 48


def test_a_shared_system_text_is_read_twice_and_then_no_more():
    world = world_of(repetitive)
    world.model = repetitive
    system = text(0, 500)
    assert [read_again(world, system + text(task, 300), 500) for task in (1, 2, 3)] == [500, 500, 500 % 32]


def test_a_state_that_one_stage_has_lost_gives_way_to_an_earlier_one():
    world = world_of(repetitive)
    world.model = repetitive
    prompt = text(0, 300)
    request = world.submit(prompt, 200)
    whole = prompt + world.run().tokens[request]
    restart(world)
    del world.last_stage.disk[[key for key, saved in world.last_stage.disk.items() if isinstance(saved, int)][-1]]
    assert read_again(world, whole, 500) == 500 - 256


def test_a_pre_empted_request_goes_on_from_its_newest_state():
    world = world_of(repetitive, page_seconds=None)
    request = world.submit(CIRCLE, 400, "mtp")
    while len(world.tokens[request]) < 300:
        world.step()
    world.scheduler.set_paused(request, True)
    world.run().windows.clear()
    world.scheduler.set_paused(request, False)
    assert world.run().tokens[request] == plain(repetitive, CIRCLE, 400)
    assert world.windows[0].segments[0].positions[0] >= 288


def test_a_request_holds_one_state_however_many_drafts_are_in_flight():
    world = world_of(copying, link=0.5)
    world.submit(CIRCLE, 600, "ngram")
    states = world.scheduler.kv.states[TARGET]
    most_records = 0
    while world.step():
        assert states.pool.count - states.pool.free <= 1
        most_records = max(most_records, states.records - len(states.free_records))
    assert most_records > 64


def test_a_recurrent_draft_model_resumes_too():
    world = world_of(repetitive, states=16)
    prompt = text(0, 400)
    request = world.submit(prompt, 100, "draft")
    whole = prompt + world.run().tokens[request]
    world.submit([*whole, 1, 2, 3], 50, "draft")
    world.step()
    assert world.scheduler.queues.running[0].kv.cursors[DRAFT_MODEL].sent > 400


@pytest.mark.parametrize("seed", range(8))
def test_a_follow_up_goes_on_from_a_stop_string_that_the_reply_ran_past(seed):
    world = world_of(copying, link=0.05, states=20, pages=400)
    world.model = copying
    for other in range(25):  # They fill the pool.
        world.submit(text(100 + other, 60), 1)
    prompt, stop = text(seed, 200) + CIRCLE * 2, random.Random(seed).randint(300, 600)
    request = world.run().submit(prompt, stop + (40 if seed % 2 else 999), "ngram")
    while len(world.tokens[request]) < stop + 40:
        world.step()
    world.scheduler.cancel(request)
    world.scheduler.note_read(request, stop)
    known = prompt + world.run().tokens[request][:stop]
    restart(world, pages=400)
    assert read_again(world, [*known, 99], len(known)) < 48


@pytest.mark.parametrize("turn", range(12, 29, 4))
def test_a_state_is_saved_for_a_prompt_that_resumed_at_it(turn):
    world = world_of(repetitive)
    world.model = repetitive
    request = world.submit(text(0, 100), 130)
    prompt = text(0, 100) + world.run().tokens[request] + text(1, turn)
    world.submit(prompt, 40)
    restart(world.run())
    assert read_again(world, [*prompt[:-2], 99], len(prompt) - 2) < 48


@pytest.mark.parametrize("length", [300, 316, 321])
def test_a_prompt_that_is_sent_again_computes_no_row_that_was_streamed(length):
    world = world_of(repetitive)
    world.scheduler.start_over(lanes=4, pages=200, prompt_rows=64, streamed_prompt=128, recurrent=[StateSizes(8, 256)])
    world.submit(text(0, length), 1)
    streamed = sum(own.streamed for window in world.run().windows for own in window.segments)
    again = world.submit(text(0, length), 1)
    assert 0 < streamed <= world.run().last[again].cached
