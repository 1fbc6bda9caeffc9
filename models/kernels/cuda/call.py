"""Builds the plan of one operation."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from models.kernels.cuda.plan import Launch, LaunchPlan, Pointer, Space, run_plan
from models.quant.matrix import LayerIndex

# An array stands for a pointer to its start, and None or an empty array for a null pointer.
Argument = Pointer | Array | np.ndarray | int | float | None


class Call:
    def __init__(self, target: str, overlap: bool) -> None:
        self._target = target
        self.overlap = overlap
        self._operands: list[Any] = []
        self._buffers: list[jax.ShapeDtypeStruct] = []  # `run` decides which are results, and which scratch.
        self._aliases: dict[int, int] = {}
        self._launches: list[Launch] = []

    def read(self, array: Array | np.ndarray) -> Pointer:
        for buffer, operand in enumerate(self._operands):
            if operand is array:
                return Pointer(Space.OPERAND, buffer)
        self._operands.append(array)
        return Pointer(Space.OPERAND, len(self._operands) - 1)

    def new(self, dtype: Any, *shape: int) -> Pointer:
        self._buffers.append(jax.ShapeDtypeStruct(shape, dtype))
        return Pointer(Space.SCRATCH, len(self._buffers) - 1)

    def update(self, array: Array) -> Pointer:
        """A result that starts as this array, in the same memory."""
        result = self.new(array.dtype, *array.shape)
        self._aliases[self.read(array).buffer] = result.buffer
        return result

    def launch(self, kernel: str, **arguments: Argument) -> None:
        given = (
            (name, value if isinstance(value, Pointer | int | float) else self.read(value))
            for name, value in arguments.items()
            if value is not None and getattr(value, "size", None) != 0
        )
        self._launches.append(Launch(kernel, tuple(given)))

    def prefetch(self, place: str, kernel: str, **arguments: Argument) -> None:
        """See `Launch.prefetches_into`."""
        self.launch(kernel, **arguments)
        self._launches[-1] = self._launches[-1]._replace(prefetches_into=place)

    def run(self, *wanted: Pointer, merges: bool = True) -> list[Array]:
        """Emits the call, and returns the whole buffers that these point into."""
        results = [pointer.buffer for pointer in wanted]
        scratch = [buffer for buffer in range(len(self._buffers)) if buffer not in results]
        places = {(Space.OPERAND, n): Pointer(Space.OPERAND, n) for n in range(len(self._operands))}
        for space, buffers in (Space.RESULT, results), (Space.SCRATCH, scratch):
            places |= {(Space.SCRATCH, buffer): Pointer(space, n) for n, buffer in enumerate(buffers)}
        plan = LaunchPlan(
            self._target,
            self.overlap,
            launches=tuple(launch.moved(places) for launch in self._launches),
            results=tuple(self._buffers[buffer] for buffer in results),
            scratch=tuple(size_of(self._buffers[buffer]) for buffer in scratch),
            aliases=tuple((operand, results.index(buffer)) for operand, buffer in self._aliases.items()),
            merges=merges,
        )
        return list(run_plan.bind(*self._operands, plan=plan))


def size_of(array: Any) -> int:
    """In bytes."""
    return int(math.prod(array.shape) * array.dtype.itemsize)


def byte_offset(stack: Array, index: LayerIndex | None) -> int:
    """Of one entry along an array's first axis. Layers are unrolled, so the index is known while tracing."""
    return int(index or 0) * math.prod(stack.shape[1:]) * stack.dtype.itemsize
