"""Each tuned kernel equals its reference, under each compiler and instruction set that this machine has."""

import dataclasses
import platform
import shutil
import subprocess
import types
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from models.checkpoint.tensor import Tensor
from models.kernels import build, checks
from models.kernels.backend import Backend, Live
from models.kernels.checks import attention_case, disagreement, matmul_case, native_library
from models.kernels.experts import mix, route
from models.kernels.formats import F32, FORMATS
from models.kernels.library import open_library
from models.kernels.matmul import grouped_matmul
from models.kernels.matrix import Matrix
from models.kernels.pool import KvShape
from models.kernels.rowwise import rms_norm, swiglu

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


def held(form, members, library, dtype="float32"):
    """From each member's planes."""
    outputs, inputs = len(members[0]["codes"]), members[0]["codes"].shape[1] * form.planes()["codes"][0]
    abstract = Matrix.abstract(form, len(members), len(members), inputs, outputs, Backend(dtype=dtype, library=library))
    planes = {name: np.zeros(plane.shape, plane.dtype) for name, plane in abstract.planes.items()}
    for index, member in enumerate(members):
        for name, plane in member.items():
            for start, end in (0, 3), (3, outputs):
                abstract.place(plane[start:end], planes[name][index], start)
    return dataclasses.replace(abstract, planes=planes)


def assert_alike(library, count, compute, tolerance=1e-4):
    """`compute(live)` returns arrays whose first `count` rows are compared."""
    tuned, plain = (compute(Live(jnp.int32(count), Backend(library=kernels))) for kernels in (library, None))
    for ours, reference in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours[:count], reference[:count], atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_is_multiplied_by_the_exact_weights_in_any_window(library, name):
    form = FORMATS[name]
    inputs = 512 if form.quantised else 37
    planes, x = checks.random_planes(form, 41, inputs, RANDOM), normal(23, 1, inputs)
    matrix, values = held(form, [planes], library), Tensor(form, inputs, planes).values().astype(np.float64)
    results = [np.empty((rows, 1, 41), np.float32) for rows in (1, 2, 3, 23)]
    for y in results:
        library.grouped_matmul(matrix.description, matrix.ordered_planes, x, np.zeros((len(y), 1), np.int32), y)
    np.testing.assert_allclose(results[-1], x @ values.T, atol=2e-6 * np.abs(values).sum(axis=1).max())
    for y in results:
        np.testing.assert_array_equal(y, results[-1][: len(y)])
    if name in ("BF16", "Q5_K"):
        np.testing.assert_array_equal(matrix.lookup(np.arange(41)), values)


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.kind == "integer"])
def test_rounded_inputs_are_multiplied_exactly_and_alike_in_any_window(library, name):
    form, x = FORMATS[name], RANDOM.integers(-127, 128, (23, 1, 16, 32)).astype(np.float32)
    members = [checks.random_planes(form, 41, 512, RANDOM) for _ in range(2)]
    for plane in members[0].keys() & {"codes", "high"}:
        members[0][plane][0] = 2**32 - 1  # With these, the largest sums that there can be.
    x[..., 0], x[0], x[1], x[2, :, 3] = 127, 127, -127, 0
    x = (x * 2.0 ** RANDOM.integers(-3, 3, (23, 1, 16, 1))).astype(np.float32).reshape(23, 1, 512)
    matrix, chosen = held(form, members, library, "bfloat16"), (np.arange(23, dtype=np.int32) // 2 % 3 - 1)[::-1, None]
    values = np.stack([*(Tensor(form, 512, planes).values() for planes in members), np.zeros((41, 512))])

    def product(x):
        y = np.empty((len(x), 1, 41), np.float32)
        library.grouped_matmul(matrix.description, matrix.ordered_planes, x, chosen[: len(x)].copy(), y)
        return y

    right = x @ values[chosen[:, 0]].swapaxes(1, 2)
    np.testing.assert_allclose(product(x), right, atol=1e-4 * np.abs(right).max())
    for rows in 1, 4:
        np.testing.assert_array_equal(product(x[:rows]), product(x)[:rows])
    x[0, 0, 9] = np.nan
    assert np.isnan(product(x)).all(axis=(1, 2)).tolist() == [True] + [False] * 22


def test_bfloat16_inputs_are_multiplied_exactly_and_alike_in_any_window(library):
    form, x = FORMATS["BF16"], normal(23, 1, 96)
    planes, chosen = checks.random_planes(form, 41, 96, RANDOM), np.zeros((23, 1), np.int32)
    matrix, exact = held(form, [planes], library, "bfloat16"), x.astype(jnp.bfloat16).astype(np.float32)

    def product(x):
        y = np.empty((len(x), 1, 41), np.float32)
        library.grouped_matmul(matrix.description, matrix.ordered_planes, x, chosen[: len(x)], y)
        return y

    np.testing.assert_allclose(product(exact), exact @ Tensor(form, 96, planes).values().astype(float).T, atol=1e-4)
    for rows in 1, 4:
        np.testing.assert_array_equal(product(x[:rows]), product(x)[:rows])


def test_stacks_and_experts(library):
    assert disagreement(matmul_case(FORMATS["BF16"], 21, 33, 99), Backend(library=library)) < 1e-5
    x, logits, bias = normal(24, 3, 37), normal(24, 9), normal(9)

    def compute(live):
        chosen, weights = route(logits, bias, 3, True, 2.5, live)
        return chosen, weights, mix(x, weights, live)

    assert_alike(library, 21, compute)


def test_only_chosen_experts_are_read(library):
    matrices, chosen = normal(5, 32, 8), jnp.array([[0, 3], [3, 0], [1, 2]], jnp.int32)
    matrices[[1, 2, 4]] = np.nan
    for kernels in library, None:
        stack, live = (
            held(F32, [{"codes": matrix} for matrix in matrices], kernels),
            Live(jnp.int32(2), Backend(library=kernels)),
        )
        assert np.isfinite(grouped_matmul(jnp.ones((3, 1, 8)), stack, chosen, live)[:2]).all()


def test_rowwise(library):
    x, scale = 30 * normal(8, 3, 50), normal(50)
    assert_alike(library, 5, lambda live: (rms_norm(x, scale, 1e-5, live), swiglu(x, live)))


@pytest.mark.parametrize(
    ("shape", "dtype", "skip_first"),
    [
        (KvShape(2, 20), "float32", True),
        (KvShape(2, 128), "bfloat16", False),
        (KvShape(1, 64), "int8", False),
        (KvShape(1, 44, 36), "float32", True),
    ],
)
def test_attention_over_pages_and_branches(library, shape, dtype, skip_first):
    case = attention_case(shape, dtype, 290, 3, skip_first)
    assert disagreement(case, Backend(library=library)) < (1e-5 if dtype == "float32" else 1e-3)


@pytest.mark.skipif(
    not shutil.which("qemu-aarch64") or not shutil.which("aarch64-linux-gnu-g++"), reason="needs Arm tools"
)
def test_neon_under_emulation(tmp_path):
    program, source = tmp_path / "check", Path(__file__).with_name("kernel_check.cc")
    subprocess.run(
        [
            "aarch64-linux-gnu-g++",
            *build.FLAGS,
            "-O1",
            "-march=armv8.2-a+dotprod",
            "-static",
            f"-I{build.SOURCES}",
            source,
            "-o",
            program,
        ],
        check=True,
    )
    done = subprocess.run(["qemu-aarch64", program], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("width 4: all agree\n", 0)


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("clang++"), reason="needs clang on x86-64")
@pytest.mark.parametrize("processor", ["x86-64", "alderlake", "skylake-avx512", "cooperlake -msse4a"])
def test_the_kernels_compile_for_processors_that_this_one_may_not_be(processor):
    source = Path(__file__).with_name("kernel_check.cc")
    command = ["clang++", *build.FLAGS, *f"-march={processor}".split(), "-fsyntax-only", f"-I{build.SOURCES}", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_compiler_is_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert native_library(tmp_path) is None
    assert "no-such-compiler was not found; using the plain JAX kernels" in caplog.text


def test_a_build_that_fails_its_check_is_not_used(tmp_path, cache_dir, monkeypatch, caplog):
    shutil.copytree(cache_dir / "kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("*.checked"))
    monkeypatch.setattr(checks, "open_library", lambda path: types.SimpleNamespace(path=path))
    monkeypatch.setattr(checks, "disagreement", lambda case, _: float(case is checks._row_case))
    assert native_library(tmp_path) is None
    assert "the CPU's row kernel differs from its reference by 100%; using the plain JAX kernels" in caplog.text
