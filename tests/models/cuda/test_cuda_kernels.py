"""Each CUDA kernel, in the emulator, equals its reference; and kernels for different windows give the same bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.cache import KvShape
from models.checkpoint.weights import bytes_of
from models.kernels import cases
from models.kernels.checks import disagreement, run_case, together
from models.kernels.cuda.tuning import Tuning
from models.kernels.operands import MlpWeights, RouterWeights
from models.quant.formats import BF16, F32, FORMATS
from models.quant.matrix import Vector
from models.quant.random import random_tensor
from models.quant.tensor import Tensor

WEIGHT_FORMATS = [name for name in FORMATS if name != "F32"]  # Only routers are float32.
TOLERANCE = 0.008


def tuned(kernels, **choices):
    return dataclasses.replace(kernels, tuning=Tuning(**choices))


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_every_product_kernel_multiplies_by_the_right_weights_and_gives_a_row_the_same_bits(cuda, name):
    """The last chunk of the inputs and the last panel of the outputs are both ragged."""
    generator = np.random.default_rng(0)
    inputs = {1: 596, 32: 608, 64: 576}[FORMATS[name].unit]
    tensor = random_tensor(FORMATS[name].cut(inputs), 41, inputs, generator)
    matrix = cases.stacked(cuda, [tensor])
    x = generator.standard_normal((130, inputs), np.float32)

    @jax.jit
    def products(matrix, x):
        return [cuda.linear(x[:rows], [matrix], jnp.int32(rows)) for rows in (1, 8, 40, 130)]

    *narrow, wide = products(matrix, x)
    right = x @ tensor.values().astype(np.float64).T
    assert (np.linalg.norm(wide - right, axis=0) < 2 * TOLERANCE * np.linalg.norm(right, axis=0)).all()
    for y in narrow:
        np.testing.assert_array_equal(y, wide[: len(y)])


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_a_matrix_keeps_its_size_and_its_exact_values_however_it_arrives(cuda, name):
    generator = np.random.default_rng(0)
    inputs = 320 if FORMATS[name].unit == 64 else 352
    form = FORMATS[name].cut(inputs)
    tensor = random_tensor(form, 80, inputs, generator)
    matrix = cases.stacked(cuda, [random_tensor(form, 80, inputs, generator)])
    for plane, lines in tensor.planes.items():
        for start, end in (0, 3), (3, 5), (5, 70), (70, 80):
            matrix.place(plane, lines[start:end], matrix.planes[plane][0], start)
    np.testing.assert_array_equal(jax.jit(type(matrix).lookup)(matrix, np.arange(80)), tensor.values())
    assert bytes_of(matrix) == sum(plane.nbytes for plane in tensor.planes.values())


@pytest.mark.parametrize(("name", "width"), [("Q6_K", 96), ("F16", 44)], ids=["fused SwiGLU", "ragged"])
def test_experts_equal_the_reference(cuda, name, width):
    windows = (cases.moe_case(FORMATS[name], rows, padding, 160, width) for rows, padding in ((1, 0), (5, 3), (70, 2)))
    assert disagreement(together(*windows), cuda) < TOLERANCE


def test_no_choice_of_tiles_changes_a_bit(cuda):
    unlike_shared = cases.moe_case(FORMATS["Q6_K"], 1, 0, hidden=160, width=96, shared_width=64)
    one_row = together(cases.linear_case(BF16, 1, 0), cases.moe_case(BF16, 1, 0, width=256), unlike_shared)
    np.testing.assert_array_equal(run_case(one_row, tuned(cuda, fused_rows=0)), run_case(one_row, cuda))

    many = cases.moe_case(FORMATS["Q4_K"], rows=37)
    narrow = tuned(cuda, few_picks=99)
    wide = tuned(cuda, streamed_picks=0, streamed_rows=0)
    for kernels in narrow, wide:
        np.testing.assert_array_equal(run_case(many, kernels), run_case(many, cuda))

    # Twice as many spans as shares, so that a share has several.
    attention = cases.attention_case(KvShape(2, 32), "bfloat16", context=200, group=2)
    split, whole = (tuned(cuda, attention_blocks=6, split_attention_rows=rows) for rows in (999, 0))
    np.testing.assert_array_equal(run_case(attention, split), run_case(attention, whole))


def test_the_wide_tiles_of_a_long_prompt_change_no_bit(cuda, monkeypatch):
    case = cases.attention_case(KvShape(1, 128), "int8", context=100, group=3)
    narrow = run_case(case, cuda)
    monkeypatch.setattr("models.kernels.cuda.attention.WIDE_TILE_ROWS", 1)
    np.testing.assert_array_equal(run_case(case, cuda), narrow)


def test_only_chosen_experts_are_read(cuda):
    def stack(outputs, inputs):
        values = np.ones((5, outputs, inputs), jnp.bfloat16)
        values[[1, 2, 4]] = np.nan
        return cases.stacked(cuda, [Tensor.of(member) for member in values], members=5)

    router = cases.stacked(cuda, [Tensor(F32, 32, {"codes": np.zeros((5, 32), np.float32)})])
    prefers = Vector(np.array([1, 0, 0, 1, 0], np.float32))
    experts = MlpWeights((stack(64, 32),), stack(32, 32))
    norm = cases.Drawn(cuda).norm(32)
    y = cuda.moe(jnp.ones((8, 32)), RouterWeights(router, prefers, top_k=2), experts, jnp.int32(3), norm=norm)
    assert np.isfinite(y[:3]).all()


@pytest.mark.parametrize(
    ("shape", "dtype", "window"),
    [
        (KvShape(2, 20), "int8", 2),
        (KvShape(8, 128), "bfloat16", 0),
        (KvShape(1, 44, 36), "bfloat16", 50),
        (KvShape(1, 576, 512), "int8", 0),
    ],
)
def test_attention_over_pages_and_branches(cuda, shape, dtype, window):
    case = cases.attention_case(shape, dtype, context=100, group=3, window=window)
    assert disagreement(case, tuned(cuda, attention_blocks=3)) < TOLERANCE
