import dataclasses
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

from engine.stage import packed_window as columns
from engine.stage.assignment import Assignment
from engine.stage.hardware import cores
from engine.stage.packed_window import MalformedWindowError, PackedWindow
from engine.stage.packer import Packer
from engine.stage.window_checker import WindowChecker
from engine.window import LaneSettings, Segment, Window, home_slot
from tests.helpers import Stages, chain, random_tokens

TABLE = [5, 2, 9]
SETTINGS = LaneSettings(temperature=0.9, repetition_penalty=1.3, logprobs=True, top_logprobs=3, key=5)


@pytest.fixture(scope="module")
def stages(checkpoint, cache_dir):
    return Stages(checkpoint("glm")[1], cache_dir, [2], mtp=True)


def last_row(stages, tokens):
    """The token, logprob and drafts after `tokens`, computed as one plain chain in a lane of its own."""
    (answer,) = stages.run(chain(tokens, 0, [20, 21, 22], lane=3, settings=SETTINGS, sampled=1, draft_depth=2))
    return answer.tokens[0], answer.logprobs[0], answer.drafts


def test_a_tree_gives_each_row_what_its_own_chain_would(stages):
    context = random_tokens(30)
    stages.run(chain(context, 0, TABLE, settings=SETTINGS))
    paths = [[1], [2], [1, 3], [2, 4], [2, 5], [2, 4, 6]]
    slots = [home_slot(TABLE, 30), 700, home_slot(TABLE, 31), 650, 651, 801]
    tree = Segment(0, [p[-1] for p in paths], [29 + len(p) for p in paths], [-1, -1, 0, 1, 1, 3], slots, sampled=6)
    (answer,) = stages.run(tree)
    for path, token, logprob in zip(paths, answer.tokens, answer.logprobs, strict=True):
        assert (token, logprob) == last_row(stages, context + path)[:2]

    # A later window grows the branch, and a still later one moves it home.
    (answer,) = stages.run(Segment(0, [7], [33], [-1], [802], sampled=1, ancestor_slots=[700, 650, 801], draft_depth=2))
    assert (*answer.tokens, *answer.logprobs, answer.drafts) == last_row(stages, [*context, 2, 4, 6, 7])
    moves = {"move_sources": [700, 650, 801, 802], "move_targets": [home_slot(TABLE, p) for p in range(30, 34)]}
    (answer,) = stages.run(chain([8], 34, TABLE, settings=SETTINGS, draft_depth=2), **moves)
    assert (*answer.tokens, *answer.logprobs, answer.drafts) == last_row(stages, [*context, 2, 4, 6, 7, 8])


def test_skipping_stale_rows_changes_no_other_row_and_drops_nothing_else(stages):
    context = random_tokens(14)
    stages.run(chain(context, 0, TABLE, settings=SETTINGS))
    tree = Segment(
        0, [1, 2, 3, 4], [14, 14, 15, 15], [-1, -1, 0, 1], [home_slot(TABLE, 14), 700, home_slot(TABLE, 15), 701], 4
    )
    (answer,) = stages.run(tree, cancelled=[home_slot(TABLE, 14), home_slot(TABLE, 15)])
    assert (answer.pruned, answer.slots) == (True, [700, 701])
    assert (answer.tokens[1], answer.logprobs[1]) == last_row(stages, [*context, 2, 4])[:2]

    # A window that loses every row still brings its moves and its pages.
    (answer,) = stages.run(
        chain([9], 15, [5, 30], settings=SETTINGS),
        cancelled=[home_slot(TABLE, 15)],
        move_sources=[700, 701],
        move_targets=[home_slot(TABLE, p) for p in (14, 15)],
    )
    assert (answer.pruned, answer.tokens) == (True, [])
    (answer,) = stages.run(Segment.chain(0, [6], 16, [5, 30], sampled=1))
    assert (*answer.tokens, *answer.logprobs) == last_row(stages, [*context, 2, 4, 6])[:2]


def test_drafts_follow_the_accepted_path_through_a_tree_and_across_a_move(stages):
    context = random_tokens(20)
    for _ in range(4):
        context.append(last_row(stages, context)[0])
    right = context[20:]
    wrong = (right[0] + 1) % 256
    stages.run(chain(context[:19], 0, TABLE, settings=SETTINGS, sampled=0))
    # The home slots have a wrong line, whose second token is the one that the model chooses after its first.
    tokens = [context[19], wrong, last_row(stages, [*context[:20], wrong])[0], *right[:2]]
    slots = [*(home_slot(TABLE, p) for p in (19, 20, 21)), 700, 701]
    (answer,) = stages.run(Segment(0, tokens, [19, 20, 21, 20, 21], [-1, 0, 1, 0, 3], slots, sampled=5, draft_depth=2))
    assert answer.drafts == last_row(stages, context[:22])[2]
    moves = {"move_sources": [700, 701], "move_targets": slots[1:3]}
    (answer,) = stages.run(Segment.chain(0, right[2:], 22, TABLE, sampled=2, draft_depth=2, follows=True), **moves)
    assert answer.drafts == last_row(stages, context)[2]


def test_changes_that_do_not_fit_in_a_step_go_ahead_of_it(stages):
    tokens = random_tokens(41)
    expected = last_row(stages, tokens)
    stages.run(chain(tokens[:40], 0, TABLE, settings=SETTINGS))
    table = list(range(40, 56))
    # Through a third place, so that the moves are more than one update holds, and their order matters.
    sources, between, targets = ([home_slot(own, p) for p in range(40)] for own in (TABLE, [30, 31, 32], table))
    segment = Segment.chain(0, tokens[40:], 40, table, sampled=1, pages=table, draft_depth=2)
    (answer,) = stages.run(segment, move_sources=sources + between, move_targets=between + targets)
    assert (*answer.tokens, *answer.logprobs, answer.drafts) == expected


def test_a_new_page_and_drafts_cost_no_dispatch_and_other_lanes_keep_their_biases(stages, monkeypatch):
    def biased(lane, token):
        return chain([1] * 16, 0, [lane], lane, LaneSettings(bias_tokens=[token], bias_values=[100]), sampled=1)

    assert [answer.tokens for answer in stages.run(biased(0, 7), biased(1, 8))] == [[7], [8]]
    assert stages.run(biased(1, 9))[0].tokens == [9]
    for stage in stages.stages:
        monkeypatch.setattr(stage, "_compiled", stage._compiled._replace(updater=None))
    (answer,) = stages.run(Segment.chain(0, [7], 16, [0, 12], sampled=1, first_page=1, pages=[12], draft_depth=2))
    assert (answer.tokens, answer.drafts) == ([7], [7, 7])
    assert np.asarray(stages.stages[0].cache["block tables"])[0, :2].tolist() == [0, 12]


def test_sequences_that_share_a_window_do_not_affect_each_other(stages):
    segments = [
        chain(random_tokens(n, n), 0, [10 * lane, 10 * lane + 1], lane, SETTINGS) for lane, n in enumerate((1, 30, 9))
    ]
    assert list(stages.run(*segments)) == [stages.run(segment)[0] for segment in segments]


def test_states_are_the_trunks(checkpoint, stages):
    tokens = random_tokens(12)
    (answer,) = stages.run(chain(tokens, 0, TABLE, sampled=0, wants_states=True))
    expected = checkpoint("glm")[0].model(torch.tensor([tokens])).last_hidden_state.detach().ravel()
    np.testing.assert_allclose(np.frombuffer(answer.states, ml_dtypes.bfloat16).astype(np.float32), expected, atol=0.03)


@pytest.mark.parametrize(
    "fault",
    [
        {"lane": 4},
        {"tokens": [300, 1]},
        {"tokens": [1]},
        {"positions": [255, 256]},
        {"positions": [0, 2]},
        {"parents": [1, 0]},
        {"slots": [1024, 0]},
        {"ancestor_slots": [1]},
        {"parents": [-2, 0]},
        {"ancestor_slots": [1] * 31, "positions": [99, 100]},
        {"pages": [64]},
        {"first_page": 15},
        {"sampled": 3},
        {"draft_depth": 16},
        {"settings": LaneSettings(bias_tokens=[300], bias_values=[1])},
        {"settings": LaneSettings(top_k=2**31)},
    ],
)
def test_a_malformed_window_never_reaches_a_kernel(stages, fault):
    with pytest.raises(MalformedWindowError):
        stages.run(dataclasses.replace(chain([1, 2], 0, TABLE), **fault))


@pytest.mark.parametrize(
    ("section", "word", "value", "words"),
    [
        ("rows", (0, columns.TOKEN), -1, "vocabulary"),
        ("rows", (0, columns.POSITION), 256, "context"),
        ("rows", (0, columns.LANE), 4, "no such lane"),
        ("rows", (0, columns.SLOT), 1024, "slot"),
        ("rows", (0, columns.PARENT_SLOT), 1024, "slot"),
        ("rows", (0, columns.PARENT_DISTANCE), 1, "before its parent"),
        ("rows", (1, columns.POSITION), 2, "follow its parent"),
        ("rows", (1, columns.BRANCH_LENGTH), 2, "too long"),
        ("rows", (3, columns.LANE), 0, "twice"),
        ("rows", (0, columns.DRAFT_DEPTH), 16, "drafts"),
        ("rows", (0, columns.DRAFT_WIDTH), 9, "drafts"),
        ("ancestors", 1, 1024, "slot"),
        ("moves", 1, 1024, "move"),
        ("page_writes", 0, 64, "too long"),
        ("page_writes", 1, 64, "page is outside"),
        ("settings", 0, 4, "no such lane"),
        ("settings", 1, -1, "out of range"),
        ("biases", 0, 300, "bias"),
    ],
)
def test_a_worker_checks_what_stage_0_has_packed(section, word, value, words):
    assignment = Assignment(range(1), "float32", pages=64, lanes=4, max_context=256)
    biased = LaneSettings(bias_tokens=[1], bias_values=[1])
    branched = Segment(0, [1, 2], [0, 1], [-1, 0], [0, 700], sampled=2, pages=[0], settings=biased)
    window = Window(1, [branched, chain([1], 0, [1], lane=1), chain([1], 0, [2], lane=2)], [5], [6])
    sections = Packer(assignment, 300).pack(window).packed.sections
    table = np.frombuffer(getattr(sections, section), np.int32).copy()
    table.reshape((-1, columns.ROW_COLUMNS) if section == "rows" else -1)[word] = value
    spoiled = PackedWindow(sections._replace(**{section: table.tobytes()}).joined(1, top_logprobs=0))
    with pytest.raises(MalformedWindowError, match=words):
        WindowChecker(assignment, 300).check(spoiled)


def test_an_accelerators_window_samples_more_rows_than_a_cpus(checkpoint, cache_dir):
    tokens = random_tokens(100)
    wide = Stages(checkpoint("llama")[1], cache_dir, buckets=(), rows=256, decode_rows=256)
    np.testing.assert_array_equal(wide.top(tokens, [100]), wide.top(tokens, [64, 36]))
    narrow = Packer(dataclasses.replace(wide.stages[0].assignment, decode_rows=64), 300)
    with pytest.raises(MalformedWindowError, match="too many rows are sampled"):
        narrow.pack(Window(1, [chain(tokens, 0, range(7))]))


def test_one_lane_drafts_as_it_does_among_others(checkpoint, cache_dir):
    """A CPU's step has a narrower drafter for a lane that is alone."""
    stages = Stages(checkpoint("glm")[1], cache_dir, mtp=True, buckets=(1, 8))
    segments = [chain(random_tokens(3, lane), 0, [lane], lane, SETTINGS, sampled=1, draft_depth=3) for lane in (2, 1)]
    together = stages.run(*segments)
    assert [len(answer.drafts) for answer in together] == [3, 3]
    assert together == [stages.run(segment)[0] for segment in segments]


def test_stages_on_one_machine_take_turns(tmp_path):
    inside, most = [], []

    def work():
        turns = cores.Turns(tmp_path)
        for _ in range(50):
            with turns.turn():
                inside.append(None)
                threading.Event().wait(0.0005)
                most.append(len(inside))
                inside.pop()

    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert most == [1] * 150


def test_a_suspended_stage_does_not_stop_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr(cores, "TURN_TIMEOUT", 0.05)
    stuck, other, done = cores.Turns(tmp_path), cores.Turns(tmp_path), []
    with stuck.turn():
        for step in range(3):
            with other.turn():
                done.append(step)
    assert done == [0, 1, 2]
