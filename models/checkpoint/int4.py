"""AWQ, GPTQ and compressed-tensors checkpoints. A weight is `scale * (code - zero)`, with eight codes in a word.

|                    | Codes                 | Scales            | Zero points           |
| AWQ                | [inputs, outputs / 8] | [groups, outputs] | [groups, outputs / 8] |
| GPTQ               | [inputs / 8, outputs] | [groups, outputs] | [groups, outputs / 8] |
| compressed-tensors | [outputs, inputs / 8] | [outputs, groups] | [outputs / 8, groups] |

The store offers those three tensors as one, `NAME.weight`. With act-order its columns are sorted by group, and the
vector `NAME.input_order` has the input that each column multiplies.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from models.checkpoint.files import Files
from models.checkpoint.quantization_config import Int4
from models.checkpoint.safetensors import ALL_DTYPES, Safetensors
from models.checkpoint.store import Entry
from models.checkpoint.weights import INPUT_ORDER
from models.errors import ModelError
from models.quant.formats import F32, INT4, INT4_BF16, WORD, Format, pack_codes
from models.quant.policy import Shape
from models.quant.tensor import Tensor

CODES_IN_WORD = 8
MIDDLE = 8  # The code for zero where there are no zero points.
AWQ_PLACES = np.argsort([0, 2, 4, 6, 1, 3, 5, 7])  # Where in its word each of eight neighbouring outputs is.
ONE_IN_EACH_CODE = np.uint32(0x11111111)
FORMATS_BY_SCALES = {"F16": INT4, "BF16": INT4_BF16}


class Suffixes(NamedTuple):
    codes: str
    scales: str
    zeros: str
    group_index: str
    shape: str = "weight_shape"  # Never read. It is downloaded so that a file may be wanted whole.


GPTQ_SUFFIXES = Suffixes("qweight", "scales", "qzeros", "g_idx")  # And AWQ's.
COMPRESSED_SUFFIXES = Suffixes("weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx")


class Packed(NamedTuple):
    """One matrix's tensors, whose shapes have been checked."""

    codes: Entry
    scales: Entry
    zeros: Entry | None
    outputs: int
    inputs: int
    group: int

    @property
    def format(self) -> Format:
        form = FORMATS_BY_SCALES.get(self.scales.dtype)
        if form is None or self.inputs % WORD:
            return F32
        return dataclasses.replace(form, block=math.gcd(self.group, self.inputs))


class Int4Safetensors(Safetensors):
    """A matrix that the checkpoint left in floats is read as it is."""

    def __init__(self, files: Files, scheme: Int4) -> None:
        super().__init__(files)
        self._scheme = scheme
        self._outputs_first = scheme.packing == "compressed-tensors"
        self._suffixes = COMPRESSED_SUFFIXES if self._outputs_first else GPTQ_SUFFIXES

    def has(self, name: str) -> bool:
        return self._module_of(name) is not None or super().has(name)

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        if (module := self._module_of(name)) is None:
            return super().describe(name)
        packed = self._packed(module)
        origin = self._files.origin(packed.codes.file)
        if name.endswith(INPUT_ORDER):
            return F32, (packed.inputs,), origin
        return packed.format, (packed.outputs, packed.inputs), origin

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        if (module := self._module_of(name)) is None:
            return super().read(name, rows, columns)
        packed = self._packed(module)
        order = self._input_order(module, packed)
        if name.endswith(INPUT_ORDER):
            assert order is not None
            return Tensor.of(order[rows.start : rows.stop].astype(np.float32))
        if order is None:
            codes = self._codes(packed, rows, columns)
        else:
            codes = self._codes(packed, rows, range(packed.inputs)).take(order[columns.start : columns.stop], axis=1)

        form = F32 if len(columns) % WORD else packed.format.cut(len(columns))
        groups = np.arange(columns.start, columns.stop, form.block or 1) // packed.group
        scales = self._scales_of(packed, rows).take(groups, axis=1)
        zeros = self._zeros(packed, rows).take(groups, axis=1).view(np.int8)
        if not form.quantised:
            return Tensor.of((codes.astype(np.float32) - zeros) * scales.astype(np.float32))
        return Tensor(form, len(columns), pack_codes(codes, 4) | {"scales": scales.view(np.uint16), "zeros": zeros})

    def _stored(self, name: str) -> list[str]:
        if (module := self._module_of(name)) is None:
            return super()._stored(name)
        return list(filter(self.lists, (f"{module}.{suffix}" for suffix in self._suffixes)))

    def _module_of(self, name: str) -> str | None:
        """The name less its last part, if it is one that this class offers."""
        module, _, suffix = name.rpartition(".")
        if suffix == "weight" and self.lists(f"{module}.{self._suffixes.codes}"):
            return module
        if suffix == INPUT_ORDER and self._scheme.act_order and self.lists(f"{module}.{self._suffixes.group_index}"):
            return module
        return None

    def _packed(self, module: str) -> Packed:
        codes_name, scales_name, zeros_name, *_ = (f"{module}.{suffix}" for suffix in self._suffixes)
        codes = self._entry(codes_name)
        scales = self._entry(scales_name)
        zeros = None if self._scheme.may_lack_zeros and not self.has(zeros_name) else self._entry(zeros_name)
        entries = [entry for entry in (codes, scales, zeros) if entry]
        if all(len(entry.shape) == 2 and entry.size for entry in entries):
            packed = self._sized(codes, scales, zeros)
            if self._is_consistent(packed):
                return packed
        found = ", ".join(f"{entry.dtype} {list(entry.shape)}" for entry in entries)
        raise ModelError(
            f"{self._files.origin(codes.file)}: {module} is not a four-bit {self._scheme.packing} matrix in groups "
            f"of a multiple of {WORD}: its codes, scales and zero points are {found}"
        )

    def _sized(self, codes: Entry, scales: Entry, zeros: Entry | None) -> Packed:
        outputs, groups = scales.shape if self._outputs_first else scales.shape[::-1]
        if self._scheme.packing == "awq":
            inputs = codes.shape[0]
        else:
            inputs = codes.shape[1 if self._outputs_first else 0] * CODES_IN_WORD
        group = self._scheme.group or inputs
        if -(-inputs // group) != groups:  # A config may give some matrices groups of another size.
            group = max(inputs // groups, 1)
        return Packed(codes, scales, zeros, outputs, inputs, group)

    def _is_consistent(self, packed: Packed) -> bool:
        groups = -(-packed.inputs // packed.group)
        output_words = -(-packed.outputs // CODES_IN_WORD)
        input_words = packed.inputs // CODES_IN_WORD
        if self._outputs_first:
            codes = packed.outputs, input_words
            scales = packed.outputs, groups
            zeros = [("I32", (output_words, groups)), ("I8", scales)]  # Early versions did not pack them.
        else:
            codes = (packed.inputs, output_words) if self._scheme.packing == "awq" else (input_words, packed.outputs)
            scales = groups, packed.outputs
            zeros = [("I32", (groups, output_words))]
        return (
            (packed.codes.dtype, packed.codes.shape) == ("I32", codes)
            and packed.scales.dtype in ("F16", "BF16", "F32")
            and packed.scales.shape == scales
            and (packed.zeros is None or (packed.zeros.dtype, packed.zeros.shape) in zeros)
            and (groups == 1 or packed.group % WORD == 0)
        )

    def _input_order(self, module: str, packed: Packed) -> np.ndarray | None:
        """None without act-order."""
        name = f"{module}.{self._suffixes.group_index}"
        if not self.has(name):
            return None
        group_of = self.integers(name)
        order = np.argsort(group_of, kind="stable") if self._scheme.act_order else None
        if np.array_equal(group_of if order is None else group_of[order], np.arange(packed.inputs) // packed.group):
            return order
        origin = self._files.origin(packed.codes.file)
        if order is None:
            raise ModelError(f"{origin}: {name} is out of order, and quantization_config does not ask for act-order")
        raise ModelError(f"{origin}: {name} does not put {packed.group} of the {packed.inputs} inputs in each group")

    def _codes(self, packed: Packed, rows: range, columns: range) -> np.ndarray:
        """Uint8 [rows, columns]."""
        if self._scheme.packing == "awq":
            return _unpacked(self._part(packed.codes, columns, _words_of(rows)), rows, AWQ_PLACES).T
        if self._outputs_first:
            return _unpacked(self._part(packed.codes, rows, _words_of(columns)), columns)
        return _unpacked(self._part(packed.codes, _words_of(columns), rows).T, columns)

    def _scales_of(self, packed: Packed, rows: range) -> np.ndarray:
        """[rows, groups]."""
        if self._outputs_first:
            return self._part(packed.scales, rows, range(packed.scales.shape[1]))
        return self._part(packed.scales, range(packed.scales.shape[0]), rows).T

    def _zeros(self, packed: Packed, rows: range) -> np.ndarray:
        """Uint8 [rows, groups]."""
        groups = range(-(-packed.inputs // packed.group))
        if packed.zeros is None:
            return np.full((len(rows), len(groups)), MIDDLE, np.uint8)
        if packed.zeros.dtype == "I8":
            return (self._part(packed.zeros, rows, groups) + MIDDLE).view(np.uint8)
        if self._outputs_first:
            return _unpacked(self._part(packed.zeros, _words_of(rows), groups).T, rows).T
        words = self._part(packed.zeros, groups, _words_of(rows)).view(np.uint32)
        if self._scheme.packing == "gptq":
            # The first version stores each less one. GPTQModel subtracts from whole words, so a zero has borrowed.
            words = words + ONE_IN_EACH_CODE
        return _unpacked(words, rows, AWQ_PLACES if self._scheme.packing == "awq" else None).T

    def _part(self, entry: Entry, rows: range, columns: range) -> np.ndarray:
        dtype = ALL_DTYPES[entry.dtype]
        in_bytes = range(columns.start * dtype.itemsize, columns.stop * dtype.itemsize)
        return entry.lines(self._files, rows, in_bytes).view(dtype)


def _words_of(codes: range) -> range:
    return range(codes.start // CODES_IN_WORD, -(-codes.stop // CODES_IN_WORD))


def _unpacked(words: np.ndarray, codes: range, places: np.ndarray | None = None) -> np.ndarray:
    """These codes of each line, a byte for each. `words` are those that hold them, lowest bits first."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype("<u2")
    spread = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    if places is not None:
        spread = spread.reshape(len(words), -1, CODES_IN_WORD).take(places, axis=2).reshape(len(words), -1)
    skipped = codes.start % CODES_IN_WORD
    return spread[:, skipped : skipped + len(codes)]
