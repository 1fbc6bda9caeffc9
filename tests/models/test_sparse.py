"""GLM-5 and MiniMax-M3 equal transformers at contexts well past their selections."""

import json
import math
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers

from bench import check
from bench.fixtures import random_gguf
from bench.fixtures.released import fields_of
from bench.fixtures.synthetic import config_of
from bench.simulator.hosts import Released
from engine import SettingsError
from engine.cli import pack
from engine.config.settings import Settings
from engine.planner.partition import Planner, check_split
from engine.speculation.probes import measure
from engine.stage.hardware.capabilities import Capabilities
from engine.window import Segment, Window, WindowOutput, home_slot
from models.cache import KvShape, Sparsity
from models.checkpoint.assumed import Assumed
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.gguf import names
from models.checkpoint.loader import tensors_of
from models.errors import ModelError
from models.families import parse_config
from models.fingerprint import fingerprint_of
from models.kernels import cases
from models.kernels.checks import disagreement
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.setup import native_library
from models.kernels.select import layouts_for
from models.quant.formats import BF16
from models.trunk import Trunk
from tests import tiny, writers
from tests.engine.stage.ahead_of_time import programs_of
from tests.helpers import ROOT, Stages, assert_matches, chain, random_tokens
from tests.in_process import run_main
from transport.emulator import Link

CHUNKS = (64, 1, 7, 20, 58)
TOKENS = random_tokens(sum(CHUNKS))


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_the_reference_matches_transformers_when_split(checkpoint, cache_dir, family):
    model, folder = checkpoint(family)
    assert_matches(model, TOKENS, *Stages(folder, cache_dir, [1], tuned=False).top(TOKENS, CHUNKS), 2e-4)


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_the_cpu_matches_transformers_and_no_cut_or_window_changes_a_bit(checkpoint, cache_dir, family):
    model, folder = checkpoint(family)
    whole = Stages(folder, cache_dir, buckets=(1,)).top(TOKENS, [1] * len(TOKENS))
    assert_matches(model, TOKENS, *whole, 2e-4)
    np.testing.assert_array_equal(Stages(folder, cache_dir, [1, 3]).top(TOKENS, CHUNKS), whole)


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_each_row_of_a_tree_selects_as_its_own_chain_would(checkpoint, cache_dir, family):
    """The tree crosses the edge of a page, a block and a step of the indexer."""
    stages = Stages(checkpoint(family)[1], cache_dir, dtype="bfloat16")
    table, context = [9, 3, 7, 1, 5, 2, 8], TOKENS[:94]
    stages.run(chain(context[:60], 0, table))
    stages.run(chain(context[60:], 60, table))
    paths = [[1], [2], [1, 3], [2, 4], [2, 5], [2, 4, 6], [2, 4, 6, 7]]
    slots = [home_slot(table, 94), 700, home_slot(table, 95), 650, 651, 801, 802]
    tokens, positions = [path[-1] for path in paths], [93 + len(path) for path in paths]
    (tree,) = stages.run(Segment(0, tokens, positions, [-1, -1, 0, 1, 1, 3, 5], slots, sampled=7))
    moves = {"move_sources": [700, 650, 801, 802], "move_targets": [home_slot(table, 94 + n) for n in range(4)]}
    (after,) = stages.run(chain([8], 98, table), **moves)
    alone = [stages.run(chain(path, 94, table))[0].logprobs[-1] for path in [*paths, [*paths[-1], 8]]]
    assert [*tree.logprobs, *after.logprobs] == alone


SHAPES = [
    (KvShape(1, 44, 36, "sparse"), Sparsity(heads=19, size=20, top_k=300), 700, 0),
    (KvShape(1, 44, 36, "sparse"), Sparsity(heads=3, size=20, top_k=9), 60, 30),
    (KvShape(2, 20, access="sparse"), Sparsity(heads=2, size=20, top_k=3, block=32, local=2, by_head=True), 200, 0),
    (KvShape(2, 20, access="sparse"), None, 300, 270),
]


@pytest.mark.parametrize(("sizes", "dtype"), list(zip(SHAPES, ["bfloat16", "int8", "int8", "bfloat16"], strict=True)))
def test_the_cpu_kernels_break_ties_as_the_reference_does(cache_dir, sizes, dtype):
    shape, sparsity, context, window = sizes
    case = cases.attention_case(shape, dtype, context, window=window, sparsity=sparsity)
    assert disagreement(case, CpuKernels(native_library(cache_dir), "bfloat16")) < 0.02


@pytest.mark.parametrize(
    ("shape", "sparsity", "dtype", "window"),
    [
        (KvShape(1, 44, 36, "sparse"), Sparsity(heads=19, size=20, top_k=35), "bfloat16", 50),
        (
            KvShape(2, 20, access="sparse"),
            Sparsity(heads=2, size=20, top_k=3, block=16, local=1, by_head=True),
            "int8",
            0,
        ),
    ],
)
def test_the_cuda_kernels_break_ties_as_the_reference_does(cuda, shape, sparsity, dtype, window):
    assert disagreement(cases.attention_case(shape, dtype, 70, group=2, window=window, sparsity=sparsity), cuda) < 0.02


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_the_emulator_matches_transformers_and_has_the_same_bits_when_split(aligned, cache_dir, family):
    """Rounding to bfloat16 sometimes selects another position or expert, which in so small a model moves a row far."""
    tokens, emulated = TOKENS[:70], {"device": "cuda-emulator", "dtype": "bfloat16"}
    ids, logprobs = Stages(aligned(family), cache_dir, buckets=(64,), **emulated).top(tokens, [64, 6])
    expected = np.take_along_axis(tiny.logprobs_of(writers.oracle_of(aligned(family)), tokens), ids, axis=1)
    assert np.median(np.abs(logprobs - expected).max(axis=1)[-20:]) < 0.1
    split = Stages(aligned(family), cache_dir, [1], buckets=(1, 24), **emulated)
    np.testing.assert_array_equal(split.top(tokens, [24, 24, 21, 1]), (ids, logprobs))


def asked_of(config, catalogue):
    return tensors_of(lambda weights: Trunk(weights, config, range(config.num_hidden_layers)), catalogue)


def test_every_tensor_but_the_vision_towers_is_read(checkpoint, cache_dir):
    folder = checkpoint("minimax-3")[1]
    ours = Checkpoint(str(folder), cache_dir)
    stored = writers.tensors_in(folder)
    language = {name.removeprefix("language_model.") for name in stored if name.startswith("language_model.")}
    assert any("vision_tower" in name for name in stored)
    assert asked_of(ours.config, ours.tensors).keys() == language


@pytest.mark.parametrize("model", ["glm-5.3", "minimax-m3.1"])
def test_a_released_model_has_transformers_weights_in_each_layer(model):
    fields = fields_of(model, num_hidden_layers=7)
    config = parse_config(fields, model)
    kind = fields.pop("model_type").replace("m3_vl", "m3_vl_text")
    with torch.device("meta"):
        theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **fields)).state_dict()
    ours = asked_of(config, Assumed(BF16))
    for layer in range(7):
        for part in "self_attn", "":
            prefix = f"layers.{layer}.{part}"
            expected = sum(x.numel() for name, x in theirs.items() if name.startswith(prefix))
            assert sum(math.prod(shape) for name, shape in ours.items() if prefix in name) == expected


@pytest.mark.parametrize(("model", "weights"), [("glm-5.3", 743e9), ("minimax-m3.1", 426e9)])
def test_a_released_model_plans_at_full_size(tmp_path, model, weights):
    (tmp_path / "config.json").write_text(json.dumps(fields_of(model)))
    checkpoint, settings = Checkpoint(str(tmp_path), tmp_path), Settings(model=model, quantize="int4")
    plan = Planner(checkpoint, settings, None).plan([Capabilities("cpu", 200 << 30, 2e11)] * 3)
    assert sum(load.size.download for load in plan.loads) == pytest.approx(2 * weights, rel=0.005)
    assert all(checkpoint.config.has_indexer(own.layers.start) for own in plan.assignments)
    cost, slot = plan.loads[1].attention, plan.loads[1].slot
    assert cost.bytes_read(1, 100_000, slot) < 0.15 * 100_000 * slot


def test_a_split_that_parts_layers_from_their_selection_is_refused_with_the_nearest():
    def check(*split):
        check_split(config_of("glm-5.3"), Settings(model="GLM", local_stages=len(split), split=split))

    check(26, 24, 28)
    with pytest.raises(SettingsError, match=r"layer 27, .* the nearest that does not is --split 26,28,24$"):
        check(27, 26, 25)
    with pytest.raises(SettingsError, match="21 indexing layers, which are too few for 26 stages"):
        check(*[3] * 26)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("glm-5.3", {"indexer_types": ["shared"] * 78}, "start with a full one"),
        ("glm-5.3", {"indexer_rope_interleave": False}, "indexer_rope_interleave"),
        ("minimax-m3.1", {"index_n_heads": 8}, "one index head for each KV head"),
        ("minimax-m3.1", {"sparse_attention_config": {"sparse_score_type": "lse"}}, "index_score_type"),
        ("minimax-m3.1", {"sparse_attention_config": "yes"}, "sparse_attention_config"),
        ("minimax-m3.1", {"sparse_attention_config": {"use_sparse_attention": False}}, "use_sparse_attention"),
        ("minimax-m3.1", {"sparse_attention_config": {"sparse_stride": 2}}, "sparse_stride"),
        (
            "minimax-m3.1",
            {"sparse_attention_config": {"sparse_attention_freq": [1] * 60, "sparse_disable_index_value": [0] * 60}},
            "index_value",
        ),
        ("minimax-m3.1", {"moe_layer_freq": 1}, "moe_layer_freq"),
    ],
)
def test_other_maths_is_refused(model, changes, message):
    with pytest.raises(ModelError, match=message):
        parse_config(fields_of(model) | changes, model)


def test_a_gguf_of_glm_5_is_the_same_model(aligned, tmp_path):
    path, _ = writers.write_gguf(aligned("glm-5"), tmp_path, "glm-5", lambda name: "F32")
    ours, original = (Checkpoint(str(each), tmp_path) for each in (path, aligned("glm-5")))
    assert ours.fingerprint == original.fingerprint
    for name in asked_of(original.config, original.tensors):
        if "indexer" in name:
            np.testing.assert_array_equal(ours.tensors.values(name), original.tensors.values(name))


def test_ollamas_flash_is_the_same_model(aligned, tmp_path):
    ours = Checkpoint(str(writers.write_gguf(aligned("flash"), tmp_path, "flash", lambda name: "F32")[0]), tmp_path)
    metadata = {key.replace("deepseek2", "glm4moelite"): value for key, value in ours.tensors._metadata.items()}
    metadata["general.architecture"] = "glm4moelite"
    sizes = {"key_length": 32 + 8, "value_length": 32, "key_length_mla": 64 + 8, "value_length_mla": 64}
    metadata |= {f"glm4moelite.attention.{name}": size for name, size in sizes.items()}
    assert parse_config(names.config_of(metadata, ours.tensors._entries), "Ollama's") == ours.config


def test_a_gguf_of_minimax_m3_has_its_config_and_gains(tmp_path):
    small = {"hidden_size": 256, "intermediate_size": 256, "shared_intermediate_size": 512, "num_local_experts": 4}
    small |= {"dense_intermediate_size": 768, "vocab_size": 300, "moe_layer_freq": [0, 1]}
    fields = fields_of("minimax-m3.1", num_hidden_layers=2, **small)
    random_gguf.write_fields(tmp_path / "m3.gguf", fields)
    ours = Checkpoint(str(tmp_path / "m3.gguf"), tmp_path)
    assert ours.fingerprint == fingerprint_of(parse_config(fields, "config.json"))
    gains = [name for name in asked_of(ours.config, ours.tensors) if "norm" in name]
    assert len(gains) == 13
    assert not any(ours.tensors.values(name).any() for name in gains), "a stored gain of one is a weight of zero"


@pytest.mark.parametrize("model", ["glm-5.3", "minimax-m3.1"])
def test_a_sparse_layer_adds_only_launches_to_a_cuda_step(model):
    def operations(layers):
        step = programs_of(jax.devices(), layouts_for("gpu", "bfloat16"), model, "Q4_K", layers, last=True).step(1)
        return len(re.findall("= stablehlo.", step.lower(lowering_platforms=("cuda",)).as_text()))

    assert operations(4) == operations(8)


@pytest.mark.parametrize(
    ("model", "name"), [("glm-5.3", "deepseek_sparse_attention"), ("minimax-m3.1", "minimax_m3_sparse")]
)
def test_earlier_names_for_a_sparse_layer_are_read(model, name):
    fields = fields_of(model)
    assert parse_config(fields | {"layer_types": [name] * fields["num_hidden_layers"]}, model) == config_of(model)


@pytest.mark.parametrize("model", ["glm-5.3", "minimax-m3.1"])
def test_the_probes_price_a_long_context_as_it_costs(model):
    hosts = Released(model, "Q4_K").hosts(1, Link(), bandwidth=1e15, rate=1e12)

    def trip(window):
        return WindowOutput(0, [], [hosts.stages[0](window)]), 0.0

    costs = measure(trip, ["host"], 100, 1 << 17, 64, hosts.selectivity)
    far = Window(0, [chain([0] * 8, 100_000, range(7000))])
    assert costs.compute(far.rows, far.context) == pytest.approx(hosts.stages[0](far), rel=0.02)


def test_the_check_cuts_only_where_a_stage_may_start():
    assert check._cuts(config_of("glm-5.3").cuts(), 2) == [(38, 40), (1, 77), (74, 4)]


def test_packages_and_two_devices_match_transformers(aligned, cache_dir, tmp_path):
    packages = [tmp_path / family for family in tiny.SPARSE]
    for package in packages:
        assert run_main(pack.main, "--model", aligned(package.name), "--out", package).returncode == 0
    script = (
        "import json, sys; from tests.helpers import Stages;"
        "every = [Stages(model, sys.argv[1], devices=2) for model in sys.argv[2:]];"
        f"print(json.dumps([[each.tolist() for each in own.top({TOKENS[:90]}, [64, 26])] for own in every]))"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    printed = subprocess.check_output([sys.executable, "-c", script, cache_dir, *packages], env=environment, cwd=ROOT)
    for family, top in zip(tiny.SPARSE, json.loads(printed), strict=True):
        assert_matches(writers.oracle_of(aligned(family)), TOKENS[:90], *map(np.array, top), 2e-4)
