"""What the products know of a format: some of it when they are compiled, and the rest as arguments."""

import functools
import hashlib

import numpy as np

from models.kernels.cuda.call import Argument
from models.kernels.cuda.layouts import RUN, ceil_div
from models.quant.formats import Format
from models.quant.grids import codebook

PLANES = "codes", "high", "signs", "tops", "scales", "minimums", "zeros", "subscales", "subminimums"


@functools.cache
def macros(form: Format) -> tuple[str, ...]:
    """The compiler's flags, for `csrc/format.h`. Formats that differ only in their arguments have the same."""
    run_bytes = {name: max(RUN // covers, 1) * dtype.itemsize for name, (covers, dtype) in form.planes().items()}
    values = {
        "kind": form.kind,
        "scale_kind": form.scale_type,
        "group": form.group,
        "subscale_kind": form.subscale_type,
        "subscale_bits": form.subscale_bits,
    }
    values |= {name: run_bytes.get(name, 0) for name in PLANES}
    return tuple(f"-DFORMAT_{name.upper()}={value}" for name, value in values.items())


@functools.cache
def kernel_suffix(form: Format) -> str:
    return f"_{form.kind}{form.bits}_{hashlib.sha256(repr(macros(form)).encode()).hexdigest()[:6]}"


def format_arguments(form: Format) -> dict[str, Argument]:
    """The fields of `Weights` in the CUDA that a format decides."""
    arguments: dict[str, Argument] = {}
    if form.quantised:
        arguments |= {"zero": form.zero, "blocks_per_run": ceil_div(RUN << 31, form.block)}
    if form.table:
        words = (np.array(form.table) + 128).astype(np.uint8).view("<u4")
        arguments |= {f"table{index}": int(word) for index, word in enumerate(words)}
    if grid := form.grid:
        arguments |= {"codebook": codebook(grid), "subscale_unit": 1 / grid.divisor}
    return arguments
