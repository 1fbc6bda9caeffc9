"""The exact values that a format's planes stand for. This is the definition that every kernel is held to."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax import lax

from models.quant.formats import NUMBERS, WORD, Format, Kind
from models.quant.grids import Grid, codebook


def dequantise(form: Format, planes: Mapping[str, Any], xp: Any) -> Any:
    """Float32 [inputs, outputs], from planes with the outputs last. `xp` is NumPy or JAX's, also inside a kernel."""
    if not form.quantised:
        return planes["codes"].view(NUMBERS[form.kind]).astype(np.float32)
    codes = _grid_codes(form.grid, planes, xp) if form.grid else _unpack(planes["codes"], form.low_bits, xp)
    if "high" in planes:
        codes |= _unpack(planes["high"], form.bits - form.low_bits, xp) << form.low_bits

    def factor(name: str) -> Any:
        value = _widen(planes[name], form.scale_type, xp)
        if form.group:
            fine = _subscales(form, planes[f"sub{name}"], xp)
            value = _repeat(value, len(fine), xp) * fine
        return _repeat(value, len(codes), xp)

    if form.kind == "fp8":
        values = _small_float(codes, 4, 3, xp)
    elif form.table:
        values = _from_table(form.table, codes, xp).astype(np.float32)
    elif form.zeros:
        values = (codes - _repeat(planes["zeros"].astype(np.int32), len(codes), xp)).astype(np.float32)
    else:
        values = (codes - form.zero).astype(np.float32)
    return values * factor("scales") - factor("minimums") if form.minimums else values * factor("scales")


def _grid_codes(grid: Grid, planes: Mapping[str, Any], xp: Any) -> Any:
    indexes = _unpack(planes["codes"], 8, xp)
    if grid.top_bits:
        indexes |= _fields(planes["tops"], grid.top_bits, WORD // grid.width, xp) << 8
    words = xp.asarray(codebook(grid))[indexes]
    if grid.width == 4:
        words = words[0::2] | words[1::2] << 4
    if grid.signed:
        shifts = np.arange(3, -1, -1, dtype=np.uint32)[:, None]
        words |= (planes["signs"][:, None] << shifts).reshape(words.shape) & np.uint32(0x88888888)
    return _unpack(words, 4, xp)


def _subscales(form: Format, plane: Any, xp: Any) -> Any:
    if form.subscale_type == "fp8":
        return _small_float(plane.astype(np.int32), 4, 3, xp)
    if form.subscale_bits == 8:
        return plane.astype(np.float32)
    values = _fields(plane, 4, 2, xp).astype(np.float32)
    return (2 * values + 1) / form.grid.divisor if form.grid else values


def _widen(plane: Any, kind: Kind, xp: Any) -> Any:
    if kind == "float32":
        return plane
    bits = plane.astype(np.int32)
    if kind == "e8m0":
        return (bits << 23).view(np.float32)
    return (bits << 16).view(np.float32) if kind == "bfloat16" else _small_float(bits, 5, 10, xp)


def _places(count: int, xp: Any) -> Any:
    shape = 1, count, 1
    return np.arange(count, dtype=np.int32).reshape(shape) if xp is np else lax.broadcasted_iota(np.int32, shape, 1)


def _fields(plane: Any, bits: int, count: int, xp: Any) -> Any:
    """Each entry's `count` fields, from the lowest up."""
    fields = (plane.astype(np.int32)[:, None] >> _places(count, xp) * bits) & (2**bits - 1)
    return fields.reshape(-1, plane.shape[1])


def _unpack(words: Any, bits: int, xp: Any) -> Any:
    """The inverse of `pack_codes`, for one plane."""
    places = _places(WORD // bits, xp)
    shifts = (places & 3) * 8 + (places >> 2) * bits
    codes = (words.view(np.int32)[:, None] >> shifts) & (2**bits - 1)
    return codes.reshape(-1, words.shape[1])


def _repeat(plane: Any, lines: int, xp: Any) -> Any:
    count, outputs = plane.shape
    return xp.broadcast_to(plane[:, None], (count, lines // count, outputs)).reshape(lines, outputs)


def _small_float(bits: Any, exponent: int, mantissa: int, xp: Any) -> Any:
    """By integer arithmetic, which every device has. The second term is the lesser only for subnormals."""
    sign = 1 << (exponent + mantissa)
    bias = 2 ** (exponent - 1) - 1
    normal = (((bits & (sign - 1)) << (23 - mantissa)) + ((127 - bias) << 23)).view(np.float32)
    size = xp.minimum(normal, 2 * normal - 2.0 ** (1 - bias))
    return xp.where(bits >= sign, -size, size)


def _from_table(table: Sequence[int], codes: Any, xp: Any) -> Any:
    """The table fits in four words, so that looking a code up needs no gather."""
    a, b, c, d = np.array(table, np.int8).view("<i4")
    word = xp.where(codes < 8, xp.where(codes < 4, a, b), xp.where(codes < 12, c, d))
    return (word << (24 - 8 * (codes & 3))) >> 24
