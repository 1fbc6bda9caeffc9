"""Every back end's softmax router equals PyTorch's softmax and top-k."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from models.kernels import cases
from models.kernels.compilers import native_compiler
from models.kernels.cpu.backend import CpuKernels
from models.kernels.cpu.setup import build_library
from models.kernels.operands import RouterWeights
from models.kernels.reference.backend import ReferenceKernels
from models.quant.tensor import Tensor


@pytest.fixture
def kernels(request, cache_dir):
    if request.param == "cpu":
        return CpuKernels(build_library(native_compiler(), cache_dir))
    return request.getfixturevalue("cuda") if request.param == "cuda" else ReferenceKernels()


@pytest.mark.parametrize(("rows", "normalise"), [(2, True), (11, False)])
@pytest.mark.parametrize("kernels", ["reference", "cpu", "cuda"], indirect=True)
def test_a_router_without_a_bias_takes_a_softmax(kernels, rows, normalise):
    random = np.random.default_rng(0)
    matrix = random.normal(size=(70, 32)).astype(np.float32) / 4
    x = random.normal(size=(rows, 32)).astype(np.float32)
    x[0] *= 200  # Its logits overflow exp(), and all but one of its scores round to zero.
    router = RouterWeights(cases.stacked(kernels, [Tensor.of(matrix)]), bias=None, top_k=5, normalise=normalise)
    routing = kernels.route(jnp.asarray(x), router, jnp.int32(rows))

    logits = torch.from_numpy(x @ matrix.T)
    best, experts = logits.topk(5)
    np.testing.assert_array_equal(routing.experts, experts)
    expected = best.softmax(-1) if normalise else logits.softmax(-1).gather(1, experts)
    np.testing.assert_allclose(routing.weights, expected, atol=1e-5)
