"""The CUDA kernels' weights and KV."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from models.cache import KvShape
from models.kernels.pool import Pool
from models.kernels.storage import as_bits, floats
from models.limits import PAGE_SIZE
from models.quant.formats import Format

PANEL = 16  # Outputs that a warp multiplies together.
RUN = 32  # Inputs that one lane multiplies in a row.
CHUNK_RUNS = 4
CHUNK = CHUNK_RUNS * RUN
LOAD_BYTES = 16  # The most that a lane loads at once.
CODE_PLANES = "codes", "high", "signs"

HEAD_SIZES = 64, 128, 256  # That attention is compiled for. Smaller heads are padded.
LATENT_RANK = 512
LATENT_ROTATED = 64
INDEX_SIZE = 128  # `kIndexSize` in the CUDA. Smaller index keys are padded.
MOST_INDEX_HEADS = 32


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclasses.dataclass(frozen=True)
class Fragments:
    """A plane is [panels, parts, outputs of a panel, entries of a part]. `csrc/staging.h` reads this layout.

    Entries keep their bits, so a matrix is as large as its planes.
    """

    def plane(self, form: Format, name: str, inputs: int, outputs: int) -> jax.ShapeDtypeStruct:
        covers, dtype = form.planes()[name]
        part = part_entries(form, name)
        parts = round_up(inputs, RUN) // covers // part
        return jax.ShapeDtypeStruct((ceil_div(outputs, PANEL), parts, PANEL, part), dtype)

    def place(self, form: Format, name: str, lines: np.ndarray, into: np.ndarray, start: int) -> None:
        _, count, _, part = into.shape
        if padding := count * part - lines.shape[1]:
            lines = np.pad(lines, ((0, 0), (0, padding)))
        whole_part = np.dtype((np.void, part * lines.itemsize))  # NumPy moves these several times faster.
        parts = np.ascontiguousarray(lines).view(whole_part)
        by_output = into.view(whole_part)[..., 0]
        for output in range(PANEL):
            skipped = (output - start) % PANEL
            own = parts[skipped::PANEL]
            first = (start + skipped) // PANEL
            by_output[first : first + len(own), :, _place(name, output)] = own

    def lines(self, form: Format, name: str, plane: Array, outputs: Int[Array, "rows"]) -> Array:
        return jnp.asarray(plane)[0, outputs // PANEL, :, _place(name, outputs % PANEL)].reshape(len(outputs), -1)


def part_entries(form: Format, name: str) -> int:
    """A part is what one lane loads at once: some or all of a run's codes, or one factor."""
    covers, dtype = form.planes()[name]
    return min(RUN // covers, LOAD_BYTES // dtype.itemsize) if name in CODE_PLANES else 1


def _place(name: str, output: Any) -> Any:
    """Within a panel. A lane owns outputs g and g + 8, and loads both their factors together."""
    return output if name in CODE_PLANES else output % 8 * 2 + output // 8


def key_size(shape: KvShape) -> int:
    """Of a query or a key, with its padding."""
    if shape.access == "index":
        return INDEX_SIZE
    if shape.latent:
        return LATENT_RANK + LATENT_ROTATED
    return next((size for size in HEAD_SIZES if size >= shape.size), shape.size)


def value_size(shape: KvShape) -> int:
    return LATENT_RANK if shape.latent else key_size(shape)


def pool_shapes(shape: KvShape, dtype: str, layers: int, pages: int) -> Pool:
    """[pages, page, heads, line], where a line is a key and then a value, or a latent and then its rotated key.

    An int8 pool also has a scale for each key and each value.
    """
    slots = layers * pages, PAGE_SIZE, shape.heads
    entries = shape.entries // shape.heads
    arrays = [jax.ShapeDtypeStruct((*slots, entries * key_size(shape)), as_bits(dtype))]
    if dtype == "int8":
        arrays.append(floats(*slots, entries))
    return Pool(tuple(arrays), shape, layers)
