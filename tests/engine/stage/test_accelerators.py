"""Stages at the released dimensions: lowered for a TPU v6e and for CUDA, and compiled for four v6e chips.

Nothing here runs one.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

from bench.fixtures.synthetic import config_of
from models.checkpoint.assumed import Assumed
from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import abstract_init
from models.families import family_of
from models.kernels.select import layouts_for
from models.quant.formats import FORMATS
from models.sharding import MESH_AXIS, Shard
from tests.engine.stage.ahead_of_time import programs_of
from tests.helpers import ROOT

# `./run test` keeps it off the import path: wherever JAX can import it, it asks a cloud metadata address for a TPU.
LIBTPU = Path(sys.prefix) / "libtpu"
ATTENTION, GROUPED_MATMUL = "ragged_paged_attention_kernel", "kernel"  # As JAX names its own.
CASES = [
    {"model": "glm-4.7", "form": "Q4_K"},
    {"model": "minimax-m2.7", "form": "FP8"},
    {"model": "glm-4.7-flash", "form": "BF16", "kv_dtype": "int8"},
]


@pytest.mark.parametrize(
    ("case", "kernels"),
    list(zip(CASES, [{"matmul_Q4_K", ATTENTION}, {"matmul_FP8", ATTENTION}, {GROUPED_MATMUL}], strict=True)),
    ids=[case["model"] for case in CASES],
)
def test_stages_lower_to_mosaic_with_no_libtpu(case, kernels):
    chip = AbstractDevice(device_kind="TPU v6 lite", num_cores=1, platform="tpu")
    with use_abstract_mesh(AbstractMesh((1,), (MESH_AXIS,), abstract_device=chip)):  # From which Pallas learns it.
        programs = programs_of(jax.devices(), layouts_for("tpu", "bfloat16"), last=True, **case)
        traced = programs.step(8), programs.update()
        step, update = (each.lower(lowering_platforms=("tpu",)).as_text() for each in traced)
    assert set(re.findall(r'@tpu_custom_call.*kernel_name = "(\w+)"', step)) >= kernels
    assert "callback" not in step + update


@pytest.mark.skipif(not LIBTPU.exists(), reason="needs libtpu, which `./run test` installs on x86-64 Linux")
def test_stages_compile_for_tpu_with_the_pool_in_place_and_no_copy_of_the_weights():
    offline = {"TPU_SKIP_MDS_QUERY": "1", "TPU_ACCELERATOR_TYPE": "v6e-4", "TPU_WORKER_HOSTNAMES": "localhost"}
    environment = os.environ | offline | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(LIBTPU), "XLA_FLAGS": ""}
    command = [sys.executable, "-m", "tests.engine.stage.ahead_of_time", json.dumps(CASES)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    for result in results:
        assert result["in_place"] == result["cache"]
        assert result["arguments"] < 1.01 * (result["weights"] + result["cache"])
        assert result["temporary"] < 8e6, "less than a float copy of one expert"
    assert [result["kernels"] for result in results] == [
        ["matmul_Q4_K", "ragged_paged_attention"],
        ["matmul_FP8", "ragged_paged_attention"],
        ["gmm"],
    ]


def test_eight_tpu_chips_take_whole_experts_where_a_slice_would_not_fit_the_kernel():
    kernels, config = layouts_for("tpu", "bfloat16"), config_of("glm-4.7")

    def build(weights):
        return family_of(config).build_layer(weights / "model.layers.9", config, 9)

    layer, _ = abstract_init(build, Assumed(FORMATS["Q4_1"]), LoadConfig(kernels, shard=Shard(0, 8)))
    assert layer.mlp.experts.count == 20
    assert kernels.multiplies(layer.mlp.experts.weights.down)


def lowered_for_cuda(traced):
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("model", "form", "launches"), [("minimax-m2.7", "Q4_K", 8), ("glm-4.7-flash", "FP8", 11)])
@pytest.mark.parametrize("residual", ["float32", "bfloat16"])
def test_a_cuda_layer_is_a_few_more_launches_of_the_same_call(model, form, launches, residual):
    def step(layers):
        kernels = layouts_for("gpu", "bfloat16")
        return lowered_for_cuda(
            programs_of(jax.devices(), kernels, model, form, layers, residual_dtype=residual).step(1)
        )

    def lines(text):
        return text.count("\\0A") - text.count("\\0Ascratch")

    one, two = step(1), step(2)
    assert two.count("= stablehlo.") == one.count("= stablehlo.")
    assert lines(two) - lines(one) == launches + (residual != "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"], ids=["cuda", "reference"])
def test_every_part_of_a_last_stage_lowers_for_cuda_and_never_calls_the_host(dtype):
    programs = programs_of(jax.devices(), layouts_for("gpu", dtype), "glm-4.7", "BF16", last=True, decode_rows=256)
    step, update = map(lowered_for_cuda, (programs.step(2048), programs.update()))
    if dtype == "float32":
        assert "tensor<256x151552" in step
    else:
        assert f"size={4 * 256 * 151552}" in step
    assert not re.search(f"tensor<2048x151552|size={4 * 2048 * 151552}", step), (
        "only the rows that may be sampled get logits"
    )
    assert "callback" not in step + update


def test_the_references_program_does_not_grow_with_depth():
    kernels = layouts_for("gpu", "float32")
    steps = (programs_of(jax.devices(), kernels, "glm-4.7", "Q4_K", layers).step(8) for layers in (2, 20))
    assert len({lowered_for_cuda(step).count("\n") for step in steps}) == 1
