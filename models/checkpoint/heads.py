"""Where heads come from: a checkpoint's own MTP layer or DSpark head, what `train_mtp` wrote, or a published head.

A trained MTP head's folder holds `head.json` and the Orbax checkpoint that it names. The tensors have the
names of GLM's MTP layer, plus `draft_head.weight` and `draft_tokens`.
"""

import contextlib
import functools
import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt

from models.cache import CacheSpec, head_caches
from models.checkpoint.assumed import Assumed
from models.checkpoint.checkpoint import Checkpoint, find_files, is_gguf
from models.checkpoint.files import Files, Folder, is_inside, read_text, replacing
from models.checkpoint.loader import tensors_of
from models.checkpoint.manifest import parse_manifest
from models.checkpoint.published_head import PublishedHead, open_published_head
from models.checkpoint.store import Arrays, Store
from models.checkpoint.subfolder import Subfolder
from models.checkpoint.weights import Weights
from models.config import ModelConfig
from models.errors import DownloadError, ModelError
from models.families import text_fields
from models.heads.mtp import MtpHead, mtp_sparsity
from models.heads.vocabulary import DRAFT_TOKENS
from models.quant.policy import Catalogue
from models.sharding import Shard

log = logging.getLogger(__name__)

MANIFEST = "head.json"
BUNDLED = "dspark"  # The folder in which MiniMax-M3.1 ships its head.


class HeadManifest(BaseModel):
    format: Literal[1] = 1
    model: str  # As it was typed, for messages.
    fingerprint: str
    digest: str  # Of the trunk's last layer.
    width: PositiveInt | None  # Of the dense MLP; None for the family's own layer.
    weights: str = Field(pattern=r"^weights-[0-9a-f]{16}$")  # The folder of the tensors, named by their hash.
    agreement: list[float] = []  # Held out, by depth.


class MtpSource:
    """What the planner and a stage need to know of a head before it is built. `PublishedHead` has the same."""

    def __init__(self, trunk: ModelConfig) -> None:
        self.kind = "MTP"
        self.config = trunk
        self.boundaries: tuple[int, ...] = ()  # None, if it reads only the final state.
        self.uses_trunk_embedding = True
        self.width: int | None = None  # Of its dense MLP; None for the family's own layer.

    def caches(self, shard: Shard) -> list[CacheSpec]:
        sparsity = mtp_sparsity(self.config, shard) if self.width is None else None
        return head_caches(self.config.kv_shape(shard), layers=1, state_size=self.config.hidden_size, sparsity=sparsity)


class NativeHead(MtpSource):
    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint.config)
        self.checkpoint = checkpoint
        self.identity = "native"
        self.prefix = f"model.layers.{checkpoint.config.num_hidden_layers}"

    def exists(self) -> bool:
        return self.checkpoint.tensors.has(f"{self.prefix}.eh_proj.weight")

    def is_expected(self) -> bool:
        """As far as can be told where there is only a config."""
        return self.is_declared() if isinstance(self.expected, Assumed) else self.exists()

    def is_declared(self) -> bool:
        fields = text_fields(self.checkpoint.fields)
        return bool(fields.get("num_nextn_predict_layers") or fields.get("mtp_num_hidden_layers"))

    @property
    def store(self) -> Store:
        return self.checkpoint.tensors

    @property
    def expected(self) -> Catalogue:
        return self.checkpoint.expected

    def build(self, weights: Weights) -> MtpHead:
        return MtpHead(weights / self.prefix, self.config)


class TrainedHead(MtpSource):
    def __init__(self, files: Files, trunk: Checkpoint) -> None:
        super().__init__(trunk.config)
        self._files = files
        self.manifest = parse_manifest(HeadManifest, read_text(files, MANIFEST) or "", files.origin(MANIFEST))
        self.identity = self.manifest.weights
        self.width = self.manifest.width
        fingerprint, digest = identify(trunk)
        # A quantised trunk may be a lossy copy of the right one, which no digest can tell.
        if self.manifest.fingerprint != fingerprint or (self.manifest.digest != digest and not trunk.quantised):
            raise ModelError(
                f"the MTP head in {files.origin('')} was trained for {self.manifest.model}, which is not {trunk.name}"
            )

    @functools.cached_property
    def store(self) -> Store:
        return Arrays(self.tensors(), self._files.origin(self.manifest.weights))

    @property
    def expected(self) -> Catalogue:
        return self.store

    def build(self, weights: Weights) -> MtpHead:
        return MtpHead(weights, self.config, self.manifest.width, draft_size=self.store.describe(DRAFT_TOKENS)[1][0])

    def tensors(self) -> dict[str, np.ndarray]:
        import orbax.checkpoint as orbax  # Slow to import, and few stages need it.

        origin = self._files.origin(self.manifest.weights)
        with self._weights_folder() as folder:
            try:
                with orbax.PyTreeCheckpointer() as checkpointer:
                    tensors: dict[str, np.ndarray] = checkpointer.restore(folder.resolve())
            except Exception as error:  # Orbax and TensorStore report damage in many kinds.
                raise ModelError(f"{origin} is missing or damaged ({type(error).__name__})") from None
        if _name(tensors) != self.manifest.weights:
            raise ModelError(f"{origin} is damaged: its tensors do not match their hash")
        return tensors

    @contextlib.contextmanager
    def _weights_folder(self) -> Iterator[Path]:
        """Orbax reads only a folder, so files from Hugging Face are laid out as one."""
        files = self._files
        weights = self.manifest.weights
        if isinstance(files, Folder):
            yield Path(files.origin(weights))
            return
        with tempfile.TemporaryDirectory() as folder:
            for name in files.names():
                if name.startswith(f"{weights}/") and is_inside(name):
                    with replacing(Path(folder, name)) as write:
                        write(files.small(name) or b"")
            yield Path(folder, weights)


Head = NativeHead | TrainedHead | PublishedHead


def find_head(trunk: Checkpoint, location: str | None, cache_dir: Path) -> Head | None:
    """The head at `location`, or else the trunk's own, if it ships one."""
    if location is None:
        own = NativeHead(trunk)
        return bundled_head(trunk) or (own if own.exists() else None)
    files, choice = find_files(location, cache_dir, revision=None)
    if "training/journal.json" in files.names():  # Release 0.2.0 trained there.
        message = "%s holds the prompts that the head was trained on; move it out before you share the head"
        log.warning(message, files.origin("training"))
    if MANIFEST in files.names() and not choice:
        return TrainedHead(files, trunk)
    if "config.json" not in files.names() and not is_gguf(files, choice):
        raise ModelError(f"{location} holds neither a trained head ({MANIFEST}) nor a checkpoint (config.json or GGUF)")
    if published := open_published_head(location, files, choice, trunk):
        return published
    if bundled := _open_bundled(location, files, trunk):
        return bundled
    original = NativeHead(Checkpoint(location, cache_dir))
    # Its weights cannot be compared with the trunk's, which may be a lossy copy of them.
    if original.checkpoint.fingerprint != trunk.fingerprint:
        raise ModelError(f"the MTP head of {location} was made for that model, which is not {trunk.name}")
    if not original.exists():
        raise ModelError(f"{location} has no MTP layer")
    return original


def bundled_head(trunk: Checkpoint) -> PublishedHead | None:
    """The head in a folder of the trunk's checkpoint. No one asked for it, so a fault in it stops no start."""
    try:
        if head := _open_bundled(trunk.name, trunk.files, trunk):
            check_boundaries(head.boundaries, len(head.boundaries), trunk.config.num_hidden_layers)
            tensors_of(head.build, head.store)
    except DownloadError:
        raise
    except (ModelError, ValueError) as error:
        log.warning("going on without the draft head that comes with the model: %s", error)
        return None
    return head


def _open_bundled(location: str, files: Files, trunk: Checkpoint) -> PublishedHead | None:
    if f"{BUNDLED}/config.json" not in files.names():
        return None
    return open_published_head(f"{location}/{BUNDLED}", Subfolder(files, BUNDLED), "", trunk)


def check_boundaries(boundaries: Sequence[int], count: int, depth: int) -> None:
    """For a head that reads `count` states of a trunk with `depth` layers. Raises ValueError, in words."""
    listed = ",".join(map(str, boundaries))
    if len(boundaries) != count:
        raise ValueError(f"the head reads {count} states, and {listed} names {len(boundaries)}")
    if list(boundaries) != sorted(set(boundaries)) or not 0 <= boundaries[0] <= boundaries[-1] <= depth:
        raise ValueError(f"the head's boundaries must ascend from 0 to at most {depth}, and {listed} do not")


def identify(trunk: Checkpoint) -> tuple[str, str]:
    return trunk.fingerprint, trunk.layer_digest(trunk.config.num_hidden_layers - 1)


def save_head(
    folder: Path, trunk: Checkpoint, tensors: Mapping[str, np.ndarray], width: int | None, agreement: list[float]
) -> None:
    """Replaces any head in the folder at one stroke, so that an interrupt leaves the old one whole."""
    import orbax.checkpoint as orbax

    fingerprint, digest = identify(trunk)
    manifest = HeadManifest(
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
    with replacing(folder / MANIFEST) as write:
        write(manifest.model_dump_json(indent=2).encode() + b"\n")
    for old in folder.glob("weights-" + "[0-9a-f]" * 16):
        if old.name != manifest.weights:
            shutil.rmtree(old)


def _name(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(tensors[name]).view(np.uint8).data)
    return f"weights-{digest.hexdigest()[:16]}"
