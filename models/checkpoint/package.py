"""A layer package: a model cut into parts, so that a stage downloads only its own, with weights as devices hold them.

Beside the config and tokenizer files, `farstage.json` lists the parts: `embedding`, `layer-N` and `head`.
A part is a folder that holds a TensorStore database (OCDBT) with a Zarr 3 array `TENSOR/PLANE` for each
plane of each tensor. The manifest has each file's SHA-256, and each chunk carries a CRC-32C.
"""

import dataclasses
import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BaseModel, NonNegativeInt, PositiveInt

from models.checkpoint.fetching import Want, bring
from models.checkpoint.files import Files, Progress, is_inside, read_text, unreported
from models.checkpoint.manifest import parse_manifest
from models.checkpoint.store import Store
from models.errors import ModelError
from models.quant.formats import FORMATS, Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor

MANIFEST = "farstage.json"


def _checked(holds: bool, value: str) -> str:
    if not holds:
        raise ValueError(f"{value!r} cannot be here")
    return value


Name = Annotated[str, AfterValidator(lambda name: _checked(is_inside(name), name))]


class Listed(NamedTuple):
    format: Annotated[str, AfterValidator(lambda name: _checked(name in FORMATS, name))]
    block: NonNegativeInt
    shape: tuple[PositiveInt, ...]


class File(NamedTuple):
    size: NonNegativeInt
    sha256: str


class Part(BaseModel):
    tensors: dict[str, Listed]
    files: dict[Name, File]


class Manifest(BaseModel):
    format: Literal[1] = 1
    model: str  # As it was typed, for messages.
    fingerprint: str
    source: str  # A digest of the weights that it was made from.
    quantize: str
    complete: bool = False
    digests: dict[int, str] = {}  # Of each layer, so that stage 0 can compare weights that it does not have.
    samples: dict[str, str] = {}  # Likewise of every kind of tensor in each part. Older packages have none.
    zeroed_rows: dict[str, list[NonNegativeInt]] = {}  # By tensor. Each of these rows is among the samples.
    parts: dict[Name, Part] = {}


def part_of(tensor: str) -> str:
    layer = re.match(r"model\.layers\.(\d+)\.", tensor)
    return f"layer-{layer[1]}" if layer else "embedding" if "embed_tokens" in tensor else "head"


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_database(folder: Path) -> Any:
    import tensorstore  # Slow to import, and only packages need it.

    # The pool keeps the database's index, and never the chunks.
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": 32 << 20}})
    base = {"driver": "file", "path": f"{folder.absolute()}/"}
    return tensorstore.KvStore.open({"driver": "ocdbt", "base": base}, context=context).result()


class Package(Store):
    def __init__(self, files: Files, fingerprint: str) -> None:
        self._files = files
        self._origin = files.origin(MANIFEST)
        self.manifest = manifest = parse_manifest(Manifest, read_text(files, MANIFEST) or "", self._origin)
        if not manifest.complete:
            raise ModelError(f"{self._origin}: the package is unfinished; run the same engine.pack command again")
        if manifest.fingerprint != fingerprint:
            raise ModelError(f"{files.origin('config.json')} is not the config that the package was made with")
        self._tensors = {name: listed for part in manifest.parts.values() for name, listed in part.tensors.items()}
        self._databases: dict[str, Any] = {}

    def has(self, name: str) -> bool:
        return name in self._tensors

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        if (listed := self._tensors.get(name)) is None:
            raise ModelError(f"{self._origin} lists no tensor {name}")
        return dataclasses.replace(FORMATS[listed.format], block=listed.block), listed.shape, self._origin

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        import tensorstore

        (form, shape, _) = self.describe(name)
        part = part_of(name)
        try:
            if part not in self._databases:
                self._databases[part] = open_database(self._path(part, "manifest.ocdbt").parent)
            planes = {}
            for plane in form.planes():
                array = tensorstore.open(
                    {"driver": "zarr3"}, kvstore=self._databases[part] / f"{name}/{plane}/", read=True
                )
                planes[plane] = np.asarray(array.result()[rows.start : rows.stop].read().result())
        except (ValueError, IndexError, OSError) as error:
            self._verify(self._files_of([part]))
            raise ModelError(f"{self._files.origin(part)}: {name} cannot be read: {str(error)[:120]}") from None
        return Tensor(form, shape[1] if len(shape) > 1 else 1, planes).columns(columns)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        wanted = self._files_of(sorted({part_of(name) for name in names}))
        wants = {name: Want([(0, file.size)], end=file.size, whole=True) for name, file in wanted.items()}
        downloaded = bring(self._files, wants, progress)
        self._verify({name: wanted[name] for name in downloaded})

    def zeroed_rows(self, name: str) -> list[int]:
        """Those of its source, since its own chunks have checksums."""
        return self.manifest.zeroed_rows.get(name, [])

    def check_present(self, name: str) -> None:
        """Raises ModelError unless the tensor can be read with no download."""
        part = part_of(name)
        for file, listed in self.manifest.parts[part].files.items():
            if self._files.missing(f"{part}/{file}", [(0, listed.size)], unreported):
                raise ModelError(f"{self._files.origin(part)} has not been downloaded")

    def _path(self, part: str, name: str) -> Path:
        span = 0, self.manifest.parts[part].files[name].size
        return self._files.locate(f"{part}/{name}", span, span)[0]

    def _files_of(self, parts: Iterable[str]) -> dict[str, File]:
        return {f"{part}/{name}": file for part in parts for name, file in self.manifest.parts[part].files.items()}

    def _verify(self, files: Mapping[str, File]) -> None:
        """Every download that fails is deleted, so that the next try fetches it again."""
        failed = []
        for name, file in files.items():
            span = 0, file.size
            if sha256_of(self._files.locate(name, span, span)[0]) != file.sha256:
                self._files.forget(name, [span])
                failed.append(name)
        if failed:
            raise ModelError(
                f"{self._files.origin(min(failed))} does not match its checksum; copy or download it again"
            )
