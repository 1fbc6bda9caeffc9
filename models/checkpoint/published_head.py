"""A head of any kind but MTP, in a folder, on Hugging Face, or in a GGUF file. Opening it reads no matrix."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from models.cache import CacheSpec, head_caches
from models.checkpoint.checkpoint import Checkpoint, digest_of, is_gguf
from models.checkpoint.files import Files, parse_json, read_json, refuse_pointer
from models.checkpoint.head_formats import flattened, is_published_head, parse_head_config
from models.checkpoint.head_store import HeadStore
from models.checkpoint.mask_embedding import MASK_FILE, read_mask_embedding
from models.checkpoint.opening import open_safetensors
from models.checkpoint.safetensors import SINGLE
from models.checkpoint.store import Store
from models.checkpoint.subfolder import Subfolder
from models.checkpoint.weights import Weights
from models.errors import ModelError
from models.heads.config import DFlashConfig, Eagle3Config
from models.heads.dflash import MASK_EMBEDDING, DFlashHead
from models.heads.eagle3 import Eagle3Head
from models.heads.projection import Projection, StateNorm
from models.heads.scoring import ScoringHead
from models.heads.vocabulary import DRAFT_TOKENS
from models.sharding import Shard


class PublishedHead:
    def __init__(self, location: str, config: Eagle3Config | DFlashConfig, store: Store, trunk: Checkpoint) -> None:
        self.kind = config.kind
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
        if self._draft_size and isinstance(config, DFlashConfig) and config.selector_rank:
            raise ModelError(f"{location} has a reduced vocabulary, which DFlash 2's selector cannot have")
        store.format("fc.weight", (config.hidden_size, len(config.boundaries) * config.target_hidden_size))

    @functools.cached_property
    def identity(self) -> str:
        """Of its settings and its first weights. Every host must have the same."""
        inputs = self.store.describe("fc.weight")[1][1]
        weights = digest_of(self.store.read("fc.weight", range(1), range(inputs)).values())
        if self.store.has(MASK_EMBEDDING):  # It is a file of its own, which a copy may lack.
            weights += digest_of(self.store.values(MASK_EMBEDDING))
        settings = self.config.settings()
        return f"{self.kind}-{hashlib.sha256((settings + weights).encode()).hexdigest()[:16]}"

    def caches(self, shard: Shard) -> list[CacheSpec]:
        config = self.config
        state_size = config.hidden_size if isinstance(config, Eagle3Config) else 0
        return head_caches(config.kv_shape(shard), config.num_hidden_layers, state_size)

    def build(self, weights: Weights) -> Eagle3Head | DFlashHead:
        if isinstance(self.config, Eagle3Config):
            return Eagle3Head(weights, self.config, self._draft_size)
        return (ScoringHead if self.config.scores_again else DFlashHead)(weights, self.config, self._draft_size)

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
            # DSpark and DFlash 2 are trained on the states that a server captures, which no norm has touched.
            normed_end=not (isinstance(config, DFlashConfig) and config.scores_again),
        )


def open_published_head(location: str, files: Files, choice: str, trunk: Checkpoint) -> PublishedHead | None:
    """None if the files are a whole model's."""
    tensors: Store
    derived = {}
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
        if isinstance(config, DFlashConfig) and (saved := files.small(MASK_FILE)) is not None:
            refuse_pointer(saved, place := files.origin(MASK_FILE))
            derived[MASK_EMBEDDING] = read_mask_embedding(saved, place, config.hidden_size, config.mask_token_id)
        if SINGLE not in files.names():  # MiniMax's one file has a name of its own.
            files = Subfolder(files, "")
        tensors = safetensors = open_safetensors(files, flattened(fields), origin)
        offsets = safetensors.integers("d2t") if safetensors.has("d2t") else None
        draft_tokens = None if offsets is None else np.arange(len(offsets)) + offsets

    if draft_tokens is not None and not ((draft_tokens >= 0) & (draft_tokens < config.vocab_size)).all():
        raise ModelError(f"{location}: d2t names tokens outside the vocabulary")
    if draft_tokens is not None and not np.array_equal(draft_tokens, np.arange(config.vocab_size)):
        derived[DRAFT_TOKENS] = draft_tokens
    return PublishedHead(location, config, HeadStore(tensors, derived), trunk)


def _config_for(
    trunk: Checkpoint, fields: dict[str, object], location: str, origin: str
) -> Eagle3Config | DFlashConfig:
    own = trunk.config
    config = parse_head_config(fields, own.num_hidden_layers, origin, own.model_type)
    refusal = f"the draft head {location} was made for another model than {trunk.name}"
    if config.target_hidden_size != own.hidden_size:
        raise ModelError(f"{refusal}: it reads states of width {config.target_hidden_size}, not {own.hidden_size}")
    if config.vocab_size != own.vocab_size:
        raise ModelError(f"{refusal}: its vocabulary has {config.vocab_size} tokens, not {own.vocab_size}")
    return config
