"""Each tuned kernel equals its reference, under each compiler and instruction set that this machine has."""

import platform
import shutil
import subprocess
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from models.kernels import build
from models.kernels.attention import Pool, attention, rotary_turns
from models.kernels.experts import grouped_matmul, mix, route
from models.kernels.library import Live, native_library, open_library
from models.kernels.matmul import lookup, matmul, pack, packed_shape
from models.kernels.rows import Rows
from models.kernels.rowwise import rms_norm, swiglu
from models.kernels.storage import STORAGE
from models.limits import MAX_BRANCH

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module", params=["native", "clang-avx2"])
def library(request, cache_dir):
    compiler = build.native_compiler()
    if request.param != "native":
        if not shutil.which("clang++") or platform.machine() != "x86_64":
            pytest.skip("needs clang on x86-64")
        compiler = ["clang++", "-mavx2", "-mfma"]
    library = open_library(build.build(compiler, cache_dir))
    library.set_threads(3)
    return library


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def packed(matrix, dtype, library):
    stored = matrix.astype(ml_dtypes.bfloat16).view(np.uint16) if dtype == "bfloat16" else matrix
    into = np.empty(packed_shape(*matrix.shape, STORAGE[dtype], library), STORAGE[dtype])
    pack(stored, into, library)
    return jnp.asarray(into)


def assert_alike(library, count, compute, tolerance=1e-4):
    """`compute(live)` returns arrays whose first `count` rows are compared."""
    tuned, plain = (compute(Live(jnp.int32(count), kernels)) for kernels in (library, None))
    for ours, reference in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours[:count], reference[:count], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", STORAGE)
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 64, 64), (7, 33, 5), (23, 130, 99), (64, 9, 200)])
def test_matmul(library, dtype, rows, inputs, outputs):
    x, matrix, indices = normal(64, inputs), normal(outputs, inputs), RANDOM.integers(0, outputs, 64)

    def compute(live):
        weight = packed(matrix, dtype, live.library)
        return matmul(x, weight, outputs, live), lookup(weight, jnp.asarray(indices), live)

    assert_alike(library, rows, compute)


@pytest.mark.parametrize("dtype", STORAGE)
@pytest.mark.parametrize("sharing", [1, 3])
def test_experts(library, dtype, sharing):
    x, matrices, logits, bias = normal(24, sharing, 37), normal(9, 41, 37), normal(24, 9), normal(9)

    def compute(live):
        chosen, weights = route(logits, bias, 3, True, 2.5, live)
        stack = jnp.stack([packed(matrix, dtype, live.library) for matrix in matrices])
        return chosen, weights, mix(grouped_matmul(jnp.asarray(x), stack, chosen, 41, live), weights, live)

    assert_alike(library, 21, compute)


def test_only_chosen_experts_are_read(library):
    matrices, chosen = normal(5, 32, 8), jnp.array([[0, 3], [3, 0], [1, 2]], jnp.int32)
    matrices[[1, 2, 4]] = np.nan
    for kernels in library, None:
        stack = jnp.stack([packed(matrix, "float32", kernels) for matrix in matrices])
        assert np.isfinite(
            grouped_matmul(jnp.ones((3, 1, 8)), stack, chosen, 32, Live(jnp.int32(2), kernels))[:2]
        ).all()


def test_rowwise(library):
    x, scale = 30 * normal(8, 3, 50), normal(50)
    assert_alike(library, 5, lambda live: (rms_norm(x, scale, 1e-5, live), swiglu(x, live)))


@pytest.mark.parametrize("skip_first", [False, True])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 20), ("float32", 128), ("bfloat16", 64)])
def test_attention_over_pages_and_branches(library, dtype, size, skip_first):
    table = jnp.asarray(RANDOM.permutation(40).reshape(2, 20), jnp.int32)
    # A long chain in lane 0; in lane 1 the first rows, and then two siblings and a child on branches.
    positions = jnp.array([*range(290, 301), 0, 1, 2, 2, 3, 0], jnp.int32)
    lanes = jnp.array([0] * 11 + [1] * 6, jnp.int32)
    paged = jnp.array([*range(291, 302), 1, 2, 2, 2, 2, 1], jnp.int32)
    branch = np.zeros((17, MAX_BRANCH), np.int32)
    branch[13, 0], branch[14, 0], branch[15, :2] = 650, 645, (645, 641)
    qkv, frequencies = jnp.asarray(normal(17, 10 * size)), jnp.asarray(0.5 ** np.arange(size // 4), jnp.float32)
    stored = [normal(2, 41, 2, *shape) for shape in ((size, 16), (16, size))]
    if dtype == "bfloat16":
        stored = [values.astype(ml_dtypes.bfloat16).view(np.uint16) for values in stored]

    def compute(live):
        rows = Rows(live, positions, lanes, paged, jnp.asarray(branch), table, skip_first)
        return [attention(qkv, rotary_turns(frequencies, rows), Pool(*map(jnp.array, stored)), 1, rows)[0]]

    assert_alike(library, 16, compute, 2e-4 if dtype == "float32" else 1e-2)


@pytest.mark.skipif(
    not shutil.which("qemu-aarch64") or not shutil.which("aarch64-linux-gnu-g++"), reason="needs Arm tools"
)
def test_neon_under_emulation(tmp_path):
    program, source = tmp_path / "check", Path(__file__).with_name("kernel_check.cc")
    subprocess.run(
        ["aarch64-linux-gnu-g++", *build.FLAGS, "-static", f"-I{build.SOURCES}", source, "-o", program], check=True
    )
    done = subprocess.run(["qemu-aarch64", program], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("width 4: all agree\n", 0)


def test_no_compiler_is_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert native_library(tmp_path) is None
    assert "no-such-compiler was not found; using the plain JAX kernels" in caplog.text
