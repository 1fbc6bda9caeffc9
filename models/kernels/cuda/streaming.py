"""Brings a layer's experts from RAM to the card, for a prompt's rows. `csrc/fetch.h` says what a strip is.

The card has room for one layer: a place for its gate and up matrices, and one for its down matrices. Each is refilled
with the next layer's as soon as its product is done, and so the bus is never idle.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from models.kernels.cuda.layouts import LOAD_BYTES, PANEL, RUN, Fragments, part_entries
from models.kernels.cuda.plan import ALIGNMENT, Pointer
from models.kernels.cuda.products import Products
from models.kernels.mailbox import ADDRESS_BYTES, FIRST_PLANE
from models.kernels.operands import MlpWeights
from models.kernels.rows import Streamed
from models.quant.formats import Format
from models.quant.matrix import Layout, Matrix

MOST_STRIP_BYTES = 512
FETCHING_BLOCKS = 16  # Each has 32 kB in flight, which together is several times what a bus needs.


@dataclasses.dataclass(frozen=True)
class Strip:
    outputs: int
    entries: int  # Of each output.
    source_panel: int  # The outputs of a panel in RAM.
    sources: tuple[int, ...]  # For each of its bytes on the card, that byte's place in RAM.


def can_fetch(experts: MlpWeights) -> bool:
    """Whether every plane is whole strips, as it is in every released model."""
    for matrix in *experts.gate_up, experts.down:
        for name, (covers, _) in matrix.format.planes().items():
            strip = _strip(matrix.layout, matrix.format, name)
            if matrix.inputs % RUN or matrix.outputs % strip.outputs or matrix.inputs // covers % strip.entries:
                return False
    return True


def fetch(products: Products, experts: MlpWeights, ticket: Pointer, streamed: Streamed) -> MlpWeights:
    """`experts` has no planes, and the result has pointers for them."""
    addresses = ticket.plus(FIRST_PLANE * ADDRESS_BYTES)
    gate_up = _fetch(products, "gate and up", experts.gate_up, addresses, streamed)
    addresses = addresses.plus(sum(len(matrix.format.planes()) for matrix in gate_up) * ADDRESS_BYTES)
    (down,) = _fetch(products, "down", [experts.down], addresses, streamed)
    return MlpWeights(gate_up, down, experts.gating)


def _fetch(
    products: Products, place: str, matrices: Sequence[Matrix], addresses: Pointer, streamed: Streamed
) -> tuple[Matrix, ...]:
    shapes = tuple((each.layout, each.format, each.inputs, each.members * each.outputs) for each in matrices)
    table, size = _table(shapes)
    fetched = products.call.new(np.uint8, size)
    products.call.prefetch(
        place,
        "fetch_experts",
        live=products.live,
        streamed=streamed,
        addresses=addresses,
        planes=table,
        plane_count=len(table),
        blocks=FETCHING_BLOCKS,
        fetched=fetched,
    )
    starts = (fetched.plus(LOAD_BYTES * int(start)) for start in table[:, 0])
    on_card = []
    for matrix in matrices:
        planes: dict[str, Any] = {name: next(starts) for name in matrix.format.planes()}
        on_card.append(dataclasses.replace(matrix, planes=planes, layout=Fragments()))
    return tuple(on_card)


@functools.cache
def _table(shapes: tuple[tuple[Layout, Format, int, int], ...]) -> tuple[np.ndarray, int]:
    """A `FetchedPlane` of the CUDA for each plane of matrices with so many inputs and outputs, and their bytes."""
    lines = []
    size = 0
    for layout, form, inputs, outputs in shapes:
        for name, (covers, dtype) in form.planes().items():
            strip = _strip(layout, form, name)
            line_strips = inputs // covers // strip.entries
            plane_bytes = outputs // strip.outputs * line_strips * len(strip.sources)
            runs = (panel * strip.entries * dtype.itemsize // LOAD_BYTES for panel in (strip.source_panel, PANEL))
            fields = size // LOAD_BYTES, plane_bytes // LOAD_BYTES, line_strips, len(strip.sources) // LOAD_BYTES, *runs
            lines.append([*fields, *strip.sources, *[0] * (MOST_STRIP_BYTES - len(strip.sources))])
            size += plane_bytes + -plane_bytes % ALIGNMENT
    return np.array(lines, np.uint32), size


@functools.cache
def _strip(layout: Layout, form: Format, name: str) -> Strip:
    """Found by placing numbered bytes in both layouts."""
    covers, dtype = form.planes()[name]
    source_panel = layout.plane(form, name, covers, 1).shape[-1]
    outputs = math.lcm(source_panel, PANEL)
    entries = max(part_entries(form, name), LOAD_BYTES // (source_panel * dtype.itemsize))
    numbers = np.arange(outputs * entries * dtype.itemsize).reshape(outputs, -1)

    def placed(own: Layout, shape: tuple[int, ...]) -> np.ndarray:
        digits = np.empty((2, *shape), dtype)
        for into, digit in zip(digits, np.divmod(numbers, 256), strict=True):
            own.place(form, name, digit.astype(np.uint8).view(dtype), into, 0)
        high, low = digits.view(np.uint8).reshape(2, -1).astype(int)
        in_order: np.ndarray = 256 * high + low
        return in_order

    in_ram = placed(layout, (outputs // source_panel, entries, source_panel))
    on_card = placed(
        Fragments(), (outputs // PANEL, entries // part_entries(form, name), PANEL, part_entries(form, name))
    )
    return Strip(outputs, entries, source_panel, tuple(np.argsort(in_ram)[on_card].tolist()))
