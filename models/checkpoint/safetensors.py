"""Safetensors, single or indexed, with floats, FP8 or MXFP8. The library cannot read a file that is here in part."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from models.checkpoint.files import DOWNLOADS, Files, Progress, doubting_headers, is_inside, read_json, refuse_pointer
from models.checkpoint.stacked import parts_of, pattern_of, unstack
from models.checkpoint.store import Entry, Store, fetch_entries, zeroed_rows_of
from models.errors import ModelError
from models.quant.formats import E4M3, E8M0, F32, FORMATS, FP8, MXFP8, NUMBERS, WORD, Format, pack_codes
from models.quant.policy import Shape
from models.quant.tensor import Tensor

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
MTP_FILES = "mtp.safetensors", "model_mtp.safetensors", "model-mtp.safetensors"  # An index may omit them.
LAYER = re.compile(r"model\.layers\.\d+\.")
DTYPES = {name: NUMBERS[FORMATS[name].kind] for name in ("F32", "F16", "BF16")} | {"F8_E4M3": E4M3}
INTEGERS: dict[str, np.dtype] = {"I8": np.dtype("i1"), "I32": np.dtype("<i4"), "I64": np.dtype("<i8")}
EXPONENTS = dict.fromkeys(("U8", "F8_E8M0"), np.dtype("u1"))  # The types under which E8M0 scales are stored.
ALL_DTYPES = DTYPES | INTEGERS | EXPONENTS
E8M0_NAN = 255
SCALES = "_scale_inv", "_scale"  # After an FP8 matrix's name. Both multiply.
# Beside a matrix, for quantising activations and KV. They are downloaded so that a file may be wanted whole.
UNREAD = "input_scale", "input_global_scale", "k_scale", "v_scale"
LARGEST_HEADER = 100_000_000  # The format's own limit.


class Safetensors(Store):
    def __init__(self, files: Files, fp8_block: tuple[int, int] = (128, 128)) -> None:
        self.depth = 0  # The model's layers, if whoever opened the store has said so before reading it.
        self._files = files
        self._fp8_block = fp8_block
        self._headers: dict[str, dict[str, Entry]] = {}

    @functools.cached_property
    def has_list(self) -> bool:
        """False where there is only a config, so that `lists` would fail."""
        return self._index is not None or SINGLE in self._files.names()

    def lists(self, name: str) -> bool:
        """Whether the files have a tensor of this very name."""
        return self._holder_of(name) is not None

    def has(self, name: str) -> bool:
        return self.lists(name)

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        entry = self._entry(name)
        origin = self._files.origin(entry.file)
        if entry.dtype not in DTYPES:
            raise _unsupported(origin, name, entry)
        if entry.dtype != "F8_E4M3":
            return FORMATS[entry.dtype], entry.shape, origin
        (scale, _, block) = self._scales(name)
        inputs = entry.shape[1]
        form = dataclasses.replace(MXFP8 if scale.dtype in EXPONENTS else FP8, block=math.gcd(block, inputs))
        return F32 if inputs % WORD else form, entry.shape, origin

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        form = self.describe(name)[0].cut(len(columns))
        entry = self._entry(name)
        dtype = DTYPES[entry.dtype]
        data = entry.lines(self._files, rows, range(columns.start * dtype.itemsize, columns.stop * dtype.itemsize))
        if entry.dtype != "F8_E4M3":
            return Tensor.of(data.view(dtype))
        (scale, height, width) = self._scales(name)
        lines = range(rows.start // height, -(-rows.stop // height))
        table = scale.lines(self._files, lines).view(ALL_DTYPES[scale.dtype])
        table = table.take(np.arange(columns.start, columns.stop, form.block or 1) // width, axis=1)
        table = table[np.arange(rows.start, rows.stop) // height - lines.start]
        if scale.dtype not in EXPONENTS:
            table = table.astype(np.float32)
        elif (table == E8M0_NAN).any():
            raise ModelError(f"{self._files.origin(scale.file)}: a scale of {name} is NaN")
        if form.quantised:
            return Tensor(form, len(columns), pack_codes(data, 8) | {"scales": table})
        factors = table.view(E8M0) if scale.dtype in EXPONENTS else table
        return Tensor.of(data.view(dtype).astype(np.float32) * factors.astype(np.float32))

    def integers(self, name: str) -> np.ndarray:
        """A whole vector of them."""
        file = self._file_of(name)
        entry = self._header(file)[name]
        dtype = INTEGERS.get(entry.dtype)
        if dtype is None or not entry.size or entry.shape != (entry.size / dtype.itemsize,):
            raise ModelError(f"{self._files.origin(file)}: {name} is not a vector of integers")
        return entry.lines(self._files, range(entry.shape[0])).ravel().view(dtype)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        stored = self._all_stored(names)
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            list(threads.map(self._header, set(map(self._file_of, stored))))
        entries = {name: self._entry(name) for name in stored}
        every = [entry for file in {entry.file for entry in entries.values()} for entry in self._header(file).values()]
        fetch_entries(self._files, entries, every, progress)

    def zeroed_rows(self, name: str) -> list[int]:
        entries = map(self._entry, self._stored(name))
        return zeroed_rows_of(self._files, entries, outputs=self.describe(name)[1][0])

    def stored_bytes(self, names: Collection[str]) -> int:
        return sum(self._entry(name).size for name in self._all_stored(names))

    def _all_stored(self, names: Collection[str]) -> list[str]:
        return list(dict.fromkeys(stored for name in names for stored in self._stored(name)))

    def _stored(self, name: str) -> list[str]:
        """The tensors in the files that make up this one. It reads no header that an index can spare it."""
        return [name, *filter(self.lists, (name + suffix for suffix in SCALES)), *self._unread(name)]

    def _unread(self, name: str) -> list[str]:
        module = name.rpartition(".")[0]
        return list(filter(self.lists, (f"{module}.{suffix}" for suffix in UNREAD)))

    def _scale_name(self, name: str) -> str:
        for suffix in SCALES:
            if self.lists(name + suffix):
                return name + suffix
        raise ModelError(f"{self._files.origin(self._file_of(name))}: {name} is FP8, and has no scale")

    def _scales(self, name: str) -> tuple[Entry, int, int]:
        """An FP8 matrix's scales, and the outputs and inputs that share each."""
        shape = self._entry(name).shape
        scale = self._entry(self._scale_name(name))
        counts = scale.shape[::2] if scale.shape[1::2] == (1, 1) else scale.shape  # ModelOpt's blocks have four axes.
        if len(shape) == 2 and math.prod(counts[2:]) == 1 and scale.dtype in ("F32", "F16", "BF16", *EXPONENTS):
            for height, width in self._fp8_block, (1, shape[1]), shape, (1, MXFP8.block):
                if (*counts, 1, 1)[:2] == (-(-shape[0] // height), -(-shape[1] // width)):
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
        return {part: file for stored, file in files.items() for part in parts_of(stored, self.depth)}

    def _file_of(self, name: str) -> str:
        if (file := self._holder_of(name)) is None and self._index is not None:
            raise ModelError(f"{self._files.origin(INDEX)} lists no tensor {name}{self._hint_for(name)}")
        return file or SINGLE

    def _holder_of(self, name: str) -> str | None:
        if self._index is None:
            file = SINGLE if name in self._header(SINGLE) else None
        else:
            file = self._index.get(name) or self._index.get(pattern_of(name))
        # Only a layer that the list lacks is looked for, so that a stage without it never opens an MTP file.
        if file is None and self._mtp_files and (layer := LAYER.match(name)) and layer[0] not in self._listed_layers:
            return next((file for file in self._mtp_files if name in self._header(file)), None)
        return file

    @functools.cached_property
    def _mtp_files(self) -> list[str]:
        return sorted(set(MTP_FILES).intersection(self._files.names()))

    @functools.cached_property
    def _listed_layers(self) -> set[str]:
        return {layer[0] for name in self._index or self._header(SINGLE) if (layer := LAYER.match(name))}

    def _hint_for(self, missing: str) -> str:
        module = missing.removesuffix(".weight")
        if module != missing and any(self.lists(f"{module}.{suffix}") for suffix in ("qweight", "weight_packed")):
            return "; the matrix is there quantised, and no quantization_config in config.json says how"
        return ""

    def _header(self, file: str) -> dict[str, Entry]:
        if file not in self._headers:
            entries: dict[str, Entry] = {}
            with doubting_headers(self._files, [file]):
                for stored, entry in _read_header(self._files, file).items():
                    self._check_halves(stored, entry)
                    entries |= unstack(entry, parts_of(stored, self.depth), self._files.origin(file))
            self._headers[file] = entries
        return self._headers[file]

    def _check_halves(self, stored: str, entry: Entry) -> None:
        """An expert's gate and its up projection are offered apart, so no block of FP8 may lie across both."""
        is_fused_fp8 = stored.endswith("experts.gate_up_proj") and entry.dtype == "F8_E4M3" and len(entry.shape) == 3
        if is_fused_fp8 and entry.shape[1] % (2 * self._fp8_block[0]):
            blocks = f"blocks of {self._fp8_block[0]} rows"
            raise ModelError(f"{self._files.origin(entry.file)}: the halves of {stored} are not whole {blocks}")


def _unsupported(origin: str, name: str, entry: Entry) -> ModelError:
    nvfp4 = ", and NVFP4 that the config declares and that has its weight_scale_2" if entry.dtype == "U8" else ""
    return ModelError(f"{origin}: {name} is {entry.dtype}; only {', '.join(DTYPES)} are supported{nvfp4}")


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
