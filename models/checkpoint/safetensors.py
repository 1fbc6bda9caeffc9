"""Safetensors, single or indexed, with floats or FP8. The library cannot read a file that is here only in part."""

import dataclasses
import functools
import json
import math
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from models.checkpoint.files import DOWNLOADS, Files, Progress, doubting_headers, is_inside, read_json, refuse_pointer
from models.checkpoint.stacked import parts_of, pattern_of, unstack
from models.checkpoint.store import Entry, Store, fetch_entries, zeroed_rows_of
from models.errors import ModelError
from models.quant.formats import F32, FORMATS, FP8, NUMBERS, WORD, Format, pack_codes
from models.quant.policy import Shape
from models.quant.tensor import Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
DTYPES = {name: NUMBERS[FORMATS[name].kind] for name in ("F32", "F16", "BF16")}
DTYPES["F8_E4M3"] = np.dtype(ml_dtypes.float8_e4m3fn)
INTEGERS: dict[str, np.dtype] = {"I8": np.dtype("i1"), "I32": np.dtype("<i4"), "I64": np.dtype("<i8")}
ALL_DTYPES = DTYPES | INTEGERS
LARGEST_HEADER = 100_000_000  # The format's own limit.


class Safetensors(Store):
    def __init__(self, files: Files, block: tuple[int, int] | None) -> None:
        self._files = files
        self._block = block if block and block[1] else (128, 128)
        self._headers: dict[str, dict[str, Entry]] = {}

    def has(self, name: str) -> bool:
        if self._index is None:
            return name in self._header(SINGLE)
        return name in self._index or pattern_of(name) in self._index

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        entry = self._entry(name)
        origin = self._files.origin(entry.file)
        if entry.dtype in INTEGERS:
            raise _unsupported(origin, name, entry)
        if entry.dtype != "F8_E4M3":
            return FORMATS[entry.dtype], entry.shape, origin
        inputs = entry.shape[-1]
        (_, _, block) = self._scales(name)
        return F32 if inputs % WORD else dataclasses.replace(FP8, block=math.gcd(block, inputs)), entry.shape, origin

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        entry = self._entry(name)
        dtype = DTYPES[entry.dtype]
        data = entry.lines(self._files, rows, range(columns.start * dtype.itemsize, columns.stop * dtype.itemsize))
        if entry.dtype != "F8_E4M3":
            return Tensor.of(data.view(dtype))
        (scale, height, width) = self._scales(name)
        form = self.describe(name)[0].cut(len(columns))
        whole = scale.lines(self._files, range(scale.shape[0] if scale.shape else 1))
        table = whole.view(DTYPES[scale.dtype]).astype(np.float32)
        places = (
            np.arange(rows.start, rows.stop) // height,
            np.arange(columns.start, columns.stop, form.block or 1) // width,
        )
        if not form.quantised:
            return Tensor.of(data.view(dtype).astype(np.float32) * table[np.ix_(*places)])
        return Tensor(form, len(columns), pack_codes(data, 8) | {"scales": table[np.ix_(*places)]})

    def integers(self, name: str) -> np.ndarray:
        """A whole vector of them."""
        file = self._file_of(name)
        entry = self._header(file)[name]
        dtype = INTEGERS.get(entry.dtype)
        if dtype is None or not entry.size or entry.shape != (entry.size / dtype.itemsize,):
            raise ModelError(f"{self._files.origin(file)}: {name} is not a vector of integers")
        return entry.lines(self._files, range(entry.shape[0])).ravel().view(dtype)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        names = self._stored(names)
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            list(threads.map(self._header, {self._file_of(name) for name in names}))
        entries = {name: self._entry(name) for name in self.with_scales(names)}
        every = [entry for file in {entry.file for entry in entries.values()} for entry in self._header(file).values()]
        fetch_entries(self._files, entries, every, progress)

    def zeroed_rows(self, name: str) -> list[int]:
        entries = map(self._entry, self.with_scales(self._stored([name])))
        return zeroed_rows_of(self._files, entries, outputs=self.describe(name)[1][0])

    def stored_bytes(self, names: Collection[str]) -> int:
        return sum(self._entry(name).size for name in self.with_scales(self._stored(names)))

    def with_scales(self, names: Collection[str]) -> list[str]:
        """Every tensor that is read for these."""
        return [*names, *(self._scale_name(name) for name in names if self._entry(name).dtype == "F8_E4M3")]

    def _stored(self, names: Collection[str]) -> Collection[str]:
        """The names under which the files hold these."""
        return names

    def _scale_name(self, name: str) -> str:
        for suffix in "_scale_inv", "_scale":  # Both multiply.
            if self.has(name + suffix):
                return name + suffix
        raise ModelError(f"{self._files.origin(self._file_of(name))}: {name} is FP8, and has no scale")

    def _scales(self, name: str) -> tuple[Entry, int, int]:
        """An FP8 matrix's scales, and the outputs and inputs that share each."""
        shape = self._entry(name).shape
        scale = self._entry(self._scale_name(name))
        if len(shape) == 2 and scale.dtype in ("F32", "F16", "BF16"):
            for height, width in self._block, (1, shape[1]), shape:
                if (*scale.shape, 1, 1)[:2] == (-(-shape[0] // height), -(-shape[1] // width)):
                    return scale, height, width
        mismatch = f"scales of shape {list(scale.shape)} do not fit {name}, of shape {list(shape)}"
        raise ModelError(f"{self._files.origin(scale.file)}: {mismatch}")

    def _entry(self, name: str) -> Entry:
        file = self._file_of(name)
        header = self._header(file)
        try:
            return self._checked_entry(name, file, header.get(name))
        except ModelError:  # The header may have been damaged on its way here, so the next try reads it again.
            self._files.forget(file)
            self._headers.pop(file, None)
            raise

    def _checked_entry(self, name: str, file: str, entry: Entry | None) -> Entry:
        if entry is None:
            raise ModelError(f"{self._files.origin(file)} has no tensor {name}{self._hint_for(name)}")
        if entry.dtype not in ALL_DTYPES:
            raise _unsupported(self._files.origin(file), name, entry)
        if entry.size != math.prod(entry.shape) * ALL_DTYPES[entry.dtype].itemsize:
            raise ModelError(f"{self._files.origin(file)}: the header gives {name} the wrong number of bytes")
        return entry

    @functools.cached_property
    def _index(self) -> dict[str, str] | None:
        if not (index := read_json(self._files, INDEX)):
            return None
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise ModelError(f"{self._files.origin(INDEX)} has no weight_map from tensors to files")
        for file in set(files.values()):
            if not is_inside(file):
                raise ModelError(f"{self._files.origin(INDEX)} names {file}, which is outside the checkpoint")
        return {part: file for stored, file in files.items() for part in parts_of(stored)}

    def _file_of(self, name: str) -> str:
        if self._index is None:
            return SINGLE
        if not self.has(name):
            raise ModelError(f"{self._files.origin(INDEX)} lists no tensor {name}{self._hint_for(name)}")
        return self._index.get(name) or self._index[pattern_of(name)]

    def _hint_for(self, missing: str) -> str:
        module = missing.removesuffix(".weight")
        if module != missing and any(self.has(f"{module}.{suffix}") for suffix in ("qweight", "weight_packed")):
            return "; the matrix is there quantised, and no quantization_config in config.json says how"
        return ""

    def _header(self, file: str) -> dict[str, Entry]:
        if file not in self._headers:
            entries: dict[str, Entry] = {}
            with doubting_headers(self._files, [file]):
                for stored, entry in _read_header(self._files, file).items():
                    entries |= unstack(entry, parts_of(stored), self._files.origin(file))
            self._headers[file] = entries
        return self._headers[file]


def _unsupported(origin: str, name: str, entry: Entry) -> ModelError:
    return ModelError(f"{origin}: {name} is {entry.dtype}; only {', '.join(DTYPES)} are supported")


def _read_header(files: Files, file: str) -> dict[str, Entry]:
    refuse_pointer(prefix := files.header(file, (0, 8)), files.origin(file))
    length = int.from_bytes(prefix, "little")
    try:
        if not 0 < length <= LARGEST_HEADER:
            raise ValueError
        listed = json.loads(files.header(file, (8, length)))
        listed.pop("__metadata__", None)
        entries = {}
        for name, entry in listed.items():
            begin, end = map(int, entry["data_offsets"])
            entries[name] = Entry(
                file, str(entry["dtype"]), tuple(map(int, entry["shape"])), 8 + length + begin, end - begin
            )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ModelError(f"{files.origin(file)} is not a safetensors file") from None
    return entries
