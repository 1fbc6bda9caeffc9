import functools
import itertools
import json
import logging
import random
import re
import shlex

import numpy as np
import pytest

from bench.fixtures.released import fields_of
from engine import SettingsError
from engine.activations import DTYPES, decode, encode, encoded_size
from engine.cli import flags
from engine.cli import plan as command
from engine.config.settings import Settings
from engine.planner.load import Loads
from engine.planner.partition import Planner
from engine.planner.search import best_split
from engine.planner.sharing import touched
from engine.planner.splits import LastSplit
from engine.stage.hardware.capabilities import Capabilities
from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.heads import NativeHead
from models.checkpoint.weights import bytes_of
from tests.helpers import ROOT, Stages, run_module
from transport.emulator import Link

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
    assert max(plan.split) == 16
    assert plan.split[3] == 14, "it has the output matrix too"
    assert 229e9 < sum(load.size.download for load in plan.loads) < 240e9
    assert {(own.rows, own.decode_rows) for own in plan.assignments} == {(2048, 256)}
    plan = planner.plan([gpu(80), Capabilities("cpu", 500 * GIB, 1e11), gpu(80)])
    assert plan.split == [21, 20, 21], "21 layers of 3.8 GB, with their KV, fill a card"
    assert {(own.rows, own.decode_rows) for own in plan.assignments} == {(1024, 64)}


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


def test_the_last_split_stays_while_it_fits(planner, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("engine"), "propagate", True)
    LastSplit(tmp_path, "m", ["far:1"]).write([30, 32])
    last = LastSplit(tmp_path, "m", ["far:2"]).read()
    assert planner.plan([gpu(140), gpu(140, 300)], last).split == [30, 32]
    assert planner.plan([gpu(140), gpu(100)], last).split[0] > 32
    assert "keeping the last split" not in caplog.text
    assert planner.plan([gpu(300), gpu(300, 300)], [31, 31]).split == [31, 31]
    assert "--split 61,1 should be" in caplog.text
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


@pytest.fixture(scope="module")
def small_glm(tmp_path_factory):
    """Three dense layers, nine of experts, and an MTP head: about 20 GB."""
    folder = tmp_path_factory.mktemp("config")
    (folder / "config.json").write_text(json.dumps(fields_of("glm-4.7", 16, num_hidden_layers=12)))
    return Checkpoint(str(folder), folder)


def random_host(choose):
    platform = choose.choice(["cpu", "gpu"])
    offloads = choose.choice([{}, {"cpu_experts": 2}, {"auto_experts": True}]) if platform == "gpu" else {}
    return Capabilities(
        platform,
        memory=choose.choice([6, 8, 12, 40]) * GIB,
        bandwidth=10 ** choose.uniform(11, 12),
        matrix_rate=10 ** choose.uniform(12, 13.5),
        ram=choose.choice([3, 64]) * GIB,
        ram_bandwidth=10 ** choose.uniform(10.5, 11),
        ram_matrix_rate=10 ** choose.uniform(11.5, 12.5),
        cores=choose.choice(["", "", "shared"]),
        **offloads,
    )


def all_cuts(stages, depth):
    return [(0, *inner, depth) for inner in itertools.combinations(range(1, depth), stages - 1)]


@pytest.mark.parametrize(("prompt", "reply", "requests"), [(8192, 64, 1), (100, 2000, 1), (2000, 500, 12)])
def test_no_other_split_that_fits_serves_a_request_sooner(small_glm, prompt, reply, requests):
    choose = random.Random(prompt)
    typical = {"typical_context": prompt, "typical_reply": reply, "typical_concurrency": requests}
    settings = Settings(max_context=32768, **typical)
    planner = Planner(small_glm, settings, NativeHead(small_glm))
    load_of = functools.cache(Loads(small_glm, settings, NativeHead(small_glm), None, ()).of)
    splits = set()
    for count in [2, 3, 4, 5, 6] * 3:
        hosts = [random_host(choose) for _ in range(count)]
        links = [Link(choose.choice([0, 5, 100]), mbps=choose.choice([None, 1000, 50])) for _ in hosts]
        placings = [
            [load_of(host, range(*run), 32768) for host, run in zip(hosts, itertools.pairwise(cuts), strict=True)]
            for cuts in all_cuts(count, 12)
        ]
        fitting = [loads for loads in placings if not any(load.shortfall(32768) for load in loads)]
        if not fitting:
            with pytest.raises(SettingsError, match="does not fit"):
                planner.plan(hosts, links=links)
            continue
        plan = planner.plan(hosts, links=links)
        assert plan.seconds == pytest.approx(min(plan.estimate.speed(loads).request for loads in fitting), rel=1e-4)
        splits.add(tuple(plan.split))
    assert len(splits) >= 8


@pytest.mark.parametrize("seed", range(4))
def test_the_search_is_still_right_where_it_keeps_only_some_partial_splits(seed):
    stages, depth = 6, 28
    choose = np.random.default_rng(seed)
    lengths = np.subtract.outer(np.arange(depth + 1), np.arange(depth + 1)).T[None, :, :, None]
    table = np.where(lengths > 0, lengths * choose.uniform(1, 3, (stages, 1, 1, 2)), np.inf)

    def cost(sums, peaks):
        return sums[:, 0] + 3 * peaks[:, 0] + np.maximum(sums[:, 1], 5 * peaks[:, 1])

    def costs_of(cuts):
        steps = table[np.arange(stages), cuts[:, :-1], cuts[:, 1:]]
        return cost(steps.sum(axis=1), steps.max(axis=1))

    found = np.cumsum([[0, *best_split(table, table, cost)]], axis=1)
    assert costs_of(found)[0] == pytest.approx(costs_of(np.array(all_cuts(stages, depth))).min())


def test_a_host_that_reads_fast_and_multiplies_slowly_gets_layers_only_for_short_prompts(small_glm):
    hosts = [Capabilities("cpu", 99 * GIB, gbs * 1e9, matrix_rate=rate) for gbs, rate in [(90, 3e12), (200, 5e11)]]

    def split(**typical):
        return Planner(small_glm, Settings(**typical), None).plan(hosts).split

    assert split(typical_context=8) == [1, 11]
    assert split(typical_concurrency=8)[0] >= 9


def test_each_link_adds_half_its_round_trip_and_a_thin_one_paces_the_prompt(planner, minimax):
    def speed(*links):
        return planner.plan([gpu(100)] * 3, [21, 21, 20], links).speed

    free = speed()
    assert speed(Link(10), Link(30), Link(60)).each_token == pytest.approx(free.each_token + 0.05)
    on_the_wire = 8192 * (minimax.config.hidden_size * 11 + 64 * 8) / 10e6  # Compressed bfloat16, and a row's numbers.
    assert speed(Link(), Link(mbps=10), Link()).first_token == pytest.approx(on_the_wire, rel=0.01)
    assert speed(Link(), Link(), Link(mbps=10)) == free, "only tokens go back to stage 0"


def test_a_prompt_with_experts_in_ram_goes_at_the_pace_of_the_cpu(planner, minimax):
    host = gpu(24, cpu_experts=62, ram=256 * GIB, ram_bandwidth=1e11, matrix_rate=1e14, ram_matrix_rate=1e12)
    plan = planner.plan([host])
    config = minimax.config
    operations = 2 * 8192 * 62 * 8 * 3 * config.hidden_size * config.intermediate_size
    assert 1 < plan.speed.first_token / (operations / 1e12) < 1.5
    assert plan.assignments[0].streamed_prompt == 0


def test_experts_are_streamed_where_the_bus_beats_the_cpu(planner, minimax):
    def planned(copy_gbs, memory=24, planner=planner):
        rates = {"matrix_rate": 1e14, "ram_matrix_rate": 1e12, "ram_bandwidth": 1e11, "copy_bandwidth": 1e9 * copy_gbs}
        return planner.plan([gpu(memory, cpu_experts=62, ram=256 * GIB, **rates)])

    fast, slow, slowest, none = planned(50), planned(6), planned(1), planned(0)
    (own,) = fast.assignments
    assert 1 < fast.speed.first_token / (8192 / own.rows * fast.loads[0].in_ram / 50e9) < 1.2
    assert 0 < own.streamed_prompt < slow.assignments[0].streamed_prompt <= own.rows == 4096
    assert slowest.assignments == none.assignments
    assert fast.loads[0].spare == none.loads[0].spare - fast.loads[0].in_ram // 62, "the card has room for one layer"
    assert planned(50, memory=11).assignments[0].streamed_prompt == 0, "rather than not fit"
    in_float32 = Planner(minimax, Settings(model="MiniMax", dtype="float32"), None)
    assert planned(50, 48, in_float32).assignments[0].streamed_prompt == 0


def test_two_desktops_give_minimax_a_first_token_within_twenty_seconds(minimax):
    hosts = "--device rtx3090,rtx4090 --ram-gib 64,96 --rtt-ms 25 --link-mbps 100 --quantize int4"
    text = "\n".join(report(minimax, hosts))
    assert text.count("streamed for prompts of") == 2
    assert float(re.search(r"first token: about (\S+) s", text)[1]) < 20
    assert "these times are estimates" in text


def test_auto_keeps_as_few_experts_in_ram_as_will_fit(minimax):
    planner = Planner(minimax, Settings(model="MiniMax", max_context=16384), None)
    ram = {"ram": 256 * GIB, "ram_bandwidth": 1e11}
    (own,) = planner.plan([gpu(48, auto_experts=True, **ram)]).assignments
    assert planner.plan([gpu(48, cpu_experts=own.cpu_experts, **ram)]).assignments == [own]
    with pytest.raises(SettingsError, match="does not fit"):
        planner.plan([gpu(48, cpu_experts=own.cpu_experts - 1, **ram)])
    assert planner.plan([gpu(300, auto_experts=True, **ram)]).assignments[0].cpu_experts == 0


@pytest.mark.parametrize(("prompt", "requests", "held"), [(60000, 4, 1), (16000, 10, 7)])
def test_a_pool_too_small_for_all_the_requests_holds_most_of_those_that_it_can(minimax, prompt, requests, held):
    settings = Settings(model="MiniMax", quantize="int4", typical_context=prompt, typical_concurrency=requests)
    plan = Planner(minimax, settings, None).plan([gpu(22.5, auto_experts=True, ram=96 * GIB, ram_bandwidth=1e11)] * 2)
    assert held <= plan.assignments[0].pages * 16 // (prompt + 512) < requests


def test_the_split_leaves_room_for_the_pool_that_was_asked_for(minimax):
    settings = Settings(model="MiniMax", quantize="int4", kv_cache_gib=10)
    plan = Planner(minimax, settings, None).plan([gpu(75), gpu(75), gpu(22.5, 900)])
    pool = plan.assignments[0].pages * 16 * max(load.slot for load in plan.loads)
    assert pool == pytest.approx(10 * GIB, rel=0.01)


def test_the_model_of_shared_experts_follows_what_was_counted():
    rows = [line.split(" | ") for line in (ROOT / "docs/results/experts.md").read_text().splitlines()]
    counted = {row[0].removeprefix("| "): row[1:5] for row in rows}
    for width, neighbours, siblings, requests in zip(
        (2, 4, 8, 16), counted["neighbours"], counted["siblings"], counted["requests"], strict=True
    ):
        assert 32 * touched((8, 32), width) == pytest.approx(float(neighbours), rel=0.08)
        assert 32 * touched((8, 32), width, positions=1) == pytest.approx(float(siblings), rel=0.08)
        assert 32 * touched((8, 32), width, requests=width) == pytest.approx(float(requests), rel=0.08)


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


def report(model, arguments):
    return command.report(vars(command.parser().parse_args(["--model", model.name, *arguments.split()])))


def test_the_command_takes_cards_by_name_and_prints_commands_that_serve_accepts(small_glm):
    lines = report(small_glm, "--device rtx3080,RTX3060 --cpu-experts auto --ram-gib 32 --rtt-ms 25 --concurrency 2")
    text = "\n".join(lines)
    for words in "of 9.50 GiB", "of 11.4 GiB", "experts in RAM", "streamed for prompts of", "draft head: MTP":
        assert words in text
    plain, editing, prose = map(float, re.findall(r"([\d.]+) tok/s", text))
    assert plain < prose <= editing

    parser = flags.Parser("engine.serve", None)
    flags.add_host_flags(parser)
    flags.add_pipeline_flags(parser)
    parser.add_argument("--listen")
    parser.add_argument("--cluster-key")
    commands = [shlex.split(line)[2:] for line in lines if line.startswith("farstage serve")]
    first, worker = (flags.read_settings(vars(parser.parse_args(words))) for words in commands)
    assert (first.peers, first.typical_concurrency, first.cpu_experts) == (("HOST1:9000",), 2, "auto")
    assert (worker.model, worker.peers, worker.cpu_experts) == (small_glm.name, (), "auto")
    assert "--cpu-experts 0" in "\n".join(report(small_glm, "--device h100")), "as it was planned"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--device h100 --max-context 9000 --reply 1000", "prompt of 8,192 tokens and its reply of 1,000 do not fit"),
        ("--device h100 --max-context 9000 --reply 1000", "after a prompt of 8,000 tokens"),
        ("--device h100 --rtt-ms 25", "there is one host, and so no link"),
        ("--device h100,h100 --memory-gib 80,30", "--device gpu --memory-gib 30 --cpu-experts 0 --listen"),
        ("--device h100,h100 --memory-gib 80,30", "--device gpu --cpu-experts 0 --peers"),
    ],
)
def test_the_command_says_what_it_made_of_its_flags(small_glm, arguments, words):
    assert words in "\n".join(report(small_glm, arguments))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "give --memory-gib"),
        ("--device rtx2", "does not know 'rtx2'"),
        ("--memory-gib 80,80,80 --rtt-ms 1,2", "--rtt-ms has 2 values"),
        ("--device h100,h100 --link-mbps nan", "--link-mbps is out of range"),
        ("--device h100 --ram-gbs 60", "give --cpu-experts too"),
        ("--device cpu,h100 --memory-gib 80 --cpu-experts 1,1", "computes on its CPU"),
        ("--device rtx3060 --cpu-experts 9 --ram-gib 4", "stage 0's RAM by"),
        ("--device rtx3060 --cpu-experts auto --ram-gib 1 --kv-dtype int8", "or a stage, or use --quantize$"),
    ],
)
def test_the_command_names_what_is_wrong_with_the_hosts(small_glm, arguments, words):
    with pytest.raises(SettingsError, match=words):
        report(small_glm, arguments)


@pytest.mark.parametrize(("dtype", "error"), [*zip(DTYPES, [0, 2**-8, 0.02], strict=True)])
def test_activations_cross_a_link(dtype, error):
    x = np.random.default_rng(0).uniform(-2, 2, (3, 70)).astype(np.float32)
    x[1, 0], x[2, 32:] = 1e4, 0
    data = encode(x, dtype)
    assert len(data) == encoded_size(3, 70, dtype)
    assert np.abs(decode(data, 3, 70, dtype) - x)[:, 32:].max() <= error
    x[0, 5] = np.nan
    assert np.isnan(decode(encode(x, dtype), 3, 70, dtype)[0, 5])
