"""Joining plans changes no result, and fetching experts changes no weight."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from models.kernels import cases
from models.kernels.cpu.layouts import Panels
from models.kernels.cuda import streaming
from models.kernels.cuda.plan import run_plan
from models.kernels.operands import MlpWeights
from models.kernels.pool import Moves
from models.kernels.residual import round_residual
from models.quant.formats import FORMATS
from models.quant.random import random_tensor


def calls(function, *arguments):
    return sum(equation.primitive is run_plan for equation in jax.make_jaxpr(function)(*arguments).eqns)


@pytest.mark.parametrize("seed", range(25))
def test_any_mix_of_plans_and_xlas_operations_gives_the_same_when_fused(cuda, seed):
    """Some update an array in place whose old value is read again, and some results are never read."""
    norm = cases.Drawn(cuda).norm(8)

    def program(x, live, pairs):
        choose, values = random.Random(seed), [x]
        operations = [
            lambda a, b: cuda.rms_norm(a, norm, live),
            lambda a, b: cuda.round_residual(a, "bfloat16", live),
            lambda a, b: cuda.move_lines(a, Moves(live, pairs)),
            lambda a, b: cuda.move_lines(a, Moves(live, pairs)),
            lambda a, b: jnp.maximum(a, -b),
        ]
        for _ in range(14):
            values.append(choose.choice(operations)(choose.choice(values[-3:]), choose.choice(values)))
        return [values[-1], *choose.sample(values, 2)]

    x = np.random.default_rng(seed).standard_normal((3, 8), np.float32)
    arguments = x, np.int32(3), np.array([[0, 1], [2, 0], [1, 2]], np.int32)
    expected = jax.jit(program)(*arguments)
    np.testing.assert_array_equal(jax.jit(lambda *own: cuda.fused(lambda: program(*own)))(*arguments), expected)
    _, copied = jax.jit(lambda *own: cuda.captured(lambda inputs: (None, program(*inputs)), own))(*arguments)
    np.testing.assert_array_equal(copied, expected)


def test_an_operation_of_xlas_splits_a_call_only_if_it_stands_between_two_plans(cuda):
    def program(x, between):
        first = cuda.round_residual(x, "int8", 1)
        return (
            cuda.round_residual(first + 1 if between else first, "int8", 1),
            cuda.round_residual(x + 1, "int8", 1),
            -first,
        )

    for between in False, True:
        assert (
            calls(lambda x, between=between: cuda.fused(lambda: program(x, between)), jnp.ones((1, 8))) == 1 + between
        )


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_the_residual_is_rounded_as_the_reference_rounds_it(cuda, dtype):
    x = np.random.default_rng(0).standard_normal((3, 300), np.float32) * np.float32([[0], [1], [1e4]])
    np.testing.assert_array_equal(cuda.round_residual(x, dtype, jnp.int32(3)), round_residual(x, dtype))


class InRam:
    def __init__(self, vector):
        self.weight_layout = lambda form: Panels(vector)


@pytest.mark.parametrize("vector", [4, 8, 16], ids=["NEON", "AVX2", "AVX-512"])
def test_every_format_arrives_from_ram_in_the_cards_layout(cuda, vector):
    for name in sorted(FORMATS.keys() - {"F32"}):
        generator = np.random.default_rng(0)
        tensors = [random_tensor(FORMATS[name], 64, 512, generator) for _ in range(2)]
        in_ram, on_card = cases.stacked(InRam(vector), tensors, 2), cases.stacked(cuda, tensors, 2)
        experts = MlpWeights((dataclasses.replace(in_ram, planes={}),), dataclasses.replace(in_ram, planes={}))
        assert streaming.can_fetch(experts)
        addresses = [0, 0, *[plane.ctypes.data for plane in in_ram.ordered_planes] * 2]
        products = cuda._products(1, np.int32(1))
        ticket = products.call.read(np.array(addresses, np.uint64).view(np.uint32))
        planes = streaming.fetch(products, experts, ticket, np.ones(1, np.int32)).down.planes
        copies = [products.call.new(np.uint32, plane.nbytes // 4) for plane in on_card.ordered_planes]
        for source, target, plane in zip(planes.values(), copies, on_card.ordered_planes, strict=True):
            products.call.launch("copy_words", source=source, target=target, words=plane.nbytes // 4)
        for copy, plane in zip(products.call.run(*copies), on_card.ordered_planes, strict=True):
            assert np.asarray(copy).tobytes() == plane.tobytes(), name
