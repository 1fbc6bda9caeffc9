"""An EAGLE-3 or DFlash head in a folder, on Hugging Face, or in a GGUF file. Opening it reads no matrix."""

import functools
import hashlib
from collections.abc import Collection, Sequence

import numpy as np

from models.cache import CacheSpec, head_caches
from models.checkpoint.checkpoint import Checkpoint, digest_of, is_gguf
from models.checkpoint.files import Files, Progress, parse_json, read_json
from models.checkpoint.head_formats import is_published_head, parse_head_config
from models.checkpoint.opening import open_safetensors
from models.checkpoint.store import Arrays, Store
from models.checkpoint.weights import Weights
from models.errors import ModelError
from models.heads.config import DFlashConfig, Eagle3Config
from models.heads.dflash import DFlashHead
from models.heads.eagle3 import Eagle3Head
from models.heads.projection import Projection, StateNorm
from models.heads.vocabulary import DRAFT_TOKENS
from models.quant.formats import Format
from models.quant.policy import Shape
from models.quant.tensor import Tensor
from models.sharding import Shard

MASK_EMBEDDING = "mask_embedding.pt"  # Of some DFlash heads. With the trunk's in its place they would draft badly.


class HeadStore(Store):
    """One set of names for every format: the layers are `layers.N`, and `d2t` has become `draft_tokens`."""

    def __init__(self, tensors: Store, draft_tokens: np.ndarray | None) -> None:
        self._tensors = tensors
        derived = {} if draft_tokens is None else {DRAFT_TOKENS: draft_tokens.astype(np.float32)}
        self._derived = Arrays(derived, "d2t")

    def has(self, name: str) -> bool:
        return self._holder(name).has(self._stored(name))

    def describe(self, name: str) -> tuple[Format, Shape, str]:
        return self._holder(name).describe(self._stored(name))

    def read(self, name: str, rows: range, columns: range) -> Tensor:
        return self._holder(name).read(self._stored(name), rows, columns)

    def fetch(self, names: Collection[str], progress: Progress) -> None:
        self._tensors.fetch([self._stored(name) for name in names if name != DRAFT_TOKENS], progress)

    def _holder(self, name: str) -> Store:
        return self._derived if name == DRAFT_TOKENS else self._tensors

    def _stored(self, name: str) -> str:
        in_specforge = name.replace("layers.0.", "midlayer.")
        return in_specforge if self._tensors.has(in_specforge) else name


class PublishedHead:
    def __init__(self, location: str, config: Eagle3Config | DFlashConfig, store: Store, trunk: Checkpoint) -> None:
        self.kind = "EAGLE-3" if isinstance(config, Eagle3Config) else "DFlash"
        self.config = config
        self.boundaries = config.boundaries
        self.store = store
        self.expected = store
        self.uses_trunk_embedding = not store.has("embed_tokens.weight")
        self._depth = trunk.config.num_hidden_layers
        self._draft_size = store.describe(DRAFT_TOKENS)[1][0] if store.has(DRAFT_TOKENS) else 0
        borrows = self.uses_trunk_embedding or not store.has("lm_head.weight")
        if borrows and config.hidden_size != trunk.config.hidden_size:
            raise ModelError(f"{location} is not as wide as {trunk.name}, so it needs its own embed_tokens and lm_head")
        if self._draft_size and not store.has("lm_head.weight"):
            raise ModelError(f"{location} has a reduced vocabulary, and no lm_head for it")
        store.format("fc.weight", (config.hidden_size, len(config.boundaries) * config.target_hidden_size))

    @functools.cached_property
    def identity(self) -> str:
        """Of its settings and its first weights. Every host must have the same."""
        inputs = self.store.describe("fc.weight")[1][1]
        weights = digest_of(self.store.read("fc.weight", range(1), range(inputs)).values())
        settings = self.config.model_dump_json(exclude={"dtype"})
        return f"{self.kind}-{hashlib.sha256((settings + weights).encode()).hexdigest()[:16]}"

    def caches(self, shard: Shard) -> list[CacheSpec]:
        config = self.config
        state_size = config.hidden_size if isinstance(config, Eagle3Config) else 0
        return head_caches(config.kv_shape(shard), config.num_hidden_layers, state_size)

    def build(self, weights: Weights) -> Eagle3Head | DFlashHead:
        if isinstance(self.config, Eagle3Config):
            return Eagle3Head(weights, self.config, self._draft_size)
        return DFlashHead(weights, self.config, self._draft_size)

    def build_projection(self, weights: Weights, boundaries: Sequence[int], layers: range) -> Projection:
        """For a stage with these layers. `boundaries` are its own, or those that override them."""
        config = self.config
        norm: StateNorm = "none"
        if isinstance(config, Eagle3Config) and config.fc_norm:
            norm = "each"
        elif isinstance(config, Eagle3Config) and config.norm_before_fc:
            norm = "together"
        return Projection(
            weights,
            boundaries,
            layers,
            depth=self._depth,
            inputs=config.target_hidden_size,
            outputs=config.hidden_size,
            norm=norm,
            epsilon=config.rms_norm_eps,
        )


def open_published_head(location: str, files: Files, choice: str, trunk: Checkpoint) -> PublishedHead | None:
    """None if the files are a whole model's."""
    tensors: Store
    if is_gguf(files, choice):
        from models.checkpoint.gguf.heads import GgufHead, holds_head  # Slow to import.

        if not holds_head(files, choice):
            return None
        tensors = gguf = GgufHead(files, choice)
        fields = parse_json(gguf.text("config.json"), gguf.origin)
        fields["vocab_size"] = gguf.vocab_size(of_trunk=trunk.config.vocab_size)
        config = _config_for(trunk, fields, location, gguf.origin)
        draft_tokens = gguf.draft_tokens() if gguf.has("d2t") else None
    else:
        fields = read_json(files, "config.json")
        if not is_published_head(fields):
            return None
        origin = files.origin("config.json")
        config = _config_for(trunk, fields, location, origin)
        if MASK_EMBEDDING in files.names():
            cure = "convert the head to GGUF with llama.cpp, which takes it in"
            raise ModelError(f"{files.origin(MASK_EMBEDDING)} is a pickle, which we do not read; {cure}")
        tensors = safetensors = open_safetensors(files, fields, origin)
        offsets = safetensors.integers("d2t") if safetensors.has("d2t") else None
        draft_tokens = None if offsets is None else np.arange(len(offsets)) + offsets

    if draft_tokens is not None and not ((draft_tokens >= 0) & (draft_tokens < config.vocab_size)).all():
        raise ModelError(f"{location}: d2t names tokens outside the vocabulary")
    if draft_tokens is not None and np.array_equal(draft_tokens, np.arange(config.vocab_size)):
        draft_tokens = None
    return PublishedHead(location, config, HeadStore(tensors, draft_tokens), trunk)


def _config_for(
    trunk: Checkpoint, fields: dict[str, object], location: str, origin: str
) -> Eagle3Config | DFlashConfig:
    own = trunk.config
    config = parse_head_config(fields, own.num_hidden_layers, origin)
    refusal = f"the draft head {location} was made for another model than {trunk.name}"
    if config.target_hidden_size != own.hidden_size:
        raise ModelError(f"{refusal}: it reads states of width {config.target_hidden_size}, not {own.hidden_size}")
    if config.vocab_size != own.vocab_size:
        raise ModelError(f"{refusal}: its vocabulary has {config.vocab_size} tokens, not {own.vocab_size}")
    return config
