"""From GGML's blocks to our planes. No weight changes its value."""

from collections.abc import Callable

import numpy as np

from models.quant.formats import FORMATS, NUMBERS, pack_codes
from models.quant.grids import pack_signs
from models.quant.tensor import Tensor

Fields = dict[str, np.ndarray]  # For each block: its codes or its indexes, one to a byte, and what scales them.


def block_of(dtype: str) -> int:
    """The weights in one of GGML's blocks."""
    return 64 if dtype == "NVFP4" else FORMATS[dtype].block or 1


def read_blocks(data: np.ndarray, dtype: str, inputs: int) -> Tensor:
    """`data` has the bytes of whole blocks, a line for each output."""
    form = FORMATS[dtype].cut(inputs)
    if not form.quantised:
        return Tensor.of(data.view(NUMBERS[form.kind]))
    fields = READERS[dtype](data.reshape(len(data) * inputs // block_of(dtype), -1))
    lines = {name: np.ascontiguousarray(field).reshape(len(data), -1) for name, field in fields.items()}
    if dtype == "NVFP4":  # Halved, as the table's values are doubled. `nvfp4.py` gives a matrix its own scale.
        lines["scales"] = np.full((len(data), 1), 0.5, np.float32)
    codes = {} if form.grid else pack_codes(lines.pop("codes"), form.bits)
    return Tensor(form, inputs, codes | {name: field.view(form.planes()[name][1]) for name, field in lines.items()})


def _spread(packed: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each run of bytes holds a run of codes in its lowest bits, then the next run in the bits above."""
    runs = np.ascontiguousarray(packed).reshape(len(packed), -1, run)
    word = np.dtype(f"<u{min(run, 8)}")  # Eight bytes at a time where a run allows.
    mask = word.type(int.from_bytes(bytes([2**bits - 1]) * word.itemsize, "little"))
    spread = np.stack([(runs.view(word) >> word.type(shift)) & mask for shift in range(0, 8, bits)], axis=2)
    return spread.view(np.uint8).reshape(len(packed), -1)


def _negated(halves: np.ndarray) -> np.ndarray:
    return halves ^ np.array([0, 0x80], np.uint8)


def _q4_0(block: np.ndarray) -> Fields:
    return {"scales": block[:, :2], "codes": _spread(block[:, -16:], 4, 16)}


def _q4_1(block: np.ndarray) -> Fields:
    return _q4_0(block) | {"minimums": _negated(block[:, 2:4])}


def _with_fifth_bits(fields: Fields, block: np.ndarray) -> Fields:
    return fields | {"codes": fields["codes"] | np.unpackbits(block[:, -20:-16], axis=1, bitorder="little") << 4}


def _q4_k(block: np.ndarray) -> Fields:
    # Twelve bytes hold sixteen six-bit numbers. The last four of each kind have their top bits above the first four.
    scales = block[:, 4:8]
    minimums = block[:, 8:12]
    rest = block[:, 12:16]
    return {
        "scales": block[:, :2],
        "minimums": block[:, 2:4],
        "subscales": np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        "subminimums": np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4]),
        "codes": _spread(block[:, -128:], 4, 32),
    }


def _q5_k(block: np.ndarray) -> Fields:
    fields = _q4_k(block)
    return fields | {"codes": fields["codes"] | _spread(block[:, 16:48], 1, 32) << 4}


def _q6_k(block: np.ndarray) -> Fields:
    codes = _spread(block[:, :128], 4, 64) | _spread(block[:, 128:192], 2, 32) << 4
    return {"codes": codes, "subscales": block[:, 192:208], "scales": block[:, 208:]}


def _iq4_xs(block: np.ndarray) -> Fields:
    subscales = (_spread(block[:, 4:8], 4, 1) | _spread(block[:, 2:4], 2, 1) << 4) - np.uint8(32)
    return {"scales": block[:, :2], "subscales": subscales, "codes": _spread(block[:, 8:], 4, 16)}


def _q2_k(block: np.ndarray) -> Fields:
    return {
        "subscales": _joined(block[:, :16] & 15, 4),
        "subminimums": _joined(block[:, :16] >> 4, 4),
        "codes": _spread(block[:, 16:80], 2, 32),
        "scales": block[:, 80:82],
        "minimums": block[:, 82:],
    }


def _q3_k(block: np.ndarray) -> Fields:
    codes = _spread(block[:, 32:96], 2, 32) | _spread(block[:, :32], 1, 32) << 2
    subscales = (_spread(block[:, 96:104], 4, 8) | _spread(block[:, 104:108], 2, 4) << 4) - np.uint8(32)
    return {"codes": codes, "subscales": subscales, "scales": block[:, 108:]}


def _mxfp4(block: np.ndarray) -> Fields:
    scales = np.ldexp(1.0, block[:, :1].astype(np.int32) - 128)  # Halved, as the table's values are doubled.
    return {"scales": scales.astype(NUMBERS["bfloat16"]), "codes": _spread(block[:, 1:], 4, 16)}


def _nvfp4(block: np.ndarray) -> Fields:
    subscales = block[:, :4]  # GGML takes them as unsigned, and E4M3's NaN as zero.
    return {"subscales": (subscales & 0x7F) * (subscales != 0x7F), "codes": _spread(block[:, 4:], 4, 8)}


def _numbers(data: np.ndarray, dtype: str) -> np.ndarray:
    return np.ascontiguousarray(data).view(dtype)


def _split(numbers: np.ndarray, bits: int) -> np.ndarray:
    """The lowest four fields of each number, a byte each."""
    fields = numbers[..., None] >> np.arange(0, 4 * bits, bits, dtype=numbers.dtype)
    return (fields & (2**bits - 1)).astype(np.uint8).reshape(len(numbers), -1)


def _joined(fields: np.ndarray, bits: int) -> np.ndarray:
    """Neighbouring fields in shared bytes, the first lowest."""
    count = 8 // bits
    joined = fields[:, ::count].astype(np.uint8)
    for place in range(1, count):
        joined |= fields[:, place::count].astype(np.uint8) << place * bits
    return joined


def _signs(octets: np.ndarray) -> np.ndarray:
    return pack_signs(np.unpackbits(octets, axis=1, bitorder="little"))


def _even_signs(sevens: np.ndarray) -> np.ndarray:
    """Seven signs are stored. The eighth makes the number of negative weights even."""
    return _signs(sevens | (np.bitwise_count(sevens) & 1) << 7)


def _signs_and_subscales(words: np.ndarray) -> Fields:
    """A word has four times seven signs, and then a subscale."""
    return {"signs": _even_signs(_split(words, 7)), "subscales": _joined(words >> 28, 4)}


def _iq1_s(block: np.ndarray) -> Fields:
    details = _numbers(block[:, 34:], "<u2")  # Three bits for each of four indexes, a subscale, and the shift's sign.
    tops = _split(details, 3) | np.repeat(details >> 15, 4, axis=1) << 3
    subscales = _joined(details >> 12 & 7, 4)
    return {"scales": block[:, :2], "codes": block[:, 2:34], "tops": _joined(tops, 4), "subscales": subscales}


def _iq1_m(block: np.ndarray) -> Fields:
    details = _numbers(block[:, 48:], "<u2")  # Four subscales, and a quarter of the scale's bits.
    subscales = _joined(_split(details, 3), 4)
    return {
        "codes": block[:, :32],
        "tops": block[:, 32:48],
        "scales": _joined(details >> 12, 4),
        "subscales": subscales,
    }


def _iq2_xxs(block: np.ndarray) -> Fields:
    words = _numbers(block[:, 2:], "<u4")
    return {"scales": block[:, :2], "codes": words[:, 0::2]} | _signs_and_subscales(words[:, 1::2])


def _iq2_xs(block: np.ndarray) -> Fields:
    upper = block[:, 3:66:2]  # An index's ninth bit, and seven signs.
    return {
        "scales": block[:, :2],
        "codes": block[:, 2:66:2],
        "tops": _joined(upper & 1, 2),
        "signs": _even_signs(upper >> 1),
        "subscales": block[:, 66:],
    }


def _iq2_s(block: np.ndarray) -> Fields:
    return {
        "scales": block[:, :2],
        "codes": block[:, 2:34],
        "signs": _signs(block[:, 34:66]),
        "tops": block[:, 66:74],
        "subscales": block[:, 74:],
    }


def _iq3_xxs(block: np.ndarray) -> Fields:
    return {"scales": block[:, :2], "codes": block[:, 2:66]} | _signs_and_subscales(_numbers(block[:, 66:], "<u4"))


def _iq3_s(block: np.ndarray) -> Fields:
    return {
        "scales": block[:, :2],
        "codes": block[:, 2:66],
        "tops": block[:, 66:74],
        "signs": _signs(block[:, 74:106]),
        "subscales": block[:, 106:],
    }


READERS: dict[str, Callable[[np.ndarray], Fields]] = {
    "Q8_0": lambda block: {"scales": block[:, :2], "codes": block[:, 2:] ^ 128},
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": lambda block: _with_fifth_bits(_q4_0(block), block),
    "Q5_1": lambda block: _with_fifth_bits(_q4_1(block), block),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
}
TYPES = ("F32", "F16", "BF16", *READERS)
