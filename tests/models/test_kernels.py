"""Each tuned kernel equals its reference, under each compiler and instruction set that this machine has."""

import platform
import shutil
import subprocess
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.cache import KvShape
from models.kernels import build, cases, checks
from models.kernels.checks import disagreement
from models.kernels.compilers import native_compiler
from models.kernels.cpu import setup
from models.kernels.cpu.backend import CpuKernels
from models.kernels.operands import Norm, RouterWeights
from models.kernels.reference.backend import ReferenceKernels
from models.quant.formats import F32, FORMATS
from models.quant.matrix import Vector
from models.quant.random import random_tensor
from models.quant.tensor import Tensor

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module", params=["native", "clang-avx2"])
def library(request, cache_dir):
    compiler = native_compiler()
    if request.param != "native":
        if not shutil.which("clang++") or platform.machine() != "x86_64":
            pytest.skip("needs clang on x86-64")
        compiler = ["clang++", "-mavx2", "-mfma"]
    library = setup.build_library(compiler, cache_dir)
    library.set_threads(3)
    return library


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def assert_alike(library, count, compute, tolerance=1e-4):
    """`compute(kernels, live)` returns arrays whose first `count` rows are compared."""
    tuned, plain = (compute(kernels, jnp.int32(count)) for kernels in (CpuKernels(library), ReferenceKernels()))
    for ours, reference in zip(tuned, plain, strict=True):
        np.testing.assert_allclose(ours[:count], reference[:count], atol=tolerance, rtol=tolerance)


def multiplier(kernels, tensors, chosen=None):
    matrix = cases.stacked(kernels, tensors, len(tensors))
    chosen = np.zeros((99, 1), np.int32) if chosen is None else chosen
    return lambda x: kernels.multiply_in_ram(x, matrix, chosen[: len(x)])


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_is_multiplied_by_the_exact_weights_in_any_window(library, name):
    form = FORMATS[name]
    inputs = 512 if form.quantised else 37
    tensor, x = random_tensor(form, 41, inputs, RANDOM), normal(23, 1, inputs)
    product, values = multiplier(CpuKernels(library), [tensor]), tensor.values().astype(np.float64)
    np.testing.assert_allclose(product(x), x @ values.T, atol=2e-6 * np.abs(values).sum(axis=1).max())
    for rows in 1, 2, 3:
        np.testing.assert_array_equal(product(x[:rows]), product(x)[:rows])


@pytest.mark.parametrize("name", ["BF16", "FP8", "Q5_K", "IQ2_S"])
def test_lines_placed_in_any_pieces_are_looked_up_unchanged(library, name):
    tensor = random_tensor(FORMATS[name], 41, 256, RANDOM)
    for kernels in CpuKernels(library), ReferenceKernels():
        matrix = cases.stacked(kernels, [random_tensor(FORMATS[name], 41, 256, RANDOM)])
        for plane, lines in tensor.planes.items():
            for start, end in (0, 3), (3, 41):
                matrix.place(plane, lines[start:end], matrix.planes[plane][0], start)
        np.testing.assert_array_equal(matrix.lookup(np.arange(41)), tensor.values())


@pytest.mark.parametrize("name", [name for name, form in FORMATS.items() if form.quantised and form.kind != "fp8"])
def test_rounded_inputs_are_multiplied_exactly_and_alike_in_any_window(library, name):
    form, x = FORMATS[name], RANDOM.integers(-127, 128, (23, 1, 16, 32)).astype(np.float32)
    members = [random_tensor(form, 41, 512, RANDOM) for _ in range(2)]
    for plane in members[0].planes.keys() & {"codes", "high"}:
        members[0].planes[plane][0] = 2**32 - 1  # With these, the largest sums that there can be.
    x[..., 0], x[0], x[1], x[2, :, 3] = 127, 127, -127, 0
    x = (x * 2.0 ** RANDOM.integers(-3, 3, (23, 1, 16, 1))).astype(np.float32).reshape(23, 1, 512)
    chosen = (np.arange(23, dtype=np.int32) // 2 % 3 - 1)[::-1, None]
    values = np.stack([*(tensor.values() for tensor in members), np.zeros((41, 512))])
    product = multiplier(CpuKernels(library, "bfloat16"), members, chosen)

    right = x @ values[chosen[:, 0]].swapaxes(1, 2)
    np.testing.assert_allclose(product(x), right, atol=1e-4 * np.abs(right).max())
    for rows in 1, 4:
        np.testing.assert_array_equal(product(x[:rows]), product(x)[:rows])
    x[0, 0, 9] = np.nan
    assert np.isnan(product(x)).all(axis=(1, 2)).tolist() == [True] + [False] * 22


def test_bfloat16_inputs_are_multiplied_exactly_and_alike_in_any_window(library):
    tensor, x = random_tensor(FORMATS["BF16"], 41, 96, RANDOM), normal(23, 1, 96)
    product, exact = multiplier(CpuKernels(library, "bfloat16"), [tensor]), x.astype(jnp.bfloat16).astype(np.float32)
    np.testing.assert_allclose(product(exact), exact @ tensor.values().astype(float).T, atol=1e-5)
    for rows in 1, 4:
        np.testing.assert_array_equal(product(x[:rows]), product(x)[:rows])


def test_stacks_and_experts(library):
    assert disagreement(cases.moe_case(FORMATS["BF16"], 21, hidden=33, width=99), CpuKernels(library)) < 1e-5
    x, logits = normal(24, 3, 37), normal(24, 9)
    router = RouterWeights(None, Vector(normal(9)), top_k=3, scale=2.5)

    def compute(kernels, live):
        routing = kernels.top_k_experts(logits, router, live)
        return *routing, kernels.mix(x, routing.weights, live)

    assert_alike(library, 21, compute)


def test_only_chosen_experts_are_read(library):
    matrices, chosen = normal(5, 32, 8), jnp.array([[0, 3], [3, 0], [1, 2]], jnp.int32)
    matrices[[1, 2, 4]] = np.nan
    for kernels in CpuKernels(library), ReferenceKernels():
        stack = cases.stacked(kernels, [Tensor(F32, 8, {"codes": matrix}) for matrix in matrices], 5)
        assert np.isfinite(kernels.grouped_matmul(jnp.ones((3, 1, 8)), stack, chosen, jnp.int32(2))[:2]).all()


def test_rowwise(library):
    x, norm = 30 * normal(8, 150), Norm(Vector(normal(50)), 1e-5)
    assert_alike(library, 5, lambda kernels, live: (kernels.rms_norm(x, norm, live), kernels.swiglu(x, live)))


@pytest.mark.parametrize(
    ("shape", "dtype", "window"),
    [
        (KvShape(2, 20), "float32", 2),
        (KvShape(2, 128), "bfloat16", 0),
        (KvShape(1, 64), "int8", 0),
        (KvShape(1, 44, 36), "float32", 50),
    ],
)
def test_attention_over_pages_and_branches(library, shape, dtype, window):
    case = cases.attention_case(shape, dtype, 290, 3, window)
    assert disagreement(case, CpuKernels(library)) < (1e-5 if dtype == "float32" else 5e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(("shape", "heads"), [(KvShape(2, 24), 6), (KvShape(1, 40, 32), 20)], ids=["grouped", "latent"])
def test_a_rows_attention_has_the_same_bits_in_any_window_on_any_branch_and_threads(library, shape, heads, dtype):
    """Its branch crosses from one share to the next. Slots that it does not see hold NaN."""
    kernels, length, fork, spare = CpuKernels(library), 520, 505, 34 * 16
    qkv, tables = normal(length, (heads + shape.entries) * shape.size), np.arange(40, dtype=np.int32)[None]

    @jax.jit
    def attend(pool, x, rows):
        metadata = kernels.attention_metadata(rows, np.ones(4, np.float32), shape, heads)
        return kernels.paged_attention(x, pool, 0, metadata, 0.3)

    def run(pool, window, x, threads):
        library.set_threads(threads)
        y, pool = attend(pool, x, cases.rows_of(window, tables, padding=0))
        return np.asarray(y), pool

    chain = [cases.Row(position, 0) for position in range(length)]
    _, stale = run(kernels.pool_shapes(shape, dtype, layers=1, pages=40).zeros(), chain, qkv * np.nan, 1)
    right, pool = run(stale, chain, qkv, 1)
    assert np.isfinite(right).all()
    for threads in 2, 7:
        np.testing.assert_array_equal(run(stale, chain, qkv, threads)[0], right)
        np.testing.assert_array_equal(run(pool, chain[-1:], qkv[-1:], threads)[0], right[-1:])
    slots = (spare + RANDOM.permutation(32)).tolist()
    branch = [cases.Row(position, 0, tuple(slots[: position - fork + 1])) for position in range(fork, length)]
    tree = [*chain[fork : fork + 3], cases.Row(fork, 0, (slots[-1],)), *branch]
    y, _ = run(pool, tree, np.concatenate([qkv[:4] * np.nan, qkv[fork:]]), 3)
    np.testing.assert_array_equal(y[4:], right[fork:])


def test_sixteen_bit_kv_is_closer_than_bfloat16_even_beside_a_huge_feature(library):
    shape, rows = KvShape(1, 64), cases.rows_of([cases.Row(n, 0) for n in range(300)], np.arange(19)[None], padding=0)
    qkv = normal(300, 4 * 64)
    qkv[:, [128, 192]] += 50

    def attend(kernels, dtype):
        metadata = kernels.attention_metadata(jax.tree.map(jnp.int32, rows), np.ones(4, np.float32) / 999, shape, 2)
        pool = kernels.pool_shapes(shape, dtype, layers=1, pages=19).zeros()
        return np.asarray(kernels.paged_attention(jnp.asarray(qkv), pool, 0, metadata, 0.125)[0])

    right = attend(ReferenceKernels(), "float32")
    ours, rounded = (attend(kernels, "bfloat16") for kernels in (CpuKernels(library), ReferenceKernels()))
    assert np.linalg.norm(ours - right) < np.linalg.norm(rounded - right) / 2


def check_alone(folder, compiler, *launcher, arguments=()):
    program, source = folder / "check", Path(__file__).with_name("kernel_check.cc")
    subprocess.run([*compiler, *build.FLAGS, "-O1", f"-I{setup.SOURCES}", source, "-o", program], check=True)
    done = subprocess.run([*launcher, program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(
    not shutil.which("qemu-aarch64") or not shutil.which("aarch64-linux-gnu-g++"), reason="needs Arm tools"
)
def test_neon_and_i8mm_under_emulation(tmp_path):
    compiler = "aarch64-linux-gnu-g++", "-march=armv8.2-a+dotprod+i8mm", "-static"
    assert check_alone(tmp_path, compiler, "qemu-aarch64") == "width 4, a matrix unit of 2 rows: all agree\n"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_a_model_of_amx_gives_the_same_bits_and_64_threads_have_enough_tasks(tmp_path):
    said = check_alone(tmp_path, [*native_compiler(), "-DWITH_TILE_MODEL"], arguments=["many"])
    assert said.endswith("a matrix unit of 16 rows: all agree\n")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86-64")
def test_amxs_instructions_assemble(tmp_path):
    source = tmp_path / "tiles.cc"
    use = "void use(Matrix& m, Block* x, Vec* y) { multiply_blocks(IntegerDecoder<6>(m, 0), m, 0, x, 40, y); }"
    source.write_text(f'#include "integers.h"\nusing namespace farstage;\n{use}\n')
    flags = *build.FLAGS, "-march=sapphirerapids", f"-I{setup.SOURCES}"
    subprocess.run([native_compiler()[0], *flags, "-c", source, "-o", tmp_path / "tiles.o"], check=True)
    assert "tdpbsud" in subprocess.check_output(["objdump", "-d", tmp_path / "tiles.o"], text=True)


@pytest.mark.parametrize(
    ("saves", "is_right", "is_used"), [(True, True, True), (False, True, False), (True, False, False)]
)
def test_a_matrix_unit_is_used_only_if_it_gives_the_same_bits_sooner(library, monkeypatch, saves, is_right, is_used):
    state = types.SimpleNamespace(is_on=False, now=0.0)

    def multiply(*_):
        state.now += 1 if state.is_on == saves else 2
        return np.full(3, state.is_on and not is_right)

    monkeypatch.setattr(library, "use_matrix_unit", lambda wanted: setattr(state, "is_on", wanted))
    monkeypatch.setattr(CpuKernels, "multiply_in_ram", multiply)
    monkeypatch.setattr(setup, "time", types.SimpleNamespace(perf_counter=lambda: state.now))
    assert setup._matrix_unit_pays(library) == is_used


@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("clang++"), reason="needs clang on x86-64")
@pytest.mark.parametrize("processor", ["x86-64", "alderlake", "skylake-avx512", "cooperlake -msse4a"])
def test_the_kernels_compile_for_processors_that_this_one_may_not_be(processor):
    source = Path(__file__).with_name("kernel_check.cc")
    command = ["clang++", *build.FLAGS, *f"-march={processor}".split(), "-fsyntax-only", f"-I{setup.SOURCES}", source]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_compiler_is_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert setup.native_library(tmp_path) is None
    assert "no-such-compiler was not found; using the plain JAX kernels" in caplog.text


def test_a_build_that_fails_its_check_is_not_used(tmp_path, cache_dir, monkeypatch, caplog):
    shutil.copytree(cache_dir / "kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("*.checked"))
    monkeypatch.setattr(setup, "open_library", lambda path: types.SimpleNamespace(path=path))
    monkeypatch.setattr(checks, "disagreement", lambda case, _: float(case is cases.sampler_case))
    assert setup.native_library(tmp_path) is None
    assert "the CPU's sampler kernel differs from its reference by 100%; using the plain JAX kernels" in caplog.text
