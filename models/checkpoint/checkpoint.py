"""A model's config and tensors, from a folder or from Hugging Face."""

import functools
import hashlib
import json
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from models.checkpoint.files import Files, Folder, Progress, Span
from models.checkpoint.hub import Repository
from models.checkpoint.safetensors import DTYPES, Tensor, read_header
from models.config import ModelConfig
from models.errors import ModelError
from models.families import parse_config

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
DOWNLOADS = 8  # Files fetched at once.


class Checkpoint:
    def __init__(self, model: str, cache_dir: Path, revision: str | None = None) -> None:
        self.name = model
        self.files = _find(model, cache_dir, revision)
        self.fields = self.json("config.json")
        if not self.fields:
            raise ModelError(f"{self.files.origin('config.json')} is missing or empty")
        self.config: ModelConfig = parse_config(self.fields, self.files.origin("config.json"))
        self._headers: dict[str, dict[str, Tensor]] = {}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal wherever the maths is equal. `layer_digest` tells apart the weights."""
        digest = hashlib.sha256(self.config.model_dump_json(exclude={"dtype"}).encode()).hexdigest()
        return f"{self.config.model_type}-{self.config.num_hidden_layers}x{self.config.hidden_size}-{digest[:12]}"

    def layer_digest(self, layer: int) -> str:
        """A hash of the first values of one of a layer's matrices, the same for any lossless copy."""
        tensor = self.tensor(f"model.layers.{layer}.self_attn.o_proj.weight")
        if tensor.dtype not in DTYPES:
            raise ModelError(f"{self.files.origin(tensor.file)}: {tensor.dtype} tensors are not supported")
        dtype = DTYPES[tensor.dtype]
        values = self.files.read(tensor.file, tensor.start, min(tensor.size, 1024 * dtype.itemsize)).view(dtype)
        return hashlib.sha256(values.astype(np.float32).tobytes()).hexdigest()[:16]

    def text(self, name: str) -> str | None:
        """A text file, read as transformers reads it, with any byte-order mark dropped."""
        if (data := self.files.small(name)) is None:
            return None
        try:
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except UnicodeDecodeError as error:
            raise ModelError(f"{self.files.origin(name)} is not UTF-8 text: {error.reason}") from None

    def json(self, name: str) -> dict[str, Any]:
        """A JSON object; empty if the file is absent."""
        text = self.text(name)
        try:
            fields = {} if text is None else json.loads(text)
        except ValueError as error:
            raise ModelError(f"{self.files.origin(name)} is not valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise ModelError(f"{self.files.origin(name)} is not a JSON object")
        return fields

    def has(self, name: str) -> bool:
        return name in (self._header(SINGLE) if self._index is None else self._index)

    def tensor(self, name: str) -> Tensor:
        file = self._file_of(name)
        if name not in (header := self._header(file)):
            raise ModelError(f"{self.files.origin(file)} has no tensor {name}")
        return header[name]

    def read(self, name: str) -> np.ndarray:
        tensor = self.tensor(name)
        return self.files.read(tensor.file, tensor.start, tensor.size).view(DTYPES[tensor.dtype]).reshape(tensor.shape)

    def fetch(self, shapes: Mapping[str, tuple[int, ...]], progress: Progress) -> None:
        """Checks these tensors against their shapes, then downloads those that are not here."""
        with ThreadPoolExecutor(DOWNLOADS) as threads:
            list(threads.map(self._header, {self._file_of(name) for name in shapes}))
        wanted: dict[str, list[Span]] = defaultdict(list)
        for name, shape in shapes.items():
            tensor = self.tensor(name)
            tensor.check(name, shape, self.files.origin(tensor.file))
            wanted[tensor.file].append((tensor.start, tensor.size))
        missing = {file: spans for file, every in wanted.items() if (spans := self.files.missing(file, every))}
        total, done = sum(size for spans in missing.values() for _, size in spans), 0
        lock, abandoned = threading.Lock(), threading.Event()

        def advance(size: int) -> None:
            nonlocal done
            if abandoned.is_set():
                raise ModelError("the download was abandoned")
            with lock:
                done += size
                progress("downloading", min(done, total), total)

        def fetch_file(file: str) -> None:
            self.files.fetch(file, missing[file], len(missing[file]) == len(self._header(file)), advance)

        with ThreadPoolExecutor(DOWNLOADS) as threads:
            try:
                list(threads.map(fetch_file, missing))
            finally:
                abandoned.set()

    @functools.cached_property
    def _index(self) -> dict[str, str] | None:
        if not (index := self.json(INDEX)):
            return None
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise ModelError(f"{self.files.origin(INDEX)} has no weight_map from tensors to files")
        for file in set(files.values()):
            if PurePosixPath(file).is_absolute() or ".." in PurePosixPath(file).parts:
                raise ModelError(f"{self.files.origin(INDEX)} names {file}, which is outside the checkpoint")
        return files

    def _file_of(self, name: str) -> str:
        if self._index is None:
            return SINGLE
        if name not in self._index:
            raise ModelError(f"{self.files.origin(INDEX)} lists no tensor {name}")
        return self._index[name]

    def _header(self, file: str) -> dict[str, Tensor]:
        if file not in self._headers:
            self._headers[file] = read_header(file, functools.partial(self.files.read, file), self.files.origin(file))
        return self._headers[file]


def _find(model: str, cache_dir: Path, revision: str | None) -> Files:
    path = Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise ModelError(f"--revision applies to Hugging Face models, and {model} is a folder")
        return Folder(path)
    if path.exists():
        raise ModelError(f"{model} is a file; give the folder that holds config.json and the safetensors")
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"{model}: no such folder")
    return Repository(model, revision, cache_dir)
