"""Qwen3.5 and GLM-5.3-Flash equal transformers, and a row has the same bits however it comes."""

import functools
import json
import math

import numpy as np
import pytest
import torch
import transformers

from bench.fixtures.released import RECURRENT, fields_of
from engine.config.settings import Settings
from engine.planner.partition import Planner
from engine.stage.hardware.capabilities import Capabilities
from engine.stage.packed_window import MalformedWindowError
from engine.window import NO_RECORD, NO_ROW, Segment, TapeEntry, home_slot
from models.cache import DeltaShape
from models.checkpoint.assumed import Assumed
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.loader import tensors_of
from models.errors import ModelError
from models.families import parse_config
from models.kernels import recurrent_cases
from models.kernels.checks import disagreement
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.setup import native_library
from models.limits import FIRST_TEMPORARY, NO_PLACE
from models.quant.formats import BF16
from models.trunk import Trunk
from tests import tiny
from tests.helpers import Stages, assert_matches, chain, random_tokens
from tests.judges import assert_tree_matches
from tests.recurrent_mtp import MtpJudge
from tests.scoring_judges import ZLabDFlash2
from transport.emulator import Link

CHUNKS = (64, 1, 7, 20, 58)
TOKENS = random_tokens(sum(CHUNKS))
TABLE = [9, 3, 7, 1, 5, 2, 8]
FIRST, SECOND = FIRST_TEMPORARY, FIRST_TEMPORARY - 1


@pytest.fixture(scope="module")
def split(checkpoint, cache_dir):
    """Its first stage has only recurrent layers, and its second only one that attends."""
    return functools.cache(lambda family: Stages(checkpoint(family)[1], cache_dir, [2, 3], mtp=True))


@pytest.mark.parametrize(("family", "cuts"), [("qwen3.5", [1]), ("qwen3.5-moe", []), ("glm-5-next", [1])])
def test_the_reference_matches_transformers(checkpoint, cache_dir, family, cuts):
    model, folder = checkpoint(family)
    assert_matches(model, TOKENS, *Stages(folder, cache_dir, cuts, tuned=False).top(TOKENS, CHUNKS), 2e-4)


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_the_cpu_matches_transformers_and_no_cut_or_window_changes_a_bit(checkpoint, cache_dir, split, family):
    model, folder = checkpoint(family)
    whole = Stages(folder, cache_dir, buckets=(1,)).top(TOKENS, [1] * len(TOKENS))
    assert_matches(model, TOKENS, *whole, 2e-4)
    np.testing.assert_array_equal(split(family).top(TOKENS, CHUNKS), whole)


@pytest.mark.parametrize("family", ["qwen3.5-moe", "glm-5-next"])
def test_a_row_has_the_same_bits_in_a_tree_after_a_replay_and_after_a_fold(checkpoint, cache_dir, family):
    """In bfloat16, where records are rounded. The tree crosses the edge of a page, and of a group of index keys."""
    stages = Stages(checkpoint(family)[1], cache_dir, dtype="bfloat16")

    def read_context():
        stages.run(chain(TOKENS[:60], 0, TABLE))
        stages.run(chain(TOKENS[60:94], 60, TABLE))

    paths = [[1], [2], [1, 3], [2, 4], [2, 5], [2, 4, 6], [2, 4, 6, 7], [2, 4, 6, 7, 8]]
    alone = []
    for path in paths:
        read_context()
        alone += stages.run(chain(path, 94, TABLE))[0].logprobs[-1:]

    read_context()
    slots = [home_slot(TABLE, 94), 700, home_slot(TABLE, 95), 650, 651, 801]
    tape = [(0, 0, 0, FIRST), (2, 2, FIRST, NO_PLACE), (1, 1, 0, FIRST), (3, 3, FIRST, SECOND)]
    tape += [(5, 5, SECOND, NO_PLACE), (4, 4, FIRST, NO_PLACE)]
    tokens, positions = [path[-1] for path in paths[:6]], [93 + len(path) for path in paths[:6]]
    (tree,) = stages.run(Segment(0, tokens, positions, [-1, -1, 0, 1, 1, 3], slots, sampled=6, tape=tape))
    replay = [(NO_ROW, 1, 0, FIRST), (NO_ROW, 3, FIRST, FIRST), (NO_ROW, 5, FIRST, FIRST), (0, 6, FIRST, NO_PLACE)]
    (behind,) = stages.run(Segment(0, [7], [97], [-1], [802], 1, ancestor_slots=[700, 650, 801], tape=replay))

    # The row that goes with the first folds is cancelled, and they go ahead without it.
    folds = [TapeEntry(NO_ROW, record, 0, 0) for record in (1, 3, 5, 6)]
    moves = {"move_sources": [700, 650, 801, 802], "move_targets": [home_slot(TABLE, 94 + n) for n in range(4)]}
    wrong = chain([9], 98, TABLE, tape=[*folds[:3], (NO_ROW, 6, 0, FIRST), (0, 7, FIRST, NO_PLACE)])
    stages.run(wrong, cancelled=wrong.slots, **moves)
    stages.run(folds=folds[3:])
    (after,) = stages.run(chain([8], 98, TABLE))
    assert [*tree.logprobs, *behind.logprobs, *after.logprobs] == alone


@pytest.mark.parametrize(
    ("tape", "fault"),
    [
        ([(0, NO_RECORD, 0, 6)], "a state is outside"),
        ([(0, NO_RECORD, -12, 0)], "a state is outside"),
        ([(0, 256, 0, 0)], "a record is outside"),
        ([(1, NO_RECORD, 0, 0)], "does not match its rows"),
        ([(NO_ROW, 0, 0, 0)], "does not match its rows"),
        ([(0, 0, 0, 0), (NO_ROW, NO_RECORD, 0, 0)], "has no inputs"),
        ([(0, 0, 0, 0), *[(NO_ROW, 0, 0, 0)] * 257], "too long"),
    ],
)
def test_a_malformed_tape_is_refused(split, tape, fault):
    with pytest.raises(MalformedWindowError, match=fault):
        split("qwen3.5").run(chain([1], 0, TABLE, tape=tape))


@pytest.mark.parametrize(
    "case",
    [
        recurrent_cases.delta_case(DeltaShape(4, 2, 128, 128, taps=4, by_channel=False, tiled=True)),
        recurrent_cases.delta_case(DeltaShape(2, 2, 128, 128, taps=2, by_channel=True)),
        recurrent_cases.streams_case(2),
    ],
)
def test_the_cpu_kernels_equal_the_reference_at_other_sizes(cache_dir, case):
    assert disagreement(case, CpuKernels(native_library(cache_dir), "float32")) < 1e-5


@pytest.mark.parametrize("family", tiny.RECURRENT)
def test_the_mtp_layer_drafts_as_its_judge_does(checkpoint, split, family):
    model, stages, tokens = checkpoint(family)[0], split(family), TOKENS[:78]
    stages.run(chain(tokens[:50], 0, TABLE, sampled=0))
    (answer,) = stages.run(chain(tokens[50:], 50, TABLE, sampled=1, draft_depth=5))
    logits = MtpJudge(model).chain(model, [*tokens, *answer.tokens], answer.drafts)
    assert answer.drafts == logits.argmax(-1).tolist()
    assert len(answer.drafts) == 5
    np.testing.assert_allclose(answer.draft_confidences, logits.softmax(-1).max(-1).values, rtol=3e-4)


def test_a_dflash_2_head_reads_the_mean_of_the_streams(checkpoint, cache_dir, tmp_path):
    model, folder = checkpoint("glm-5-next")
    judge = ZLabDFlash2.write(model, tmp_path)
    stages = Stages(folder, cache_dir, [2], draft_head=tmp_path)
    (answer,) = stages.run(chain(TOKENS[:40], 0, TABLE, sampled=1, draft_depth=3, draft_width=2))
    assert_tree_matches(judge, [*TOKENS[:40], *answer.tokens], answer)


@pytest.mark.parametrize("model", RECURRENT)
def test_a_released_model_has_transformers_weights_in_each_layer(model):
    fields = fields_of(model, num_hidden_layers=4)
    config = parse_config(fields, model)
    kind = fields.pop("model_type") + "_text"
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **fields)).state_dict()
    ours = tensors_of(lambda weights: Trunk(weights, config, range(4)), Assumed(BF16))
    for layer in range(4):
        expected = sum(x.numel() for name, x in theirs.items() if name.startswith(f"layers.{layer}."))
        assert sum(math.prod(shape) for name, shape in ours.items() if f".layers.{layer}." in name) == expected


def plan_of(tmp_path, model, stages, links=()):
    (tmp_path / "config.json").write_text(json.dumps(fields_of(model)))
    return Planner(Checkpoint(str(tmp_path), tmp_path), Settings(model=model, quantize="int4"), None).plan(
        stages, (), links
    )


def test_glm_5_3_flash_plans_at_full_size_with_its_states_and_its_wide_rows(tmp_path):
    plan = plan_of(tmp_path, "glm-5.3-flash", [Capabilities("cpu", 128 << 30, 2e11)] * 2, [Link(20, mbps=40)] * 2)
    assert sum(load.size.download for load in plan.loads) == pytest.approx(2 * 313e9, rel=0.005)
    assert sum(load.state for load in plan.loads) == 34 * 64 * (128 * 128 + 3 * 384) * 4
    assert plan.estimate.row_bytes > 16384 * 10 / 8
    assert plan.assignments[0].lanes == 16


def test_a_card_with_no_room_for_every_lanes_states_runs_fewer_requests(tmp_path):
    plan = plan_of(tmp_path, "qwen3.6-35b", [Capabilities("gpu", 24 << 30, 1e12)])
    (own,), (load,) = plan.assignments, plan.loads
    assert 2 <= own.lanes == own.states // 3 < 16
    assert (own.states - 6) * load.state + own.pages * 16 * load.slot <= load.spare
    assert f"for {own.lanes} requests at once" in plan.lines()[0]


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("qwen3.6-35b", {"linear_key_head_dim": 256}, "linear_key_head_dim"),
        ("qwen3.6-35b", {"linear_num_key_heads": 5}, "not a multiple"),
        ("qwen3.6-35b", {"layer_types": ["linear_attention"]}, "must list the 40 layers"),
        ("qwen3.6-35b", {"attn_output_gate": False}, "attn_output_gate"),
        ("glm-5.3-flash", {"qk_rope_head_dim": 64}, "qk_rope_head_dim"),
        ("glm-5.3-flash", {"index_topk": 2046}, "not a multiple"),
        ("glm-5.3-flash", {"indexer_types": ["shared"] * 45}, "shares a selection"),
        ("glm-5.3-flash", {"linear_attn_config": {"safe_gate": False}}, "safe_gate"),
        ("glm-5.3-flash", {"index_kpool_always_select_tail": False}, "select_tail"),
    ],
)
def test_other_maths_is_refused(model, changes, message):
    with pytest.raises(ModelError, match=message):
        parse_config(fields_of(model) | changes, model)
