"""The CUDA kernels' weights and KV."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from models.config import KvShape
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

HEAD_SIZES = 64, 128  # That attention is compiled for. Smaller heads are padded.
LATENT_RANK = 512
LATENT_ROTATED = 64


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


@dataclasses.dataclass(frozen=True)
class Fragments:
    """A plane is [panels, parts, entries of a part], with the parts in the order in which a warp's lanes load them.

    Entries keep their bits, so a matrix is as large as its planes. `csrc/planes.h` reads this layout.
    """

    def plane(self, form: Format, name: str, inputs: int, outputs: int) -> jax.ShapeDtypeStruct:
        covers, dtype = form.planes()[name]
        part = _part_entries(form, name)
        parts = round_up(inputs, RUN) // covers // part
        return jax.ShapeDtypeStruct((ceil_div(outputs, PANEL), PANEL * parts, part), dtype)

    def place(self, form: Format, name: str, lines: np.ndarray, into: np.ndarray, start: int) -> None:
        _, panel_parts, part = into.shape
        if padding := panel_parts // PANEL * part - lines.shape[1]:
            lines = np.pad(lines, ((0, 0), (0, padding)))
        parts = lines.reshape(len(lines), -1, part)
        places = _places(form, name, panel_parts // PANEL)

        # Whole panels are gathered, which is several times faster than scattering lines.
        before = min(-start % PANEL, len(lines))
        panels = (len(lines) - before) // PANEL
        end = before + panels * PANEL
        first = ceil_div(start, PANEL)
        whole = parts[before:end].reshape(panels, panel_parts, part)
        np.take(whole, np.argsort(places, axis=None), axis=1, out=into[first : first + panels], mode="clip")
        for line in *range(before), *range(end, len(lines)):
            panel, output = divmod(start + line, PANEL)
            into[panel, places[output]] = parts[line]

    def lines(self, form: Format, name: str, plane: Array, outputs: Int[Array, "rows"]) -> Array:
        places = jnp.asarray(_places(form, name, plane.shape[2] // PANEL))
        parts = jnp.asarray(plane)[0, outputs[:, None] // PANEL, places[outputs % PANEL]]
        return parts.reshape(len(outputs), -1)


def _part_entries(form: Format, name: str) -> int:
    """A part is what one lane loads at once: some or all of a run's codes, or one factor."""
    covers, dtype = form.planes()[name]
    return min(RUN // covers, LOAD_BYTES // dtype.itemsize) if name in CODE_PLANES else 1


@functools.cache
def _places(form: Format, name: str, parts: int) -> Int[np.ndarray, "panel parts"]:
    """Where in a panel each part of each output's line goes."""
    output = np.arange(PANEL, dtype=np.int32)[:, None]
    index = np.arange(parts, dtype=np.int32)
    if name not in CODE_PLANES:  # A lane owns outputs g and g + 8, and loads both their factors together.
        return index * PANEL + output % 8 * 2 + output // 8

    run_parts = RUN // form.planes()[name][0] // _part_entries(form, name)
    run, part = np.divmod(index, run_parts)
    first_run = run - run % CHUNK_RUNS
    width = np.minimum(parts // run_parts - first_run, CHUNK_RUNS)
    places: np.ndarray = first_run * run_parts * PANEL + (part * PANEL + output) * width + run % CHUNK_RUNS
    return places


def key_size(shape: KvShape) -> int:
    """Of a query or a key, with its padding."""
    return LATENT_RANK + LATENT_ROTATED if shape.latent else round_up(shape.size, HEAD_SIZES[0])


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
