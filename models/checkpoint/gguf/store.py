"""A set of GGUF files as a store of tensors."""

import json
import math
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

import numpy as np

from models.checkpoint.files import DOWNLOADS, Files, Folder, Progress, doubting_headers
from models.checkpoint.gguf import names, recurrent, vocabulary
from models.checkpoint.gguf.blocks import TYPES, block_of, read_blocks
from models.checkpoint.gguf.header import read_header
from models.checkpoint.gguf.nvfp4 import TensorScales
from models.checkpoint.stacked import FLATTENED, unstack
from models.checkpoint.store import Entry, Store, fetch_entries, zeroed_rows_of
from models.errors import ModelError
from models.quant.formats import FORMATS, Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor

SHARD = re.compile(r"(.*?)(?:-\d{5}-of-(\d{5}))?(\.gguf)", re.IGNORECASE)


class Gguf(Store):
    """`choice` is a file's name, or a quantisation such as Q4_K_XL, or empty if there is only one set of files."""

    architectures: Collection[str] = names.ARCHITECTURES

    def __init__(self, files: Files, choice: str) -> None:
        self._files = files
        self.shards = choose_shards(files, choice)
        self.origin = files.origin(self.shards[0])
        with doubting_headers(files, self.shards):
            self._read_headers(files, self.shards)

    def _read_headers(self, files: Files, shards: list[str]) -> None:
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            headers = list(threads.map(lambda shard: read_header(files, shard), shards))
        self._metadata = metadata = headers[0].metadata
        self._architecture = architecture = str(metadata.get("general.architecture"))
        if architecture not in self.architectures:
            known = ", ".join(self.architectures)
            raise ModelError(f"{self.origin}: the architecture {architecture!r} is not supported; use one of {known}")
        if (count := metadata.get("split.count") or 1) != len(shards):
            raise ModelError(f"{self.origin} is one of {count} files, which must keep their -0000N-of-{count:05} names")
        if any(key.startswith("prism.hadamard.") for key in metadata):  # Their inputs would have to be rotated too.
            raise ModelError(f"{self.origin}: its matrices have a Hadamard rotation, which is not supported")
        self._entries: dict[str, Entry] = {}
        stored = {name: entry for header in headers for name, entry in header.entries.items()}
        if architecture in recurrent.ARCHITECTURES:
            stored = recurrent.unfused(stored, architecture, self.origin)
        self._scales = TensorScales(files, stored)
        for name, entry in stored.items():
            if not self._scales.is_scale(name):
                self._add(name, entry)

    def text(self, name: str) -> str | None:
        """The file of this name that the original checkpoint would have."""
        with doubting_headers(self._files, self.shards):
            return self._text(name)

    def _text(self, name: str) -> str | None:
        try:
            match name:
                case "config.json":
                    fields = names.config_of(self._metadata, self._entries)
                    if self.has("rope_freqs.weight"):
                        divisors = {"divisors": self._rope_divisors()}
                        fields["rope_scaling"] = fields.get("rope_scaling", {}) | divisors
                    return json.dumps(fields)
                case "tokenizer.json":
                    return vocabulary.tokenizer_of(self._metadata)
                case "tokenizer_config.json":
                    return json.dumps(vocabulary.tokenizer_config_of(self._metadata))
                case "generation_config.json":
                    return json.dumps(vocabulary.generation_config_of(self._metadata))
        except KeyError as error:
            raise ModelError(f"{self.origin} has no {error.args[0]}") from None
        except ModelError:
            raise
        except Exception as error:  # The tokenizers library raises nothing narrower.
            raise ModelError(f"{self.origin}: {error}") from None
        return None

    def has(self, name: str) -> bool:
        return name in self._entries

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        if (entry := self._entries.get(name)) is None:
            raise ModelError(f"{self.origin} has no tensor for {name}")
        return FORMATS[entry.dtype].cut(entry.shape[-1]), entry.shape, self._files.origin(entry.file)

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        entry = self._entries[name]
        block = block_of(entry.dtype)
        size = entry.size * block // math.prod(entry.shape)
        first = columns.start // block
        end = -(-columns.stop // block)
        head = self._interleaved_head(name)
        low = rows.start // head * head
        high = -(-rows.stop // head) * head
        data = entry.lines(self._files, range(low, high), range(first * size, end * size))
        if head > 1:
            order = np.arange(len(data)).reshape(-1, head // 2, 2).swapaxes(1, 2).ravel()
            data = data[order[rows.start - low : rows.stop - low]]
        start = columns.start - first * block
        tensor = self._scales.applied(name, read_blocks(data, entry.dtype, (end - first) * block))
        if names.has_gain_offset(name, self._architecture):
            tensor = Tensor.of(tensor.values().astype(np.float32) - 1)
        if name.endswith(".A_log"):
            tensor = Tensor.of(recurrent.log_rates(tensor.values(), self._files.origin(entry.file)))
        return tensor.columns(range(start, start + len(columns)))

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        scales = self._scales.entries
        wanted = {name: self._entries[name] for name in names}
        wanted |= {f"{name}_scale": scales[name] for name in names if name in scales}
        fetch_entries(self._files, wanted, [*self._entries.values(), *scales.values()], progress)

    def zeroed_rows(self, name: str) -> list[int]:
        entry = self._entries[name]
        head = self._interleaved_head(name)
        stored = zeroed_rows_of(self._files, [entry], outputs=entry.shape[0])
        return [row - row % head + row % head // 2 + row % 2 * (head // 2) for row in stored]

    def stored_bytes(self, names: Collection[str]) -> int:
        return sum(self._entries[name].size for name in names)

    def _rope_divisors(self) -> list[float]:
        """They are part of the config, so they are used as early as the header, and verified with it."""
        entry = self._entries["rope_freqs.weight"]
        self._files.header(entry.file, (entry.start, entry.size))
        divisors: list[float] = self.values("rope_freqs.weight").tolist()
        return divisors

    def _add(self, name: str, entry: Entry) -> None:
        origin = self._files.origin(entry.file)
        if entry.dtype not in TYPES:
            raise ModelError(f"{origin}: {name} is {entry.dtype}; only {', '.join(TYPES)} are supported")
        # A fused tensor has each expert's gate and then its up projection.
        halves = [name.replace("_gate_up_exps.", f"_{half}_exps.") for half in ("gate", "up")]
        parts = [ours for part in dict.fromkeys(halves) if (ours := self._name_of(part))]
        if not parts:
            raise ModelError(f"{origin}: the tensor {name} is not part of any model that we know")
        if parts[0].endswith(FLATTENED) and FORMATS[entry.dtype].quantised:
            raise ModelError(f"{origin}: {name} is {entry.dtype}, and must be in floats")
        matrices = unstack(entry, parts, origin)
        self._entries |= matrices
        self._scales.note(name, entry, list(matrices))

    def _name_of(self, name: str) -> str | None:
        return names.tensor_name(name, self._architecture)

    def _interleaved_head(self, name: str) -> int:
        """The converter interleaves the halves of each of Llama's query and key heads. 1 for any other tensor."""
        if self._architecture not in names.INTERLEAVED or not re.search(r"\.[qk]_proj\.", name):
            return 1
        heads = self._metadata[f"{self._architecture}.attention.head_count"]
        if ".k_proj." in name:
            heads = self._metadata.get(f"{self._architecture}.attention.head_count_kv", heads)
        return self._entries[name].shape[0] // int(np.max(heads))  # It may be listed for each layer.


def choose_shards(files: Files, choice: str) -> list[str]:
    if not (found := SHARD.fullmatch(choice)):
        if isinstance(files, Folder) and files.has_file(choice):
            return [choice]
        sets = {shard[1]: shard for name in sorted(files.names()) if (shard := SHARD.fullmatch(name))}
        models = [stem for stem in sets if not PurePosixPath(stem).name.startswith(("mmproj", "mtp-"))]
        fitting = [stem for stem in models if not choice or re.search(rf"(^|[-_./]){re.escape(choice)}$", stem, re.I)]
        if choice and len(fitting) > 1:  # Q4_K_M is not UD-Q4_K_M, where there are both.
            fitting = [stem for stem in fitting if not stem.upper().endswith(f"UD-{choice.upper()}")]
        if len(fitting) != 1:
            offered = ", ".join(PurePosixPath(stem).name for stem in fitting or models) or "none"
            fault = (
                f"several GGUF models{f' for {choice}' * bool(choice)}"
                if fitting
                else f"no GGUF model {choice}".strip()
            )
            raise ModelError(f"{files.origin('')} has {fault}; end --model with :NAME for one of: {offered}")
        found = sets[fitting[0]]
    stem, count, suffix = found.groups()
    return [f"{stem}-{n:05}-of-{count}{suffix}" for n in range(1, max(int(count), 1) + 1)] if count else [found[0]]
