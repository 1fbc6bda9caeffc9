"""The dense product, and the layout of its weights.

The reference keeps a matrix as [outputs, inputs]. The tuned kernel packs it in panels of two vectors
of outputs: [panels, inputs, vector, 2] in bfloat16, where one word holds a value of each vector, and
[panels, inputs, 2, vector] in float32.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from models.kernels.library import Library, Live, floats
from models.kernels.storage import widen


def matmul(x: Float[Array, "rows inputs"], weight: Array, outputs: int, live: Live) -> Float[Array, "rows outputs"]:
    if live.library:
        return live.call("matmul", floats(len(x), outputs), x, weight)
    return reference(x, weight)


def reference(x: Float[Array, "rows inputs"], weight: Array) -> Float[Array, "rows outputs"]:
    if weight.dtype == jnp.float32:
        return jnp.einsum("ri,oi->ro", x, weight, precision=lax.Precision.HIGHEST)
    if jax.default_backend() != "cpu":
        narrow = lax.bitcast_convert_type(weight, jnp.bfloat16)
        return jnp.einsum("ri,oi->ro", x.astype(jnp.bfloat16), narrow, preferred_element_type=jnp.float32)
    # XLA's CPU back end is ten times slower on one row of a narrow product than on two.
    padded = jnp.pad(x, ((0, 1 if len(x) == 1 else 0), (0, 0)))
    return jnp.einsum("ri,oi->ro", padded, widen(weight))[: len(x)]


def lookup(weight: Array, indices: Int[Array, "rows"], live: Live) -> Float[Array, "rows inputs"]:
    """Rows of the matrix, so that a tied embedding and head can be one array."""
    if not live.library:
        return widen(weight[indices])
    width = live.library.vector_width
    panel, vector, column = indices // (2 * width), indices // width % 2, indices % width
    if weight.dtype == jnp.uint16:
        return widen(weight[panel, :, column, vector])
    return weight[panel, :, vector, column]


def packed_shape(outputs: int, inputs: int, storage: np.dtype, library: Library | None) -> tuple[int, ...]:
    if not library:
        return outputs, inputs
    width = library.vector_width
    return -(-outputs // (2 * width)), inputs, *((width, 2) if storage == np.uint16 else (2, width))


def pack(matrix: np.ndarray, into: np.ndarray, library: Library | None) -> None:
    """Writes an [outputs, inputs] matrix into an array of its `packed_shape`."""
    if not library:
        into[...] = matrix
        return
    width = library.vector_width
    if missing := -len(matrix) % (2 * width):
        matrix = np.pad(matrix, ((0, missing), (0, 0)))
    vectors = matrix.reshape(len(into), 2, width, -1)
    for vector in range(2):
        target = into[..., vector] if matrix.dtype == np.uint16 else into[:, :, vector]
        target[...] = vectors[:, vector].swapaxes(1, 2)
