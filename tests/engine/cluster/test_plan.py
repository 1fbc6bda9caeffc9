import itertools
import json
import random

import numpy as np
import pytest

from bench.fixtures.released import fields_of
from engine import SettingsError
from engine.cluster.activations import DTYPES, decode, encode, encoded_size
from engine.config.settings import Settings
from engine.planner.load import RESERVE
from engine.planner.partition import Planner
from engine.planner.splits import LastSplit
from engine.stage.hardware.capabilities import Capabilities
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import NativeHead
from models.checkpoint.weights import bytes_of
from tests.helpers import Stages, run_module

GIB = 2**30


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    """The released config, with no weights beside it."""
    folder, fp8 = tmp_path_factory.mktemp("config"), {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(fields_of("minimax-m2.7", quantization_config=fp8)))
    return Checkpoint(str(folder), folder)


@pytest.fixture(scope="module")
def planner(minimax):
    return Planner(minimax, Settings(model="MiniMax"), None)


def gpu(gib, gbs=3000, **fields):
    return Capabilities("gpu", int(gib * GIB), gbs * 1e9, **fields)


def test_like_hosts_share_evenly_and_a_slow_one_gets_only_what_must_go_there(planner):
    plan = planner.plan([gpu(80)] * 4)
    assert (sorted(plan.split[:3]), plan.split[3]) == ([17, 17, 18], 10), "the head is as much to read as seven layers"
    assert 229e9 < sum(load.size.download for load in plan.loads) < 240e9
    assert {(own.rows, own.decode_rows) for own in plan.assignments} == {(2048, 256)}
    plan = planner.plan([gpu(80), Capabilities("cpu", 500 * GIB, 1e11), gpu(80)])
    assert plan.split == [21, 20, 21], "21 layers of 3.8 GB, with their KV, fill a card"
    assert {(own.rows, own.decode_rows) for own in plan.assignments} == {(64, 64)}


def test_the_sampler_of_wide_windows_takes_its_scratch_from_the_pool_but_not_from_the_context(minimax):
    def last_stage(gib):
        plan = Planner(minimax, Settings(model="MiniMax", peers=["far:1"], split=[31, 31]), None).plan(
            [gpu(200), gpu(gib)]
        )
        own, load = plan.assignments[-1], plan.loads[-1]
        return own.decode_rows, load.spare - own.pages * 16 * load.slot

    rows, unused = last_stage(170)
    assert rows == 256
    assert unused >= (256 - 64) * minimax.config.vocab_size * 4 * 3
    rows, unused = last_stage(120)
    assert rows == 64
    assert unused < 4 << 20


def test_the_last_split_stays_while_it_fits(planner, tmp_path):
    LastSplit(tmp_path, "m", ["far:1"]).write([30, 32])
    last = LastSplit(tmp_path, "m", ["far:2"]).read()
    assert planner.plan([gpu(140), gpu(140, 300)], last).split == [30, 32]
    assert planner.plan([gpu(140), gpu(100)], last).split[0] > 32
    assert LastSplit(tmp_path, "m", ["other:1"]).read() == []


def test_what_cannot_fit_is_refused_with_the_shortfall(planner):
    with pytest.raises(
        SettingsError, match=r"does not fit: .* takes 22\d\.\d GiB, .* stage 0 by 3\d\.\d GiB, stage 1 by 3"
    ):
        planner.plan([gpu(80)] * 2)
    offloading = gpu(24, cpu_experts=62, ram=256 * GIB, ram_bandwidth=1e11)
    assert planner.plan([offloading]).loads[0].weights < 6 * GIB
    with pytest.raises(SettingsError, match="does not fit"):
        planner.plan([gpu(24, cpu_experts=62, ram=128 * GIB, ram_bandwidth=1e11)])


@pytest.mark.parametrize("seed", range(8))
def test_no_other_split_that_fits_is_faster(checkpoint, tmp_path, seed):
    choose, model = random.Random(seed), Checkpoint(str(checkpoint("glm")[1]), tmp_path)
    offers = [
        Capabilities("cpu", RESERVE["cpu"] + choose.choice([800_000, 10**8]), choose.uniform(1, 9))
        for _ in range(2 + seed % 2)
    ]

    def cost(split):
        settings = Settings(split=split, local_stages=len(offers), max_context=512)
        try:
            seconds = [load.seconds(1 / 3) for load in Planner(model, settings, NativeHead(model)).plan(offers).loads]
        except SettingsError:
            return np.inf
        return sum(seconds) + max(seconds)

    splits = [split for split in itertools.product(range(1, 4), repeat=len(offers)) if sum(split) == 4]
    assert cost(()) == pytest.approx(min(map(cost, splits)))


def test_the_plan_counts_what_a_stage_really_holds(aligned, cache_dir):
    model = Checkpoint(str(aligned("glm")), cache_dir)
    settings = Settings(split=(1, 3), local_stages=2, quantize="int4", kv_dtype="int8", max_batch=4)
    loads = Planner(model, settings, NativeHead(model)).plan([Capabilities("cpu", GIB, 1)] * 2).loads
    for load, stage in zip(
        loads, Stages(aligned("glm"), cache_dir, [1], mtp=True, quantize="int4", kv_dtype="int8").stages, strict=True
    ):
        assert load.weights == pytest.approx(bytes_of(stage._weights), rel=0.08)  # Panels pad a tiny router.
        assert load.slot * 64 * 16 + load.scratch == pytest.approx(bytes_of(stage.cache), rel=0.08)


def test_the_command_plans_from_a_config_alone(minimax):
    done = run_module(
        "engine.plan", "--model", minimax.name, "--memory-gib", "140,140,48", "--rtt-ms", 25, "--link-mbps", 100
    )
    assert done.returncode == 0, done.stderr
    for words in "stage 2: layers", "download", "KV: ", "first token", "tok/s", "would be faster", "only hosts 0, 1":
        assert words in done.stdout
    done = run_module("engine.plan", "--model", minimax.name, "--memory-gib", "80")
    assert (done.returncode, done.stderr.count("\n"), "does not fit" in done.stderr) == (1, 1, True)


@pytest.mark.parametrize(("dtype", "error"), [*zip(DTYPES, [0, 2**-8, 0.02], strict=True)])
def test_activations_cross_a_link(dtype, error):
    x = np.random.default_rng(0).uniform(-2, 2, (3, 70)).astype(np.float32)
    x[1, 0], x[2, 32:] = 1e4, 0
    data = encode(x, dtype)
    assert len(data) == encoded_size(3, 70, dtype)
    assert np.abs(decode(data, 3, 70, dtype) - x)[:, 32:].max() <= error
    x[0, 5] = np.nan
    assert np.isnan(decode(encode(x, dtype), 3, 70, dtype)[0, 5])
