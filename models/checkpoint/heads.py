"""Where MTP heads come from: a GLM checkpoint's own extra layer, or a folder that `train_mtp` wrote.

A trained head's folder holds `head.json` and the Orbax checkpoint that it names. The tensors have the
names of GLM's MTP layer, plus `draft_head.weight` and `draft_tokens`.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from models.checkpoint.checkpoint import Checkpoint
from models.checkpoint.files import Progress
from models.checkpoint.loader import Loader, load, tensors_of
from models.checkpoint.weights import Weights
from models.errors import ModelError
from models.kernels.library import Library
from models.kernels.storage import STORAGE
from models.mtp import DraftVocabulary, MtpHead

FORMAT = 1
MANIFEST = "head.json"


class Manifest(BaseModel):
    format: Literal[1] = 1
    model: str  # As it was typed, for messages.
    fingerprint: str
    digest: str  # Of the trunk's last layer.
    width: PositiveInt | None  # Of the dense MLP; None for the family's own layer.
    weights: str = Field(pattern=r"^weights-[0-9a-f]{16}$")  # The folder of the tensors, named by their hash.
    agreement: list[float] = []  # Held out, by depth.


class Loaded(NamedTuple):
    head: MtpHead
    vocabulary: DraftVocabulary | None


class NativeHead:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.identity = checkpoint, "native"
        self.prefix = f"model.layers.{checkpoint.config.num_hidden_layers}"

    def exists(self) -> bool:
        return self.checkpoint.has(f"{self.prefix}.eh_proj.weight")

    def load(self, dtype: str, library: Library | None, progress: Progress) -> Loaded:
        config = self.checkpoint.config
        head = load(lambda weights: MtpHead(weights / self.prefix, config), self.checkpoint, dtype, library, progress)
        return Loaded(head, None)


class TrainedHead:
    def __init__(self, folder: Path, trunk: Checkpoint) -> None:
        self._folder, self._config, self.manifest = folder, trunk.config, _read_manifest(folder / MANIFEST)
        self.identity = self.manifest.weights
        if (self.manifest.fingerprint, self.manifest.digest) != identify(trunk):
            raise ModelError(
                f"the MTP head in {folder} was trained for {self.manifest.model}, which is not {trunk.name}"
            )

    def tensors(self) -> dict[str, np.ndarray]:
        import orbax.checkpoint as orbax  # Slow to import, and few stages need it.

        path = (self._folder / self.manifest.weights).resolve()
        try:
            with orbax.PyTreeCheckpointer() as checkpointer:
                tensors: dict[str, np.ndarray] = checkpointer.restore(path)
        except Exception as error:  # Orbax and TensorStore report damage in many kinds.
            raise ModelError(f"{path} is missing or damaged ({type(error).__name__})") from None
        if _name(tensors) != self.manifest.weights:
            raise ModelError(f"{path} is damaged: its tensors do not match their hash")
        return tensors

    def load(self, dtype: str, library: Library | None, progress: Progress) -> Loaded:
        tensors, config, width = self.tensors(), self._config, self.manifest.width
        for name, shape in tensors_of(lambda weights: MtpHead(weights, config, width)).items():
            if name not in tensors or tensors[name].shape != shape:
                raise ModelError(f"{self._folder / MANIFEST} does not describe the tensor {name} that is beside it")
        weights = Weights(Loader(tensors.__getitem__, STORAGE[dtype], library))
        tokens = jnp.asarray(tensors["draft_tokens"])
        return Loaded(MtpHead(weights, config, width), DraftVocabulary(weights, config, tokens))


Head = NativeHead | TrainedHead


def find_head(trunk: Checkpoint, location: str | None, cache_dir: Path) -> Head | None:
    """The head at `location`, or else the trunk's own, if it ships one."""
    if location is None:
        return own if (own := NativeHead(trunk)).exists() else None
    folder = Path(location).expanduser()
    if (folder / MANIFEST).exists():
        return TrainedHead(folder, trunk)
    if folder.is_dir() and not (folder / "config.json").exists():
        raise ModelError(f"{location} holds neither a trained head ({MANIFEST}) nor a checkpoint (config.json)")
    original = NativeHead(Checkpoint(location, cache_dir))
    # Its weights cannot be compared with the trunk's, which may be a lossy copy of them.
    if original.checkpoint.fingerprint != trunk.fingerprint:
        raise ModelError(f"the MTP head of {location} was made for that model, which is not {trunk.name}")
    if not original.exists():
        raise ModelError(f"{location} has no MTP layer")
    return original


def identify(trunk: Checkpoint) -> tuple[str, str]:
    return trunk.fingerprint, trunk.layer_digest(trunk.config.num_hidden_layers - 1)


def save_head(
    folder: Path, trunk: Checkpoint, tensors: Mapping[str, np.ndarray], width: int | None, agreement: list[float]
) -> None:
    """Replaces any head in the folder at one stroke, so that an interrupt leaves the old one whole."""
    import orbax.checkpoint as orbax

    fingerprint, digest = identify(trunk)
    manifest = Manifest(
        model=trunk.name,
        fingerprint=fingerprint,
        digest=digest,
        width=width,
        weights=_name(tensors),
        agreement=agreement,
    )
    if not (folder / manifest.weights).exists():
        with orbax.PyTreeCheckpointer() as checkpointer:
            checkpointer.save((folder / manifest.weights).resolve(), dict(tensors))
    partial = folder / f"{MANIFEST}.partial"
    partial.write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")
    os.replace(partial, folder / MANIFEST)
    for old in folder.glob("weights-" + "[0-9a-f]" * 16):
        if old.name != manifest.weights:
            shutil.rmtree(old)


def _name(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name]).view(np.uint8).data)
    return f"weights-{digest.hexdigest()[:16]}"


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise ModelError(f"{path} has format {fields['format']}, which needs a newer Farstage")
        return Manifest.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise ModelError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
