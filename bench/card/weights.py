"""Random weights that are made on the device. A layout only reorders entries, so any entries will do."""

import dataclasses
import functools
import itertools
import math
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from models.checkpoint.load_config import LoadConfig
from models.checkpoint.loader import THREADS, Arena
from models.checkpoint.weights import Source, Stack, Weights
from models.kernels.operands import MlpWeights
from models.kernels.reference.sampling import scramble
from models.quant.formats import Format
from models.quant.matrix import Matrix
from models.quant.policy import Catalogue
from models.quant.random import float_type, holds_floats, integer_limit, random_tensor

Module = TypeVar("Module")
GAIN = 0.5  # A layer then adds little to the residual stream, and rows that differ choose different experts.


def build_random(build: Callable[[Weights], Module], catalogue: Catalogue, config: LoadConfig) -> Module:
    """On the default device."""
    return build(Weights(_RandomSource(catalogue, config)))


def random_bits(seed: Array, shape: tuple[int, ...]) -> Array:
    """A hash of each index. JAX's own generators take seconds to compile for each shape."""
    bits = seed
    for axis in range(len(shape)):
        bits = scramble(bits + lax.broadcasted_iota(jnp.uint32, shape, axis))
    return bits


def random_floats(seed: Array, shape: tuple[int, ...], floats: Any, spread: float) -> Array:
    """Uniform around zero. Sixteen-bit floats come as their bits."""
    unit = random_bits(seed, shape).astype(jnp.float32) * 2.0**-31 - 1
    values = (math.sqrt(3) * spread * unit).astype(floats)
    return lax.bitcast_convert_type(values, jnp.uint16) if values.dtype.itemsize == 2 else values


class _RandomSource(Source):
    def __init__(self, catalogue: Catalogue, config: LoadConfig) -> None:
        super().__init__(catalogue, config)
        self._arena = Arena()

    def tickets(self, experts: MlpWeights, shape: tuple[int, ...]) -> Array:
        assert self.config.offload
        (device,) = jnp.zeros(()).devices()
        return jnp.asarray(self.config.offload.keep(experts, math.prod(shape), device).reshape(*shape, -1))

    def vector(self, stack: Stack, shape: tuple[int, ...]) -> Array:
        return jnp.asarray(np.full(shape, 1 if "norm" in stack[0][0].name else 0, np.float32))

    def matrix(self, stack: Stack, abstract: Matrix, offloaded: bool) -> Matrix:
        if offloaded:
            return _in_ram(abstract, self._arena)
        seed = np.uint32(zlib.crc32(stack[0][0].name.encode()))
        shapes = tuple((name, plane.shape) for name, plane in abstract.planes.items())
        return dataclasses.replace(abstract, planes=_draw(seed, abstract.format, abstract.inputs, shapes))


def _in_ram(abstract: Matrix, arena: Arena) -> Matrix:
    """Every member is a copy of one, which is far quicker to make and no quicker to read."""
    tensor = random_tensor(abstract.format, abstract.outputs, abstract.inputs, np.random.default_rng(0), GAIN)
    planes: dict[str, Any] = {}
    with ThreadPoolExecutor(THREADS) as threads:
        for name, shape in abstract.planes.items():
            plane = planes[name] = arena.empty(shape.shape, shape.dtype)
            abstract.place(name, tensor.planes[name], plane[0])
            list(threads.map(np.copyto, plane[1:], itertools.repeat(plane[0])))
    return dataclasses.replace(abstract, planes=planes)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw(seed: Array, form: Format, inputs: int, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> dict[str, Array]:
    sample = random_tensor(form, 16, inputs, np.random.default_rng(0), GAIN)
    planes = {}
    for name, shape in shapes:
        seed = scramble(seed)
        dtype = form.planes()[name][1]
        if name == "scales" and form.scale_type == "e8m0":  # They have no sign, and so no spread around zero.
            planes[name] = jnp.full(shape, np.median(sample.planes[name]), dtype)
        elif holds_floats(form, name):
            values = sample.planes[name].view(float_type(form)).astype(np.float64)
            planes[name] = random_floats(seed, shape, float_type(form), spread=math.sqrt(np.square(values).mean()))
        elif dtype == np.uint32:
            planes[name] = random_bits(seed, shape)
        else:
            planes[name] = (random_bits(seed, shape) % integer_limit(name, dtype)).astype(dtype)
    return planes
