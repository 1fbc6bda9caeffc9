"""GLM-5 and MiniMax-M3 equal transformers at contexts well past their selections."""

import numpy as np
import pytest

from models.cache import KvShape, Sparsity
from models.kernels import cases
from models.kernels.checks import disagreement
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.setup import native_library
from tests import tiny
from tests.helpers import Stages, assert_matches, random_tokens

CHUNKS = (64, 1, 7, 20, 58)
TOKENS = random_tokens(sum(CHUNKS))


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_the_reference_matches_transformers_when_split(checkpoint, cache_dir, family):
    model, folder = checkpoint(family)
    assert_matches(model, TOKENS, *Stages(folder, cache_dir, [1], tuned=False).top(TOKENS, CHUNKS), 2e-4)


@pytest.mark.parametrize("family", tiny.SPARSE)
def test_the_cpu_matches_transformers_and_no_cut_or_window_changes_a_bit(checkpoint, cache_dir, family):
    model, folder = checkpoint(family)
    whole = Stages(folder, cache_dir, buckets=(1,)).top(TOKENS, [1] * len(TOKENS))
    assert_matches(model, TOKENS, *whole, 2e-4)
    np.testing.assert_array_equal(Stages(folder, cache_dir, [1, 3]).top(TOKENS, CHUNKS), whole)


SHAPES = [
    (KvShape(1, 44, 36, "sparse"), Sparsity(heads=19, size=20, top_k=300), 700, 0),
    (KvShape(1, 44, 36, "sparse"), Sparsity(heads=3, size=20, top_k=9), 60, 30),
    (KvShape(2, 20, access="sparse"), Sparsity(heads=2, size=20, top_k=3, block=32, local=2, by_head=True), 200, 0),
    (KvShape(2, 20, access="sparse"), None, 300, 270),
]


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize(("shape", "sparsity", "context", "window"), SHAPES)
def test_the_cpu_kernels_break_ties_as_the_reference_does(cache_dir, shape, sparsity, context, window, dtype):
    case = cases.attention_case(shape, dtype, context, window=window, sparsity=sparsity)
    assert disagreement(case, CpuKernels(native_library(cache_dir), "bfloat16")) < 0.02


@pytest.mark.parametrize(
    ("shape", "sparsity", "dtype", "window"),
    [
        (KvShape(1, 44, 36, "sparse"), Sparsity(heads=19, size=20, top_k=35), "bfloat16", 50),
        (
            KvShape(2, 20, access="sparse"),
            Sparsity(heads=2, size=20, top_k=3, block=16, local=1, by_head=True),
            "int8",
            0,
        ),
    ],
)
def test_the_cuda_kernels_break_ties_as_the_reference_does(cuda, shape, sparsity, dtype, window):
    assert disagreement(cases.attention_case(shape, dtype, 70, group=2, window=window, sparsity=sparsity), cuda) < 0.02
