"""Stages at the released dimensions: compiled for four TPU v6e chips, and lowered for CUDA. Nothing here runs one."""

import functools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from jax.experimental.pallas import triton

from bench.synthetic import config_of
from models.checkpoint.assumed import Assumed
from models.checkpoint.holding import Holding
from models.checkpoint.loader import survey
from models.kernels import tpu_matmul
from models.kernels.backend import Backend
from models.kernels.formats import FORMATS
from models.sharding import Shard
from tests.engine.stage.ahead_of_time import programs_of
from tests.helpers import ROOT

# `./run test` keeps it off the import path: wherever JAX can import it, it asks a cloud metadata address for a TPU.
LIBTPU = Path(sys.prefix) / "libtpu"
CASES = [
    {"model": "glm-4.7", "form": "Q4_K"},
    {"model": "minimax-m2.7", "form": "FP8"},
    {"model": "glm-4.7-flash", "form": "BF16", "kv_dtype": "int8"},
]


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


@functools.cache
def lowered(model, form, bucket=8, **changes):
    if hasattr(triton, "get_gpu_info"):
        pytest.skip("this JAX lowers Triton kernels only for a card that is present")
    programs = programs_of(jax.devices(), "gpu", model, form, **changes)
    return programs, programs.step(bucket).lower(lowering_platforms=("cuda",)).as_text()


def largest_temporary(programs, text):
    """In elements: the largest tensor that has not the size of a weight or of the pool, as they are held."""
    held = {(leaf.size, leaf.dtype.itemsize) for leaf in jax.tree.leaves((programs.weights, programs.cache_shapes))}
    found = {
        (math.prod(map(int, sides[:-1].split("x"))), int(bits) // 8)
        for sides, bits in re.findall(r"tensor<((?:\d+x)+)[a-z]+(\d+)>", text)
    }
    return max(size for size, _ in found - held)


@pytest.mark.parametrize(("model", "form"), [("glm-4.7", "Q4_K"), ("minimax-m2.7", "FP8"), ("glm-4.7-flash", "BF16")])
def test_stages_lower_for_cuda_with_no_temporary_that_grows(model, form):
    programs, text = lowered(model, form)
    assert f"matmul_{form}" in text and "paged_attention" in text and "callback" not in text
    assert text.count("tf.aliasing_output") + text.count("jax.buffer_donor") == len(
        jax.tree.leaves(programs.cache_shapes)
    )
    # The router is the one matrix that is sliced out of its stack, and has a line for each expert.
    assert largest_temporary(programs, text) == largest_temporary(*lowered(model, form, experts=100, pages=3000)) < 4e6


def test_no_array_of_bytes_is_past_what_a_gpu_kernels_offsets_reach():
    programs = programs_of(jax.devices(), "gpu", "minimax-m2.7", "Q4_K", layers=31)
    assert 2**30 < max(leaf.size for leaf in programs.weights if leaf.dtype.itemsize == 1) < 2**31


def test_eight_tpu_chips_take_whole_experts_where_a_slice_would_not_fit_the_kernel():
    holding, config = Holding(Backend("tpu", "bfloat16", pallas=True), shard=Shard(0, 8)), config_of("glm-4.7")
    layer, _ = survey(lambda weights: config.layer(weights / "model.layers.9", 9), Assumed(FORMATS["Q4_1"]), holding)
    assert layer.mlp.experts.count == 20
    assert tpu_matmul.takes(layer.mlp.experts.down, holding.backend)


def test_the_program_does_not_grow_with_depth_and_every_part_of_it_lowers():
    assert lowered("glm-4.7", "Q4_K")[1].count("\n") == lowered("glm-4.7", "Q4_K", layers=20)[1].count("\n")
    programs, text = lowered("glm-4.7", "BF16", 2048, last=True)
    assert "tensor<2048x151552" not in text, "only the rows that may be sampled get logits"
    for traced in programs.draft(1), programs.move():
        assert "stablehlo.while" in traced.lower(lowering_platforms=("cuda",)).as_text()
