"""The CUDA kernels that Qwen3.5 and GLM-5.3-Flash add, in the emulator: each alone, and then as whole models."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.cache import DeltaShape, KvShape, Sparsity
from models.kernels import cases, recurrent_cases
from models.kernels.checks import disagreement, run_case, together
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.setup import native_library
from models.kernels.operands import DeltaInputs, DeltaWeights, IndexWeights, RouterWeights
from models.kernels.recurrent_cases import FIRST, SECOND
from models.kernels.reference.backend import ReferenceKernels
from models.kernels.select import layouts_for
from models.kernels.tape import StatePool, Tape
from models.limits import NO_PLACE
from models.quant.formats import BF16, F32
from tests import tiny, writers
from tests.engine.stage.ahead_of_time import programs_of
from tests.helpers import Stages, random_tokens
from tests.models.cuda.test_cuda_kernels import TOLERANCE, tuned


@pytest.mark.parametrize(
    "shape",
    [
        DeltaShape(2, 2, 128, 128, taps=4, by_channel=True),
        DeltaShape(4, 2, 48, 80, taps=3, by_channel=False, tiled=True),
    ],
)
def test_the_delta_rule_equals_a_reference_that_rounds_its_records_too(cuda, shape):
    case = recurrent_cases.delta_case(shape)
    np.testing.assert_allclose(run_case(case, cuda), run_case(case, ReferenceKernels("bfloat16")), atol=1e-4)


@pytest.mark.parametrize("by_channel", [False, True])
def test_a_row_has_the_same_bits_in_a_prompt_alone_in_a_tree_and_after_a_replay(cuda, by_channel):
    shape = DeltaShape(2, 1, 16, 32, taps=4, by_channel=by_channel)
    drawn = cases.Drawn(cuda)
    inputs = DeltaInputs(*(drawn.normal(12, width) for width in (96, 2 * shape.decays, 2, 64)))
    vectors = drawn.vector(96 * 4), drawn.vector(2), drawn.vector(2 * shape.decays)
    weights = DeltaWeights(*vectors, drawn.norm(32), shape, lower_bound=-0.5 * by_channel)
    records = jnp.zeros((12, 2, shape.record_size), cuda.storage("bfloat16"))
    pool = StatePool(jnp.full((3, 2, shape.state_size), np.nan), records, layers=1)
    delta_rule = jax.jit(lambda pool, tape: cuda.delta_rule(inputs, weights, pool, 0, tape))

    def run(*entries):
        nonlocal pool
        y, pool = delta_rule(pool, Tape(np.int32(len(entries)), np.resize(np.int32(entries), (16, 4))))
        return np.asarray(y)

    def chain(rows, place):
        return [(row, -1, place if row else NO_PLACE, place) for row in rows]

    prompt = run(*chain(range(12), 0))
    assert np.isfinite(prompt).all()
    np.testing.assert_array_equal([run(*chain([row], 1))[row] for row in range(7)], prompt[:7])

    # Rows 0 and 1 are wrong guesses.
    tree = [(7, 7, 1, FIRST), (0, 0, FIRST, NO_PLACE), (8, 8, FIRST, SECOND), (1, 1, FIRST, FIRST)]
    np.testing.assert_array_equal(run(*tree, (9, 9, SECOND, SECOND), (10, 10, SECOND, NO_PLACE))[7:11], prompt[7:11])
    run()
    run((-1, 7, 1, 2), (-1, 8, 2, 2))
    replayed = run((-1, 9, 2, 2), (-1, 10, 2, 2), (11, 9, 2, NO_PLACE), (-1, 9, 2, 2))
    np.testing.assert_array_equal(replayed[11], prompt[11])
    np.testing.assert_array_equal(pool.states[2], pool.states[0])


def test_gates_and_streams_equal_the_reference(cuda):
    case = together(recurrent_cases.gate_case, recurrent_cases.streams_case(2), recurrent_cases.streams_case(4, 1028))
    assert disagreement(case, cuda) < 1e-5


@pytest.mark.parametrize(("pool", "dtype", "window"), [(4, "bfloat16", 0), (2, "int8", 1)])
def test_a_pooled_indexer_selects_as_the_reference_does_on_a_card_and_on_the_cpu(cuda, cache_dir, pool, dtype, window):
    sparsity = Sparsity(heads=3, size=20, top_k=12, pool=pool)
    case = cases.attention_case(KvShape(1, 36, 36, "sparse"), dtype, 41, group=2, window=window, sparsity=sparsity)
    right = run_case(case, ReferenceKernels("float32"))
    for kernels in cuda, CpuKernels(native_library(cache_dir), "bfloat16"):
        errors = np.linalg.norm(run_case(case, kernels) - right, axis=1) / np.linalg.norm(right, axis=1)
        assert errors.max() < 0.03


def test_a_groups_key_is_the_weighted_mean_of_its_own_branch(cuda):
    sparsity = Sparsity(heads=1, size=128, top_k=4, pool=4)
    drawn = cases.Drawn(cuda)
    weights = IndexWeights(None, drawn.norm(128), None, sparsity, interleaved=True, pool_bias=drawn.vector(4 * 128))
    window = [*(cases.Row(position, 0) for position in range(4)), cases.Row(2, 0, (9,)), cases.Row(3, 0, (9, 7))]
    rows = cases.rows_of(window, np.zeros((1, 1), np.int32), padding=0)
    metadata = cuda.attention_metadata(rows, np.zeros(0, np.float32), KvShape(1, 36, 36), 1)
    empty = cuda.pool_shapes(sparsity.key_shape, "bfloat16", layers=1, pages=1).zeros()
    given = drawn.normal(6, 257)
    _, pool = cuda.select(drawn.normal(6, 128), given, weights, empty, 0, metadata)

    keys = np.asarray(cuda.rms_norm(given[:, :128], weights.key_norm, rows.live))
    stored = np.asarray(pool.arrays[0]).view(jnp.bfloat16).astype(np.float32)
    for slot, members in (3, [0, 1, 2, 3]), (7, [0, 1, 4, 5]):
        shares = np.exp(np.asarray(given)[members, 129:] + weights.pool_bias.current.reshape(4, -1))
        np.testing.assert_allclose(stored[0, slot, 0], (shares * keys[members]).sum(0) / shares.sum(0), atol=0.02)


@pytest.mark.parametrize(("size", "dtype"), [(256, "bfloat16"), (136, "int8")])
def test_wide_heads_equal_the_reference_whether_or_not_the_context_is_split(cuda, size, dtype):
    case = cases.attention_case(KvShape(1, size), dtype, context=36, group=2)
    split, whole = (run_case(case, tuned(cuda, attention_blocks=2, split_attention_rows=rows)) for rows in (64, 0))
    right = run_case(case, ReferenceKernels("float32"))
    assert np.linalg.norm(split - right) < TOLERANCE * np.linalg.norm(right)
    np.testing.assert_array_equal(split, whole)


def test_the_narrowest_products_and_the_most_experts_equal_the_reference(cuda):
    def experts(kernels):
        drawn = cases.Drawn(kernels)
        router = RouterWeights(drawn.matrix(F32, 32, 512), None, top_k=10)
        weights, norm, x = drawn.mlp(BF16, 32, 32, members=512), drawn.norm(32), drawn.normal(2, 32)
        return jnp.concatenate([kernels.moe(x[:rows], router, weights, jnp.int32(rows), norm=norm) for rows in (1, 2)])

    sizes = (1, 16384, 24), (1, 128, 1), (9, 128, 1)
    products = together(*(cases.linear_case(BF16, rows, 0, inputs, outputs) for rows, inputs, outputs in sizes))
    assert disagreement(products, cuda) < TOLERANCE
    assert disagreement(experts, cuda) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3.5-moe", "glm-5-next"])
def test_the_emulator_matches_transformers_and_has_the_same_bits_when_split(aligned, cache_dir, family):
    """The cut leaves a stage with no attention. Rounding sometimes picks another expert, which moves a row far."""
    tokens, emulated = random_tokens(33), {"device": "cuda-emulator", "dtype": "bfloat16"}
    ids, logprobs = Stages(aligned(family), cache_dir, buckets=(40,), **emulated).top(tokens, [33])
    expected = np.take_along_axis(tiny.logprobs_of(writers.oracle_of(aligned(family)), tokens), ids, axis=1)
    assert np.median(np.abs(logprobs - expected).max(axis=1)) < 0.1
    split = Stages(aligned(family), cache_dir, [2], buckets=(1, 24), **emulated)
    np.testing.assert_array_equal(split.top(tokens, [24, 7, 1, 1]), (ids, logprobs))


@pytest.mark.parametrize("model", ["qwen3.5-397b", "glm-5.3-flash"])
def test_a_layer_adds_only_launches_to_a_step(model):
    def operations(layers):
        step = programs_of(jax.devices(), layouts_for("gpu", "bfloat16"), model, "Q4_K", layers).step(1)
        return len(re.findall("= stablehlo.", step.lower(lowering_platforms=("cuda",)).as_text()))

    assert operations(4) == operations(8)
