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

from engine.planner.load import RESERVE
from models.kernels.cuda import library
from tests.helpers import ROOT

pytestmark = pytest.mark.skipif(platform.system() != "Linux", reason="nvcc's wheels are for Linux")

PLUGIN = Path(sys.prefix) / "cuda-plugin"  # Off the import path, so that no other test looks for a card.
# The source differs only between Ampere and Hopper, so each pair shares its PTX.
ARCHITECTURES = {80: (80, 89), 90: (90, 120)}
REPORT = re.compile(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores, (\d+) bytes spill loads")


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.mark.parametrize("virtual", ARCHITECTURES)
def test_no_kernel_spills_registers(tmp_path, virtual):
    ptx = tmp_path / "kernels.ptx"
    source = f"-I{jax.ffi.include_dir()}", library.BINDINGS
    run(*library.nvcc_command(), f"-arch=compute_{virtual}", "-ptx", *source, "-o", ptx)
    # Reads that bypass the cache's coherence are only for weights: a launch may begin before its inputs are written.
    assert set(re.findall(r"ld\.global\.nc\S*", ptx.read_text())) == {"ld.global.nc.L1::no_allocate.v4.u32"}

    ptxas = library.find_nvcc().with_name("ptxas")
    for real in ARCHITECTURES[virtual]:
        said = run(ptxas, "-v", "--fmad=false", f"-arch=sm_{real}", ptx, "-o", tmp_path / "kernels.cubin")
        spills = {name: int(stores) + int(loads) for name, stores, loads in REPORT.findall(said)}
        assert len(spills) == ptx.read_text().count(".entry ")
        assert not {name: size for name, size in spills.items() if size}, f"on sm_{real}"


@pytest.mark.skipif(not PLUGIN.exists(), reason="needs JAX's CUDA plugin, which `./run test` installs")
def test_xla_makes_each_step_of_a_whole_flash_one_graph_that_copies_no_cache_and_no_weights(tmp_path):
    toolkit = library.find_nvcc().parents[1]
    environment = os.environ | {"PYTHONPATH": str(PLUGIN), "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={toolkit}"}
    command = [sys.executable, "-m", "tests.models.cuda.deviceless", tmp_path]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    decode, prompt = map(json.loads, done.stdout.splitlines())
    for result in decode, prompt:
        assert (result["outermost"], result["cache_in_place"]) == (["kCommandBuffer"], True)
    assert decode["temporary"] < 8e6
    assert prompt["temporary"] < RESERVE["gpu"] / 2
