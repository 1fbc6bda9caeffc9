"""A model's config, tokenizer files and tensors: safetensors, GGUF or a layer package, here or on Hugging Face."""

import functools
import hashlib
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from models.checkpoint import package
from models.checkpoint.assumed import assume
from models.checkpoint.files import Files, Folder, doubting_headers, parse_json, read_text
from models.checkpoint.opening import store_for
from models.checkpoint.quantization_config import read_quantisation
from models.checkpoint.store import Store
from models.config import ModelConfig
from models.errors import ModelError
from models.families import parse_config
from models.fingerprint import fingerprint_of
from models.quant.policy import Catalogue

DIGESTED_VALUES = 1024
HUB_NAME = re.compile(r"(?!.*\.\.)\w[\w.-]{0,95}/\w[\w.-]{0,95}(:\w[\w./-]{0,255})?", re.ASCII)


class Checkpoint:
    """`tensors` reads the weights. `expected` says what they will be without reading any more headers."""

    tensors: Store
    expected: Catalogue

    def __init__(self, model: str, cache_dir: Path, revision: str | None = None) -> None:
        self.name = model
        self.files, choice = find_files(model, cache_dir, revision)
        self.reports: dict[range, dict[str, str]] = {}  # Of its layers, for other hosts. `comparing.py` makes them.
        self._gguf = None
        if is_gguf(self.files, choice):
            from models.checkpoint.gguf.store import Gguf  # Slow to import.

            self.tensors = self.expected = self._gguf = Gguf(self.files, choice)
        self.fields, origin = self.json("config.json"), self.origin("config.json")
        if not self.fields:
            raise ModelError(f"{origin} is missing or empty")
        with doubting_headers(self.files, self._gguf.shards if self._gguf else ()):
            self.config: ModelConfig = parse_config(self.fields, origin)
        if self._gguf:
            return
        if package.MANIFEST in self.files.names():
            self.tensors = self.expected = package.Package(self.files, self.fingerprint)
        else:
            scheme = read_quantisation(self.files, self.fields, origin)
            self.tensors = store = store_for(self.files, scheme)
            store.depth = self.config.num_hidden_layers
            stored = self.fields.get("dtype", self.fields.get("torch_dtype"))  # In four bits, the config's differs.
            self.expected = assume(scheme, store, "float16" if stored == "float16" else self.config.dtype)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal wherever the maths is equal. `layer_digest` tells apart the weights. Heads and packages store both."""
        return fingerprint_of(self.config)

    @functools.cached_property
    def short_name(self) -> str:
        """Fit to name a folder: a hub id with `--` for its slash, or the name of the model's own file or folder."""
        place = Path(self.name).expanduser()
        name = place.resolve().name if isinstance(self.files, Folder) else self.name.partition(":")[0]
        return re.sub(r"[^\w.-]|^\.", "-", name.replace("/", "--"), flags=re.ASCII)[:100] or "model"

    def weights_stamp(self) -> str:
        """Changes whenever any weight may have, and reads none."""
        names = self._gguf.shards if self._gguf else self.files.names()
        weights = sorted(name for name in names if self._gguf or name.endswith((".safetensors", package.MANIFEST)))
        return hashlib.sha256(ascii((self.fingerprint, weights, self.files.stamp(weights))).encode()).hexdigest()

    def layer_digest(self, layer: int) -> str:
        """A hash of the first values of one of a layer's matrices, the same for any lossless copy."""
        if isinstance(self.tensors, package.Package):
            return self.tensors.manifest.digests[layer]
        outputs, inputs = self.tensors.describe(name := self.config.attention_output(layer))[1]
        rows = range(min(outputs, -(-DIGESTED_VALUES // inputs)))
        return digest_of(self.tensors.read(name, rows, range(min(inputs, DIGESTED_VALUES))).values())

    @property
    def quantised(self) -> bool:
        return self.tensors.describe(self.config.attention_output(self.config.num_hidden_layers - 1))[0].quantised

    def origin(self, name: str) -> str:
        return self._gguf.origin if self._gguf else self.files.origin(name)

    def text(self, name: str) -> str | None:
        return self._gguf.text(name) if self._gguf else read_text(self.files, name)

    def json(self, name: str) -> dict[str, Any]:
        """A JSON object; empty if the file is absent."""
        return parse_json(self.text(name), self.origin(name))


def is_gguf(files: Files, choice: str) -> bool:
    names = files.names()
    return bool(choice) or ("config.json" not in names and any(name.endswith(".gguf") for name in names))


def digest_of(matrix: np.ndarray) -> str:
    return hashlib.sha256(matrix.ravel()[:DIGESTED_VALUES].astype(np.float32).tobytes()).hexdigest()[:16]


def is_on_hub(model: str) -> bool:
    """Whether `find_files` would take this for a repository, and read nothing else of this machine's."""
    return bool(HUB_NAME.fullmatch(model)) and not any(map(os.path.exists, (model, model.partition(":")[0])))


def find_files(model: str, cache_dir: Path, revision: str | None) -> tuple[Files, str]:
    """The files, and which GGUF among them was asked for: a file's name, or a quantisation's."""
    place = model
    choice = ""
    if not Path(model).expanduser().exists() and ":" in model:
        place, _, choice = model.rpartition(":")
    path = Path(place).expanduser()
    if not path.exists():
        if place.startswith(("/", ".", "~")) or place.endswith(".gguf"):
            raise ModelError(f"{place}: no such {'file' if place.endswith('.gguf') else 'folder'}")
        from models.hub.repository import Repository  # Slow to import.

        return Repository(place, revision, cache_dir), choice
    if revision:
        raise ModelError(f"--revision applies to Hugging Face models, and {place} is on this machine")
    if path.is_dir():
        return Folder(path), choice
    folder = Folder(path.parent)
    if path.suffix.lower() != ".gguf" and folder.head(path.name, 4) != b"GGUF":  # Ollama's files have no suffix.
        raise ModelError(f"{place} is not a GGUF file; give the folder that holds config.json and the safetensors")
    return folder, path.name
