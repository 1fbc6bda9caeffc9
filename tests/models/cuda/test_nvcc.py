"""The kernels compile for real cards. Nothing here runs one."""

import json
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from bench.card.scale import MINIMAX
from bench.fixtures.synthetic import config_of
from engine.planner.load import RESERVE
from engine.stage.hardware.card_memory import OUTSIDE_JAX
from engine.window import MAX_DRAFT_WIDTH
from models.kernels.cuda import library
from models.kernels.cuda.formats import macros
from models.quant.formats import FORMATS
from tests.helpers import ROOT
from tests.models.cuda import machine_code

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="nvcc's wheels are for Linux")

PLUGIN = Path(sys.prefix) / "cuda-plugin"  # Off the import path, so that no other test looks for a card.
# A format of each shape, and between them the cards from Ampere to Blackwell.
BUILDS = [(None, 80), (None, 90), ("Q4_K", 90), ("Q4_K", 86), ("Q4_K", 120), ("FP8", 89), ("FP8", 90), ("BF16", 89)]
BUILDS += [("BF16", 90), ("Q6_K", 89), ("INT4", 86), ("IQ4_XS", 120), ("IQ2_XS", 80), ("NVFP4", 120)]
STACKS = re.compile(r"Function properties for (\w+)\n\s*(\d+) bytes stack frame")
MOST_SPILLED_BYTES = 32


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(("form", "architecture"), BUILDS)
def test_kernels_hardly_spill_and_no_product_waits_for_the_weights_that_it_has_just_asked_for(
    tmp_path, form, architecture
):
    source = [*macros(FORMATS[form]), library.PRODUCTS] if form else [f"-I{jax.ffi.include_dir()}", library.BINDINGS]
    source = [*library.card_macros(architecture), *source]
    cubin = tmp_path / "kernels.cubin"
    said = run(*library.nvcc_command(), f"-arch=sm_{architecture}", "-cubin", "-Xptxas=-v", *source, "-o", cubin).stderr
    kernels = machine_code.kernels_of(cubin)
    stacks = dict(STACKS.findall(said))
    assert stacks.keys() == kernels.keys()
    assert max(map(int, stacks.values())) <= MOST_SPILLED_BYTES, stacks
    for name, code in kernels.items():
        # A launch may begin before its inputs are written, so no load may bypass the caches' coherence.
        assert not [each.text for each in code if re.search(r"LDG\.\S*CONSTANT", each.text)] or "PlanAttention" in name
        if form:
            assert machine_code.weight_loads(code), name
            assert not machine_code.stalls(code), name


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """What XLA's GPU compiler makes of a last stage with its head, by the number of cards and the bucket."""
    if not PLUGIN.exists():
        pytest.skip("needs JAX's CUDA plugin, which `./run test` installs")
    flash = {"model": "glm-4.7-flash", "form": "Q4_K", "last": True}
    cases = [
        flash | {"devices": 1, "bucket": 1, "layers": 46},
        flash | {"devices": 1, "bucket": 2048, "layers": 3},
        flash | {"devices": 2, "bucket": 8, "layers": 3},
        {"model": "glm-4.7", "form": "FP8", "last": True, "devices": 4, "bucket": 1, "layers": 3},
        flash | {"model": MINIMAX, "devices": 1, "bucket": 4096, "rows": 4096, "layers": 3, "in_ram": 3},
    ]
    toolkit = library.find_nvcc().parents[1]
    environment = os.environ | {"PYTHONPATH": str(PLUGIN), "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit}"}
    script = sys.executable, "-m", "tests.models.cuda.deviceless", tmp_path_factory.mktemp("xla"), json.dumps(cases)
    lines = run(*script, env=environment, cwd=ROOT).stdout.splitlines()
    return {(case["devices"], case["bucket"]): json.loads(line) for case, line in zip(cases, lines, strict=True)}


def kinds(thunks):
    return re.findall(r"^ *\d+: k(\w+)", thunks, re.MULTILINE)


def test_on_one_card_a_step_is_one_graph_whose_layers_are_one_call(compiled):
    decode, prompt = compiled[1, 1], compiled[1, 2048]
    for result in decode, prompt:
        assert re.findall(r"^\d+: k(\w+)", result["thunks"], re.MULTILINE) == ["CommandBuffer"]
    assert len(kinds(decode["thunks"])) < 2 * 46, "so nothing of XLA's own, and no copy, is in a layer"
    # The head attends for a whole level of its tree at once, and each node has 20 heads x 128 shares x 512 floats.
    attention_partials = MAX_DRAFT_WIDTH * 20 * 128 * 512 * 4
    assert decode["temporary"] < attention_partials + 4e6, "the rest is less than a bfloat16 copy of one expert matrix"
    assert prompt["temporary"] < RESERVE["gpu"] - OUTSIDE_JAX


def test_the_widest_streamed_window_fits_in_what_the_plan_reserves(compiled):
    config = config_of(MINIMAX)
    one_layers_experts = config.routing[1] * 3 * config.hidden_size * config.intermediate_size * 144 / 256
    in_flight = 4 * 4096 * config.hidden_size * 4  # The rows of two windows, in and out.
    assert 0 < compiled[1, 4096]["temporary"] - one_layers_experts < RESERVE["gpu"] - OUTSIDE_JAX - in_flight


@pytest.mark.parametrize("case", [(2, 8), (4, 1)])
def test_on_several_cards_no_graph_has_a_collective_in_a_loop_or_a_copy_in_a_layer(compiled, case):
    thunks = compiled[case]["thunks"]
    assert kinds(thunks).count("While") == len(re.findall(r"^\d+: kWhile", thunks, re.MULTILINE)) == 1
    steps = kinds(thunks)
    sums = [index for index, kind in enumerate(steps) if kind == "AllReduce"]
    assert not [kind for kind in steps[sums[0] : sums[5]] if "Copy" in kind]


def test_the_cache_is_updated_in_place_and_no_layers_buffer_moves_between_steps(compiled):
    for result in compiled.values():
        assert (result["cache_in_place"], result["moving"]) == (True, [])
